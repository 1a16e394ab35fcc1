"""Names the files that bad blocks belong to, and makes a state that does without those files."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fumehood.sandbox.checkpoints.blocks import Damaged
from fumehood.sandbox.checkpoints.editor import Editor
from fumehood.sandbox.checkpoints.gc import NeededBlocks
from fumehood.sandbox.checkpoints.state import WORKSPACE, State, rooted
from fumehood.sandbox.checkpoints.tree import (
    Difference,
    Trees,
    block_list_hashes,
    folder_ref,
    is_folder,
    ref_of,
)
from fumehood.sandbox.contract.records import Checkpoint, DamagedFile
from fumehood.tools.text import encodable

# A report names at most this many damaged files of one sandbox.
_MAX_NAMED = 100


class Salvaged(NamedTuple):
    """A state without its damaged files."""

    state: State
    # These are the absolute paths of the files whose content was lost.
    lost: list[bytes]
    # Those of them that are in this list have the content again with which they went in.
    reverted: list[bytes]


def _uses_any(trees: Trees, entry: bytes, bad: set[bytes]) -> bool:
    """Return whether the content of a file's or a link's entry needs one of the `bad` blocks."""
    ref = ref_of(entry)
    if not bad.isdisjoint(block_list_hashes(ref)):
        return True
    try:
        return any(digest in bad for _, digest in trees.content(ref))
    except Damaged:
        return True


def _is_listable(trees: Trees, ref: bytes, bad: set[bytes]) -> bool:
    """Return whether the nodes that list the folder `ref` are all sound."""
    if ref in bad:
        return False
    try:
        node = trees.node(ref)
    except Damaged:
        return False
    return isinstance(node, dict) or all(_is_listable(trees, shard, bad) for shard in node)


def damaged_paths(
    trees: Trees, top: bytes, ref: bytes, bad: set[bytes], known_ref: bytes = b""
) -> Iterator[bytes]:
    """Yield the path, starting with `top`, of each file or folder in a tree that needs a bad block.

    What the tree `known_ref` has too is skipped.
    """

    def can_enter(difference: Difference) -> bool:
        """Return whether a folder can be listed as it is now, and could be before."""
        _, before, after = difference
        refs = (folder_ref(before), folder_ref(after))
        return bool(after) and all(_is_listable(trees, each, bad) for each in refs)

    if not _is_listable(trees, ref, bad):
        yield top
        return
    if not _is_listable(trees, known_ref, bad):
        known_ref = b""
    for path, _, entry in trees.differences(top, known_ref, ref, can_enter):
        if is_folder(entry):
            if not _is_listable(trees, folder_ref(entry), bad):
                yield path
        elif entry and _uses_any(trees, entry, bad):
            yield path


def paths_in_state(trees: Trees, state: State, bad: set[bytes]) -> list[bytes]:
    """Return the absolute paths of the files and folders of a state that need a `bad` block."""
    return [
        path
        for root, entry in state.roots.items()
        for path in damaged_paths(trees, root, folder_ref(entry), bad)
    ]


def files_in_history(
    trees: Trees, checkpoints: list[Checkpoint], head: int, bad: set[bytes]
) -> list[DamagedFile]:
    """Return what is damaged in a sandbox's checkpoints, with the first checkpoint that has each.

    `head` is the number of the current checkpoint, whose files come first.
    """
    found: dict[bytes, DamagedFile] = {}
    previous = State()
    for checkpoint in sorted(checkpoints, key=lambda each: each.number != head):
        paths = [b""]  # The empty path stands for the checkpoint's own record, or its shell.
        with contextlib.suppress(Damaged):
            state = State.load(trees.blocks, checkpoint.state)
            paths = [] if bad.isdisjoint([state.shell, state.session]) else [b""]
            for root, entry in state.roots.items():
                known_ref = folder_ref(previous.roots.get(root))
                paths += damaged_paths(trees, root, folder_ref(entry), bad, known_ref)
            paths += damaged_paths(trees, state.workdir, state.base, bad, previous.base)
            previous = state
        for path in paths:
            shown = encodable(os.fsdecode(os.path.normpath(path))) if path else ""
            is_current = checkpoint.number == head
            damaged = DamagedFile(path=shown, checkpoint=checkpoint.number, is_current=is_current)
            found.setdefault(path, damaged)
    return list(found.values())[:_MAX_NAMED]


def salvage(trees: Trees, state: State, progress: Callable[[], None]) -> Salvaged:
    """Check all the blocks of a state, and return it without the files that have a corrupt one.

    A lost file of the workspace goes back to how it went in, or if that is lost too, counts as
    never having gone in. So `apply` neither deletes nor overwrites the user's own copy. Raises
    `Damaged` if a block is missing altogether, as when the store is only partly there, or if a
    folder's listing is damaged.
    """
    needed = NeededBlocks(trees, progress)
    needed.add_state(state)
    bad = trees.blocks.find_bad(needed.blocks, progress)
    if bad - trees.blocks.known_damage():
        raise Damaged("a block is missing")
    state = state._replace(
        base=_without_damaged(trees, state.base, bad),
        inputs=tuple((source, _without_damaged(trees, ref, bad)) for source, ref in state.inputs),
        shell=b"" if state.shell in bad else state.shell,
    )
    lost = paths_in_state(trees, state, bad)
    reverted = []
    editor = Editor(trees, state.roots)
    for path in lost:
        if not editor.file_entry(path):
            raise Damaged("the listing of a folder is damaged")
        in_workspace = path.removeprefix(state.workdir + b"/")
        original = trees.find(state.base, in_workspace) if in_workspace != path else None
        editor.put(path, original)
        if original:
            reverted.append(path)
    return Salvaged(state._replace(roots=editor.finish()), lost, reverted)


def _without_damaged(trees: Trees, ref: bytes, bad: set[bytes]) -> bytes:
    """Return the ref of a copy of a tree that lacks each file with a `bad` block."""
    editor = Editor(trees, rooted(ref))
    for path in damaged_paths(trees, WORKSPACE, ref, bad):
        if path == WORKSPACE or not editor.file_entry(path):
            raise Damaged("the listing of a folder is damaged")
        editor.put(path, None)
    return folder_ref(editor.finish()[WORKSPACE])
