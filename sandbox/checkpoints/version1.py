"""Converts what fumehood 0.1.0 stored. There, a checkpoint was a delta on top of its parent's.

A delta is zstd of a 4-byte length and a JSON header, then the content of each "file" entry:

    {"version": 1, "shell": [directory, definitions], "gone": [path, ...],
     "entries": [[path, kind, mode, mtime_ns, detail], ...]}

`detail` is the size of a file, the target of a symlink, or the earlier path of a hardlink. Content
is a list of extents (offset, length, bytes) that ends with length 0. A guest wrote it all, so it
goes through the same `Builder` as any save.
"""

import contextlib
import io
import json
import os
import secrets
import struct
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import zstandard

from fumehood.sandbox.checkpoints import archives, editor
from fumehood.sandbox.checkpoints.builder import Allowance, Builder
from fumehood.sandbox.checkpoints.editor import Editor, Roots
from fumehood.sandbox.checkpoints.state import WORKSPACE, State, rooted
from fumehood.sandbox.checkpoints.store import Store, store_failure
from fumehood.sandbox.checkpoints.tree import Trees, folder_ref
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK_SIZE, META
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.records import Checkpoint, Source
from fumehood.tools.result import Json

# A checkpoint whose delta is damaged has this in place of the name of its state.
LOST = "lost"

_HEADER_LENGTH = struct.Struct(">I")
_EXTENT = struct.Struct(">QI")
_KINDS = {
    "dir": filestream.FOLDER,
    "file": filestream.FILE,
    "symlink": filestream.SYMLINK,
    "fifo": filestream.FIFO,
}
# Any of these means that a delta, or one that it builds on, is missing or damaged.
_DAMAGE_ERRORS = (
    FileNotFoundError,
    zstandard.ZstdError,
    ValueError,
    LookupError,
    TypeError,
    struct.error,
)
# A sandbox's policy may have changed since its deltas were stored, so they get a generous limit.
_GENEROUS_POLICY = Policy(disk=1024 * 1024 * MIB)
_BYTES_PER_READ = 4 * MIB


def convert(
    store: Store,
    trees: Trees,
    stored: list[Json],
    inputs: dict[str, bytes],
    progress: Callable[[], None],
) -> list[Checkpoint]:
    """Convert a sandbox's 0.1.0 checkpoints, flush their blocks, and return the new checkpoints.

    `stored` has the old checkpoints, oldest first. `inputs` has the compressed record of what each
    call copied in, by call id. `progress` is called at every read. A checkpoint that damage keeps
    from being rebuilt gets the state `LOST`. Raises `Failure` if the store fails.
    """
    states: dict[int, State] = {0: State()}
    converted = []
    for old in stored:
        name = LOST
        try:
            with contextlib.suppress(*_DAMAGE_ERRORS):
                parent = states[old["parent"]]
                state = _apply_delta(store, trees, parent, old, progress)
                previous = states.get(old["previous"], parent)
                state = state._replace(base=previous.base, inputs=previous.inputs)
                if record := inputs.get(old["call"]):
                    state = _record_input(trees, state, json.loads(zlib.decompress(record)))
                name = state.save(trees.blocks)
                states[old["number"]] = state
        except OSError as error:
            raise store_failure("converting", error) from None
        converted.append(
            Checkpoint(old["number"], name, old["size"], old["call"], old["label"], old["at"])
        )
    trees.blocks.flush()
    return converted


class _StoredObjectReader(io.RawIOBase):
    """An object of the store, as a file that is read once from start to end."""

    def __init__(self, store: Store, name: str) -> None:
        """Open the object `name`. Raises `FileNotFoundError` if the store does not have it."""
        self._store = store
        self._name = name
        self._position = 0
        size = store.size(name)
        if size is None:
            raise FileNotFoundError(name)
        self._size = size

    def read(self, size: int = -1) -> bytes:
        """Return up to `size` more bytes, or none at the end. `size` must not be negative."""
        start = self._position
        self._position = min(start + size, self._size)
        if start >= self._position:
            return b""
        return self._store.read(self._name, [(start, self._position)])[0]


def _apply_delta(
    store: Store, trees: Trees, parent: State, checkpoint: Json, progress: Callable[[], None]
) -> State:
    """Apply a 0.1.0 checkpoint's delta to its parent's files, and return the resulting state.

    Only the state's roots and shell are set. Raises one of `_DAMAGE_ERRORS` if the delta is missing
    or damaged.
    """
    source: Any = _StoredObjectReader(store, checkpoint["object"])
    delta = zstandard.ZstdDecompressor().stream_reader(source, read_size=_BYTES_PER_READ)

    def read_exactly(size: int) -> bytes:
        """Return the delta's next `size` bytes. Raises `ValueError` if it has fewer left."""
        progress()
        if size <= checkpoint["size"]:
            data = delta.read(size)
            if len(data) == size:
                return data
        raise ValueError("the delta ends early")

    (header_length,) = _HEADER_LENGTH.unpack(read_exactly(_HEADER_LENGTH.size))
    header = json.loads(read_exactly(header_length))
    builder = Builder(trees, parent.roots, Allowance(_GENEROUS_POLICY), {})
    for path in sorted(map(os.fsencode, header["gone"]), reverse=True):
        if editor.find(trees, parent.roots, path):
            builder.add(filestream.meta(filestream.REMOVE), path, b"")
    _add_entries(builder, header["entries"], read_exactly)
    if delta.read(1):  # Reading past the end also checks zstd's checksum.
        raise ValueError("the delta is too long")
    builder.add(filestream.meta(filestream.SHELL), b"", _shell_record_data(header["shell"]))
    roots = _add_hard_links(trees, builder.finish(), header["entries"])
    return State(roots, builder.states[filestream.SHELL])


