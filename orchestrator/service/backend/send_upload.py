"""The caller's side of `StoreInput`: offers blocks by hash, and sends those that are wanted."""

import collections
import concurrent.futures
import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from fumehood.sandbox.config.options import MIB
from fumehood.sandbox.contract import compression, filestream, protocol
from fumehood.sandbox.contract.filestream import BLOCK, Record
from fumehood.sandbox.queue.streams import Stream

T = TypeVar("T")
_BATCH_BYTES, _BATCH_RECORDS = 4 * MIB, 2000
_OFFERED_AHEAD, _PACKED_AHEAD = 3, 2  # batches
# After so many batches in a row that the store lacked, only one block in `_SAMPLE` is offered.
_NEW_BATCHES, _SAMPLE = 8, 8


class _Batch(NamedTuple):
    records: list[Record]
    offered: dict[int, bytes]  # hashes, by the place of their record


def send(stream: Stream, records: Iterable[Record]) -> None:
    """While one batch is read, the worker looks up an earlier one, and a thread compresses.

    The worker hashes what it gets anyway, so an input that proves to be new is only sampled. If
    it turns out to have a stored part after all, the batches under way are sent in vain.
    """
    new_in_a_row = 0

    def offer(batch: list[Record]) -> _Batch:
        blocks = [at for at, record in enumerate(batch) if record[0][0] == BLOCK]
        chosen = blocks[::_SAMPLE] if new_in_a_row >= _NEW_BATCHES else blocks
        offered = {at: hashlib.sha256(batch[at][2]).digest() for at in chosen}
        stream.send(protocol.OFFER + b"".join(offered.values()))
        return _Batch(batch, offered)

    def answer(batch: _Batch) -> concurrent.futures.Future[list[bytes]]:
        nonlocal new_in_a_row
        wanted = zip(batch.offered.items(), stream.receive() or b"", strict=True)
        stored = {at: digest for (at, digest), is_wanted in wanted if not is_wanted}
        # A few are stored even in a new input, as copies of its own earlier files.
        new_in_a_row = new_in_a_row + 1 if 4 * len(stored) < len(batch.offered) else 0
        return thread.submit(_packed, batch.records, stored)

    filestream.keep_buffers(16 * MIB)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        offers = _ahead(map(offer, _batches(records)), _OFFERED_AHEAD)
        for packing in _ahead(map(answer, offers), _PACKED_AHEAD):
            for chunk in packing.result():
                stream.send(protocol.FILES + chunk)
    stream.end()


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record[2])
        if size >= _BATCH_BYTES or len(batch) >= _BATCH_RECORDS:
            yield batch
            batch, size = [], 0
    yield batch


def _packed(batch: list[Record], stored: dict[int, bytes]) -> list[bytes]:
    """No chunk spans two batches, as the worker may read all the blocks that one names."""
    chunks: list[bytes] = []
    out = filestream.Writer(chunks.append)
    for at, (meta, path, data) in enumerate(batch):
        if meta[0] == BLOCK:
            path, data = (stored[at], b"") if at in stored else (b"", compression.quick(data))
        out.add(meta, path, data)
    out.flush()
    return chunks


def _ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Each item, once so many more have been made."""
    made: collections.deque[T] = collections.deque()
    for item in items:
        made.append(item)
        if len(made) > count:
            yield made.popleft()
    yield from made
