"""Reads the events of inotify(7) out of the bytes that its descriptor gives."""

from __future__ import annotations

import struct
from collections.abc import Iterator

IN_Q_OVERFLOW = 0x4000
IN_ISDIR = 0x40000000
# An event starts with its watch, its mask, a cookie, and the length of the name that follows.
_EVENT_HEADER = struct.Struct("iIII")


def events_in(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield the watch, the mask and the name of each event in the bytes of one read."""
    end = 0
    while end < len(data):
        watch, mask, _, name_length = _EVENT_HEADER.unpack_from(data, end)
        end += _EVENT_HEADER.size + name_length
        yield watch, mask, data[end - name_length : end].rstrip(b"\0")
