"""Compares a sandbox's files with what went in, and merges edits."""
