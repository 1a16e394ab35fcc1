"""Keeps on the user's machine what each apply or export replaces, before it writes anything.

Each record is a folder below FUMEHOOD_HOME, named by its time. It has the JSON of an `ApplyRecord`,
and a zip file of the files' versions, named by their hashes. It counts once the JSON is there. A
further, empty file says that the apply has been finished. An export has a record of the same form,
on a shelf of its own, if it replaces any file.
"""

import contextlib
import fcntl
import json
import os
import shutil
import stat
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pydantic

from fumehood.orchestrator.project.diff.comparison import Change
from fumehood.orchestrator.project.diff.merging import content_of
from fumehood.orchestrator.project.versions import Version
from fumehood.sandbox.config import settings
from fumehood.sandbox.config.disk import flush_to_disk
from fumehood.sandbox.config.models import Model
from fumehood.sandbox.contract.protocol import LINK
from fumehood.sandbox.contract.records import check_version
from fumehood.tools.result import Failure, Json

_VERSION = 1
# A record is kept for this long, and after that while it is among this many of the newest.
_KEPT_SECONDS = 30 * 24 * 3600
_KEPT_COUNT = 100
# A script may export a large file again and again, so the records of exports get this much in all,
# beside the latest for each folder.
_MAX_EXPORTS_BYTES = 1 << 30
# Each shelf is a folder of records.
APPLIES = "applies"
EXPORTS = "exports"
_RECORD_FILE = "record.json"
_VERSIONS_FILE = "versions.zip"
_FINISHED_FILE = "finished"


class KeptVersion(Model):
    """One version of a file, as git's mode and the hash by which its content is kept."""

    mode: str
    digest: str


class KeptWrite(Model):
    """One file before and after an apply. None stands for its absence."""

    path: str
    before: KeptVersion | None
    after: KeptVersion | None
    # These were the file's permissions before.
    permissions: int


class ApplyRecord(Model):
    """All that is needed to take one apply back."""

    version: int = _VERSION
    sandbox: str
    # This tells the sandbox from a later one of the same name. An export, which the sandbox does
    # not count as applied, has "".
    identity: str
    folder: str
    # This is the sandbox's record of what the folder or the branch had been given before.
    given_before: Json | None
    # The apply counted these of the sandbox's paths as given.
    given_paths: list[str] = pydantic.Field(default_factory=list)
    writes: list[KeptWrite] = pydantic.Field(default_factory=list)
    # The apply staged its files in the folder of this name.
    stage: str = ""
    # For an apply to a branch, these are its name, and its tip before ("" if it was new) and after.
    branch: str = ""
    old_tip: str = ""
    new_tip: str = ""


class KeptApply(NamedTuple):
    """A record, and the folder that it is kept in."""

    place: Path
    record: ApplyRecord

    @property
    def is_finished(self) -> bool:
        """Return whether the apply came to its end, and no undo of it has begun."""
        return (self.place / _FINISHED_FILE).exists()

    def mark(self, is_finished: bool) -> None:
        """Record that all files are written, or that they are about to be changed again."""
        with _explaining_os_errors():
            if is_finished:
                (self.place / _FINISHED_FILE).touch()
            else:
                (self.place / _FINISHED_FILE).unlink(missing_ok=True)
            _flush(self.place)

    def unpack(self, spool: Path) -> list[Change]:
        """Copy the kept versions below `spool`, and return the writes that the apply made."""
        with zipfile.ZipFile(self.place / _VERSIONS_FILE) as archive:
            archive.extractall(spool)

        def version_of(kept: KeptVersion | None) -> Version | None:
            """Return a kept version with its local copy."""
            return Version(kept.mode, kept.digest, spool / kept.digest) if kept else None

        return [
            Change(write.path, version_of(write.before), version_of(write.after), None)
            for write in self.record.writes
        ]

    def delete(self) -> None:
        """Forget the apply."""
        (self.place / _RECORD_FILE).unlink()
        shutil.rmtree(self.place)


def _places_on(shelf: str) -> list[Path]:
    """Return the folder of each record on a shelf, newest first."""
    return sorted((settings.home() / shelf).glob("[0-9]*"), reverse=True)


def _flush(path: Path) -> None:
    """Make a file or a folder outlast a power cut."""
    fd = os.open(path, os.O_RDONLY)
    try:
        flush_to_disk(fd)
    finally:
        os.close(fd)


@contextlib.contextmanager
def _explaining_os_errors() -> Iterator[None]:
    """Turn an `OSError` in the block into a `Failure` that names the records' folder."""
    try:
        yield
    except OSError as error:
        raise Failure(
            f"Cannot keep the files that are replaced in {settings.home()}: {error.strerror}. Make "
            "room there, or set FUMEHOOD_HOME."
        ) from None


