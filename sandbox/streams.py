"""The sandbox's proxy connections, carried over the channel. Each is served by its own thread."""

import contextlib
import queue
import threading
from collections.abc import Callable

from fumehood.sandbox.channel import Broken, Channel
from fumehood.sandbox.guest import wire

IDLE_SECONDS = 300


class Stream:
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


class Streams:
    """An honest guest keeps connections past the limit waiting, so one more is a lie."""

    def __init__(self, channel: Channel, serve: Callable[[Stream], None], limit: int) -> None:
        self._channel, self._serve, self._limit = channel, serve, limit
        self._open: dict[int, Stream] = {}

    def handle(self, kind: int, number: int, payload: bytes) -> None:
        stream = self._open.get(number)
        if kind == wire.NET_OPEN:
            if stream or len(self._open) >= self._limit:
                raise Broken("it opened more connections than it may")
            stream = self._open[number] = Stream(self._channel, number)
            threading.Thread(target=self._run, args=(number, stream), daemon=True).start()
        elif stream is None or stream.closed:
            return
        elif kind == wire.NET_ACK:
            stream.acknowledged.set()
        elif kind == wire.NET_CLOSE:
            stream.abandon()
        elif len(payload) > wire.NET_CHUNK or not stream.inbox.empty():
            raise Broken("it sent network data out of turn")
        else:
            stream.inbox.put(payload)

    def _run(self, number: int, stream: Stream) -> None:
        try:
            with contextlib.suppress(OSError, Broken):
                self._serve(stream)
        finally:
            del self._open[number]  # before the guest hears of it, and opens the next
            stream.close()

    def abandon(self) -> None:
        for stream in list(self._open.values()):
            stream.abandon()
