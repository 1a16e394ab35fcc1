"""A kept process: one that outlives the call that started it, and is found again by its pid.

The guest keeps the last of its output. While somebody follows it, the process waits for the slowest
follower. While nobody does, older output is dropped.
"""

from __future__ import annotations

import base64
import collections
import contextlib
import functools
import math
import os
import signal
import time
from typing import TYPE_CHECKING, Any

from fumehood.sandbox.guest import event_loop, places, wire
from fumehood.sandbox.guest.confinement import procs
from fumehood.sandbox.guest.tasks import attached, child

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import StartKept

_MAX_KEPT_BYTES = 1 << 20
# Each piece of output counts as this many bytes more, for what it takes to keep it apart.
_PIECE_OVERHEAD = 64
# What a process has left in a pipe as it ends is read in at most so many reads.
_LAST_READS = 32


def _execute(number: int, task: StartKept) -> int:
    """Replace the forked child with a task's program. Return an exit code if it cannot start."""
    if task["terminal"]:
        attached.take_terminal()
    return child.exec_program(number, task)


class KeptProcess:
    """A process on pipes or on a terminal, with the last of its output."""

    def __init__(self, number: int, task: StartKept) -> None:
        """Start the process of the task `number`. Raises `OSError` if that is not possible."""
        self.tag = task["tag"]
        self.description = task["description"]
        self.exit_code: int | None = None
        self.ended_at = math.inf
        self.has_timed_out = False
        self._deadline = time.monotonic() + (task["lifetime"] or math.inf)
        # Each piece of output has its offset, the name of its stream, and its bytes.
        self._pieces: collections.deque[tuple[int, str, bytes]] = collections.deque()
        self.end_offset = 0
        # This has the offset from which each follower still needs the output.
        self.followers: dict[object, int] = {}
        self.unwritten = bytearray()
        self._closes_input = False
        self.has_terminal = bool(task["terminal"])
        self._input, outputs, child_fds = attached.open_standard_streams(task["terminal"])
        names = ["pty"] if self.has_terminal else ["stdout", "stderr"]
        self._outputs = dict(zip(outputs, names))
        try:
            self.pid = self._spawn(number, task, child_fds)
        except OSError:
            for fd in (self._input, *outputs):
                os.close(fd)
            raise
        finally:
            for fd in child_fds.values():
                os.close(fd)
        for fd in (self._input, *outputs):
            os.set_blocking(fd, False)
        self.tick()

    def _spawn(self, number: int, task: StartKept, child_fds: dict[int, int]) -> int:
        """Start a task's program or watcher with these descriptors, and return its pid."""
        if task["program"] == "watcher":
            from fumehood.sandbox.guest.tasks import folder_watch

            watch = functools.partial(folder_watch.run, number, task)
            return procs.spawn(child_fds, watch, self._on_exit)
        if not (task["terminal"] or task.get("user")):
            folder = os.path.join(places.workdir, task.get("cwd") or "")
            env = {**os.environ, **task.get("env", {})}
            program = procs.PlainProgram(number, task["argv"], env, folder)
            if pid := procs.spawn_without_fork(child_fds, program, self._on_exit):
                return pid
        return procs.spawn(child_fds, functools.partial(_execute, number, task), self._on_exit)

    def tick(self) -> None:
        """Kill the process if its time is over, and read its output only while there is room."""
        if self.exit_code is None and time.monotonic() > self._deadline:
            self.has_timed_out = True
            self.send_signal(signal.SIGKILL)
        needed_from = min(self.followers.values(), default=self.end_offset)
        kept_from = min(needed_from, self.end_offset - _MAX_KEPT_BYTES)
        while self._pieces and self._pieces[0][0] < kept_from:
            self._pieces.popleft()
        has_room = self.exit_code is not None or self.end_offset - needed_from < _MAX_KEPT_BYTES
        for fd in self._outputs:
            if has_room:
                event_loop.readers[fd] = functools.partial(self._read_and_trim, fd)
            else:
                event_loop.readers.pop(fd, None)

    def _read_and_trim(self, fd: int) -> None:
        """Read what waits in one of the outputs, and drop what is then too old."""
        self._read(fd)
        self.tick()

    def _read(self, fd: int) -> bool:
        """Keep one piece of an output, and return whether there was one.

        After the process has ended, what its children print is dropped, so that none blocks.
        """
        try:
            data = os.read(fd, wire.NET_CHUNK)
        except BlockingIOError:
            return False
        except OSError:  # A terminal gives an error once no process has it open.
            data = b""
        if not data:
            del self._outputs[fd]
            event_loop.close(fd)
        elif self.exit_code is None:
            self._pieces.append((self.end_offset, self._outputs[fd], data))
            self.end_offset += len(data) + _PIECE_OVERHEAD
        return bool(data)

    def _on_exit(self, exit_code: int) -> None:
        """Read the last output of the process, which has ended, and close its input."""
        for fd in list(self._outputs):
            for _ in range(_LAST_READS):
                if not self._read(fd):
                    break
        self._close_input()
        self.exit_code = exit_code
        self.ended_at = time.monotonic()
        self.tick()

    def news(self, offset: int, max_bytes: int) -> dict[str, Any]:
        """Return a `ProcessNews` with about so much of the output from an offset on."""
        first_kept = self._pieces[0][0] if self._pieces else self.end_offset
        has_gap = offset < first_kept
        runs: list[tuple[str, bytearray]] = []
        for start, stream, data in self._pieces:
            if start >= offset and max_bytes > 0:
                if not runs or runs[-1][0] != stream:
                    runs.append((stream, bytearray()))
                runs[-1][1].extend(data)
                max_bytes -= len(data) + _PIECE_OVERHEAD
                offset = start + len(data) + _PIECE_OVERHEAD
        offset = max(offset, first_kept)
        return {
            "pid": self.pid,
            "output": [(stream, base64.b64encode(data).decode()) for stream, data in runs],
            "offset": offset,
            "has_gap": has_gap,
            "exit_code": self.exit_code if offset >= self.end_offset else None,
            "timed_out": self.has_timed_out,
        }

    @property
    def takes_input(self) -> bool:
        """Return whether the process's input is still open."""
        return self._input >= 0 and not self._closes_input

    def write(self, data: bytes, is_last: bool) -> None:
        """Have bytes written to the process's input. If they are the last, that is then closed."""
        self.unwritten += data
        self._closes_input |= is_last
        if self._input >= 0:
            event_loop.writers[self._input] = self._write_input
            with contextlib.suppress(BlockingIOError):
                self._write_input()

    def _write_input(self) -> None:
        """Write what fits of the input, and close it if that was the last or it is broken."""
        try:
            del self.unwritten[: os.write(self._input, self.unwritten[: wire.NET_CHUNK])]
        except BlockingIOError:
            raise
        except OSError:
            self._close_input()
            return
        if not self.unwritten:
            del event_loop.writers[self._input]
            if self._closes_input:
                self._close_input()

    def _close_input(self) -> None:
        """Close the process's input if it is open, and forget what was still to be written."""
        self.unwritten.clear()
        if self._input >= 0:
            event_loop.close(self._input)
            self._input = -1

    def resize(self, rows: int, columns: int) -> None:
        """Set the size of the process's terminal."""
        attached.resize_terminal(self._input, rows, columns)

    def send_signal(self, number: int) -> None:
        """Send a signal to the process and to those in its group."""
        try:
            os.killpg(self.pid, number)
        except OSError:  # It has not made its group yet.
            procs.kill(self.pid, number)
