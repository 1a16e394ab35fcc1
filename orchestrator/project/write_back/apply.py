"""Makes a sandbox's changes in the user's folder: all of them, or none."""

import os
import shlex
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fumehood.orchestrator.api.interface import Api, Report
from fumehood.orchestrator.project.copy_in.secret_files import secret_kind_by_name
from fumehood.orchestrator.project.diff import applied
from fumehood.orchestrator.project.diff.comparison import Change, Comparison
from fumehood.orchestrator.project.diff.merging import (
    Conflict,
    can_be_marked,
    content_of,
    describe_conflicts,
    has_markers,
    name_some,
)
from fumehood.orchestrator.project.git.version_diffs import find_renames
from fumehood.orchestrator.project.guard import Guard
from fumehood.orchestrator.project.versions import Version
from fumehood.orchestrator.project.write_back import branch as branches
from fumehood.orchestrator.project.write_back import folder_merge, taken_back, undo, undo_records
from fumehood.orchestrator.project.write_back.folder_merge import FolderMerge
from fumehood.orchestrator.project.write_back.undo_records import ApplyRecord
from fumehood.orchestrator.project.writer import Writer
from fumehood.sandbox.contract.protocol import LINK
from fumehood.tools.result import Failure, InvalidInput

# A Git LFS pointer starts with these bytes, and is smaller than this size.
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LFS_POINTER_LIMIT = 1024


class ApplyChoices(NamedTuple):
    """Where the user wants a sandbox's changes, and how."""

    # By default they go to the folder that went in.
    to: Path | None = None
    # They are committed to this branch instead, with the agent's own commits unless `squash`.
    branch: str | None = None
    squash: bool = False
    # The user has named these paths with `--accept`.
    accepted: Collection[str] = ()
    # Applied work that the folder has lost is given to it anew.
    again: bool = False


class Applied(NamedTuple):
    """What an apply has done."""

    # The folder or the branch did not have these changes yet.
    changes: list[Change]
    # At these paths the folder lacks work that an earlier apply gave it.
    lacking: list[str]


def apply(api: Api, changes: Comparison, choices: ApplyChoices, report: Report) -> Applied:
    """Give a sandbox's changes to a folder or a branch: all, or none.

    Raises `Failure` if a file conflicts or must not be written.
    """
    folder = choices.to or changes.origin.folder
    if not folder:
        if not changes.files:
            return Applied([], [])
        raise InvalidInput(
            "nothing was copied in, so name the folder with --to, or use `fumehood cp`"
        )
    if not folder.is_dir():
        raise InvalidInput(f"the folder {folder} is not here; name another with --to")
    if choices.branch and choices.again:
        raise InvalidInput("--again is for a folder; for all of the work, name a new branch")
    if changes.ignored:
        report(f"left out (ignored): {name_some(changes.ignored)}")
    guard = Guard(folder, choices.accepted)

    def objection(change: Change) -> str | None:
        """Return why a change must not be made in the folder, or None if it may be."""
        return _why_unsafe(guard, change) or _why_misplaced(changes, change, bool(choices.to))

    with undo_records.locked():
        for cut_off in undo_records.unfinished_in(folder.resolve()):
            undo.take_back(api, cut_off, choices.accepted)
            report(f"an apply to {cut_off.record.folder} was cut off, and has been taken back")
        if choices.branch:
            _refuse_taking_back_on_branch(changes, folder, guard)
            sandboxes = api.sandboxes
            committed = branches.commit(
                sandboxes, folder, changes, choices.branch, objection, choices.squash
            )
            return Applied(committed, [])
        applied.adopt_branch(changes.snapshot, folder)
        merge = FolderMerge(folder, changes, choices.again)
        _apply_to_folder(folder, changes, merge, guard, objection)
    if merge.lacking:
        report(_lacking_note(changes, merge))
    if merge.replaced:
        report(f"your edits took the place of applied work in {name_some(merge.replaced)}")
    return Applied(merge.writes, merge.lacking)


