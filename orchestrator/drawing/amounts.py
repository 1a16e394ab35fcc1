"""Puts times and costs into words."""

import time

_AGE_UNITS = {"d": 86400, "h": 3600, "m": 60}


def age(at: float) -> str:
    """Return how long ago a Unix time was, such as "5m ago"."""
    seconds = int(max(0, time.time() - at))
    for unit, size in _AGE_UNITS.items():
        if seconds >= size:
            return f"{seconds // size}{unit} ago"
    return f"{seconds}s ago"


def dollars(cost: float | None) -> str:
    """Return a cost in words, with four decimals if it is below a dollar."""
    if cost is None:
        return "cost unknown"
    return f"${cost:,.4f}" if cost < 1 else f"${cost:,.2f}"
