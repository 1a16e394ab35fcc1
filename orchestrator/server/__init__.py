"""`fumehood serve`: the HTTP service, which keeps no state of its own."""
