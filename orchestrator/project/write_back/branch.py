"""Commits a sandbox's changes to a branch. The working files and the index stay as they are.

The branch gets the user's uncommitted work that went in, then the agent's own commits, and last
what the agent has not committed. If it grows after a sync, it first merges the user's side in.
"""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from fumehood.orchestrator.api.interface import SandboxApi
from fumehood.orchestrator.project.diff import applied, lost_edits
from fumehood.orchestrator.project.diff.comparison import Change, Comparison
from fumehood.orchestrator.project.diff.merging import (
    Conflict,
    Merger,
    content_of,
    describe_conflicts,
)
from fumehood.orchestrator.project.git import repository
from fumehood.orchestrator.project.git.command import (
    ask,
    commit_id,
    git,
    is_repository,
    split_names,
)
from fumehood.orchestrator.project.versions import Version, digest_of, version_on_disk
from fumehood.orchestrator.project.write_back import commits, undo_records
from fumehood.orchestrator.project.write_back.undo_records import ApplyRecord
from fumehood.sandbox.contract.protocol import LINK, PLAIN
from fumehood.tools.result import Failure, InvalidInput, Json

# A blob is a file in git, as its mode and its object id. None stands for the file's absence.
Blob = tuple[str, str] | None

_SUBMODULE_MODE = "160000"


