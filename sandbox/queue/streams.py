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

from redis import RedisError

from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Database, Subscription
from fumehood.tools.result import Failure

# A sender waits while the peer has yet to take this many bytes. Redis hangs up on a backlog of
# 8 MiB.
_WINDOW = 3 * 1024 * 1024
# Each message counts for this many bytes more, so that the window bounds tiny messages too.
_MESSAGE_OVERHEAD = 1024
# Each end sends its status after this many seconds.
_HEARTBEAT = 0.5
# The stream breaks after this many seconds without a frame from the peer.
_SILENCE = 30.0
# If our own heartbeats are over this many seconds apart, this process was the one that stalled.
_STALL_SECONDS = 5
_CHECK_SECONDS = 0.1

# A frame's header has its kind, and how many messages its sender has sent, has received, and has
# given to its reader. In DATA and END, the count of those sent is also the message's own number.
_HEADER = struct.Struct(">BQQQ")
# DATA carries a message, and END follows the last one. STATUS has only the header's counts. AGAIN
# asks for the messages that have not been received, and CLOSE hangs up.
_DATA, _END, _STATUS, _AGAIN, _CLOSE = range(5)

Side = Literal["caller", "worker"]


class StreamBroken(Failure):
    """Raised when the other end of a stream has gone, or has been silent for too long."""


