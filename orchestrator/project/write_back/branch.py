"""Commits a sandbox's changes to a branch. The working files and the index stay as they are.

The branch gets the user's uncommitted work that went in, then the agent's own commits, and last
what the agent has not committed. If it grows after a sync, it first merges the user's side in.
"""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from fumehood.orchestrator.project.diff.comparison import Change, Comparison
from fumehood.orchestrator.project.diff.merging import Conflict, content, listed, merge
from fumehood.orchestrator.project.git.command import git, is_repository, names
from fumehood.orchestrator.project.versions import Version, digest_of, version_on_disk
from fumehood.orchestrator.project.write_back import commits
from fumehood.sandbox.contract.protocol import LINK
from fumehood.tools.result import Failure, InvalidInput, Json

Blob = tuple[str, str] | None  # a mode and an id; None stands for a file's absence


class _Builder:
    """Makes commits from an index of its own. No ref moves until the last one is made."""

    def __init__(self, folder: Path, spool: Path, tip: str) -> None:
        self._folder, self._spool, self.tip = folder, spool, tip
        self._prefix = git(folder, "rev-parse", "--show-prefix").rstrip(b"\n")
        self.variables = {"GIT_INDEX_FILE": f"{tempfile.mkdtemp(dir=spool)}/index"}
        if not git(folder, "var", "GIT_COMMITTER_IDENT", ok=(0, 128)):
            for role in ("GIT_AUTHOR", "GIT_COMMITTER"):
                self.variables[f"{role}_NAME"] = "fumehood"
                self.variables[f"{role}_EMAIL"] = "fumehood@example.com"
        self.run("read-tree", tip or "--empty")
        self._tree = self.run("write-tree")
        rows = (row.split("\t", 1) for row in names(self._git("ls-files", "-z", "--stage")))
        self.files: dict[str, Blob] = {path: (m.split()[0], m.split()[1]) for m, path in rows}
        self.modules = tuple(f"{p}/" for p, b in self.files.items() if b and b[0] == "160000")

    def _git(self, *arguments: str, stdin: bytes = b"", **more: str) -> bytes:
        return git(self._folder, *arguments, stdin=stdin, env=self.variables | more)

    def run(self, *arguments: str, stdin: bytes = b"", **more: str) -> str:
        return os.fsdecode(self._git(*arguments, stdin=stdin, **more)).strip("\n")

    def blob(self, path: str, version: Version | None) -> Blob:
        if not version:
            return None
        filters = "--no-filters" if version.mode == LINK else f"--path={path}"
        return version.mode, self.run(
            "hash-object", "-w", "--stdin", filters, stdin=content(version)
        )

    def version(self, blob: Blob) -> Version | None:
        if not blob:
            return None
        (copy := self._spool / blob[1]).write_bytes(self._git("cat-file", "blob", blob[1]))
        return Version(blob[0], digest_of(copy), copy)

    def merge(self, path: str, before: Blob, after: Blob, now: Blob) -> Blob:
        """`now`, with the change from `before` to `after`. Raises `Conflict`."""
        if now in (before, after):
            return after
        versions = [self.version(blob) for blob in (before, after, now)]
        return self.blob(path, merge(versions[0], versions[1], versions[2], self._spool))

    def commit(
        self, files: Mapping[str, Blob], message: str, other_parent: str = "", **author: str
    ) -> None:
        """Unless it would change nothing, and is no merge."""
        entries = b"".join(
            "{} {}\t".format(*blob or ("0", "0" * len(self._tree))).encode()
            + self._prefix
            + os.fsencode(path)
            + b"\0"
            for path, blob in sorted(files.items(), key=lambda item: bool(item[1]))
        )
        self.run("update-index", "-z", "--replace", "--index-info", stdin=entries)
        self.files |= files
        last, self._tree = self._tree, self.run("write-tree")
        if self._tree != last or other_parent:
            parent = [word for tip in (self.tip, other_parent) if tip for word in ("-p", tip)]
            self.tip = self.run(
                "commit-tree", self._tree, *parent, stdin=f"{message}\n".encode(), **author
            )


def commit(
    folder: Path,
    changes: Comparison,
    branch: str,
    objection: Callable[[Change], str | None],
    squash: bool,
) -> list[Change]:
    """Returns the files that differ from what the branch had. Raises `Failure`."""
    target, ref = f"{folder.resolve()}\0{branch}", f"refs/heads/{branch}"
    record = changes.snapshot.applied_to(target)
    existing = _existing(folder, branch, is_ours=bool(record))
    went_in = _resolved(folder, changes.origin.head)
    users = _Builder(folder, changes.spool, went_in or _resolved(folder, "HEAD"))
    as_committed, inputs = dict(users.files), functools.partial(changes.as_last_copied, folder)
    _commit_uncommitted(users, folder, changes, inputs, is_exact=bool(went_in))
    record = record if existing and record else {"files": {}, "commits": [], "users": users.tip}
    builder = _Builder(folder, changes.spool, existing or users.tip)
    started, start = builder.tip, dict(builder.files)
    last: dict[str, Blob] = {p: b and (b[0], b[1]) for p, b in record["files"].items()}
    if went_in and _resolved(folder, record["users"]) not in ("", users.tip):
        earlier = _Builder(folder, changes.spool, record["users"])
        if _follow_the_user(builder, earlier, users, last):
            record["users"] = users.tip
    steps = [] if squash else _agents_commits(builder, changes, record)
    paths = {*last, *changes.ever_applied(folder), *(path for step in steps for path in step.files)}
    final = changes.including(paths)
    given = inputs(final.keys() - last.keys())
    last |= {path: builder.blob(path, given.get(path)) for path in final.keys() - last.keys()}
    _replay(builder, final, steps, last, as_committed, objection)
    if builder.tip != started:
        builder.run("update-ref", "-m", "fumehood apply", ref, builder.tip, existing)
        record |= {"files": last, "commits": [*record["commits"], *(step.id for step in steps)]}
        changes.snapshot.set_applied(target, record)
    return [
        Change(path, builder.version(start.get(path)), builder.version(blob), folder)
        for path, blob in sorted(builder.files.items())
        if blob != start.get(path)
    ]


