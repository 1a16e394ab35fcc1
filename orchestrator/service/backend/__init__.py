"""The caller's side of Redis and the workers. It trusts its callers, and checks no rule."""
