"""PID 1 of every sandbox: one thread, and only the standard library of Python 3.9."""
