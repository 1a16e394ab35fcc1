"""Does the caller's side of `StoreInput`: offers blocks by hash, and sends the wanted ones."""

import collections
import concurrent.futures
import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from fumehood.orchestrator.api.interface import MessageStream
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract import compression, filestream, protocol
from fumehood.sandbox.contract.filestream import BLOCK, Record

T = TypeVar("T")
# A batch ends once it has this many bytes, or this many records.
_BATCH_BYTES = 4 * MIB
_BATCH_RECORDS = 2000
# This many further batches are offered before the answer for one is read.
_OFFERED_AHEAD = 3
# This many further batches are given to the packing thread before one is sent.
_PACKED_AHEAD = 2
# After this many batches in a row that the store lacked, only one block in `_SAMPLE` is offered.
_NEW_BATCHES = 8
_SAMPLE = 8
# A batch counts as new if less than this share of its offered blocks is stored. A few are stored
# even in a new input, as copies of its own earlier files.
_STORED_SHARE = 0.25


class _OfferedBatch(NamedTuple):
    """Holds a batch of records whose blocks have been offered to the worker."""

    records: list[Record]
    # This has the hash of each offered block, by the index of its record.
    offered: dict[int, bytes]


def send(stream: MessageStream, records: Iterable[Record]) -> None:
    """Upload a file stream's records to a worker, leaving out the blocks that its store has.

    While one batch is read, the worker looks up an earlier one, and a thread compresses a third.
    The worker hashes what it gets anyway, so an input that proves to be new is only sampled. If
    it turns out to have a stored part after all, the batches under way are sent in vain.
    """
    new_in_a_row = 0

    def offer(batch: list[Record]) -> _OfferedBatch:
        """Send the worker the hashes of a batch's blocks, or of a sample if the input seems new."""
        blocks = [index for index, (meta, _, _) in enumerate(batch) if meta[0] == BLOCK]
        chosen = blocks[::_SAMPLE] if new_in_a_row >= _NEW_BATCHES else blocks
        offered = {}
        for index in chosen:
            _meta, _path, data = batch[index]
            offered[index] = hashlib.sha256(data).digest()
        stream.send(protocol.OFFER + b"".join(offered.values()))
        return _OfferedBatch(batch, offered)

    def start_packing(batch: _OfferedBatch) -> concurrent.futures.Future[list[bytes]]:
        """Read which blocks the worker wants, and return the future of the batch's chunks."""
        nonlocal new_in_a_row
        answers = zip(batch.offered.items(), stream.receive() or b"", strict=True)
        stored = {index: digest for (index, digest), is_wanted in answers if not is_wanted}
        is_new = len(stored) < _STORED_SHARE * len(batch.offered)
        new_in_a_row = new_in_a_row + 1 if is_new else 0
        return packer.submit(_pack, batch.records, stored)

    filestream.keep_buffers(16 * MIB)
    with concurrent.futures.ThreadPoolExecutor(1) as packer:
        offers = _read_ahead(map(offer, _batches(records)), _OFFERED_AHEAD)
        for packing in _read_ahead(map(start_packing, offers), _PACKED_AHEAD):
            for chunk in packing.result():
                stream.send(protocol.FILES + chunk)
    stream.end()


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Yield the records in batches of a limited size and count. The last batch may be empty."""
    batch = []
    size = 0
    for record in records:
        _meta, _path, data = record
        batch.append(record)
        size += len(data)
        if size >= _BATCH_BYTES or len(batch) >= _BATCH_RECORDS:
            yield batch
            batch = []
            size = 0
    yield batch


def _pack(batch: list[Record], stored: dict[int, bytes]) -> list[bytes]:
    """Return a batch encoded as chunks to send, with each block compressed or named by its hash.

    `stored` has the hashes of the blocks that the store has, by the index of their record. No chunk
    spans two batches, as the worker may read all the blocks that one chunk names.
    """
    chunks: list[bytes] = []
    writer = filestream.RecordWriter(chunks.append)
    for index, (meta, path, data) in enumerate(batch):
        if meta[0] != BLOCK:
            writer.add(meta, path, data)
        elif index in stored:
            writer.add(meta, stored[index], b"")
        else:
            writer.add(meta, b"", compression.compress_lz4(data))
    writer.flush()
    return chunks


def _read_ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Yield each item only once `count` further items have been made, or there are no more."""
    made: collections.deque[T] = collections.deque()
    for item in items:
        made.append(item)
        if len(made) > count:
            yield made.popleft()
    yield from made
