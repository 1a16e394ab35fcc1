"""Connections carried over the channel: out of a sandbox to its proxy, and in for a visit."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable

from fumehood.sandbox.container.channel import Broken, Channel
from fumehood.sandbox.guest import wire

IDLE_SECONDS = 300


class Connection:
    """One chunk is in flight each way, so neither end can fill the other's memory."""

    def __init__(self, channel: Channel, number: int) -> None:
        self._channel, self.number = channel, number
        self._patience = IDLE_SECONDS if number < wire.INWARD else None
        self.inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.acknowledged = threading.Event()
        self.closed = False

    def read(self, timeout: float | None = IDLE_SECONDS) -> bytes:
        try:
            data = b"" if self.closed and self.inbox.empty() else self.inbox.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError from None
        if data:
            self._channel.send(wire.NET_ACK, self.number)
        return data

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), wire.NET_CHUNK):
            self.acknowledged.clear()
            if not self.closed:
                self._channel.send(wire.NET_DATA, self.number, data[start : start + wire.NET_CHUNK])
            if self.closed or not self.acknowledged.wait(self._patience):
                raise ConnectionResetError

    def abandon(self) -> None:
        self.closed = True
        self.inbox.put(b"")
        self.acknowledged.set()

    def close(self) -> None:
        self.abandon()
        with contextlib.suppress(Broken):
            self._channel.send(wire.NET_CLOSE, self.number)


Serve = Callable[[Connection], None]


class Connections:
    """An honest guest keeps connections past the limit waiting, so one more is a lie."""

    def __init__(
        self, channel: Channel, server_for: Callable[[int], Serve | None], limit: int
    ) -> None:
        """`server_for` gets the number of the task whose port a connection came to."""
        self._channel, self._server_for, self._limit = channel, server_for, limit
        self._open: dict[int, Connection] = {}
        self._inward: dict[int, Connection] = {}
        self._numbers = itertools.count(wire.INWARD)

    def inward(self) -> Connection:
        """One that a task will give a descriptor in the guest. It lasts until `forget`."""
        connection = Connection(self._channel, next(self._numbers))
        return self._inward.setdefault(connection.number, connection)

    def forget(self, connection: Connection) -> None:
        self._inward.pop(connection.number, None)
        connection.close()

    def handle(self, kind: int, number: int, payload: bytes) -> None:
        connection = self._open.get(number) or self._inward.get(number)
        if kind == wire.NET_OPEN:
            if connection or number >= wire.INWARD or len(self._open) >= self._limit:
                raise Broken("it opened more connections than it may")
            connection = self._open[number] = Connection(self._channel, number)
            serve = self._server_for(int.from_bytes(payload[:4]))
            threading.Thread(
                target=self._run, args=(number, connection, serve), daemon=True
            ).start()
        elif connection is None or connection.closed:
            return
        elif kind == wire.NET_ACK:
            connection.acknowledged.set()
        elif kind == wire.NET_CLOSE:
            connection.abandon()
        elif len(payload) > wire.NET_CHUNK or not connection.inbox.empty():
            raise Broken("it sent network data out of turn")
        else:
            connection.inbox.put(payload)

    def _run(self, number: int, connection: Connection, serve: Serve | None) -> None:
        try:
            with contextlib.suppress(OSError, Broken):
                if serve:
                    serve(connection)
        finally:
            del self._open[number]  # before the guest hears of it, and opens the next
            connection.close()

    def abandon(self) -> None:
        for connection in (*self._open.copy().values(), *self._inward.copy().values()):
            connection.abandon()
