"""Makes a sandbox's changes in the user's folder: all of them, or none."""

import contextlib
import os
import re
import shlex
import unicodedata
from collections.abc import Callable, Collection
from pathlib import Path

from fumehood.orchestrator.api.interface import SandboxApi
from fumehood.orchestrator.project.copy_in.secret_files import secret_kind_by_name
from fumehood.orchestrator.project.diff.comparison import Change, Comparison
from fumehood.orchestrator.project.diff.merging import (
    Conflict,
    can_be_marked,
    content_of,
    describe_conflicts,
    merge,
)
from fumehood.orchestrator.project.guard import Guard
from fumehood.orchestrator.project.versions import (
    Version,
    is_on_disk,
    is_one_file,
    is_same,
    version_on_disk,
    without_case,
)
from fumehood.orchestrator.project.write_back import branch as branches
from fumehood.orchestrator.project.write_back import uncommitted
from fumehood.orchestrator.project.writer import Writer
from fumehood.sandbox.contract.protocol import EXECUTABLE, LINK, NOW
from fumehood.tools.result import Failure, InvalidInput

# A Git LFS pointer starts with these bytes, and is smaller than this size.
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LFS_POINTER_LIMIT = 1024


def apply(
    sandboxes: SandboxApi,
    changes: Comparison,
    to: Path | None,
    branch: str | None,
    accepted: Collection[str],
    squash: bool,
) -> list[Change]:
    """Give a sandbox's changes to the folder `to`, or to the one that went in: all, or none.

    With `branch`, commit them to that branch instead, with the agent's own commits unless `squash`
    is set. `accepted` has the paths named with `--accept`. Returns the changes that the folder or
    the branch did not have yet. Raises `Failure` if a file conflicts or must not be written.
    """
    folder = to or changes.origin.folder
    if not folder:
        if not changes.files:
            return []
        raise InvalidInput(
            "nothing was copied in, so name the folder with --to, or use `fumehood cp`"
        )
    if not folder.is_dir():
        raise InvalidInput(f"the folder {folder} is not here; name another with --to")
    guard = Guard(folder, accepted)

    def objection(change: Change) -> str | None:
        """Return why a change must not be made in the folder, or None if it may be."""
        return _why_unsafe(guard, change) or _why_misplaced(changes, change, has_target=bool(to))

    if branch:
        return branches.commit(sandboxes, folder, changes, branch, objection, squash)
    due = changes.unapplied(folder)
    writes, obstacles = _merge_with_folder(folder, due, objection, changes.spool)
    unaccepted = [change.path for change in writes if not guard.is_accepted(change.path)]
    obstacles |= _uncommitted_work_conflicts(changes, folder, unaccepted)
    if obstacles:
        raise _conflict_failure(changes.snapshot.sandbox, folder, obstacles)
    _write(folder, writes)
    if due:
        changes.mark_applied(folder)
    return writes


def _merge_with_folder(
    folder: Path, due: list[Change], objection: Callable[[Change], str | None], spool: Path
) -> tuple[list[Change], dict[str, Conflict]]:
    """Merge each change with what a folder has now, without writing to the folder.

    Returns the writes to make, each from the version on the disk to the merged one, and the
    conflicts by path. A change for which `objection` gives a reason counts as a conflict.
    """
    deleted = {without_case(change.path): change.path for change in due if not change.new}
    writes = []
    obstacles = {}
    for change in due:
        try:
            if why := objection(change):
                raise Conflict(why)
            now = None if _gives_way(folder, change.path, deleted) else _on_disk(folder, change)
            merged = merge(change.old, change.new, now, spool)
            if not is_same(merged, now):
                writes.append(Change(change.path, now, merged, change.source))
        except Conflict as conflict:
            obstacles[change.path] = conflict
    return writes, obstacles


def _conflict_failure(sandbox: str, folder: Path, obstacles: dict[str, Conflict]) -> Failure:
    """Return the failure that tells the user which paths stopped an apply, and what to do."""
    advice = f"`fumehood diff {sandbox} --unapplied` gives a patch to read"
    has_secret = any(secret_kind_by_name(path, is_folder=False) for path in obstacles)
    if can_be_marked(obstacles) and not has_secret:
        advice += f", and `fumehood sync {sandbox} --markers` hands conflicts to the agent"
    return Failure(
        f"Nothing was applied to {folder}, because of {describe_conflicts(obstacles)}. {advice}.",
        "tool_failed",
    )


