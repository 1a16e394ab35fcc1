"""The persistent bash, and one command in it.

Bash reads its script from a pipe. For each command the guest writes the text to a file, and has
bash source that file with its output going to a FIFO. Bash then writes "NUMBER ran" to the status
pipe, dumps its state to a file, and writes "NUMBER EXIT_CODE" to the status pipe.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING

from fumehood.sandbox.guest import event_loop, places, wire
from fumehood.sandbox.guest.confinement import identity, procs
from fumehood.sandbox.guest.snapshot import open_files, restorer
from fumehood.sandbox.guest.tasks import shellstate
from fumehood.sandbox.guest.tasks.task import RunningTask

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import Bash

# Bash has the status pipe as this descriptor.
_STATUS_FD = 231
_COMMAND_FILE = f"{wire.RUN}/command"
# Bash dumps its state here after each command, and when it exits.
_STATE_FILE = f"{wire.RUN}/state"
# A bash with no state to restore dumps its state here before its first command.
_FRESH_STATE_FILE = f"{wire.RUN}/fresh"
_RESTORE_FILE = f"{wire.RUN}/restore"
# After each command, this file says whether bash has positional parameters or one of three traps.
# Those traps are not restored, since one that runs `exit` would end each new bash as it starts.
_UNSAVED_FILE = f"{wire.RUN}/unsaved"
# The file may also have a trace of commands, and in POSIX mode the traps that are not set.
_NAMES_A_SETTING = re.compile(rb"^trap -- '|^set$", re.MULTILINE)
# A function sees neither the parameters nor those traps, so this must run outside of any.
_LIST_UNSAVED = (
    rf"{{ \builtin trap -p ERR DEBUG RETURN; \builtin printf %s ${{1+set}}; }} >|{_UNSAVED_FILE}"
)
_OWN_DESCRIPTORS = {"0", "1", "2", str(_STATUS_FD)}
# A command starts only with this many inodes free in the guest's own folder.
_MIN_FREE_INODES = 16

_SETUP = f"""
trap '{{ __fumehood_save; }} 2>/dev/null' EXIT
shopt -s expand_aliases
: >|{wire.RUN}/jobs
"""
# These functions use only builtins, since the shell must answer when no process can be started.
# A bare `wait` would also wait for the servers of earlier calls. So ours skips their jobs, and
# names those that still run.
_FUNCTIONS = rf"""
function __fumehood_save {{ {{ {shellstate.DUMP} }} >|{_STATE_FILE}; }}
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
  [[ -z $(\builtin jobs -rp) ]] && \return
  \builtin echo "wait: these jobs of earlier calls are still running. To wait for one: wait PID" >&2
  \builtin jobs -rl >&2
}}
"""


class Shell:
    """The persistent bash, and a copy of its state from which a new bash can take over.

    `state` is as a SHELL record has it: the directory, a NUL, and a script that restores the
    rest. It is empty while the state is that of any new bash.
    """

    def __init__(self, on_command_ran: Callable[[Command], None]) -> None:
        """Prepare a shell, without starting bash.

        `on_command_ran` is called when a command is over, and bash has yet to dump its state.
        """
        self._on_command_ran = on_command_ran
        self.state = b""
        self._last_dump = b""
        self.pid: int | None = None
        self.command: Command | None = None
        # This is the guest's end of the pipe to bash's stdin.
        self._script_fd = -1
        # While a command runs, bash keeps copies of its own pipes, which have these names.
        self._own_pipes: tuple[str, ...] = ()
        self._limits_of_new_bash = _limits_of(os.getpid())

    @property
    def idle_pid(self) -> int | None:
        """Return the pid of bash if it is waiting for a command, and so can change no file."""
        return None if self.command else self.pid

    @property
    def cwd(self) -> str:
        """Return the shell's directory after its last command, which at first is the workspace."""
        directory, _, _ = self.state.partition(b"\0")
        return os.fsdecode(directory) or places.workdir

    @property
    def _restore_script(self) -> bytes:
        """Return the script that gives a new bash the recorded state, or b"" if there is none."""
        _, _, script = self.state.partition(b"\0")
        return script

    @property
    def export_script(self) -> str:
        """Return a script that exports what the shell had exported after its last command."""
        return os.fsdecode(shellstate.export_lines(self._restore_script))

    def export_variables(self) -> None:
        """Give a running bash the variables that every command is to get, where they are new."""
        if self.pid:
            self.send_script(_common_exports())

    def user_descriptors(self) -> set[str]:
        """Return the numbers of the descriptors that commands left open, as with `exec 3>log`."""
        if not self.pid:
            return set()
        found = set()
        for number in open_files.descriptors_of(self.pid) - _OWN_DESCRIPTORS:
            with contextlib.suppress(OSError):  # Bash may still be undoing a redirection.
                target = os.readlink(f"/proc/{self.pid}/fd/{number}")
                if not target.startswith((os.devnull, wire.RUN, *self._own_pipes)):
                    found.add(number)
        return found

    def has_unsaved_settings(self) -> bool:
        """Return whether bash has limits, positional parameters or traps that `state` lacks."""
        if not self.pid:
            return False
        with contextlib.suppress(OSError):
            if _NAMES_A_SETTING.search(_read_without_waiting(_UNSAVED_FILE)):
                return True
        return _limits_of(self.pid) not in (b"", self._limits_of_new_bash)

    def start(self) -> None:
        """Start a new bash, and give it the recorded state and the policy's variables."""
        script_reader, self._script_fd = os.pipe()
        status_reader, status_writer = os.pipe()
        self._own_pipes = tuple(
            f"pipe:[{os.fstat(fd).st_ino}]" for fd in (script_reader, status_writer)
        )
        null = os.open(os.devnull, os.O_RDWR)
        child_fds = {0: script_reader, 1: null, 2: null, _STATUS_FD: status_writer}
        try:
            self.pid = procs.spawn(child_fds, self._exec_bash, self._on_bash_exit)
        finally:
            for fd in (script_reader, status_writer, null):
                os.close(fd)
        os.set_blocking(status_reader, False)
        event_loop.readers[status_reader] = lambda: self._read_status(status_reader)
        script = _SETUP
        if self._restore_script:
            replace_file(_RESTORE_FILE, self._restore_script)
            script += f"\\builtin . {_RESTORE_FILE}; [[ $PWD -ef . ]] || \\builtin cd -P .\n"
        else:
            script += places.image_functions
        script += _common_exports() + _FUNCTIONS
        if not self.state:
            script += f"{{ {shellstate.DUMP} }} >|{_FRESH_STATE_FILE}\n"
        self.send_script(script)

    def _exec_bash(self) -> int:
        """Replace the forked child with bash, in the recorded directory if that still exists."""
        for folder in ("/", places.workdir, self.cwd):
            with contextlib.suppress(OSError, ValueError):
                os.chdir(folder)
        # A restored bash inherits no variables, so that what a command has unset stays unset.
        env = {} if self._restore_script else os.environ
        program, *arguments = places.bash_argv() or ["bash"]
        os.execve(program, ["bash", *arguments, "--noprofile", "--norc"], env)

    def send_script(self, script: str) -> None:
        """Write `script` to bash's stdin. If bash has died, that is reported when it is reaped."""
        with contextlib.suppress(BrokenPipeError):
            data = os.fsencode(script)
            while data:
                written = os.write(self._script_fd, data)
                data = data[written:]

    def reset(self, state: bytes = b"") -> None:
        """Kill every process. The next command gets a new bash with `state`."""
        procs.kill_all()
        self.state = state
        self._last_dump = b""

    def _read_status(self, status_fd: int) -> None:
        """Read bash's status pipe, and act on its last line if that is about the current command.

        The line says either that the command has run, or that it has ended with an exit code.
        """
        data = os.read(status_fd, 4096)
        if not data:
            event_loop.close(status_fd)
        words = data.split()[-2:]
        if not self.command or words[:1] != [b"%d" % self.command.number]:
            return
        report = words[-1]
        if report == b"ran":
            self._on_command_ran(self.command)
        elif report.isdigit():
            if self._record_state(self.command) or not self.pid:
                self.command.end(int(report))
            else:
                # This bash can no longer write files, as after `set -r`, so it is of no use.
                self.command.ending["exit_code"] = int(report)
                procs.kill(self.pid)

    def _on_bash_exit(self, exit_code: int) -> None:
        """Forget the bash that has exited, and end the command that it was running, if any."""
        os.close(self._script_fd)
        self.pid = None
        if command := self.command:
            command.ending["new_shell"] = "now" if self._record_state(command) else "before"
            command.end(command.ending.get("exit_code", exit_code))

    def _record_state(self, command: Command) -> bool:
        """Update `state` from the dump that bash wrote after `command`. Return False if none.

        A dump that was cut off leaves `state` alone, and sets `state_lost` in the command's end.
        """
        dump = _take_dump(_STATE_FILE)
        if dump is None:
            return False
        if dump and dump == self._last_dump:
            return True
        state = shellstate.state_from_dump(dump)
        if not state:
            command.ending["state_lost"] = True
            return True
        if not self.state:
            fresh_dump = _take_dump(_FRESH_STATE_FILE) or b""
            if state == shellstate.state_from_dump(fresh_dump):
                state = b""  # What any new bash has needs no checkpoint.
        self.state = state
        self._last_dump = dump
        return True


