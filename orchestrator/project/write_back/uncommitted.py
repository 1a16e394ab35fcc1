"""Finds the files where an apply would take back work that the user had not committed.

That happens when an agent runs `git stash` or `git checkout .` on a copy of the user's folder.
"""

import collections
import difflib
import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from fumehood.orchestrator.project.diff.comparison import Change
from fumehood.orchestrator.project.diff.merging import content_of
from fumehood.orchestrator.project.git.command import git, is_repository, split_names
from fumehood.orchestrator.project.versions import Version

# This many paths fit on one command line.
_PATHS_AT_ONCE = 200
_COMPARED_LINES = 100
_COMPARED_BYTES = 200
# Asking must not make git rewrite the user's index, or fetch anything.
_ONLY_LOOK = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_LITERAL_PATHSPECS": "1"}


class _Repository(NamedTuple):
    """A folder in one of the user's repositories, and the commit that it had when it went in."""

    folder: Path
    commit: str


def find_taken_back(
    folder: Path,
    commit: str,
    changes: Mapping[str, Change],
    applied_before: set[str],
    spool: Path,
    sandbox_stash: str,
) -> list[str]:
    """Return the paths whose new version lacks uncommitted work that went in.

    `changes` has the files that are about to be written, each from the user's own version to the
    agent's. `commit` is the one that the folder had checked out then. The paths in `applied_before`
    hold earlier work of the agent's, which the user may have staged. `sandbox_stash` is the commit
    of the newest stash in the sandbox, or empty.
    """
    # A file that the agent has only moved is not lost.
    moved = {change.new.digest for change in changes.values() if change.new and not change.old}
    has_agent_stashed = bool(sandbox_stash) and not _has_object(folder, sandbox_stash)
    taken_back = []
    for repository, path, inner in _uncommitted_paths(folder, commit, list(changes)):
        change = changes[path]
        if change.old and not change.new and change.old.digest in moved:
            continue
        users = _bytes_of(change.old)
        agents = _bytes_of(change.new)
        committed = (
            _stored_content(repository, repository.commit, inner) if repository.commit else None
        )
        is_reverted = _lacks_edits(committed, users, agents, spool)
        if not is_reverted and agents is not None and path not in applied_before:
            is_staged_version = users != agents and agents == _stored_content(repository, "", inner)
            # After a stash, a line of the user's that is gone was not edited, but put away.
            lost_lines = (_lines(users) - _lines(committed)) - _lines(agents)
            is_reverted = is_staged_version or (has_agent_stashed and bool(lost_lines))
        if is_reverted:
            taken_back.append(path)
    return taken_back


def _uncommitted_paths(
    folder: Path, commit: str, paths: list[str]
) -> Iterator[tuple[_Repository, str, str]]:
    """Yield each of a folder's paths that is untracked, or that differs from a commit.

    `commit` is used for the folder's own repository, and HEAD for a nested one. Each item is the
    repository, the path as it was given, and the path from that repository's folder.
    """
    by_root: dict[Path, dict[str, str]] = collections.defaultdict(dict)
    for path in paths:
        above = Path(path).parents
        root = next((up for up in above if os.path.lexists(folder / up / ".git")), Path())
        by_root[root][str(Path(path).relative_to(root))] = path
    for root, paths_by_inner in by_root.items():
        if not is_repository(folder / root):
            continue
        repository = _at_commit(folder / root, commit if root == Path() else "")
        inner_paths = list(paths_by_inner)
        for start in range(0, len(inner_paths), _PATHS_AT_ONCE):
            asked = inner_paths[start : start + _PATHS_AT_ONCE]
            for inner in sorted(_differing_paths(repository, asked) & set(asked)):
                yield repository, paths_by_inner[inner], inner


