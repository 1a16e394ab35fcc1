"""E2B's API, as an adapter over the same service. docs/e2b.md lists what differs."""
