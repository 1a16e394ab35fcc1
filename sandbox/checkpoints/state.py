"""The state that a checkpoint holds. It is stored as one block of JSON, which names the others.

An input is a folder, or some files, that a caller copied into the workspace. tree.py says what an
entry and a ref are.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterable
from typing import NamedTuple, Self

from fumehood.sandbox.checkpoints.blocks import Blocks
from fumehood.sandbox.checkpoints.editor import Editor, Roots
from fumehood.sandbox.checkpoints.tree import Difference, Trees, folder_ref, ref_of
from fumehood.sandbox.contract import filestream, records
from fumehood.sandbox.contract.filestream import FILE, FOLDER, META, SYMLINK
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.records import Pin, Source
from fumehood.sandbox.guest import wire
from fumehood.sandbox.guest.confinement import system
from fumehood.tools.result import InvalidInput
from fumehood.tools.text import one_line

# Version 2 has no session and no record of a set-up.
VERSION = 3
# The default path of the workspace. Any workspace's tree is edited under this path, wherever the
# sandbox mounts it.
WORKSPACE = os.fsencode(wire.WORKSPACE)
# The key in `State.roots` of the system's files, which a sandbox with root can change.
SYSTEM = system.ROOT

_MAX_SHOWN_PATH = 200


def _empty_roots(layout: Layout) -> Roots:
    """Return the entry of an empty folder for each folder that `layout` saves, by path."""
    roots = {}
    for path in layout.saved:
        mode = 0o1777 if path.endswith("/tmp") else 0o755
        roots[os.fsencode(path)] = filestream.meta(FOLDER, mode)
    return roots


class SetupRecord(NamedTuple):
    """What a sandbox's set-up used, and what it did."""

    # This is the ref of a file, whose JSON says what the set-up's steps read.
    reads: bytes
    # These are the saved folders before the first step, where the workspace has only the inputs.
    before: Roots
    # These are the saved folders after the last step.
    after: Roots


def _roots_to_json(roots: Roots) -> dict[str, str]:
    """Return saved folders as they are stored: each entry in hex, by its path."""
    return {os.fsdecode(path): entry.hex() for path, entry in roots.items()}


def _roots_from_json(stored: dict[str, str]) -> Roots:
    """Return the saved folders that `_roots_to_json` has stored."""
    return {os.fsencode(path): bytes.fromhex(entry) for path, entry in stored.items()}


class State(NamedTuple):
    """A sandbox's files, shell and inputs at one moment. The defaults make an empty sandbox."""

    # The saved folders. SYSTEM is among them if the sandbox has had root.
    roots: Roots = _empty_roots(Layout())
    # The hash of a SHELL record's data, or b"" if no shell state is saved.
    shell: bytes = b""
    # The ref of the workspace's first content with the inputs over it, which `diff` compares with.
    base: bytes = b""
    # The source and the ref of each input, oldest first.
    inputs: tuple[tuple[Source, bytes], ...] = ()
    layout: Layout = Layout()
    image: Pin | None = None
    # The hash of a SESSION record's data, which has the services and the image's variables.
    session: bytes = b""
    setup: SetupRecord | None = None

    @classmethod
    def empty(cls, layout: Layout) -> Self:
        """Return the state of a sandbox whose saved folders are those of `layout`, all empty."""
        return cls(_empty_roots(layout), layout=layout)

    @property
    def workdir(self) -> bytes:
        """Return the workspace's absolute path in the sandbox, which is its key in `roots`."""
        return os.fsencode(self.layout.workdir)

    @property
    def workspace(self) -> bytes:
        """Return the ref of the workspace's tree."""
        return folder_ref(self.roots[self.workdir])

    def with_workspace(self, ref: bytes) -> Self:
        """Return a copy of this state in which the workspace's content is the tree `ref`."""
        meta = self.roots[self.workdir][: META.size]
        return self._replace(roots=self.roots | {self.workdir: meta + ref})

    def save(self, blocks: Blocks) -> str:
        """Put this state as a block, and return its hash in hex, which is the name for `load`.

        The state is durable only once `blocks` is flushed.
        """
        setup = None
        if self.setup:
            reads, before, after = self.setup
            setup = [reads.hex(), _roots_to_json(before), _roots_to_json(after)]
        fields = {
            "version": VERSION,
            "roots": _roots_to_json(self.roots),
            "shell": self.shell.hex(),
            "base": self.base.hex(),
            "inputs": [[source, ref.hex()] for source, ref in self.inputs],
            "layout": self.layout,
            "image": self.image,
            "session": self.session.hex(),
            "setup": setup,
        }
        return blocks.put(json.dumps(fields).encode()).hex()

    @classmethod
    def load(cls, blocks: Blocks, name: str) -> Self:
        """Read the state that `save` gave this name. The name "" gives the empty state.

        Raises `Failure` if the state cannot be read, or was stored by a later release.
        """
        if not name:
            return cls()
        (data,) = blocks.read([bytes.fromhex(name)]).values()
        fields = json.loads(data)
        records.check_version(fields["version"], VERSION, "The checkpoint")
        setup = None
        if fields.get("setup"):
            reads, *folders = fields["setup"]
            setup = SetupRecord(bytes.fromhex(reads), *map(_roots_from_json, folders))
        workdir, home, others = fields["layout"]
        image = None
        if fields["image"]:
            image_name, packages, *image_ids = fields["image"]
            image = Pin(image_name, tuple(packages), *image_ids)
        return cls(
            roots=_roots_from_json(fields["roots"]),
            setup=setup,
            shell=bytes.fromhex(fields["shell"]),
            base=bytes.fromhex(fields["base"]),
            inputs=tuple((source, bytes.fromhex(ref)) for source, ref in fields["inputs"]),
            layout=Layout(workdir, home, tuple(others)),
            image=image,
            session=bytes.fromhex(fields.get("session", "")),
        )

    def with_input(self, trees: Trees, source: Source, ref: bytes) -> Self:
        """Return this state with the tree `ref` laid over the workspace, and listed as an input.

        Raises `InvalidInput` if a file of the input would replace a folder that is not empty.
        """
        workspace = overlay(trees, self.workspace, ref, is_workspace=True)
        return self.with_workspace(workspace).with_input_recorded(trees, source, ref)

    def refreshed(self, trees: Trees, inputs: list[tuple[Source, bytes]]) -> Self:
        """Return this state with `inputs`, each a source and a ref, in place of its earlier inputs.

        What differs between the two sets is applied to the workspace and the base. Other files,
        such as those that the sandbox made from the earlier inputs, stay.
        """
        old = overlay_inputs(trees, self.inputs)
        new = overlay_inputs(trees, inputs)
        workspace = _apply_changes(trees, self.workspace, old, new)
        is_unchanged = self.base == self.workspace
        base = workspace if is_unchanged else _apply_changes(trees, self.base, old, new)
        return self.with_workspace(workspace)._replace(base=base, inputs=tuple(inputs))

    def with_input_recorded(self, trees: Trees, source: Source, ref: bytes) -> Self:
        """Return this state with the tree `ref` listed as an input, and laid over the base.

        The workspace is not changed, so it should have the input's files already. If the last
        input has the same source, the two are listed as one.
        """
        inputs = list(self.inputs)
        listed_ref = ref
        if inputs:
            last_source, last_ref = inputs[-1]
            if last_source == source:
                inputs.pop()
                listed_ref = overlay(trees, last_ref, ref)
        inputs.append((source, listed_ref))
        return self._replace(base=overlay(trees, self.base, ref), inputs=tuple(inputs))