def _apply_to_folder(
    folder: Path,
    changes: Comparison,
    merge: FolderMerge,
    guard: Guard,
    objection: Callable[[Change], str | None],
) -> None:
    """Merge the due changes, keep what they replace, write them, and record them as given."""
    merge.merge_all(objection)
    conflicts = merge.conflicts | _taken_back_conflicts(changes, folder, merge, guard)
    if conflicts:
        raise _conflict_failure(changes, folder, merge, conflicts)
    if not merge.writes:
        if merge.due:
            changes.mark_applied(folder)
        return
    snapshot = changes.snapshot
    writer = Writer(folder)
    record = ApplyRecord(
        sandbox=snapshot.sandbox,
        identity=snapshot.identity,
        folder=str(folder.resolve()),
        given_before=snapshot.applied_to(str(folder.resolve())),
        given_paths=list(merge.due),
        stage=writer.stage.name,
    )
    with undo_records.keeping(record, merge.writes):
        folder_merge.write(writer, folder, merge.writes)
    changes.mark_applied(folder)


def _lacking_note(changes: Comparison, merge: FolderMerge) -> str:
    """Return the words that say which applied work a folder lacks, and how to get it back."""
    return (
        f"your folder lacks work that was applied to it, in {name_some(merge.lacking)}; "
        f"`fumehood apply {changes.snapshot.sandbox} --again` brings it back"
    )


def _conflict_failure(
    changes: Comparison, folder: Path, merge: FolderMerge, conflicts: dict[str, Conflict]
) -> Failure:
    """Return the failure that tells the user which paths stopped an apply, and what to do."""
    sandbox = changes.snapshot.sandbox
    advice = f"`fumehood diff {sandbox} --unapplied` gives a patch to read"
    has_secret = any(secret_kind_by_name(path, is_folder=False) for path in conflicts)
    if can_be_marked(conflicts) and not has_secret:
        advice += f", and `fumehood sync {sandbox} --markers` hands conflicts to the agent"
    if merge.lacking:
        advice += f". Also, {_lacking_note(changes, merge)}"
    return Failure(
        f"Nothing was applied to {folder}, because of {describe_conflicts(conflicts)}. {advice}.",
        "tool_failed",
    )


def _why_unsafe(guard: Guard, change: Change) -> str | None:
    """Return why a change is unsafe to write, or None if it is safe.

    It is unsafe if the guard objects, if a Git LFS pointer would replace real content, or if it
    brings a conflict that the agent has not resolved.
    """
    old = change.old
    new = change.new
    if old and new and _is_lfs_pointer(new) and not _is_lfs_pointer(old):
        return "a Git LFS pointer would replace its content"
    if (
        new
        and not guard.is_accepted(change.path)
        and has_markers(new)
        and not (old and has_markers(old))
    ):
        return (
            f"it still has conflict markers; to take them, add --accept {shlex.quote(change.path)}"
        )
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


def _taken_back_conflicts(
    changes: Comparison, folder: Path, merge: FolderMerge, guard: Guard
) -> dict[str, Conflict]:
    """Return a conflict for each write that would undo work of the user's, and is not accepted."""
    written = {write.path for write in merge.writes if not guard.is_accepted(write.path)}
    wholes = {}
    for path in merge.due:
        if merge.moved_by_user.get(path, path) in written:
            whole = changes.change_from_base(path)
            # A file that the agent has moved is not lost.
            if new_path := merge.moved_by_agent.get(path):
                whole = replace(whole, new=merge.due[new_path].new)
            wholes[path] = whole
    conflicts = {}
    for path, what in taken_back.find(folder, changes, wholes).items():
        target = merge.moved_by_user.get(path, path)
        conflicts[target] = _taking_back(target, what)
    return conflicts


def _refuse_taking_back_on_branch(changes: Comparison, folder: Path, guard: Guard) -> None:
    """Raise `Failure` if a branch would undo work of the user's, and that is not accepted."""
    wholes = {change.path: change for change in changes.files if not guard.is_accepted(change.path)}
    gone = {path: change.old for path, change in wholes.items() if change.old and not change.new}
    added = {each.path: each.new for each in changes.files if each.new and not each.old}
    for path, new_path in find_renames(gone, added).items():
        wholes[path] = replace(wholes[path], new=added[new_path])
    if found := taken_back.find(folder, changes, wholes):
        conflicts = {path: _taking_back(path, what) for path, what in found.items()}
        raise Failure(
            f"Nothing was applied, because of {describe_conflicts(conflicts)}.", "tool_failed"
        )


def _taking_back(path: str, what: str) -> Conflict:
    """Return the conflict of a file whose change would undo `what`, which is some user's work."""
    return Conflict(
        f"this would take back {what}; if you want that, add --accept {shlex.quote(path)}"
    )