def _why_unsafe(guard: Guard, change: Change) -> str | None:
    """Return why a change is unsafe to write, or None if it is safe.

    It is unsafe if the guard objects, or if a Git LFS pointer would replace real content.
    """
    old = change.old
    new = change.new
    if old and new and _is_lfs_pointer(new) and not _is_lfs_pointer(old):
        return "a Git LFS pointer would replace its content"
    link = os.fsdecode(content_of(new)) if new and new.mode == LINK else None
    objection = guard.objection(change.path, link)
    return objection.reason if objection else None


def _is_lfs_pointer(version: Version) -> bool:
    """Return whether a version is a Git LFS pointer, rather than a file's real content."""
    is_small = version.file.stat().st_size < _LFS_POINTER_LIMIT
    return is_small and content_of(version).startswith(_LFS_POINTER)


def _why_misplaced(changes: Comparison, change: Change, has_target: bool) -> str | None:
    """Return why a change may not belong to the main folder that went in, or None if it does.

    `has_target` says that the user has named a folder with `--to`, which settles where a new file
    belongs when several folders went in.
    """
    if change.source is None and changes.origin.folder:
        return None if has_target else "it is new, and several folders went in; name one with --to"
    if change.source != changes.origin.folder:
        relation = "came from" if change.old else "belongs in"
        return f"it {relation} {change.source}; use `fumehood cp`"
    return None


def _uncommitted_work_conflicts(
    changes: Comparison, folder: Path, paths: list[str]
) -> dict[str, Conflict]:
    """Return an obstacle for each of the paths whose writing would undo uncommitted work."""
    taken_back = uncommitted.find_taken_back(
        folder,
        changes.origin.head,
        {path: changes.change_from_base(path) for path in paths},
        set(changes.applied_paths(folder)),
        changes.spool,
        _newest_stash(changes),
    )
    why = "this would take back work that you had not committed; if you want that, add --accept"
    return {path: Conflict(f"{why} {shlex.quote(path)}") for path in taken_back}


def _gives_way(folder: Path, path: str, deleted: dict[str, str]) -> bool:
    """Return whether what the disk has at a path is about to be deleted under another name.

    That is so if a file above the path is to become a folder, and if the disk ignores case and
    the path is a new spelling. `deleted` has the paths that are to go, by `without_case`.
    """
    old_spelling = deleted.get(without_case(path), path)
    if old_spelling != path and is_one_file(folder / path, folder / old_spelling):
        return True
    above = (up for up in Path(path).parents if deleted.get(without_case(str(up))) == str(up))
    return any(is_on_disk(folder / up) for up in above)


def _on_disk(folder: Path, change: Change) -> Version | None:
    """Return what the folder has at a change's path. Raises `Conflict` if that cannot be told."""
    path = folder / change.path
    try:
        found = version_on_disk(path)
        if found and not change.old:
            siblings = {unicodedata.normalize("NFC", name) for name in os.listdir(path.parent)}
            if unicodedata.normalize("NFC", path.name) not in siblings:
                raise Conflict("its name differs only by case from one that is there")
    except OSError as error:
        raise Conflict(error.strerror or str(error)) from None
    return found


def _write(folder: Path, writes: list[Change]) -> None:
    """Make changes in a folder, all of them or none, and remove the folders that deletions empty.

    Raises `Failure` if a change cannot be made.
    """
    if not writes:
        return
    with Writer(folder) as writer:
        for change in writes:
            if not change.new:
                writer.delete(change.path)
            elif change.new.mode == LINK:
                writer.link(change.path, os.fsdecode(content_of(change.new)))
            else:
                with open(change.new.file, "rb") as source:
                    mode = 0o777 if change.new.mode == EXECUTABLE else 0o666
                    writer.file(change.path, source, mode)
    deleted = [change.path for change in writes if not change.new]
    for path in deleted:
        # Emptied folders are removed, as git does it. The first that is not empty ends the climb.
        with contextlib.suppress(OSError):
            for parent in Path(path).parents[:-1]:
                (folder / parent).rmdir()


def _newest_stash(changes: Comparison) -> str:
    """Return the commit id of the newest stash in the sandbox's repository, or "" for none."""
    found = changes.snapshot.fetch([(NOW, ".git/refs/stash")], changes.spool)
    for version in found.values():
        with open(version.file, "rb") as ref:
            if commit := re.match(rb"[0-9a-f]{40,64}", ref.read(64)):
                return commit[0].decode()
    return ""
