"""Files as a stream of records. The guest, the worker and the client all read and write it.

A record is `META`, the lengths of a path and of some data, then those two. What a kind uses:

    FOLDER, FIFO   the path and its meta
    SYMLINK        the same, and the target as data
    FILE           the same, with its size. Its content is the BLOCK records that follow.
    BLOCK          `size` is the offset. The path may be the block's SHA-256, and then the data
                   may be left out. What no block covers is a hole.
    REMOVE         the path, with all below it
    GRAFT          a folder's new path, and as data the path that it had at the last checkpoint
    SHELL          as data, the shell's directory, a NUL, and a script that restores its state

It is sent to the guest, so it is plain Python 3.9.
"""

from __future__ import annotations

import errno
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

FOLDER, FILE, SYMLINK, FIFO, BLOCK, REMOVE, GRAFT, SHELL = range(1, 9)

BLOCK_SIZE = 512 * 1024
MAX_PATH = 4000  # bytes; Linux takes 4,096
OWN = 0xFFFFFFFF  # as a uid or gid: the sandbox's own, whatever its image makes that
FROM_IMAGE = 2  # as a link id, which is otherwise odd: the content is the image's, and not stored
META = struct.Struct(">BHIIqQQ")
_LENGTHS = struct.Struct(">HI")
_HEAD = META.size + _LENGTHS.size
_MAX_DATA = 3 * 1024 * 1024
_BATCH = 400 * 1024
_MAX_BLIND_SPARSE = 16 << 30  # all of such a file must be read
_LATEST = 2**63 - 1

Record = tuple[bytes, bytes, bytes]  # meta, path, data. The first byte of the meta is the kind.


class Meta(NamedTuple):
    """The fields of `META`."""

    kind: int
    mode: int
    uid: int
    gid: int
    mtime: int  # nanoseconds
    size: int
    link: int  # not 0 for a file with several names, and then the same for all of them


def meta(kind: int, mode: int = 0, mtime: int = 0, size: int = 0, link: int = 0) -> bytes:
    """For something that the sandbox's own user owns."""
    return META.pack(kind, mode, OWN, OWN, clamped(mtime), size, link)


def clamped(mtime: int) -> int:
    """A time within what the format holds, which is the years 1678 to 2262."""
    return mtime if -_LATEST <= mtime <= _LATEST else _LATEST if mtime > 0 else -_LATEST


def fields(packed: bytes) -> Meta:
    """The meta at the start of some bytes."""
    return Meta(*META.unpack_from(packed))


def size_of(packed: bytes) -> int:
    """That one field, which is quicker than all of them."""
    size: int = META.unpack_from(packed)[5]
    return size


def block_meta(offset: int) -> bytes:
    """Of a BLOCK."""
    return META.pack(BLOCK, 0, 0, 0, 0, offset, 0)


def keep_buffers(size: int) -> None:
    """Spare a transfer from having its freed buffers returned to the kernel, and faulted in again.

    It allocates and frees that much on purpose: from then on, glibc keeps twice as much for reuse.
    """
    bytes(size)


class Writer:
    """Passes records to `send`, many at a time."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self._send = send
        self._parts: list[bytes] = []
        self._size = 0

    def add(self, packed: bytes, path: bytes = b"", data: bytes = b"") -> None:
        """Write one record."""
        self._parts += (packed, _LENGTHS.pack(len(path), len(data)), path, data)
        self._size += _HEAD + len(path) + len(data)
        if self._size >= _BATCH:
            self.flush()

    def flush(self) -> None:
        """Send what is waiting, if anything is."""
        if self._parts:
            parts, self._parts, self._size = self._parts, [], 0
            self._send(b"".join(parts))


def encoded(records: Iterable[Record]) -> Iterator[bytes]:
    """Records as chunks of bytes."""
    ready: list[bytes] = []
    writer = Writer(ready.append)
    for record in records:
        writer.add(*record)
        if ready:
            yield ready.pop()
    writer.flush()
    yield from ready


class Reader:
    """Finds the records in chunks of bytes, wherever those are cut."""

    def __init__(self) -> None:
        self.rest = b""  # the start of a record that is not yet whole

    def feed(self, chunk: bytes) -> list[Record]:
        """The records that this chunk completes. Raises `ValueError` for an oversized one."""
        data, at, records = self.rest + chunk, 0, []
        size, lengths = len(data), _LENGTHS.unpack_from
        while at + _HEAD <= size:
            path_length, data_length = lengths(data, at + META.size)
            if data_length > _MAX_DATA:
                raise ValueError("a record is too large")
            middle = at + _HEAD + path_length
            if middle + data_length > size:
                break
            start, at = at, middle + data_length
            records.append(
                (data[start : start + META.size], data[start + _HEAD : middle], data[middle:at])
            )
        self.rest = data[at:]
        return records


def decoded(chunks: Iterable[bytes]) -> Iterator[Record]:
    """Raises `ValueError` if the bytes are not whole records."""
    reader = Reader()
    for chunk in chunks:
        yield from reader.feed(chunk)
    if reader.rest:
        raise ValueError("the last record is cut off")


def blocks_of(fd: int, info: os.stat_result) -> Iterator[tuple[int, bytes]]:
    """An open file's content up to its size in `info`, as (offset, bytes), without its holes."""
    size, offset, is_blind = info.st_size, 0, False
    end = size if info.st_blocks * 512 >= size else 0  # of the data that `offset` is in
    while offset < size:
        if offset >= end:
            try:
                offset = os.lseek(fd, offset, os.SEEK_DATA)
                end = min(os.lseek(fd, offset, os.SEEK_HOLE), size)
            except OSError as error:
                if error.errno == errno.ENXIO:  # only a hole is left
                    return
                if size > _MAX_BLIND_SPARSE:
                    why = "a sparse file is over 16g, and this file system does not reveal holes"
                    raise OSError(why) from None
                end, is_blind = size, True
        data = os.pread(fd, max(min(end - offset, BLOCK_SIZE - offset % BLOCK_SIZE), 0), offset)
        if not data:
            return
        if not is_blind or data != bytes(len(data)):
            yield offset, data
        offset += len(data)
