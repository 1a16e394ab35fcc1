"""What of a sandbox's changes a folder has already been given.

This is a fact about the folder, so it is kept beside the checkpoints, and a rewind leaves it alone.
For each such file it has the version that went in, and the one that both sides last shared.
"""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from fumehood.orchestrator.project.diff.merging import Conflict, content, merge
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.versions import Version, is_same
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import FILE, SYMLINK, Record
from fumehood.sandbox.contract.protocol import EXECUTABLE, LINK, NOW, WORKSPACE


class Shared(NamedTuple):
    """One file. None stands for its absence."""

    base: Version | None
    version: Version | None

    def on(self, base: Version | None, spool: Path) -> Version | None:
        """The shared version for a checkpoint with this base, which a rewind may have moved."""
        with contextlib.suppress(Conflict):
            return merge(self.base, self.version, base, spool)
        return base


def load(snapshot: Snapshot, folder: Path, spool: Path) -> dict[str, Shared]:
    """By path. Raises `Failure`."""
    if not (record := snapshot.applied_to(str(folder.resolve()))):
        return {}
    paths: list[str] = record["paths"]
    names = [f"{side}{number}" for number in range(len(paths)) for side in "bv"]
    found = snapshot.of_tree(record["tree"]).fetch(((NOW, name) for name in names), spool)
    return {
        path: Shared(found.get((NOW, f"b{number}")), found.get((NOW, f"v{number}")))
        for number, path in enumerate(paths)
    }


def save(backend: Backend, sandbox: str, folder: Path, files: Mapping[str, Shared]) -> None:
    """Replace the record. Raises `Failure`."""
    kept = {path: shared for path, shared in files.items() if not is_same(*shared)}
    record = {"paths": list(kept), "tree": store(backend, sandbox, list(kept.values()))}
    backend.sandboxes.set_applied(sandbox, str(folder.resolve()), record)


def store(backend: Backend, sandbox: str, files: list[Shared]) -> str:
    """A tree in which each one's versions are named b and v, with its place in the list."""

    def records() -> Iterator[Record]:
        for number, shared in enumerate(files):
            for side, version in zip("bv", shared, strict=True):
                if version:
                    yield from _records(f"{WORKSPACE}/{side}{number}".encode(), version)

    return backend.transfers.store_input(sandbox, sandbox, records) if files else ""


def _records(path: bytes, version: Version) -> Iterator[Record]:
    if version.mode == LINK:
        target = content(version)
        yield filestream.meta(SYMLINK, 0o777, time.time_ns(), len(target)), path, target
        return
    with open(version.file, "rb") as file:
        info, mode = os.fstat(file.fileno()), 0o755 if version.mode == EXECUTABLE else 0o644
        yield filestream.meta(FILE, mode, time.time_ns(), info.st_size), path, b""
        for offset, data in filestream.blocks_of(file.fileno(), info):
            yield filestream.block_meta(offset), b"", data
