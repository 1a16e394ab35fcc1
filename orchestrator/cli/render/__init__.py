"""Turns runs and results into text for a terminal, or into a page."""
