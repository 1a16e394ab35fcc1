"""The background processes of the local stack: `python -m fumehood.orchestrator.daemon ROLE FD`."""

import contextlib
import hashlib
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any
from urllib.parse import unquote, urlsplit

import redis

from fumehood.orchestrator.local import LocalStack, on_stop, redis_server
from fumehood.sandbox import keys, settings
from fumehood.sandbox.telemetry import log_to_stderr
from fumehood.tools.result import Failure

_DURABLE = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
_DURABLE += ["--maxmemory-policy", "noeviction"]


def _run_redis_process(stack: LocalStack, server: str, lock: int) -> None:
    address = ["--port", "0", "--unixsocket", unquote(urlsplit(stack.url() or "").path)]
    command = [server, *address, "--unixsocketperm", "600", "--dir", str(stack.folder), *_DURABLE]
    # The server holds the lock too, so that a second one never opens the same files.
    while True:
        process = subprocess.Popen(command, pass_fds=[lock])
        on_stop(lambda *_, process=process: process.terminate())
        if process.wait() >= 0 or not stack.folder.exists():  # only a killed one is started again
            return


def _run_redis_container(stack: LocalStack) -> None:
    from fumehood.sandbox import images
    from fumehood.sandbox.engine import ERRORS, Engine, explain
    from fumehood.sandbox.policy import Policy

    engine, url = Engine(), urlsplit(stack.url() or "")
    image = settings.get("FUMEHOOD_REDIS_IMAGE") or "redis:7-alpine"
    name = f"fumehood-redis-{hashlib.sha256(bytes(stack.folder)).hexdigest()[:12]}"
    try:
        images.prepare(engine, Policy(image=image), print)
        bridged = images.has_bridge(engine)
        engine.remove(name)
        config = stack.folder / "redis.conf"  # not argv, which other users can read
        config.touch(0o600)
        config.write_text(
            f"port {url.port}\nbind {'0.0.0.0' if bridged else '127.0.0.1'}\n"
            f"requirepass {url.password}\ndir /data\n"
        )
        network = (
            {"port_bindings": {url.port: ("127.0.0.1", url.port)}}
            if bridged
            else {"network_mode": "host"}
        )
        host = engine.api.create_host_config(
            binds=[f"{stack.folder}:/data"], auto_remove=True, **network
        )
        command = ["redis-server", "/data/redis.conf", *_DURABLE]
        user = f"{os.getuid()}:{os.getgid()}"
        engine.api.create_container(
            image, command, name=name, user=user, ports=[url.port], host_config=host
        )
        engine.api.start(name)
    except (*ERRORS, Failure) as error:
        raise Failure(
            f"No redis-server is on PATH, and the image {image} did not start. Install Redis or "
            f"Valkey, or set FUMEHOOD_REDIS_URL. ({explain(error)})"
        ) from None
    on_stop(lambda *_: engine.remove(name))
    with contextlib.suppress(*ERRORS):
        engine.api.wait(name, timeout=None, condition="removed")


def _activity(db: Any) -> object:
    """A value that stays the same only while nothing is going on."""
    holding = [keys.HELD + worker.decode() for worker in db.smembers(keys.WORKERS)]
    driving = next(db.scan_iter(keys.OWNER + "*", 10_000), None)
    busy = driving or db.exists(keys.WAITING, *holding)
    return object() if busy else db.hget(keys.STACK, "opens")


def _leave_when_idle(stack: LocalStack) -> None:
    limit = settings.seconds("FUMEHOOD_IDLE") or 300
    db = redis.Redis.from_url(stack.url() or "")
    seen, since = object(), time.monotonic()
    while stack.folder.exists():
        time.sleep(min(limit / 4, 5))
        with contextlib.suppress(redis.RedisError):
            if (now := _activity(db)) != seen:
                seen, since = now, time.monotonic()
            elif time.monotonic() - since > limit:
                stack.stop_from_within()


def _leave_with_home(stack: LocalStack) -> None:
    while stack.folder.exists():
        time.sleep(1)
    os.killpg(0, signal.SIGTERM)
    time.sleep(15)
    os.killpg(0, signal.SIGKILL)


def _serve(role: str, stack: LocalStack, lock: int) -> None:
    ready = stack.folder / f"{role}.ready"
    if role == "worker":
        from fumehood.sandbox import config
        from fumehood.sandbox.worker import Worker

        worker = Worker(
            stack.url() or "", config.load(settings.worker_config(), {}, unlimited=True)
        )
        on_stop(worker.on_signal)
        worker.run(ready.touch)
    elif role == "orchestrator":
        from fumehood.orchestrator.client import Client
        from fumehood.orchestrator.runs.server import Orchestrator

        orchestrator = Orchestrator(Client(local=stack))
        on_stop(orchestrator.on_signal)
        orchestrator.run(ready.touch)
    else:
        threading.Thread(target=_leave_when_idle, args=(stack,), daemon=True).start()
        if server := redis_server():
            _run_redis_process(stack, server, lock)
        else:
            _run_redis_container(stack)


def main() -> None:
    role, stack = sys.argv[1], LocalStack(renew=False)
    log_to_stderr()
    threading.Thread(target=_leave_with_home, args=(stack,), daemon=True).start()
    try:
        _serve(role, stack, int(sys.argv[2]))
    except Failure as failure:
        (stack.folder / f"{role}.failure").write_text(str(failure))
        sys.exit(str(failure))


if __name__ == "__main__":
    main()
