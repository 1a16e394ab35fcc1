"""How a workspace differs from what went in. The agent's own .git plays no part."""

import contextlib
import functools
import io
import json
import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fumehood.orchestrator.backend.interface import Backend
from fumehood.orchestrator.backend.sandboxes import temporary_name
from fumehood.orchestrator.project import transfer
from fumehood.orchestrator.project.export import archive_of, content
from fumehood.orchestrator.project.git import git, names, scratch_repository
from fumehood.orchestrator.project.guard import objection
from fumehood.orchestrator.project.origin import EXECUTABLE, LINK, PLAIN, Origin, Version, recall
from fumehood.orchestrator.project.writer import Writer
from fumehood.sandbox.protocol import Manifest
from fumehood.tools.result import Failure, Json


@dataclass
class Change:
    """One file. None stands for its absence."""

    path: str
    old: Version | None
    new: Version | None


@dataclass
class Comparison:
    """The files that differ, each with local copies of its two versions."""

    origin: Origin
    files: list[Change] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def summary(self) -> list[Json]:
        kinds = {(False, True): "added", (True, True): "changed", (True, False): "deleted"}
        return [{"path": c.path, "status": kinds[bool(c.old), bool(c.new)]} for c in self.files]

    def patch(self, stat: bool = False) -> bytes:
        """A patch for `git apply`, or git's summary of it. Paths start at the repository's top."""
        with scratch_repository() as variables:
            run = functools.partial(git, Path(variables["GIT_DIR"]), env=variables)
            script = b""
            for side in ("old", "new"):
                versions = {c.path: version for c in self.files if (version := getattr(c, side))}
                listing = b"".join(os.fsencode(v.file) + b"\n" for v in versions.values())
                blobs = run("hash-object", "-w", "--no-filters", "--stdin-paths", stdin=listing)
                script += b"commit refs/heads/%s\ncommitter - <-> 0 +0000\ndata 0\n" % side.encode()
                script += b"".join(
                    b'M %s %s "%s"\n' % (v.mode.encode(), blob, _quoted(self.origin.prefix + path))
                    for (path, v), blob in zip(versions.items(), blobs.split(), strict=True)
                )
            run("fast-import", "--quiet", stdin=script)
            form = ["--stat=100", "--summary"] if stat else ["--binary"]
            return run("diff", "--no-renames", "--no-ext-diff", *form, "old", "new", "--")


def _quoted(path: str) -> bytes:
    return b"".join(b"\\%03o" % byte for byte in os.fsencode(path))


@contextlib.contextmanager
def compare(backend: Backend, sandbox: str) -> Iterator[Comparison]:
    """Works on a copy, so that a sandbox at work is neither held up nor caught mid-call."""
    with tempfile.TemporaryDirectory() as folder, _copy_of(backend, sandbox) as copy:
        head = backend.sandboxes.get(copy).head
        origin = recall(backend, copy)
        before, after = origin.files, _listing(backend, copy, head)
        changes, beside = Comparison(origin), {path.lower() for path in after}
        ignored = _ignored(backend, copy, origin, after)
        for path in sorted((before.keys() | after.keys()) - ignored):
            old, new = before.get(path), after.get(path)
            if old and old.matches(new):
                continue
            if reason := objection(path, None, beside):
                changes.left_out.append(f"left out ({reason}): {path}")
            else:
                changes.files.append(Change(path, old, new))
        wanted = [(c.path, version) for c in changes.files for version in (c.old, c.new) if version]
        for number, (_, version) in enumerate(wanted):
            version.file = Path(folder, str(number))
        for checkpoint in {version.checkpoint for _, version in wanted}:
            with (
                contextlib.nullcontext(copy)
                if checkpoint == head
                else _copy_of(backend, copy, checkpoint) as source
            ):
                _fetch(
                    backend, source, {path: v for path, v in wanted if v.checkpoint == checkpoint}
                )
        backend.sandboxes.remove(copy)
        yield changes


@contextlib.contextmanager
def _copy_of(backend: Backend, sandbox: str, checkpoint: int | None = None) -> Iterator[str]:
    backend.sandboxes.fork(sandbox, copy := temporary_name(), "temporary", checkpoint)
    try:
        yield copy
    finally:
        backend.sandboxes.remove(copy)


def _listing(backend: Backend, sandbox: str, head: int) -> dict[str, Version]:
    try:
        listing = json.loads(b"".join(transfer.pull(backend, sandbox, Manifest())))
        found = {path: Version(mode, str(digest), head) for path, (mode, digest) in listing.items()}
        if all(v.mode in (LINK, EXECUTABLE, PLAIN) and os.fsencode(p) for p, v in found.items()):
            return found
    except OSError as error:
        raise Failure(f"Cannot list the workspace: {error.strerror}.", "tool_failed") from None
    except (ValueError, TypeError, AttributeError, RecursionError):
        pass
    raise Failure("The sandbox sent a damaged list of its files.", "tool_failed")


def _ignored(
    backend: Backend, sandbox: str, origin: Origin, present: dict[str, Version]
) -> set[str]:
    """The new files that git would ignore, and Python's own litter."""
    if not (new := [path for path in present if path not in origin.files and not objection(path)]):
        return set()
    rules = [
        path
        for path, version in present.items()
        if posixpath.basename(path) == ".gitignore" and version.mode != LINK and not objection(path)
    ]
    environments = [posixpath.dirname(path) for path in new if path.endswith("/pyvenv.cfg")]
    with tempfile.TemporaryDirectory() as tree, scratch_repository() as variables:
        outer = dict(origin.rules)
        Path(variables["GIT_DIR"], "info").mkdir()
        exclude = f"__pycache__/\n{outer.pop('exclude', '')}"
        Path(variables["GIT_DIR"], "info/exclude").write_bytes(os.fsencode(exclude))
        outer |= {f"{origin.prefix}{folder}/.gitignore": "*" for folder in environments}
        with archive_of(backend, sandbox, ".", rules) as archive, Writer(Path(tree)) as writer:
            for member in archive:
                writer.file(origin.prefix + member.name, content(archive, member))
            for path, text in outer.items():
                writer.file(path, io.BytesIO(os.fsencode(text)))
        start, variables["GIT_WORK_TREE"] = f"./{origin.prefix}", tree
        asked = b"".join(os.fsencode(start + path) + b"\0" for path in new)
        command = ("check-ignore", "--no-index", "--stdin", "-z")
        found = git(Path(tree), *command, stdin=asked, ok=(0, 1), env=variables)
    return {path.removeprefix(start) for path in names(found)}


def _fetch(backend: Backend, sandbox: str, versions: dict[str, Version]) -> None:
    with archive_of(backend, sandbox, ".", list(versions)) as archive:
        members = {member.name: member for member in archive}
        for path, version in versions.items():
            if not (member := members.get(path)):
                raise Failure(f"The sandbox did not send {path}.", "tool_failed")
            with open(version.file, "wb") as file:
                if version.mode == LINK:
                    file.write(os.fsencode(member.linkname))
                else:
                    shutil.copyfileobj(content(archive, member), file)
