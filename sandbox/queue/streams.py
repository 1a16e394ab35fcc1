"""Two-way streams of messages between a caller and a worker, for bytes that are too many to log.

They use pub/sub, which Redis neither stores nor writes to disk, and which loses messages whenever
a connection drops. So messages are numbered, and the sender keeps each until it is acknowledged.
A stream then goes on from where it broke, or fails, and never has a hole.
"""

import collections
import contextlib
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import Literal, Self

from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Connection, Subscription
from fumehood.sandbox.queue.link import RedisError
from fumehood.tools.result import Failure

_WINDOW = 3 * 1024 * 1024  # bytes not yet taken by the peer. Redis hangs up on a backlog of 8 MiB.
_HEARTBEAT, _SILENCE = 0.5, 30.0  # seconds

# kind, messages sent (for DATA and END: this one's number), received, and taken by the reader
_HEADER = struct.Struct(">BQQQ")
_DATA, _END, _STATUS, _AGAIN, _CLOSE = range(5)

Side = Literal["caller", "worker"]


class StreamBroken(Failure):
    """The other end has gone, or has been silent for too long."""


class Stream:
    """One end. One thread may send while another receives, and both may raise `StreamBroken`.

    While either waits, it calls `check` a few times a second, which may raise to end the wait.
    One end `is_first` to listen, and that is the worker's unless both say otherwise.
    """

    def __init__(
        self,
        db: Connection,
        name: str,
        side: Side,
        check: Callable[[], None] = lambda: None,
        is_first: bool | None = None,
    ) -> None:
        self._db, self._check = db, check
        self._own = f"{keys.STREAM}{name}:{side}"
        self._peer = f"{keys.STREAM}{name}:{'caller' if side == 'worker' else 'worker'}"
        self._changed = threading.Condition()
        self._sending = threading.Lock()  # so that messages leave in order
        self._untaken: collections.deque[tuple[int, int, bytes]] = collections.deque()
        self._inbox: collections.deque[tuple[int, bytes]] = collections.deque()
        self._sent = self._received = self._taken = self._in_flight = self._peer_received = 0
        self._asked_for = -1  # the message that the peer was last asked to send again
        self._heard = time.monotonic()
        self._has_peer = side == "caller" if is_first is None else not is_first
        self._broken = ""
        self._closed = False
        frames = Subscription(db, self._own, buffer=1 << 20)
        self._signal(_STATUS)
        threading.Thread(target=self._listen, args=(frames,), name="stream", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, message: bytes) -> None:
        """Waits while the peer is far behind."""
        self._send(_DATA, message)

    def end(self) -> None:
        """Say that all is sent, and wait until it has all arrived."""
        self._send(_END, b"")
        self._wait(lambda: self._peer_received == self._sent)

    def receive(self) -> bytes | None:
        """The next message, or None after the peer's `end`."""
        self._wait(lambda: bool(self._inbox))
        with self._changed:
            if self._inbox[0][0] == _END:
                return None
            self._taken += 1
            message = self._inbox.popleft()[1]
        self._signal(_STATUS)
        return message

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.receive, None)

    def wait_closed(self) -> None:
        """Until either end hangs up, whatever `check` says."""
        with self._changed:
            self._changed.wait_for(lambda: self._broken)

    @property
    def is_broken(self) -> bool:
        """Whether either end has hung up, or gone silent."""
        return bool(self._broken)

    @property
    def traffic(self) -> int:
        """A count that rises with each message, either way."""
        return self._sent + self._received

    def close(self) -> None:
        """Hang up. Never raises."""
        with self._changed:
            was_closed, self._closed = self._closed, True
            self._broken = self._broken or "it was closed"
            self._changed.notify_all()
        if not was_closed:
            self._signal(_CLOSE)
            self._publish(self._own, _HEADER.pack(_CLOSE, 0, 0, 0))  # wakes our own listener

    def _send(self, kind: int, message: bytes) -> None:
        self._wait(lambda: self._has_peer and self._in_flight < _WINDOW and not self._broken)
        with self._sending:
            with self._changed:
                self._untaken.append((self._sent, kind, message))
                self._in_flight += len(message) + 1024  # so that tiny messages are bounded too
            self._transmit(self._sent, kind, message)
            self._sent += 1

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: is_ready() or self._broken, 0.1)
                if is_ready():
                    return
                if self._broken:
                    raise StreamBroken(f"The transfer broke off, because {self._broken}.")
            try:
                self._check()
            except StreamBroken:
                if not is_ready():  # the peer may have finished just now
                    raise

    def _transmit(self, number: int, kind: int, message: bytes) -> None:
        self._publish(self._peer, _HEADER.pack(kind, number, self._received, self._taken) + message)

    def _signal(self, kind: int) -> None:
        self._transmit(self._sent, kind, b"")

    def _publish(self, channel: str, frame: bytes) -> None:
        with contextlib.suppress(RedisError):  # the peer will ask for it again
            self._db.together(("PUBLISH", channel, frame))

    def _listen(self, frames: Subscription) -> None:
        beaten = time.monotonic()
        while not self._broken:
            if frame := frames.next(_HEARTBEAT):
                self._hear(frame)
            if (now := time.monotonic()) - beaten >= _HEARTBEAT:
                self._heard += max(now - beaten - 5, 0)  # this process was the one that stalled
                beaten, self._asked_for = now, -1
                self._signal(_STATUS)
            if now - self._heard > _SILENCE:
                self._break(f"the other end was silent for {_SILENCE:g} s")
        frames.close()

    def _break(self, why: str) -> None:
        with self._changed:
            self._broken = self._broken or why
            self._changed.notify_all()

    def _hear(self, frame: bytes) -> None:
        kind, number, peer_received, peer_taken = _HEADER.unpack_from(frame)
        is_next = kind in (_DATA, _END) and number == self._received
        with self._changed:
            self._heard, self._has_peer = time.monotonic(), True
            self._peer_received = max(self._peer_received, peer_received)
            while self._untaken and self._untaken[0][0] < peer_taken:
                self._in_flight -= len(self._untaken.popleft()[2]) + 1024
            if is_next:
                self._inbox.append((kind, frame[_HEADER.size :]))
                self._received += 1
            self._changed.notify_all()
        if kind == _CLOSE:
            self._break("the other end hung up")
        elif is_next and kind == _END:
            self._signal(_STATUS)
        elif number > self._received != self._asked_for:  # the peer has sent more than arrived
            self._asked_for = self._received
            self._signal(_AGAIN)
        if kind == _AGAIN:
            with self._sending:
                with self._changed:
                    lost = [sent for sent in self._untaken if sent[0] >= peer_received]
                for sent in lost:
                    self._transmit(*sent)
