"""Copies files out of a sandbox, all of them or none. Their names and links are hostile."""

import contextlib
import os
import posixpath
import shlex
import tempfile
from collections.abc import Collection
from pathlib import Path

from fumehood.orchestrator.api.interface import Report
from fumehood.orchestrator.project.copy_in import secret_files
from fumehood.orchestrator.project.diff.comparison import Change
from fumehood.orchestrator.project.diff.merging import name_some
from fumehood.orchestrator.project.diff.snapshot import Received, Snapshot
from fumehood.orchestrator.project.guard import Guard
from fumehood.orchestrator.project.versions import digest_of, is_same, version_on_disk
from fumehood.orchestrator.project.write_back import undo_records
from fumehood.orchestrator.project.writer import Writer
from fumehood.sandbox.contract.filestream import FILE, FOLDER, SYMLINK
from fumehood.sandbox.contract.protocol import LINK, WORKSPACE
from fumehood.tools.result import Failure


def export(
    snapshot: Snapshot, path: str, target: str, accepted: Collection[str], report: Report
) -> list[str]:
    """Copy a file, or a folder's content, from a sandbox to `target`: all of it, or none.

    A file goes into `target` if that is a folder. `accepted` has the paths named with `--accept`.
    Returns a note on each path that was left out as unsafe. Raises `Failure` if a single file is
    unsafe, or if the copy cannot be made.
    """
    destination = Path(target).expanduser()
    path = posixpath.normpath(path)
    with _spool_near(destination) as spool:
        found = snapshot.tree(path, Path(spool))
        if not found or found[0].meta.kind not in (FOLDER, FILE):
            raise Failure(f"{path} is neither a folder nor a regular file.", "tool_failed")
        is_folder = found[0].meta.kind == FOLDER
        if is_folder:
            members = {member.name: member for member in found[1:]}
        elif destination.is_dir() or str(target).endswith("/"):
            members = {posixpath.basename(path): found[0]}
        else:
            members = {destination.name: found[0]}
            destination = destination.parent
        # The user has named a single file, and so has accepted it.
        guard = Guard(destination, accepted if is_folder else list(members))
        top = posixpath.relpath(path, WORKSPACE) if path.startswith("/") else path
        refusals = _refusals(snapshot, members, guard, destination.resolve(), top, Path(spool))
        if refusals and not is_folder:
            name, reason = refusals.popitem()
            raise Failure(f"Refused to write {name}: {reason}.", "denied")
        allowed = {name: member for name, member in members.items() if name not in refusals}
        _write_undoably(snapshot.sandbox, destination, allowed, report)
    return [f"left out ({reason}): {name}" for name, reason in sorted(refusals.items())]


def _write_undoably(
    sandbox: str, destination: Path, members: dict[str, Received], report: Report
) -> None:
    """Write received members below `destination`, and first keep the files that they replace."""
    writer = Writer(destination)
    files = {name: member for name, member in members.items() if member.meta.kind != FOLDER}
    replacements = []
    with contextlib.ExitStack() as undoable:
        if any(os.path.lexists(destination / name) for name in files):
            undoable.enter_context(undo_records.locked())
            replacements = _replacements(destination, files)
        if replacements:
            record = undo_records.ApplyRecord(
                sandbox=sandbox,
                identity="",
                folder=str(destination.resolve()),
                given_before=None,
                stage=writer.stage.name,
            )
            undoable.enter_context(undo_records.keeping(record, replacements, undo_records.EXPORTS))
        _write_members(writer, members)
    if replacements:
        names = name_some(sorted(change.path for change in replacements))
        command = f"fumehood cp --undo {shlex.quote(str(destination))}"
        report(f"replaced {names}; `{command}` undoes that")