def _add_entries(builder: Builder, entries: list[Any], read: Callable[[int], bytes]) -> None:
    """Add a delta's entries to `builder`, except its hard links. `read` gives the files' content.

    A file that a hard link points to gets a link id, which its other names will share.
    """
    link_ids = {}
    for _, kind, _, _, first_path in entries:
        if kind == "hardlink":
            link_ids[first_path] = secrets.randbits(63) | 1  # A link id must be odd.
    for path, kind, mode, mtime, detail in entries:
        if kind == "hardlink":
            continue
        target = os.fsencode(detail) if kind == "symlink" else b""
        size = detail if kind == "file" else len(target)
        meta = filestream.meta(_KINDS[kind], mode, mtime, size, link_ids.get(path, 0))
        builder.add(meta, os.fsencode(path), target)
        if kind == "file":
            for offset, data in _read_file_blocks(read):
                builder.add(filestream.block_meta(offset), b"", data)


def _add_hard_links(trees: Trees, roots: Roots, entries: list[Any]) -> Roots:
    """Return `roots` with the hard links among a delta's entries added, each as its file's entry.

    If a link does not point to a file, whatever is at the link's path is removed.
    """
    links = Editor(trees, roots)
    for path, kind, _, _, first_path in entries:
        if kind == "hardlink":
            first = editor.find(trees, roots, os.fsencode(first_path))
            links.put(os.fsencode(path), first if first and first[0] == filestream.FILE else None)
    return links.finish()


def _shell_record_data(shell: list[str]) -> bytes:
    """Return the data of a SHELL record, given a delta's shell directory and definitions."""
    folder, definitions = map(os.fsencode, shell)
    script = b""
    if definitions:
        script = b"shopt -s extglob\n" + definitions + b"shopt -u extglob\n"
    return folder + b"\0" + script


def _read_file_blocks(read: Callable[[int], bytes]) -> Iterator[tuple[int, bytes]]:
    """Read one file's extents from a delta, and yield the offset and the data of each block.

    Adjacent extents are joined, and cut at multiples of `BLOCK_SIZE`, as a guest would cut them.
    """
    pending = b""
    pending_offset = 0
    while True:
        offset, length = _EXTENT.unpack(read(_EXTENT.size))
        is_end = length == 0
        if pending and (is_end or offset != pending_offset + len(pending)):
            yield pending_offset, pending
            pending = b""
        if is_end:
            return
        if not pending:
            pending_offset = offset
        pending += read(length)
        to_boundary = BLOCK_SIZE - pending_offset % BLOCK_SIZE
        while len(pending) >= to_boundary:
            yield pending_offset, pending[:to_boundary]
            pending_offset += to_boundary
            pending = pending[to_boundary:]
            to_boundary = BLOCK_SIZE


def _record_input(trees: Trees, state: State, record: Json) -> State:
    """Return `state` with the input that a 0.1.0 record describes added to its inputs and base.

    The record lists only the files' names. Their content is taken from `state`, which must be that
    of the checkpoint just after the input.
    """
    input_tree = Editor(trees, rooted(b""))
    for file in record["files"]:
        path = WORKSPACE
        for name in os.fsencode(file).split(b"/"):
            path += b"/" + name
            entry = editor.find(trees, state.roots, path)
            if not entry:
                break
            if entry[0] == filestream.FOLDER:
                input_tree.put_folder(path, entry[: META.size])
            else:
                input_tree.put(path, entry)
    source = _source_of(record)
    return state.with_input_recorded(trees, source, folder_ref(input_tree.finish()[WORKSPACE]))


def _source_of(record: Json) -> Source:
    """Return where an input came from, given its 0.1.0 record."""
    return Source(
        folder=record["origin"],
        is_whole=record["is_folder"],
        prefix=record["prefix"],
        rules=record["rules"],
    )


def queued_input(trees: Trees, chunks: Iterable[bytes], record: bytes) -> tuple[Source, bytes]:
    """Store an input that a 0.1.0 client left in Redis, and return its source and its tree's ref.

    `chunks` make up a tar from the user's own client, and `record` is its compressed description.
    """
    builder = Builder(trees, rooted(b""), Allowance(_GENEROUS_POLICY), {})
    with tempfile.TemporaryFile() as spool:
        spool.writelines(chunks)
        spool.seek(0)
        with tarfile.open(fileobj=spool, mode="r:") as archive:
            archives.add(builder, archive, WORKSPACE)
    source = _source_of(json.loads(zlib.decompress(record)))
    return source, folder_ref(builder.finish()[WORKSPACE])
