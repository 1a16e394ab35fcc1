"""Takes back an apply or an export, even one that was cut off, and keeps the edits made since."""

import shlex
import shutil
import stat
import tempfile
from collections.abc import Collection
from pathlib import Path

from fumehood.orchestrator.api.interface import Api
from fumehood.orchestrator.api.replies import Undone
from fumehood.orchestrator.project.diff import applied, comparison
from fumehood.orchestrator.project.diff.comparison import Change
from fumehood.orchestrator.project.diff.merging import Conflict, Merger, describe_conflicts
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.git.command import commit_id, git
from fumehood.orchestrator.project.guard import Guard
from fumehood.orchestrator.project.versions import is_same
from fumehood.orchestrator.project.write_back import branch as branches
from fumehood.orchestrator.project.write_back import folder_merge, undo_records
from fumehood.orchestrator.project.write_back.undo_records import ApplyRecord, KeptApply
from fumehood.orchestrator.project.writer import Writer
from fumehood.sandbox.contract.protocol import EXECUTABLE, PLAIN
from fumehood.tools.result import Failure, InvalidInput


def undo_last(
    api: Api, sandbox: str | None, folder: Path | None, accepted: Collection[str]
) -> Undone:
    """Take back the last apply of a `sandbox`, or to a `folder`, or both.

    A folder also stands for those above it. Raises `InvalidInput` if there is no such
    apply, and `Failure` if later edits are in the way and are not `accepted`.
    """
    with undo_records.locked():
        for kept in undo_records.newest_first():
            place = Path(kept.record.folder)
            is_near = not folder or folder.is_relative_to(place)
            if is_near and sandbox in (None, kept.record.sandbox):
                return take_back(api, kept, accepted)
    which = (f" of {sandbox}" if sandbox else "") + (f" to {folder}" if folder else "")
    raise InvalidInput(f"this machine has no apply{which} to take back")


def undo_export(api: Api, target: Path, accepted: Collection[str]) -> Undone:
    """Bring back what the last export replaced that went to a folder, or that replaced a file.

    Raises as `undo_last` does.
    """
    with undo_records.locked():
        for kept in undo_records.newest_first(undo_records.EXPORTS):
            folder = Path(kept.record.folder)
            if target in (folder, *(folder / write.path for write in kept.record.writes)):
                return take_back(api, kept, accepted)
    raise InvalidInput(f"this machine has kept no file that a copy to {target} replaced")


def take_back(api: Api, kept: KeptApply, accepted: Collection[str] = ()) -> Undone:
    """Undo a record's writes, and forget it. Hold the lock. Raises `Failure` if that cannot be."""
    record = kept.record
    if not Path(record.folder).is_dir():
        raise InvalidInput(f"the folder {record.folder} is not here")
    files = []
    with tempfile.TemporaryDirectory() as spool:
        if record.branch:
            _move_branch_back(kept)
        else:
            files = comparison.summary(_restore_files(kept, accepted, Path(spool)))
        info = api.sandboxes.find(record.sandbox)
        if info and info.identity == record.identity:
            _count_as_unapplied(api, record, Path(spool))
    kept.delete()
    return Undone(record.sandbox, record.folder, record.branch, files)


def _move_branch_back(kept: KeptApply) -> None:
    """Give a branch its tip from before an apply, or delete it if it was new."""
    record = kept.record
    folder = Path(record.folder)
    ref = f"refs/heads/{record.branch}"
    tip = commit_id(folder, ref)
    if tip == record.old_tip:
        return
    if tip != record.new_tip:
        raise Failure(
            f"Nothing was undone, as the branch {record.branch} has moved.", "tool_failed"
        )
    branches.refuse_if_checked_out(folder, record.branch)
    move = (ref, record.old_tip, tip) if record.old_tip else ("-d", ref, tip)
    git(folder, "update-ref", "-m", "fumehood apply --undo", *move)


def _restore_files(kept: KeptApply, accepted: Collection[str], spool: Path) -> list[Change]:
    """Take an apply's writes out of the folder, all or none, and return the changes that takes."""
    record = kept.record
    folder = Path(record.folder)
    guard = Guard(folder, accepted)
    merger = Merger(folder, spool)
    reverse = {
        each.path: Change(each.path, each.new, each.old, None) for each in kept.unpack(spool)
    }
    deleted = folder_merge.deleted_by_case(reverse)
    writes = []
    conflicts = {}
    for path, change in reverse.items():
        try:
            now = folder_merge.version_in(folder, path, not change.old, deleted)
            # A file is missing for a moment while it is replaced.
            is_in_between = not now and not kept.is_finished
            restored = change.new
            if not is_in_between and not guard.is_accepted(path):
                restored = merger.merge(path, change.old, change.new, now)
            if not is_same(restored, now):
                writes.append(Change(path, now, restored, None))
        except Conflict:
            advice = f"to lose that edit, add --accept {shlex.quote(path)}"
            conflicts[path] = Conflict(f"you have changed it since; {advice}")
    if conflicts:
        raise Failure(
            f"Nothing was undone in {folder}, because of {describe_conflicts(conflicts)}.",
            "tool_failed",
        )
    was_finished = kept.is_finished
    if was_finished and reverse and not writes and not any(map(guard.is_accepted, reverse)):
        raise Failure(
            f"Nothing was undone in {folder}, as it does not have that work now. If that "
            "is in the stash or on another branch, bring it back first. To forget it, add "
            f"--accept {shlex.quote(next(iter(reverse)))}.",
            "tool_failed",
        )
    kept.mark(is_finished=False)
    # With the apply's own name for its staging folder, an undo that is cut off can be repeated.
    writer = Writer(folder, is_users_own=True)
    writer.stage = folder / record.stage
    shutil.rmtree(writer.stage, ignore_errors=True)
    try:
        folder_merge.write(writer, folder, writes, _permissions_for(record, writes))
    except Failure:
        kept.mark(is_finished=was_finished)
        raise
    return writes


def _permissions_for(record: ApplyRecord, writes: list[Change]) -> dict[str, int]:
    """Return the permissions of each regular file that an undo writes, by its path."""
    before = {write.path: write.permissions for write in record.writes}
    permissions = {}
    for write in writes:
        if write.new and write.new.mode in (PLAIN, EXECUTABLE):
            bits = before[write.path]
            is_same_mode = bool(bits & stat.S_IXUSR) == (write.new.mode == EXECUTABLE)
            # If the user has changed the mode since, theirs stays.
            keeps_present = write.old and not is_same_mode
            present = (Path(record.folder) / write.path).lstat().st_mode if keeps_present else bits
            permissions[write.path] = stat.S_IMODE(present)
    return permissions


def _count_as_unapplied(api: Api, record: ApplyRecord, spool: Path) -> None:
    """Have the sandbox know that the folder or the branch lacks what an apply gave it."""
    folder = Path(record.folder)
    if record.branch:
        target = branches.target_name(folder, record.branch)
        api.files.set_applied(record.sandbox, target, record.given_before or {})
        return
    snapshot = Snapshot(api.files, record.sandbox)
    given = applied.load(snapshot, folder, spool)
    given_before = applied.fetch(snapshot, record.given_before, spool)
    were_absent = {write.path for write in record.writes if not write.before}
    for path in given.keys() & record.given_paths:
        base = given[path].base
        given[path] = given_before.get(path, applied.Shared(base, base))
        if path in were_absent:  # A sync may have given the base a file there since.
            given[path] = applied.Shared(base, None)
    applied.save(snapshot, folder, given)
