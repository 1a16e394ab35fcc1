"""Gives a sandbox the result of a new set-up in place of its old one's, and keeps its own work.

What a set-up has made falls into parts: each is a file or a folder that was not there before it,
such as node_modules, or a file that it changed. A part is renewed whole, but keeps the files that
the sandbox has added to it. If the sandbox has changed or removed a file of a part, the part stays
whole as it is, since half of a database or of an environment would be of use to nobody.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from fumehood.sandbox.checkpoints.editor import Editor
from fumehood.sandbox.checkpoints.state import SYSTEM, WORKSPACE, State, rooted
from fumehood.sandbox.checkpoints.syncing import is_same_to_git
from fumehood.sandbox.checkpoints.tree import Difference, Trees, folder_ref, is_folder
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.guest.session_record import SessionRecord
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.lanes.workspace import Workspace
from fumehood.tools.result import Failure, Result
from fumehood.tools.text import encodable


class _Effect(NamedTuple):
    """One saved folder's refs from before and after a set-up."""

    before: bytes
    after: bytes


def take(attempt: Attempt, request: protocol.TakeSetup) -> Result:
    """Renew the workspace's set-up, and answer with the paths of the parts that stay."""
    workspace = attempt.sandbox
    assert isinstance(workspace, Workspace)
    kept: list[bytes] = []

    def renewed(state: State, trees: Trees) -> State:
        """Return the state with the new set-up's result."""
        return _renewed(trees, state, State.load(trees.blocks, request.state), kept)

    workspace.replace_state(attempt.call_id, request.label, renewed)
    return Result("Done.", [encodable(os.fsdecode(os.path.normpath(path))) for path in kept])


def _renewed(trees: Trees, state: State, new: State, kept: list[bytes]) -> State:
    """Return `state` with the set-up of `new`, and add the parts that stay to `kept`.

    Raises `Failure` if the two cannot be merged.
    """
    old = state.setup
    if not old or not new.setup:
        raise Failure("This sandbox has no record of a set-up to renew.", "invalid_input")
    has_own_system = state.roots[SYSTEM] != old.after[SYSTEM]
    if new.layout != state.layout or (has_own_system and new.image != state.image):
        raise Failure("The image has changed too much to renew this set-up.", "invalid_input")
    roots = dict(state.roots)
    base = state.base
    for root, entry in state.roots.items():
        if root == SYSTEM and not has_own_system:
            roots[root] = new.roots[root]
            continue
        earlier = _Effect(folder_ref(old.before[root]), folder_ref(old.after[root]))
        later = _Effect(folder_ref(new.setup.before[root]), folder_ref(new.setup.after[root]))
        merge = _FolderMerge(trees, folder_ref(entry), earlier, later)
        kept += (root + b"/" + path for path in merge.kept)
        roots[root] = entry.removesuffix(folder_ref(entry)) + merge.applied_to(folder_ref(entry))
        if root == state.workdir:
            base = merge.applied_to(base, is_base=True)
    return state._replace(
        roots=roots,
        base=base,
        image=new.image,
        setup=new.setup,
        session=_session_with_services_of(trees, new, state),
    )


def _session_with_services_of(trees: Trees, new: State, state: State) -> bytes:
    """Return the hash of a session with the variables of `new`, and the services of `state`."""
    record = SessionRecord()
    record.load(trees.read_bytes(state.session))
    services = record.services
    record.load(trees.read_bytes(new.session))
    record.services = services
    data = record.dump()
    return trees.blocks.put(data) if data else b""


