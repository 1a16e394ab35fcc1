"""How a workspace differs from what went in. The agent's own .git plays no part."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fumehood.orchestrator.backend.interface import Backend
from fumehood.orchestrator.project import guard, ignored
from fumehood.orchestrator.project.git import git, scratch_repository
from fumehood.orchestrator.project.origin import Version
from fumehood.orchestrator.project.snapshot import Snapshot
from fumehood.sandbox.protocol import BASE, FOLDER, NOW, Changed
from fumehood.tools.result import Json


@dataclass
class Change:
    """One file. None stands for its absence."""

    path: str
    old: Version | None
    new: Version | None
    source: Path | None  # the folder that the old one came from


class Comparison:
    """The files that differ, each with local copies of its two versions."""

    def __init__(self, snapshot: Snapshot, spool: Path, left_out: list[str]) -> None:
        self._snapshot, self._spool = snapshot, spool
        self.origin, self.left_out = snapshot.origin, left_out
        self.files: list[Change] = []

    def went_in(self, paths: Iterable[str]) -> dict[str, Version]:
        """Those of these files that went in, as they were then."""
        return self._snapshot.went_in(paths, self._spool)

    def summary(self) -> list[Json]:
        kinds = {(False, True): "added", (True, True): "changed", (True, False): "deleted"}
        return [{"path": c.path, "status": kinds[bool(c.old), bool(c.new)]} for c in self.files]

    def patch(self, stat: bool = False) -> bytes:
        """A patch for `git apply`, or git's summary of it. Paths start at the repository's top."""
        with scratch_repository() as variables:
            run = functools.partial(git, Path(variables["GIT_DIR"]), env=variables)
            script = b""
            for side in ("old", "new"):
                versions = {c.path: version for c in self.files if (version := getattr(c, side))}
                listing = b"".join(os.fsencode(v.file) + b"\n" for v in versions.values())
                blobs = run("hash-object", "-w", "--no-filters", "--stdin-paths", stdin=listing)
                script += b"commit refs/heads/%s\ncommitter - <-> 0 +0000\ndata 0\n" % side.encode()
                script += b"".join(
                    b'M %s %s "%s"\n' % (v.mode.encode(), blob, _quoted(self.origin.prefix + path))
                    for (path, v), blob in zip(versions.items(), blobs.split(), strict=True)
                )
            run("fast-import", "--quiet", stdin=script)
            form = ["--stat=100", "--summary"] if stat else ["--binary"]
            return run("diff", "--no-renames", "--no-ext-diff", *form, "old", "new", "--")


def _quoted(path: str) -> bytes:
    return b"".join(b"\\%03o" % byte for byte in os.fsencode(path))


@contextlib.contextmanager
def compare(backend: Backend, sandbox: str) -> Iterator[Comparison]:
    """It costs what changed. A sandbox at work is neither held up nor caught mid-call."""
    snapshot = Snapshot(backend, sandbox)
    rows = _without_ignored(snapshot, snapshot.changed())
    if folders := [row.path for row in rows if row.new == FOLDER]:
        inside = [row for row in snapshot.changed(folders) if row.new != FOLDER]
        rows += _without_ignored(snapshot, inside)
    rows = sorted(row for row in rows if {row.old, row.new} - {"", FOLDER})
    heads = snapshot.present((NOW, head) for row in rows for head in guard.heads_above(row.path))
    beside = {path.lower() for _, path in heads}
    refused = {row.path: why for row in rows if (why := guard.objection(row.path, None, beside))}
    refused |= {
        row.path: "sparse, and larger than the disk" for row in rows if row.size > snapshot.disk
    }
    rows = [row for row in rows if row.path not in refused]
    with tempfile.TemporaryDirectory() as spool:
        left_out = [f"left out ({why}): {path}" for path, why in refused.items()]
        changes = Comparison(snapshot, Path(spool), left_out)
        found = snapshot.fetch(
            ((side, row.path) for row in rows for side in (BASE, NOW)), Path(spool)
        )
        for row in rows:
            old, new = found.get((BASE, row.path)), found.get((NOW, row.path))
            if not (old and old.matches(new)):
                changes.files.append(
                    Change(row.path, old, new, snapshot.folder_of(row) if old else None)
                )
        yield changes


def _without_ignored(snapshot: Snapshot, rows: list[Changed]) -> list[Changed]:
    """What went in is never ignored, so a file that gave way to an ignored folder is deleted."""
    files = [row.path for row in rows if row.new not in ("", FOLDER) and row.old in ("", FOLDER)]
    folders = [row.path for row in rows if row.new == FOLDER]
    left_out = ignored.among(snapshot, files, folders)
    return [row._replace(new="") if row.path in left_out else row for row in rows]
