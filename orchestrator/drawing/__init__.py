"""Draws runs for people. The console, the report and the terminal all use this."""
