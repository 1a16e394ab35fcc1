"""The worker's end of a container's stdin and stdout. Treat everything read here as hostile."""

import contextlib
import select
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable, Iterator

from fumehood.sandbox.guest import wire

# Docker puts this header before each piece of output. It has the stream's number and the length.
_DOCKER_HEADER = struct.Struct(">BxxxI")
_DOCKER_STDOUT = 1
_STDERR_TAIL_BYTES = 2000
# A send fails once the guest has neither read a byte nor sent a pulse for this long.
_STALL_SECONDS = 20
_SEND_POLL_MILLISECONDS = 1000
# A non-blocking socket raises one of these when it is not ready.
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Broken(Exception):
    """The container is gone, is stuck or broke the protocol, and will not be used again.

    The message is a clause that says why, such as "it stopped reading".
    """


class Exited(Broken):
    """The container hung up. Only the Docker engine knows why."""


class Channel:
    """Carries frames to and from a container, over the socket attached to its stdin and stdout.

    Any thread may send, but only one may read. Sending and reading may raise `Broken`.
    """

    def __init__(self, connection: socket.socket, release: Callable[[], None]) -> None:
        """Take over `connection`. `close` calls `release` to free whatever else keeps it open."""
        self._release = release
        connection.setblocking(False)
        self._socket = connection
        # A TLS socket must not be read and written at once, so every use takes this lock.
        self._socket_lock = threading.Lock()
        # This lock keeps the frames of different threads from interleaving.
        self._send_lock = threading.Lock()
        self._unread = bytearray()
        # This is the monotonic time at which a guest that is too busy to read last said so.
        self.last_pulse = 0.0
        # The end of the container's stderr is kept, to explain a guest that fails.
        self.stderr = b""

    def send(self, kind: int, number: int, payload: bytes = b"") -> None:
        """Send one frame of a `kind` from `wire`, for the task or connection with this `number`."""
        self.send_raw(wire.HEADER.pack(kind, number, len(payload)) + payload)

    def send_raw(self, data: bytes) -> None:
        """Write all of `data` to the container's stdin, without adding a frame header.

        Raises `Exited` if the container has hung up, and `Broken` if it has stopped reading.
        """
        unsent = memoryview(data)
        last_sent = time.monotonic()
        with self._send_lock:
            try:
                while unsent:
                    try:
                        with self._socket_lock:
                            count = self._socket.send(unsent)
                        unsent = unsent[count:]
                        last_sent = time.monotonic()
                    except _WOULD_BLOCK:
                        if time.monotonic() > max(last_sent, self.last_pulse) + _STALL_SECONDS:
                            # Half a frame may have gone out, so nothing else can follow it.
                            self.hang_up()
                            raise Broken("it stopped reading") from None
                        self._wait_for_socket(select.POLLOUT, _SEND_POLL_MILLISECONDS)
            except (OSError, ValueError):
                raise Exited("it exited") from None

    def frames(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield each frame from the guest as its kind, its task or connection number, and payload.

        Ends only by raising: `Exited` when the container hangs up, or `Broken` for a frame that is
        too large.
        """
        pending = bytearray()
        for data in self._read_stdout():
            pending += data
            while len(pending) >= wire.HEADER.size:
                kind, number, size = wire.HEADER.unpack_from(pending)
                if size > wire.MAX_FRAME:
                    raise Broken("it sent an oversized frame")
                end = wire.HEADER.size + size
                if len(pending) < end:
                    break
                payload = bytes(pending[wire.HEADER.size : end])
                del pending[:end]
                yield kind, number, payload

    def _read_stdout(self) -> Iterator[bytes]:
        """Yield the container's stdout as it arrives, and keep the end of its stderr in `stderr`.

        Docker wraps the two streams in frames of its own, which are taken off here.
        """
        while True:
            stream, size = _DOCKER_HEADER.unpack(self._read_exactly(_DOCKER_HEADER.size))
            data = self._read_exactly(size)
            if stream == _DOCKER_STDOUT:
                yield data
            else:
                self.stderr = (self.stderr + data)[-_STDERR_TAIL_BYTES:]

    def _read_exactly(self, size: int) -> bytes:
        """Wait for the socket's next `size` bytes and return them. Raises `Exited` at its end."""
        try:
            while len(self._unread) < size:
                # Polling cannot see bytes that TLS has already decrypted and buffered.
                if not (isinstance(self._socket, ssl.SSLSocket) and self._socket.pending()):
                    self._wait_for_socket(select.POLLIN, None)
                with contextlib.suppress(*_WOULD_BLOCK), self._socket_lock:
                    received = self._socket.recv(wire.NET_CHUNK)
                    if not received:
                        raise Exited("it exited")
                    self._unread += received
        except (OSError, ValueError):
            raise Exited("it exited") from None
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    def _wait_for_socket(self, event: int, milliseconds: int | None) -> None:
        """Wait until the socket has the poll `event`, or `milliseconds` pass. None is no limit."""
        poll = select.poll()
        poll.register(self._socket, event)
        poll.poll(milliseconds)

    def hang_up(self) -> None:
        """Shut the socket down both ways, which ends the guest and wakes the reading thread."""
        with contextlib.suppress(OSError), self._socket_lock:
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Close the socket, and release whatever else keeps it open."""
        with self._socket_lock:
            self._socket.close()
            self._release()
