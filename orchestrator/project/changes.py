"""How a workspace differs from what went in. The agent's own .git plays no part."""

import contextlib
import io
import json
import os
import posixpath
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fumehood.orchestrator.box import Sandbox, transfer
from fumehood.orchestrator.project import intake
from fumehood.orchestrator.project.export import archive_of, content
from fumehood.orchestrator.project.git import git, names, scratch_repository
from fumehood.orchestrator.project.guard import objection
from fumehood.orchestrator.project.writer import Writer
from fumehood.sandbox import keys
from fumehood.sandbox.ledger import check_version
from fumehood.tools.result import Failure, Json

LINK, EXECUTABLE = "120000", "100755"
_MODES = (LINK, EXECUTABLE, "100644")


@dataclass
class Version:
    mode: str
    digest: str
    checkpoint: int  # where its content is
    file: Path = Path()  # a local copy; for a link, of its target's name


@dataclass
class Change:
    path: str
    old: Version | None
    new: Version | None


@dataclass
class Changes:
    origin: Path | None  # the folder that went in
    files: list[Change] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def summary(self) -> list[Json]:
        kinds = {(False, True): "added", (True, True): "changed", (True, False): "deleted"}
        return [{"path": c.path, "status": kinds[bool(c.old), bool(c.new)]} for c in self.files]

    def patch(self, stat: bool = False) -> bytes:
        """A patch for `git apply`, or git's summary of it."""
        with scratch_repository() as variables:
            script, folder = b"", Path(variables["GIT_DIR"])
            for side in ("old", "new"):
                versions = {c.path: version for c in self.files if (version := getattr(c, side))}
                listing = b"".join(os.fsencode(v.file) + b"\n" for v in versions.values())
                blobs = git(
                    folder,
                    "hash-object",
                    "-w",
                    "--no-filters",
                    "--stdin-paths",
                    stdin=listing,
                    env=variables,
                )
                script += b"commit refs/heads/%s\ncommitter - <-> 0 +0000\ndata 0\n" % side.encode()
                script += b"".join(
                    b'M %s %s "%s"\n' % (version.mode.encode(), blob, _quoted(path))
                    for (path, version), blob in zip(versions.items(), blobs.split(), strict=True)
                )
            git(folder, "fast-import", "--quiet", stdin=script, env=variables)
            form = ["--stat=100", "--summary"] if stat else ["--binary"]
            return git(
                folder,
                "diff",
                "--no-renames",
                "--no-ext-diff",
                *form,
                "old",
                "new",
                "--",
                env=variables,
            )

    def apply(self, folder: Path | None = None, branch: str | None = None) -> None:
        from fumehood.orchestrator.project import apply

        apply.apply(self, folder, branch)


def _quoted(path: str) -> bytes:
    return b"".join(b"\\%03o" % byte for byte in os.fsencode(path))


@contextlib.contextmanager
def compare(box: Sandbox) -> Iterator[Changes]:
    """Works on a copy, so that a sandbox at work is neither held up nor caught mid-call."""
    with tempfile.TemporaryDirectory() as folder, box.fork() as copy:
        head = int(box.dispatcher.ledger.box(copy.name)["head"])
        origin, before = _what_went_in(copy, head)
        after = _listing(copy, head)
        changes, beside = Changes(origin), {path.lower() for path in after}
        ignored = _ignored(copy, [path for path in after if path not in before], after)
        for path in sorted((before.keys() | after.keys()) - ignored):
            old, new = before.get(path), after.get(path)
            if old and new and (old.mode, old.digest) == (new.mode, new.digest):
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
                else copy.fork(checkpoint) as source
            ):
                _fetch(source, {path: v for path, v in wanted if v.checkpoint == checkpoint})
        copy.close()
        yield changes


def _what_went_in(box: Sandbox, head: int) -> tuple[Path | None, dict[str, Version]]:
    ledger = box.dispatcher.ledger
    stored, points = ledger.db("HGETALL", keys.INPUTS + box.name), ledger.points(box.name)
    inputs: list[tuple[int, Json]] = []
    while point := points.get(head):  # an input that was rewound past no longer counts
        if record := stored.get(point.call.encode()):
            inputs.insert(0, (point.number, json.loads(zlib.decompress(record))))
            check_version(inputs[0][1]["version"], intake.VERSION, "The record of the input")
        head = point.previous
    files = {
        path: Version(mode, digest, at)
        for at, record in inputs
        for path, (mode, digest) in record["files"].items()
    }
    origins = [
        record["origin"] for _, record in sorted(inputs, key=lambda i: not i[1]["is_folder"])
    ]
    return Path(origins[0]) if origins else None, files


def _listing(box: Sandbox, head: int) -> dict[str, Version]:
    try:
        listing = json.loads(b"".join(box.pull(transfer("manifest"))))
        found = {path: Version(mode, str(digest), head) for path, (mode, digest) in listing.items()}
        if all(version.mode in _MODES and os.fsencode(path) for path, version in found.items()):
            return found
    except OSError as error:
        raise Failure(f"Cannot list the workspace: {error.strerror}.", "tool_failed") from None
    except (ValueError, TypeError, AttributeError, RecursionError):
        pass
    raise Failure("The sandbox sent a damaged list of its files.", "tool_failed")


def _ignored(box: Sandbox, new: list[str], present: dict[str, Version]) -> set[str]:
    """The new files that the workspace's .gitignore files name, and Python's own litter."""
    new = [path for path in new if not objection(path)]
    rules = [
        p
        for p, v in present.items()
        if posixpath.basename(p) == ".gitignore" and v.mode != LINK and not objection(p)
    ]
    environments = [p for p in new if posixpath.basename(p) == "pyvenv.cfg" and "/" in p]
    if not new:
        return set()
    with tempfile.TemporaryDirectory() as tree, scratch_repository() as variables:
        with archive_of(box, ".", rules) as archive, Writer(Path(tree)) as writer:
            for member in archive:
                writer.file(member.name, content(archive, member), False)
            for path in environments:
                writer.file(f"{posixpath.dirname(path)}/.gitignore", io.BytesIO(b"*"), False)
        Path(variables["GIT_DIR"], "info").mkdir()
        Path(variables["GIT_DIR"], "info/exclude").write_text("__pycache__/\n")
        asked = b"".join(b"./" + os.fsencode(path) + b"\0" for path in new)
        found = git(
            Path(tree),
            "check-ignore",
            "--no-index",
            "--stdin",
            "-z",
            stdin=asked,
            ok=(0, 1),
            env=variables | {"GIT_WORK_TREE": tree},
        )
    return {path.removeprefix("./") for path in names(found)}


def _fetch(box: Sandbox, versions: dict[str, Version]) -> None:
    with archive_of(box, ".", list(versions)) as archive:
        members = {member.name: member for member in archive}
        for path, version in versions.items():
            if not (member := members.get(path)):
                raise Failure(f"The sandbox did not send {path}.", "tool_failed")
            with open(version.file, "wb") as file:
                if version.mode == LINK:
                    file.write(os.fsencode(member.linkname))
                else:
                    shutil.copyfileobj(content(archive, member), file)