@contextlib.contextmanager
def locked() -> Iterator[None]:
    """Keep every other apply and undo of this user waiting, for a block."""
    with _explaining_os_errors():
        settings.home().mkdir(0o700, parents=True, exist_ok=True)
        for shelf in (APPLIES, EXPORTS):
            (settings.home() / shelf).mkdir(0o700, exist_ok=True)
        fd = os.open(settings.home() / APPLIES, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def newest_first(shelf: str = APPLIES, only_unfinished: bool = False) -> Iterator[KeptApply]:
    """Yield the records on a shelf. Raises `Failure` for one that a later release has made."""
    for place in _places_on(shelf):
        is_wanted = not (only_unfinished and (place / _FINISHED_FILE).exists())
        if is_wanted and (place / _RECORD_FILE).exists():
            fields = json.loads((place / _RECORD_FILE).read_bytes())
            check_version(fields["version"], _VERSION, "The record of an apply")
            yield KeptApply(place, ApplyRecord.parse(fields))


def unfinished_in(folder: Path) -> list[KeptApply]:
    """Return the applies to a folder, or to one in it, that were cut off. Hold the lock."""
    unfinished = newest_first(only_unfinished=True)
    return [kept for kept in unfinished if Path(kept.record.folder).is_relative_to(folder)]


def refuse_if_half_applied(folder: Path) -> None:
    """Raise `Failure` if an apply to a folder was cut off, so that its files are in doubt."""
    if unfinished_in(folder):
        with locked():  # The apply may only be under way.
            if any(kept.record.writes for kept in unfinished_in(folder)):
                raise Failure(
                    f"An apply to {folder} was cut off halfway. First run `fumehood apply --undo` "
                    "there, or apply again.",
                    "tool_failed",
                )


@contextlib.contextmanager
def keeping(record: ApplyRecord, writes: list[Change], shelf: str = APPLIES) -> Iterator[None]:
    """Keep both versions of each file that a `Writer` is to write in the block. Hold the lock."""
    kept = keep(record, writes, shelf)
    try:
        yield
    except Failure:
        kept.delete()  # The writer has put everything back.
        raise
    kept.mark(is_finished=True)
    if shelf == EXPORTS:
        _trim_exports()


def keep(record: ApplyRecord, writes: list[Change], shelf: str = APPLIES) -> KeptApply:
    """Store a record with both versions of each file that is about to be written. Hold the lock."""
    _delete_old(shelf)
    newest = max((int(place.name) for place in _places_on(shelf)), default=0)
    place = settings.home() / shelf / f"{max(time.time_ns(), newest + 1):020}"
    with _explaining_os_errors(), contextlib.ExitStack() as on_failure:
        place.mkdir()
        on_failure.callback(shutil.rmtree, place, ignore_errors=True)
        _pack_versions(place / _VERSIONS_FILE, writes)
        record = record.replace(writes=[_describe(Path(record.folder), each) for each in writes])
        draft = place / "draft"
        draft.write_text(json.dumps(record.model_dump()))
        _flush(place / _VERSIONS_FILE)
        _flush(draft)
        draft.rename(place / _RECORD_FILE)
        _flush(place)
        _flush(place.parent)
        on_failure.pop_all()
    return KeptApply(place, record)


def _pack_versions(path: Path, writes: list[Change]) -> None:
    """Write a zip file with the content of every version in `writes`, named by its hash."""
    versions = {each.digest: each for write in writes for each in (write.old, write.new) if each}
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        for digest, version in versions.items():
            if version.mode == LINK:
                archive.writestr(digest, content_of(version))
            else:
                archive.write(version.file, digest)


def _describe(folder: Path, write: Change) -> KeptWrite:
    """Return what a record says of one write, which has not been made yet."""
    before, after = (
        KeptVersion(mode=version.mode, digest=version.digest) if version else None
        for version in (write.old, write.new)
    )
    permissions = stat.S_IMODE(os.lstat(folder / write.path).st_mode) if before else 0
    return KeptWrite(path=write.path, before=before, after=after, permissions=permissions)


def _delete_old(shelf: str) -> None:
    """Delete a shelf's finished records that are no longer kept, and any half-made record."""
    long_ago = time.time_ns() - _KEPT_SECONDS * 10**9
    for number, place in enumerate(_places_on(shelf)):
        is_old = number >= _KEPT_COUNT and int(place.name) < long_ago
        is_half_made = not (place / _RECORD_FILE).exists()
        if is_half_made or (is_old and (place / _FINISHED_FILE).exists()):
            shutil.rmtree(place, ignore_errors=True)


def _trim_exports() -> None:
    """Keep each folder's latest export, and of the others, newest first, each that has room."""
    sizes = {place: (place / _VERSIONS_FILE).stat().st_size for place in _places_on(EXPORTS)}
    room = _MAX_EXPORTS_BYTES
    if sum(sizes.values()) <= room:
        return
    folders = set()
    for kept in newest_first(EXPORTS):
        if kept.record.folder not in folders or not kept.is_finished:
            folders.add(kept.record.folder)
        elif sizes[kept.place] <= room:
            room -= sizes[kept.place]
        else:
            kept.delete()
