"""How a workspace differs from what went in. The agent's own .git plays no part."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fumehood.orchestrator.project import guard
from fumehood.orchestrator.project.diff import applied, ignored
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.git.command import git, scratch_repository
from fumehood.orchestrator.project.versions import Version, is_same
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.contract.protocol import BASE, FOLDER, NOW, Changed
from fumehood.tools.result import Json


@dataclass
class Change:
    """One file. None stands for its absence."""

    path: str
    old: Version | None
    new: Version | None
    source: Path | None  # the folder that it came from or belongs in, if there is just one


class Comparison:
    """The files that differ, each with local copies of its two versions below `spool`."""

    def __init__(self, snapshot: Snapshot, spool: Path, left_out: list[str]) -> None:
        self.snapshot, self.spool = snapshot, spool
        self.origin, self.left_out = snapshot.origin, left_out
        self.files: list[Change] = []
        self._seen: dict[str, Change] = {}  # by the last `unapplied`

    def ever_applied(self, folder: Path) -> list[str]:
        """The paths where what the folder last shared with the sandbox is not the base."""
        return list((self.snapshot.applied_to(str(folder.resolve())) or {}).get("paths", ()))

    def as_last_copied(self, folder: Path, paths: set[str]) -> dict[str, Version]:
        """Those of these files that went in, as they were then. The base lacks what was applied."""
        place = (str(folder.resolve()), True)
        own = [s for s in self.snapshot.sources() if (s["folder"], s["is_whole"]) == place]
        shared = paths.intersection(self.ever_applied(folder) if own else ())
        found = self.snapshot.went_in(paths - shared, self.spool)
        return found | (self.snapshot.from_input(own[-1], shared, self.spool) if shared else {})

    def including(self, paths: Iterable[str]) -> dict[str, Change]:
        """`files` by path, and with them these, even if they are unchanged or ignored."""
        found = {change.path: change for change in self.files}
        more = [path for path in paths if path not in found and not guard.objection(path)]
        fetched = self.snapshot.fetch(((side, p) for p in more for side in (BASE, NOW)), self.spool)
        for path in more:
            old, new = fetched.get((BASE, path)), fetched.get((NOW, path))
            found[path] = Change(path, old, new, self.origin.folder)
        return dict(sorted(found.items()))

    def unapplied(self, folder: Path | None) -> list[Change]:
        """What a folder has yet to get. Each old version is the one that both sides last shared."""
        record = applied.load(self.snapshot, folder, self.spool) if folder else {}
        self._seen, due = self.including(record), []
        for path, change in self._seen.items():
            old = record[path].on(change.old, self.spool) if path in record else change.old
            if not is_same(old, change.new):
                due.append(Change(path, old, change.new, change.source))
        return due

    def mark_applied(self, folder: Path) -> None:
        """Record that the folder has got all that `unapplied` gave."""
        files = {path: applied.Shared(c.old, c.new) for path, c in self._seen.items()}
        applied.save(self.snapshot.backend, self.snapshot.sandbox, folder, files)

    def patch(self, files: list[Change], stat: bool = False) -> bytes:
        """A patch for `git apply`, or git's summary of it. Paths start at the repository's top."""
        with scratch_repository() as variables:
            run = functools.partial(git, Path(variables["GIT_DIR"]), env=variables)
            script = b""
            for side in ("old", "new"):
                versions = {c.path: version for c in files if (version := getattr(c, side))}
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


def summary(files: list[Change]) -> list[Json]:
    kinds = {(False, True): "added", (True, True): "changed", (True, False): "deleted"}
    return [{"path": c.path, "status": kinds[bool(c.old), bool(c.new)]} for c in files]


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
                changes.files.append(Change(row.path, old, new, snapshot.folder_of(row)))
        yield changes


def _without_ignored(snapshot: Snapshot, rows: list[Changed]) -> list[Changed]:
    """What went in is never ignored, so a file that gave way to an ignored folder is deleted."""
    files = [row.path for row in rows if row.new not in ("", FOLDER) and row.old in ("", FOLDER)]
    folders = [row.path for row in rows if row.new == FOLDER]
    left_out = ignored.among(snapshot, files, folders)
    return [row._replace(new="") if row.path in left_out else row for row in rows]
