"""Reads an image's files, and chooses from them where a new sandbox's writable folders go.

A writable folder covers whatever the image has at its path, so that content must be copied in.
"""

import contextlib
import io
import posixpath
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import docker

from fumehood.sandbox.config.values import MIB, show_size
from fumehood.sandbox.container import image_accounts
from fumehood.sandbox.container.docker_connection import ERRORS
from fumehood.sandbox.container.engine import Engine
from fumehood.sandbox.contract import layout
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.guest import wire
from fumehood.tools.result import Failure, Json

_PAGE_BYTES = 4096
_ARCHIVE_CHUNK_BYTES = 256 * 1024
_MAX_ACCOUNT_FILE_BYTES = MIB


class ImageSurvey(NamedTuple):
    """Where a new sandbox of an image has its writable folders, and what they start with."""

    layout: Layout
    # The image has content in these folders of the layout.
    filled: tuple[str, ...]
    # These sentences tell the user of folders that could not be made writable.
    notes: tuple[str, ...]
    # This is the home folder that the image gives its user, which has their start-up files.
    image_home: str


class _ChunkReader(io.RawIOBase):
    """A readable file whose content is drawn from an iterator of byte chunks."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._current = io.BytesIO()

    def read(self, size: int = -1) -> bytes:
        """Return up to `size` bytes, all from one chunk, or b"" after the last chunk."""
        data = self._current.read(size)
        if not data:
            self._current = io.BytesIO(next(self._chunks, b""))
            data = self._current.read(size)
        return data


class ImageFiles:
    """Reads an image's files through a container that is created but never started."""

    def __init__(self, engine: Engine, container: Any) -> None:
        """Read through `container`, which is what Docker's `create_container` returned."""
        self._engine = engine
        self._container = container

    def resolve_link(self, path: str) -> str:
        """Return where `path` leads if the image has a symbolic link there, or else `path`."""
        with contextlib.suppress(docker.errors.NotFound):
            chunks, info = self._engine.api.get_archive(self._container, path)
            # Closing a generator that has not started would run none of its clean-up.
            next(chunks)
            chunks.close()
            return str(info["linkTarget"] or path)
        return path

    @contextlib.contextmanager
    def archive(self, path: str) -> Iterator[tarfile.TarFile | None]:
        """Open the image's file or folder at `path` as a streamed tar, or give None if missing.

        The names of the tar's members start with the last component of `path`.
        """
        try:
            chunks, _ = self._engine.api.get_archive(
                self._container, path, chunk_size=_ARCHIVE_CHUNK_BYTES
            )
        except docker.errors.NotFound:
            yield None
            return
        source: Any = _ChunkReader(chunks)
        with contextlib.closing(chunks), tarfile.open(fileobj=source, mode="r|") as archive:
            yield archive

    def folder_size(self, path: str, stop_above: int = 0) -> int:
        """Return the bytes that a folder's content takes, or 0 if the folder is empty or missing.

        Each entry takes whole pages, and at least one. Counting stops once the total passes
        `stop_above`, so by default the answer tells only whether there is any content.
        """
        # The archive's first member is the folder itself, whose page does not count.
        total = -_PAGE_BYTES
        with self.archive(path) as archive:
            for member in archive or ():
                pages = (member.size + _PAGE_BYTES - 1) // _PAGE_BYTES
                total += max(pages, 1) * _PAGE_BYTES
                if total > stop_above:
                    break
        return max(total, 0)

    def home_folder(self, config: Json) -> str:
        """Return the home folder of the image's user, or "" if the image names none.

        `config` is the image's "Config". A HOME variable there comes before /etc/passwd.
        """
        environment: dict[str, str] = {}
        for assignment in config.get("Env") or ():
            variable, _, value = assignment.partition("=")
            environment[variable] = value
        if home := environment.get("HOME"):
            return home
        user = (config.get("User") or "0").partition(":")[0]
        row = image_accounts.find_user(self.read_account_file("/etc/passwd"), user)
        return row.home if row else ""

    def read_account_file(self, path: str) -> str:
        """Return the text of the image's /etc/passwd or /etc/group, or "" if it is no file."""
        with self.archive(path) as archive:
            if not archive:
                return ""
            member = archive.next()
            if not member or not member.isreg():
                return ""
            file = archive.extractfile(member)
            return file.read(_MAX_ACCOUNT_FILE_BYTES).decode(errors="replace") if file else ""


