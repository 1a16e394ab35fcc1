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
    SESSION        as data, the JSON of the services and the image's variables

It is sent to the guest, so it is plain Python 3.9.
"""

from __future__ import annotations

import errno
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

FOLDER, FILE, SYMLINK, FIFO, BLOCK, REMOVE, GRAFT, SHELL, SESSION = range(1, 10)

BLOCK_SIZE = 512 * 1024
# A path has at most this many bytes. Linux takes 4,096.
MAX_PATH = 4000
# As a uid or a gid, this stands for the sandbox's own, whatever its image makes that.
OWN = 0xFFFFFFFF
# As a link id, this says that the content is the image's, and is not stored. Real ids are odd.
FROM_IMAGE = 2
META = struct.Struct(">BHIIqQQ")
_LENGTHS = struct.Struct(">HI")
_HEADER_SIZE = META.size + _LENGTHS.size
_MAX_DATA = 3 * 1024 * 1024
_BATCH_SIZE = 400 * 1024
# Where the file system does not reveal holes, all of a sparse file must be read, up to this size.
_MAX_BLIND_SPARSE = 16 << 30
_MAX_MTIME = 2**63 - 1
# `st_blocks` counts in units of this many bytes.
_STAT_BLOCK_SIZE = 512

# A record is a packed meta, a path and data. The first byte of the meta is the record's kind.
Record = tuple[bytes, bytes, bytes]


class Meta(NamedTuple):
    """The unpacked fields of `META`, which describe a file or another kind of record."""

    kind: int
    mode: int
    uid: int
    gid: int
    # The time of the last change is in nanoseconds.
    mtime: int
    size: int
    # All the names of a file with hard links share this id. It is 0 for a file with one name.
    link: int


_SIZE_FIELD = Meta._fields.index("size")


def meta(kind: int, mode: int = 0, mtime: int = 0, size: int = 0, link: int = 0) -> bytes:
    """Return the packed meta of a record, with the sandbox's own user as the owner."""
    return META.pack(kind, mode, OWN, OWN, clamped(mtime), size, link)


def clamped(mtime: int) -> int:
    """Return a time in nanoseconds, limited to what a meta holds: the years 1678 to 2262."""
    if -_MAX_MTIME <= mtime <= _MAX_MTIME:
        return mtime
    return _MAX_MTIME if mtime > 0 else -_MAX_MTIME


def fields(packed: bytes) -> Meta:
    """Unpack the meta at the start of `packed`. Any bytes after the meta are ignored."""
    return Meta(*META.unpack_from(packed))


def size_of(packed: bytes) -> int:
    """Return the `size` field of a packed meta, which is quicker than building a whole `Meta`."""
    size: int = META.unpack_from(packed)[_SIZE_FIELD]
    return size


def block_meta(offset: int) -> bytes:
    """Return the packed meta of a BLOCK record whose data belongs at `offset` in its file."""
    return META.pack(BLOCK, 0, 0, 0, 0, offset, 0)


def keep_buffers(size: int) -> None:
    """Spare a transfer from having its freed buffers returned to the kernel, and faulted in again.

    Allocating and freeing `size` bytes once makes glibc keep twice as much for reuse from then on.
    """
    bytes(size)


class RecordWriter:
    """Encodes records, and sends them on in batches."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        """Make a writer that calls `send` with the bytes of each batch of records."""
        self._send = send
        self._parts: list[bytes] = []
        self._size = 0

    def add(self, packed: bytes, path: bytes = b"", data: bytes = b"") -> None:
        """Add a record whose meta is `packed` to the batch, and send the batch if it is full."""
        self._parts += (packed, _LENGTHS.pack(len(path), len(data)), path, data)
        self._size += _HEADER_SIZE + len(path) + len(data)
        if self._size >= _BATCH_SIZE:
            self.flush()

    def flush(self) -> None:
        """Send the records that are waiting, if there are any."""
        if self._parts:
            parts = self._parts
            self._parts = []
            self._size = 0
            self._send(b"".join(parts))


def encoded(records: Iterable[Record]) -> Iterator[bytes]:
    """Encode records, and yield them as chunks of bytes, many records to a chunk."""
    ready: list[bytes] = []
    writer = RecordWriter(ready.append)
    for record in records:
        writer.add(*record)
        if ready:
            yield ready.pop()
    writer.flush()
    yield from ready


class RecordReader:
    """Finds the records in chunks of bytes, wherever those are cut."""

    def __init__(self) -> None:
        # These bytes are the start of a record that is not yet whole.
        self.rest = b""

    def feed(self, chunk: bytes) -> list[Record]:
        """Take the stream's next chunk, and return the records that the chunk completes.

        Raises `ValueError` for a record that is too large.
        """
        buffer = self.rest + chunk
        buffer_size = len(buffer)
        unpack_lengths = _LENGTHS.unpack_from
        records = []
        start = 0
        while start + _HEADER_SIZE <= buffer_size:
            meta_end = start + META.size
            path_length, data_length = unpack_lengths(buffer, meta_end)
            if data_length > _MAX_DATA:
                raise ValueError("a record is too large")
            path_start = start + _HEADER_SIZE
            data_start = path_start + path_length
            end = data_start + data_length
            if end > buffer_size:
                break
            records.append(
                (buffer[start:meta_end], buffer[path_start:data_start], buffer[data_start:end])
            )
            start = end
        self.rest = buffer[start:]
        return records


def decoded(chunks: Iterable[bytes]) -> Iterator[Record]:
    """Yield the records in chunks of bytes. Raises `ValueError` if one is cut off or too large."""
    reader = RecordReader()
    for chunk in chunks:
        yield from reader.feed(chunk)
    if reader.rest:
        raise ValueError("the last record is cut off")


def blocks_of(fd: int, info: os.stat_result) -> Iterator[tuple[int, bytes]]:
    """Yield an open file's content in blocks, each as (offset, bytes), and skip the holes.

    Reading stops at the size in `info`, and no block crosses a multiple of `BLOCK_SIZE`. Where
    the file system does not reveal holes, a sparse file's blocks of zeros are skipped instead, and
    `OSError` is raised if that file is too large to read through.
    """
    size = info.st_size
    offset = 0
    skips_zeros = False
    # The run of data that `offset` is in ends here. For a sparse file, that is yet to be found.
    data_end = size if info.st_blocks * _STAT_BLOCK_SIZE >= size else 0
    while offset < size:
        if offset >= data_end:
            try:
                offset, data_end = _next_data(fd, offset)
                data_end = min(data_end, size)
            except OSError as error:
                if error.errno == errno.ENXIO:
                    # Only a hole is left.
                    return
                if size > _MAX_BLIND_SPARSE:
                    why = "a sparse file is over 16g, and this file system does not reveal holes"
                    raise OSError(why) from None
                data_end = size
                skips_zeros = True
        length = min(data_end - offset, BLOCK_SIZE - offset % BLOCK_SIZE)
        data = os.pread(fd, max(length, 0), offset)
        if not data:
            return
        if not skips_zeros or data != bytes(len(data)):
            yield offset, data
        offset += len(data)


def _next_data(fd: int, offset: int) -> tuple[int, int]:
    """Return the start and the end of a sparse file's first data at or after `offset`.

    Raises `OSError`, with ENXIO if only a hole is left.
    """
    # The hole is looked for first, because on macOS SEEK_DATA skips the data that it starts in.
    end = os.lseek(fd, offset, os.SEEK_HOLE)
    if end > offset:
        return offset, end
    start = os.lseek(fd, offset, os.SEEK_DATA)
    return start, os.lseek(fd, start, os.SEEK_HOLE)
