"""Real Redis, workers and orchestrators as child processes, for tests and benchmarks."""

import contextlib
import functools
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import docker
import redis

from fumehood.orchestrator import Client
from fumehood.sandbox.queue.connection import Connection
from fumehood.sandbox.queue.ledger import Ledger

FUMEHOOD = str(Path(sys.executable).with_name("fumehood"))
REDIS_SERVER = shutil.which("redis-server") or shutil.which("valkey-server")


def clear_environment():
    """No test may find a real key, a real fleet or a user's settings."""
    for name in list(os.environ):
        if (
            name.startswith(
                ("ANTHROPIC_", "FUMEHOOD_", "BRAVE_", "AWS_", "OTEL_", "GOOGLE_", "CLOUD_ML_")
            )
            and name != "FUMEHOOD_IMAGE"
        ):
            del os.environ[name]
    if os.path.exists(os.path.expanduser("~/.config/anthropic")):  # the SDK's profiles
        os.environ["ANTHROPIC_CONFIG_DIR"] = os.devnull
    for name in ("no_proxy", "NO_PROXY"):  # or a developer's proxy would get the loopback sites
        os.environ[name] = f"{os.environ.get(name, '')},127.0.0.0/8,127.0.0.1,localhost".lstrip(",")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)
    return value


def fumehood(*arguments, env, code=0, cwd=None, stdin=b"", text=True, timeout=200):
    done = subprocess.run(
        [FUMEHOOD, *map(str, arguments)],
        env=env,
        cwd=cwd,
        input=stdin,
        capture_output=True,
        timeout=timeout,
    )
    assert code is None or done.returncode == code, done.stderr.decode(errors="replace")
    if text:
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


class OwnStack:
    """The command line, on a local stack that no other test uses."""

    def __init__(self, cli, home):
        self._cli, self.home = cli, home

    def __call__(self, *arguments, env=None, **options):
        return self._cli(
            *arguments, env={"FUMEHOOD_HOME": str(self.home), **(env or {})}, **options
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self("down")

    def pid(self, role):
        return json.loads((self.home / f"local/{role}.lock").read_text())["pid"]

    def status(self):
        return json.loads(self("status", "--json").stdout)


class Fleet:
    """It asks Docker for nothing until a worker starts."""

    def __init__(self, folder, redis_options=None, url=None, env=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.store = self.folder / "store"
        port, self.password = free_port(), secrets.token_hex(8)
        self.url = (url or "redis://:{password}@127.0.0.1:{port}").format(
            password=self.password, port=port
        )
        self.redis_options = [
            option.format(port=port) for option in redis_options or ["--port", "{port}"]
        ]
        self.env = os.environ | {
            "FUMEHOOD_HOME": str(self.folder / "home"),
            "FUMEHOOD_REDIS_URL": self.url,
            "FUMEHOOD_STORE": str(self.store),
            **(env or {}),
        }
        self.processes, self._had_worker = [], False
        self.redis = redis.Redis.from_url(self.url)
        self.start_redis()
        self.client = Client(self.url)
        self.ledger = Ledger(Connection(self.url))
        self.stack = self.ledger.stack_id()

    @functools.cached_property
    def docker(self):
        return docker.from_env()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        for process in reversed(self.processes):
            process.kill()
            process.wait()
        for container in self.containers() if self._had_worker else ():
            try:
                self.docker.api.remove_container(container, force=True)
            except docker.errors.APIError:
                continue  # it is removing itself

    def spawn(self, command, env=None, **options):
        log = self.folder / f"process-{len(self.processes)}.log"
        with open(log, "ab") as file:
            options = {"stdout": file, "stderr": file, "stdin": subprocess.DEVNULL, **options}
            process = subprocess.Popen(
                list(map(str, command)), env=self.env | (env or {}), **options
            )
        process.log = log
        self.processes.append(process)
        return process

    def start_redis(self):
        self.redis_process = self.spawn(
            [
                *(REDIS_SERVER, "--bind", "127.0.0.1", "--requirepass", self.password),
                *(
                    "--dir",
                    self.folder,
                    "--appendonly",
                    "yes",
                    "--appendfsync",
                    "always",
                    "--save",
                    "",
                ),
                *self.redis_options,
            ]
        )
        until(self._redis_answers, 120)

    def back_up_redis(self):
        self.redis_process.send_signal(signal.SIGSTOP)
        backup = shutil.copytree(self.folder / "appendonlydir", self.folder / secrets.token_hex(4))
        self.redis_process.send_signal(signal.SIGCONT)
        return backup

    def restart_redis(self, backup=None, pause=0):
        self.redis_process.kill()
        self.redis_process.wait()
        if backup:
            shutil.rmtree(self.folder / "appendonlydir")
            backup.rename(self.folder / "appendonlydir")
        time.sleep(pause)
        self.start_redis()

    def drop_connections(self):
        for kind in ("pubsub", "normal"):
            self.redis.client_kill_filter(_type=kind)

    def _redis_answers(self):
        try:
            return self.redis.ping()
        except redis.ConnectionError:
            return False

    def serve(self, role, *flags, env=None, fault=None, wait=True):
        """`fault` is (a fault point, "die" or "hang", some text that its detail must hold)."""
        program = (
            [sys.executable, Path(__file__).with_name("armed.py"), *fault] if fault else [FUMEHOOD]
        )
        self._had_worker |= role == "worker"
        process = self.spawn([*program, role, *flags], env)
        if wait:
            until(lambda: f"{role} ready" in process.log.read_text() or process.poll() is not None)
            assert process.poll() is None, process.log.read_text()
        return process

    def worker(self, *flags, **options):
        return self.serve("worker", "--warm", "0", *flags, **options)

    def orchestrator(self, model, **options):
        return self.serve("orchestrator", env=model.env, **options)

    def holder_of(self, box, workers):
        worker = until(lambda: self.ledger.record(box).worker)
        pid = next(w["pid"] for w in self.ledger.workers() if w["id"] == worker)
        return next(process for process in workers if process.pid == pid)

    def await_call(self):
        """Wait until some call has begun."""
        until(
            lambda: any(
                self.redis.hexists(key, "attempts") for key in self.redis.keys("fumehood:call:*")
            )
        )
        time.sleep(0.3)

    def drain(self, process):
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0, process.log.read_text()

    def cli(self, *arguments, env=None, **options):
        return fumehood(*arguments, env=self.env | (env or {}), **options)

    def json(self, command, *arguments, **options):
        return json.loads(self.cli(command, "--json", *arguments, **options).stdout)

    def containers(self, all=True):
        label = {"label": f"fumehood.stack={self.stack}"}
        return [row["Id"] for row in self.docker.api.containers(all=all, filters=label)]

    def objects(self):
        sizes = {}
        for path in self.store.glob("*/*"):
            with contextlib.suppress(FileNotFoundError):  # a worker has just freed it
                if not path.name.startswith("store-"):
                    sizes[path.name] = path.stat().st_size
        return sizes

    def leftovers(self):
        """Keys other than the few that an empty fleet has."""
        standing = (
            "fumehood:stack",
            "fumehood:worker",
            "fumehood:orchestrators",
            "rq:queues",
            "rq:worker",
        )
        return sorted(
            key for key in map(bytes.decode, self.redis.keys()) if not key.startswith(standing)
        )
