"""Records which of a sandbox's changes a folder has already been given.

This is a fact about the folder, so it is kept beside the checkpoints, and a rewind leaves it alone.
For each such file it has the version that went in, and the one that both sides last shared.
"""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from fumehood.orchestrator.project.diff.merging import Conflict, content_of, merge
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.git.command import ask
from fumehood.orchestrator.project.versions import Version
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import FILE, SYMLINK, Record
from fumehood.sandbox.contract.protocol import EXECUTABLE, LINK, NOW, WORKSPACE
from fumehood.tools.result import Json


class Shared(NamedTuple):
    """Two versions of one file. None stands for the file's absence."""

    # This is the version that went into the sandbox, which `diff` compares with.
    base: Version | None
    # In a folder's record, this is the version that the folder and the sandbox last shared.
    version: Version | None

    def version_for(self, base: Version | None, spool: Path) -> Version | None:
        """Return the shared version as it would be on another base, such as one after a rewind.

        Returns `base` itself if the two conflict. A merged file is written below `spool`.
        """
        with contextlib.suppress(Conflict):
            return merge(self.base, self.version, base, spool)
        return base


def load(snapshot: Snapshot, folder: Path, spool: Path) -> dict[str, Shared]:
    """Return the record of the files that a folder has been given from a sandbox, by path.

    Their versions are copied below `spool`. Raises `Failure` if they cannot be read.
    """
    return fetch(snapshot, snapshot.applied_to(str(folder.resolve())), spool)


def fetch(snapshot: Snapshot, record: Json | None, spool: Path) -> dict[str, Shared]:
    """Copy the versions that a stored record names below `spool`, and return them by path."""
    if not record:
        return {}
    paths: list[str] = record["paths"]
    names = [f"{side}{number}" for number in range(len(paths)) for side in "bv"]
    found = snapshot.of_tree(record["tree"]).fetch(((NOW, name) for name in names), spool)
    return {
        path: Shared(found.get((NOW, f"b{number}")), found.get((NOW, f"v{number}")))
        for number, path in enumerate(paths)
    }


def save(snapshot: Snapshot, folder: Path, files: Mapping[str, Shared]) -> None:
    """Replace the record of the files that a folder has been given from a sandbox.

    Raises `Failure` if the upload fails.
    """
    snapshot.set_applied(str(folder.resolve()), _stored_record(snapshot, files))


def _stored_record(snapshot: Snapshot, files: Mapping[str, Shared]) -> Json:
    """Upload some files' versions, and return the record that names them."""
    return {"paths": list(files), "tree": store(snapshot, list(files.values()))}


def _last_branch_target(folder: Path) -> str:
    """Return the name of the record of what a branch was given since the folder itself was."""
    return f"{folder.resolve()}\0"


def save_for_branch(
    snapshot: Snapshot, folder: Path, files: Mapping[str, Shared], tip: str
) -> None:
    """Record what a branch has got with the commit `tip`, in case the folder later has that."""
    snapshot.set_applied(
        _last_branch_target(folder), _stored_record(snapshot, files) | {"tip": tip}
    )


def forget_branch(snapshot: Snapshot, folder: Path) -> None:
    """Drop the record of `save_for_branch`, as the folder's own record is now the later one."""
    if snapshot.applied_to(_last_branch_target(folder)):
        snapshot.set_applied(_last_branch_target(folder), {})


def adopt_branch(snapshot: Snapshot, folder: Path) -> None:
    """Count the last branch's work as the folder's too, if it is merged or checked out there."""
    record = snapshot.applied_to(_last_branch_target(folder))
    if not record:
        return
    tip = record.pop("tip")
    if ask(folder, "merge-base", tip, "HEAD") == tip:
        snapshot.set_applied(str(folder.resolve()), record)
        forget_branch(snapshot, folder)


def store(snapshot: Snapshot, files: list[Shared]) -> str:
    """Upload pairs of versions as a tree, and return its ref, or "" if the list is empty.

    The pair at index N is stored as the files bN, for its base, and vN, for its version.
    """

    def records() -> Iterator[Record]:
        """Yield the file stream of all the versions that are not absent."""
        for number, shared in enumerate(files):
            for side, version in zip("bv", shared, strict=True):
                if version:
                    yield from _records(f"{WORKSPACE}/{side}{number}".encode(), version)

    return snapshot.upload(records) if files else ""


def _records(path: bytes, version: Version) -> Iterator[Record]:
    """Yield the file stream's records that put one version of a file or link at `path`."""
    if version.mode == LINK:
        target = content_of(version)
        yield filestream.meta(SYMLINK, 0o777, time.time_ns(), len(target)), path, target
        return
    with open(version.file, "rb") as file:
        info = os.fstat(file.fileno())
        mode = 0o755 if version.mode == EXECUTABLE else 0o644
        yield filestream.meta(FILE, mode, time.time_ns(), info.st_size), path, b""
        for offset, data in filestream.blocks_of(file.fileno(), info):
            yield filestream.block_meta(offset), b"", data
