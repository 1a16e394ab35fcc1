"""Finds the files where an apply would take back the user's own work, committed or not.

That happens when an agent runs `git stash`, `git checkout` or `git reset` on a copy of the user's
folder. What the sandbox's .git says is only ever used to find more such files, never fewer.
"""

import collections
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from fumehood.orchestrator.project.diff import lost_edits
from fumehood.orchestrator.project.diff.comparison import Change, Comparison
from fumehood.orchestrator.project.diff.lost_edits import bytes_of, count_lines
from fumehood.orchestrator.project.diff.merging import content_of
from fumehood.orchestrator.project.git import position
from fumehood.orchestrator.project.git.command import (
    ONLY_LOOK,
    commit_id,
    existing_objects,
    for_paths,
    git,
    is_repository,
    split_names,
)
from fumehood.orchestrator.project.git.position import POSITION_FILE, GitPosition
from fumehood.orchestrator.project.versions import Version, version_on_disk
from fumehood.sandbox.contract.protocol import NOW

_STASH_FILE = ".git/refs/stash"
_HEAD_LOG_FILE = ".git/logs/HEAD"
_READ_LOG_BYTES = 256 * 1024
# A file that is put back as it was before one of this many commits counts as taking that back.
_RECENT_COMMITS = 100
# A file is compared with the first commit that the sandbox has had, and this many of the latest.
_MAX_EARLIER_COMMITS = 30


class _Repository(NamedTuple):
    """A folder in one of the user's repositories, and the commit that it had when it went in."""

    folder: Path
    commit: str


def find(folder: Path, changes: Comparison, wholes: Mapping[str, Change]) -> dict[str, str]:
    """Return, by path, words for the work of the user's that the agent's version lacks.

    `wholes` has the files that are about to be written, each from the user's own version that went
    in to the agent's.
    """
    if not wholes:
        return {}
    traces = _ends_of_git_files(changes)
    stash = re.match(r"[0-9a-f]{40,64}", traces.get(_STASH_FILE, ""))
    # Each line of the log has HEAD's old id, and then its new one.
    visits = re.findall(
        r"(?m)^[0-9a-f]{40,64} ([0-9a-f]{40,64}) .*?(\tfumehood sync)?$",
        traces.get(_HEAD_LOG_FILE, ""),
    )
    visited = [commit for commit, _ in visits]
    visited_by_agent = [commit for commit, was_by_sync in visits if not was_by_sync]
    applied_before = set(changes.applied_paths(folder))
    copies = _last_position(changes)
    found = {}
    for repository, paths in _by_repository(folder, changes.origin.head, list(wholes)):
        inner = {name: wholes[path] for name, path in paths.items()}
        # What went in uncommitted can be discarded with no trace in the log.
        at_risk = {
            name: change for name, change in inner.items() if _was_uncommitted(change, copies)
        }
        for files, commits in ((inner, visited_by_agent), (at_risk, copies.earlier_commits)):
            for name in _lost_since(repository, files, commits, visited, changes.spool):
                found[paths[name]] = "commits of yours"
        for name, commit in _put_back_exactly(repository, inner):
            found[paths[name]] = f"your commit {commit[:10]}"
        has_stashed = bool(stash and not existing_objects(repository.folder, [stash[0]]))
        for name in _uncommitted_paths(repository, inner):
            is_users_alone = paths[name] not in applied_before
            if _lacks_uncommitted(
                repository, name, inner[name], is_users_alone, has_stashed, changes.spool
            ):
                found[paths[name]] = "work that you had not committed"
        for name, path in paths.items():
            if path not in found and _has_gone_back(repository, name, wholes[path], copies):
                found[path] = "work of yours"
    return found


def _last_position(changes: Comparison) -> GitPosition:
    """Return how the user's repository stood at its last copy, or else an empty position."""
    for source in changes.snapshot.sources():
        if source["is_whole"] and Path(source["folder"]) == changes.origin.folder:
            for file in changes.snapshot.from_input(
                source, [POSITION_FILE], changes.spool
            ).values():
                return position.parse(content_of(file)) or GitPosition()
    return GitPosition()


def _was_uncommitted(change: Change, copies: GitPosition) -> bool:
    """Return whether a file may have gone in with uncommitted work, in any of a folder's copies."""
    if copies.uncommitted is None:
        return True
    paths = {*copies.earlier_uncommitted, *copies.uncommitted}
    return change.path in paths or not paths.isdisjoint(map(str, Path(change.path).parents))