class _CommitBuilder:
    """Makes commits from an index of its own. No ref moves until the last one is made."""

    def __init__(self, folder: Path, spool: Path, tip: str) -> None:
        """Start from the commit `tip` in a folder's repository, or from nothing if `tip` is "".

        The index, and copies of blobs, are kept below `spool`.
        """
        self._folder = folder
        self._spool = spool
        # This is the latest commit, which the next one gets as its parent.
        self.tip = tip
        self._prefix = git(folder, "rev-parse", "--show-prefix").rstrip(b"\n")
        self.variables = {"GIT_INDEX_FILE": f"{tempfile.mkdtemp(dir=spool)}/index"}
        if not git(folder, "var", "GIT_COMMITTER_IDENT", ok=(0, 128)):
            for role in ("GIT_AUTHOR", "GIT_COMMITTER"):
                self.variables[f"{role}_NAME"] = "fumehood"
                self.variables[f"{role}_EMAIL"] = "fumehood@example.com"
        self._signs = ask(folder, "config", "--type=bool", "--get", "commit.gpgSign") == "true"
        self._trusts_modes = (
            ask(folder, "config", "--type=bool", "--get", "core.fileMode") != "false"
        )
        self.run("read-tree", tip or "--empty")
        self._tree = self.run("write-tree", "--missing-ok")
        # These are the files of `tip` that lie below the folder, by their path from there.
        self.files: dict[str, Blob] = {}
        for row in split_names(self._git("ls-files", "-z", "--stage")):
            fields, path = row.split("\t", 1)
            mode, object_id, _ = fields.split()
            self.files[path] = (mode, object_id)
        self.submodules = tuple(
            f"{path}/" for path, blob in self.files.items() if blob and blob[0] == _SUBMODULE_MODE
        )

    def _git(self, *arguments: str, stdin: bytes = b"", **variables: str) -> bytes:
        """Run git on this builder's index, with more environment variables. Return its output."""
        return git(self._folder, *arguments, stdin=stdin, env=self.variables | variables)

    def run(self, *arguments: str, stdin: bytes = b"", **variables: str) -> str:
        """Run git on this builder's index, and return its output as text without outer newlines."""
        return os.fsdecode(self._git(*arguments, stdin=stdin, **variables)).strip("\n")

    def store_blob(self, path: str, version: Version | None) -> Blob:
        """Store a version in the repository, through the filters for `path`, and return its blob.

        Returns None if the file is absent.
        """
        if not version:
            return None
        filters = "--no-filters" if version.mode == LINK else f"--path={path}"
        object_id = self.run("hash-object", "-w", "--stdin", filters, stdin=content_of(version))
        if self._trusts_modes or version.mode == LINK:
            return version.mode, object_id
        # On such a disk the modes mean nothing, so a file keeps the one that it has in git.
        mode, _ = self.files.get(path) or (PLAIN, "")
        return PLAIN if mode == LINK else mode, object_id

    def read_blob(self, blob: Blob) -> Version | None:
        """Copy a blob to a local file, and return it as a version. None stays None."""
        if not blob:
            return None
        mode, object_id = blob
        copy = self._spool / object_id
        copy.write_bytes(self._git("cat-file", "blob", object_id))
        return Version(mode, digest_of(copy), copy)

    def merge(self, path: str, before: Blob, after: Blob, now: Blob) -> Blob:
        """Return the blob `now` with the change from `before` to `after` merged into it.

        Raises `Conflict` if `now` has a change of its own that clashes.
        """
        if now in (before, after):
            return after
        versions = map(self.read_blob, (before, after, now))
        merged = Merger(self._folder, self._spool).merge(path, *versions)
        return self.store_blob(path, merged)

    def commit(
        self, files: Mapping[str, Blob], message: str, other_parent: str = "", **author: str
    ) -> None:
        """Commit changed files on top of `tip`, and make the new commit the tip.

        A file whose blob is None is deleted. `other_parent` makes the commit a merge, and any other
        commit is skipped if it would change nothing. `author` has git's GIT_AUTHOR_ variables.
        """
        deletions_first = sorted(files.items(), key=lambda item: item[1] is not None)
        entries = b"".join(self._index_entry(path, blob) for path, blob in deletions_first)
        self.run("update-index", "-z", "--replace", "--index-info", stdin=entries)
        self.files |= files
        previous_tree = self._tree
        self._tree = self.run("write-tree", "--missing-ok")
        if self._tree == previous_tree and not other_parent:
            return
        options = ["--gpg-sign"] if self._signs else []
        for parent in (self.tip, other_parent):
            if parent:
                options += ["-p", parent]
        self.tip = self.run(
            "commit-tree", self._tree, *options, stdin=f"{message}\n".encode(), **author
        )

    def is_behind(self, other: "_CommitBuilder") -> bool:
        """Return whether this builder's tip is in the history of another's."""
        return ask(self._folder, "merge-base", self.tip, other.tip) == self.tip

    def move_to(self, other: "_CommitBuilder") -> None:
        """Go on from another builder's tip, and with its files."""
        self.tip = other.tip
        self.files = dict(other.files)
        self.run("read-tree", other.tip)
        self._tree = self.run("write-tree", "--missing-ok")

    def _index_entry(self, path: str, blob: Blob) -> bytes:
        """Return the entry for `git update-index --index-info` that sets a path, or deletes it."""
        null_id = "0" * len(self._tree)
        mode, object_id = blob or ("0", null_id)
        return f"{mode} {object_id}\t".encode() + self._prefix + os.fsencode(path) + b"\0"


def target_name(folder: Path, branch: str) -> str:
    """Return the name under which a sandbox records what a folder's branch has been given."""
    return f"{folder.resolve()}\0{branch}"