def rooted(ref: bytes) -> Roots:
    """Return roots whose only folder is `WORKSPACE`, with the tree `ref` as its content.

    That lets an `Editor` or a `Builder`, which take absolute paths, work on a lone tree.
    """
    return {WORKSPACE: filestream.meta(FOLDER, 0o755) + ref}


def with_new_time(entry: bytes) -> bytes:
    """Return an entry that was last changed just now, so that `make` does not overlook it."""
    meta = filestream.fields(entry)._replace(mtime=time.time_ns())
    return META.pack(*meta) + ref_of(entry)


def overlay(trees: Trees, under: bytes, over: bytes, is_workspace: bool = False) -> bytes:
    """Return the ref of the tree `under` with the tree `over` copied onto it.

    Folders that both have are merged, and otherwise `over` wins. If `under` `is_workspace`, a file
    whose content changes gets a new time, and `InvalidInput` is raised if a file or a symlink
    would replace a folder that is not empty.
    """
    if not under:
        return over
    editor = Editor(trees, rooted(under))
    for path, old, new in trees.differences(WORKSPACE, under, over, _has_new_entry):
        if not new:
            continue
        if new[0] == FOLDER:
            editor.put_folder(path, new[: META.size])
        elif is_workspace and folder_ref(old) and new[0] in (FILE, SYMLINK):
            shown = one_line(os.fsdecode(path), _MAX_SHOWN_PATH)
            raise InvalidInput(f"{shown} is a folder in the sandbox, and a file in the input")
        elif is_workspace and old and ref_of(old) != ref_of(new):
            editor.put(path, with_new_time(new))
        else:
            editor.put(path, new)
    return folder_ref(editor.finish()[WORKSPACE])


def _has_new_entry(difference: Difference) -> bool:
    """Return whether the path of a difference exists in the new tree."""
    _, _, new = difference
    return bool(new)


def overlay_inputs(trees: Trees, inputs: Iterable[tuple[Source, bytes]]) -> bytes:
    """Return the ref of one tree with the files of all the inputs. A later input wins."""
    combined = b""
    for _, ref in inputs:
        combined = overlay(trees, combined, ref)
    return combined


def _apply_changes(trees: Trees, ref: bytes, old: bytes, new: bytes) -> bytes:
    """Apply the changes from the tree `old` to the tree `new` to the tree `ref`. Return its ref.

    A file whose kind, mode or content changes gets a new time, and any other keeps its time. A
    folder that `new` dropped stays if `ref` has other content in it than `old` had.
    """
    editor = Editor(trees, rooted(ref))
    for path, before, after in trees.differences(WORKSPACE, old, new, lambda _: True):
        # The editor raises ValueError if the path's folder is gone already.
        with contextlib.suppress(ValueError):
            if not after:
                if not _is_modified_folder(trees, ref, path, before):
                    editor.put(path, None)
            elif after[0] == FOLDER:
                editor.put_folder(path, after[: META.size])
            elif not before or not _is_same_file(before, after):
                editor.put(path, with_new_time(after))
    return folder_ref(editor.finish()[WORKSPACE])


def _is_same_file(one: bytes, other: bytes) -> bool:
    """Return whether two entries have the same kind, mode and content, whatever their times."""
    one_meta = filestream.fields(one)
    other_meta = filestream.fields(other)
    return (
        one_meta.kind == other_meta.kind
        and one_meta.mode == other_meta.mode
        and ref_of(one) == ref_of(other)
    )


def _is_modified_folder(trees: Trees, ref: bytes, path: bytes, before: bytes | None) -> bool:
    """Return whether the tree `ref` has a non-empty folder at `path` that differs from `before`.

    `path` starts with `WORKSPACE`, and `before` is the entry that an earlier input had there.
    """
    relative = path[len(WORKSPACE) + 1 :]
    content_now = folder_ref(trees.find(ref, relative))
    return bool(content_now) and content_now != folder_ref(before)
