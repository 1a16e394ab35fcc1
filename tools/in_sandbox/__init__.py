"""The tool code that runs inside a sandbox's container, on the standard library of Python 3.9."""