def _at_commit(folder: Path, commit: str) -> _Repository:
    """Return a folder's repository at `commit`, or at HEAD if it lacks that commit.

    If the repository has no commits yet, the result's `commit` is "".
    """
    for name in filter(None, (commit, "HEAD")):
        asked = ("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
        if found := git(folder, *asked, ok=(0, 1), env=_ONLY_LOOK):
            return _Repository(folder, found.decode().strip())
    return _Repository(folder, "")


def _differing_paths(repository: _Repository, paths: list[str]) -> set[str]:
    """Return those of the paths that git does not track, or that differ from the commit."""
    if not repository.commit:
        return set(paths)
    compare = ("diff-index", "-z", "--name-only", "--relative", repository.commit)
    changed = git(repository.folder, *compare, "--", *paths, env=_ONLY_LOOK)
    untracked = git(repository.folder, "ls-files", "-z", "--others", "--", *paths, env=_ONLY_LOOK)
    return set(split_names(changed + untracked))


def _stored_content(repository: _Repository, commit: str, path: str) -> bytes | None:
    """Return a file's content as git would check it out of `commit`, or None if it is not there.

    If `commit` is "", the file is read from the index.
    """
    name = f"{commit}:./{path}"
    if git(repository.folder, "cat-file", "-t", name, ok=(0, 128), env=_ONLY_LOOK) != b"blob\n":
        return None
    return git(repository.folder, "cat-file", "--filters", name, env=_ONLY_LOOK)


def _bytes_of(version: Version | None) -> bytes | None:
    """Return a file's content or a link's target, or None if the file is absent."""
    return content_of(version) if version else None


def _lacks_edits(
    committed: bytes | None, users: bytes | None, agents: bytes | None, spool: Path
) -> bool:
    """Return whether the agent's version has put back any of what the user changed after a commit.

    Lines that the agent has edited further do not count, since that is the work it was given.
    """
    if users in (committed, agents):
        return False
    if agents in (None, committed):
        return True
    if committed is None or users is None or agents is None:
        return False
    with tempfile.TemporaryDirectory(dir=spool) as scratch:
        sides = {"agents": agents, "committed": committed, "users": users}
        for name, data in sides.items():
            Path(scratch, name).write_bytes(data)
        # git exits with 255, and prints nothing, if the files are not text.
        agent_wins, user_wins = (
            git(Path(scratch), "merge-file", "-p", winner, *sides, ok=(0, 255))
            for winner in ("--ours", "--theirs")
        )
    if agent_wins not in (b"", agents):
        return True
    # Where both changed the same place, git cannot tell an edit from a replacement.
    agents_side = _lines(agent_wins) - _lines(user_wins)
    users_side = _lines(user_wins) - _lines(agent_wins)
    if agents_side & (_lines(committed) - _lines(users)):
        return True  # A line that the user had removed is back.
    written_by_user = users_side & (_lines(users) - _lines(committed))
    return bool(written_by_user) and not _has_similar_line(written_by_user, agents_side)


def _lines(text: bytes | None) -> collections.Counter[bytes]:
    """Count each line of a file that has a letter or a digit, without the space around it."""
    lines = (line.strip() for line in (text or b"").splitlines())
    return collections.Counter(line for line in lines if re.search(rb"[\w\x80-\xff]", line))


def _has_similar_line(lines: Iterable[bytes], candidates: Iterable[bytes]) -> bool:
    """Return whether one of the candidates looks like an edit of one of the lines.

    Only the start of the first few of each is compared, so a large rewrite costs little.
    """
    first_lines, first_candidates = (
        [line[:_COMPARED_BYTES] for line in itertools.islice(side, _COMPARED_LINES)]
        for side in (lines, candidates)
    )
    for line in first_lines:
        is_extended = any(candidate.startswith(line) for candidate in first_candidates)
        if is_extended or difflib.get_close_matches(line, first_candidates, 1):
            return True
    return False


def _has_object(folder: Path, name: str) -> bool:
    """Return whether a folder is in a repository that has the object of this id."""
    asked = ("cat-file", "-t", "--end-of-options", name)
    return bool(git(folder, *asked, ok=(0, 128), env=_ONLY_LOOK))