class Command(RunningTask):
    """One call's command, running in the persistent shell."""

    def __init__(self, number: int, task: Bash, shell: Shell) -> None:
        """Send the command to `shell`, starting a bash first if none is running."""
        super().__init__(number, task)
        self._shell = shell
        self._text = task["command"]
        self._fifo = f"{wire.RUN}/{number}"
        if task["restart"]:
            shell.reset()
        make_room_for(self._create_files)
        self.collect_output(os.open(self._fifo, os.O_RDONLY | os.O_NONBLOCK), wire.STDOUT)
        procs.reap()
        if shell.pid is None:
            shell.start()
        assert shell.pid
        tag_command = procs.tag_with_task(shell.pid, number)
        shell.command = self
        # The exit code is put into the text for `eval`, before any other command can replace it.
        ending = shlex.quote(f"{_LIST_UNSAVED}; __fumehood_end {number} ")
        # These are two lines, because an error such as $((1/0)) abandons the rest of its line.
        shell.send_script(
            f"{tag_command}\\builtin . {_COMMAND_FILE} </dev/null &>{self._fifo} {_STATUS_FD}>&-\n"
            f'\\builtin eval {ending}"$?"\n'
        )

    def _create_files(self) -> None:
        """Write the command's text to its file, and make its output's FIFO. Raises `OSError`."""
        replace_file(_COMMAND_FILE, self._text.encode("utf-8", "surrogateescape"))
        os.mkfifo(self._fifo)

    def end(self, exit_code: int) -> None:
        """Mark the command as done, free the shell and remove the FIFO, unless that was done."""
        if not self.done:
            super().end(exit_code)
            self._shell.command = None
            with contextlib.suppress(OSError):
                os.unlink(self._fifo)