class Stream:
    """Sends and receives messages at one end of a stream.

    One thread may send while another receives, and both may raise `StreamBroken`.
    """

    def __init__(
        self,
        db: Database,
        name: str,
        side: Side,
        check: Callable[[], None] = lambda: None,
        is_first: bool | None = None,
    ) -> None:
        """Start to listen at one `side` of the stream that both ends know by `name`.

        While a send or a receive waits, it calls `check` a few times a second, which may raise to
        end the wait. The end that `is_first` to listen sends no message until it hears from the
        other. That is the worker's end, unless both say otherwise.
        """
        self._db = db
        self._check = check
        peer_side = "caller" if side == "worker" else "worker"
        self._own_channel = f"{keys.STREAM}{name}:{side}"
        self._peer_channel = f"{keys.STREAM}{name}:{peer_side}"
        self._changed = threading.Condition()
        # This lock makes messages leave in order.
        self._sending = threading.Lock()
        # This has the number, kind and bytes of each message that the peer's reader has not taken.
        self._untaken: collections.deque[tuple[int, int, bytes]] = collections.deque()
        # This has the kind and bytes of each message that our reader has not taken.
        self._inbox: collections.deque[tuple[int, bytes]] = collections.deque()
        # These four count messages.
        self._sent = 0
        self._received = 0
        self._taken = 0
        self._peer_received = 0
        self._bytes_in_flight = 0
        # The peer was last asked to send again from this message on.
        self._asked_for: int | None = None
        self._last_heard_at = time.monotonic()
        if is_first is None:
            is_first = side == "worker"
        self._has_peer = not is_first
        # This is empty until the stream is broken or closed.
        self._why_broken = ""
        self._closed = False
        frames = Subscription(db, self._own_channel)
        self._send_control(_STATUS)
        threading.Thread(target=self._listen, args=(frames,), name="stream", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, message: bytes) -> None:
        """Send a message, after waiting while the peer is far behind. Raises `StreamBroken`."""
        self._send(_DATA, message)

    def end(self) -> None:
        """Tell the peer that all is sent, and wait until it has all arrived.

        Raises `StreamBroken`.
        """
        self._send(_END, b"")
        self._wait(lambda: self._peer_received == self._sent)

    def receive(self) -> bytes | None:
        """Wait for the next message and return it, or return None after the peer's `end`.

        Raises `StreamBroken`.
        """
        self._wait(lambda: bool(self._inbox))
        with self._changed:
            kind, message = self._inbox[0]
            if kind == _END:
                return None
            self._taken += 1
            self._inbox.popleft()
        self._send_control(_STATUS)
        return message

    def __iter__(self) -> Iterator[bytes]:
        """Iterate over the peer's messages, until its `end`."""
        return iter(self.receive, None)

    def wait_closed(self) -> None:
        """Wait until either end hangs up or the peer goes silent, without calling `check`."""
        with self._changed:
            self._changed.wait_for(lambda: self._why_broken)

    @property
    def is_broken(self) -> bool:
        """Return whether either end has hung up, or gone silent."""
        return bool(self._why_broken)

    @property
    def traffic(self) -> int:
        """Return a count that rises with each message, sent or received."""
        return self._sent + self._received

    def close(self) -> None:
        """Hang up the stream, and tell the peer. Never raises."""
        with self._changed:
            was_closed = self._closed
            self._closed = True
            self._why_broken = self._why_broken or "it was closed"
            self._changed.notify_all()
        if not was_closed:
            self._send_control(_CLOSE)
            # This wakes our own listener.
            self._publish(self._own_channel, _HEADER.pack(_CLOSE, 0, 0, 0))

    def _send(self, kind: int, message: bytes) -> None:
        """Send a numbered DATA or END message once the window has room, and keep it to resend."""
        self._wait(
            lambda: self._has_peer and self._bytes_in_flight < _WINDOW and not self._why_broken
        )
        with self._sending:
            with self._changed:
                self._untaken.append((self._sent, kind, message))
                self._bytes_in_flight += len(message) + _MESSAGE_OVERHEAD
            self._transmit(self._sent, kind, message)
            self._sent += 1

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        """Wait until `is_ready` returns True, calling `check` meanwhile.

        Raises `StreamBroken` if the stream breaks first, and whatever `check` raises.
        """
        while True:
            with self._changed:
                self._changed.wait_for(lambda: is_ready() or self._why_broken, _CHECK_SECONDS)
                if is_ready():
                    return
                if self._why_broken:
                    raise StreamBroken(f"The transfer broke off, because {self._why_broken}.")
            try:
                self._check()
            except StreamBroken:
                if not is_ready():  # The peer may have finished just now.
                    raise

    def _transmit(self, number: int, kind: int, message: bytes) -> None:
        """Publish one frame to the peer, with this end's counts in its header."""
        self._publish(
            self._peer_channel, _HEADER.pack(kind, number, self._received, self._taken) + message
        )

    def _send_control(self, kind: int) -> None:
        """Send the peer a frame without a message, whose kind is STATUS, AGAIN or CLOSE."""
        self._transmit(self._sent, kind, b"")

    def _publish(self, channel: str, frame: bytes) -> None:
        """Publish a frame on a channel. It gets one try, and is lost if Redis fails."""
        with contextlib.suppress(RedisError):  # The peer will ask for it again.
            self._db.send_once(("PUBLISH", channel, frame), is_awaited=False)

    def _listen(self, frames: Subscription) -> None:
        """Handle the peer's frames and send heartbeats, until the stream breaks.

        This runs in the stream's own thread, and breaks the stream if the peer goes silent.
        """
        last_heartbeat = time.monotonic()
        while not self._why_broken:
            if frame := frames.next(_HEARTBEAT):
                self._handle_frame(frame)
            now = time.monotonic()
            if now - last_heartbeat >= _HEARTBEAT:
                # The time for which this process stalled does not count as the peer's silence.
                self._last_heard_at += max(now - last_heartbeat - _STALL_SECONDS, 0)
                last_heartbeat = now
                self._asked_for = None
                self._send_control(_STATUS)
            if now - self._last_heard_at > _SILENCE:
                self._break(f"the other end was silent for {_SILENCE:g} s")
        frames.close()

    def _break(self, why: str) -> None:
        """Mark the stream as broken and wake all who wait. The first reason given is kept."""
        with self._changed:
            self._why_broken = self._why_broken or why
            self._changed.notify_all()

    def _handle_frame(self, frame: bytes) -> None:
        """Act on a frame from the peer: note its counts, and accept its message if it is next.

        This also asks for messages that were lost, resends those that the peer asks for, and breaks
        the stream if the peer has hung up.
        """
        kind, number, peer_received, peer_taken = _HEADER.unpack_from(frame)
        is_next = kind in (_DATA, _END) and number == self._received
        with self._changed:
            self._last_heard_at = time.monotonic()
            self._has_peer = True
            self._peer_received = max(self._peer_received, peer_received)
            self._drop_taken(peer_taken)
            if is_next:
                self._inbox.append((kind, frame[_HEADER.size :]))
                self._received += 1
            self._changed.notify_all()
        if kind == _CLOSE:
            self._break("the other end hung up")
        elif is_next and kind == _END:
            self._send_control(_STATUS)
        elif number > self._received and self._asked_for != self._received:
            # The peer has sent more than has arrived.
            self._asked_for = self._received
            self._send_control(_AGAIN)
        if kind == _AGAIN:
            self._resend_from(peer_received)

    def _drop_taken(self, peer_taken: int) -> None:
        """Forget the first `peer_taken` messages, which the peer's reader has taken.

        The caller must have the lock of `_changed`.
        """
        while self._untaken and self._untaken[0][0] < peer_taken:
            _number, _kind, message = self._untaken.popleft()
            self._bytes_in_flight -= len(message) + _MESSAGE_OVERHEAD

    def _resend_from(self, first_number: int) -> None:
        """Send the peer again, in order, every message from this number on."""
        with self._sending:
            with self._changed:
                untaken = list(self._untaken)
            for number, kind, message in untaken:
                if number >= first_number:
                    self._transmit(number, kind, message)
