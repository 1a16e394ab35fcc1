"""Shared bases: large folders that are restored once, and that many sandboxes have overlays on."""
