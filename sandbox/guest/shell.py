"""The persistent bash, and one command in it."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from fumehood.sandbox.guest import loop, procs, wire
from fumehood.sandbox.guest.task import RunningTask

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import Bash

_STATUS_FD = 231
_COMMAND = f"{wire.RUN}/command"
_STATE = f"{wire.RUN}/state"
_MAX_STATE = 2 * 1024 * 1024

# Builtins only: the shell must answer when no process can be started.
# A bare `wait` would also wait for the servers of earlier calls, so it skips their jobs.
_DRIVER = f"""
__fumehood_save() {{
  {{ builtin printf '%s\\0' "${{PWD-}}"; builtin export -p; builtin declare -f; builtin umask -p
    builtin printf '\\0'; }} >|{_STATE}
}}
__fumehood_end() {{
  builtin set +e; __fumehood_save; builtin jobs -p >|{wire.RUN}/jobs
  builtin printf '%s %s\\n' "$1" "$2" >&{_STATUS_FD}
}}
wait() {{
  local old job IFS=$' \\t\\n'
  builtin read -rd '' old <{wire.RUN}/jobs || :
  if (( $# || BASHPID != $$ )) || [[ -z $old ]]; then builtin wait "$@"; return; fi
  for job in $(builtin jobs -p); do
    [[ $'\\n'$old$'\\n' == *$'\\n'$job$'\\n'* ]] || builtin wait "$job" || :
  done
}}
trap '{{ __fumehood_save; }} 2>/dev/null' EXIT
: >|{wire.RUN}/jobs
"""


class Shell:
    """Keeps the directory, exports and functions, so that a new bash can take over."""

    def __init__(self) -> None:
        self.cwd = wire.WORKSPACE
        self.definitions = ""
        self.pid: int | None = None
        self.command: Command | None = None
        self._script = -1

    @property
    def state(self) -> list[str]:
        return [self.cwd, self.definitions]

    def start(self) -> None:
        script, self._script = os.pipe()
        status, status_end = os.pipe()
        null = os.open(os.devnull, os.O_RDWR)
        fds = {0: script, 1: null, 2: null, _STATUS_FD: status_end}
        try:
            self.pid = procs.spawn(fds, self._become_bash, self._died)
        finally:
            for fd in (script, status_end, null):
                os.close(fd)
        os.set_blocking(status, False)
        loop.readers[status] = lambda: self._reported(status)
        restore = ""
        if self.definitions:
            _write(f"{wire.RUN}/restore", self.definitions)
            restore = f"shopt -s extglob; source {wire.RUN}/restore; shopt -u extglob; cd .\n"
        self.tell(restore + _DRIVER)

    def _become_bash(self) -> int:
        for folder in ("/", wire.WORKSPACE, self.cwd):
            with contextlib.suppress(OSError, ValueError):
                os.chdir(folder)
        env = {} if self.definitions else os.environ  # what was unset stays unset
        os.execve(find_program("bash") or "bash", ["bash", "--noprofile", "--norc"], env)

    def tell(self, script: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # its death is reported by `_died`
            os.write(self._script, script.encode())

    def reset(self, cwd: str = wire.WORKSPACE, definitions: str = "") -> None:
        """End every process. The next command gets a new bash with this state."""
        procs.kill_task(None)
        self.cwd, self.definitions = cwd, definitions

    def _reported(self, status: int) -> None:
        data = os.read(status, 4096)
        if not data:
            loop.close(status)
        words = data.split()[-2:]
        if self.command and words[:1] == [b"%d" % self.command.number] and words[-1].isdigit():
            if self._take_state(self.command) or not self.pid:
                self.command.end(int(words[-1]))
            else:  # it can no longer write, as after `set -r`, so it is of no use
                self.command.ending["exit_code"] = int(words[-1])
                procs.kill(self.pid)

    def _died(self, exit_code: int) -> None:
        os.close(self._script)
        self.pid = None
        if command := self.command:
            command.ending["new_shell"] = "now" if self._take_state(command) else "before"
            command.end(command.ending.get("exit_code", exit_code))

    def _take_state(self, command: Command) -> bool:
        """Whether bash wrote its state out."""
        try:
            with open(os.open(_STATE, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                size = min(os.fstat(file.fileno()).st_size, _MAX_STATE)
                parts = os.fsdecode(file.read(size) or b"").split("\0")
            os.unlink(_STATE)
        except OSError:
            return False
        if len(parts) == 3:
            self.cwd, self.definitions = parts[:2]
        else:  # it was cut off
            command.ending["state_lost"] = True
        return True


class Command(RunningTask):
    """One call's command, in the shell."""

    def __init__(self, number: int, task: Bash, shell: Shell) -> None:
        super().__init__(number, task)
        self._shell, self._text = shell, task["command"]
        self._fifo = f"{wire.RUN}/{number}"
        if task["restart"]:
            shell.reset()
        try:
            self._prepare()
        except OSError:
            _clear(wire.RUN)  # a command filled or locked the folder
            self._prepare()
        self.collect(os.open(self._fifo, os.O_RDONLY | os.O_NONBLOCK), wire.STDOUT)
        procs.reap()
        if shell.pid is None:
            shell.start()
        assert shell.pid
        procs.tag(shell.pid, number)
        shell.command = self
        # Two lines, because an error such as $((1/0)) abandons the rest of its line.
        shell.tell(
            f"builtin . {_COMMAND} </dev/null &>{self._fifo} {_STATUS_FD}>&-\n"
            f'__fumehood_end {number} "$?"\n'
        )

    def _prepare(self) -> None:
        space = os.statvfs(wire.RUN)
        if space.f_bavail * space.f_frsize < 2 * _MAX_STATE or space.f_favail < 16:
            raise OSError("no room for the shell's state")
        _write(_COMMAND, self._text)
        os.mkfifo(self._fifo)

    def end(self, exit_code: int) -> None:
        if not self.done:
            super().end(exit_code)
            self._shell.command = None
            with contextlib.suppress(OSError):
                os.unlink(self._fifo)


def find_program(name: str) -> str | None:
    paths = (os.path.join(folder, name) for folder in os.get_exec_path())
    return next((p for p in paths if not p.startswith(wire.HOME) and os.access(p, os.X_OK)), None)


def _write(path: str, text: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)  # whatever a command put there, such as a FIFO that would block
    with open(path, "xb") as file:
        file.write(text.encode("utf-8", "surrogateescape"))


def _clear(folder: str) -> None:
    os.chmod(folder, 0o700)
    for entry in os.scandir(folder):
        if entry.is_dir(follow_symlinks=False):
            _clear(entry.path)
            os.rmdir(entry.path)
        else:
            os.unlink(entry.path)