@contextlib.contextmanager
def opened(engine: Engine, image: Json) -> Iterator[ImageFiles]:
    """Open an image's files for reading, through a container that is removed afterwards.

    Raises `Failure` for the errors of Docker and of tar, including those in the `with` block.
    """
    try:
        config = engine.api.create_host_config(network_mode="none")
        with engine.keeping_unstarted():
            container = engine.api.create_container(
                image["Id"], entrypoint=["-"], host_config=config, labels=engine.labels
            )
            try:
                yield ImageFiles(engine, container)
            finally:
                engine.remove(container["Id"])
    except (*ERRORS, tarfile.TarError) as error:
        raise engine.failure("Docker could not read the image's files", error) from None


# The texts of /etc/passwd and /etc/group are cached by their image's id.
_account_files: dict[str, tuple[str, str]] = {}


def with_account(engine: Engine, image: Json, preferred: str | None = None) -> Json:
    """Return an image's description, with the ids that its USER means. Raises `Failure`.

    If the image has the `preferred` account, that takes the place of its USER.
    """
    user = image_accounts.image_user(image)
    if not preferred and not image_accounts.needs_lookup(user):
        return image
    if image["Id"] not in _account_files:
        with opened(engine, image) as files:
            texts = files.read_account_file("/etc/passwd"), files.read_account_file("/etc/group")
        _account_files[image["Id"]] = texts
    passwd, groups = _account_files[image["Id"]]
    if preferred and image_accounts.find_user(passwd, preferred):
        user = preferred
    return image | {image_accounts.ACCOUNT_KEY: image_accounts.resolve(user, passwd, groups)}


def default_workdir(image: Json, is_root: bool) -> str:
    """Return the workspace's path for a sandbox whose policy names none.

    A sandbox that runs as root gets the image's WORKDIR, if a folder can be mounted there.
    Any other gets /workspace.
    """
    config = image.get("Config") or {}
    image_workdir = posixpath.normpath(config.get("WorkingDir") or "/")
    return image_workdir if is_root and layout.is_mountable(image_workdir) else wire.WORKSPACE


# Surveys are cached by the image's id, the workspace's path, the disk's size and any account.
_surveys: dict[tuple[str, str, int, bool], ImageSurvey] = {}


def survey(engine: Engine, image: Json, policy: Policy) -> ImageSurvey:
    """Choose the writable folders for a new sandbox of `image`. The answer is cached.

    Raises `Failure` if the image cannot be read, or cannot have its workspace at the wanted path.
    """
    workdir = policy.workdir or default_workdir(image, policy.root)
    key = (image["Id"], workdir, policy.disk, bool(policy.account))
    if key not in _surveys:
        config = image.get("Config") or {}
        if policy.account and not layout.overlap(workdir, wire.WORKSPACE):
            # Programs that are written for E2B expect to be able to make this folder.
            config = config | {"Volumes": [*(config.get("Volumes") or ()), wire.WORKSPACE]}
        with opened(engine, image) as files:
            _surveys[key] = _survey_files(files, config, workdir, policy.disk)
    return _surveys[key]


