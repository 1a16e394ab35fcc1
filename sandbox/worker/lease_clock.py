"""Tells a worker, by its own clock, whether its leases can still be counted on."""

import math
import time


class LeaseClock:
    """The worker's view of its heartbeat, which keeps all its leases.

    A lease runs from when a heartbeat was sent, so it ends here before it ends in Redis.
    """

    def __init__(self) -> None:
        self._valid_until = -math.inf
        # The heartbeat has lapsed this often. After each lapse, any lease may have been lost.
        self.lapses = 0

    @property
    def has_run_out(self) -> bool:
        """Return whether another worker may by now have been given this one's sandboxes."""
        return time.monotonic() > self._valid_until

    def renew(self, sent_at: float, seconds: float, was_missed: bool) -> None:
        """Count a heartbeat that Redis has answered. Redis says if the one before `was_missed`."""
        if was_missed or self.has_run_out:
            self.lapses += 1
        self._valid_until = max(self._valid_until, sent_at + seconds)
