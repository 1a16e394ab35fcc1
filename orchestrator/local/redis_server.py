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
from fumehood.sandbox.container import diagnosis, registry
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line

_SERVER_OPTIONS = [
    *("--appendonly", "yes", "--appendfsync", "always", "--save", ""),
    *("--maxmemory-policy", "noeviction"),
    # A log of plain commands can be read by older servers too, unlike their snapshot formats.
    *("--aof-use-rdb-preamble", "no"),
]
_DOCKER_ERRORS = (docker.errors.DockerException, OSError)
_STDOUT_FD = 1


def run_until_stopped(server: str, url: str, folder: Path, lock: int) -> None:
    """Run a Redis server at `url` on the data in `folder`, and return once it has stopped.

    `server` is a program's path or `CONTAINER`. A program that is killed with SIGKILL is started
    again. `lock` is the descriptor of the locked file that marks Redis as running. Raises `Failure`
    if the container does not start.
    """
    if server == CONTAINER:
        _run_container(url, folder)
        return
    address = ["--port", "0", "--unixsocket", unquote(urlsplit(url).path)]
    command = [server, *address, "--unixsocketperm", "600", "--dir", str(folder), *_SERVER_OPTIONS]
    while True:
        # The server holds the lock too, so that a second one never opens the same files.
        process = subprocess.Popen(command, pass_fds=[lock])
        _on_stop_signal(process.terminate)
        if process.wait() != -signal.SIGKILL or not folder.exists():
            return


def _on_stop_signal(action: Callable[[], object]) -> None:
    """Have `action` called when this process gets SIGTERM or SIGINT."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: action())


def _run_container(url: str, folder: Path) -> None:
    """Run Redis in a container and copy its log to stdout. Remove the container once it stops.

    Raises `Failure` if it does not start.
    """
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
    _on_stop_signal(lambda: api.stop(name))
    with contextlib.suppress(*_DOCKER_ERRORS):
        for line in api.logs(name, stream=True, follow=True):
            os.write(_STDOUT_FD, line)
        api.wait(name, timeout=None)
        api.remove_container(name, force=True)


def container_user(engine: dict[str, Any]) -> str:
    """Return the "uid:gid" that owns this user's files as seen from inside a container.

    `engine` is Docker's `info`. A rootless engine shows the files as root's.
    """
    is_rootless = diagnosis.has_security_option(engine, "rootless")
    return "0:0" if is_rootless else f"{os.getuid()}:{os.getgid()}"


def _pull_if_missing(api: Any, image: str) -> None:
    """Pull an image unless the engine has it. Raises `DockerException` if that fails."""
    try:
        api.inspect_image(image)
    except docker.errors.ImageNotFound:
        for step in registry.pull(api, image):
            if "error" in step:
                raise docker.errors.DockerException(step["error"]) from None


def _start_container(api: Any, image: str, name: str, url: str, folder: Path) -> None:
    """Start a Redis container with the port and password of `url`, on the data in `folder`.

    It replaces any container of the same name.
    """
    _pull_if_missing(api, image)
    with contextlib.suppress(docker.errors.NotFound):
        api.remove_container(name, force=True)
    address = urlsplit(url)
    has_bridge = any(network["Name"] == "bridge" for network in api.networks())
    # The password goes in a file, since other users can read a command line.
    config = folder / "redis.conf"
    config.touch(0o600)
    config.write_text(
        f"port {address.port}\nbind {'0.0.0.0' if has_bridge else '127.0.0.1'}\n"
        f"requirepass {address.password}\ndir /data\n"
    )
    published = {"port_bindings": {address.port: ("127.0.0.1", address.port)}}
    network: dict[str, Any] = published if has_bridge else {"network_mode": "host"}
    # Under SELinux, "z" gives the folder a label that containers may use.
    data_folder = f"{folder}:/data:z"
    api.create_container(
        image,
        ["/data/redis.conf", *_SERVER_OPTIONS],
        # As root, the image's own script would give the folder to another user.
        entrypoint=["redis-server"],
        name=name,
        user=container_user(api.info()),
        ports=[address.port],
        host_config=api.create_host_config(binds=[data_folder], **network),
    )
    api.start(name)
