"""Holds the connections to a sandbox's model port, until the owner of its run accepts them."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator

from fumehood.sandbox.container.connections import ChannelConnection

# A run may be between two owners, so a connection waits this long before it is closed.
_MAX_WAIT_SECONDS = 60
_POLL_SECONDS = 0.1


class _Waiting:
    """One connection, and how far it has come."""

    def __init__(self, connection: ChannelConnection) -> None:
        self.connection = connection
        self.is_served = threading.Event()


class WaitingConnections:
    """The connections to one container's model port that nobody has accepted yet."""

    def __init__(self) -> None:
        self._waiting: collections.deque[_Waiting] = collections.deque()
        self._changed = threading.Condition()

    def hold(self, connection: ChannelConnection) -> None:
        """Offer a connection, and return once it has been served or has waited for too long."""
        waiting = _Waiting(connection)
        with self._changed:
            self._waiting.append(waiting)
            self._changed.notify_all()
        waiting.is_served.wait(_MAX_WAIT_SECONDS)
        with self._changed:
            if waiting in self._waiting:
                self._waiting.remove(waiting)
                return
        waiting.is_served.wait()

    def wait_for_one(self, is_over: Callable[[], bool]) -> bool:
        """Return True once a connection waits, or False once `is_over` says so."""
        with self._changed:
            while not is_over():
                if self._changed.wait_for(lambda: self._waiting, _POLL_SECONDS):
                    return True
        return False

    @contextlib.contextmanager
    def accepted(self) -> Iterator[ChannelConnection | None]:
        """Yield the oldest connection, or None if none waits. It ends with the block."""
        with self._changed:
            waiting = self._waiting.popleft() if self._waiting else None
        try:
            yield waiting.connection if waiting else None
        finally:
            if waiting:
                waiting.is_served.set()
