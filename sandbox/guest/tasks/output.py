"""A command's output, bounded while it is read."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from fumehood.sandbox.guest import wire

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import TaskEnd

_HEAD_BYTES = 3 * 1024 * 1024
_TAIL_BYTES = 1024 * 1024
_MAX_SAMPLE_BYTES = 4096
_MAX_COPIES = 4
# These are the paths of the copies of long output, oldest first.
_copies: list[str] = []


class BoundedOutput:
    """A task's output, of which the first 3 MiB and the last 1 MiB are kept."""

    def __init__(self) -> None:
        """Start with no output."""
        self._head = bytearray()
        self._tail = bytearray()
        self._total = 0
        self._total_at_last_sample = 0

    def add(self, data: bytes) -> None:
        """Append `data` to the output, dropping from the middle what no longer fits."""
        self._total += len(data)
        room = _HEAD_BYTES - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-_TAIL_BYTES]

    def _last_bytes(self, size: int) -> bytes:
        """Return the last `size` bytes of the output that is kept."""
        if not size:
            return b""
        ending = self._head[-size:] + self._tail[-size:]
        return bytes(ending[-size:])

    def take_sample(self) -> bytes:
        """Return the output since the last sample, for live viewers. A flood gives only its end."""
        size = self._total - self._total_at_last_sample
        self._total_at_last_sample = self._total
        if size > _MAX_SAMPLE_BYTES:
            return b"\n[...]\n" + self._last_bytes(_MAX_SAMPLE_BYTES)
        return self._last_bytes(size)

    def take_summary(self, task_number: int, limit: int) -> TaskEnd:
        """Return the `head`, `tail`, `bytes` and `copy` of a task's end, and free the output.

        Each of `head` and `tail` is enough to fill `limit` characters. If the worker may cut some
        of the output, `copy` is the path of a file with all that was kept.
        """
        head = self._head[: 2 * limit]
        tail = self._last_bytes(min(self._total - len(head), 2 * limit))
        if len(head) + len(tail) == self._total:
            head += tail
            tail = b""
        summary: TaskEnd = {
            "head": head.decode(errors="replace"),
            "tail": tail.decode(errors="replace"),
            "bytes": self._total,
            "copy": self._write_copy(task_number) if self._total > limit // 2 else "",
        }
        # A server that the command started keeps its FIFO open, and so keeps this object alive.
        self._head = bytearray()
        self._tail = bytearray()
        return summary

    def _write_copy(self, task_number: int) -> str:
        """Write the kept output to a file, and return its path, or "" if that fails.

        Only the latest few such files are kept.
        """
        path = f"{wire.RUN}/output-{task_number}.txt"
        _copies.append(path)
        if len(_copies) > _MAX_COPIES:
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
