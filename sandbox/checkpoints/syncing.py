"""Brings a later copy of an input into a workspace, and leaves the sandbox's own changes alone."""

import contextlib
import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

from fumehood.sandbox.checkpoints.editor import Editor
from fumehood.sandbox.checkpoints.state import WORKSPACE, State, laid_over, rooted
from fumehood.sandbox.checkpoints.tree import Difference, Trees, folder_ref, ref_of
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import FILE, FOLDER, META
from fumehood.sandbox.contract.records import Source

_IN_GITS_FOLDER = re.compile(rb"((?:.*?/)?\.git)/(.*)", re.DOTALL)


class Merged(NamedTuple):
    """The caller's entries for a path that both sides changed. None stands for its absence."""

    workspace: bytes | None
    base: bytes | None
    seen: bytes | None  # what the workspace had when the caller merged


class Synced(NamedTuple):
    """The new state, unless there are paths that the caller must merge first."""

    state: State
    changes: list[tuple[str, bytes]]  # added, changed or deleted, and the path
    contested: list[bytes]


def earlier(state: State, source: Source) -> int | None:
    """The index of the last input from the same place."""
    alike = (
        index
        for index, (came, _) in enumerate(state.inputs)
        if (came["folder"], came["is_whole"]) == (source["folder"], source["is_whole"])
    )
    return max(alike, default=None)


def sync(
    trees: Trees,
    state: State,
    source: Source,
    ref: bytes,
    merged: Mapping[bytes, Merged],
    spared: set[bytes],
) -> Synced:
    """The source must have an `earlier` input."""
    index = earlier(state, source)
    assert index is not None
    old = state.inputs[index][1]
    new = ref if source["is_whole"] else laid_over(trees, old, ref)
    files, base = _Edits(trees, state.workspace), _Edits(trees, state.base)
    contested = [p for p, found in merged.items() if not _is_same(files.had(p), found.seen)]
    moved: dict[bytes, bool] = {}  # by git's folder: whether the sandbox has made commits there

    def has_moved(git: bytes) -> bool:
        if git not in moved:
            was, now = (folder_ref(trees.find(side, git)) for side in (old, state.workspace))
            changed = trees.differences(b"", was, now, lambda found: found[0].startswith(b"/refs"))
            moved[git] = not files.had(git) or any(map(_is_a_ref, changed))
        return moved[git]

    for path, before, after in trees.differences(b"", old, new, lambda _: True):
        if (path := path[1:]) in merged or _is_same(before, after):
            continue
        steps = itertools.accumulate(path.split(b"/"), lambda up, name: up + b"/" + name)
        if not after and not spared.isdisjoint(steps) and not _IN_GITS_FOLDER.fullmatch(path):
            continue
        if inside := _IN_GITS_FOLDER.fullmatch(path):  # no two repositories can be merged by file
            is_new_object = after and inside[2].startswith(b"objects/") and files.had(inside[1])
            is_taken = is_new_object or not trees.find(old, inside[1]) or not has_moved(inside[1])
            if is_taken:
                files.set(path, after)
        elif _is_same(now := files.had(path), after) or (not after and not now):
            base.set(path, after)
        elif _is_same(now, before) or (_is_folder(after) and not now):
            files.set(path, after)
            base.set(path, after)
        else:
            contested.append(path)
    for path, found in merged.items():
        base.set(path, found.base)
        if not _is_same(files.had(path), found.workspace):
            files.set(path, found.workspace)
    workspace, in_the_way = files.finish()
    inputs = (*state.inputs[:index], (source, new), *state.inputs[index + 1 :])
    synced = state.with_workspace(workspace)._replace(base=base.finish()[0], inputs=inputs)
    return Synced(synced, files.changes(), sorted({*contested, *in_the_way}))


def put(trees: Trees, state: State, merged: Mapping[bytes, Merged]) -> Synced:
    """Change only the workspace, so that `diff` shows these files too."""
    files = _Edits(trees, state.workspace)
    contested = [p for p, found in merged.items() if not _is_same(files.had(p), found.seen)]
    for path, found in merged.items():
        files.set(path, found.workspace)
    workspace, in_the_way = files.finish()
    return Synced(state.with_workspace(workspace), files.changes(), [*contested, *in_the_way])


def _is_a_ref(found: Difference) -> bool:
    is_ref = found[0].startswith((b"/refs/", b"/packed-refs", b"/HEAD", b"/reftable"))
    return is_ref and not _is_same(*found[1:])


def _is_folder(entry: bytes | None) -> bool:
    return entry is not None and entry[0] == FOLDER


def _is_same(one: bytes | None, other: bytes | None) -> bool:
    """As git sees it: neither times nor a folder's content count."""

    def essence(entry: bytes | None) -> object:
        if not entry or entry[0] == FOLDER:
            return bool(entry)
        meta = filestream.fields(entry)
        return meta.kind, meta.kind == FILE and meta.mode & 0o100, meta.size, ref_of(entry)

    return essence(one) == essence(other)


class _Edits:
    """Changes to one tree, by relative path. A folder goes only once it is empty."""

    def __init__(self, trees: Trees, ref: bytes) -> None:
        self._trees, self._ref = trees, ref
        self._wanted: dict[bytes, bytes | None] = {}

    def had(self, path: bytes) -> bytes | None:
        return self._trees.find(self._ref, path)

    def set(self, path: bytes, entry: bytes | None) -> None:
        self._wanted[path] = entry[: META.size] if entry and entry[0] == FOLDER else entry

    def changes(self) -> list[tuple[str, bytes]]:
        listed = []
        for path, entry in sorted(self._wanted.items()):
            was, now = (bool(found) and not _is_folder(found) for found in (self.had(path), entry))
            if (was or now) and not _IN_GITS_FOLDER.fullmatch(path):
                listed.append(("changed" if was and now else "added" if now else "deleted", path))
        return listed

    def _is_emptied(self, path: bytes) -> bool:
        below = self._trees.differences(path, folder_ref(self.had(path)), b"", lambda _: True)
        return all(_is_folder(entry) or inner in self._wanted for inner, entry, _ in below)

    def finish(self) -> tuple[bytes, list[bytes]]:
        """The new ref, and the paths where a file and a folder stand in each other's way."""
        editor, blocked = Editor(self._trees, rooted(self._ref)), []
        for path, entry in sorted(self._wanted.items()):
            full = WORKSPACE + b"/" + path
            if not _is_folder(entry) and not self._is_emptied(path):
                blocked += [path] * bool(entry)
            elif not entry:
                with contextlib.suppress(ValueError):  # its folder has gone already
                    editor.put(full, None)
            elif not _make_parents(editor, path):
                blocked.append(path)
            elif _is_folder(entry):
                editor.put_folder(full, entry)
            else:
                editor.put(full, entry)
        return folder_ref(editor.finish()[WORKSPACE]), blocked


def _make_parents(editor: Editor, path: bytes) -> bool:
    folder = WORKSPACE
    for name in path.split(b"/")[:-1]:
        folder += b"/" + name
        if editor.file(folder):
            return False
        editor.put_folder(folder, None)
    return True
