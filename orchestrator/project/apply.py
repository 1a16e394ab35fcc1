"""Makes a sandbox's changes in the user's folder, or commits them to a new branch."""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

from fumehood.orchestrator.project.changes import EXECUTABLE, LINK, Change, Changes, Version
from fumehood.orchestrator.project.git import git
from fumehood.orchestrator.project.guard import Guard
from fumehood.orchestrator.project.writer import Writer
from fumehood.sandbox.settings import POLICY_FILE
from fumehood.tools.result import Failure, InvalidInput


def apply(changes: Changes, folder: Path | None, branch: str | None) -> None:
    if not (folder := folder or changes.origin):
        raise InvalidInput(
            "nothing was copied in, so name the folder with --to, or use `fumehood cp`"
        )
    if not folder.is_dir():
        raise InvalidInput(f"the folder {folder} is not here; name another with --to")
    deleted = {change.path for change in changes.files if not change.new}
    if stale := [c.path for c in changes.files if not _is_untouched(folder, c, deleted)]:
        more = f" and {len(stale) - 5} more" if len(stale) > 5 else ""
        raise Failure(
            f"Nothing was applied, because these changed in {folder} since it was copied in: "
            f"{', '.join(stale[:5])}{more}. `fumehood diff` gives a patch to merge by hand.",
            "tool_failed",
        )
    _refuse_unsafe(folder, changes.files)
    if branch:
        _commit(folder, changes.files, branch)
        return
    with Writer(folder) as writer:
        for change in changes.files:
            if not change.new:
                writer.delete(change.path)
            elif change.new.mode == LINK:
                writer.link(change.path, _target(change.new))
            else:
                with open(change.new.file, "rb") as source:
                    writer.file(change.path, source, change.new.mode == EXECUTABLE)
    for path in deleted:
        with contextlib.suppress(OSError):  # as git does, take emptied folders away too
            for parent in Path(path).parents[:-1]:
                (folder / parent).rmdir()


def _target(version: Version) -> str:
    return os.fsdecode(version.file.read_bytes())


def _is_untouched(folder: Path, change: Change, deleted: set[str]) -> bool:
    path = folder / change.path
    if any(str(parent) in deleted for parent in Path(change.path).parents):
        return True  # a file or a link gives way to a folder
    try:
        mode = path.lstat().st_mode
        if stat.S_ISDIR(mode):
            return not change.old  # the writer refuses a folder that still holds files
        if not change.old:
            return False
        if stat.S_ISLNK(mode):
            now = (LINK, hashlib.sha256(os.readlink(bytes(path))).hexdigest())
        elif stat.S_ISREG(mode):
            with open(path, "rb") as file:
                now = (
                    EXECUTABLE if mode & 0o100 else "100644",
                    hashlib.file_digest(file, "sha256").hexdigest(),
                )
        else:
            return False
    except FileNotFoundError:
        return not change.old
    except OSError:
        return False
    return now == (change.old.mode, change.old.digest)


def _refuse_unsafe(folder: Path, files: list[Change]) -> None:
    guard = Guard(folder)
    for change in files:
        link = _target(change.new) if change.new and change.new.mode == LINK else None
        reason = guard.objection(change.path, link)
        if change.new and Path(change.path).name.lower() == POLICY_FILE:
            reason = "the policy of later sandboxes"
        if reason:
            raise Failure(
                f"Nothing was applied, because of {change.path}: {reason}. If you want it, read "
                "`fumehood diff` and pass that to `git apply`.",
                "denied",
            )


def _commit(folder: Path, files: list[Change], branch: str) -> None:
    """The working files and the index stay as they are."""
    if git(folder, "rev-parse", "--is-inside-work-tree", ok=(0, 128)).strip() != b"true":
        raise InvalidInput(f"--branch needs a git repository, and {folder} is not in one")
    if not git(folder, "check-ref-format", "--branch", branch, ok=(0, 128)):
        raise InvalidInput(f"{branch!r} is not a valid branch name")
    prefix = git(folder, "rev-parse", "--show-prefix").rstrip(b"\n")
    head = git(folder, "rev-parse", "--verify", "--quiet", "HEAD", ok=(0, 1)).decode().strip()
    identity: dict[str, str] = {}
    if not git(folder, "var", "GIT_COMMITTER_IDENT", ok=(0, 128)):
        for role in ("AUTHOR", "COMMITTER"):
            identity |= {
                f"GIT_{role}_NAME": "fumehood",
                f"GIT_{role}_EMAIL": "fumehood@example.com",
            }
    with tempfile.TemporaryDirectory() as scratch:

        def run(*arguments: str, stdin: bytes = b"") -> str:
            variables = {"GIT_INDEX_FILE": f"{scratch}/index", **identity}
            return git(folder, *arguments, stdin=stdin, env=variables).decode().strip()

        def entry(path: str, version: Version | None) -> bytes:
            mode, blob = "0", "0" * len(tree)
            if version:
                filters = "--no-filters" if version.mode == LINK else f"--path={path}"
                mode, blob = version.mode, run("hash-object", "-w", filters, str(version.file))
            return f"{mode} {blob}\t".encode() + prefix + os.fsencode(path) + b"\0"

        run("read-tree", head or "--empty")
        tree = run("write-tree")
        # The user's own uncommitted edits go first, so that the last commit is the agent's alone.
        for side, message in (
            ("old", "Uncommitted work that went into fumehood"),
            ("new", "Apply changes from fumehood"),
        ):
            entries = (
                entry(c.path, getattr(c, side))
                for c in sorted(files, key=lambda c: bool(getattr(c, side)))
            )
            run("update-index", "-z", "--replace", "--index-info", stdin=b"".join(entries))
            before, tree = tree, run("write-tree")
            if tree != before or side == "new":
                head = run("commit-tree", tree, *(["-p", head] if head else []), "-m", message)
        run("branch", "--", branch, head)
