"""A task that the guest itself carries out in steps, between which it serves everything else."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, TypeVar

from fumehood.sandbox.guest import event_loop, wire
from fumehood.sandbox.guest.confinement import procs
from fumehood.sandbox.guest.tasks import child
from fumehood.sandbox.guest.tasks.task import RunningTask

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import Program, TaskInSteps

T = TypeVar("T")
# Such a generator yields whenever it has to wait, and is resumed a moment later.
Steps = Generator[None, None, T]


class SteppedTask(RunningTask):
    """Runs a generator to its end. That may fill in `ending`, and returns the exit code."""

    def __init__(
        self,
        number: int,
        task: TaskInSteps,
        make_steps: Callable[[SteppedTask], Steps[int]],
    ) -> None:
        """Take the first step of the generator that `make_steps` makes for this task."""
        super().__init__(number, task)
        self._steps = make_steps(self)
        self.tick()

    def tick(self) -> None:
        """Take the next step, and end the task after the last."""
        try:
            next(self._steps)
        except StopIteration as stop:
            self.end(stop.value)

    def stop(self, reason: str) -> None:
        """Give up the remaining steps, and kill the processes that are tagged with this task."""
        self._steps.close()
        super().stop(reason)


class Helper:
    """A process that the guest runs for its own ends, with the last of its output."""

    def __init__(self, tag: int, program: Program, kept_bytes: int) -> None:
        """Start `program`, tagged as the task `tag`. Raises `OSError` if no process can start.

        Its stdin stays open and silent, since many servers end when that is closed.
        """
        self.output = bytearray()
        self.exit_code: int | None = None
        self._kept_bytes = kept_bytes
        stdin_reader, self._stdin = os.pipe()
        self._reader, writer = os.pipe()
        os.set_blocking(self._reader, False)
        event_loop.readers[self._reader] = self.read_output
        body = functools.partial(child.exec_program, tag, program)
        try:
            self.pid = procs.spawn({0: stdin_reader, 1: writer, 2: writer}, body, self._on_exit)
        except OSError:
            os.close(self._stdin)
            raise
        finally:
            os.close(stdin_reader)
            os.close(writer)

    def read_output(self) -> None:
        """Read what is in the pipe, and close the pipe once every writer has."""
        if self._reader < 0:
            return
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._reader, wire.NET_CHUNK):
                self.output += data
                del self.output[: -self._kept_bytes]
            else:
                event_loop.close(self._reader)
                self._reader = -1

    def _on_exit(self, exit_code: int) -> None:
        """Keep the exit code, and take in the last output."""
        self.exit_code = exit_code
        os.close(self._stdin)
        self.read_output()
