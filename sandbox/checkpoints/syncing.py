"""Brings a later copy of an input into a workspace, and leaves the sandbox's own changes alone.

It is a three-way merge of the input's earlier copy, its later copy and the workspace. A path that
both the input and the sandbox changed is contested: the caller merges it, and asks again. Paths are
relative to the workspace. tree.py says what an entry and a ref are.
"""

import contextlib
import itertools
import re
import stat
from collections.abc import Mapping
from typing import NamedTuple

from fumehood.sandbox.checkpoints.editor import Editor
from fumehood.sandbox.checkpoints.state import WORKSPACE, State, overlay, rooted, with_new_time
from fumehood.sandbox.checkpoints.tree import Difference, Trees, folder_ref, is_folder, ref_of
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import FILE, FOLDER, META
from fumehood.sandbox.contract.records import Source
from fumehood.sandbox.guest.wire import INCOMING_COMMITS

# This matches a path inside a .git folder. Its groups are that folder, and the rest of the path.
_IN_GIT_FOLDER = re.compile(rb"((?:.*?/)?\.git)/(.*)", re.DOTALL)
# These are the places in a .git folder where git keeps branches, tags and HEAD.
_GIT_REF_PATHS = (b"/refs/", b"/packed-refs", b"/HEAD", b"/reftable")


class Merged(NamedTuple):
    """The caller's merge of a path that both sides changed. None means that the path is absent."""

    # The entry that the workspace should get.
    workspace: bytes | None
    # The entry that the base, which `diff` compares with, should get.
    base: bytes | None
    # The entry that the workspace had when the caller merged.
    seen: bytes | None


class Synced(NamedTuple):
    """The outcome of `sync` or `put`. Its state must not be used if any path is contested."""

    state: State
    # For each file that changes in the workspace: "added", "changed" or "deleted", and its path.
    changes: list[tuple[str, bytes]]
    # The caller must merge these paths first.
    contested: list[bytes]


def earlier_input_index(state: State, source: Source) -> int | None:
    """Return the index in `state.inputs` of the last input from the same place, or None if none.

    The place is the same if both came from one folder, and both as a whole or both as single files.
    """
    for index in reversed(range(len(state.inputs))):
        other, _ = state.inputs[index]
        if other["folder"] == source["folder"] and other["is_whole"] == source["is_whole"]:
            return index
    return None


def sync(
    trees: Trees,
    state: State,
    source: Source,
    ref: bytes,
    merged: Mapping[bytes, Merged],
    spared: set[bytes],
    carries_history: bool = False,
) -> Synced:
    """Apply to the workspace and the base what has changed in an input, whose new tree is `ref`.

    `state` must have an earlier input from `source`. `merged` has the caller's merges of paths
    that were contested before. The paths in `spared` were left out of `ref` on purpose, so nothing
    at or below them is deleted. If the input `carries_history`, its own .git changes only by the
    commits that come for the sandbox's git. Returns the new state, what changed, and the contested
    paths.
    """
    index = earlier_input_index(state, source)
    assert index is not None
    _, old = state.inputs[index]
    new = ref if source["is_whole"] else overlay(trees, old, ref)

    merge = _InputMerge(trees, state, old)
    outdated = _outdated_merges(merge.workspace, merged)
    for absolute, before, after in trees.differences(b"", old, new, lambda _: True):
        path = absolute.removeprefix(b"/")
        if path in merged or is_same_to_git(before, after):
            continue
        if carries_history and _is_in_own_repository(path):
            merge.queue_commits(path, after)
        elif in_git := _IN_GIT_FOLDER.fullmatch(path):
            merge.apply_git_change(in_git[1], in_git[2], after)
        elif after or not _is_at_or_below(path, spared):
            merge.apply_change(path, before, after)
    for path, resolution in merged.items():
        merge.apply_resolution(path, resolution)

    workspace, blocked = merge.workspace.finish()
    base, _ = merge.base.finish()
    inputs = list(state.inputs)
    inputs[index] = (source, new)
    synced = state.with_workspace(workspace)._replace(base=base, inputs=tuple(inputs))
    contested = sorted({*outdated, *merge.contested, *blocked})
    return Synced(synced, merge.workspace.changes(), contested)


