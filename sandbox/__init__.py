"""The worker's side of fumehood, and what it shares with callers."""
