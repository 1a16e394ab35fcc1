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
from fumehood.sandbox.guest.tasks.output import BoundedOutput

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import GuestTask, TaskEnd

# A task's output does not wake the guest for this long, since a short command's fits in its pipe.
UNWATCHED_SECONDS = 0.005
# Samples of live output are sent this far apart.
_SAMPLE_SECONDS = 0.1
_F_GETPIPE_SZ = 1032
# A shell reports this exit code for a process that got SIGKILL.
_EXIT_KILLED = 137


class RunningTask:
    """A task that has started. Its `ending` is sent to the worker once it is `done`."""

    def __init__(self, number: int, task: GuestTask) -> None:
        """Start the clock of the task `number`. A subclass starts its process."""
        self.number = number
        self.deadline = time.monotonic() + task["timeout"]
        self.ending: TaskEnd = {}
        self.done = False
        self.started_at = time.clock_gettime(time.CLOCK_BOOTTIME)
        self._output_limit = task.get("limit", 0)
        # With no limit, output is not kept but goes straight to the worker.
        self._output = BoundedOutput() if self._output_limit else None
        self._is_live = task.get("live")
        self._next_sample = time.monotonic() + _SAMPLE_SECONDS
        self._has_sent_sample = False
        self._watch_from = time.monotonic() + UNWATCHED_SECONDS
        # These callbacks, by descriptor, have yet to be given to the event loop.
        self._unwatched: dict[int, Callable[[], None]] = {}
        # Each open output pipe has a function that takes its bytes.
        self._sinks: dict[int, Callable[[bytes], None]] = {}

    def collect_output(self, fd: int, kind: int) -> None:
        """Take the pipe `fd` as output, to be summed up or else sent in frames of that `kind`.

        Once the task has ended, the pipe's bytes are read and dropped, so that no server blocks.
        """
        sink: Callable[[bytes], None]
        if self._output:
            sink = self._output.add
        else:
            sink = functools.partial(event_loop.send, kind, self.number)

        def read_pipe() -> None:
            """Pass one chunk of the pipe on while the task runs, or close the pipe at its end."""
            data = os.read(fd, wire.NET_CHUNK)
            if not data:
                self._sinks.pop(fd, None)
                event_loop.close(fd)
            elif not self.done:
                sink(data)

        os.set_blocking(fd, False)
        self._sinks[fd] = sink
        self._unwatched[fd] = read_pipe

    def _watch_output(self) -> None:
        """Have the event loop read the task's output pipes from now on."""
        event_loop.readers.update(self._unwatched)
        self._unwatched.clear()

    def end(self, exit_code: int) -> None:
        """Read the last output, fill in `ending`, and mark the task as done, unless it is."""
        if self.done:
            return
        for fd, sink in self._sinks.items():
            # One read takes all that is in the pipe. A loop would never outrun a background writer.
            with contextlib.suppress(BlockingIOError):
                pipe_size = fcntl.fcntl(fd, _F_GETPIPE_SZ)
                sink(os.read(fd, min(pipe_size, wire.CHUNK)))
        if self._output:
            if self._has_sent_sample:
                self._send_sample(self._output)
            self.ending.update(self._output.take_summary(self.number, self._output_limit))
        self._watch_output()
        self.ending["exit_code"] = exit_code
        self.done = True

    def stop(self, reason: str) -> None:
        """Kill the task's processes if it still runs, for the `reason` "timeout" or "cancelled"."""
        if not self.done:
            self.ending["stopped"] = reason
            procs.kill_task(self.number, self.started_at)
            self.end(_EXIT_KILLED)

    @property
    def has_unwatched_output(self) -> bool:
        """Return whether the task is so new that the event loop does not yet read its output."""
        return bool(self._unwatched)

    def feed(self, data: bytes) -> None:
        """Take the payload of an INPUT frame. Unless a subclass overrides this, it is dropped."""

    def tick(self) -> None:
        """Begin to read the task's output, and send a live sample of it, when each is due."""
        if self._unwatched and time.monotonic() >= self._watch_from:
            self._watch_output()
        if self._output and self._is_live and time.monotonic() >= self._next_sample:
            self._send_sample(self._output)

    def _send_sample(self, output: BoundedOutput) -> None:
        """Send the worker what is new in `output`, if anything is, for live viewers."""
        self._next_sample = time.monotonic() + _SAMPLE_SECONDS
        if sample := output.take_sample():
            self._has_sent_sample = True
            event_loop.send(wire.STDOUT, self.number, sample)
