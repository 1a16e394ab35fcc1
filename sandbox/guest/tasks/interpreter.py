"""The `python` tool's interpreter, and one cell in it.

The interpreter is the program in `tools.in_sandbox.kernel_driver`, which says how it is spoken to,
together with the Jupyter kernel that it starts.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import time
from typing import TYPE_CHECKING

from fumehood.sandbox.guest import event_loop, places, wire
from fumehood.sandbox.guest.confinement import procs
from fumehood.sandbox.guest.tasks.shell import Shell, make_room_for, replace_file
from fumehood.sandbox.guest.tasks.task import RunningTask

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import PythonCell

_DRIVER_FILE = f"{wire.RUN}/python-tool.py"
_START_FILE = f"{wire.RUN}/python-tool.sh"
_ANSWER_FD = 3
# A cell that goes on for this long after an interrupt is killed, with its interpreter.
_INTERRUPT_SECONDS = 2


class Interpreter:
    """The lasting Python of a sandbox, which is started by the first cell that finds none."""

    def __init__(self, shell: Shell) -> None:
        """Prepare an interpreter, which will take its directory and exports from `shell`."""
        self._shell = shell
        self.pid: int | None = None
        self.cell: RunningCell | None = None
        # The interpreter's processes are tagged with this task, which is the one that started it.
        self.task_number = 0
        # An interpreter has ended between two cells, and no result has said so yet.
        self.has_untold_end = False
        self._request_fd = -1
        self._unsent = b""
        # The driver prints only as it ends, so this pipe is read then.
        self._last_words_fd = -1

    def owns(self, pid: int) -> bool:
        """Return whether a process is the driver or its kernel, and not one that a cell started."""
        return self.pid in list(procs.ancestry(pid))[:2]

    def write_driver(self, driver: str) -> None:
        """Write the files that run the program `driver` in the `python3` that the shell has."""
        replace_file(_DRIVER_FILE, driver.encode())
        script = f"{self._shell.export_script}\nexec python3 {_DRIVER_FILE}\n"
        replace_file(_START_FILE, os.fsencode(script))

    def start(self, cell: RunningCell) -> None:
        """Start the driver for a first cell, once `write_driver` has been called."""
        self.task_number = cell.number
        request_reader, self._request_fd = os.pipe()
        answer_reader, answer_writer = os.pipe()
        words_reader, words_writer = os.pipe()
        child_fds = {0: request_reader, 1: words_writer, 2: words_writer, _ANSWER_FD: answer_writer}
        try:
            self.pid = procs.spawn(child_fds, self._execute, self._on_exit)
        finally:
            for fd in set(child_fds.values()):
                os.close(fd)
        for fd in (self._request_fd, answer_reader, words_reader):
            os.set_blocking(fd, False)
        self._last_words_fd = words_reader
        event_loop.readers[answer_reader] = lambda: self._read_answer(answer_reader)

    def _execute(self) -> int:
        """Replace the forked child with a bash that sets the variables and runs the driver."""
        procs.tag_with_task(procs.THIS_PROCESS, self.task_number)
        for folder in (places.workdir, self._shell.cwd):
            with contextlib.suppress(OSError, ValueError):
                os.chdir(folder)
        argv = [*(places.bash_argv() or ["bash"]), _START_FILE]
        os.execv(argv[0], argv)

    def send(self, request: bytes) -> None:
        """Have a request written to the driver, as fast as that reads it."""
        self._unsent = request
        event_loop.writers[self._request_fd] = self._write_request

    def _write_request(self) -> None:
        """Write what fits of the request. A driver that has died is reported when it is reaped."""
        try:
            self._unsent = self._unsent[os.write(self._request_fd, self._unsent) :]
        except BrokenPipeError:
            self._unsent = b""
        if not self._unsent:
            del event_loop.writers[self._request_fd]

    def _read_answer(self, fd: int) -> None:
        """Pass a chunk of the driver's answer to the worker, and end the cell after the last."""
        data = os.read(fd, wire.NET_CHUNK)
        if not data:
            event_loop.close(fd)
        elif self.cell:
            event_loop.send(wire.ANSWER, self.cell.number, data)
            if data.endswith(b"\n"):
                self.cell.end(0)

    def kill(self) -> None:
        """Kill the interpreter, and every process that its cells have started."""
        if self.task_number:
            procs.kill_all_except(lambda pid: procs.tagged_task(pid) != self.task_number)

    def _on_exit(self, exit_code: int) -> None:
        """Forget the driver that has exited, and end the cell that it was running, if any."""
        self.pid = None
        event_loop.close(self._request_fd)
        self.kill()
        if self.cell:
            self.cell.ending["variables"] = "lost"
            self.cell.collect_output(self._last_words_fd, wire.STDOUT)
            self.cell.end(exit_code)
        else:
            self.has_untold_end = True
            os.close(self._last_words_fd)


class RunningCell(RunningTask):
    """One call's code, running in the interpreter."""

    def __init__(self, number: int, task: PythonCell, interpreter: Interpreter) -> None:
        """Send the code to `interpreter`, which is started first if need be."""
        super().__init__(number, task)
        self._interpreter = interpreter
        self._fifo = f"{wire.RUN}/{number}"
        procs.reap()
        if task["restart"]:
            interpreter.kill()
        elif interpreter.has_untold_end:
            self.ending["variables"] = "lost_before"
        interpreter.has_untold_end = False
        make_room_for(lambda: self._create_files(task["driver"]))
        self.collect_output(os.open(self._fifo, os.O_RDONLY | os.O_NONBLOCK), wire.STDOUT)
        if not interpreter.pid:
            interpreter.start(self)
        interpreter.cell = self
        request = {"code": task["code"], "output": self._fifo}
        interpreter.send(json.dumps(request).encode() + b"\n")

    def _create_files(self, driver: str) -> None:
        """Make the FIFO for the cell's output, and a new interpreter's files. Raises `OSError`."""
        if not self._interpreter.pid:
            self._interpreter.write_driver(driver)
        os.mkfifo(self._fifo)

    def stop(self, reason: str) -> None:
        """Interrupt the cell, for the `reason` "timeout" or "cancelled". Kill it if it goes on."""
        if self.done:
            return
        if "stopped" not in self.ending and self._interpreter.pid:
            self.ending["stopped"] = reason
            self.deadline = time.monotonic() + _INTERRUPT_SECONDS
            procs.kill(self._interpreter.pid, signal.SIGINT)
        elif time.monotonic() >= self.deadline:
            self._interpreter.kill()

    def end(self, exit_code: int) -> None:
        """Mark the cell as done, free the interpreter and remove the FIFO, unless that was done."""
        if not self.done:
            super().end(exit_code)
            self._interpreter.cell = None
            with contextlib.suppress(OSError):
                os.unlink(self._fifo)
