"""Brings the user's files into a sandbox."""
