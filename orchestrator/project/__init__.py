"""Copies the user's files into a sandbox, finds what changed there, and writes the changes back."""
