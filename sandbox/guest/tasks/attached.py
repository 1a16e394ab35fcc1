"""Attachments, which run beside the calls: a spawned process, and a connection to a server."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import socket
import struct
import termios
from typing import TYPE_CHECKING

from fumehood.sandbox.guest import event_loop, wire
from fumehood.sandbox.guest.confinement import procs
from fumehood.sandbox.guest.tasks import child, shellstate
from fumehood.sandbox.guest.tasks.task import RunningTask

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import DialTask, SpawnTask
    from fumehood.sandbox.guest.net import SocketRelay

# A person's shell runs this, since the usual values of these variables suit a model, which has
# no terminal.
_INTERACTIVE_SETUP = (
    b"export TERM=xterm-256color; unset PAGER GIT_PAGER EDITOR GIT_EDITOR\n"
    b"PS1='sandbox:\\w\\$ '; [[ -f ~/.bashrc ]] && . ~/.bashrc\n"
)
_LOOPBACK_ADDRESSES = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))


def open_standard_streams(size: tuple[int, int] | None) -> tuple[int, list[int], dict[int, int]]:
    """Open a terminal with so many rows and columns, or with no `size` three pipes.

    Return the guest's end of the input, its ends of the outputs, and the child's descriptors.
    """
    if size:
        terminal, child_end = os.openpty()
        resize_terminal(terminal, *size)
        child_fds = {0: os.dup(child_end), 1: os.dup(child_end), 2: child_end}
        return terminal, [os.dup(terminal)], child_fds
    stdin_reader, stdin_writer = os.pipe()
    stdout_reader, stdout_writer = os.pipe()
    stderr_reader, stderr_writer = os.pipe()
    child_fds = {0: stdin_reader, 1: stdout_writer, 2: stderr_writer}
    return stdin_writer, [stdout_reader, stderr_reader], child_fds


def resize_terminal(terminal: int, rows: int, columns: int) -> None:
    """Set the size of the terminal that has a descriptor."""
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def take_terminal() -> None:
    """Make the terminal on a forked child's stdin the one that controls its session."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


class AttachedProcess(RunningTask):
    """A process that runs beside the calls, on pipes or on a terminal.

    Its bytes travel as connections do, so a slow reader delays nothing else. Each input of the
    task itself is a new size for its terminal.
    """

    def __init__(
        self, number: int, task: SpawnTask, relay: SocketRelay, shell_state: bytes
    ) -> None:
        """Start the process, and relay its input and output. Raises `OSError` if it cannot start.

        A person's shell takes its directory and exports from `shell_state`, a `Shell.state`.
        """
        super().__init__(number, task)
        # This is the guest's end of the terminal, or -1 if there is none.
        self._terminal = -1
        self._profile = f"{wire.RUN}/profile-{number}"
        input_fd, output_fds, child_fds = open_standard_streams(task["terminal"])
        guest_fds = [input_fd, *output_fds]
        if task["terminal"]:
            self._terminal = os.dup(input_fd)
            event_loop.send(wire.WANT, number)
        try:
            procs.spawn(child_fds, functools.partial(self._execute, task, shell_state), self.end)
        finally:
            for fd in child_fds.values():
                os.close(fd)
            for position, fd in enumerate(guest_fds):
                is_output = position > 0
                relay.adopt(task["connections"][position], fd, is_read=is_output)

    def _execute(self, task: SpawnTask, shell_state: bytes) -> int:
        """Replace the forked child with the task's program, or with no `argv` a person's shell.

        Return an exit code only if the program cannot start.
        """
        if task["terminal"]:
            take_terminal()
            task["env"] = {"TERM": "xterm-256color", **task.get("env", {})}
        if not task["argv"]:
            self._make_interactive_shell(task, shell_state)
        return child.exec_program(self.number, task)

    def _make_interactive_shell(self, task: SpawnTask, shell_state: bytes) -> None:
        """Change `task` to run a bash with the persistent shell's directory and exports."""
        folder, _, script = shell_state.partition(b"\0")
        with open(self._profile, "wb") as file:
            file.write(shellstate.export_lines(script) + _INTERACTIVE_SETUP)
        task["needs"] = "bash"
        task["argv"] = ["--rcfile", self._profile, "-i"]
        if not task.get("cwd") and os.path.isdir(folder):
            task["cwd"] = os.fsdecode(folder)

    def feed(self, data: bytes) -> None:
        """Resize the terminal to the rows and columns packed in `data`, and ask for the next."""
        if data and self._terminal >= 0:
            rows, columns = struct.unpack(">HH", data)
            resize_terminal(self._terminal, rows, columns)
            event_loop.send(wire.WANT, self.number)

    def end(self, exit_code: int) -> None:
        """Close the terminal, remove the shell's profile, and mark the task as done."""
        if self._terminal >= 0:
            os.close(self._terminal)
            self._terminal = -1
        with contextlib.suppress(OSError):
            os.unlink(self._profile)
        super().end(exit_code)


class Dial(RunningTask):
    """Connects to a port on either loopback address, and ends once the connection is relayed.

    A busy server may take long to accept, so the guest goes on meanwhile. The task's end has the
    error "refused" if nothing listens, and "busy" if the server never accepted.
    """

    def __init__(self, number: int, task: DialTask, relay: SocketRelay) -> None:
        """Begin to connect to the first address."""
        super().__init__(number, task)
        self._task = task
        self._relay = relay
        self._addresses = list(_LOOPBACK_ADDRESSES)
        self._server: socket.socket | None = None
        self._try_next_address()

    def _try_next_address(self) -> None:
        """Begin to connect to the next address that can be tried, or else end as refused."""
        while self._addresses:
            family, host = self._addresses.pop(0)
            with contextlib.suppress(OSError):
                self._server = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
                if self._server.connect_ex((host, self._task["port"])) in (0, errno.EINPROGRESS):
                    event_loop.writers[self._server.fileno()] = self._on_answer
                    return
                self._server.close()
        self._fail("refused")

    def _on_answer(self) -> None:
        """Relay the connection if the server has accepted it, or else try the next address."""
        server = self._server
        assert server
        del event_loop.writers[server.fileno()]
        error = server.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if not error:
            to_server, from_server = self._task["connections"]
            self._relay.adopt(to_server, os.dup(server.fileno()), is_read=False)
            self._relay.adopt(from_server, server.detach(), is_read=True)
            self.end(0)
            return
        server.close()
        if error == errno.ETIMEDOUT:
            self._fail("busy")
        else:
            self._try_next_address()

    def _fail(self, error: str) -> None:
        """End the task with an error."""
        self.ending["error"] = error
        self.end(1)

    def stop(self, reason: str) -> None:
        """Give up connecting, as the caller has hung up."""
        if not self.done and self._server:
            event_loop.close(self._server.detach())
            self._fail(reason)
