"""Has the sandbox's own git take the user's new commits, and carries the agent's over onto them.

A sync has already merged the working files, so only objects, refs and the index change here. Each
sync that had news of the repository has left in `wire.INCOMING_COMMITS` any new objects, and the
JSON of the user's repository as it was before and after. They stay until they have been taken.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import tempfile
from typing import Any

from fumehood.sandbox.guest import wire

# While .git has one of these, git is in the middle of something that counts on HEAD.
_UNFINISHED = "MERGE_HEAD CHERRY_PICK_HEAD REVERT_HEAD BISECT_LOG rebase-merge rebase-apply"
_MAX_CARRIED = 500
_REASON = "fumehood sync"
# A commit that has been carried over names its first id in a header with this name.
_FIRST_ID_HEADER = b"fumehood-was"


class GitFailed(Exception):
    """git has failed. The message is the last line of its complaint."""


def _git(*arguments: str, stdin: Any = b"", may_fail: bool = False, **variables: str) -> bytes:
    """Run git on the workspace's repository, and return its output. Raises `GitFailed`.

    `stdin` is bytes or an open file. If git `may_fail`, a failure gives b"".
    """
    env = {**os.environ, "GIT_DIR": os.path.abspath(".git"), "GIT_WORK_TREE": os.getcwd()}
    env.update(variables, GIT_LITERAL_PATHSPECS="1", GIT_NO_LAZY_FETCH="1")
    source = {"input": stdin} if isinstance(stdin, bytes) else {"stdin": stdin}
    command = ["git", "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=", *arguments]
    done = subprocess.run(command, capture_output=True, env=env, cwd=env["GIT_WORK_TREE"], **source)
    if done.returncode and not may_fail:
        raise GitFailed(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return b"" if done.returncode else bytes(done.stdout)


def _ask(*arguments: str) -> str:
    """Return git's answer to a question as text, or "" if it has none."""
    return os.fsdecode(_git(*arguments, may_fail=True)).strip()


def _lines(items: Any) -> bytes:
    """Return each of some texts on a line of its own."""
    return b"".join(os.fsencode(item) + b"\n" for item in items)


def take_incoming() -> str:
    """Take all the commits that wait. Return a sentence on what came of that, or ""."""
    folder = wire.INCOMING_COMMITS
    stems = sorted(name[: -len(".json")] for name in os.listdir(folder) if name.endswith(".json"))
    if not stems or not shutil.which("git"):
        return ""
    if any(os.path.lexists(f".git/{name}") for name in (*_UNFINISHED.split(), "index.lock")):
        return "git is in the middle of something there, so the new commits wait for a later sync."
    try:
        moves = [_unpack(f"{folder}/{stem}") for stem in stems]
        return _Carry(moves[0]["old"], moves[-1]["new"]).run()
    except GitFailed as error:
        return f"The new commits could not be brought in as commits, as git failed: {error}"
    finally:
        shutil.rmtree(folder)


def _unpack(stem: str) -> dict[str, Any]:
    """Add one sync's objects to the repository, and return the JSON that came with them."""
    with open(f"{stem}.json") as file:
        move: dict[str, Any] = json.load(file)
    if move["shallow"]:
        with open(".git/shallow", "w") as shallow:
            shallow.write(move["shallow"])
    if os.path.exists(f"{stem}.pack"):
        with open(f"{stem}.pack", "rb") as pack:
            _git("index-pack", "--stdin", stdin=pack)
    if made_up := move["new"]["made_up_commit"]:
        _git("hash-object", "-t", "commit", "-w", "--stdin", stdin=made_up.encode())
    return move


