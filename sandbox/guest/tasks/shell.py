"""The persistent bash, and one command in it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from fumehood.sandbox.guest import event_loop, places, wire
from fumehood.sandbox.guest.confinement import procs
from fumehood.sandbox.guest.snapshot import open_files, restorer
from fumehood.sandbox.guest.tasks import shellstate
from fumehood.sandbox.guest.tasks.task import RunningTask

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import Bash

_STATUS_FD = 231
_COMMAND = f"{wire.RUN}/command"
_STATE, _FRESH = f"{wire.RUN}/state", f"{wire.RUN}/fresh"
_RESTORE = f"{wire.RUN}/restore"
_OWN_DESCRIPTORS = {"0", "1", "2", str(_STATUS_FD)}

_SETUP = f"""
trap '{{ __fumehood_save; }} 2>/dev/null' EXIT
shopt -s expand_aliases
: >|{wire.RUN}/jobs
"""
# Builtins only: the shell must answer when no process can be started.
# A bare `wait` would also wait for the servers of earlier calls, so it skips their jobs.
_FUNCTIONS = rf"""
function __fumehood_save {{ {{ {shellstate.DUMP} }} >|{_STATE}; }}
function __fumehood_end {{
  \builtin set +e; \builtin printf '%s ran\n' "$1" >&{_STATUS_FD}
  __fumehood_save; \builtin jobs -p >|{wire.RUN}/jobs
  \builtin printf '%s %s\n' "$1" "$2" >&{_STATUS_FD}
}}
function wait {{
  \builtin local old job IFS=$' \t\n'
  \builtin read -rd '' old <{wire.RUN}/jobs || \:
  if (( $# || BASHPID != $$ )) || [[ -z $old ]]; then \builtin wait "$@"; \return; fi
  for job in $(\builtin jobs -p); do
    [[ $'\n'$old$'\n' == *$'\n'$job$'\n'* ]] || \builtin wait "$job" || \:
  done
}}
"""


class Shell:
    """Keeps bash's `state`, as a SHELL record has it, so that a new bash can take over."""

    def __init__(self, on_ran: Callable[[Command], None]) -> None:
        self.on_ran = on_ran  # the command is over, and bash has yet to print its state
        self.state = self._dump = b""
        self.pid: int | None = None
        self.command: Command | None = None
        self._script = -1

    @property
    def cwd(self) -> str:
        return os.fsdecode(self.state.partition(b"\0")[0]) or places.workdir

    def descriptors(self) -> set[str]:
        """Those that commands have opened in the shell, as with `exec 3>log`."""
        found = set()
        for number in open_files.descriptors(self.pid) - _OWN_DESCRIPTORS if self.pid else ():
            with contextlib.suppress(OSError):  # bash may still be undoing a redirection
                if not os.readlink(f"/proc/{self.pid}/fd/{number}").startswith(
                    (os.devnull, wire.RUN)
                ):
                    found.add(number)
        return found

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
        event_loop.readers[status] = lambda: self._reported(status)
        restore = ""
        if definitions := self.state.partition(b"\0")[2]:
            _write(_RESTORE, definitions)
            restore = f"\\builtin . {_RESTORE}; [[ $PWD -ef . ]] || \\builtin cd -P .\n"
        fresh = "" if self.state else f"{{ {shellstate.DUMP} }} >|{_FRESH}\n"
        self.tell(_SETUP + restore + _exports() + _FUNCTIONS + fresh)

    def _become_bash(self) -> int:
        for folder in ("/", places.workdir, self.cwd):
            with contextlib.suppress(OSError, ValueError):
                os.chdir(folder)
        env = {} if self.state.partition(b"\0")[2] else os.environ  # what was unset stays unset
        program, *arguments = places.bash() or ["bash"]
        os.execve(program, ["bash", *arguments, "--noprofile", "--norc"], env)

    def tell(self, script: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # its death is reported by `_died`
            data = os.fsencode(script)
            while data:
                data = data[os.write(self._script, data) :]

    def reset(self, state: bytes = b"") -> None:
        """End every process. The next command gets a new bash with this state."""
        procs.kill_task(None)
        self.state, self._dump = state, b""

    def _reported(self, status: int) -> None:
        data = os.read(status, 4096)
        if not data:
            event_loop.close(status)
        words = data.split()[-2:]
        if not self.command or words[:1] != [b"%d" % self.command.number]:
            return
        if words[-1] == b"ran":
            self.on_ran(self.command)
        elif words[-1].isdigit():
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
        if (dump := _taken(_STATE)) is None:
            return False
        if not dump or dump != self._dump:
            if state := shellstate.restoring(dump):
                # What any new bash has needs no checkpoint.
                is_fresh = not self.state and state == shellstate.restoring(_taken(_FRESH) or b"")
                self.state, self._dump = b"" if is_fresh else state, dump
            else:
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
            restorer.empty(os.fsencode(wire.RUN))  # a command filled or locked the folder
            self._prepare()
        self.collect(os.open(self._fifo, os.O_RDONLY | os.O_NONBLOCK), wire.STDOUT)
        procs.reap()
        if shell.pid is None:
            shell.start()
        assert shell.pid
        tagging = procs.tag(shell.pid, number)
        shell.command = self
        # Two lines, because an error such as $((1/0)) abandons the rest of its line.
        shell.tell(
            f"{tagging}\\builtin . {_COMMAND} </dev/null &>{self._fifo} {_STATUS_FD}>&-\n"
            f'__fumehood_end {number} "$?"\n'
        )

    def _prepare(self) -> None:
        space = os.statvfs(wire.RUN)
        lacks_inodes = space.f_files and space.f_favail < 16
        if space.f_bavail * space.f_frsize < 2 * shellstate.MAX_SIZE or lacks_inodes:
            raise OSError("no room for the shell's state")
        _write(_COMMAND, self._text.encode("utf-8", "surrogateescape"))
        os.mkfifo(self._fifo)

    def end(self, exit_code: int) -> None:
        if not self.done:
            super().end(exit_code)
            self._shell.command = None
            with contextlib.suppress(OSError):
                os.unlink(self._fifo)


def _taken(path: str) -> bytes | None:
    """A dump of bash's state. Its file is removed."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            dump = os.read(fd, min(os.fstat(fd).st_size, shellstate.MAX_SIZE))
        finally:
            os.close(fd)
        os.unlink(path)
    except OSError:
        return None
    return shellstate.steady(dump)


def _exports() -> str:
    """The policy's variables. One that a command has changed stays so, until the policy changes."""
    lines = []
    for name, value in places.env.items():
        mark, text = f"__fumehood_env_{name}", "'" + value.replace("'", "'\\''") + "'"
        is_known = f"[[ ${{{mark}+set}} && ${mark} == {text} ]]"
        lines.append(f"{is_known} || {{ {mark}={text}; \\builtin export {name}={text}; }}\n")
    return "".join(lines)


def _write(path: str, text: bytes) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)  # whatever a command put there, such as a FIFO that would block
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        if os.write(fd, text) < len(text):
            raise OSError("no room for the command")
    finally:
        os.close(fd)
