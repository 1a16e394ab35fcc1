"""Talks to Redis and the workers for the service. It trusts its callers, and checks no rule."""
