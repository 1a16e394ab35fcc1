"""A pack: one object of the store, which holds many blocks and a table of them.

"fumehood pack 2\\n"  each block as a frame  (SHA-256, length) for each  their count

compression.py says what a frame is.
"""

import secrets
import struct
from collections.abc import Iterable

from fumehood.sandbox.checkpoints.store import Store
from fumehood.sandbox.queue.catalog import Listing

_MAGIC = b"fumehood pack 2\n"
_ROW, _COUNT = struct.Struct(">32sI"), struct.Struct(">I")
_SUFFIX = ".pack"


def is_pack(name: str) -> bool:
    return name.endswith(_SUFFIX)


def writer_of(name: str) -> str:
    """The token under which an object was written. While that lease lasts, it may be on its way."""
    return name.partition("-")[0]


def write(store: Store, token: str, frames: Iterable[tuple[bytes, bytes]]) -> Listing:
    """Store compressed blocks, each given with its hash. Raises `OSError`."""
    name, rows, parts = f"{token}-{secrets.token_hex(5)}{_SUFFIX}", [], []
    for digest, frame in frames:
        rows.append(_ROW.pack(digest, len(frame)))
        parts.append(frame)
    table = b"".join(rows)
    store.put(name, b"".join([_MAGIC, *parts, table, _COUNT.pack(len(rows))]))
    return Listing(name, table, len(_MAGIC), sum(map(len, parts)))


def listing(store: Store, name: str, size: int) -> Listing | None:
    """The table of a pack of that size, or None if it is not a whole one. Raises `OSError`."""
    if size < len(_MAGIC) + _COUNT.size:
        return None
    magic, count = store.read(name, [(0, len(_MAGIC)), (size - _COUNT.size, size)])
    start = size - _COUNT.size - _COUNT.unpack(count)[0] * _ROW.size
    if magic != _MAGIC or not len(_MAGIC) <= start < size - _COUNT.size:
        return None
    (table,) = store.read(name, [(start, size - _COUNT.size)])
    payload = sum(length for _, length in _ROW.iter_unpack(table))
    return Listing(name, table, len(_MAGIC), payload) if len(_MAGIC) + payload == start else None
