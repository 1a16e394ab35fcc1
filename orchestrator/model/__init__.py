"""Runs where the model key is: the Messages API, its prices, and compaction."""
