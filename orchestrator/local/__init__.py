"""The stack that starts by itself: a private Redis, a worker and an orchestrator."""