def commit(
    sandboxes: SandboxApi,
    folder: Path,
    changes: Comparison,
    branch: str,
    objection: Callable[[Change], str | None],
    squash: bool,
) -> list[Change]:
    """Commit a sandbox's changes to a branch of a folder's repository: all of them, or none.

    The branch must be new, or one that this sandbox made. The agent's own commits are kept unless
    `squash` is set. Returns the files that differ from what the branch had. Raises `Failure` at a
    conflict, or if `objection` gives a reason against a change.
    """
    target = target_name(folder, branch)
    record = changes.snapshot.applied_to(target)
    old_tip = _checked_branch_tip(folder, branch, is_ours=bool(record))

    # The user's side is the commit that went in, with the uncommitted work that went in on top.
    input_commit = commit_id(folder, changes.origin.head)
    users = _CommitBuilder(folder, changes.spool, input_commit or commit_id(folder, "HEAD"))
    as_committed = dict(users.files)
    _commit_uncommitted(users, folder, changes, is_at_input_commit=bool(input_commit))

    # The record has the blobs that the branch was last given, the ids of the agent's commits that
    # it has, and the commit of the user's side that it builds on.
    if not (old_tip and record):
        record = {"files": {}, "commits": [], "users": users.tip}
    builder = _CommitBuilder(folder, changes.spool, old_tip or users.tip)
    start_tip = builder.tip
    start_files = dict(builder.files)
    last_given: dict[str, Blob] = {
        path: (blob[0], blob[1]) if blob else None for path, blob in record["files"].items()
    }
    if input_commit and commit_id(folder, record["users"]) not in ("", users.tip):
        earlier_users = _CommitBuilder(folder, changes.spool, record["users"])
        if _merge_users_edits(builder, earlier_users, users, last_given):
            record["users"] = users.tip

    agent_commits = [] if squash else _agents_commits(sandboxes, builder, changes, record)
    paths = {*last_given, *changes.applied_paths(folder)}
    for agent_commit in agent_commits:
        paths.update(agent_commit.files)
    final = changes.files_including(paths)
    # A file that the branch has never been given starts from the version that went in.
    never_given = final.keys() - last_given.keys()
    went_in = _users_versions(users, as_committed, folder, changes, never_given)
    for path in never_given:
        is_only_in_sandbox = final[path].was_generated and not builder.files.get(path)
        last_given[path] = (
            None if is_only_in_sandbox else builder.store_blob(path, went_in.get(path))
        )
    _replay(builder, final, agent_commits, last_given, as_committed, objection)

    if builder.tip != start_tip:
        _move_branch(folder, changes, branch, old_tip, builder.tip)
        new_ids = [agent_commit.id for agent_commit in agent_commits]
        record |= {"files": last_given, "commits": [*record["commits"], *new_ids]}
        changes.snapshot.set_applied(target, record)
        given = {path: applied.Shared(change.old, change.new) for path, change in final.items()}
        applied.save_for_branch(changes.snapshot, folder, given, builder.tip)
    return [
        Change(path, builder.read_blob(start_files.get(path)), builder.read_blob(blob), folder)
        for path, blob in sorted(builder.files.items())
        if blob != start_files.get(path)
    ]


def _move_branch(folder: Path, changes: Comparison, branch: str, old_tip: str, tip: str) -> None:
    """Move a branch from `old_tip`, or make it if that is "", and keep how to undo that."""
    snapshot = changes.snapshot
    record = ApplyRecord(
        sandbox=snapshot.sandbox,
        identity=snapshot.identity,
        folder=str(folder.resolve()),
        given_before=snapshot.applied_to(target_name(folder, branch)),
        branch=branch,
        old_tip=old_tip,
        new_tip=tip,
    )
    kept = undo_records.keep(record, [])
    # git moves a ref in one step, so this apply is never half done.
    kept.mark(is_finished=True)
    try:
        git(folder, "update-ref", "-m", "fumehood apply", f"refs/heads/{branch}", tip, old_tip)
    except Failure:
        kept.delete()
        raise


def _checked_branch_tip(folder: Path, branch: str, is_ours: bool) -> str:
    """Check that a branch may be written, and return its last commit, or "" if it is new.

    `is_ours` says that this sandbox made the branch. Raises `InvalidInput` if there is no
    repository or the name is invalid, and `Failure` if the branch is someone else's or is checked
    out.
    """
    if not is_repository(folder):
        raise InvalidInput(f"--branch needs a git repository, and {folder} is not in one")
    if git(folder, "check-ref-format", "--branch", branch, ok=(0, 128)).decode().strip() != branch:
        raise InvalidInput(f"{branch!r} is not a valid branch name")
    tip = commit_id(folder, f"refs/heads/{branch}")
    if tip and not is_ours:
        raise Failure(
            f"The branch {branch} exists, and this sandbox did not make it.", "tool_failed"
        )
    refuse_if_checked_out(folder, branch)
    return tip


