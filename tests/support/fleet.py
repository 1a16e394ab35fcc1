"""Real Redis, workers and orchestrators as child processes, for tests and benchmarks."""

import contextlib
import functools
import json
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import quote, urlsplit

import docker
import redis
import trustme

from fumehood.orchestrator import Client
from fumehood.sandbox.queue.caller_ledger import CallerLedger
from fumehood.sandbox.queue.connection import Database
from fumehood.sandbox.queue.worker_ledger import WorkerLedger

FUMEHOOD = str(Path(sys.executable).with_name("fumehood"))
REDIS_SERVER = (
    os.environ.get("TEST_REDIS_SERVER")
    or shutil.which("redis-server")
    or shutil.which("valkey-server")
)
ALL_OVER_TLS = bool(os.environ.get("TEST_REDIS_TLS"))


def clear_environment():
    """No test may find a real key, a real fleet or a user's settings."""
    for name in list(os.environ):
        if (
            name.startswith(
                (
                    "ANTHROPIC_",
                    "FUMEHOOD_",
                    "BRAVE_",
                    "AWS_",
                    "OTEL_",
                    "GOOGLE_",
                    "CLOUD_ML_",
                    "OPENAI_",
                )
            )
            and name != "FUMEHOOD_IMAGE"
        ):
            del os.environ[name]
    if os.path.exists(os.path.expanduser("~/.config/anthropic")):  # the SDK's profiles
        os.environ["ANTHROPIC_CONFIG_DIR"] = os.devnull
    for name in ("no_proxy", "NO_PROXY"):  # or a developer's proxy would get the loopback sites
        os.environ[name] = f"{os.environ.get(name, '')},127.0.0.0/8,127.0.0.1,localhost".lstrip(",")


class BothSides(CallerLedger, WorkerLedger):
    """The ledger with the steps of both a caller and a worker."""


def backend_of(client):
    """Return what lies below a client's service, for a test to inspect."""
    return client._api.backend


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)
    return value


_preloaded_command = []


@contextlib.contextmanager
def preloaded_commands():
    """For a block, commands skip their imports. See `preloaded.py`."""
    program = Path(__file__).with_name("preloaded.py")
    with tempfile.TemporaryDirectory() as folder:
        serve = [sys.executable, "-P", program, "serve", f"{folder}/s"]
        with subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            assert server.stdout.readline() == b"ready\n"
            _preloaded_command[:] = [sys.executable, "-IS", program, "run", f"{folder}/s"]
            yield
            _preloaded_command.clear()


def path_with_preloaded_command(folder):
    """Return a PATH on which a shell's `fumehood` skips its imports."""
    folder.mkdir()
    (folder / "fumehood").write_text(
        f'#!/bin/sh\nexec {shlex.join(map(str, _preloaded_command))} "$@"'
    )
    (folder / "fumehood").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def can_be_preloaded(env):
    """Python and the linker read their own variables only as a process starts."""
    changed = (name for name, _ in env.items() - os.environ.items())
    return _preloaded_command and not any(name.startswith(("PYTHON", "LD_")) for name in changed)


class PreloadedProcess:
    """As much of `Popen` as the tests use, for a command that skips its imports."""

    def __init__(self, arguments, **options):
        stand_in = subprocess.Popen([*_preloaded_command, *arguments], **options)
        self.poll, self.wait = stand_in.poll, stand_in.wait
        self.stdin, self.stdout = stand_in.stdin, stand_in.stdout
        link = f"{_preloaded_command[-1]}.{stand_in.pid}"
        until(lambda: os.path.islink(link) or self.poll() is not None)
        with contextlib.suppress(FileNotFoundError):  # It has already ended.
            self.pid = int(os.readlink(link))

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


def fumehood(*arguments, env, code=0, cwd=None, stdin=b"", text=True, timeout=200):
    program = _preloaded_command if can_be_preloaded(env) else [FUMEHOOD]
    done = subprocess.run(
        [*program, *map(str, arguments)],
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

    def __init__(self, folder, redis_options=(), url=None, env=None, tls=ALL_OVER_TLS):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.store = self.folder / "store"
        self.port, self.password = free_port(), secrets.token_hex(8)
        self.url = (url or "redis://:{password}@127.0.0.1:{port}").format(
            password=self.password, port=self.port
        )
        self.redis_options = ["--port", self.port, *redis_options]
        if tls:
            self._serve_only_tls()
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
        self.backend = backend_of(self.client)
        self.ledger = BothSides(Database(self.url))
        self.stack = self.ledger.stack_id()

    def _serve_only_tls(self):
        authority, ca, pem = trustme.CA(), self.folder / "ca.pem", self.folder / "server.pem"
        authority.cert_pem.write_to_path(ca)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        self.redis_options += ["--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no"]
        self.redis_options += ["--tls-cert-file", pem, "--tls-key-file", pem]
        self.url = f"{self.url.replace('redis:', 'rediss:')}?ssl_ca_certs={quote(str(ca))}"

    def url_of_database(self, number):
        return urlsplit(self.url)._replace(path=f"/{number}").geturl()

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
            command, env = list(map(str, command)), self.env | (env or {})
            if command[0] == FUMEHOOD and can_be_preloaded(env):
                process = PreloadedProcess(command[1:], env=env, **options)
            else:
                process = subprocess.Popen(command, env=env, **options)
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

    def patched_with(self, code):
        """Return the variables that make a process run some code as it starts."""
        (self.folder / "sitecustomize.py").write_text(code)
        search_path = [str(self.folder), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {"PYTHONPATH": os.pathsep.join(search_path)}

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