class _Carry:
    """Moves the sandbox's refs from the user's `old` repository to their `new` one."""

    def __init__(self, old: dict[str, Any], new: dict[str, Any]) -> None:
        """Note how the sandbox's repository stands. `old` and `new` are each a `GitPosition`."""
        self._old = old
        self._new = new
        self._head = _ask("rev-parse", "--verify", "--quiet", "HEAD")
        self._branch = _ask("symbolic-ref", "--quiet", "HEAD")
        listing = _ask("for-each-ref", "--format=%(refname) %(objectname) %(symref)")
        rows = (line.split() for line in listing.split("\n"))
        self._refs = {row[0]: row[1] for row in rows if len(row) == 2}
        if new["made_up_commit"] and not old["head"] and self._head:
            old["head"] = _ask("rev-list", "--max-parents=0", "-1", "HEAD")
        users = {old["head"], new["head"], *old["refs"].values(), *new["refs"].values()}
        self._not_the_users = _lines(f"^{commit}" for commit in users if commit)
        self._carried_count = 0
        # These sentences tell what became of commits of the agent's that were not carried over.
        self._remarks: list[str] = []

    def run(self) -> str:
        """Move HEAD and the other refs, renew the index, and return a sentence on that, or ""."""
        old, new = self._old, self._new
        follows_user = self._branch == old["branch"]
        branch = new["branch"] if follows_user else self._branch
        tip = self._head
        if new["head"] != old["head"] and new["head"]:
            _git("cat-file", "-e", new["head"] + "^{tree}")
            tip = self._carried(self._head, old["head"], new["head"], follows_user) or self._head
        staged_by_agent = self._agents_staged_entries()
        self._move_other_refs(skipped=branch)
        if branch != self._branch or tip != self._head:
            self._move_head(branch, tip)
        if tip != self._head or old["staged"] != new["staged"]:
            self._renew_index(tip, staged_by_agent)
        if tip == self._head:
            if old["refs"] != new["refs"] or branch != self._branch:
                self._remarks.insert(0, "In the sandbox, the user's branches are up to date.")
            return " ".join(self._remarks)
        where = branch.rpartition("refs/heads/")[2] or "HEAD"
        note = f"In the sandbox, {where} now builds on the user's commit {new['head'][:10]}."
        if self._carried_count:
            note += f" The agent's own commits ({self._carried_count}) were carried over onto it."
        return " ".join([note, *self._remarks])

    def _own_commits(self, tip: str) -> list[list[str]]:
        """Return the agent's commits up to `tip`, oldest first, each as its id and its parents'."""
        options = ("--first-parent", "--reverse", "--parents", "--ignore-missing", "--stdin")
        listing = _git("rev-list", *options, stdin=_lines([tip]) + self._not_the_users).decode()
        return [line.split() for line in listing.splitlines()]

    def _carried(self, tip: str, old_base: str, new_base: str, is_users_branch: bool) -> str:
        """Repeat on `new_base` the agent's commits up to `tip`, and return the last, or the base.

        Returns "" if they do not build on `old_base`. On the user's own branch they count as doing
        so even after an amend or a reset. A commit that would change nothing is dropped.
        """
        if not tip:
            return new_base
        own = self._own_commits(tip)
        fork = "".join(own[0][1:2]) if own else tip
        if (fork != old_base and not is_users_branch) or len(own) > _MAX_CARRIED:
            return ""
        onto = new_base
        before = old_base or _ask("mktree")
        for commit, *parents in own:
            tree = _merged_tree(before, onto, commit)
            was_empty = _tree_of(before) == _tree_of(commit)
            if was_empty or tree != _tree_of(onto):
                onto = _copy_commit(commit, tree, [onto, *parents[1:]])
                self._carried_count += 1
            else:
                self._remarks.append(f"Its commit {commit[:10]} had nothing left to add.")
            before = commit
        return onto

    def _move_other_refs(self, skipped: str) -> None:
        """Give each ref but `skipped` the user's new value. The agent's commits on it are kept."""
        old_refs, new_refs = self._old["refs"], self._new["refs"]
        updates = []
        for name in sorted({*old_refs, *new_refs}):
            before, after, own = old_refs.get(name), new_refs.get(name), self._refs.get(name)
            # The agent's commits on the branch that was checked out go along with HEAD.
            is_left = name == self._branch
            if name == skipped or own == after or (before == after and not is_left):
                continue
            if own == before or is_left:
                updates.append(f"update {name} {after}" if after else f"delete {name}")
            elif after and (carried := self._carried(own or "", before or "", after, False)):
                updates.append(f"update {name} {carried}")
        # One branch may have given way to another in a folder of its name, so deletions go first.
        for verb in ("delete", "update"):
            if commands := [update for update in updates if update.startswith(verb)]:
                _git("update-ref", "-m", _REASON, "--no-deref", "--stdin", stdin=_lines(commands))

    def _move_head(self, branch: str, tip: str) -> None:
        """Put HEAD on `branch`, or on none, at the commit `tip`. The log keeps where it was."""
        displaced = self._refs.get(branch) if branch != self._branch else None
        if displaced and self._own_commits(displaced):
            _git("update-ref", f"{branch}-before-sync", displaced)
            self._remarks.append(f"The agent's earlier commits there are in {branch}-before-sync.")
        if branch:
            _git("symbolic-ref", "-m", _REASON, "HEAD", branch)
        options = ("-m", _REASON) if branch else ("-m", _REASON, "--no-deref")
        # `apply` reads from the log which of the user's commits the sandbox last stood on.
        for commit in filter(None, (self._new["head"], tip)):
            _git("update-ref", *options, "HEAD", commit)

    def _agents_staged_entries(self) -> dict[bytes, bytes]:
        """Return the index's mode and blob for each path that the agent, not the user, staged."""
        against = self._head or _ask("mktree")
        listing = _git("diff-index", "--cached", "--raw", "-z", "--no-abbrev", against)
        rows = re.findall(rb":\d+ (\d+) \w+ (\w+) \w+\0([^\0]+)\0", listing)
        users = set(map(os.fsencode, self._old["staged"]))
        return {path: b"%s %s" % (mode, blob) for mode, blob, path in rows if path not in users}

    def _renew_index(self, tip: str, staged_by_agent: dict[bytes, bytes]) -> None:
        """Make the index that of the commit `tip`, with what either side has staged."""
        _git("read-tree", "--reset", tip or "--empty")
        changed_by_user = set()
        if self._head and tip:
            listing = _git("diff-tree", "-r", "-z", "--name-only", self._head, tip)
            changed_by_user = set(listing.split(b"\0"))
        kept = {path: row for path, row in staged_by_agent.items() if path not in changed_by_user}
        entries = b"".join(b"%s\t%s\0" % (row, path) for path, row in kept.items())
        _git("update-index", "-z", "--index-info", stdin=entries)
        paths = {*map(os.fsencode, self._new["staged"]), *(staged_by_agent.keys() - kept.keys())}
        listing = b"".join(path + b"\0" for path in paths if not os.path.isdir(path))
        _git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=listing)
        if hidden := self._new["unchanged"]:
            tracked = set(_git("ls-files", "-z").split(b"\0")) & set(map(os.fsencode, hidden))
            _git("update-index", "--skip-worktree", "-z", "--stdin", stdin=b"\0".join(tracked))