class _FolderMerge:
    """Works out the changes that take one saved folder from an earlier set-up to a later one."""

    def __init__(self, trees: Trees, current: bytes, earlier: _Effect, later: _Effect) -> None:
        """Plan the changes for the folder whose ref is now `current`."""
        self._trees = trees
        self._current = current
        # Each change is a relative path with its new entry, or None to remove it.
        self._changes: list[tuple[bytes, bytes | None]] = []
        # These are the files that the sandbox has added to the parts which are renewed.
        self._own_files: list[tuple[bytes, bytes | None]] = []
        self.kept: list[bytes] = []
        earlier_parts = set(self._parts_of(earlier))
        parts = earlier_parts | set(self._parts_of(later))
        earlier_paths = earlier_parts.union(*map(_folders_above, earlier_parts))
        for path in sorted(parts):
            if parts.isdisjoint(_folders_above(path)):
                # What the earlier set-up left alone should be as the later one found it.
                known = earlier.after if path in earlier_paths else later.before
                wanted = trees.find(later.after, path)
                if not trees.find(current, path) and not trees.find(later.before, path):
                    self._changes.append((path, wanted))  # What was removed is simply made again.
                else:
                    self._renew_part(path, trees.find(known, path), wanted)

    def _parts_of(self, effect: _Effect) -> Iterator[bytes]:
        """Yield the topmost paths that a set-up has made, changed or removed, except git's own."""

        def is_old_folder(difference: Difference) -> bool:
            """Return whether a path is a folder before and after the set-up, other than .git."""
            path, before, after = difference
            return is_folder(before) and is_folder(after) and not path.endswith(b"/.git")

        for path, before, after in self._trees.differences(b"", *effect, is_old_folder):
            if not is_same_to_git(before, after):
                yield path[1:]

    def _renew_part(self, path: bytes, expected: bytes | None, wanted: bytes | None) -> None:
        """Plan to turn one part from the entry `expected` into `wanted`, unless it must stay."""
        current = self._trees.find(self._current, path)
        if not any(self._differences(path, expected, wanted)):
            return
        if not any(self._differences(path, current, wanted)):
            self._changes.append((path, current))  # The base may not have it yet.
            return
        own = list(self._differences(path, expected, current))
        own = [change for change in own if b"/__pycache__/" not in change[0] + b"/"]
        if any(before or self._clashes(inner, path, after, wanted) for inner, before, after in own):
            self.kept.append(path)
            return
        self._changes.append((path, wanted))
        for inner, _, after in own:
            if after and not is_folder(after):
                self._own_files.append((inner, after))

    def _clashes(self, inner: bytes, part: bytes, own: bytes | None, wanted: bytes | None) -> bool:
        """Return whether the part's new entry has something else where the sandbox added `own`."""
        if inner != part:
            wanted = self._trees.find(folder_ref(wanted), inner[len(part) + 1 :])
        return bool(wanted) and not is_same_to_git(own, wanted)

    def _differences(
        self, path: bytes, old: bytes | None, new: bytes | None
    ) -> Iterator[Difference]:
        """Yield what differs in content, kind or mode at and below a path, given its entries."""
        below = self._trees.differences(path, folder_ref(old), folder_ref(new), lambda _: True)
        if not is_same_to_git(old, new):
            yield path, old, new
        yield from (found for found in below if not is_same_to_git(*found[1:]))

    def applied_to(self, ref: bytes, is_base: bool = False) -> bytes:
        """Return the ref of a tree with the planned changes made. A base gets no own files."""
        editor = Editor(self._trees, rooted(ref))
        for path, entry in self._changes if is_base else self._changes + self._own_files:
            # The editor raises ValueError if a path to remove has no folder.
            with contextlib.suppress(ValueError):
                for folder in _folders_above(path) if entry else ():
                    if not editor.file_entry(WORKSPACE + b"/" + folder):
                        editor.put_folder(WORKSPACE + b"/" + folder, None)
                editor.put(WORKSPACE + b"/" + path, entry)
        return folder_ref(editor.finish()[WORKSPACE])


def _folders_above(path: bytes) -> list[bytes]:
    """Return the folders on the way to a relative path, outermost first."""
    names = path.split(b"/")
    return [b"/".join(names[:depth]) for depth in range(1, len(names))]
