"""Finds how a workspace differs from what went in. The agent's own .git plays no part."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fumehood.orchestrator.api.interface import FileApi, Report
from fumehood.orchestrator.api.replies import FileChange
from fumehood.orchestrator.project import guard
from fumehood.orchestrator.project.diff import applied, ignored
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.git.command import git, scratch_repository
from fumehood.orchestrator.project.versions import Version, is_same
from fumehood.sandbox.contract.protocol import BASE, FOLDER, NOW, Changed

# A row has one of these modes where there is no file or link: either nothing, or a folder.
_NO_FILE = ("", FOLDER)


@dataclass
class Change:
    """One file's old and new version. None stands for the file's absence."""

    path: str
    old: Version | None
    new: Version | None
    # This is the user's folder that the file came from or belongs in, if there is just one.
    source: Path | None


class Comparison:
    """The files that differ, each with local copies of its two versions below `spool`."""

    def __init__(self, snapshot: Snapshot, spool: Path, left_out: list[str]) -> None:
        """Start with no files. `left_out` has a note on each path that can never be applied."""
        self.snapshot = snapshot
        self.spool = spool
        self.origin = snapshot.origin
        self.left_out = left_out
        self.files: list[Change] = []
        # The last call of `unapplied` looked at these files. Each goes from its base to now.
        self._examined: dict[str, Change] = {}

    def applied_paths(self, folder: Path) -> list[str]:
        """Return the paths at which a folder has been given a version that is not the base."""
        record = self.snapshot.applied_to(str(folder.resolve())) or {}
        return list(record.get("paths", ()))

    def as_last_copied(self, folder: Path, paths: set[str]) -> dict[str, Version]:
        """Return the version that each path had when a folder last went in, if the path went in.

        The base lacks what was applied, so an applied file is read from the folder's last copy.
        """
        real_folder = str(folder.resolve())
        sources = [
            source
            for source in self.snapshot.sources()
            if source["folder"] == real_folder and source["is_whole"]
        ]
        shared = paths.intersection(self.applied_paths(folder) if sources else ())
        found = self.snapshot.went_in(paths - shared, self.spool)
        if shared:
            found |= self.snapshot.from_input(sources[-1], shared, self.spool)
        return found

    def files_including(self, paths: Iterable[str]) -> dict[str, Change]:
        """Return the changed files by path, and also `paths`, even if unchanged or ignored.

        A path that must never be written is not added.
        """
        found = {change.path: change for change in self.files}
        more = [path for path in paths if path not in found and not guard.objection(path)]
        keys = ((side, path) for path in more for side in (BASE, NOW))
        fetched = self.snapshot.fetch(keys, self.spool)
        for path in more:
            old = fetched.get((BASE, path))
            new = fetched.get((NOW, path))
            found[path] = Change(path, old, new, self.origin.folder)
        return dict(sorted(found.items()))

    def unapplied(self, folder: Path | None) -> list[Change]:
        """Return the changes that a folder has yet to get, or all changes if `folder` is None.

        Each old version is the one that the folder and the sandbox last shared.
        """
        record = applied.load(self.snapshot, folder, self.spool) if folder else {}
        self._examined = self.files_including(record)
        due = []
        for path, change in self._examined.items():
            old = record[path].version_for(change.old, self.spool) if path in record else change.old
            if not is_same(old, change.new):
                due.append(Change(path, old, change.new, change.source))
        return due

    def change_from_base(self, path: str) -> Change:
        """Return a file's whole change, from the user's own version that went in to the agent's.

        The path must be one that the last call of `unapplied` returned.
        """
        return self._examined[path]

    def mark_applied(self, folder: Path) -> None:
        """Record that a folder has got all the changes that the last `unapplied` returned."""
        files = {
            path: applied.Shared(change.old, change.new) for path, change in self._examined.items()
        }
        applied.save(self.snapshot, folder, files)

    def patch(self, files: list[Change], stat: bool = False) -> bytes:
        """Return changes as a patch for `git apply`, or with `stat` as git's summary of the patch.

        Paths start at the top of the user's repository.
        """
        old = {self.origin.prefix + change.path: change.old for change in files if change.old}
        new = {self.origin.prefix + change.path: change.new for change in files if change.new}
        with scratch_repository() as variables:
            run_git = functools.partial(git, Path(variables["GIT_DIR"]), env=variables)
            script = _import_script(run_git, b"old", old) + _import_script(run_git, b"new", new)
            run_git("fast-import", "--quiet", stdin=script)
            form = ["--stat=100", "--summary"] if stat else ["--binary"]
            return run_git("diff", "--no-renames", "--no-ext-diff", *form, "old", "new", "--")


def _import_script(
    run_git: Callable[..., bytes], branch: bytes, versions: dict[str, Version]
) -> bytes:
    """Store files as blobs, and return a `git fast-import` script that commits them to a branch."""
    listing = b"".join(os.fsencode(version.file) + b"\n" for version in versions.values())
    blobs = run_git("hash-object", "-w", "--no-filters", "--stdin-paths", stdin=listing)
    lines = [b"commit refs/heads/%s\ncommitter - <-> 0 +0000\ndata 0\n" % branch]
    for (path, version), blob in zip(versions.items(), blobs.split(), strict=True):
        lines.append(b'M %s %s "%s"\n' % (version.mode.encode(), blob, _octal_escaped(path)))
    return b"".join(lines)


def summary(files: list[Change]) -> list[FileChange]:
    """Return the path and the status of each change: "added", "changed" or "deleted"."""
    statuses = {(False, True): "added", (True, True): "changed", (True, False): "deleted"}
    return [
        {"path": change.path, "status": statuses[bool(change.old), bool(change.new)]}
        for change in files
    ]


def _octal_escaped(path: str) -> bytes:
    """Return a path with every byte as an octal escape, so that git can read any name in quotes."""
    return b"".join(b"\\%03o" % byte for byte in os.fsencode(path))


@contextlib.contextmanager
def compare(files: FileApi, sandbox: str, report: Report = lambda _: None) -> Iterator[Comparison]:
    """Yield how a sandbox's workspace differs from what went in. Use the result within the block.

    The cost depends only on what changed. A sandbox at work is neither delayed nor caught in the
    middle of a call. Raises `Failure` if its files cannot be read.
    """
    snapshot = Snapshot(files, sandbox, report)
    rows = _changed_files(snapshot)
    refused = _refusals(snapshot, rows)
    rows = [row for row in rows if row.path not in refused]
    with tempfile.TemporaryDirectory() as spool:
        left_out = [f"left out ({why}): {path}" for path, why in refused.items()]
        changes = Comparison(snapshot, Path(spool), left_out)
        keys = ((side, row.path) for row in rows for side in (BASE, NOW))
        found = snapshot.fetch(keys, Path(spool))
        for row in rows:
            old = found.get((BASE, row.path))
            new = found.get((NOW, row.path))
            if not (old and old.matches(new)):
                changes.files.append(Change(row.path, old, new, snapshot.folder_of(row)))
        yield changes


def _changed_files(snapshot: Snapshot) -> list[Changed]:
    """Return a sorted row for each file or link that differs from the input and is not ignored."""
    rows = _without_ignored(snapshot, snapshot.changed())
    new_folders = [row.path for row in rows if row.new == FOLDER]
    if new_folders:
        inside = [row for row in snapshot.changed(new_folders) if row.new != FOLDER]
        rows += _without_ignored(snapshot, inside)
    return sorted(row for row in rows if row.old not in _NO_FILE or row.new not in _NO_FILE)


def _refusals(snapshot: Snapshot, rows: list[Changed]) -> dict[str, str]:
    """Return the reason, by path, for each changed file that can never be applied."""
    heads = snapshot.present((NOW, head) for row in rows for head in guard.heads_above(row.path))
    beside = {path.lower() for _, path in heads}
    refused = {}
    for row in rows:
        if why := guard.objection(row.path, None, beside):
            refused[row.path] = why
    for row in rows:
        if row.size > snapshot.disk:
            refused[row.path] = "sparse, and larger than the disk"
    return refused


def _without_ignored(snapshot: Snapshot, rows: list[Changed]) -> list[Changed]:
    """Return the rows, with each new file or folder that git would ignore marked as absent.

    What went in is never ignored, so a file that gave way to an ignored folder counts as deleted.
    """
    files = [row.path for row in rows if row.new not in _NO_FILE and row.old in _NO_FILE]
    folders = [row.path for row in rows if row.new == FOLDER]
    left_out = ignored.ignored_paths(snapshot, files, folders)
    return [row._replace(new="") if row.path in left_out else row for row in rows]
