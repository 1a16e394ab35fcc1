"""Reads and writes packs. A pack is one object of the store, with many blocks and a table of them.

Its parts are, in order:

    the line "fumehood pack 2"
    each block, as a frame (compression.py says what that is)
    the table, with a row for each block: its SHA-256, and its frame's length in four bytes
    the number of rows, in four bytes
"""

import secrets
import struct
from collections.abc import Iterable

from fumehood.sandbox.checkpoints.store import Store
from fumehood.sandbox.queue.catalog import Listing

_MAGIC = b"fumehood pack 2\n"
_ROW = struct.Struct(">32sI")
_ROW_COUNT = struct.Struct(">I")
_SUFFIX = ".pack"


def is_pack(name: str) -> bool:
    """Return whether the name of an object in the store is that of a pack."""
    return name.endswith(_SUFFIX)


def writer_of(name: str) -> str:
    """Return the token of the lease under which the object with this name was written.

    While that lease lasts, the object may belong to a save that is not yet committed.
    """
    return name.partition("-")[0]


def write(store: Store, token: str, frames: Iterable[tuple[bytes, bytes]]) -> Listing:
    """Store blocks as one new pack, and return its listing for the catalog. Raises `OSError`.

    `frames` gives each block's hash and compressed bytes. `token` is that of the writer's lease,
    and becomes part of the pack's name.
    """
    name = f"{token}-{secrets.token_hex(5)}{_SUFFIX}"
    rows = []
    payload = []
    for digest, frame in frames:
        rows.append(_ROW.pack(digest, len(frame)))
        payload.append(frame)
    table = b"".join(rows)
    store.put(name, b"".join([_MAGIC, *payload, table, _ROW_COUNT.pack(len(rows))]))
    return Listing(name, table, len(_MAGIC), sum(map(len, payload)))


def read_listing(store: Store, name: str, size: int) -> Listing | None:
    """Read the table of the pack `name`, which is `size` bytes long, and return its listing.

    Returns None if the object is not a whole pack. Raises `OSError`.
    """
    if size < len(_MAGIC) + _ROW_COUNT.size:
        return None
    table_end = size - _ROW_COUNT.size
    magic, packed_count = store.read(name, [(0, len(_MAGIC)), (table_end, size)])
    (row_count,) = _ROW_COUNT.unpack(packed_count)
    table_start = table_end - row_count * _ROW.size
    if magic != _MAGIC or not len(_MAGIC) <= table_start < table_end:
        return None
    (table,) = store.read(name, [(table_start, table_end)])
    payload_size = sum(length for _, length in _ROW.iter_unpack(table))
    if len(_MAGIC) + payload_size != table_start:
        return None
    return Listing(name, table, len(_MAGIC), payload_size)
