"""The worker's end of a container's stdin and stdout. Everything read here is hostile."""

import contextlib
import select
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable, Iterator

from fumehood.sandbox.guest import wire

_DOCKER_HEADER = struct.Struct(">BxxxI")
_STALL_SECONDS = 20
_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Broken(Exception):
    """The container is gone, stuck or lying, and will not be used again."""


class Exited(Broken):
    """The container hung up. Only the engine knows why."""


class Channel:
    """Any thread may send, and one reads. Every method may raise `Broken`."""

    def __init__(self, connection: socket.socket, release: Callable[[], None]) -> None:
        self._release = release  # lets go of whatever else holds the socket open
        connection.setblocking(False)
        self._socket = connection
        self._using = threading.Lock()  # a TLS socket must not be read and written at once
        self._sending = threading.Lock()
        self._unread = bytearray()
        self.pulsed = 0.0  # when a guest that is too busy to read last said so
        self.stderr = b""  # the end of it, to explain a guest that fails

    def send(self, kind: int, number: int, payload: bytes = b"") -> None:
        self.send_raw(wire.HEADER.pack(kind, number, len(payload)) + payload)

    def send_raw(self, data: bytes) -> None:
        unsent, moved = memoryview(data), time.monotonic()
        with self._sending:
            try:
                while unsent:
                    try:
                        with self._using:
                            unsent = unsent[self._socket.send(unsent) :]
                        moved = time.monotonic()
                    except _NOT_YET:
                        if time.monotonic() > max(moved, self.pulsed) + _STALL_SECONDS:
                            self.hang_up()  # half a frame has gone out
                            raise Broken("it stopped reading") from None
                        self._wait(select.POLLOUT, 1000)
            except (OSError, ValueError):
                raise Exited("it exited") from None

    def frames(self) -> Iterator[tuple[int, int, bytes]]:
        pending = bytearray()
        for data in self._stdout():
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

    def _stdout(self) -> Iterator[bytes]:
        """Docker wraps the container's two streams in frames of its own."""
        while True:
            stream, size = _DOCKER_HEADER.unpack(self._exactly(_DOCKER_HEADER.size))
            data = self._exactly(size)
            if stream == 1:
                yield data
            else:
                self.stderr = (self.stderr + data)[-2000:]

    def _exactly(self, size: int) -> bytes:
        try:
            while len(self._unread) < size:
                if not (isinstance(self._socket, ssl.SSLSocket) and self._socket.pending()):
                    self._wait(select.POLLIN, None)
                with contextlib.suppress(*_NOT_YET), self._using:
                    if not (data := self._socket.recv(wire.NET_CHUNK)):
                        raise Exited("it exited")
                    self._unread += data
        except (OSError, ValueError):
            raise Exited("it exited") from None
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    def _wait(self, event: int, milliseconds: int | None) -> None:
        poll = select.poll()
        poll.register(self._socket, event)
        poll.poll(milliseconds)

    def hang_up(self) -> None:
        with contextlib.suppress(OSError), self._using:
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._using:
            self._socket.close()
            self._release()
