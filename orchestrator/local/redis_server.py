"""Runs the local Redis: a program from PATH, or else the official image."""

import contextlib
import hashlib
import os
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import docker

from fumehood.orchestrator.local.redis_choice import CONTAINER
from fumehood.sandbox.config import settings
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line

_SETTINGS = [
    *("--appendonly", "yes", "--appendfsync", "always", "--save", ""),
    *("--maxmemory-policy", "noeviction"),
    # A log of plain commands can be read by older servers too, unlike their snapshot formats.
    *("--aof-use-rdb-preamble", "no"),
]
_DOCKER_ERRORS = (docker.errors.DockerException, OSError)


def keep(server: str, url: str, folder: Path, lock: int) -> None:
    """Return when Redis has stopped. Raises `Failure` if its container does not start."""
    if server == CONTAINER:
        _keep_container(url, folder)
        return
    address = ["--port", "0", "--unixsocket", unquote(urlsplit(url).path)]
    command = [server, *address, "--unixsocketperm", "600", "--dir", str(folder), *_SETTINGS]
    while True:
        # The server holds the lock too, so that a second one never opens the same files.
        process = subprocess.Popen(command, pass_fds=[lock])
        _on_stop(process.terminate)
        if process.wait() != -signal.SIGKILL or not folder.exists():
            return


def _on_stop(action: Callable[[], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: action())


def _keep_container(url: str, folder: Path) -> None:
    image = settings.get("FUMEHOOD_REDIS_IMAGE") or "redis:7-alpine"
    name = f"fumehood-redis-{hashlib.sha256(bytes(folder)).hexdigest()[:12]}"
    try:
        api: Any = docker.from_env(timeout=60).api
        _start_container(api, image, name, url, folder)
    except _DOCKER_ERRORS as error:
        cause = one_line(str(getattr(error, "explanation", None) or error), 400)
        raise Failure(
            f"No redis-server or valkey-server on PATH is recent enough (6.2, or 7 for data that "
            f"7 wrote), and the image {image} did not start. Install one, or set "
            f"FUMEHOOD_REDIS_URL. ({cause})"
        ) from None
    _on_stop(lambda: api.stop(name))
    with contextlib.suppress(*_DOCKER_ERRORS):
        for line in api.logs(name, stream=True, follow=True):
            os.write(1, line)
        api.wait(name, timeout=None)
        api.remove_container(name, force=True)


def container_user(engine: dict[str, Any]) -> str:
    """The one that owns our files. A rootless engine shows them as root's."""
    is_rootless = "name=rootless" in (engine.get("SecurityOptions") or ())
    return "0:0" if is_rootless else f"{os.getuid()}:{os.getgid()}"


def _start_container(api: Any, image: str, name: str, url: str, folder: Path) -> None:
    try:
        api.inspect_image(image)
    except docker.errors.ImageNotFound:
        api.pull(image)
    with contextlib.suppress(docker.errors.NotFound):
        api.remove_container(name, force=True)
    address = urlsplit(url)
    bridged = any(network["Name"] == "bridge" for network in api.networks())
    config = folder / "redis.conf"  # not argv, which other users can read
    config.touch(0o600)
    config.write_text(
        f"port {address.port}\nbind {'0.0.0.0' if bridged else '127.0.0.1'}\n"
        f"requirepass {address.password}\ndir /data\n"
    )
    published = {"port_bindings": {address.port: ("127.0.0.1", address.port)}}
    network: dict[str, Any] = published if bridged else {"network_mode": "host"}
    api.create_container(
        image,
        ["/data/redis.conf", *_SETTINGS],
        entrypoint=["redis-server"],  # the image's own script would give root's folder away
        name=name,
        user=container_user(api.info()),
        ports=[address.port],
        host_config=api.create_host_config(binds=[f"{folder}:/data"], **network),
    )
    api.start(name)
