"""Runs the local stack: a private Redis, a worker and an orchestrator that start on demand."""
