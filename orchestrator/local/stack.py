"""Starts and stops the local stack's processes.

Each is a background process that holds a lock on its own file, so a dead one is plain to see.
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

from fumehood.orchestrator.local import disk_reserve, environment, redis_choice
from fumehood.orchestrator.local.environment import Role
from fumehood.sandbox.config import settings
from fumehood.sandbox.queue import link
from fumehood.tools.result import Failure, Json

_START_SECONDS = {"redis": 300, "worker": 60, "orchestrator": 60}  # Redis may need an image
_LEAST_SPACE = 64 * 1024  # for Redis to run at all


class _DidNotStart(Failure):
    """A process ended without saying why. `log` is what it printed."""

    log = ""


class LocalStack:
    """The processes of one FUMEHOOD_HOME. A method that starts one raises `Failure` if it cannot.

    With `renew`, a process that was started with other code or settings is replaced.
    """

    def __init__(self, home: Path | None = None, renew: bool = True) -> None:
        self.home = home or settings.home()
        self.folder = self.home / "local"
        self._renew = renew

    def url(self) -> str:
        """Where Redis listens, or last did. Empty if it never ran."""
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / "redis.url").read_text()
        return ""

    def log(self, role: Role) -> Path:
        return self.folder / f"{role}.log"

    def running(self, name: str) -> Json | None:
        """What is known of a role's process, if it is alive."""
        with contextlib.suppress(FileNotFoundError), open(self.folder / f"{name}.lock") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return dict(json.loads(file.read() or "{}"))
        return None

    def start_redis(self) -> str:
        """Make sure that Redis runs, and return its URL."""
        disk_reserve.tend_reserve(self.folder)
        # Without the lock if it can: an orchestrator comes here while its starter holds that.
        if not (self.running("redis") and self._redis_answers()):
            with self._locked():
                self._ensure_redis()
        return self.url()

    def start(self, role: Role, renew: bool = True) -> None:
        """Make sure that a worker or an orchestrator runs."""
        with self._locked():
            self._ensure_redis()
            renew &= self._renew
            had_orchestrator = renew and self._stop_other_releases()
            if not (process := self.running(role)):
                self._spawn(role)
            elif renew:
                wishes = environment.wishes(role, self.home)
                if any(process["settings"].get(key, "") != wishes[key] for key in wishes):
                    self._replace(role, process["pid"])
            if had_orchestrator and settings.has_model_key() and not self.running("orchestrator"):
                self._spawn("orchestrator")

    def _stop_other_releases(self) -> bool:
        """Their scripts and ours do not mix. True if an orchestrator was among them."""
        stamp, had_orchestrator = environment.code_stamp(), False
        for lock in sorted(self.folder.glob("[ow]*.lock")):  # orchestrators hand over first
            if not (process := self.running(lock.stem)) or process.get("stamp") == stamp:
                continue
            if process.get("code") != environment.code_version():
                if lock.stem.startswith("orchestrator"):
                    had_orchestrator = self._stop(lock.stem)
                elif not lock.stem.endswith("-draining"):  # a second signal would cancel its calls
                    lock.rename(self.folder / f"worker-{process['pid']}-draining.lock")
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process["pid"], signal.SIGTERM)
        return had_orchestrator

    def _replace(self, role: Role, pid: int) -> None:
        """The successor starts first, so that a wrong setting costs nothing that is running."""
        lock, former = self.folder / f"{role}.lock", self.folder / f"{role}-{pid}.lock"
        lock.rename(former)
        try:
            self._spawn(role)
        except BaseException:
            former.replace(lock)
            raise
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR1 if role == "worker" else signal.SIGTERM)

    def stop(self) -> list[str]:
        """Stop what runs, and return the roles that did."""
        with self._locked():
            stopped = [role for role in ("orchestrator", "worker") if self._stop_all(role)]
            if self.running("redis"):
                self._shut_redis_down()
                stopped += ["redis"]
                self._stop("redis")
        return stopped

    def stop_from_within(self) -> None:
        """For Redis's keeper, when all is idle. It yields to a command that is starting."""
        with contextlib.suppress(BlockingIOError), self._locked(wait=False):
            self._stop_all("orchestrator")
            self._stop_all("worker")
            self._shut_redis_down()
            (self.folder / "redis.lock").unlink()

    def _stop_all(self, role: str) -> bool:
        """A role's process, and those that it replaced. True if any was running."""
        formers = list(self.folder.glob(f"{role}-*.lock"))
        stopped = [self._stop(name) for name in (role, *(path.stem for path in formers))]
        for path in formers:
            path.unlink()
        return any(stopped)

    def _stop(self, name: str) -> bool:
        was_running = bool(self.running(name))
        # A worker drains at the first signal, and cancels its calls at the second.
        for number, seconds in ((signal.SIGTERM, 5), (signal.SIGTERM, 60), (signal.SIGKILL, 5)):
            if process := self.running(name):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process["pid"], number)
                deadline = time.monotonic() + seconds
                while self.running(name) and time.monotonic() < deadline:
                    time.sleep(0.02)
        return was_running

    def _shut_redis_down(self) -> None:
        with contextlib.suppress(link.RedisError):  # it hangs up in place of a reply
            self._ask("SHUTDOWN")

    @contextlib.contextmanager
    def _locked(self, wait: bool = True) -> Iterator[None]:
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
        if self.running("redis"):
            return
        disk_reserve.require(self.home, _LEAST_SPACE)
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
        self._choose_address(server)
        try:
            self._spawn("redis", server, ready=self._redis_answers)
        except _DidNotStart as failure:
            if not redis_choice.trim_zeros(self.folder, failure.log):
                raise
            self._spawn("redis", server, ready=self._redis_answers)

    def _choose_address(self, server: str) -> None:
        """The address stays the same across restarts, so that clients find their way back."""
        if server != redis_choice.CONTAINER:
            url = f"unix://{quote(str(self._socket_folder() / 'redis.sock'))}"
        elif not (url := self.url()).startswith("redis://"):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                url = f"redis://:{secrets.token_hex(24)}@127.0.0.1:{probe.getsockname()[1]}"
        if url != self.url():
            (self.folder / "redis.url").touch(0o600)
            (self.folder / "redis.url").write_text(url)

    def _socket_folder(self) -> Path:
        if len(bytes(self.folder)) < 88:
            return self.folder
        # A socket's path is limited to about 100 bytes.
        folder = Path("/tmp", f"fumehood-{hashlib.sha256(bytes(self.folder)).hexdigest()[:16]}")
        folder.mkdir(0o700, exist_ok=True)
        info = folder.lstat()
        if info.st_uid != os.getuid() or info.st_mode != stat.S_IFDIR | 0o700:
            raise Failure(f"{folder} is not private to you. Remove it, or shorten FUMEHOOD_HOME.")
        return folder

    def _ask(self, command: str) -> object:
        with contextlib.closing(link.Link(link.parse(self.url()))) as redis:
            return redis.ask((command,))

    def _redis_answers(self) -> bool:
        with contextlib.suppress(link.Lost):
            return bool(self._ask("PING"))
        return False

    def _spawn(self, role: Role, *arguments: str, ready: Callable[[], bool] | None = None) -> None:
        log_path, failure = self.log(role), self.folder / f"{role}.failure"
        sign = self.folder / f"{role}.ready"
        if log_path.exists() and log_path.stat().st_size > 10_000_000:
            log_path.replace(f"{log_path}.1")
        for stale in (failure, sign):
            stale.unlink(missing_ok=True)
        variables = environment.inherited(role, self.home)
        facts = {"stamp": environment.code_stamp(), "code": environment.code_version()}
        granted = {} if role == "redis" else environment.wishes(role, self.home)
        with open(self.folder / f"{role}.lock", "w") as lock, open(log_path, "ab") as log:
            fcntl.flock(lock, fcntl.LOCK_EX)
            logged = log.tell()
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
            json.dump({"pid": process.pid, "settings": granted, **facts}, lock)
        threading.Thread(target=process.wait, daemon=True).start()  # or it would end as a zombie
        deadline = time.monotonic() + _START_SECONDS[role]
        while not (ready or sign.exists)():
            if process.returncode is not None or time.monotonic() > deadline:
                process.kill()
                disk_reserve.require(self.home, _LEAST_SPACE)
                if failure.exists():
                    raise Failure(failure.read_text())
                silent = _DidNotStart(f"The local {role} did not start. See {log_path}.")
                silent.log = log_path.read_bytes()[logged:].decode(errors="replace")
                raise silent
            time.sleep(0.01)
