"""Runs in the worker: checkpoints, and the store that keeps them."""
