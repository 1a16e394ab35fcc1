"""Converts what 0.1.0 stored. There, a checkpoint was a delta on top of its parent's.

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
from fumehood.sandbox.checkpoints.editor import Editor
from fumehood.sandbox.checkpoints.state import WORKSPACE, State, rooted
from fumehood.sandbox.checkpoints.store import Store, store_failure
from fumehood.sandbox.checkpoints.tree import Trees, folder_ref
from fumehood.sandbox.config.options import MIB
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK_SIZE, META
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.records import Checkpoint, Source
from fumehood.tools.result import Json

_LENGTH, _EXTENT = struct.Struct(">I"), struct.Struct(">QI")
_KINDS = {
    "dir": filestream.FOLDER,
    "file": filestream.FILE,
    "symlink": filestream.SYMLINK,
    "fifo": filestream.FIFO,
}
_DAMAGE = (FileNotFoundError, zstandard.ZstdError, ValueError, LookupError, TypeError, struct.error)
_ROOMY = Policy(disk=1024 * 1024 * MIB)  # the policy that it was stored under may have changed
LOST = "lost"  # in place of the state of a checkpoint whose delta is damaged


def convert(
    store: Store,
    trees: Trees,
    stored: list[Json],
    inputs: dict[str, bytes],
    progress: Callable[[], None],
) -> list[Checkpoint]:
    """The whole history in today's format, in flushed blocks. Raises `Failure`."""
    states: dict[int, State] = {0: State()}
    converted = []
    for old in stored:
        name = LOST
        try:
            with contextlib.suppress(*_DAMAGE):
                state = _applied(store, trees, states[old["parent"]], old, progress)
                before = states.get(old["previous"], states[old["parent"]])
                state = state._replace(base=before.base, inputs=before.inputs)
                if record := inputs.get(old["call"]):
                    state = _with_input(trees, state, json.loads(zlib.decompress(record)))
                states[old["number"]], name = state, state.save(trees.blocks)
        except OSError as error:
            raise store_failure("converting", error) from None
        converted.append(
            Checkpoint(old["number"], name, old["size"], old["call"], old["label"], old["at"])
        )
    trees.blocks.flush()
    return converted


class _Object(io.RawIOBase):
    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name, self._at = store, name, 0
        if (size := store.size(name)) is None:
            raise FileNotFoundError(name)
        self._size = size

    def read(self, size: int = -1) -> bytes:
        start, self._at = self._at, min(self._at + size, self._size)
        return self._store.read(self._name, [(start, self._at)])[0] if start < self._at else b""


def _applied(
    store: Store, trees: Trees, parent: State, checkpoint: Json, progress: Callable[[], None]
) -> State:
    source: Any = _Object(store, checkpoint["object"])
    delta = zstandard.ZstdDecompressor().stream_reader(source, read_size=4 * MIB)

    def read(size: int) -> bytes:
        progress()
        if size > checkpoint["size"] or len(data := delta.read(size)) != size:
            raise ValueError("the delta ends early")
        return data

    header = json.loads(read(_LENGTH.unpack(read(_LENGTH.size))[0]))
    builder = Builder(trees, parent.roots, Allowance(_ROOMY), {})
    for path in sorted(map(os.fsencode, header["gone"]), reverse=True):
        if editor.find(trees, parent.roots, path):
            builder.add(filestream.meta(filestream.REMOVE), path, b"")
    linked = {
        detail: secrets.randbits(63) | 1
        for _, kind, _, _, detail in header["entries"]
        if kind == "hardlink"
    }
    for path, kind, mode, mtime, detail in header["entries"]:
        if kind != "hardlink":
            target = os.fsencode(detail) if kind == "symlink" else b""
            size = detail if kind == "file" else len(target)
            meta = filestream.meta(_KINDS[kind], mode, mtime, size, linked.get(path, 0))
            builder.add(meta, os.fsencode(path), target)
        for offset, data in _blocks(read) if kind == "file" else ():
            builder.add(filestream.block_meta(offset), b"", data)
    if delta.read(1):  # reading past the end also checks zstd's checksum
        raise ValueError("the delta is too long")
    folder, definitions = map(os.fsencode, header["shell"])
    script = definitions and b"shopt -s extglob\n" + definitions + b"shopt -u extglob\n"
    builder.add(filestream.meta(filestream.SHELL), b"", folder + b"\0" + script)
    roots = builder.finish()
    names = Editor(trees, roots)
    for path, kind, _, _, detail in header["entries"]:
        if kind == "hardlink":
            first = editor.find(trees, roots, os.fsencode(detail))
            names.put(os.fsencode(path), first if first and first[0] == filestream.FILE else None)
    return State(names.finish(), builder.shell or b"")


def _blocks(read: Callable[[int], bytes]) -> Iterator[tuple[int, bytes]]:
    """A file's extents, cut where a guest would cut them today."""
    start, held = 0, b""
    while True:
        offset, length = _EXTENT.unpack(read(_EXTENT.size))
        if held and (not length or offset != start + len(held)):
            yield start, held
            held = b""
        if not length:
            return
        start, held = start if held else offset, held + read(length)
        while len(held) >= (room := BLOCK_SIZE - start % BLOCK_SIZE):
            yield start, held[:room]
            start, held = start + room, held[room:]


def _with_input(trees: Trees, state: State, record: Json) -> State:
    """0.1.0 listed an input's files, whose content is that of the checkpoint after it."""
    subset = Editor(trees, rooted(b""))
    for name in record["files"]:
        path = WORKSPACE
        for step in os.fsencode(name).split(b"/"):
            path += b"/" + step
            if not (entry := editor.find(trees, state.roots, path)):
                break
            if entry[0] == filestream.FOLDER:
                subset.put_folder(path, entry[: META.size])
            else:
                subset.put(path, entry)
    return state.with_base(trees, _source(record), folder_ref(subset.finish()[WORKSPACE]))


def _source(record: Json) -> Source:
    return Source(
        folder=record["origin"],
        is_whole=record["is_folder"],
        prefix=record["prefix"],
        rules=record["rules"],
    )


def queued_input(trees: Trees, chunks: Iterable[bytes], record: bytes) -> tuple[Source, bytes]:
    """The source and the tree of an input that waited in Redis, as a tar from the user's client."""
    builder = Builder(trees, rooted(b""), Allowance(_ROOMY), {})
    with tempfile.TemporaryFile() as spool:
        spool.writelines(chunks)
        spool.seek(0)
        with tarfile.open(fileobj=spool, mode="r:") as archive:
            archives.add(builder, archive, WORKSPACE)
    return _source(json.loads(zlib.decompress(record))), folder_ref(builder.finish()[WORKSPACE])
