"""Implements `Api`. Every rule that a caller must not skip is here or below."""
