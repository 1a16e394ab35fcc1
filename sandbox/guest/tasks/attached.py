"""What runs beside the line of calls: a spawned process, and a connection to a server."""

from __future__ import annotations

import contextlib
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
    from fumehood.sandbox.guest.messages import Dial, Spawn, TaskEnd
    from fumehood.sandbox.guest.net import Proxy

# The other values suit a model, which has no terminal.
_FOR_A_PERSON = "export TERM=xterm-256color; unset PAGER GIT_PAGER EDITOR GIT_EDITOR\n"


class Spawned(RunningTask):
    """Its bytes travel as connections do, so a slow reader holds up nothing else.

    Each input of the task itself is a new size for its terminal.
    """

    def __init__(self, number: int, task: Spawn, proxy: Proxy, shell_state: bytes) -> None:
        super().__init__(number, task)
        self._terminal = -1
        if size := task["terminal"]:
            self._terminal, theirs = os.openpty()
            self._resize(struct.pack(">HH", *size))
            pairs = [(os.dup(self._terminal), os.dup(theirs)) for _ in range(2)]
            fds = {0: pairs[0][1], 1: pairs[1][1], 2: theirs}
            event_loop.send(wire.WANT, number)
        else:
            pairs = [os.pipe()[::-1], os.pipe(), os.pipe()]
            fds = {fd: pair[1] for fd, pair in enumerate(pairs)}
        try:
            procs.spawn(fds, functools.partial(self._execute, task, shell_state), self.end)
        finally:
            for fd in fds.values():
                os.close(fd)
            for place, (ours, _) in enumerate(pairs):
                proxy.adopt(task["connections"][place], ours, is_read=bool(place))

    def _execute(self, task: Spawn, shell_state: bytes) -> int:
        if task["terminal"]:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            task["env"] = {"TERM": "xterm-256color", **task.get("env", {})}
        if not task["argv"]:  # a shell that starts where the lasting one is, with its exports
            folder, _, script = shell_state.partition(b"\0")
            with open(profile := f"{wire.RUN}/profile-{self.number}", "wb") as file:
                file.write(shellstate.exports(script) + _FOR_A_PERSON.encode())
                file.write(b"PS1='sandbox:\\w\\$ '; [[ -f ~/.bashrc ]] && . ~/.bashrc\n")
            task["needs"], task["argv"] = "bash", ["--rcfile", profile, "-i"]
            task["cwd"] = task.get("cwd") or (
                os.fsdecode(folder) if os.path.isdir(folder) else None
            )
        return child.execute(self.number, task)

    def _resize(self, size: bytes) -> None:
        rows, columns = struct.unpack(">HH", size)
        fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def feed(self, data: bytes) -> None:
        if data and self._terminal >= 0:
            self._resize(data)
            event_loop.send(wire.WANT, self.number)

    def end(self, exit_code: int) -> None:
        if self._terminal >= 0:
            os.close(self._terminal)
            self._terminal = -1
        with contextlib.suppress(OSError):
            os.unlink(f"{wire.RUN}/profile-{self.number}")
        super().end(exit_code)


def dial(task: Dial, proxy: Proxy) -> TaskEnd:
    """A server may listen on either loopback address."""
    for host in ("127.0.0.1", "::1"):
        with contextlib.suppress(OSError):
            server = socket.create_connection((host, task["port"]), 0.25)
            proxy.adopt(task["connections"][0], os.dup(server.fileno()), is_read=False)
            proxy.adopt(task["connections"][1], server.detach(), is_read=True)
            return {}
    return {"error": "refused"}