def _has_gone_back(repository: _Repository, name: str, change: Change, copies: GitPosition) -> bool:
    """Return whether a new path that went in uncommitted has lost lines, after any sync.

    The agent's git may have put back an earlier version, of which the user's has no record there.
    """
    if not (
        copies.earlier_commits and change.old and change.new and _was_uncommitted(change, copies)
    ):
        return False
    first_commit = commit_id(repository.folder, copies.earlier_commits[0])
    if not first_commit or _stored_content(repository, first_commit, name) is not None:
        return False
    return lost_edits.has_dropped_lines(content_of(change.old), content_of(change.new))


def _ends_of_git_files(changes: Comparison) -> dict[str, str]:
    """Return the end of the sandbox's ref of its stash, and of its log of HEAD, by their paths."""
    keys = [(NOW, _STASH_FILE), (NOW, _HEAD_LOG_FILE)]
    ends = {}
    for (_, path), version in changes.snapshot.fetch(keys, changes.spool).items():
        with open(version.file, "rb") as file:
            file.seek(max(version.file.stat().st_size - _READ_LOG_BYTES, 0))
            ends[path] = file.read().decode(errors="replace")
    return ends


def _by_repository(
    folder: Path, commit: str, paths: list[str]
) -> Iterator[tuple[_Repository, dict[str, str]]]:
    """Yield each repository that has some of a folder's paths, with those by their names there.

    The folder's own repository is at `commit`. It is at HEAD if it lacks that, as a nested one is.
    """
    by_root: dict[Path, dict[str, str]] = collections.defaultdict(dict)
    for path in paths:
        above = Path(path).parents
        root = next((up for up in above if os.path.lexists(folder / up / ".git")), Path())
        by_root[root][str(Path(path).relative_to(root))] = path
    for root, paths_by_name in by_root.items():
        place = folder / root
        if is_repository(place):
            went_in = commit_id(place, commit) if root == Path() else ""
            yield _Repository(place, went_in or commit_id(place, "HEAD")), paths_by_name


def _put_back_exactly(
    repository: _Repository, changes: Mapping[str, Change]
) -> Iterator[tuple[str, str]]:
    """Yield each path whose new version is one that a recent commit replaced, with that commit."""
    replaced = _replaced_blobs(repository, list(changes)) if repository.commit else {}
    versions = {
        path: change.new for path, change in changes.items() if change.new and path in replaced
    }
    for path, blob in _blob_ids(repository, versions).items():
        if blob in replaced[path]:
            committed = _stored_content(repository, repository.commit, path)
            if bytes_of(versions[path]) not in (committed, bytes_of(changes[path].old)):
                yield path, replaced[path][blob]


def _lost_since(
    repository: _Repository,
    changes: Mapping[str, Change],
    earlier_commits: list[str],
    visited: list[str],
    spool: Path,
) -> Iterator[str]:
    """Yield each path where a part is again as in one of the user's `earlier_commits`.

    `visited` has the commits on which the sandbox's HEAD has stood, in order. If the last of the
    user's lacks later ones, then lines that have merely been replaced count too.
    """
    if not repository.commit or not changes or not earlier_commits:
        return
    known = existing_objects(repository.folder, {*earlier_commits, *visited} - {""})
    stood_on = next((commit for commit in reversed(visited) if commit in known), None)
    commits = [commit for commit in dict.fromkeys(earlier_commits) if commit in known]
    del commits[1:-_MAX_EARLIER_COMMITS]
    for commit in commits:
        missed = ("rev-list", "-1", repository.commit, f"^{commit}", "--")
        if commit == repository.commit or not git(
            repository.folder, *missed, ok=(0, 128), env=ONLY_LOOK
        ):
            continue
        old_paths = _old_paths(repository, commit)
        for path in changes.keys() & old_paths.keys():
            before = _stored_content(repository, commit, old_paths[path])
            users = bytes_of(changes[path].old)
            loss = lost_edits.judge_content(before, users, bytes_of(changes[path].new), spool)
            if loss == "surely" or (loss and commit == stood_on):
                yield path


def _old_paths(repository: _Repository, commit: str) -> dict[str, str]:
    """Return each path that has changed since a commit, with the path that it had there."""
    compare = ("diff-tree", "-r", "-z", "--name-status", "--find-renames", "--relative")
    fields = iter(
        split_names(git(repository.folder, *compare, commit, repository.commit, env=ONLY_LOOK))
    )
    old_paths = {}
    for status in fields:
        # Each change is a letter and a path. After an R, the new path follows.
        old_path = next(fields)
        old_paths[old_path] = old_path
        if status.startswith("R"):
            old_paths[next(fields)] = old_path
    return old_paths