def _replacements(destination: Path, files: dict[str, Received]) -> list[Change]:
    """Return a change for each file or link below `destination` that is unlike the received one."""
    changes = []
    for name, member in files.items():
        try:
            old = version_on_disk(destination / name)
        except OSError as error:
            why = f"Cannot replace {destination / name}: {error.strerror}. Nothing was changed."
            raise Failure(why, "tool_failed") from None
        new = version_on_disk(Path(member.copy)) if old else None
        if new and member.meta.kind == SYMLINK:
            new.mode = LINK
        if not is_same(old, new):
            changes.append(Change(name, old, new, None))
    return changes


def _write_members(writer: Writer, members: dict[str, Received]) -> None:
    """Have a writer make received files, links and folders, by name: all, or none."""
    with writer:
        for name, member in members.items():
            if member.meta.kind == FOLDER:
                writer.folder(name)
            elif member.meta.kind == SYMLINK:
                writer.link(name, _link_target(member))
            else:
                writer.move(name, Path(member.copy))


def _spool_near(destination: Path) -> contextlib.AbstractContextManager[str]:
    """Return a temporary folder on the file system of `destination`, for use in a `with` block.

    Each file can then be written once, and renamed into place. Raises `Failure` if the folder
    cannot be created.
    """
    absolute = destination.absolute()
    folder = next(place for place in (absolute, *absolute.parents) if os.path.isdir(place))
    try:
        return tempfile.TemporaryDirectory(prefix=".fumehood-", dir=folder)
    except OSError as error:
        why = f"Cannot write {destination}: {error.strerror}. Nothing was changed."
        raise Failure(why, "tool_failed") from None


def _link_target(link: Received) -> str:
    """Return the target of a link that was received from a sandbox."""
    return os.fsdecode(Path(link.copy).read_bytes())


def _refusals(
    snapshot: Snapshot,
    members: dict[str, Received],
    guard: Guard,
    destination: Path,
    top: str,
    spool: Path,
) -> dict[str, str]:
    """Return the reason, by name, for each received member that must not be written.

    The members come from the path `top` in the workspace, and are to go below `destination`, which
    is a real path. A file that needs consent is allowed if it is the same as the one that went in.
    """
    beside = {name.lower() for name, member in members.items() if member.meta.kind != FOLDER}
    origin = snapshot.origin.folder
    refusals = {}
    # These members are refused only if they differ from what went in. Keys are workspace paths.
    guarded = {}
    # These members would replace a secret of the user's. Keys are paths in the input.
    secrets = {}
    for name, member in members.items():
        kind = member.meta.kind
        objection = guard.objection(name, _link_target(member) if kind == SYMLINK else None, beside)
        if kind == FOLDER and objection and objection.kind == "needs_consent":
            continue  # Each of its files is judged by itself.
        if objection:
            refusals[name] = objection.reason
            if kind == FILE and objection.kind != "forbidden":
                guarded[posixpath.normpath(f"{top}/{name}")] = name
        elif kind not in (FOLDER, FILE, SYMLINK):
            refusals[name] = "not a regular file"
        elif kind != FOLDER and origin and _is_secret(destination / name, origin):
            secrets[str((destination / name).relative_to(origin))] = name
    went_in = snapshot.went_in(secrets, spool)
    for path, name in secrets.items():
        now = version_on_disk(destination / name)
        if path in went_in and went_in[path].matches(now):
            continue
        if not (now and now.digest == digest_of(members[name].copy)):
            refusals[name] = "it would replace a secret that did not go in"
    for path, old in snapshot.went_in(guarded, spool).items():
        name = guarded[path]
        if old.digest == digest_of(members[name].copy):
            # The file is the user's own, unchanged.
            del refusals[name]
    return refusals


def _is_secret(path: Path, origin: Path) -> bool:
    """Return whether `path` is a file below the folder `origin` that looks like a secret.

    Its name, the name of a folder between the two, or its content may show that.
    """
    if not (os.path.isfile(path) and path.is_relative_to(origin)):
        return False
    has_secret_name = any(
        secret_files.secret_kind_by_name(str(place), is_folder=place != path)
        for place in (path, *path.parents)
        if origin in place.parents
    )
    return has_secret_name or bool(secret_files.secret_kind_by_content(path))
