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

from fumehood.sandbox.guest import wire
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line

_COLLECTOR = Path(__file__).with_name("collector.py")
_WHOLE = "whole"  # the file that is written last
PYTHON = [
    f"{wire.RUNTIME}/ld.so",
    "--library-path",
    f"{wire.RUNTIME}/lib",
    f"{wire.RUNTIME}/bin/python3",
]


def mount(volume: str, read_only: bool = True) -> Any:
    return docker.types.Mount(wire.RUNTIME, volume, read_only=read_only, no_copy=True)


class Runtime:
    """Its volume is named by its content. Methods raise `Failure`, and Docker's errors."""

    def __init__(self, api: Any, info: Json) -> None:
        self._api, self._lock, self._volume = api, threading.Lock(), ""
        theirs = {"amd64": "x86_64", "arm64": "aarch64"}.get(name := info["Architecture"], name)
        self.is_from_here = sys.platform == "linux" and platform.machine() == theirs

    def volume(self, image: str, labels: dict[str, str], default_image: Callable[[], str]) -> str:
        """Any `image` serves to fill it. The default one is its source, if the worker is unfit."""
        with self._lock:
            if self._volume and self._is_whole(self._volume):
                return self._volume
            with tempfile.TemporaryFile() as archive:
                if self.is_from_here:
                    self._collect_here(archive)
                else:
                    self._collect_in(default_image(), labels, archive)
                archive.seek(0)
                name = f"fumehood-runtime-{hashlib.file_digest(archive, 'sha256').hexdigest()[:12]}"
                self._fill(name, image, labels, archive)
            self._volume = name
            return name

    def _is_whole(self, volume: str) -> bool:
        """As far as a quick look tells: a pruned volume comes back empty, and without its label."""
        with contextlib.suppress(docker.errors.NotFound):
            return bool(self._api.inspect_volume(volume)["Labels"])
        return False

    def _collect_here(self, archive: IO[bytes]) -> None:
        command = [sys.executable, "-I", str(_COLLECTOR)]
        done = subprocess.run(command, stdout=archive, stderr=subprocess.PIPE, check=False)
        if done.returncode:
            why = one_line(done.stderr.decode(errors="replace").strip().rpartition("\n")[2], 200)
            raise Failure(f"fumehood's runtime could not be made on the worker's host: {why}.")

    def _collect_in(self, image: str, labels: dict[str, str], archive: IO[bytes]) -> None:
        quiet = self._api.create_host_config(
            network_mode="none", cap_drop=["ALL"], log_config=docker.types.LogConfig(type="none")
        )
        entrypoint = ["python3", "-I", "-c", _COLLECTOR.read_text()]
        made = self._api.create_container(
            image, entrypoint=entrypoint, host_config=quiet, labels=labels
        )
        try:
            output = self._api.attach(made, stderr=False, stream=True)
            self._api.start(made)
            archive.writelines(output)
            if self._api.wait(made)["StatusCode"]:
                raise Failure("fumehood's runtime could not be made from the default image.")
        finally:
            self._api.remove_container(made, force=True, v=True)

    def _fill(self, volume: str, image: str, labels: dict[str, str], archive: IO[bytes]) -> None:
        self._api.create_volume(volume, labels={"fumehood.runtime": "1"})
        config = self._api.create_host_config(network_mode="none", mounts=[mount(volume, False)])
        never_run = self._api.create_container(
            image, entrypoint=["-"], host_config=config, labels=labels
        )
        try:
            self._api.get_archive(never_run, f"{wire.RUNTIME}/{_WHOLE}")
        except docker.errors.NotFound:
            archive.seek(0)
            self._api.put_archive(never_run, wire.RUNTIME, archive)
            with tarfile.open(fileobj=(mark := io.BytesIO()), mode="w") as last:
                last.addfile(tarfile.TarInfo(_WHOLE))
            self._api.put_archive(never_run, wire.RUNTIME, mark.getvalue())
        finally:
            self._api.remove_container(never_run, force=True, v=True)
