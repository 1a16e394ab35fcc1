"""The worker and all that it holds: policy, containers, checkpoints and egress."""
