"""The /etc/hosts of containers for which Docker sets up no network at all.

Setting up even the network "none" takes half of a container's start. Without it a container still
has a namespace with only loopback, but Docker writes no /etc/hosts. So one file is kept in a
volume, and is mounted read-only.
"""

import io
import tarfile
import threading
from typing import Any

import docker

from fumehood.sandbox.container.lockdown import HOSTNAME

CONTENT = (
    f"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.0.1\t{HOSTNAME}\n"
)
VOLUME = "fumehood-hosts"
_FOLDER = "/hosts"
_FILE = "hosts-1"


class HostsFile:
    """Keeps the file on one engine. Threads may share it."""

    def __init__(self, api: Any) -> None:
        self._api = api
        self._lock = threading.Lock()
        self._path = ""

    def mount(self, image: str, labels: dict[str, str]) -> Any:
        """Return the Docker mount of the file, which is written first if need be.

        That takes a temporary container of any `image`, with `labels`. Raises Docker's errors.
        """
        with self._lock:
            self._path = self._path or self._write(image, labels)
            return docker.types.Mount("/etc/hosts", self._path, type="bind", read_only=True)

    def forget(self) -> None:
        """Have the next `mount` look for the file again, since a prune may have removed it."""
        self._path = ""

    def _write(self, image: str, labels: dict[str, str]) -> str:
        """Put the file in its volume unless it is there, and return its path on the engine."""
        folder = self._api.create_volume(VOLUME)["Mountpoint"]
        mounts = [docker.types.Mount(_FOLDER, VOLUME, no_copy=True)]
        config = self._api.create_host_config(network_mode="none", mounts=mounts)
        container = self._api.create_container(
            image, entrypoint=["-"], host_config=config, labels=labels
        )
        try:
            self._api.get_archive(container, f"{_FOLDER}/{_FILE}")
        except docker.errors.NotFound:
            self._api.put_archive(container, _FOLDER, _as_tar())
        finally:
            self._api.remove_container(container, force=True, v=True)
        return f"{folder}/{_FILE}"


def _as_tar() -> bytes:
    """Return a tar that holds only the file."""
    member = tarfile.TarInfo(_FILE)
    member.size = len(CONTENT)
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(member, io.BytesIO(CONTENT.encode()))
    return buffer.getvalue()
