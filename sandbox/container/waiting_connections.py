"""Holds the connections to a sandbox's model port, until the owner of its run accepts them."""

import contextlib
import queue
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
        # Whoever acquires this decides the connection's fate: to be served, or to be closed.
        self.claim = threading.Lock()
        self.is_served = threading.Event()


class WaitingConnections:
    """The connections to one container's model port that nobody has accepted yet."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[_Waiting] = queue.SimpleQueue()

    def hold(self, connection: ChannelConnection) -> None:
        """Offer a connection, and return once it has been served or has waited for too long."""
        waiting = _Waiting(connection)
        self._waiting.put(waiting)
        is_served = waiting.is_served.wait(_MAX_WAIT_SECONDS)
        if not is_served and not waiting.claim.acquire(blocking=False):
            waiting.is_served.wait()

    @contextlib.contextmanager
    def accepted(self, is_over: Callable[[], bool]) -> Iterator[ChannelConnection | None]:
        """Yield the next connection, or None once `is_over` says so. It ends with the block."""
        while not is_over():
            try:
                waiting = self._waiting.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if waiting.claim.acquire(blocking=False):
                try:
                    yield waiting.connection
                finally:
                    waiting.is_served.set()
                return
        yield None
