"""Runs that another run starts: sub-agents and reviewers."""
