"""Runs in the `fumehood` command. Progress goes to stderr and results to stdout."""
