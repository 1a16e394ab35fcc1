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

_F_SETPIPE_SZ = 1031
_DEFAULT_PIPE_SIZE = 1 << 16
_PULSE_SECONDS = 1

# These map a descriptor to the function to call when it can be read, or written.
readers: dict[int, Callable[[], None]] = {}
writers: dict[int, Callable[[], None]] = {}
_unsent = bytearray()
_next_pulse = 0.0


def send(kind: int, number: int, payload: bytes = b"") -> None:
    """Queue a frame for the worker.

    Frames leave together, so that a short call wakes the engine once.
    """
    _unsent.extend(wire.HEADER.pack(kind, number, len(payload)))
    _unsent.extend(payload)
    if len(_unsent) >= wire.NET_CHUNK:
        flush()


def send_json(kind: int, number: int, value: Any) -> None:
    """Queue a frame for the worker, with `value` as its JSON payload."""
    send(kind, number, json.dumps(value).encode())


def report_progress() -> None:
    """Tell the worker, at most once a second, that long work goes on. Call this at every step."""
    global _next_pulse
    now = time.monotonic()
    if now > _next_pulse:
        send(wire.PULSE, 0)
        flush()
        _next_pulse = now + _PULSE_SECONDS


def flush() -> None:
    """Write every queued frame to the worker, blocking until all are written."""
    while _unsent:
        written = os.write(1, _unsent)
        del _unsent[:written]


def receive() -> tuple[int, int, bytes]:
    """Wait for the worker's next frame, and return its kind, number and payload.

    The process exits if the worker has hung up.
    """
    kind, number, size = wire.HEADER.unpack(_read_exactly(wire.HEADER.size))
    return kind, number, _read_exactly(size)


def _read_exactly(size: int) -> bytes:
    """Read `size` bytes from the channel, or exit the process if the worker has hung up."""
    parts = []
    while size:
        part = os.read(0, size)
        if not part:
            os._exit(0)  # The container ends with PID 1.
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


@contextlib.contextmanager
def enlarged_input_pipe() -> Iterator[None]:
    """Enlarge the channel's input pipe for a block, so the engine can write while we are busy.

    The pipe shrinks again afterwards, because all of a user's pipes share a small quota.
    """
    with contextlib.suppress(OSError):
        fcntl.fcntl(0, _F_SETPIPE_SZ, wire.CHUNK)
    yield
    with contextlib.suppress(OSError):
        fcntl.fcntl(0, _F_SETPIPE_SZ, _DEFAULT_PIPE_SIZE)


def close(fd: int) -> None:
    """Stop waiting on a descriptor, and close it."""
    readers.pop(fd, None)
    writers.pop(fd, None)
    os.close(fd)


def run_once(seconds: float | None) -> None:
    """Send the queued frames, wait for descriptors, and call the callbacks of the ready ones.

    The wait lasts at most `seconds`, or has no limit if that is None.
    """
    flush()
    poll = select.poll()
    for fd in readers.keys() | writers.keys():
        wanted = select.POLLIN if fd in readers else 0
        if fd in writers:
            wanted |= select.POLLOUT
        poll.register(fd, wanted)
    milliseconds = None if seconds is None else max(seconds, 0) * 1000
    for fd, _ in poll.poll(milliseconds):
        for callbacks in (readers, writers):
            if fd in callbacks:
                with contextlib.suppress(BlockingIOError):
                    callbacks[fd]()
