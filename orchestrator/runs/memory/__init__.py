"""Notes that runs leave for later runs."""
