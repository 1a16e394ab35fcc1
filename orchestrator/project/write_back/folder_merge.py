"""Merges changes with what the user's folder has now, following renames on either side."""

import contextlib
import os
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from fumehood.orchestrator.project.diff import lost_edits
from fumehood.orchestrator.project.diff.comparison import Change, Comparison
from fumehood.orchestrator.project.diff.merging import Conflict, Merger, content_of
from fumehood.orchestrator.project.git.command import (
    ONLY_LOOK,
    commit_id,
    git,
    is_repository,
    split_names,
)
from fumehood.orchestrator.project.git.version_diffs import find_renames
from fumehood.orchestrator.project.versions import (
    Version,
    is_on_disk,
    is_one_file,
    is_same,
    version_on_disk,
    without_case,
)
from fumehood.orchestrator.project.writer import Writer
from fumehood.sandbox.contract.protocol import BASE, EXECUTABLE, LINK

# A file that the user has renamed is looked for among at most this many new files, of this size.
_MAX_RENAME_CANDIDATES = 7000
_MAX_RENAMED_BYTES = 16 * 1024 * 1024


class FolderMerge:
    """Works out what an apply would write to a folder, and writes nothing."""

    def __init__(self, folder: Path, changes: Comparison, again: bool) -> None:
        """Look at the folder. With `again`, applied work that it has lost is due once more."""
        self._folder = folder
        self._changes = changes
        self._merger = Merger(folder, changes.spool)
        self.due = {change.path: change for change in changes.unapplied(folder)}
        self.conflicts: dict[str, Conflict] = {}
        # Each write goes from the version on the disk to the merged one.
        self.writes: list[Change] = []
        self._on_disk: dict[str, Version | None] = {}
        self._read_disk()
        # The user has renamed each of these files to the path that it maps to.
        self.moved_by_user = self._users_renames()
        losses = {path: self._loss_at(path) for path in changes.given}
        # The folder has lost applied work at these paths.
        self.lacking = [path for path, loss in losses.items() if loss == "surely"]
        # At these paths the user has written something else in the place of applied work.
        self.replaced = [path for path, loss in losses.items() if loss == "perhaps"]
        for whole in map(changes.change_from_base, list(self.lacking)):
            # A file that the agent has since renamed arrives whole under its new name.
            if again or (not whole.new and whole.path in self.due):
                is_gone = not self._on_disk[self.moved_by_user.get(whole.path, whole.path)]
                self.due[whole.path] = replace(whole, old=None) if is_gone else whole
                self.lacking.remove(whole.path)
        self.moved_by_agent = self._agents_renames()

    def _read_disk(self) -> None:
        """Read what the folder has at each path that is due, or that it was given before."""
        deleted = deleted_by_case(self.due)
        for path, given in self._changes.given.items():
            self._on_disk[path] = None
            with contextlib.suppress(Conflict):
                self._on_disk[path] = version_in(self._folder, path, not given.new, deleted)
        for path, change in self.due.items():
            try:
                self._on_disk[path] = version_in(self._folder, path, not change.old, deleted)
            except Conflict as conflict:
                self._on_disk[path] = None
                self.conflicts[path] = conflict

    def _users_renames(self) -> dict[str, str]:
        """Return the new path of each of the agent's files that the user has renamed."""
        shared = {path: change.new for path, change in self._changes.given.items()}
        shared |= {path: change.old for path, change in self.due.items() if change.new}
        gone = {
            path: version for path, version in shared.items() if version and not self._on_disk[path]
        }
        if not gone or not is_repository(self._folder):
            return {}
        paths = [path for path in self._users_new_paths() if path not in self._on_disk]
        went_in = self._changes.snapshot.present((BASE, path) for path in paths)
        added = {}
        for path in paths:
            with contextlib.suppress(OSError):
                is_small = os.lstat(self._folder / path).st_size <= _MAX_RENAMED_BYTES
                if is_small and (BASE, path) not in went_in:
                    added[path] = version_on_disk(self._folder / path)
        renames = find_renames(gone, {path: version for path, version in added.items() if version})
        self._on_disk |= {path: added[path] for path in renames.values()}
        return renames

    def _users_new_paths(self) -> list[str]:
        """Return the files that the folder has, and that the commit which went in had not."""
        listing = git(self._folder, "ls-files", "-z", "--others", "--exclude-standard")
        head = commit_id(self._folder, self._changes.origin.head) or commit_id(self._folder, "HEAD")
        if head:
            compare = ("diff-index", "-z", "--name-only", "--relative", "--diff-filter=A", head)
            listing = git(self._folder, *compare, env=ONLY_LOOK) + listing
        return split_names(listing)[:_MAX_RENAME_CANDIDATES]

    def _loss_at(self, path: str) -> lost_edits.Loss:
        """Return whether the folder lacks some of what it was given at a path."""
        given = self._changes.given[path]
        whole = self._changes.change_from_base(path)
        if is_same(whole.old, whole.new):  # The agent has taken that work back too.
            return ""
        now = self._on_disk[self.moved_by_user.get(path, path)]
        return lost_edits.judge(given.old, given.new, now, self._changes.spool)

    def _agents_renames(self) -> dict[str, str]:
        """Return the new path of each file that the agent has renamed."""
        gone = {
            path: change.old for path, change in self.due.items() if change.old and not change.new
        }
        added = {
            path: change.new
            for path, change in self.due.items()
            if change.new and not change.old and not self._on_disk[path]
        }
        return find_renames(gone, added)

    def merge_all(self, objection: Callable[[Change], str | None]) -> None:
        """Fill in `writes` and `conflicts`. A change that has an `objection` is a conflict."""
        sources = {new: old for old, new in self.moved_by_agent.items() if self._on_disk[old]}
        for path, change in sorted(self.due.items()):
            target = self.moved_by_user.get(path, path)
            try:
                if why := objection(replace(change, path=target)):
                    raise Conflict(why)
                if path in self.conflicts:
                    continue
                now = self._on_disk[target]
                if source := sources.get(path):
                    users = self._on_disk[source]
                    merged = self._merger.merge(path, self.due[source].old, change.new, users)
                elif path in self.moved_by_agent:
                    merged = None  # What the user has there goes along to the new path.
                else:
                    ancestor = None if change.was_generated and not now else change.old
                    merged = self._merger.merge(target, ancestor, change.new, now)
                if not is_same(merged, now):
                    self.writes.append(Change(target, now, merged, change.source))
            except Conflict as conflict:
                self.conflicts[target] = conflict


