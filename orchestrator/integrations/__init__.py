"""Runs in the user's program: a sandbox's tools, for other agents' loops."""
