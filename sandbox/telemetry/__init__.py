"""Logs, traces, metrics, and the fault points at which tests stop a process."""
