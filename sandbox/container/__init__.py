"""Runs in the worker: locked-down containers, and the channel to the guest in each."""