def _replaced_blobs(repository: _Repository, paths: list[str]) -> dict[str, dict[str, str]]:
    """Return for each path the blobs that recent commits have replaced there, with each commit."""
    recent = (
        "rev-list",
        "--first-parent",
        "--parents",
        f"-{_RECENT_COMMITS}",
        repository.commit,
        "--",
    )
    rows = git(repository.folder, *recent, env=ONLY_LOOK).splitlines()
    with_first_parent = b"".join(b" ".join(row.split()[:2]) + b"\n" for row in rows)
    compare = ("diff-tree", "--stdin", "-r", "-z", "--raw", "--no-abbrev", "--relative")
    fields = iter(
        split_names(for_paths(repository.folder, *compare, paths=paths, stdin=with_first_parent))
    )
    replaced: dict[str, dict[str, str]] = collections.defaultdict(dict)
    commit = ""
    for field in fields:
        # A commit's id comes first. Each change is ":OLD_MODE NEW_MODE OLD_ID ...", and its path.
        if field.startswith(":"):
            replaced[next(fields)].setdefault(field.split()[2], commit)
        else:
            commit = field
    return replaced


def _uncommitted_paths(repository: _Repository, changes: Mapping[str, Change]) -> list[str]:
    """Return the paths whose old version has other bytes or another mode than in the commit."""
    committed = {}
    if repository.commit:
        listing = for_paths(
            repository.folder, "ls-tree", "-z", repository.commit, paths=list(changes)
        )
        for row in split_names(listing):
            fields, _, path = row.partition("\t")
            mode, _, blob = fields.split()
            committed[path] = (mode, blob)
    versions = {path: change.old for path, change in changes.items() if change.old}
    blobs = _blob_ids(repository, versions)
    went_in = {path: (version.mode, blobs[path]) for path, version in versions.items()}
    return [
        path
        for path, change in changes.items()
        if went_in.get(path) != committed.get(path) and not change.was_generated
    ]


def _blob_ids(repository: _Repository, versions: Mapping[str, Version]) -> dict[str, str]:
    """Return the id that each version's bytes would have in a repository, by path."""
    listing = b"".join(os.fsencode(version.file) + b"\n" for version in versions.values())
    blobs = git(repository.folder, "hash-object", "--no-filters", "--stdin-paths", stdin=listing)
    return dict(zip(versions, blobs.decode().split(), strict=True))


def _lacks_uncommitted(
    repository: _Repository,
    path: str,
    change: Change,
    is_users_alone: bool,
    has_agent_stashed: bool,
    spool: Path,
) -> bool:
    """Return whether the agent's version of a file lacks uncommitted work that went in.

    Unless the file `is_users_alone`, it holds earlier work of the agent's, which may be staged.
    """
    users = bytes_of(change.old)
    agents = bytes_of(change.new)
    committed = _stored_content(repository, repository.commit, path) if repository.commit else None
    if lost_edits.judge_content(committed, users, agents, spool):
        return True
    if change.old and change.new and change.old.mode != change.new.mode and repository.commit:
        listed = for_paths(repository.folder, "ls-tree", repository.commit, paths=[path])
        if listed.startswith(change.new.mode.encode()):
            return True
    if agents is None:
        return False
    users_lines = count_lines(users) - count_lines(committed)
    if not is_users_alone:
        # Lines that an earlier apply has taken out of the folder cannot be lost again.
        users_lines &= count_lines(bytes_of(version_on_disk(repository.folder / path)))
    if lost_edits.has_deleted_most(users_lines, users or b"", agents, committed is None):
        return True
    if not is_users_alone:
        return False
    is_staged_version = users != agents and agents == _stored_content(repository, "", path)
    # After a stash, a line of the user's that is gone was not edited, but put away.
    was_stashed = has_agent_stashed and bool(users_lines - count_lines(agents))
    return is_staged_version or was_stashed


def _stored_content(repository: _Repository, commit: str, path: str) -> bytes | None:
    """Return a file's content as git would check it out of `commit`, or None if it is not there.

    If `commit` is "", the file is read from the index.
    """
    name = f"{commit}:./{path}"
    if git(repository.folder, "cat-file", "-t", name, ok=(0, 128), env=ONLY_LOOK) != b"blob\n":
        return None
    return git(repository.folder, "cat-file", "--filters", name, env=ONLY_LOOK)
