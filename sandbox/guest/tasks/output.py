"""A command's output, bounded while it is read."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from fumehood.sandbox.guest import wire

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import TaskEnd

_HEAD = 3 * 1024 * 1024
_TAIL = 1024 * 1024
_LIVE = 4096
_COPIES = 4
_copies: list[str] = []


class Output:
    """Keeps the first 3 MiB and the last 1 MiB."""

    def __init__(self) -> None:
        self._head, self._tail = bytearray(), bytearray()
        self._total = self._shown = 0

    def add(self, data: bytes) -> None:
        self._total += len(data)
        room = _HEAD - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-_TAIL]

    def _last(self, size: int) -> bytes:
        return bytes((self._head[-size:] + self._tail[-size:])[-size:]) if size else b""

    def fresh(self) -> bytes:
        """What came since the last time, for those who watch. A flood is only sampled."""
        size, self._shown = self._total - self._shown, self._total
        return (b"\n[...]\n" if size > _LIVE else b"") + self._last(min(size, _LIVE))

    def summary(self, number: int, limit: int) -> TaskEnd:
        """Enough of each end to fill `limit` characters, and a copy if some may be cut."""
        head = self._head[: 2 * limit]
        tail = self._last(min(self._total - len(head), 2 * limit))
        if len(head) + len(tail) == self._total:
            head, tail = head + tail, b""
        summary: TaskEnd = {
            "head": head.decode(errors="replace"),
            "tail": tail.decode(errors="replace"),
            "bytes": self._total,
            "copy": self._copy(number) if self._total > limit // 2 else "",
        }
        self._head, self._tail = bytearray(), bytearray()  # a server's FIFO keeps this object alive
        return summary

    def _copy(self, number: int) -> str:
        path = f"{wire.RUN}/output-{number}.txt"
        _copies.append(path)
        if len(_copies) > _COPIES:
            with contextlib.suppress(OSError):
                os.unlink(_copies.pop(0))
        missing = self._total - len(self._head) - len(self._tail)
        gap = b"\n[%d bytes left out]\n" % missing if missing else b""
        try:
            with open(path, "xb") as file:
                file.writelines((self._head, gap, self._tail))
        except OSError:
            return ""
        return path
