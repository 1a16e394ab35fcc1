"""The guest's side of checkpoints: it finds, saves and restores changed files."""
