"""Writes a sandbox's files to the user's folder or to a branch."""