def _tree_of(commit: str) -> str:
    """Return the id of a commit's tree."""
    return _ask("rev-parse", f"{commit}^{{tree}}")


def _merged_tree(base: str, ours: str, theirs: str) -> str:
    """Merge three commits apart from the working files, and return the tree. Ours wins a clash."""
    with tempfile.TemporaryDirectory(dir=os.path.abspath(wire.INCOMING_COMMITS)) as scratch:
        os.mkdir(f"{scratch}/files")
        apart = {"GIT_INDEX_FILE": f"{scratch}/index", "GIT_WORK_TREE": f"{scratch}/files"}

        def run(*arguments: str, stdin: bytes = b"", may_fail: bool = False) -> bytes:
            """Run git on the scratch index and files."""
            return _git(*arguments, stdin=stdin, may_fail=may_fail, **apart)

        run("read-tree", ours)
        run("merge-recursive", "--ours", base, "--", ours, theirs, may_fail=True)
        unmerged = re.findall(rb"(\d+) (\w+) (\d)\t([^\0]+)\0", run("ls-files", "-z", "--unmerged"))
        # A path is first taken out of the index, and then gets our version if there is one.
        entries = [b"0 %s\t%s\0" % (blob, path) for _, blob, _, path in unmerged]
        entries += [
            b"%s %s\t%s\0" % (mode, blob, path)
            for mode, blob, stage, path in unmerged
            if stage == b"2"
        ]
        run("update-index", "-z", "--index-info", stdin=b"".join(entries))
        return run("write-tree", "--missing-ok").decode().strip()


def _copy_commit(commit: str, tree: str, parents: list[str]) -> str:
    """Write a commit like `commit`, but with another tree and other parents. Return its id."""
    header, _, message = _git("cat-file", "commit", commit).partition(b"\n\n")
    kept_names = (b"author ", b"committer ", b"encoding ", _FIRST_ID_HEADER)
    lines = [f"tree {tree}".encode(), *(f"parent {parent}".encode() for parent in parents)]
    lines += (line for line in header.split(b"\n") if line.startswith(kept_names))
    if not lines[-1].startswith(_FIRST_ID_HEADER):
        lines.append(_FIRST_ID_HEADER + b" " + commit.encode())
    text = b"\n".join(lines) + b"\n\n" + message
    return _git("hash-object", "-t", "commit", "-w", "--stdin", stdin=text).decode().strip()