def _resolved(folder: Path, name: str) -> str:
    asked = ("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
    return git(folder, *asked, ok=(0, 1, 128)).decode().strip() if name else ""


def _existing(folder: Path, branch: str, is_ours: bool) -> str:
    """The branch's last commit, or nothing if it is new."""
    if not is_repository(folder):
        raise InvalidInput(f"--branch needs a git repository, and {folder} is not in one")
    if git(folder, "check-ref-format", "--branch", branch, ok=(0, 128)).decode().strip() != branch:
        raise InvalidInput(f"{branch!r} is not a valid branch name")
    tip = _resolved(folder, f"refs/heads/{branch}")
    if tip and not is_ours:
        raise Failure(
            f"The branch {branch} exists, and this sandbox did not make it.", "tool_failed"
        )
    if f"branch refs/heads/{branch}".encode() in git(
        folder, "worktree", "list", "--porcelain"
    ).split(b"\n"):
        raise Failure(
            f"The branch {branch} is checked out, so its files would fall behind. Leave it first.",
            "tool_failed",
        )
    return tip


def _commit_uncommitted(
    builder: _Builder,
    folder: Path,
    changes: Comparison,
    inputs: Callable[[set[str]], dict[str, Version]],
    is_exact: bool,
) -> None:
    """Unless the branch starts at the very commit that went in, only what is still so counts."""
    listing = ("ls-files", "-z", "--modified", "--others", "--exclude-standard")
    paths = {*names(git(folder, *listing, env=builder.variables)), *(c.path for c in changes.files)}
    versions, files = inputs(paths), {}
    for path in paths:
        if path.startswith(builder.modules) or f"{path}/".startswith(builder.modules):
            continue
        if went_in := versions.get(path):
            if is_exact or went_in.matches(version_on_disk(folder / path)):
                files[path] = builder.blob(path, went_in)
        elif changes.origin.is_whole and not os.path.lexists(folder / path):
            files[path] = None
    builder.commit(files, "Uncommitted work that went into fumehood")


def _agents_commits(builder: _Builder, changes: Comparison, record: Json) -> list[commits.Commit]:
    def known(line: list[str]) -> set[str]:
        rows = builder.run(
            "cat-file", "--batch-check", stdin="".join(f"{c}\n" for c in line).encode()
        )
        return {
            *record["commits"],
            *(row.split()[0] for row in rows.split("\n") if " commit " in row),
        }

    return commits.read(changes.snapshot, known, bool(changes.origin.prefix), changes.spool)


def _follow_the_user(
    builder: _Builder, old: _Builder, new: _Builder, last: dict[str, Blob]
) -> bool:
    """Merge in all that a sync has brought since the branch last grew. False if that is nothing."""
    files, obstacles = {}, {}
    for path in old.files.keys() | new.files.keys():
        if (was := old.files.get(path)) == (now := new.files.get(path)):
            continue
        before = last.get(path, was)
        with contextlib.suppress(Conflict):  # then the user has made the agent's lines their own
            now = builder.merge(path, was, now, before)
        try:
            files[path] = builder.merge(path, before, now, builder.files.get(path))
        except Conflict as conflict:
            obstacles[path] = conflict
        if path in last:
            last[path] = now
    if obstacles:
        raise Failure(f"Nothing was applied, because of {listed(obstacles)}.", "tool_failed")
    if files:
        builder.commit(files, "Merge your edits that went into fumehood", other_parent=new.tip)
    return bool(files)


def _replay(
    builder: _Builder,
    final: dict[str, Change],
    steps: list[commits.Commit],
    last: dict[str, Blob],
    as_committed: dict[str, Blob],
    objection: Callable[[Change], str | None],
) -> None:
    """`last` has each file as the branch would, without other people's commits. It is updated."""

    def wanted(path: str, step: commits.Commit | None) -> Blob:
        if not step:
            return builder.blob(path, final[path].new)
        old, new = (builder.blob(path, version) for version in step.files[path])
        try:
            return builder.merge(path, old, new, last[path])
        except Conflict:  # with the user's uncommitted work, or else with later work, which stands
            return new if old == as_committed.get(path) else last[path]

    for step in (*steps, None):
        files, obstacles = {}, {}
        for path in step.files if step else final:
            try:
                if not (change := final.get(path)):
                    raise Conflict("it can never be applied")
                if (before := last[path]) == (after := wanted(path, step)):
                    continue
                if path.startswith(builder.modules):
                    raise Conflict(
                        "it is in a submodule, which a branch of this repository cannot change"
                    )
                version = builder.version(after) if step else change.new
                if why := objection(Change(path, change.old, version, change.source)):
                    raise Conflict(why)
                files[path] = builder.merge(path, before, after, builder.files.get(path))
                last[path] = after
            except Conflict as conflict:
                obstacles[path] = conflict
        if obstacles:
            way_out = " Add --squash to do without the agent's commits." * bool(step)
            raise Failure(
                f"Nothing was applied, because of {listed(obstacles)}.{way_out}", "tool_failed"
            )
        if step:
            author = {"NAME": step.name, "EMAIL": step.email, "DATE": f"@{step.date}"}
            builder.commit(files, step.message, **{f"GIT_AUTHOR_{k}": v for k, v in author.items()})
        else:
            builder.commit(files, "Apply changes from fumehood")
