"""Keeps a worker's guests to half of the inotify instances and watches that a user may have.

The kernel counts those by uid, and a sandbox's uid is often that of the person at the machine,
whose editor needs its share.
"""

import contextlib
import threading
from typing import Any

# These are the kernel's old defaults, which stand until a guest has read the real limits.
_DEFAULT_INSTANCES = 128
_DEFAULT_WATCHES = 8192
# Idle guests give their instances back once this share of either budget is taken.
_TIGHT_SHARE = 0.75


class WatchBudget:
    """Counts the inotify watches of each guest. Threads may share it."""

    def __init__(self) -> None:
        self._max_instances = _DEFAULT_INSTANCES // 2
        self._max_watches = _DEFAULT_WATCHES // 2
        self._lock = threading.Lock()
        # Each guest here has an instance, or may be opening one, and has this many watches.
        self._watches_by_guest: dict[object, int] = {}
        self._total = 0

    def learn_limits(self, limits: Any) -> None:
        """Take the kernel's limits on instances and on watches, as a guest has read them."""
        with contextlib.suppress(TypeError, ValueError):
            instances, watches = map(int, limits)
            self._max_instances = max(instances // 2, 1)
            self._max_watches = max(watches // 2, 1)

    @property
    def is_tight(self) -> bool:
        """Return whether idle guests should give their instances back."""
        is_short_of_instances = len(self._watches_by_guest) >= self._max_instances * _TIGHT_SHARE
        return is_short_of_instances or self._total >= self._max_watches * _TIGHT_SHARE

    def allow(self, guest: object, may_open: bool) -> int:
        """Return how many watches a guest may have. If it `may_open` an instance, reserve one."""
        with self._lock:
            if may_open and len(self._watches_by_guest) < self._max_instances:
                self._watches_by_guest.setdefault(guest, 0)
            if guest not in self._watches_by_guest:
                return 0
            return self._watches_by_guest[guest] + max(self._max_watches - self._total, 0)

    def record(self, guest: object, watches: int) -> None:
        """Note how many watches a guest says that it has. With 0, it has no instance either."""
        with self._lock:
            had = self._watches_by_guest.pop(guest, None)
            if had is not None:
                self._total -= had
            if had is not None and watches > 0:
                self._watches_by_guest[guest] = min(watches, self._max_watches)
                self._total += self._watches_by_guest[guest]
