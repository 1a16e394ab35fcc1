"""Runs in the command line: a file of tasks, some at a time."""
