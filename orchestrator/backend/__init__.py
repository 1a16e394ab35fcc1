"""The client's one interface to the back end. Nothing above it touches Redis."""
