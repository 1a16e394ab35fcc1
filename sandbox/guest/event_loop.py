"""The guest's end of the channel, and the descriptors that it waits on."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import select
import time
from collections.abc import Callable, Iterator
from typing import Any

from fumehood.sandbox.guest import wire

_SET_PIPE_SIZE = 1031

readers: dict[int, Callable[[], None]] = {}
writers: dict[int, Callable[[], None]] = {}
_unsent = bytearray()
_next_pulse = 0.0


def send(kind: int, number: int, payload: bytes = b"") -> None:
    """Queue a frame. Frames leave together, so that a short call wakes the engine once."""
    _unsent.extend(wire.HEADER.pack(kind, number, len(payload)))
    _unsent.extend(payload)
    if len(_unsent) >= wire.NET_CHUNK:
        flush()


def send_json(kind: int, number: int, value: Any) -> None:
    send(kind, number, json.dumps(value).encode())


def pulse() -> None:
    """To be called at every step of long work. Once a second, it tells the worker."""
    global _next_pulse
    if (now := time.monotonic()) > _next_pulse:
        send(wire.PULSE, 0)
        flush()
        _next_pulse = now + 1


def flush() -> None:
    while _unsent:
        del _unsent[: os.write(1, _unsent)]


def receive() -> tuple[int, int, bytes]:
    kind, number, size = wire.HEADER.unpack(_exactly(wire.HEADER.size))
    return kind, number, _exactly(size)


def _exactly(size: int) -> bytes:
    parts = []
    while size:
        parts.append(os.read(0, size))
        if not parts[-1]:
            os._exit(0)  # the worker is gone, and the container goes with PID 1
        size -= len(parts[-1])
    return b"".join(parts)


@contextlib.contextmanager
def wide_input() -> Iterator[None]:
    """Lets the engine relay bytes while the guest is busy. A user's pipes share a small quota."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(0, _SET_PIPE_SIZE, wire.CHUNK)
    yield
    with contextlib.suppress(OSError):
        fcntl.fcntl(0, _SET_PIPE_SIZE, 1 << 16)


def close(fd: int) -> None:
    readers.pop(fd, None)
    writers.pop(fd, None)
    os.close(fd)


def turn(seconds: float | None) -> None:
    """Wait for descriptors, at most so long, and serve those that are ready."""
    flush()
    poll = select.poll()
    for fd in readers.keys() | writers.keys():
        poll.register(fd, select.POLLIN * (fd in readers) | select.POLLOUT * (fd in writers))
    for fd, _ in poll.poll(None if seconds is None else max(seconds, 0) * 1000):
        for waiting in (readers, writers):
            if fd in waiting:
                with contextlib.suppress(BlockingIOError):
                    waiting[fd]()
