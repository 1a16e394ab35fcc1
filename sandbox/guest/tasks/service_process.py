"""One run of a service: its processes, its last output, and the wait until it is ready."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import time
from typing import TYPE_CHECKING

from fumehood.sandbox.guest import places
from fumehood.sandbox.guest.confinement import procs, system
from fumehood.sandbox.guest.tasks.stepped import Helper, Steps

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import Program, ServiceDefinition

_KEPT_OUTPUT_BYTES = 64 * 1024
# With no test of readiness, a service counts as ready once it listens on a port. One that does not
# is given until it has been quiet for the first time, or else the second.
_QUIET_SECONDS = 2
_UNTESTED_SECONDS = 15
_SECONDS_BETWEEN_TESTS = 0.05
# A service has this long to end by itself, after SIGTERM.
_STOP_SECONDS = 5
# In /proc/net/tcp, this is the state of a socket that listens.
_LISTENING = "0A"
# An ENTRYPOINT that would start a shell gets this one, which waits for ever and can be told apart.
_IDLE_SHELL = ["-c", "read -r", "fumehood-entrypoint"]
_SHELLS = ("sh", "bash", "ash", "dash", "zsh")
# These tag the services' processes, and lie above the number of any task.
_tags = itertools.count(1 << 31)


class ServiceProcess:
    """A service that has been started. Like an init script, it may leave a daemon and exit."""

    def __init__(self, definition: ServiceDefinition) -> None:
        """Start the service. Raises `OSError` if no process can start."""
        self.definition = definition
        self.started_at = time.clock_gettime(time.CLOCK_BOOTTIME)
        self.is_ready = False
        self._tag = next(_tags)
        self._ports_before = listening_ports()
        self._volatile_before = _volatile_paths()
        # The service made these sockets and files in /dev/shm as it started, and would do so again.
        self.volatile_paths: set[bytes] = set()
        # These are the processes that it had once it was ready, with when each started.
        self._first_processes: dict[int, float] = {}
        # It listened on these ports by then.
        self._ports: set[int] = set()
        argv = _argv_of(definition)
        self._awaits_idle_shell = argv[-len(_IDLE_SHELL) :] == _IDLE_SHELL
        self._main = Helper(self._tag, self._program(argv), _KEPT_OUTPUT_BYTES)

    def _program(self, argv: list[str]) -> Program:
        """Return the task that runs `argv` in the service's folder, with its variables and user."""
        definition = self.definition
        return {
            "op": "program",
            "argv": argv,
            "cwd": definition.get("cwd"),
            "env": definition.get("env", {}),
            "user": definition.get("user"),
        }

    @property
    def exit_code(self) -> int | None:
        """Return the exit code of the service's own command, or None if that still runs."""
        return self._main.exit_code

    @property
    def has_failed(self) -> bool:
        """Return whether the service has ended. One that only had a job to do first has not."""
        if self.exit_code != 0:
            return self.exit_code is not None
        if self._ports:  # A daemon may have been restarted, and then has other processes.
            return not self.is_listening
        alive = (
            procs.is_alive(pid) and procs.started_at(pid) == started
            for pid, started in self._first_processes.items()
        )
        return not any(alive) if self._first_processes else not self.is_ready

    @property
    def is_listening(self) -> bool:
        """Return whether anything listens on a port that the service had once it was ready."""
        return not self._ports.isdisjoint(listening_ports())

    def output(self) -> str:
        """Return the last of what the service has printed."""
        self._main.read_output()
        return self._main.output.decode(errors="replace")

    def owns(self, pid: int) -> bool:
        """Return whether a process is the service's, though it may have changed its user."""
        return any(
            procs.tagged_task(ancestor) == self._tag
            or self._first_processes.get(ancestor) == procs.started_at(ancestor)
            for ancestor in procs.ancestry(pid)
        )

    def _new_processes(self) -> list[int]:
        """Return the service's processes while it starts, daemons of other users included."""
        return [
            pid
            for pid in procs.live_pids(excluding=None)
            if not procs.belongs_to_another_task(pid, self._tag, self.started_at)
            and procs.started_at(pid) > self.started_at - 1 / os.sysconf("SC_CLK_TCK")
            and (procs.tagged_task(pid) or os.getuid() == 0)
        ]

    def wait_until_ready(self) -> Steps[None]:
        """Wait until the service is ready, has failed, or has used up its time."""
        ready = self.definition.get("ready")
        deadline = time.monotonic() + self.definition["timeout"]
        try:
            if isinstance(ready, str):
                yield from self._repeat_test(ready, deadline)
            elif ready:
                yield from self._wait_for_port(ready, deadline)
            else:
                yield from self._wait_untested(min(deadline, time.monotonic() + _UNTESTED_SECONDS))
        finally:
            self._first_processes = {pid: procs.started_at(pid) for pid in self._new_processes()}
            self._ports = listening_ports() - self._ports_before
            self.volatile_paths = _volatile_paths() - self._volatile_before

    def _wait_for_port(self, port: int, deadline: float) -> Steps[None]:
        """Wait until something listens on a port, the service has ended, or `deadline` passes."""
        if port in self._ports_before:
            # Another process has the port, so all that can be seen is whether the service lives.
            yield from self._wait_untested(time.monotonic() + _QUIET_SECONDS)
            return
        while not self._has_ended() and time.monotonic() < deadline:
            if port in listening_ports():
                self.is_ready = True
                return
            yield

    def _repeat_test(self, command: str, deadline: float) -> Steps[None]:
        """Run a command until it succeeds, the service has ended, or `deadline` passes."""
        while not self.is_ready and not self.exit_code and time.monotonic() < deadline:
            test = Helper(self._tag, self._program(_bash_running(command)), 1)
            while test.exit_code is None and not self.exit_code and time.monotonic() < deadline:
                yield
            if test.exit_code is None:
                procs.kill(-test.pid)  # A negative pid stands for the whole process group.
            self.is_ready = test.exit_code == 0 and not self.exit_code
            if not self.is_ready and self._has_ended():
                return
            next_test = time.monotonic() + _SECONDS_BETWEEN_TESTS
            while not self.is_ready and time.monotonic() < next_test:
                yield

    def _wait_untested(self, deadline: float) -> Steps[None]:
        """Wait until the service listens on a port, has been quiet a while, or has ended."""
        activity = None
        quiet_since = time.monotonic()
        while not self._has_ended():
            pids = self._new_processes()
            now = time.monotonic()
            if (latest := [procs.page_faults(pid) for pid in pids]) != activity:
                activity = latest
                quiet_since = now
            is_listening = bool(listening_ports() - self._ports_before)
            is_quiet = now - quiet_since > _QUIET_SECONDS
            if self._awaits_idle_shell:
                # An ENTRYPOINT may start a server, or pause, long before it comes to its command.
                is_settled = any(map(_is_idle_shell, pids)) or (is_listening and is_quiet)
            else:
                is_settled = is_quiet or (is_listening and not self._is_waiting_for_daemon(pids))
            if is_settled or now > deadline:
                break
            yield
        self.is_ready = not self.exit_code

    def _is_waiting_for_daemon(self, pids: list[int]) -> bool:
        """Return whether the command still runs, as an init script does, beside a daemon."""
        has_daemon = any(self._main.pid not in procs.ancestry(pid) for pid in pids)
        return has_daemon and self.exit_code is None

    def _has_ended(self) -> bool:
        """Return whether the command of a service that is starting has failed, or left nothing."""
        return self.exit_code is not None and bool(self.exit_code or not self._new_processes())

    def exported_variables(self) -> list[str]:
        """Return NAME=VALUE for each variable that an ENTRYPOINT has passed to its command."""
        idle_shells = filter(_is_idle_shell, self._first_processes)
        pid = next(idle_shells, self._main.pid)
        with system.as_owner_of(pid):
            return os.fsdecode(procs.read_proc_file(pid, "environ")).split("\0")

    def stop(self) -> Steps[None]:
        """Ask the service's processes to end, and kill those that are left after five seconds."""
        pids = [pid for pid in procs.live_pids(excluding=None) if self.owns(pid)]
        deadline = time.monotonic() + _STOP_SECONDS
        try:
            for pid in pids:
                procs.kill(pid, signal.SIGTERM)
            while any(map(procs.is_alive, pids)) and time.monotonic() < deadline:
                yield
        finally:
            procs.kill_all_except(lambda pid: not self.owns(pid))


