"""Copies files out of a sandbox, all of them or none. Their names and links are hostile."""

import contextlib
import os
import posixpath
import tempfile
from collections.abc import Collection
from pathlib import Path

from fumehood.orchestrator.project.copy_in import secret_files
from fumehood.orchestrator.project.diff.snapshot import Received, Snapshot
from fumehood.orchestrator.project.guard import NEEDS_CONSENT, POLICY, Guard
from fumehood.orchestrator.project.versions import digest_of, version_on_disk
from fumehood.orchestrator.project.writer import Writer
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.contract.filestream import FILE, FOLDER, SYMLINK
from fumehood.sandbox.contract.protocol import WORKSPACE
from fumehood.tools.result import Failure


def export(
    backend: Backend, sandbox: str, path: str, target: str, accepted: Collection[str]
) -> list[str]:
    """A folder's content goes into `target`. A file goes to it, or into it if it is a folder."""
    destination, snapshot = Path(target).expanduser(), Snapshot(backend, sandbox)
    with _spool_near(destination) as spool:
        found = snapshot.tree(path := posixpath.normpath(path), Path(spool))
        if not found or found[0].meta.kind not in (FOLDER, FILE):
            raise Failure(f"{path} is neither a folder nor a regular file.", "tool_failed")
        if is_folder := found[0].meta.kind == FOLDER:
            members = {member.name: member for member in found[1:]}
        elif destination.is_dir() or str(target).endswith("/"):
            members = {posixpath.basename(path): found[0]}
        else:
            destination, members = destination.parent, {destination.name: found[0]}
        guard = Guard(destination, accepted if is_folder else list(members))  # it was named
        inside = posixpath.relpath(path, WORKSPACE) if path.startswith("/") else path
        refusals = _refusals(snapshot, members, guard, destination.resolve(), inside, Path(spool))
        if refusals and not is_folder:
            raise Failure("Refused to write {}: {}.".format(*refusals.popitem()), "denied")
        with Writer(destination) as writer:
            for name, member in members.items():
                if name in refusals:
                    continue
                if member.meta.kind == FOLDER:
                    writer.folder(name)
                elif member.meta.kind == SYMLINK:
                    writer.link(name, _target(member))
                else:
                    writer.move(name, Path(member.copy))
    return [f"left out ({reason}): {inside}" for inside, reason in sorted(refusals.items())]


def _spool_near(destination: Path) -> contextlib.AbstractContextManager[str]:
    """On the same file system, so that each file is written once and then renamed."""
    absolute = destination.absolute()
    folder = next(place for place in (absolute, *absolute.parents) if os.path.isdir(place))
    try:
        return tempfile.TemporaryDirectory(prefix=".fumehood-", dir=folder)
    except OSError as error:
        why = f"Cannot write {destination}: {error.strerror}. Nothing was changed."
        raise Failure(why, "tool_failed") from None


def _target(link: Received) -> str:
    return os.fsdecode(Path(link.copy).read_bytes())


def _refusals(
    snapshot: Snapshot,
    members: dict[str, Received],
    guard: Guard,
    real: Path,
    top: str,
    spool: Path,
) -> dict[str, str]:
    """Why each member that must stay behind does. They are from `top` in the workspace."""
    beside = {inside.lower() for inside, member in members.items() if member.meta.kind != FOLDER}
    origin, refusals = snapshot.origin.folder, {}
    secrets = {}  # of the user's, which members would replace: by their path in the input
    for inside, member in members.items():
        kind = member.meta.kind
        reason = guard.objection(inside, _target(member) if kind == SYMLINK else None, beside)
        if kind == FOLDER and reason and reason.startswith(NEEDS_CONSENT):
            continue  # each of its files is judged
        if reason or kind not in (FOLDER, FILE, SYMLINK):
            refusals[inside] = reason or "not a regular file"
        elif kind != FOLDER and origin and _is_secret(real / inside, origin):
            secrets[str((real / inside).relative_to(origin))] = inside
    went_in = snapshot.went_in(secrets, spool)
    for path, inside in secrets.items():
        now = version_on_disk(real / inside)
        is_kept = path in went_in and went_in[path].matches(now)
        if not is_kept and not (now and now.digest == digest_of(members[inside].copy)):
            refusals[inside] = "it would replace a secret that did not go in"
    guarded = {
        posixpath.normpath(f"{top}/{inside}"): inside
        for inside, why in refusals.items()
        if why.startswith((POLICY, NEEDS_CONSENT)) and members[inside].meta.kind == FILE
    }
    for path, old in snapshot.went_in(guarded, spool).items():
        if old.digest == digest_of(members[guarded[path]].copy):
            del refusals[guarded[path]]  # it is the user's own
    return refusals


def _is_secret(path: Path, origin: Path) -> bool:
    if not (os.path.isfile(path) and path.is_relative_to(origin)):
        return False
    named = any(
        secret_files.by_name(str(up), up != path)
        for up in (path, *path.parents)
        if origin in up.parents
    )
    return named or bool(secret_files.by_content(path))
