"""Starts and stops the local stack's processes.

Each is a background process that holds a lock on its own file, so a dead one is plain to see.
That file, `ROLE.lock`, has the process's pid and hashes of its code and settings. A process that
has been replaced keeps its file under the name `ROLE-PID.lock` while it finishes its work.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import quote

import redis

from fumehood.orchestrator.local import disk_reserve, environment, redis_choice
from fumehood.orchestrator.local.environment import Role
from fumehood.sandbox.config import settings
from fumehood.sandbox.queue.connection import CONNECTION_LOST, Database
from fumehood.tools.result import Failure, InvalidInput, Json

# Redis gets longer to start, as its image may have to be pulled.
_START_SECONDS = {"redis": 300, "worker": 60, "orchestrator": 60}
# Redis needs this much free disk to run at all.
_LEAST_FREE_BYTES = 64 * 1024
# A larger log is set aside when its process next starts.
_MAX_LOG_BYTES = 10_000_000
# A socket's path is limited to about 100 bytes, so its folder's must be shorter than this.
_SOCKET_FOLDER_LIMIT = 88
# Each signal is followed by a wait of up to so many seconds. A worker drains at the first signal,
# and cancels its calls at the second.
_STOP_STEPS = ((signal.SIGTERM, 5), (signal.SIGTERM, 60), (signal.SIGKILL, 5))


class _DidNotStart(Failure):
    """Raised when a new process ends or hangs without saying why. `log` is what it printed."""

    log = ""


class LocalStack:
    """Manages the Redis, the worker and the orchestrator of one FUMEHOOD_HOME.

    A method that starts a process raises `Failure` if it cannot.
    """

    def __init__(self, home: Path | None = None, renew: bool = True) -> None:
        """With `renew`, have `start` replace a process that has other code or settings."""
        self.home = home or settings.home()
        self.folder = self.home / "local"
        self._renew = renew

    def url(self) -> str:
        """Return the URL at which the local Redis listens or last did, or "" if it never ran."""
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / "redis.url").read_text()
        return ""

    def log_path(self, role: Role) -> Path:
        """Return the path of the file that a role's process logs to."""
        return self.folder / f"{role}.log"

    def running(self, name: str) -> Json | None:
        """Return the `pid`, `settings` and `code` of the process that has locked `NAME.lock`.

        None means that no such process is alive, and an empty dict that one is just being started.
        """
        with contextlib.suppress(FileNotFoundError), open(self.folder / f"{name}.lock") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return dict(json.loads(file.read() or "{}"))
        return None

    def start_redis(self) -> str:
        """Make sure that Redis runs, and return its URL."""
        disk_reserve.tend_reserve(self.folder)
        # The lock is taken only if need be, as an orchestrator comes here while its starter has it.
        if not (self.running("redis") and self._redis_answers()):
            with self._locked():
                self._ensure_redis()
        return self.url()

    def start(self, role: Role, renew: bool = True) -> None:
        """Make sure that Redis runs, and a worker or an orchestrator, as `role` says.

        If both this call and the stack have `renew`, processes with other code are stopped, and the
        role's process is replaced if it has other settings than this caller wants.
        """
        with self._locked():
            self._ensure_redis()
            renew = renew and self._renew
            stopped_orchestrator = renew and self._stop_other_releases()
            process = self.running(role)
            if not process:
                self._spawn(role)
            elif renew and self._has_other_settings(role, process):
                self._replace(role, process["pid"])
            can_restart_orchestrator = stopped_orchestrator and settings.has_any_model_key()
            if can_restart_orchestrator and not self.running("orchestrator"):
                self._spawn("orchestrator")

    def _has_other_settings(self, role: Role, process: Json) -> bool:
        """Return whether a running process differs in any setting that this caller wants."""
        wanted = environment.wanted_settings(role, self.home)
        return any(process["settings"].get(name, "") != wanted[name] for name in wanted)

    def _stop_other_releases(self) -> bool:
        """Stop the orchestrators and drain the workers that run other code than this process.

        Their Lua scripts and ours do not mix. Return whether an orchestrator was stopped.
        """
        own_code = environment.code_version()
        stopped_orchestrator = False
        # The orchestrators sort before the workers, so they hand their runs over first.
        for lock in sorted(self.folder.glob("[ow]*.lock")):
            process = self.running(lock.stem)
            if not process or process.get("code") == own_code:
                continue
            if lock.stem.startswith("orchestrator"):
                stopped_orchestrator = self._stop(lock.stem)
            elif not lock.stem.endswith("-draining"):  # A second signal would cancel its calls.
                lock.rename(self.folder / f"worker-{process['pid']}-draining.lock")
                _signal_if_alive(process["pid"], signal.SIGTERM)
        return stopped_orchestrator

    def _replace(self, role: Role, pid: int) -> None:
        """Start a new process for a role, and then tell its old one, `pid`, to finish and exit.

        The new one starts first, so that a wrong setting costs nothing that is running.
        """
        lock = self.folder / f"{role}.lock"
        old_lock = self.folder / f"{role}-{pid}.lock"
        lock.rename(old_lock)
        try:
            self._spawn(role)
        except BaseException:
            old_lock.replace(lock)
            raise
        _signal_if_alive(pid, signal.SIGUSR1 if role == "worker" else signal.SIGTERM)

    def stop(self) -> list[str]:
        """Stop all of the stack's processes, and return the roles that were running."""
        stopped = []
        with self._locked():
            for role in ("orchestrator", "worker"):
                if self._stop_all(role):
                    stopped.append(role)
            if self.running("redis"):
                self._shut_redis_down()
                stopped.append("redis")
                self._stop("redis")
        return stopped

    def stop_from_within(self) -> None:
        """Stop an idle stack from the process that runs its Redis, which then ends by itself.

        Does nothing if a command has the stack's lock, since that command is about to use it.
        """
        with contextlib.suppress(BlockingIOError), self._locked(wait=False):
            self._stop_all("orchestrator")
            self._stop_all("worker")
            self._shut_redis_down()
            (self.folder / "redis.lock").unlink()

    def _stop_all(self, role: str) -> bool:
        """Stop a role's process and those that it replaced. Return whether any was running."""
        old_locks = list(self.folder.glob(f"{role}-*.lock"))
        names = [role, *(lock.stem for lock in old_locks)]
        were_running = [self._stop(name) for name in names]
        for lock in old_locks:
            lock.unlink()
        return any(were_running)

    def _stop(self, name: str) -> bool:
        """Signal the process that has locked `NAME.lock` until it ends, at last with SIGKILL.

        Return whether it was running.
        """
        was_running = bool(self.running(name))
        for signal_number, seconds in _STOP_STEPS:
            if process := self.running(name):
                _signal_if_alive(process["pid"], signal_number)
                deadline = time.monotonic() + seconds
                while self.running(name) and time.monotonic() < deadline:
                    time.sleep(0.02)
        return was_running

    def _shut_redis_down(self) -> None:
        """Tell the local Redis to shut down."""
        with contextlib.suppress(redis.RedisError):  # Redis hangs up in place of a reply.
            self._ask_redis("SHUTDOWN")

    @contextlib.contextmanager
    def _locked(self, wait: bool = True) -> Iterator[None]:
        """Take the lock under which one process at a time starts or stops the stack, for a block.

        The stack's folder is made if it is missing, and `Failure` is raised if it is unusable.
        Without `wait`, raises `BlockingIOError` if another process has the lock.
        """
        try:
            self.home.mkdir(0o700, parents=True, exist_ok=True)
            self.folder.mkdir(0o700, exist_ok=True)
            file = open(self.folder / "lock", "a")  # noqa: SIM115
        except OSError as error:
            raise Failure(f"Cannot use {self.home}: {error.strerror}. Set FUMEHOOD_HOME.") from None
        with file:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            disk_reserve.tend_reserve(self.folder)
            yield

    def _ensure_redis(self) -> None:
        """Unless Redis runs, try each candidate server until one starts. Needs the stack's lock.

        If none starts, raises `Failure` with the first one's cause.
        """
        if self.running("redis"):
            return
        disk_reserve.require_free_space(self.home, _LEAST_FREE_BYTES)
        causes = []
        for server in redis_choice.candidates(self.folder):
            try:
                self._start_server(server)
            except _DidNotStart as failure:
                causes.append(redis_choice.diagnosis(self.folder, server, failure.log))
            except Failure as failure:
                causes.append(str(failure))
            else:
                redis_choice.remember(self.folder, server)
                return
        raise Failure(causes[0])

    def _start_server(self, server: str) -> None:
        """Start one Redis server, and try again if its data had trailing zeros to cut off."""
        self._choose_address(server)
        try:
            self._spawn("redis", server, is_ready=self._redis_answers)
        except _DidNotStart as failure:
            if not redis_choice.trim_zeros(self.folder, failure.log):
                raise
            self._spawn("redis", server, is_ready=self._redis_answers)

    def _choose_address(self, server: str) -> None:
        """Record the URL for a Redis server: a Unix socket, or a container's port and password.

        The URL stays the same across restarts, so that clients find their way back.
        """
        if server != redis_choice.CONTAINER:
            url = f"unix://{quote(str(self._socket_folder() / 'redis.sock'))}"
        elif self.url().startswith("redis://"):
            return
        else:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                free_port = probe.getsockname()[1]
            url = f"redis://:{secrets.token_hex(24)}@127.0.0.1:{free_port}"
        if url != self.url():
            (self.folder / "redis.url").touch(0o600)
            (self.folder / "redis.url").write_text(url)

    def _socket_folder(self) -> Path:
        """Return the folder for Redis's socket: the stack's, or one in /tmp if that is too long.

        Raises `Failure` if the one in /tmp is not private to this user.
        """
        if len(bytes(self.folder)) < _SOCKET_FOLDER_LIMIT:
            return self.folder
        folder = Path("/tmp", f"fumehood-{hashlib.sha256(bytes(self.folder)).hexdigest()[:16]}")
        folder.mkdir(0o700, exist_ok=True)
        info = folder.lstat()
        if info.st_uid != os.getuid() or info.st_mode != stat.S_IFDIR | 0o700:
            raise Failure(f"{folder} is not private to you. Remove it, or shorten FUMEHOOD_HOME.")
        return folder

    def _ask_redis(self, command: str) -> object:
        """Send the local Redis one command without retrying, and return its reply."""
        with contextlib.closing(Database(self.url())) as db:
            return db.send_once((command,))[0]

    def _redis_answers(self) -> bool:
        """Return whether the local Redis answers a PING."""
        # The URL is empty, and so invalid, until a server has been chosen.
        with contextlib.suppress(InvalidInput, *CONNECTION_LOST):
            return bool(self._ask_redis("PING"))
        return False

    def _spawn(
        self, role: Role, *arguments: str, is_ready: Callable[[], bool] | None = None
    ) -> None:
        """Start a role's background process with further `arguments`, and wait until it is ready.

        By default, it is ready once it has made the file `ROLE.ready`. If it ends or is too slow,
        raises `Failure` with the cause, or `_DidNotStart` if the cause is not known.
        """
        log_path = self.log_path(role)
        failure_file = self.folder / f"{role}.failure"
        ready_file = self.folder / f"{role}.ready"
        if log_path.exists() and log_path.stat().st_size > _MAX_LOG_BYTES:
            log_path.replace(f"{log_path}.1")
        failure_file.unlink(missing_ok=True)
        ready_file.unlink(missing_ok=True)
        process, log_start = self._launch_daemon(role, arguments)
        is_ready = is_ready or ready_file.exists
        deadline = time.monotonic() + _START_SECONDS[role]
        while not is_ready():
            if process.returncode is not None or time.monotonic() > deadline:
                process.kill()
                disk_reserve.require_free_space(self.home, _LEAST_FREE_BYTES)
                if failure_file.exists():
                    raise Failure(failure_file.read_text())
                error = _DidNotStart(f"The local {role} did not start. See {log_path}.")
                error.log = log_path.read_bytes()[log_start:].decode(errors="replace")
                raise error
            time.sleep(0.01)

    def _launch_daemon(
        self, role: Role, arguments: tuple[str, ...]
    ) -> tuple[subprocess.Popen[bytes], int]:
        """Start `daemon.py` for a role, and hand it the role's locked file. Do not wait for it.

        Return the process, and the offset in the role's log at which its output begins.
        """
        variables = environment.variables_for(role, self.home)
        code = environment.code_version()
        its_settings = {} if role == "redis" else environment.wanted_settings(role, self.home)
        lock_path = self.folder / f"{role}.lock"
        with open(lock_path, "w") as lock, open(self.log_path(role), "ab") as log:
            fcntl.flock(lock, fcntl.LOCK_EX)
            log_start = log.tell()
            daemon = [sys.executable, "-P", "-m", "fumehood.orchestrator.daemon"]
            process = subprocess.Popen(
                [*daemon, role, str(lock.fileno()), *arguments],
                env=variables,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
            json.dump({"pid": process.pid, "settings": its_settings, "code": code}, lock)
        # This thread sets `returncode`, and keeps the process from ending as a zombie.
        threading.Thread(target=process.wait, daemon=True).start()
        return process, log_start


def _signal_if_alive(pid: int, signal_number: int) -> None:
    """Send a signal to a process, unless it has already ended."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal_number)
