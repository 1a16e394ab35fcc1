"""Runs in the worker: it takes sandboxes under leases, and answers their calls."""
