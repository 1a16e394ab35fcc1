"""The local default: a private Redis, a worker and an orchestrator that start by themselves.

Each role is a background process that holds a lock on its own file, so a dead one is plain to see.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import shutil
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

from fumehood import orchestrator, sandbox, tools
from fumehood.sandbox import settings
from fumehood.tools.result import Failure, Json

# What a background process may inherit. The model key is not here.
_INHERITED = (
    *("PATH", "HOME", "USER", "LANG", "LC_", "TMPDIR", "XDG_", "PYTHONPATH", "LD_LIBRARY_PATH"),
    *("DOCKER_", "AWS_", "SSL_CERT_", "REQUESTS_CA_BUNDLE", "PIP_", "BRAVE_API_KEY"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
    *("FUMEHOOD_BASE_IMAGE", "FUMEHOOD_REDIS_IMAGE", "FUMEHOOD_IDLE", "FUMEHOOD_WAIT"),
)
# A change in these needs a new process.
_DECISIVE = (
    "DOCKER_",
    "AWS_",
    "SSL_CERT_",
    "BRAVE_",
    "ANTHROPIC_",
    "FUMEHOOD_STORE",
    "FUMEHOOD_BASE",
)
_START_SECONDS = {"redis": 300, "worker": 60, "orchestrator": 60}  # Redis may need an image


def redis_server() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def has_model_key() -> bool:
    return bool(settings.get("ANTHROPIC_API_KEY") or os.environ.get("ANTHROPIC_AUTH_TOKEN"))


def on_stop(handler: Callable[..., object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)


class LocalStack:
    def __init__(self, home: Path | None = None, renew: bool = True) -> None:
        """With `renew`, a process started with other code or settings is replaced."""
        self.home = home or settings.home()
        self.folder = self.home / "local"
        self._renew = renew

    def url(self) -> str | None:
        """Where Redis listens, or last did."""
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / "redis.url").read_text()
        return None

    def start_redis(self) -> str:
        # Without the lock if it can: an orchestrator comes here while its starter holds that.
        if not (self.running("redis") and self._redis_answers()):
            with self._locked():
                self._ensure_redis()
        return self.url() or ""

    def _ensure_redis(self) -> None:
        if not self.running("redis"):
            self._choose_address()
            self._spawn("redis", self._environment("redis"), self._redis_answers)

    def start(self, role: str, renew: bool = True) -> None:
        """Make sure that a worker or an orchestrator runs."""
        with self._locked():
            self._ensure_redis()
            environment, process = self._environment(role), self.running(role)
            if (
                process
                and renew
                and self._renew
                and process["mark"] != self._mark(role, environment)
            ):
                os.kill(process["pid"], signal.SIGTERM)  # it drains beside its successor
                (self.folder / f"{role}.lock").unlink()
                process = None
            if not process:
                self._spawn(role, environment, (self.folder / f"{role}.ready").exists)

    def stop(self) -> list[str]:
        """Stop what runs, and return the roles that did."""
        with self._locked():
            roles = [role for role in ("orchestrator", "worker", "redis") if self.running(role)]
            for role in roles:
                self.stop_role(role)
        return roles

    def stop_role(self, role: str) -> None:
        if role == "redis":
            with (
                contextlib.suppress(redis.RedisError),
                redis.Redis.from_url(self.url() or "") as db,
            ):
                db.shutdown()
        # A worker drains at the first signal, and cancels its calls at the second.
        for number, seconds in ((signal.SIGTERM, 5), (signal.SIGTERM, 60), (signal.SIGKILL, 5)):
            if process := self.running(role):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process["pid"], number)
                deadline = time.monotonic() + seconds
                while self.running(role) and time.monotonic() < deadline:
                    time.sleep(0.02)

    def running(self, role: str) -> Json | None:
        try:
            with open(self.folder / f"{role}.lock") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return dict(json.loads(file.read() or "{}"))
        except FileNotFoundError:
            pass
        return None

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
            yield

    def stop_from_within(self) -> None:
        """For Redis's keeper, when all is idle. It yields to a command that is starting."""
        with contextlib.suppress(BlockingIOError), self._locked(wait=False):
            self.stop_role("orchestrator")
            self.stop_role("worker")
            with redis.Redis.from_url(self.url() or "") as db:
                db.shutdown()
            (self.folder / "redis.lock").unlink()

    def _choose_address(self) -> None:
        """The address stays the same across restarts, so that clients find their way back."""
        known = self.url() or ""
        if redis_server():
            url = f"unix://{quote(str(self._socket_folder() / 'redis.sock'))}"
        elif known.startswith("redis://"):
            url = known
        else:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                url = f"redis://:{secrets.token_hex(24)}@127.0.0.1:{probe.getsockname()[1]}"
        if url != known:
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

    def _redis_answers(self) -> bool:
        with (
            contextlib.suppress(redis.ConnectionError),
            redis.Redis.from_url(self.url() or "") as db,
        ):
            return bool(db.ping())
        return False

    def _environment(self, role: str) -> dict[str, str]:
        names: tuple[str, ...] = _INHERITED
        chosen = {"FUMEHOOD_HOME": str(self.home), "FUMEHOOD_STORE": settings.store()}
        if role == "orchestrator":
            names += ("ANTHROPIC_",)
        if role != "redis" and (config := settings.worker_config()):
            chosen["FUMEHOOD_WORKER_CONFIG"] = str(config)
            chosen |= {
                name: os.environ[name] for name in _secret_names(config) if name in os.environ
            }
        return {k: v for k, v in os.environ.items() if k.startswith(names)} | chosen

    def _mark(self, role: str, environment: dict[str, str]) -> str:
        """Stands for the code and the settings that a process was started with."""
        digest = hashlib.sha256()
        for package in (orchestrator, sandbox, tools):
            for folder, _, names in sorted(os.walk(package.__path__[0])):
                for name in sorted(n for n in names if n.endswith((".py", ".lua"))):
                    with open(f"{folder}/{name}", "rb") as file:
                        digest.update(file.read())
        decisive: tuple[str, ...] = _DECISIVE
        if role == "worker" and (config := settings.worker_config()):
            digest.update(config.read_bytes())
            decisive += tuple(_secret_names(config))
        digest.update(
            repr(sorted(kv for kv in environment.items() if kv[0].startswith(decisive))).encode()
        )
        return digest.hexdigest()

    def _spawn(self, role: str, environment: dict[str, str], ready: Callable[[], bool]) -> None:
        log_path, failure = self.folder / f"{role}.log", self.folder / f"{role}.failure"
        if log_path.exists() and log_path.stat().st_size > 10_000_000:
            log_path.replace(f"{log_path}.1")
        for stale in (failure, self.folder / f"{role}.ready"):
            stale.unlink(missing_ok=True)
        with open(self.folder / f"{role}.lock", "w") as lock, open(log_path, "a") as log:
            fcntl.flock(lock, fcntl.LOCK_EX)
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "fumehood.orchestrator.daemon",
                    role,
                    str(lock.fileno()),
                ],
                env=environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
            json.dump({"pid": process.pid, "mark": self._mark(role, environment)}, lock)
        threading.Thread(target=process.wait, daemon=True).start()  # or it would end as a zombie
        deadline = time.monotonic() + _START_SECONDS[role]
        while not ready():
            if process.returncode is not None or time.monotonic() > deadline:
                process.kill()
                general = f"The local {role} did not start. See {log_path}."
                raise Failure(failure.read_text() if failure.exists() else general)
            time.sleep(0.01)


def _secret_names(config: Path) -> list[str]:
    from fumehood.sandbox.config import secret_bindings

    names = (binding.get("env", "") for binding in secret_bindings(settings.read_toml(config)))
    return [name for name in names if name]
