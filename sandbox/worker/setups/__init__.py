"""The worker's side of set-ups: running a step, knowing what it read, and taking a newer result."""
