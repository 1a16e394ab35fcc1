"""Byte streams that are carried over a container's channel, each under a number of its own.

The guest opens an outward connection when a program in the sandbox connects to the proxy. The
worker opens an inward one to reach into the sandbox, as it does for an attachment.
"""

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable

from fumehood.sandbox.container.channel import Broken, Channel
from fumehood.sandbox.guest import wire

# A proxy connection is given up after this long without traffic.
IDLE_SECONDS = 300
# The payload of a NET_OPEN frame starts with a task's number, in this many bytes.
_TASK_NUMBER_BYTES = 4


class ChannelConnection:
    """The worker's end of one two-way byte stream with the guest, carried over the channel.

    Only one chunk is in flight each way, so neither end can fill the other's memory.
    """

    def __init__(self, channel: Channel, number: int) -> None:
        """Make the end of connection `number`. Numbers from `wire.INWARD` on are inward ones."""
        self._channel = channel
        self.number = number
        is_outward = number < wire.INWARD
        self._write_timeout = IDLE_SECONDS if is_outward else None
        # Chunks from the guest wait here to be read. An empty one marks the end.
        self.inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        # This is set when the guest has taken the last chunk that was written.
        self.acknowledged = threading.Event()
        self.closed = False

    def read(self, timeout: float | None = IDLE_SECONDS) -> bytes:
        """Return the guest's next chunk and let it send another, or return b"" at the end.

        Raises `TimeoutError` after `timeout` seconds, unless that is None, and `Broken` if the
        channel fails.
        """
        if self.closed and self.inbox.empty():
            return b""
        try:
            data = self.inbox.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError from None
        if data:
            self._channel.send(wire.NET_ACK, self.number)
        return data

    def write(self, data: bytes) -> None:
        """Send `data` to the guest in chunks, and wait for each to be acknowledged.

        Raises `ConnectionResetError` if the connection is closed, or is an outward one whose
        chunk has waited for `IDLE_SECONDS`. Raises `Broken` if the channel fails.
        """
        for start in range(0, len(data), wire.NET_CHUNK):
            self.acknowledged.clear()
            if not self.closed:
                self._channel.send(wire.NET_DATA, self.number, data[start : start + wire.NET_CHUNK])
            if self.closed or not self.acknowledged.wait(self._write_timeout):
                raise ConnectionResetError

    def mark_closed(self) -> None:
        """Mark the connection closed and wake its reader and writer, without telling the guest."""
        self.closed = True
        self.inbox.put(b"")
        self.acknowledged.set()

    def close(self) -> None:
        """Close the connection, and tell the guest so if the channel still works."""
        self.mark_closed()
        with contextlib.suppress(Broken):
            self._channel.send(wire.NET_CLOSE, self.number)


# Such a function serves one outward connection to its end, in a thread of its own.
Serve = Callable[[ChannelConnection], None]


class Connections:
    """Tracks the open connections of one channel, and routes the guest's network frames to them."""

    def __init__(
        self, channel: Channel, server_for: Callable[[int], Serve | None], limit: int
    ) -> None:
        """Allow the guest `limit` outward connections at a time.

        `server_for` gets the number of the task whose proxy port a connection came to. It returns
        the function that will serve the connection, or None to have it closed at once.
        """
        self._channel = channel
        self._server_for = server_for
        self._limit = limit
        self._outward: dict[int, ChannelConnection] = {}
        self._inward: dict[int, ChannelConnection] = {}
        self._inward_numbers = itertools.count(wire.INWARD)

    def open_inward(self) -> ChannelConnection:
        """Return a new connection into the sandbox, which lasts until it is passed to `forget`.

        Put its number in a task, and the guest will join it to a file descriptor.
        """
        connection = ChannelConnection(self._channel, next(self._inward_numbers))
        self._inward[connection.number] = connection
        return connection

    def forget(self, connection: ChannelConnection) -> None:
        """Close a connection that `inward` made, and stop routing frames to it."""
        self._inward.pop(connection.number, None)
        connection.close()

    def handle_frame(self, kind: int, number: int, payload: bytes) -> None:
        """Act on one `wire.NET_*` frame that the guest sent for the connection with this `number`.

        A late frame for a closed connection is ignored. Raises `Broken` if the guest opens a
        connection that it may not, or sends more data than one chunk at a time.
        """
        connection = self._outward.get(number) or self._inward.get(number)
        if kind == wire.NET_OPEN:
            # An honest guest keeps connections past the limit waiting, and does not open them.
            if connection or number >= wire.INWARD or len(self._outward) >= self._limit:
                raise Broken("it opened more connections than it may")
            self._accept(number, task_number=int.from_bytes(payload[:_TASK_NUMBER_BYTES]))
        elif connection is None or connection.closed:
            return
        elif kind == wire.NET_ACK:
            connection.acknowledged.set()
        elif kind == wire.NET_CLOSE:
            connection.mark_closed()
        elif len(payload) > wire.NET_CHUNK or not connection.inbox.empty():
            raise Broken("it sent network data out of turn")
        else:
            connection.inbox.put(payload)

    def _accept(self, number: int, task_number: int) -> None:
        """Start a thread to serve outward connection `number`, which came to a task's proxy port.

        `task_number` is 0 for the port that all tasks share.
        """
        connection = ChannelConnection(self._channel, number)
        self._outward[number] = connection
        serve = self._server_for(task_number)
        threading.Thread(
            target=self._serve_and_close, args=(connection, serve), daemon=True
        ).start()

    def _serve_and_close(self, connection: ChannelConnection, serve: Serve | None) -> None:
        """Run `serve`, if given, on an outward connection, and then close the connection."""
        try:
            with contextlib.suppress(OSError, Broken):
                if serve:
                    serve(connection)
        finally:
            # Free the place under the limit first: a guest that hears of the close opens the next.
            del self._outward[connection.number]
            connection.close()

    def mark_all_closed(self) -> None:
        """Mark every connection closed without telling the guest, once the channel has ended."""
        for connection in (*self._outward.copy().values(), *self._inward.copy().values()):
            connection.mark_closed()
