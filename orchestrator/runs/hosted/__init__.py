"""Runs someone else's agent inside a sandbox, and stands between it and the model."""