def refuse_if_checked_out(folder: Path, branch: str) -> None:
    """Raise `Failure` if a work tree of a folder's repository is on a branch."""
    worktree_lines = git(folder, "worktree", "list", "--porcelain").split(b"\n")
    if f"branch refs/heads/{branch}".encode() in worktree_lines:
        raise Failure(
            f"The branch {branch} is checked out, so its files would fall behind. Leave it first.",
            "tool_failed",
        )


def _commit_uncommitted(
    builder: _CommitBuilder, folder: Path, changes: Comparison, is_at_input_commit: bool
) -> None:
    """Commit the user's uncommitted work that went into the sandbox, if there was any.

    `is_at_input_commit` says that the builder starts at the very commit that went in. If it does
    not, a file counts only if the folder still has it as it went in.
    """
    listing = ("ls-files", "-z", "--modified", "--others", "--exclude-standard")
    paths = set(split_names(git(folder, *listing, env=builder.variables)))
    paths.update(change.path for change in changes.files)
    # What a sparse checkout has left off the disk was not deleted.
    paths -= repository.outside_sparse_checkout(folder)
    versions = _users_versions(builder, builder.files, folder, changes, paths)
    files = {}
    for path in paths:
        if f"{path}/".startswith(builder.submodules):
            continue
        if went_in := versions.get(path):
            if is_at_input_commit or went_in.matches(version_on_disk(folder / path)):
                files[path] = builder.store_blob(path, went_in)
        elif changes.origin.is_whole and not os.path.lexists(folder / path):
            files[path] = None
    builder.commit(files, "Uncommitted work that went into fumehood")


def _users_versions(
    builder: _CommitBuilder,
    as_committed: Mapping[str, Blob],
    folder: Path,
    changes: Comparison,
    paths: set[str],
) -> dict[str, Version]:
    """Return the user's own version of each path that has one, as of the folder's last copy.

    Applied work in a file counts as theirs only if some of it is in the file `as_committed`.
    """
    versions = changes.as_last_copied(folder, paths)
    applied_paths = paths.intersection(changes.applied_paths(folder))
    bases = changes.snapshot.went_in(applied_paths, changes.spool)
    for path in applied_paths:
        sides = (bases.get(path), versions.get(path), builder.read_blob(as_committed.get(path)))
        base, copied, committed = (lost_edits.bytes_of(side) or b"" for side in sides)
        if lost_edits.without_edit(base, copied, committed) == committed:
            versions.pop(path, None)
            versions |= {path: bases[path]} if path in bases else {}
    return versions


def _agents_commits(
    sandboxes: SandboxApi, builder: _CommitBuilder, changes: Comparison, record: Json
) -> list[commits.Commit]:
    """Return the agent's commits that neither the repository nor the branch's `record` has.

    The oldest comes first. Raises `Failure` if they cannot be read.
    """

    def find_known(ids: list[str]) -> set[str]:
        """Return those of the ids that the user's repository has, and all ids applied before."""
        asked = "".join(f"{each}\n" for each in ids).encode()
        rows = builder.run("cat-file", "--batch-check", stdin=asked).split("\n")
        in_repository = {row.split()[0] for row in rows if " commit " in row}
        return {*record["commits"], *in_repository}

    has_stand_in_root = bool(changes.origin.prefix)
    return commits.read_new_commits(
        sandboxes, changes.snapshot, find_known, has_stand_in_root, changes.spool
    )


