"""Copies files out of a sandbox, all of them or none. Their names and links are hostile."""

import contextlib
import os
import posixpath
import tempfile
from pathlib import Path

from fumehood.orchestrator.backend.interface import Backend
from fumehood.orchestrator.project import private
from fumehood.orchestrator.project.guard import POLICY, Guard
from fumehood.orchestrator.project.origin import digest_of
from fumehood.orchestrator.project.snapshot import Received, Snapshot
from fumehood.orchestrator.project.writer import Writer
from fumehood.sandbox.filestream import FILE, FOLDER, SYMLINK
from fumehood.sandbox.protocol import BASE
from fumehood.tools.result import Failure


def export(backend: Backend, sandbox: str, path: str, target: str) -> list[str]:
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
        refusals = _refusals(snapshot, members, destination.resolve(), Path(spool))
        if refusals and not is_folder:
            raise Failure("Refused to write {}: {}.".format(*refusals.popitem()), "denied")
        with Writer(destination) as writer:
            for inside, member in members.items():
                if inside in refusals:
                    continue
                if member.meta.kind == FOLDER:
                    writer.folder(inside)
                elif member.meta.kind == SYMLINK:
                    writer.link(inside, _target(member))
                else:
                    writer.move(inside, Path(member.copy))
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
    snapshot: Snapshot, members: dict[str, Received], real: Path, spool: Path
) -> dict[str, str]:
    """Why each member that must stay behind does."""
    beside = {inside.lower() for inside, member in members.items() if member.meta.kind != FOLDER}
    guard, origin, refusals = Guard(real), snapshot.origin.folder, {}
    secrets = {}  # of the user's, which members would replace: by their path in the input
    for inside, member in members.items():
        kind = member.meta.kind
        reason = guard.objection(inside, _target(member) if kind == SYMLINK else None, beside)
        if reason or kind not in (FOLDER, FILE, SYMLINK):
            refusals[inside] = reason or "not a regular file"
        elif kind != FOLDER and origin and _is_secret(real / inside, origin):
            secrets[str((real / inside).relative_to(origin))] = inside
    went_in = snapshot.present((BASE, path) for path in secrets)
    for path, inside in secrets.items():
        if (BASE, path) not in went_in:
            refusals[inside] = "it would replace a secret that did not go in"
    policies = [n for n, why in refusals.items() if why == POLICY and members[n].meta.kind == FILE]
    for inside, old in snapshot.went_in(policies, spool).items():
        if old.digest == digest_of(members[inside].copy):
            del refusals[inside]
    return refusals


def _is_secret(path: Path, origin: Path) -> bool:
    if not (os.path.isfile(path) and path.is_relative_to(origin)):
        return False
    named = any(private.by_name(part, part != path.name) for part in path.relative_to(origin).parts)
    return named or bool(private.by_content(path))
