"""fumehood's own Python, bash and grep, in a read-only volume, for images that lack them."""

import contextlib
import hashlib
import io
import platform
import subprocess
import sys
import tarfile
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import docker

from fumehood.sandbox.contract.records import EngineItem
from fumehood.sandbox.guest import wire
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line

_COLLECTOR = Path(__file__).with_name("collector.py")
# An empty file with this name is written last, so a volume that has it is complete.
_COMPLETION_MARKER = "whole"
# An engine may report its architecture by Go's name. These are Linux's names for the same.
_LINUX_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
_VOLUME_PREFIX = "fumehood-runtime-"
_DIGEST_CHARACTERS = 12
_MAX_ERROR_CHARACTERS = 200
# This command starts the volume's Python with the volume's own loader and libraries.
PYTHON = [
    f"{wire.RUNTIME}/ld.so",
    "--library-path",
    f"{wire.RUNTIME}/lib",
    f"{wire.RUNTIME}/bin/python3",
]


def mount(volume: str, read_only: bool = True) -> Any:
    """Return the Docker mount that puts the named runtime volume at `wire.RUNTIME`."""
    return docker.types.Mount(wire.RUNTIME, volume, read_only=read_only, no_copy=True)


class Runtime:
    """Makes the Docker volume with fumehood's own Python, bash and grep, named by its content."""

    def __init__(self, api: Any, info: Json) -> None:
        """Use Docker's low-level client `api`. `info` is what `docker info` says of the engine."""
        self._api = api
        self._lock = threading.Lock()
        self._volume = ""
        reported = info["Architecture"]
        architecture = _LINUX_ARCHITECTURES.get(reported, reported)
        # The programs are copied from the worker's own host if they can run on the engine.
        self.copies_from_host = sys.platform == "linux" and platform.machine() == architecture

    def volume(self, image: str, labels: dict[str, str], default_image: Callable[[], str]) -> str:
        """Return the name of the runtime volume, after making and filling it if need be.

        It is filled through a container of `image`, for which any image will do. The programs come
        from the worker's host or, if those cannot run on the engine, from `default_image()`.
        Temporary containers get `labels`. Raises `Failure`, and Docker's errors.
        """
        with self._lock:
            if self._volume and self.seems_intact(self._volume):
                return self._volume
            with tempfile.TemporaryFile() as archive:
                if self.copies_from_host:
                    self._collect_from_host(archive)
                else:
                    self._collect_from_image(default_image(), labels, archive)
                archive.seek(0)
                digest = hashlib.file_digest(archive, "sha256").hexdigest()
                name = f"{_VOLUME_PREFIX}{digest[:_DIGEST_CHARACTERS]}"
                self._fill_volume(name, image, labels, archive)
            self._volume = name
            return name

    def list_volumes(self) -> list[EngineItem]:
        """Return the runtime volumes on the engine, of any release. Raises Docker's errors."""
        return [
            EngineItem(
                name=row["Name"],
                kind="runtime",
                bytes=int((row["Labels"] or {}).get("fumehood.bytes", 0)),
                in_use=bool(self._api.containers(all=True, filters={"volume": row["Name"]})),
            )
            for row in self._api.volumes({"name": _VOLUME_PREFIX})["Volumes"] or ()
            if row["Name"].startswith(_VOLUME_PREFIX)
        ]

    def remove_unused(self) -> list[EngineItem]:
        """Remove and return the runtime volumes that no container uses. Raises Docker's errors."""
        with self._lock:
            unused = [volume for volume in self.list_volumes() if not volume["in_use"]]
            for volume in unused:
                self._api.remove_volume(volume["name"])
        return unused

    def seems_intact(self, volume: str) -> bool:
        """Return whether the volume exists and has its label, without looking at its files.

        A pruned volume comes back when it is next mounted, but empty and without its label.
        """
        with contextlib.suppress(docker.errors.NotFound):
            return bool(self._api.inspect_volume(volume)["Labels"])
        return False

    def _collect_from_host(self, archive: IO[bytes]) -> None:
        """Write a tar of this host's Python, bash and grep to `archive`. Raises `Failure`."""
        command = [sys.executable, "-I", str(_COLLECTOR)]
        done = subprocess.run(command, stdout=archive, stderr=subprocess.PIPE, check=False)
        if done.returncode:
            last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            why = one_line(last_line, _MAX_ERROR_CHARACTERS)
            raise Failure(f"fumehood's runtime could not be made on the worker's host: {why}.")

    def _collect_from_image(self, image: str, labels: dict[str, str], archive: IO[bytes]) -> None:
        """Write a tar of the image's Python, bash and grep to `archive`.

        A temporary container with `labels` does the packing. Raises `Failure`, and Docker's errors.
        """
        config = self._api.create_host_config(
            network_mode="none", cap_drop=["ALL"], log_config=docker.types.LogConfig(type="none")
        )
        entrypoint = ["python3", "-I", "-c", _COLLECTOR.read_text()]
        container = self._api.create_container(
            image, entrypoint=entrypoint, host_config=config, labels=labels
        )
        try:
            output = self._api.attach(container, stderr=False, stream=True)
            self._api.start(container)
            archive.writelines(output)
            if self._api.wait(container)["StatusCode"]:
                raise Failure("fumehood's runtime could not be made from the default image.")
        finally:
            self._api.remove_container(container, force=True, v=True)

    def _fill_volume(
        self, volume: str, image: str, labels: dict[str, str], archive: IO[bytes]
    ) -> None:
        """Create the volume and unpack the tar `archive` into it, unless it is already complete.

        Docker writes to a volume only through a container, so one is made of `image`, with
        `labels`, and is never started. Raises Docker's errors.
        """
        size = archive.seek(0, io.SEEK_END)
        self._api.create_volume(
            volume, labels={"fumehood.runtime": "1", "fumehood.bytes": str(size)}
        )
        config = self._api.create_host_config(
            network_mode="none", mounts=[mount(volume, read_only=False)]
        )
        container = self._api.create_container(
            image, entrypoint=["-"], host_config=config, labels=labels
        )
        try:
            self._api.get_archive(container, f"{wire.RUNTIME}/{_COMPLETION_MARKER}")
        except docker.errors.NotFound:
            archive.seek(0)
            self._api.put_archive(container, wire.RUNTIME, archive)
            self._api.put_archive(container, wire.RUNTIME, _completion_marker_tar())
        finally:
            self._api.remove_container(container, force=True, v=True)


def _completion_marker_tar() -> bytes:
    """Return a tar of the one empty file that marks a runtime volume as complete."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo(_COMPLETION_MARKER))
    return buffer.getvalue()
