"""Runs in callers and workers: all that they keep in Redis about sandboxes and calls."""