def _bash_running(command: str) -> list[str]:
    """Return the arguments that run a shell command."""
    return [*(places.bash_argv() or ["bash"]), "-c", command]


def _argv_of(definition: ServiceDefinition) -> list[str]:
    """Return what to run for a service: its shell command, or the image's ENTRYPOINT and CMD."""
    entrypoint = definition.get("entrypoint")
    if entrypoint is None:
        return _bash_running(definition["command"])
    command = definition.get("arguments", [])
    is_shell = len(command) == 1 and os.path.basename(command[0]) in _SHELLS
    if is_shell or (not command and _is_script(entrypoint)):
        command = [*(places.bash_argv() or ["bash"]), *_IDLE_SHELL]
    return [*entrypoint, *command]


def _is_script(argv: list[str]) -> bool:
    """Return whether a command runs a script, which commonly ends by running its arguments."""
    if os.path.basename(argv[0]) in _SHELLS or argv[-1] == "--":
        return True
    for folder in ("", *os.get_exec_path()):
        with contextlib.suppress(OSError), open(os.path.join(folder, argv[-1]), "rb") as file:
            return file.read(2) == b"#!"
    return False


def _is_idle_shell(pid: int) -> bool:
    """Return whether a process is the shell that an ENTRYPOINT was given to run."""
    argv = os.fsdecode(procs.read_proc_file(pid, "cmdline")).split("\0")[:-1]
    return argv == [*(places.bash_argv() or ["bash"]), *_IDLE_SHELL]


def listening_ports() -> set[int]:
    """Return the TCP ports on which something in the sandbox listens."""
    ports = set()
    for table in ("net/tcp", "net/tcp6"):
        for line in procs.read_proc_file(1, table).decode().split("\n")[1:-1]:
            _, local_address, _, state, *_ = line.split()
            if state == _LISTENING:
                ports.add(int(local_address.rpartition(":")[2], 16))
    return ports


def _volatile_paths() -> set[bytes]:
    """Return the real paths of the files in /dev/shm, and of the sockets that are bound."""
    rows = (line.split(None, 7) for line in procs.read_proc_file(1, "net/unix").split(b"\n")[1:])
    sockets = {os.path.realpath(row[7]) for row in rows if row[7:] and row[7].startswith(b"/")}
    return sockets | places.shared_memory_files()
