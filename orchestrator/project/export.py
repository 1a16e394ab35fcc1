"""Copies files out of a sandbox. Its archive is hostile: it is only read, never extracted."""

import contextlib
import hashlib
import json
import posixpath
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fumehood.orchestrator.backend.interface import Backend
from fumehood.orchestrator.project import private, transfer
from fumehood.orchestrator.project.guard import POLICY, Guard
from fumehood.orchestrator.project.origin import Origin, Version, recall
from fumehood.orchestrator.project.writer import Writer
from fumehood.sandbox.protocol import Pack
from fumehood.tools.result import Failure


@contextlib.contextmanager
def archive_of(
    backend: Backend, sandbox: str, root: str, paths: list[str]
) -> Iterator[tarfile.TarFile]:
    with tempfile.TemporaryFile() as spool:
        try:
            spool.writelines(
                transfer.pull(backend, sandbox, Pack(root=root), json.dumps(paths).encode())
            )
        except OSError as error:
            raise Failure(
                f"Cannot copy from the sandbox: {error.strerror}.", "tool_failed"
            ) from None
        spool.seek(0)
        try:
            with tarfile.open(fileobj=spool, mode="r:") as archive:
                if any(member.issparse() for member in archive):  # it could be of any size
                    raise tarfile.TarError
                yield archive
        except (tarfile.TarError, RecursionError):
            raise Failure("The sandbox sent a damaged archive.", "tool_failed") from None


def content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    if not member.isreg() or not (file := archive.extractfile(member)):
        raise tarfile.TarError
    return file


def export(backend: Backend, sandbox: str, path: str, target: str) -> list[str]:
    """A folder's content goes into `target`. A file goes to it, or into it if it is a folder."""
    root, name = posixpath.split(posixpath.normpath(path))
    destination = Path(target).expanduser()
    with archive_of(backend, sandbox, root or ".", [name or "."]) as archive:
        first, *rest = archive.getmembers() or [tarfile.TarInfo()]
        if first.isdir():
            members = {member.name.removeprefix(f"{first.name}/"): member for member in rest}
        elif not first.isreg():
            raise Failure(f"{path} is neither a folder nor a regular file.", "tool_failed")
        elif destination.is_dir() or str(target).endswith("/"):
            members = {name: first}
        else:
            destination, members = destination.parent, {destination.name: first}
        beside = {inside.lower() for inside, member in members.items() if not member.isdir()}
        real, origin = destination.resolve(), recall(backend, sandbox)
        guard, notes = Guard(real), []
        with Writer(destination) as writer:
            for inside, member in members.items():
                link = member.linkname if member.issym() else None
                reason = guard.objection(inside, link, beside)
                if reason == POLICY and _is_unchanged(archive, member, origin.files.get(inside)):
                    reason = None
                if not member.isdir() and _is_withheld(real / inside, origin):
                    reason = "it would replace a secret that did not go in"
                if reason or not (member.isdir() or member.issym() or member.isreg()):
                    notes.append(f"left out ({reason or 'not a regular file'}): {inside}")
                    if not first.isdir():
                        raise Failure(f"Refused to write {inside}: {reason}.", "denied")
                elif member.isdir():
                    writer.folder(inside)
                elif member.issym():
                    writer.link(inside, member.linkname)
                else:
                    writer.file(inside, content(archive, member), member.mode)
    return notes


def _is_unchanged(archive: tarfile.TarFile, member: tarfile.TarInfo, old: Version | None) -> bool:
    if not old or not member.isreg():
        return False
    return hashlib.sha256(content(archive, member).read(1 << 20)).hexdigest() == old.digest


def _is_withheld(path: Path, origin: Origin) -> bool:
    if not (origin.folder and path.is_relative_to(origin.folder) and path.is_file()):
        return False
    inside = path.relative_to(origin.folder)
    named = any(private.by_name(part, part != path.name) for part in inside.parts)
    return str(inside) not in origin.files and bool(named or private.by_content(path))
