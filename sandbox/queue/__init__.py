"""Callers and workers use this package for all that they keep in Redis about sandboxes."""