def put(trees: Trees, state: State, merged: Mapping[bytes, Merged]) -> Synced:
    """Write the caller's merged files to the workspace but not the base, so that `diff` shows them.

    Returns the new state, what changed, and the contested paths: those that have changed since the
    caller saw them, and those where a file and a folder stand in each other's way.
    """
    edits = _TreeEdits(trees, state.workspace, renews_times=True)
    outdated = _outdated_merges(edits, merged)
    for path, resolution in merged.items():
        edits.set(path, resolution.workspace)
    workspace, blocked = edits.finish()
    return Synced(state.with_workspace(workspace), edits.changes(), [*outdated, *blocked])


class _InputMerge:
    """Decides, path by path, what the changes to an input do to the workspace and the base."""

    def __init__(self, trees: Trees, state: State, old_input: bytes) -> None:
        """Start from the trees of `state`. `old_input` is the ref of the input's earlier copy."""
        self._trees = trees
        self._old_input = old_input
        self.workspace = _TreeEdits(trees, state.workspace, renews_times=True)
        self.base = _TreeEdits(trees, state.base)
        # The input and the sandbox have changed these paths in different ways.
        self.contested: list[bytes] = []
        # This caches the answers of `_sandbox_changed_repository`, by .git folder.
        self._changed_repositories: dict[bytes, bool] = {}

    def apply_change(self, path: bytes, before: bytes | None, after: bytes | None) -> None:
        """Take the input's change of `path` from the entry `before` to `after`, or contest it.

        The path is contested if the sandbox has changed it too, in another way.
        """
        in_workspace = self.workspace.original(path)
        if is_same_to_git(in_workspace, after):
            self.base.set(path, after)
        elif is_same_to_git(in_workspace, before) or (is_folder(after) and not in_workspace):
            self.workspace.set(path, after)
            self.base.set(path, after)
        else:
            self.contested.append(path)

    def queue_commits(self, path: bytes, after: bytes | None) -> None:
        """Give the workspace a new file of incoming commits, if it still has its repository."""
        is_incoming = path.startswith(INCOMING_COMMITS.encode() + b"/")
        if after and is_incoming and is_folder(self.workspace.original(b".git")):
            self.workspace.set(path, after)

    def apply_git_change(self, git_folder: bytes, inner_path: bytes, after: bytes | None) -> None:
        """Give the workspace the input's new entry for a path in a .git folder, if that is safe.

        Two repositories cannot be merged file by file. So if the sandbox has made commits in this
        one, or removed it, the change is dropped, unless it adds an object to a repository that is
        still there.
        """
        is_object = bool(after) and inner_path.startswith(b"objects/")
        if (
            (is_object and self.workspace.original(git_folder))
            or not self._trees.find(self._old_input, git_folder)
            or not self._sandbox_changed_repository(git_folder)
        ):
            self.workspace.set(git_folder + b"/" + inner_path, after)

    def apply_resolution(self, path: bytes, resolution: Merged) -> None:
        """Give the workspace and the base the entries that the caller's merge chose for `path`."""
        self.base.set(path, resolution.base)
        if not is_same_to_git(self.workspace.original(path), resolution.workspace):
            self.workspace.set(path, resolution.workspace)

    def _sandbox_changed_repository(self, git_folder: bytes) -> bool:
        """Return whether the sandbox has removed a .git folder, or moved a branch, tag or HEAD."""
        if git_folder not in self._changed_repositories:
            in_input = self._trees.find(self._old_input, git_folder)
            in_workspace = self.workspace.original(git_folder)
            differences = self._trees.differences(
                b"", folder_ref(in_input), folder_ref(in_workspace), _is_in_refs_folder
            )
            is_changed = not in_workspace or any(map(_changes_git_ref, differences))
            self._changed_repositories[git_folder] = is_changed
        return self._changed_repositories[git_folder]


