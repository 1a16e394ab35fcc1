"""Runs in the worker: the web tools, on an HTTP client that enforces the network policy."""
