"""The guest's control of processes, users and resource limits."""
