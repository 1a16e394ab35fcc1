"""Turns stored trees into streams of records: for a guest to restore, or a caller to export."""

import queue
import threading
from collections.abc import Generator, Iterable, Iterator

from fumehood.sandbox.checkpoints.builder import Allowance
from fumehood.sandbox.checkpoints.state import State
from fumehood.sandbox.checkpoints.tree import (
    HASH_BYTES,
    Difference,
    Trees,
    block_list_hashes,
    folder_ref,
    is_folder,
    ref_of,
)
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK_SIZE, FILE, FOLDER, META, SYMLINK, Record

_REMOVE_META = filestream.meta(filestream.REMOVE)
# A restore sorts this many files at a time into the order in which they are stored.
_FILES_PER_SORT = 50_000
# One read from the store serves about this many bytes of content, or this many records.
_BYTES_PER_READ = 4 * MIB
_RECORDS_PER_READ = 2000
_READ_AHEAD_CHUNKS = 8


def state_differences(
    trees: Trees, old: State, new: State, allowance: Allowance
) -> Iterator[Difference]:
    """Yield the path, old entry and new entry of all that differs between two states' files.

    A folder comes before its content, and a removed folder's content is left out. Each difference
    below a root is charged to `allowance`, which raises `ValueError` if there are too many.
    """
    for root, after in new.roots.items():
        before = old.roots[root]
        if before != after:
            yield root, before, after
        below = trees.differences(root, folder_ref(before), folder_ref(after), _is_folder_now)
        for difference in below:
            allowance.spend(0, 1)
            yield difference


def _is_folder_now(difference: Difference) -> bool:
    """Return whether the new entry of a difference is a folder's."""
    _, _, after = difference
    return is_folder(after)


def restore_records(trees: Trees, old: State, new: State, allowance: Allowance) -> Iterator[Record]:
    """Yield the records that turn a guest's files from the state `old` into the state `new`.

    Raises `ValueError` if the files exceed `allowance`, or if one would have to be rewritten whose
    content is the image's, and so was never stored.
    """
    files: list[tuple[bytes, bytes]] = []
    sent_link_ids: set[int] = set()
    for path, before, after in state_differences(trees, old, new, allowance):
        # Removals go ahead of the files, or a nearly full disk would overflow.
        if before and not (is_folder(before) and is_folder(after)):
            yield _REMOVE_META, path, b""
        if not after:
            continue
        if after[0] == FOLDER:
            yield after[: META.size], path, b""
        elif filestream.fields(after).link == filestream.FROM_IMAGE:
            raise ValueError("its image is not the one that it was saved with")
        else:
            files.append((path, after))
        if len(files) == _FILES_PER_SORT:
            yield from file_records(trees, files, allowance, sent_link_ids)
            files = []
    yield from file_records(trees, files, allowance, sent_link_ids)


def state_record(trees: Trees, kind: int, digest: bytes) -> Record:
    """Return the SHELL or SESSION record whose data has this hash, or with b"" an empty one."""
    data = trees.blocks.read([digest])[digest] if digest else b""
    return filestream.meta(kind), b"", data


def file_records(
    trees: Trees, files: list[tuple[bytes, bytes]], allowance: Allowance, links: set[int] | None
) -> Iterator[Record]:
    """Yield the records of some files, with their content, in the order in which they are stored.

    `files` has the path and the entry of each. `links` has the link ids of the hard-linked files
    that were sent already, and is added to: such a file's blocks follow only its first name. If
    `links` is None, they follow every name. Raises `ValueError` if the content exceeds `allowance`.
    """
    # A ref ends with the hash of a block that is stored with the file's content.
    sort_hashes = [ref_of(entry)[-HASH_BYTES:] for _, entry in files]
    # Until the batch is read, each of its records has a block's hash in place of any data.
    batch: list[Record] = []
    batch_bytes = 0
    for index in trees.blocks.in_stored_order(sort_hashes):
        path, entry = files[index]
        kind, _, _, _, _, file_size, link_id = META.unpack_from(entry)
        ref = ref_of(entry)
        batch.append((entry[: META.size], path, ref if kind == SYMLINK else b""))
        was_sent = links is not None and link_id in links
        if link_id and links is not None:
            links.add(link_id)
        if kind == FILE and not was_sent:
            block_bytes = BLOCK_SIZE if block_list_hashes(ref) else min(file_size, BLOCK_SIZE)
            for offset, digest in trees.content(ref):
                batch.append((filestream.block_meta(offset), digest, digest))
                batch_bytes += block_bytes
                if batch_bytes >= _BYTES_PER_READ:
                    yield from _read_batch(trees, batch, allowance)
                    batch = []
                    batch_bytes = 0
        if len(batch) >= _RECORDS_PER_READ:
            yield from _read_batch(trees, batch, allowance)
            batch = []
            batch_bytes = 0
    yield from _read_batch(trees, batch, allowance)


def _read_batch(trees: Trees, batch: list[Record], allowance: Allowance) -> list[Record]:
    """Return the records of `batch`, with each hash that stands for data replaced by that data.

    The bytes are charged to `allowance`, which raises `ValueError` if they are too many.
    """
    blocks = trees.blocks.read(digest for _, _, digest in batch if digest)
    records = [(meta, path, blocks[digest] if digest else b"") for meta, path, digest in batch]
    allowance.spend(sum(len(data) for _, _, data in records))
    return records


def read_ahead(chunks: Iterable[bytes]) -> Generator[bytes, None, None]:
    """Yield the items of `chunks`, which another thread produces a few ahead of the caller.

    An exception in that thread is raised here. Closing the generator waits for the thread to stop.
    """
    # The last item in the queue is None, or the exception that ended `chunks`.
    ready: queue.Queue[bytes | BaseException | None] = queue.Queue(_READ_AHEAD_CHUNKS)
    stop = threading.Event()

    def produce() -> None:
        """Queue the chunks until they end or `stop` is set, and then queue None or the error."""
        try:
            for chunk in chunks:
                ready.put(chunk)
                if stop.is_set():
                    break
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=produce, name="read-ahead", daemon=True).start()
    item: bytes | BaseException | None = b""
    try:
        item = ready.get()
        while isinstance(item, bytes):
            yield item
            item = ready.get()
        if item:
            raise item
    finally:
        stop.set()
        # `Blocks` serves one thread at a time, so the producer must end before the caller goes on.
        while isinstance(item, bytes):
            item = ready.get()
