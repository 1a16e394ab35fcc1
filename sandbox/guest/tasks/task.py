"""What a shell command and a child process have in common: output, a deadline, one end."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from fumehood.sandbox.guest import event_loop, wire
from fumehood.sandbox.guest.confinement import procs
from fumehood.sandbox.guest.tasks.output import Output

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import Bash, ChildTask, Spawn, TaskEnd

QUIET_SECONDS = 0.005


class RunningTask:
    """A task that has started. Its `ending` is sent once it is `done`."""

    def __init__(self, number: int, task: Bash | ChildTask | Spawn) -> None:
        self.number, self._limit, self._live = number, task.get("limit", 0), task.get("live")
        self.deadline = time.monotonic() + task["timeout"]
        self._began = time.clock_gettime(time.CLOCK_BOOTTIME)
        self.ending: TaskEnd = {}
        self.done = False
        self.output = Output() if self._limit else None
        self._next_live = time.monotonic() + 0.1
        self._showing = False
        # A pipe holds a short command's output, so nothing wakes the guest for it at first.
        self.watch_from = time.monotonic() + QUIET_SECONDS
        self._unwatched: dict[int, Callable[[], None]] = {}
        self._outputs: dict[int, Callable[[bytes], None]] = {}

    def collect(self, fd: int, kind: int) -> None:
        """Pass a pipe's bytes on until the task ends, then drop them, so that no server blocks."""
        sink = (
            self.output.add
            if self.output
            else functools.partial(event_loop.send, kind, self.number)
        )

        def ready() -> None:
            data = os.read(fd, wire.NET_CHUNK)
            if not data:
                self._outputs.pop(fd, None)
                event_loop.close(fd)
            elif not self.done:
                sink(data)

        os.set_blocking(fd, False)
        self._outputs[fd] = sink
        self._unwatched[fd] = ready

    def watch_output(self) -> None:
        event_loop.readers.update(self._unwatched)
        self._unwatched.clear()

    def end(self, exit_code: int) -> None:
        if self.done:
            return
        for fd, sink in self._outputs.items():
            # One read takes all that the pipe holds; a loop would never outrun a background writer.
            with contextlib.suppress(BlockingIOError):
                sink(os.read(fd, min(fcntl.fcntl(fd, 1032), wire.CHUNK)))  # F_GETPIPE_SZ
        if self.output:
            if self._showing:
                self._show(self.output)
            self.ending.update(self.output.summary(self.number, self._limit))
        self.watch_output()
        self.ending["exit_code"] = exit_code
        self.done = True

    def stop(self, why: str) -> None:
        if not self.done:
            self.ending["stopped"] = why
            procs.kill_task(self.number, self._began)
            self.end(137)

    @property
    def is_quiet(self) -> bool:
        return bool(self._unwatched)

    def feed(self, data: bytes) -> None:
        """Take an INPUT frame."""

    def tick(self) -> None:
        if self._unwatched and time.monotonic() >= self.watch_from:
            self.watch_output()
        if self.output and self._live and time.monotonic() >= self._next_live:
            self._show(self.output)

    def _show(self, output: Output) -> None:
        self._next_live = time.monotonic() + 0.1
        if fresh := output.fresh():
            self._showing = True
            event_loop.send(wire.STDOUT, self.number, fresh)