def _merge_users_edits(
    builder: _CommitBuilder, old: _CommitBuilder, new: _CommitBuilder, last_given: dict[str, Blob]
) -> bool:
    """Add a merge commit with the user's edits that a sync has brought since the branch last grew.

    `old` and `new` are the user's side then and now. `last_given` has the blobs that the branch was
    last given, and is updated. Returns False if there are no edits. Raises `Failure` at a conflict.
    """
    files = {}
    obstacles = {}
    for path in old.files.keys() | new.files.keys():
        users_old = old.files.get(path)
        users_new = new.files.get(path)
        if users_old == users_new:
            continue
        before = last_given.get(path, users_old)
        try:
            after = builder.merge(path, users_old, users_new, before)
        except Conflict:
            # The user has edited lines that came from the agent, and so made them their own.
            after = users_new
        try:
            files[path] = builder.merge(path, before, after, builder.files.get(path))
        except Conflict as conflict:
            obstacles[path] = conflict
        if path in last_given:
            last_given[path] = after
    if obstacles:
        raise Failure(
            f"Nothing was applied, because of {describe_conflicts(obstacles)}.", "tool_failed"
        )
    if builder.is_behind(new):
        builder.move_to(new)  # The user has merged the branch, so there is nothing to merge.
    elif files:
        builder.commit(files, "Merge your edits that went into fumehood", other_parent=new.tip)
    return bool(files)


def _replay(
    builder: _CommitBuilder,
    final: dict[str, Change],
    agent_commits: list[commits.Commit],
    last_given: dict[str, Blob],
    as_committed: dict[str, Blob],
    objection: Callable[[Change], str | None],
) -> None:
    """Repeat each of the agent's commits on the branch, and then commit its uncommitted work.

    `final` has each file as the sandbox has it now, and `as_committed` as the user had committed
    it. `last_given` has each file as the branch would without other people's commits, and is
    updated. Raises `Failure` at a conflict, or if `objection` gives a reason against a change.
    """

    def wanted_blob(path: str, agent_commit: commits.Commit | None) -> Blob:
        """Return what a file should be after one of the agent's commits, or at the end for None."""
        if not agent_commit:
            return builder.store_blob(path, final[path].new)
        old, new = (builder.store_blob(path, version) for version in agent_commit.files[path])
        try:
            return builder.merge(path, old, new, last_given[path])
        except Conflict:
            # The commit wins over the user's uncommitted work. Any other clash is with later work,
            # which stands.
            return new if old == as_committed.get(path) else last_given[path]

    def files_to_commit(agent_commit: commits.Commit | None) -> dict[str, Blob]:
        """Return the changed blobs for one of the agent's commits, or for the last commit if None.

        The last commit has the agent's uncommitted work. Updates `last_given`. Raises `Failure` if
        a file conflicts or must not be written.
        """
        files = {}
        obstacles = {}
        paths = agent_commit.files if agent_commit else final
        for path in paths:
            try:
                change = final.get(path)
                if not change:
                    raise Conflict("it can never be applied")
                before = last_given[path]
                after = wanted_blob(path, agent_commit)
                if before == after:
                    continue
                if path.startswith(builder.submodules):
                    raise Conflict(
                        "it is in a submodule, which a branch of this repository cannot change"
                    )
                version = builder.read_blob(after) if agent_commit else change.new
                if why := objection(Change(path, change.old, version, change.source)):
                    raise Conflict(why)
                files[path] = builder.merge(path, before, after, builder.files.get(path))
                last_given[path] = after
            except Conflict as conflict:
                obstacles[path] = conflict
        if obstacles:
            message = f"Nothing was applied, because of {describe_conflicts(obstacles)}."
            if agent_commit:
                message += " Add --squash to do without the agent's commits."
            raise Failure(message, "tool_failed")
        return files

    for agent_commit in agent_commits:
        builder.commit(
            files_to_commit(agent_commit),
            agent_commit.message,
            GIT_AUTHOR_NAME=agent_commit.name,
            GIT_AUTHOR_EMAIL=agent_commit.email,
            GIT_AUTHOR_DATE=f"@{agent_commit.date}",
        )
    builder.commit(files_to_commit(None), "Apply changes from fumehood")
