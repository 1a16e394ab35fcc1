"""What an image has where a sandbox's writable folders will cover it."""

import contextlib
import functools
import io
import posixpath
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import docker

from fumehood.sandbox.config.options import show_size
from fumehood.sandbox.container.engine import ERRORS, Engine
from fumehood.sandbox.contract import layout
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.guest import wire
from fumehood.tools.result import Failure, Json

_PAGE = 4096


class Survey(NamedTuple):
    """A new sandbox's layout, the folders that the image fills, and notes for its user."""

    layout: Layout
    filled: tuple[str, ...]
    notes: tuple[str, ...]


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._current = chunks, io.BytesIO()

    def read(self, size: int = -1) -> bytes:
        if not (data := self._current.read(size)):
            self._current = io.BytesIO(next(self._chunks, b""))
            data = self._current.read(size)
        return data


class Contents:
    """An image's files, through a container that never runs."""

    def __init__(self, engine: Engine, container: Any) -> None:
        self._engine, self._container = engine, container

    def real(self, path: str) -> str:
        """The path, or where it leads if it is a link."""
        with contextlib.suppress(docker.errors.NotFound):
            chunks, info = self._engine.api.get_archive(self._container, path)
            next(chunks), chunks.close()
            return str(info["linkTarget"] or path)
        return path

    @contextlib.contextmanager
    def archive(self, path: str) -> Iterator[tarfile.TarFile | None]:
        """Its names start with the path's last. None if there is nothing there."""
        try:
            chunks, _ = self._engine.api.get_archive(self._container, path, chunk_size=1 << 18)
        except docker.errors.NotFound:
            yield None
            return
        source: Any = _Chunks(chunks)
        with contextlib.closing(chunks), tarfile.open(fileobj=source, mode="r|") as archive:
            yield archive

    def size(self, path: str, enough: int = 0) -> int:
        """The room that a folder's content takes, counted only until it passes `enough`."""
        total = -_PAGE
        with self.archive(path) as archive:
            for member in archive or ():
                total += max(-(-member.size // _PAGE), 1) * _PAGE
                if total > enough:
                    break
        return max(total, 0)

    def home(self, config: Json) -> str:
        """Of the image's user."""
        if home := dict(pair.partition("=")[::2] for pair in config.get("Env") or ()).get("HOME"):
            return str(home)
        user = (config.get("User") or "0").partition(":")[0]
        with self.archive("/etc/passwd") as archive:
            member = archive.next() if archive else None
            file = archive.extractfile(member) if archive and member and member.isreg() else None
            lines = file.read(1 << 20).decode(errors="replace").split("\n") if file else []
        rows = (row for line in lines if len(row := line.split(":")) == 7)
        return next((row[5] for row in rows if user in (row[0], row[2])), "")


@contextlib.contextmanager
def opened(engine: Engine, image: Json) -> Iterator[Contents]:
    """Raises `Failure` for Docker's errors, also those of the block."""
    try:
        config = engine.api.create_host_config(network_mode="none")
        with engine.making():
            made = engine.api.create_container(
                image["Id"], entrypoint=["-"], host_config=config, labels=engine.labels
            )
            try:
                yield Contents(engine, made)
            finally:
                engine.remove(made["Id"])
    except (*ERRORS, tarfile.TarError) as error:
        raise engine.failure("Docker could not read the image's files", error) from None


def default_workdir(image: Json, is_root: bool) -> str:
    own = posixpath.normpath((image.get("Config") or {}).get("WorkingDir") or "/")
    return own if is_root and layout.is_free(own) else wire.WORKSPACE


_surveys: dict[tuple[str, str, int], Survey] = {}


def survey(engine: Engine, image: Json, policy: Policy) -> Survey:
    """Raises `Failure`."""
    workdir = policy.workdir or default_workdir(image, policy.root)
    if (key := (image["Id"], workdir, policy.disk)) not in _surveys:
        with opened(engine, image) as contents:
            _surveys[key] = _survey(contents, image.get("Config") or {}, workdir, policy.disk)
    return _surveys[key]


def _survey(contents: Contents, config: Json, workdir: str, disk: int) -> Survey:
    if (real := contents.real(workdir)) != workdir:
        raise Failure(f"{workdir} is a link in the image. Use --workdir {real}.", "invalid_input")
    room, notes = Layout().sizes(disk)["/tmp"], []
    size = functools.cache(lambda path: contents.size(path, room))
    places = [workdir]

    def take(path: str) -> bool:
        """If its content fits."""
        if size(path) > room:
            notes.append(
                f"The image's {path} is over {show_size(room)}, so it was not made a folder of the "
                "sandbox's own. For that, start one with a larger disk."
            )
            return False
        places.append(path)
        return True

    def is_free(path: str) -> bool:
        is_apart = not any(layout.overlap(path, place) for place in places)
        return layout.is_free(path) and is_apart and contents.real(path) == path

    volumes = sorted(posixpath.normpath(path) for path in config.get("Volumes") or ())
    if inner := [path for path in volumes if path.startswith(f"{workdir}/")]:
        raise Failure(
            f"The image has a VOLUME at {inner[0]}, inside the workspace, where it could not be "
            "saved. Build the image without it, or choose another --workdir.",
            "invalid_input",
        )
    home = contents.home(config).rstrip("/")
    home = "" if any(path.startswith(f"{home}/") for path in volumes) else home
    home = home if is_free(home) and size(home) and take(home) else wire.HOME
    others = ["/var/tmp"] if contents.real("/var/tmp") == "/var/tmp" and take("/var/tmp") else []
    others += (path for path in volumes if is_free(path) and take(path))
    chosen = Layout(workdir, home, tuple(others))
    notes += (
        f"The image's volume {path} is empty and read-only here."
        for path in volumes
        if path not in chosen.saved
    )
    filled = tuple(
        path for path in chosen.saved if (contents.size(path) if path == workdir else size(path))
    )
    return Survey(chosen, filled, tuple(notes))
