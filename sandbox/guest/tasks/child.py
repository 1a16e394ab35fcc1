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
    from fumehood.sandbox.guest.messages import ChildTask, FileTool, ProgramTask, Transfer

# A child writes its answer, which is JSON, to this descriptor.
_ANSWER_FD = 3
# A program that cannot start gets the exit code that a shell would give.
_EXIT_CANNOT_RUN = 126
_EXIT_NOT_FOUND = 127


class ChildProcess(RunningTask):
    """A task that runs in a forked child. Its input is asked for one chunk at a time."""

    def __init__(self, number: int, task: ChildTask, cwd: str) -> None:
        """Fork the child. A file tool or a transfer runs in `cwd`; a program names its own."""
        super().__init__(number, task)
        frame_kinds = {1: wire.STDOUT, 2: wire.STDERR}
        if task["op"] != "program" or task.get("answers"):
            frame_kinds[_ANSWER_FD] = wire.ANSWER
        if task["op"] == "program":
            body = functools.partial(exec_program, number, task)
        else:
            function = _import_function(task)
            body = functools.partial(
                self._call_and_answer, function, task["arguments"], cwd, task.get("user")
            )
        child_fds = {}
        child_fds[0], self._stdin = os.pipe()
        for fd, kind in frame_kinds.items():
            reader, child_fds[fd] = os.pipe()
            self.collect_output(reader, kind)
        try:
            procs.spawn(child_fds, body, self.end)
        finally:
            for fd in child_fds.values():
                os.close(fd)
        os.set_blocking(self._stdin, False)
        self._unwritten = memoryview(b"")
        if task["stdin"]:
            event_loop.send(wire.WANT, number)
        else:
            self._close_stdin()

    def feed(self, data: bytes) -> None:
        """Queue `data` for the child's stdin, or close its stdin if `data` is empty."""
        if data and self._stdin >= 0:
            self._unwritten = memoryview(data)
            event_loop.writers[self._stdin] = self._write_stdin
        else:
            self._close_stdin()

    def _write_stdin(self) -> None:
        """Write what fits of the queued input, and ask the worker for more once all is written."""
        try:
            written = os.write(self._stdin, self._unwritten)
        except BrokenPipeError:
            self._close_stdin()
            return
        self._unwritten = self._unwritten[written:]
        if not self._unwritten:
            del event_loop.writers[self._stdin]
            event_loop.send(wire.WANT, self.number)

    def _close_stdin(self) -> None:
        """Close the pipe to the child's stdin, if it is still open."""
        if self._stdin >= 0:
            event_loop.close(self._stdin)
            self._stdin = -1

    def end(self, exit_code: int) -> None:
        """Close the child's stdin, and mark the task as done."""
        self._close_stdin()
        super().end(exit_code)

    def _call_and_answer(
        self, function: Any, arguments: dict[str, Any], cwd: str, user: Any
    ) -> int:
        """Call `function` in the forked child, and write its result to descriptor 3 as JSON.

        An expected error is written as an answer with an "error". Return the exit code, 0.
        """
        procs.tag_with_task(procs.THIS_PROCESS, self.number)
        try:
            os.chdir(cwd if os.path.isdir(cwd) else places.workdir)
            if user:
                system.switch_user(user)
            answer = function(**arguments)
        except OSError as error:
            answer = _os_error_answer(error)
        except (ValueError, LookupError, NotImplementedError) as error:
            answer = {"error": str(error)}
        with open(_ANSWER_FD, "w") as file:
            json.dump(answer, file)
        return 0


def _os_error_answer(error: OSError) -> dict[str, str | None]:
    """Return the answer that reports `error`. Its errno is a name, as numbers differ by system."""
    message = f"{error.strerror or error}"
    if isinstance(error.filename, (str, bytes)):
        message += f": {os.fsdecode(error.filename)}"
    return {"error": message, "errno": errno.errorcode.get(error.errno or 0)}


def exec_program(number: int, task: ProgramTask) -> int:
    """Replace the forked child with the program of the task `number`.

    If the program cannot start, say why on stderr, and return the exit code 126 or 127.
    """
    procs.tag_with_task(procs.THIS_PROCESS, number)
    env = dict(os.environ)
    argv = _full_argv(task)
    try:
        if user := task.get("user"):
            env.update(system.switch_user(user))
    except LookupError as error:
        os.write(2, os.fsencode(f"{error}\n"))
        return _EXIT_CANNOT_RUN
    try:
        os.chdir(places.workdir)
        os.chdir(task.get("cwd") or ".")
    except OSError as error:
        os.write(2, os.fsencode(f"cannot enter {error.filename}: {error.strerror}\n"))
        return _EXIT_CANNOT_RUN
    try:
        os.execvpe(argv[0], argv, {**env, **task.get("env", {})})
    except OSError as error:
        os.write(2, os.fsencode(f"{argv[0]}: {error.strerror}\n"))
        return _EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else _EXIT_CANNOT_RUN


def _full_argv(task: ProgramTask) -> list[str]:
    """Return the task's `argv`, preceded by the interpreter that the task `needs`, if any."""
    needs = task.get("needs")
    if not needs:
        return task["argv"]
    if needs == "python":
        return places.python_argv() + task["argv"]
    return (places.bash_argv() or ["bash"]) + task["argv"]


def _import_function(task: FileTool | Transfer) -> Any:
    """Import and return the function that a file tool or a transfer names.

    The import waits for first use, as most sandboxes never need it. Call this in the guest and
    not in its child, so that the import happens only once.
    """
    if task["op"] == "file_tool":
        from fumehood.tools.in_sandbox import files, search

        search.find_searcher = places.searcher_argv
        module = search if task["name"] in ("glob", "grep") else files
        return getattr(module, task["name"])
    from fumehood.sandbox.guest.tasks import transfer

    return getattr(transfer, task["name"])
