"""The code that carries out each kind of request."""
