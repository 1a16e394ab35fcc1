"""Makes a sandbox's changes in the user's folder: all of them, or none."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from fumehood.orchestrator.project.copy_in.secret_files import by_name
from fumehood.orchestrator.project.diff.comparison import Change, Comparison
from fumehood.orchestrator.project.diff.merging import (
    Conflict,
    can_be_marked,
    content,
    listed,
    merge,
)
from fumehood.orchestrator.project.guard import Guard
from fumehood.orchestrator.project.versions import Version, is_on_disk, is_same, version_on_disk
from fumehood.orchestrator.project.write_back import branch as branches
from fumehood.orchestrator.project.writer import Writer
from fumehood.sandbox.contract.protocol import EXECUTABLE, LINK
from fumehood.tools.result import Failure, InvalidInput

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def apply(
    changes: Comparison,
    to: Path | None,
    branch: str | None,
    accepted: Collection[str],
    squash: bool,
) -> list[Change]:
    """Returns those that the folder or the branch did not have yet. Raises `Failure`."""
    if not (folder := to or changes.origin.folder):
        if not changes.files:
            return []
        raise InvalidInput(
            "nothing was copied in, so name the folder with --to, or use `fumehood cp`"
        )
    if not folder.is_dir():
        raise InvalidInput(f"the folder {folder} is not here; name another with --to")
    guard = Guard(folder, accepted)

    def objection(change: Change) -> str | None:
        return _objection(guard, change) or _is_astray(changes, change, is_chosen=bool(to))

    if branch:
        return branches.commit(folder, changes, branch, objection, squash)
    due = changes.unapplied(folder)
    deleted = {change.path for change in due if not change.new}
    writes, obstacles = [], {}
    for change in due:
        try:
            if why := objection(change):
                raise Conflict(why)
            now = (
                None if _gives_way(folder, change.path, deleted) else _on_disk(folder, change.path)
            )
            if not is_same(new := merge(change.old, change.new, now, changes.spool), now):
                writes.append(Change(change.path, now, new, change.source))
        except Conflict as conflict:
            obstacles[change.path] = conflict
    if obstacles:
        can_sync = can_be_marked(obstacles) and not any(by_name(path, False) for path in obstacles)
        raise Failure(
            f"Nothing was applied to {folder}, because of {listed(obstacles)}. `fumehood diff "
            "--unapplied` gives a patch to read"
            + ", and `fumehood sync --markers` hands conflicts to the agent" * can_sync
            + ".",
            "tool_failed",
        )
    _write(folder, writes)
    if due:
        changes.mark_applied(folder)
    return writes


def _objection(guard: Guard, change: Change) -> str | None:
    old, new = change.old, change.new
    if old and new and _is_pointer(new) and not _is_pointer(old):
        return "a Git LFS pointer would replace its content"
    return guard.objection(
        change.path, os.fsdecode(content(new)) if new and new.mode == LINK else None
    )


def _is_pointer(version: Version) -> bool:
    return version.file.stat().st_size < 1024 and content(version).startswith(_LFS_POINTER)


def _is_astray(changes: Comparison, change: Change, is_chosen: bool) -> str | None:
    if change.source is None and changes.origin.folder:
        return None if is_chosen else "it is new, and several folders went in; name one with --to"
    if change.source != changes.origin.folder:
        return (
            f"it {'came from' if change.old else 'belongs in'} {change.source}; use `fumehood cp`"
        )
    return None


def _gives_way(folder: Path, path: str, deleted: set[str]) -> bool:
    """Whether a file or a link above the path is to become a folder."""
    return any(str(up) in deleted and is_on_disk(folder / up) for up in Path(path).parents)


def _on_disk(folder: Path, path: str) -> Version | None:
    try:
        return version_on_disk(folder / path)
    except OSError as error:
        raise Conflict(error.strerror or str(error)) from None


def _write(folder: Path, writes: list[Change]) -> None:
    if not writes:
        return
    with Writer(folder) as writer:
        for change in writes:
            if not change.new:
                writer.delete(change.path)
            elif change.new.mode == LINK:
                writer.link(change.path, os.fsdecode(content(change.new)))
            else:
                with open(change.new.file, "rb") as source:
                    mode = 0o777 if change.new.mode == EXECUTABLE else 0o666
                    writer.file(change.path, source, mode)
    for change in writes:
        with contextlib.suppress(OSError):  # as git does, take emptied folders away too
            for parent in () if change.new else Path(change.path).parents[:-1]:
                (folder / parent).rmdir()
