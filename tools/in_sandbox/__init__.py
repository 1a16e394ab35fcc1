"""Runs in the container, on the standard library of Python 3.9."""
