"""The sandbox's proxy connections, carried over the channel. Each is served by its own thread."""

import contextlib
import queue
import threading
from collections.abc import Callable

from fumehood.sandbox.container.channel import Broken, Channel
from fumehood.sandbox.guest import wire

IDLE_SECONDS = 300


class Connection:
    """One chunk is in flight each way, so neither end can fill the other's memory."""

    def __init__(self, channel: Channel, number: int) -> None:
        self._channel, self._number = channel, number
        self.inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.acknowledged = threading.Event()
        self.closed = False

    def read(self, timeout: float | None = IDLE_SECONDS) -> bytes:
        try:
            data = b"" if self.closed else self.inbox.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError from None
        if data:
            self._channel.send(wire.NET_ACK, self._number)
        return data

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), wire.NET_CHUNK):
            self.acknowledged.clear()
            if not self.closed:
                self._channel.send(
                    wire.NET_DATA, self._number, data[start : start + wire.NET_CHUNK]
                )
            if self.closed or not self.acknowledged.wait(IDLE_SECONDS):
                raise ConnectionResetError

    def abandon(self) -> None:
        self.closed = True
        self.inbox.put(b"")
        self.acknowledged.set()

    def close(self) -> None:
        self.abandon()
        with contextlib.suppress(Broken):
            self._channel.send(wire.NET_CLOSE, self._number)


Serve = Callable[[Connection], None]


class Connections:
    """An honest guest keeps connections past the limit waiting, so one more is a lie."""

    def __init__(
        self, channel: Channel, server_for: Callable[[int], Serve | None], limit: int
    ) -> None:
        """`server_for` gets the number of the task whose port a connection came to."""
        self._channel, self._server_for, self._limit = channel, server_for, limit
        self._open: dict[int, Connection] = {}

    def handle(self, kind: int, number: int, payload: bytes) -> None:
        connection = self._open.get(number)
        if kind == wire.NET_OPEN:
            if connection or len(self._open) >= self._limit:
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
        for connection in list(self._open.values()):
            connection.abandon()
