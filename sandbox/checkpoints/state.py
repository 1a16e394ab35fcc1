"""What a checkpoint holds. It is one block of JSON, which names the others."""

import contextlib
import functools
import json
import os
from typing import NamedTuple, Self

from fumehood.sandbox.checkpoints.blocks import Blocks
from fumehood.sandbox.checkpoints.editor import Editor, Roots
from fumehood.sandbox.checkpoints.tree import Trees, folder_ref, ref_of
from fumehood.sandbox.contract import filestream, records
from fumehood.sandbox.contract.filestream import FILE, FOLDER, META, SYMLINK
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.records import Pin, Source
from fumehood.sandbox.guest import wire
from fumehood.sandbox.guest.confinement import system
from fumehood.tools.result import InvalidInput
from fumehood.tools.text import one_line

VERSION = 2
WORKSPACE = os.fsencode(wire.WORKSPACE)  # also the name under which any workspace's tree is edited
SYSTEM = system.ROOT


def _empty_roots(layout: Layout) -> Roots:
    modes = {path: 0o1777 if path.endswith("/tmp") else 0o755 for path in layout.saved}
    return {os.fsencode(path): filestream.meta(FOLDER, mode) for path, mode in modes.items()}


class State(NamedTuple):
    """With its defaults, an empty sandbox."""

    roots: Roots = _empty_roots(Layout())  # with SYSTEM, if it has had root
    shell: bytes = b""  # the hash of a SHELL record's data
    base: bytes = b""  # the ref of the workspace's first content and inputs, for `diff`
    inputs: tuple[tuple[Source, bytes], ...] = ()  # each with its own ref, oldest first
    layout: Layout = Layout()
    image: Pin | None = None

    @classmethod
    def empty(cls, layout: Layout) -> Self:
        return cls(_empty_roots(layout), layout=layout)

    @property
    def workdir(self) -> bytes:
        return os.fsencode(self.layout.workdir)

    @property
    def workspace(self) -> bytes:
        return folder_ref(self.roots[self.workdir])

    def with_workspace(self, ref: bytes) -> Self:
        return self._replace(
            roots=self.roots | {self.workdir: self.roots[self.workdir][: META.size] + ref}
        )

    def save(self, blocks: Blocks) -> str:
        """Returns the name by which `load` finds it, once the blocks are flushed."""
        fields = {
            "version": VERSION,
            "roots": {os.fsdecode(path): entry.hex() for path, entry in self.roots.items()},
            "shell": self.shell.hex(),
            "base": self.base.hex(),
            "inputs": [[source, ref.hex()] for source, ref in self.inputs],
            "layout": self.layout,
            "image": self.image,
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
        workdir, home, others = fields["layout"]
        pin = fields["image"]
        return cls(
            {os.fsencode(path): bytes.fromhex(entry) for path, entry in fields["roots"].items()},
            bytes.fromhex(fields["shell"]),
            bytes.fromhex(fields["base"]),
            tuple((source, bytes.fromhex(ref)) for source, ref in fields["inputs"]),
            Layout(workdir, home, tuple(others)),
            Pin(pin[0], tuple(pin[1]), *pin[2:]) if pin else None,
        )

    def with_input(self, trees: Trees, source: Source, ref: bytes) -> Self:
        """With an input laid over the workspace. Raises `InvalidInput` if it hits a folder."""
        files = laid_over(trees, self.workspace, ref, spare_folders=True)
        return self.with_workspace(files).with_base(trees, source, ref)

    def refreshed(self, trees: Trees, inputs: list[tuple[Source, bytes]]) -> Self:
        """With these inputs in place of the earlier ones. What was made from those stays."""
        old, new = (
            functools.reduce(lambda under, over: laid_over(trees, under, over[1]), group, b"")
            for group in (self.inputs, inputs)
        )
        files, base = (_moved_on(trees, ref, old, new) for ref in (self.workspace, self.base))
        return self.with_workspace(files)._replace(base=base, inputs=tuple(inputs))

    def with_base(self, trees: Trees, source: Source, ref: bytes) -> Self:
        """With the record of an input whose files are there already."""
        inputs, own = list(self.inputs), ref
        if inputs and inputs[-1][0] == source:  # the same again, which need not be listed twice
            own = laid_over(trees, inputs.pop()[1], ref)
        return self._replace(base=laid_over(trees, self.base, ref), inputs=(*inputs, (source, own)))


def rooted(ref: bytes) -> Roots:
    """Roots that have only a workspace, with this content."""
    return {WORKSPACE: filestream.meta(FOLDER, 0o755) + ref}


def laid_over(trees: Trees, under: bytes, over: bytes, spare_folders: bool = False) -> bytes:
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


def _moved_on(trees: Trees, ref: bytes, old: bytes, new: bytes) -> bytes:
    """A tree with the changes from `old` to `new`. A file that has not changed keeps its time."""
    editor = Editor(trees, rooted(ref))
    for path, before, after in trees.differences(WORKSPACE, old, new, lambda _: True):
        with contextlib.suppress(ValueError):  # its folder is gone already
            if after and after[0] == FOLDER:
                editor.put_folder(path, after[: META.size])
            elif after and not (before and _is_same(before, after)):
                editor.put(path, after)
            elif not after and not _holds_more(trees, ref, path, before):
                editor.put(path, None)
    return folder_ref(editor.finish()[WORKSPACE])


def _is_same(one: bytes, other: bytes) -> bool:
    return filestream.fields(one)[:2] == filestream.fields(other)[:2] and ref_of(one) == ref_of(
        other
    )


def _holds_more(trees: Trees, ref: bytes, path: bytes, before: bytes | None) -> bool:
    """Whether a folder that an input has dropped is no longer just as that input had it."""
    now = folder_ref(trees.find(ref, path[len(WORKSPACE) + 1 :]))
    return bool(now) and now != folder_ref(before)