def deleted_by_case(changes: Mapping[str, Change]) -> dict[str, str]:
    """Return the paths that some changes delete, each keyed by its `without_case`."""
    return {without_case(path): path for path, change in changes.items() if not change.new}


def version_in(folder: Path, path: str, is_new: bool, deleted: dict[str, str]) -> Version | None:
    """Return what a folder has at a path, or None if that is about to go under another name.

    `deleted` is from `deleted_by_case`. Raises `Conflict` if the file cannot be read, or if the
    path `is_new` and the disk takes it for another that differs in case.
    """
    if _gives_way(folder, path, deleted):
        return None
    place = folder / path
    try:
        found = version_on_disk(place)
        if found and is_new:
            siblings = {unicodedata.normalize("NFC", name) for name in os.listdir(place.parent)}
            if unicodedata.normalize("NFC", place.name) not in siblings:
                raise Conflict("its name differs only by case from one that is there")
    except OSError as error:
        raise Conflict(error.strerror or str(error)) from None
    return found


def _gives_way(folder: Path, path: str, deleted: dict[str, str]) -> bool:
    """Return whether what the disk has at a path is about to be deleted under another name.

    That is so if a file above the path is to become a folder, and if the disk ignores case and
    the path is a new spelling.
    """
    old_spelling = deleted.get(without_case(path), path)
    if old_spelling != path and is_one_file(folder / path, folder / old_spelling):
        return True
    above = (up for up in Path(path).parents if deleted.get(without_case(str(up))) == str(up))
    return any(is_on_disk(folder / up) for up in above)


def write(
    writer: Writer, folder: Path, writes: list[Change], permissions: Mapping[str, int] = {}
) -> None:
    """Make changes in a folder, all of them or none, and remove the folders that deletions empty.

    `permissions` has those of some new files, by path. Raises `Failure` if a change cannot be made.
    """
    with writer:
        for change in writes:
            if not change.new:
                writer.delete(change.path)
            elif change.new.mode == LINK:
                writer.link(change.path, os.fsdecode(content_of(change.new)))
            else:
                with open(change.new.file, "rb") as source:
                    usual = 0o777 if change.new.mode == EXECUTABLE else 0o666
                    writer.file(change.path, source, permissions.get(change.path, usual))
    for path in (change.path for change in writes if not change.new):
        # Emptied folders are removed, as git does it. The first that is not empty ends the climb.
        with contextlib.suppress(OSError):
            for parent in Path(path).parents[:-1]:
                (folder / parent).rmdir()