class _FolderChooser:
    """Collects a sandbox's writable folders one by one, with a note on each that is too large."""

    def __init__(self, files: ImageFiles, workdir: str, quota: int) -> None:
        """Start with `workdir` alone. Each further folder may hold `quota` bytes."""
        self._files = files
        self._quota = quota
        self._chosen = [workdir]
        self._sizes: dict[str, int] = {}
        self.notes: list[str] = []

    def size_of(self, path: str) -> int:
        """Return the bytes that the image has in a folder, counted no further than the quota.

        A folder that is too large gives some number above the quota. Each is measured only once.
        """
        if path not in self._sizes:
            self._sizes[path] = self._files.folder_size(path, stop_above=self._quota)
        return self._sizes[path]

    def can_mount(self, path: str) -> bool:
        """Return whether `path` may be mounted on, overlaps no chosen folder, and is no link."""
        if any(layout.overlap(path, chosen) for chosen in self._chosen):
            return False
        return layout.is_mountable(path) and self._files.resolve_link(path) == path

    def choose_if_fits(self, path: str) -> bool:
        """Choose the folder if the image's content fits its quota, and return whether it does.

        A folder that does not fit gets a note for the user instead.
        """
        if self.size_of(path) > self._quota:
            self.notes.append(
                f"The image's {path} is over {show_size(self._quota)}, so it was not made a folder "
                "of the sandbox's own. For that, start one with a larger disk."
            )
            return False
        self._chosen.append(path)
        return True

    def choose_home(self, image_home: str, volumes: list[str]) -> str:
        """Choose the sandbox's home folder, and return its path.

        That is `image_home` if it has none of the image's `volumes` inside, can be mounted on, and
        has content that fits. Otherwise it is fumehood's default home.
        """
        if any(volume.startswith(f"{image_home}/") for volume in volumes):
            return wire.HOME
        if not self.can_mount(image_home) or not self.size_of(image_home):
            return wire.HOME
        return image_home if self.choose_if_fits(image_home) else wire.HOME

    def choose_others(self, volumes: list[str]) -> tuple[str, ...]:
        """Choose and return whichever of /var/tmp and the image's `volumes` can be writable."""
        others = []
        if self._files.resolve_link("/var/tmp") == "/var/tmp" and self.choose_if_fits("/var/tmp"):
            others.append("/var/tmp")
        for volume in volumes:
            if self.can_mount(volume) and self.choose_if_fits(volume):
                others.append(volume)
        return tuple(others)


def _check_workdir(files: ImageFiles, workdir: str, volumes: list[str]) -> None:
    """Raise `Failure` if `workdir` is a link in the image, or has one of its `volumes` inside."""
    target = files.resolve_link(workdir)
    if target != workdir:
        raise Failure(f"{workdir} is a link in the image. Use --workdir {target}.", "invalid_input")
    for volume in volumes:
        if volume.startswith(f"{workdir}/"):
            raise Failure(
                f"The image has a VOLUME at {volume}, inside the workspace, where it could not be "
                "saved. Build the image without it, or choose another --workdir.",
                "invalid_input",
            )


def _survey_files(files: ImageFiles, config: Json, workdir: str, disk: int) -> ImageSurvey:
    """Choose the writable folders for a sandbox with its workspace at `workdir` and `disk` bytes.

    `config` is the image's "Config". Raises `Failure` if the workspace cannot be at `workdir`.
    """
    volumes = sorted({posixpath.normpath(path) for path in config.get("Volumes") or ()})
    _check_workdir(files, workdir, volumes)

    # Every folder but the workspace has the same quota as /tmp.
    chooser = _FolderChooser(files, workdir, quota=Layout().sizes(disk)["/tmp"])
    image_home = files.home_folder(config).rstrip("/")
    home = chooser.choose_home(image_home, volumes)
    chosen = Layout(workdir, home, chooser.choose_others(volumes))

    notes = list(chooser.notes)
    for volume in volumes:
        if volume not in chosen.saved:
            notes.append(f"The image's volume {volume} is empty and read-only here.")

    filled = []
    for path in chosen.saved:
        size = files.folder_size(path) if path == workdir else chooser.size_of(path)
        if size:
            filled.append(path)
    return ImageSurvey(chosen, tuple(filled), tuple(notes), image_home)
