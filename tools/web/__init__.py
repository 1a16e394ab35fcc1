"""The web tools. They run in the worker, on an HTTP client that enforces the network policy."""
