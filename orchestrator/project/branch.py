"""Commits a sandbox's changes to a new branch. The working files and the index stay as they are."""

import os
import tempfile
from pathlib import Path

from fumehood.orchestrator.project.changes import Comparison
from fumehood.orchestrator.project.git import git, is_repository, names
from fumehood.orchestrator.project.origin import Version, version_on_disk
from fumehood.sandbox.protocol import LINK
from fumehood.tools.result import Failure, InvalidInput

Tree = dict[str, Version | None]  # None deletes


def commit(folder: Path, changes: Comparison, branch: str) -> None:
    if not is_repository(folder):
        raise InvalidInput(f"--branch needs a git repository, and {folder} is not in one")
    if not git(folder, "check-ref-format", "--branch", branch, ok=(0, 128)):
        raise InvalidInput(f"{branch!r} is not a valid branch name")
    prefix = git(folder, "rev-parse", "--show-prefix").rstrip(b"\n")
    head = git(folder, "rev-parse", "--verify", "--quiet", "HEAD", ok=(0, 1)).decode().strip()
    identity: dict[str, str] = {}
    if not git(folder, "var", "GIT_COMMITTER_IDENT", ok=(0, 128)):
        for role in ("GIT_AUTHOR", "GIT_COMMITTER"):
            identity |= {f"{role}_NAME": "fumehood", f"{role}_EMAIL": "fumehood@example.com"}

    with tempfile.TemporaryDirectory() as scratch:
        variables = {"GIT_INDEX_FILE": f"{scratch}/index", **identity}

        def run(*arguments: str, stdin: bytes = b"") -> str:
            return os.fsdecode(git(folder, *arguments, stdin=stdin, env=variables)).strip("\n")

        def entry(path: str, version: Version | None) -> bytes:
            mode, blob = "0", "0" * len(tree)
            if version:
                file, filters = version.file, f"--path={path}"
                if version.mode == LINK:
                    filters = "--no-filters"
                data = os.readlink(bytes(file)) if file.is_symlink() else file.read_bytes()
                mode, blob = version.mode, run("hash-object", "-w", "--stdin", filters, stdin=data)
            return f"{mode} {blob}\t".encode() + prefix + os.fsencode(path) + b"\0"

        run("read-tree", head or "--empty")
        tree, listed = run("write-tree"), run("ls-files", "-z", "--stage").split("\0")
        modules = tuple(row.partition("\t")[2] + "/" for row in listed if row.startswith("160000"))
        if inside := [change.path for change in changes.files if change.path.startswith(modules)]:
            raise Failure(
                f"Nothing was applied: {inside[0]} is in a submodule, which a branch of this "
                "repository cannot change. Apply without --branch.",
                "tool_failed",
            )
        # The user's own uncommitted work goes first, so that the last commit is the agent's alone.
        differing = git(folder, "ls-files", "-z", "--modified", "--others", env=variables)
        before = _as_it_went_in(folder, changes, names(differing))
        before |= {change.path: change.old for change in changes.files}
        after = {change.path: change.new for change in changes.files}
        for files, message in (
            (before, "Uncommitted work that went into fumehood"),
            (after, "Apply changes from fumehood"),
        ):
            deletions_first = sorted(files.items(), key=lambda item: bool(item[1]))
            entries = b"".join(entry(*item) for item in deletions_first)
            run("update-index", "-z", "--replace", "--index-info", stdin=entries)
            last, tree = tree, run("write-tree")
            if tree != last or files is after:
                head = run("commit-tree", tree, *(["-p", head] if head else []), "-m", message)
        run("branch", "--", branch, head)


def _as_it_went_in(folder: Path, changes: Comparison, uncommitted: list[str]) -> Tree:
    found: Tree = {}
    versions = changes.went_in(uncommitted)
    for path in uncommitted:
        if went_in := versions.get(path):
            if went_in.matches(now := version_on_disk(folder / path)):
                found[path] = now
        elif changes.origin.is_whole and not os.path.lexists(folder / path):
            found[path] = None
    return found
