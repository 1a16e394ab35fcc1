"""What callers and workers agree on: requests, records, policies and the file stream."""
