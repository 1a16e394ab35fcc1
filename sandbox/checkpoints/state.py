"""What a checkpoint holds. It is one block of JSON, which names the others."""

import contextlib
import json
import os
from typing import NamedTuple, Self

from fumehood.sandbox import filestream, records
from fumehood.sandbox.checkpoints.blocks import Blocks
from fumehood.sandbox.checkpoints.editor import Editor, Roots
from fumehood.sandbox.checkpoints.tree import Trees, folder_ref
from fumehood.sandbox.filestream import FILE, FOLDER, META, SYMLINK
from fumehood.sandbox.guest import wire
from fumehood.sandbox.records import Source
from fumehood.tools.result import InvalidInput
from fumehood.tools.text import one_line

VERSION = 2
WORKSPACE = os.fsencode(wire.WORKSPACE)
_EMPTY_ROOTS = {
    os.fsencode(path): filestream.meta(FOLDER, 0o1777 if path == "/tmp" else 0o755)
    for path in wire.SAVED
}


class State(NamedTuple):
    """With its defaults, an empty sandbox."""

    roots: Roots = _EMPTY_ROOTS
    shell: bytes = b""  # the hash of a SHELL record's data
    base: bytes = b""  # the ref of all that was copied in, which `diff` compares with
    inputs: tuple[tuple[Source, bytes], ...] = ()  # each with its own ref, oldest first

    @property
    def workspace(self) -> bytes:
        return folder_ref(self.roots[WORKSPACE])

    def save(self, blocks: Blocks) -> str:
        """Returns the name by which `load` finds it, once the blocks are flushed."""
        fields = {
            "version": VERSION,
            "roots": {os.fsdecode(path): entry.hex() for path, entry in self.roots.items()},
            "shell": self.shell.hex(),
            "base": self.base.hex(),
            "inputs": [[source, ref.hex()] for source, ref in self.inputs],
        }
        return blocks.put(json.dumps(fields).encode()).hex()

    @classmethod
    def load(cls, blocks: Blocks, name: str) -> Self:
        """An empty name is the empty state. Raises `Failure`."""
        if not name:
            return cls()
        (data,) = blocks.read([bytes.fromhex(name)]).values()
        fields = json.loads(data)
        records.check_version(fields["version"], VERSION, "The checkpoint")
        return cls(
            {os.fsencode(path): bytes.fromhex(entry) for path, entry in fields["roots"].items()},
            bytes.fromhex(fields["shell"]),
            bytes.fromhex(fields["base"]),
            tuple((source, bytes.fromhex(ref)) for source, ref in fields["inputs"]),
        )

    def with_input(self, trees: Trees, source: Source, ref: bytes) -> Self:
        """With an input laid over the workspace. Raises `InvalidInput` if it hits a folder."""
        files = _laid_over(trees, self.workspace, ref, spare_folders=True)
        roots = self.roots | {WORKSPACE: self.roots[WORKSPACE][: META.size] + files}
        state = self._replace(roots=roots)
        earlier = [own for came, own in self.inputs if came == source and source["is_whole"]]
        if earlier:  # what both sides have deleted since is no longer a change
            editor = Editor(trees, rooted(self.base))
            for path, _, new in trees.differences(WORKSPACE, earlier[-1], ref, lambda _: True):
                if not new and not trees.find(files, path[len(WORKSPACE) + 1 :]):
                    with contextlib.suppress(ValueError):  # its folder has gone already
                        editor.put(path, None)
            state = state._replace(base=folder_ref(editor.finish()[WORKSPACE]))
        return state.with_base(trees, source, ref)

    def with_base(self, trees: Trees, source: Source, ref: bytes) -> Self:
        """With the record of an input whose files are there already."""
        inputs, own = list(self.inputs), ref
        if inputs and inputs[-1][0] == source:  # the same again, which need not be listed twice
            own = _laid_over(trees, inputs.pop()[1], ref)
        return self._replace(
            base=_laid_over(trees, self.base, ref), inputs=(*inputs, (source, own))
        )


def rooted(ref: bytes) -> Roots:
    """Roots that have only a workspace, with this content."""
    return {WORKSPACE: _EMPTY_ROOTS[WORKSPACE] + ref}


def _laid_over(trees: Trees, under: bytes, over: bytes, spare_folders: bool = False) -> bytes:
    if not under:
        return over
    editor = Editor(trees, rooted(under))
    for path, old, new in trees.differences(WORKSPACE, under, over, lambda found: bool(found[2])):
        if new and new[0] == FOLDER:
            editor.put_folder(path, new[: META.size])
        elif new and spare_folders and folder_ref(old) and new[0] in (FILE, SYMLINK):
            shown = one_line(os.fsdecode(path), 200)
            raise InvalidInput(f"{shown} is a folder in the sandbox, and a file in the input")
        elif new:
            editor.put(path, new)
    return folder_ref(editor.finish()[WORKSPACE])