def make_room_for(create_files: Callable[[], None]) -> None:
    """Call a function that creates files in the guest's folder, which is emptied if need be.

    That is so if a command has taken away the folder's permissions, or has filled it so far that
    bash could not dump its state.
    """
    space = os.statvfs(wire.RUN)
    lacks_bytes = space.f_bavail * space.f_frsize < 2 * shellstate.MAX_DUMP_SIZE
    lacks_inodes = space.f_files and space.f_favail < _MIN_FREE_INODES
    if not (lacks_bytes or lacks_inodes):
        with contextlib.suppress(OSError):
            create_files()
            return
    restorer.empty_folder(os.fsencode(wire.RUN))
    create_files()


def _limits_of(pid: int) -> bytes:
    """Return a process's limits as text, less those that the guest sets, or b"" if it is gone."""
    ours = b"resident set|processes" if identity.is_under_gvisor() else b"resident set"
    return re.sub(rb"Max (?:%b).*" % ours, b"", procs.read_proc_file(pid, "limits"))


def _read_without_waiting(path: str) -> bytes:
    """Return a file that bash has written, though a command may have put a FIFO in its place."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(fd, min(os.fstat(fd).st_size, shellstate.MAX_DUMP_SIZE))
    finally:
        os.close(fd)


def _take_dump(path: str) -> bytes | None:
    """Read and remove the dump of bash's state at `path`. Return None if that fails."""
    try:
        dump = _read_without_waiting(path)
        os.unlink(path)
    except OSError:
        return None
    return shellstate.without_line_number(dump)


def _common_exports() -> str:
    """Return a script that exports the variables of the policy and of the image's start-up.

    A variable that a command has changed stays so, until the value given for it changes. For that,
    a marker variable remembers the value that was last exported.
    """
    lines = []
    for name, value in places.exported_variables().items():
        marker = f"__fumehood_env_{name}"
        quoted = "'" + value.replace("'", "'\\''") + "'"
        was_exported = f"[[ ${{{marker}+set}} && ${marker} == {quoted} ]]"
        export = f"{{ {marker}={quoted}; \\builtin export {name}={quoted}; }}"
        lines.append(f"{was_exported} || {export}\n")
    return "".join(lines)


def replace_file(path: str, text: bytes) -> None:
    """Write `text` to a new file at `path`. Raises `OSError` if it does not fit.

    Whatever a command has put there is removed first, since a FIFO would block the guest.
    """
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        if os.write(fd, text) < len(text):
            raise OSError("no room for the command")
    finally:
        os.close(fd)
