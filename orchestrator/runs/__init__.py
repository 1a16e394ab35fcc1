"""Runs: the model loop, its journal, and the processes that drive it."""
