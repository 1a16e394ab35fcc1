"""A task that runs in a child of the guest: a program, a file tool or a transfer."""

from __future__ import annotations

import errno
import functools
import json
import os
from typing import TYPE_CHECKING, Any

from fumehood.sandbox.guest import event_loop, places, wire
from fumehood.sandbox.guest.confinement import procs, system
from fumehood.sandbox.guest.tasks.task import RunningTask

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import ChildTask, FileTool, Program, Spawn, Transfer


class Child(RunningTask):
    """Its input is asked for one chunk at a time."""

    def __init__(self, number: int, task: ChildTask, cwd: str) -> None:
        super().__init__(number, task)
        if task["op"] == "program":
            body, answers = functools.partial(execute, number, task), task.get("answers")
        else:
            body = functools.partial(
                self._answer, _function(task), task["arguments"], cwd, task.get("user")
            )
            answers = True
        theirs = {}
        theirs[0], self._stdin = os.pipe()
        for fd, kind in ((1, wire.STDOUT), (2, wire.STDERR), (3, wire.ANSWER)):
            if fd < 3 or answers:
                ours, theirs[fd] = os.pipe()
                self.collect(ours, kind)
        try:
            procs.spawn(theirs, body, self.end)
        finally:
            for fd in theirs.values():
                os.close(fd)
        os.set_blocking(self._stdin, False)
        self._unwritten = memoryview(b"")
        if task["stdin"]:
            event_loop.send(wire.WANT, number)
        else:
            self._close_stdin()

    def feed(self, data: bytes) -> None:
        if data and self._stdin >= 0:
            self._unwritten = memoryview(data)
            event_loop.writers[self._stdin] = self._write
        else:
            self._close_stdin()

    def _write(self) -> None:
        try:
            self._unwritten = self._unwritten[os.write(self._stdin, self._unwritten) :]
        except BrokenPipeError:
            self._close_stdin()
            return
        if not self._unwritten:
            del event_loop.writers[self._stdin]
            event_loop.send(wire.WANT, self.number)

    def _close_stdin(self) -> None:
        if self._stdin >= 0:
            event_loop.close(self._stdin)
            self._stdin = -1

    def end(self, exit_code: int) -> None:
        self._close_stdin()
        super().end(exit_code)

    def _answer(self, function: Any, arguments: dict[str, Any], cwd: str, user: Any) -> int:
        procs.tag(0, self.number)
        try:
            os.chdir(cwd if os.path.isdir(cwd) else places.workdir)
            if user:
                system.become(user)
            answer = function(**arguments)
        except OSError as error:
            name = errno.errorcode.get(error.errno or 0)  # numbers differ between systems
            place = (
                f": {os.fsdecode(error.filename)}"
                if isinstance(error.filename, (str, bytes))
                else ""
            )
            answer = {"error": f"{error.strerror or error}{place}", "errno": name}
        except (ValueError, LookupError, NotImplementedError) as error:
            answer = {"error": str(error)}
        with open(3, "w") as file:
            json.dump(answer, file)
        return 0


def execute(number: int, task: Program | Spawn) -> int:
    """In the child: become the program."""
    procs.tag(0, number)
    argv, env = task["argv"], dict(os.environ)
    if needs := task.get("needs"):
        argv = [*(places.python() if needs == "python" else places.bash() or [needs]), *argv]
    try:
        env.update(system.become(user) if (user := task.get("user")) else {})
    except LookupError as error:
        os.write(2, os.fsencode(f"{error}\n"))
        return 126
    try:
        os.chdir(places.workdir)
        os.chdir(task.get("cwd") or ".")
    except OSError as error:
        os.write(2, os.fsencode(f"cannot enter {error.filename}: {error.strerror}\n"))
        return 126
    try:
        os.execvpe(argv[0], argv, {**env, **task.get("env", {})})
    except OSError as error:
        os.write(2, os.fsencode(f"{argv[0]}: {error.strerror}\n"))
        return 127 if isinstance(error, FileNotFoundError) else 126


def _function(task: FileTool | Transfer) -> Any:
    """Imported on first use, as most sandboxes never need them, and in the guest, so only once."""
    if task["op"] == "file_tool":
        from fumehood.tools.in_sandbox import files, search

        search.find_searcher = places.searcher
        return getattr(search if task["name"] in ("glob", "grep") else files, task["name"])
    from fumehood.sandbox.guest.tasks import transfer

    return getattr(transfer, task["name"])
