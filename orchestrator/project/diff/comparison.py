"""Finds how a workspace differs from what went in. The agent's own .git plays no part."""

import contextlib
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from fumehood.orchestrator.api.interface import FileApi, Report
from fumehood.orchestrator.api.replies import FileChange
from fumehood.orchestrator.project import guard
from fumehood.orchestrator.project.diff import applied, ignored
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.git import version_diffs
from fumehood.orchestrator.project.versions import Version, is_same
from fumehood.sandbox.contract.protocol import BASE, FOLDER, NOW, Changed

# Nobody misses what Python, pytest, mypy or ruff keep in such a folder.
_CACHE = re.compile(r"(^|/)(__pycache__|\.\w+_cache)(/|$)")
# A row has one of these modes where there is no file or link: either nothing, or a folder.
_NO_FILE = ("", FOLDER)
_SHA256_ID_LENGTH = 64
# A path's status follows from whether it was there before, and whether it is now.
_STATUSES = {(False, True): "added", (True, True): "changed", (True, False): "deleted"}


@dataclass
class Change:
    """One file's old and new version. None stands for the file's absence."""

    path: str
    old: Version | None
    new: Version | None
    # This is the user's folder that the file came from or belongs in, if there is just one.
    source: Path | None
    # If true, the old version came with no input, so the user's folder may never have had it.
    was_generated: bool = False


class Comparison:
    """The files that differ, each with local copies of its two versions below `spool`."""

    def __init__(self, snapshot: Snapshot, spool: Path, left_out: list[str]) -> None:
        """Start with no files. `left_out` has a note on each path that can never be applied."""
        self.snapshot = snapshot
        self.spool = spool
        self.origin = snapshot.origin
        self.left_out = left_out
        # These new files and folders are no part of the change, as git would ignore them.
        self.ignored: list[str] = []
        self.files: list[Change] = []
        # The last call of `unapplied` looked at these files. Each goes from its base to now.
        self._examined: dict[str, Change] = {}
        # It found that the folder was given these changes. Each goes from its base to that version.
        self.given: dict[str, Change] = {}

    def applied_paths(self, folder: Path) -> list[str]:
        """Return the paths at which a folder has been given a version of the agent's."""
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
        self.given = {}
        due = []
        for path, change in self._examined.items():
            old = record[path].version_for(change.old, self.spool) if path in record else change.old
            if not is_same(old, change.old):
                self.given[path] = replace(change, new=old)
            if not is_same(old, change.new):
                was_generated = change.was_generated and path not in self.given
                due.append(Change(path, old, change.new, change.source, was_generated))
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
        applied.forget_branch(self.snapshot, folder)

    def patch(self, files: list[Change], stat: bool = False) -> bytes:
        """Return changes as a patch for `git apply`, or with `stat` as git's summary of the patch.

        Paths start at the top of the user's repository.
        """
        old = {self.origin.prefix + change.path: change.old for change in files if change.old}
        new = {self.origin.prefix + change.path: change.new for change in files if change.new}
        form = ["--stat=100", "--summary"] if stat else ["--binary"]
        # A binary patch names the blobs, and so applies only where those have the same ids.
        hash_format = "sha256" if len(self.origin.head) == _SHA256_ID_LENGTH else "sha1"
        return version_diffs.diff(old, new, "--no-renames", *form, hash_format=hash_format)


def summary(files: list[Change]) -> list[FileChange]:
    """Return the path and the status of each change: "added", "changed" or "deleted"."""
    return [
        {"path": change.path, "status": _STATUSES[bool(change.old), bool(change.new)]}
        for change in files
    ]


def summary_of_rows(rows: list[Changed]) -> list[FileChange]:
    """Return the path and the status of each of a snapshot's rows, but for deleted folders."""
    return [
        {
            "path": f"{row.path}/" if row.new == FOLDER else row.path,
            "status": _STATUSES[bool(row.old), bool(row.new)],
        }
        for row in sorted(rows)
        if row.new or row.old != FOLDER
    ]


def new_files(snapshot: Snapshot, spool: Path) -> dict[str, Version]:
    """Copy below `spool` the files that a sandbox has added, and return them by path."""
    added = ((NOW, row.path) for row in changed_files(snapshot) if row.old in _NO_FILE)
    return {path: version for (_, path), version in snapshot.fetch(added, spool).items()}


@contextlib.contextmanager
def compare(files: FileApi, sandbox: str, report: Report = lambda _: None) -> Iterator[Comparison]:
    """Yield how a sandbox's workspace differs from what went in. Use the result within the block.

    The cost depends only on what changed. A sandbox at work is neither delayed nor caught in the
    middle of a call. Raises `Failure` if its files cannot be read.
    """
    snapshot = Snapshot(files, sandbox, report)
    rows, ignored_additions = _changed_and_ignored(snapshot)
    with compare_rows(snapshot, rows) as changes:
        changes.ignored = [path for path in ignored_additions if not _CACHE.search(path)]
        yield changes


@contextlib.contextmanager
def compare_rows(snapshot: Snapshot, rows: list[Changed]) -> Iterator[Comparison]:
    """Yield the comparison of some of a snapshot's `changed_files`, as `compare` does of all."""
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
                changes.files.append(
                    Change(row.path, old, new, snapshot.folder_of(row), row.was_generated)
                )
        yield changes


def changed_files(snapshot: Snapshot) -> list[Changed]:
    """Return a sorted row for each file or link that differs from the input and is not ignored."""
    rows, _ = _changed_and_ignored(snapshot)
    return rows


def _changed_and_ignored(snapshot: Snapshot) -> tuple[list[Changed], list[str]]:
    """Return a snapshot's `changed_files`, and the new paths that they lack as ignored."""
    found = snapshot.changed()
    rows = _without_ignored(snapshot, found)
    new_folders = [row.path for row in rows if row.new == FOLDER]
    if new_folders:
        inside = [row for row in snapshot.changed(new_folders) if row.new != FOLDER]
        found = [*found, *inside]
        rows += _without_ignored(snapshot, inside)
    ignored_additions = [
        row.path
        for row, kept in zip(found, rows, strict=True)
        if row.new and not kept.new and not row.was_generated
    ]
    files = (row for row in rows if row.old not in _NO_FILE or row.new not in _NO_FILE)
    return sorted(files), sorted(ignored_additions)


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
    What a set-up has made can be ignored, and then counts as never having been there.
    """
    files = [
        row.path
        for row in rows
        if (row.new not in _NO_FILE and row.old in _NO_FILE)
        or (row.was_generated and row.old not in _NO_FILE)
    ]
    folders = [row.path for row in rows if row.new == FOLDER]
    left_out = ignored.ignored_paths(snapshot, files, folders)
    return [
        row._replace(new="", old="" if row.was_generated else row.old)
        if row.path in left_out
        else row
        for row in rows
    ]