class _TreeEdits:
    """Planned changes to one tree, by relative path. A folder is removed only once it is empty."""

    def __init__(self, trees: Trees, ref: bytes, renews_times: bool = False) -> None:
        """Start from the tree `ref`. With `renews_times`, each file that is set gets a new time."""
        self._renews_times = renews_times
        self._trees = trees
        self._ref = ref
        self._planned: dict[bytes, bytes | None] = {}

    def original(self, path: bytes) -> bytes | None:
        """Return the entry at `path` before any of the planned changes, or None if it has none."""
        return self._trees.find(self._ref, path)

    def set(self, path: bytes, entry: bytes | None) -> None:
        """Plan to put `entry` at `path`, or to remove the path if `entry` is None.

        Of a folder's entry only the meta is taken, so each path inside needs a change of its own.
        """
        if entry and entry[0] == FOLDER:
            entry = entry[: META.size]
        elif entry and self._renews_times:
            entry = with_new_time(entry)
        self._planned[path] = entry

    def changes(self) -> list[tuple[str, bytes]]:
        """Return "added", "changed" or "deleted" and the path, for each planned change to a file.

        The list is sorted by path. Folders, and paths inside .git folders, are left out.
        """
        changes = []
        for path, entry in sorted(self._planned.items()):
            if _IN_GIT_FOLDER.fullmatch(path):
                continue
            original = self.original(path)
            was_file = bool(original) and not is_folder(original)
            is_file = bool(entry) and not is_folder(entry)
            if was_file and is_file:
                changes.append(("changed", path))
            elif is_file:
                changes.append(("added", path))
            elif was_file:
                changes.append(("deleted", path))
        return changes

    def _has_untouched_files(self, path: bytes) -> bool:
        """Return whether `path` is a folder with a file below it that has no planned change."""
        content = folder_ref(self.original(path))
        for inner_path, entry, _ in self._trees.differences(path, content, b"", lambda _: True):
            if not is_folder(entry) and inner_path not in self._planned:
                return True
        return False

    def finish(self) -> tuple[bytes, list[bytes]]:
        """Make the planned changes, and return the tree's new ref and the blocked paths.

        A path is blocked, and left as it is, where a file and a folder stand in each other's way.
        """
        editor = Editor(self._trees, rooted(self._ref))
        blocked = []
        for path, entry in sorted(self._planned.items()):
            absolute = WORKSPACE + b"/" + path
            if not is_folder(entry) and self._has_untouched_files(path):
                # The folder stays. That is a conflict only if a file was to take its place.
                if entry:
                    blocked.append(path)
            elif not entry:
                # The editor raises ValueError if the path's folder is gone already.
                with contextlib.suppress(ValueError):
                    editor.put(absolute, None)
            elif not _make_parents(editor, path):
                blocked.append(path)
            elif is_folder(entry):
                editor.put_folder(absolute, entry)
            else:
                editor.put(absolute, entry)
        return folder_ref(editor.finish()[WORKSPACE]), blocked


def _make_parents(editor: Editor, path: bytes) -> bool:
    """Make the missing folders above a relative path. Return False if a file is in the way."""
    folder = WORKSPACE
    for name in path.split(b"/")[:-1]:
        folder += b"/" + name
        if editor.file_entry(folder):
            return False
        editor.put_folder(folder, None)
    return True


def _outdated_merges(workspace: _TreeEdits, merged: Mapping[bytes, Merged]) -> list[bytes]:
    """Return the merged paths that have changed in the workspace since the caller saw them."""
    return [
        path
        for path, resolution in merged.items()
        if not is_same_to_git(workspace.original(path), resolution.seen)
    ]


def _is_in_own_repository(path: bytes) -> bool:
    """Return whether a path is the workspace's .git or in it, and belongs to no submodule."""
    return _is_at_or_below(path, {b".git"}) and not _is_at_or_below(path, {b".git/modules"})


def _is_at_or_below(path: bytes, others: set[bytes]) -> bool:
    """Return whether a relative path, or one of the folders above it, is in `others`."""
    prefixes = itertools.accumulate(path.split(b"/"), lambda parent, name: parent + b"/" + name)
    return not others.isdisjoint(prefixes)


def _is_in_refs_folder(difference: Difference) -> bool:
    """Return whether a difference between two .git folders has a path that starts with /refs."""
    path, _, _ = difference
    return path.startswith(b"/refs")


def _changes_git_ref(difference: Difference) -> bool:
    """Return whether a difference between two .git folders changes a branch, a tag or HEAD."""
    path, before, after = difference
    return path.startswith(_GIT_REF_PATHS) and not is_same_to_git(before, after)


def is_same_to_git(one: bytes | None, other: bytes | None) -> bool:
    """Return whether two entries are equal as git sees them. None stands for an absent path.

    Only the kind, the executable bit and the content count. Any two folders are equal.
    """
    if not one or not other:
        return not one and not other
    if one[0] == FOLDER or other[0] == FOLDER:
        return one[0] == other[0]
    return _tracked_by_git(one) == _tracked_by_git(other)


def _tracked_by_git(entry: bytes) -> tuple[int, bool, int, bytes]:
    """Return an entry's kind, whether it is an executable file, its size, and its content's ref."""
    meta = filestream.fields(entry)
    is_executable = meta.kind == FILE and bool(meta.mode & stat.S_IXUSR)
    return meta.kind, is_executable, meta.size, ref_of(entry)
