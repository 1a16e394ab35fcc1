"""Runs in the worker: every connection that leaves a sandbox."""
