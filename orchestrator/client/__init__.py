"""Runs in the user's program: the public `Client`, `Sandbox` and `Run`."""
