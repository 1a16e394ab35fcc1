"""Blocks, named by their SHA-256 and stored once, however many sandboxes use them.

New blocks wait in memory, in a batch. A full batch is written to the store as one pack. The catalog
in Redis then says which pack has each block, and which sandboxes use each pack.
"""

import collections
import concurrent.futures
import contextlib
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from fumehood.sandbox.checkpoints import packs
from fumehood.sandbox.checkpoints.store import Range, Store, store_failure
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract import compression
from fumehood.sandbox.queue.catalog import Account, Catalog, Place
from fumehood.tools.result import Failure

# A batch is full at this many bytes, counted as they wait in memory, or at this many blocks.
_PACK_BYTES = 8 * MIB
_PACK_BLOCKS = 4000
# Two blocks of a pack that are fewer than this many bytes apart are fetched in one range.
_MAX_GAP = 32 * 1024
# Each request to S3 takes a while, so this many packs or more are read by several threads.
_MIN_PACKS_FOR_THREADS = 4
_READER_THREADS = 8
# A read that misses a block is tried again, and before the third try the catalog is repaired.
_READ_TRIES = 4
_MISSES_BEFORE_RECOVERY = 2

# A block that is not yet in the store: its bytes, and whether those are a compressed frame.
_Unwritten = tuple[bytes, bool]
# The blocks that will make up one pack, keyed by hash.
_Batch = dict[bytes, _Unwritten]


class _BackgroundWrite(NamedTuple):
    """A full batch, and the future of the thread that is writing it to the store."""

    batch: _Batch
    future: concurrent.futures.Future[None]


class Damaged(Failure):
    """A block is missing from the store, or its content does not match its hash."""

    def __init__(self, why: str) -> None:
        """Build the message for the user around `why`, a clause such as "a block is missing"."""
        super().__init__(
            f"The checkpoint store failed while restoring: {why}. Nothing was opened in part. "
            "Check FUMEHOOD_STORE, or rewind to an earlier checkpoint. `fumehood verify` names "
            "what is damaged."
        )


class Corrupt(Damaged):
    """A block is in the store, but its content does not match its hash."""


class Blocks:
    """Reads and writes one sandbox's blocks. Use an instance from one thread at a time.

    A block that is `put` can be read at once, but is durable only after `flush`. One pack is
    written in the background while the next fills. Methods raise `Failure` if the store fails.
    """

    def __init__(self, store: Store, catalog: Catalog, account: Account) -> None:
        """Use `store` on behalf of `account`, which names the store's id, a lane and its lease."""
        self.store = store
        self._catalog = catalog
        self.account = account
        self._batch: _Batch = {}
        self._batch_bytes = 0
        self._background_write: _BackgroundWrite | None = None
        # The store is known to have these packs, so it need not be asked about them again.
        self._confirmed_packs: set[str] = set()
        self._bytes_since_flush = 0
        self._caches_new_packs = True
        self._on_put: Callable[[bytes], None] | None = None

    def put(self, data: bytes) -> bytes:
        """Queue a block to be stored, and return its hash. It is durable only after `flush`."""
        if self._on_put:
            self._on_put(data)
        return self._add_to_batch(data, b"")

    @contextlib.contextmanager
    def recording(self, max_bytes: int) -> Iterator[list[bytes]]:
        """Yield a list that gets each block that is `put` during the `with`.

        The list is left empty if the blocks come to more than `max_bytes`.
        """
        recorded: list[bytes] = []
        room = max_bytes

        def record(data: bytes) -> None:
            """Add a block to the list, or empty the list once there is no room."""
            nonlocal room
            room -= len(data)
            recorded.append(data)
            if room < 0:
                recorded.clear()

        self._on_put = record
        try:
            yield recorded
        finally:
            self._on_put = None

    def put_frame(self, frame: bytes) -> tuple[bytes, bytes]:
        """Queue a block that came as an LZ4 frame to be stored. Return its hash and its plain data.

        Raises `ValueError` if the frame is damaged.
        """
        data = compression.decompress_lz4(frame)
        return self._add_to_batch(data, frame), data

    def _add_to_batch(self, data: bytes, frame: bytes) -> bytes:
        """Add a block to the current batch and return its hash. Start to write a full batch.

        `frame` is `data` in compressed form, or empty if the block did not come compressed.
        """
        digest = hashlib.sha256(data).digest()
        if digest not in self._batch:
            payload = frame or data
            self._batch[digest] = (payload, bool(frame))
            self._batch_bytes += len(payload)
            if self._batch_bytes >= _PACK_BYTES or len(self._batch) >= _PACK_BLOCKS:
                self._start_background_write()
        return digest

    def flush(self) -> int:
        """Write every queued block. Return how many bytes the store gained since the last flush."""
        self._await_background_write()
        if self._batch:
            self._write_pack(self._take_batch())
        stored = self._bytes_since_flush
        self._bytes_since_flush = 0
        return stored

    @contextlib.contextmanager
    def uncached(self) -> Iterator[None]:
        """Keep the packs that are written inside the `with` out of this machine's page cache."""
        self._caches_new_packs = False
        try:
            yield
        finally:
            self._caches_new_packs = True

    def discard(self) -> None:
        """Drop the queued blocks. Wait for a write that has begun, and ignore its failure."""
        self._take_batch()
        with contextlib.suppress(Exception):
            self._await_background_write()

    def _take_batch(self) -> _Batch:
        """Return the current batch of queued blocks, and start an empty one."""
        batch = self._batch
        self._batch = {}
        self._batch_bytes = 0
        return batch

    def _start_background_write(self) -> None:
        """Write the current batch in another thread, once the previous batch has been written."""
        self._await_background_write()
        pool = concurrent.futures.ThreadPoolExecutor(1)
        batch = self._take_batch()
        self._background_write = _BackgroundWrite(batch, pool.submit(self._write_pack, batch))
        pool.shutdown(wait=False)

    def _await_background_write(self) -> None:
        """Wait for the pack that another thread is writing, if any, and raise what it raised."""
        write = self._background_write
        self._background_write = None
        if write:
            write.future.result()

    def _find_unwritten(self, digest: bytes) -> _Unwritten | None:
        """Return a queued block's bytes and whether they are compressed, or None if not queued.

        A block whose pack is being written in the background still counts as queued.
        """
        unwritten = self._batch.get(digest)
        if not unwritten and self._background_write:
            return self._background_write.batch.get(digest)
        return unwritten

    def _write_pack(self, batch: _Batch) -> None:
        """Write the blocks of `batch` that the store lacks as one pack, and list it in the catalog.

        The blocks that the store has already are read back, and if they are sound, only claimed
        for this sandbox.
        """
        missing = self._claim_in_catalog(list(batch))
        if len(missing) < len(batch):
            missing += self.find_bad(batch.keys() - missing)
        if not missing:
            return
        try:
            listing = packs.write(self.store, self.account.token, _compressed(batch, missing))
            if not self._caches_new_packs:
                self.store.uncache(listing.pack)
        except OSError as error:
            raise store_failure("saving", error) from None
        self._confirmed_packs.add(listing.pack)
        self._catalog.add(self.account, listing)
        self._bytes_since_flush += listing.size

    def claim(self, digests: Iterable[bytes]) -> list[bytes]:
        """Record that this sandbox uses the blocks with these hashes, so that gc keeps them.

        Returns the hashes of the blocks that are neither stored nor queued, and so must be `put`.
        """
        unique = dict.fromkeys(digests)
        not_queued = [digest for digest in unique if not self._find_unwritten(digest)]
        return self._claim_in_catalog(not_queued)

    def _claim_in_catalog(self, digests: list[bytes]) -> list[bytes]:
        """Record that this sandbox uses these blocks, and return the hashes of those not stored.

        A Redis that was restored from a backup lists packs that are long gone. So each pack is
        checked against the store, and if one is gone, the catalog is repaired and asked again.
        """
        while True:
            missing, used_packs = self._catalog.claim(self.account, digests)
            unconfirmed = used_packs - self._confirmed_packs
            try:
                gone = [pack for pack in unconfirmed if self.store.size(pack) is None]
            except OSError as error:
                raise store_failure("saving", error) from None
            if not gone:
                self._confirmed_packs |= used_packs
                return missing
            repair_catalog(self.store, self._catalog, self.account.store)

    def in_stored_order(self, digests: Sequence[bytes]) -> list[int]:
        """Return the indexes into `digests`, sorted by pack and offset, which is quickest to read.

        Blocks that the catalog does not list come first.
        """
        places = self._catalog.locate(self.account.store, digests)
        nowhere = Place("", 0, 0)
        return sorted(range(len(digests)), key=lambda index: places.get(digests[index], nowhere))

    def read(self, digests: Iterable[bytes]) -> dict[bytes, bytes]:
        """Return the plain data of each block, stored or still queued, keyed by hash.

        Raises `Damaged` if a block is missing, or does not match its hash.
        """
        blocks: dict[bytes, bytes] = {}
        frames: dict[bytes, bytes] = {}
        to_fetch = []
        for digest in dict.fromkeys(digests):
            if unwritten := self._find_unwritten(digest):
                payload, is_frame = unwritten
                if is_frame:
                    frames[digest] = payload
                else:
                    blocks[digest] = payload
            else:
                to_fetch.append(digest)
        frames |= self.read_frames(to_fetch)
        blocks |= _sound_blocks(frames)
        if corrupt := frames.keys() - blocks.keys():
            self._catalog.mark_damaged(self.account.store, corrupt)
            raise Corrupt(f"the block {min(corrupt).hex()[:12]} is damaged")
        return blocks

    def known_damage(self) -> set[bytes]:
        """Return the hashes of the store's blocks that were found corrupt, and not stored anew."""
        return self._catalog.damaged(self.account.store)

    def find_bad(
        self, digests: Collection[bytes], progress: Callable[[], None] = lambda: None
    ) -> set[bytes]:
        """Read stored blocks, and return the hashes of those that are missing or corrupt.

        The corrupt ones are marked in the catalog, so that nobody comes to rely on them.
        """
        corrupt, not_found = self._check_stored(digests, progress)
        if not_found:  # gc may have moved them, or Redis may have forgotten them.
            repair_catalog(self.store, self._catalog, self.account.store)
            also_corrupt, not_found = self._check_stored(not_found, progress)
            corrupt |= also_corrupt
        if corrupt:
            self._catalog.mark_damaged(self.account.store, corrupt)
        return corrupt | not_found

    def _check_stored(
        self, digests: Collection[bytes], progress: Callable[[], None]
    ) -> tuple[set[bytes], set[bytes]]:
        """Read blocks pack by pack. Return the hashes of the corrupt, and of those not found."""
        corrupt: set[bytes] = set()
        not_found = set(digests)
        places = self._catalog.locate(self.account.store, list(digests))
        for pack, wanted in _by_pack(places).items():
            progress()
            try:
                frames = dict(self._fetch_from_pack(pack, wanted))
            except FileNotFoundError:
                continue
            except OSError as error:
                raise store_failure("reading", error) from None
            not_found -= frames.keys()
            corrupt |= frames.keys() - _sound_blocks(frames).keys()
        return corrupt, not_found

    def read_frames(self, digests: Sequence[bytes]) -> dict[bytes, bytes]:
        """Return stored blocks, still compressed and unchecked, keyed by hash.

        `digests` must have no repeats. gc may move a block at any time, so a miss is looked up
        again. Raises `Damaged` if a block or its pack stays missing.
        """
        if not digests:
            return {}
        problem = "a block is missing"
        for misses in range(_READ_TRIES):
            if misses == _MISSES_BEFORE_RECOVERY:
                repair_catalog(self.store, self._catalog, self.account.store)
            places = self._catalog.locate(self.account.store, digests)
            try:
                if len(places) == len(digests):
                    return dict(self._fetch_frames(places))
            except FileNotFoundError:
                problem = "a pack of blocks is missing"
            except OSError as error:
                raise store_failure("restoring", error) from None
        raise Damaged(problem)

    def _fetch_frames(self, places: dict[bytes, Place]) -> Iterator[tuple[bytes, bytes]]:
        """Read the block at each place from the store, and yield its hash and its frame.

        `places` is keyed by hash. Many packs are read in parallel. Raises `OSError`.
        """
        by_pack = _by_pack(places)
        if len(by_pack) < _MIN_PACKS_FOR_THREADS:
            for pack, wanted in by_pack.items():
                yield from self._fetch_from_pack(pack, wanted)
            return
        with concurrent.futures.ThreadPoolExecutor(_READER_THREADS) as pool:
            for frames in pool.map(self._fetch_from_pack, by_pack.keys(), by_pack.values()):
                yield from frames

    def _fetch_from_pack(
        self, pack: str, wanted: list[tuple[int, int, bytes]]
    ) -> list[tuple[bytes, bytes]]:
        """Read some blocks of one pack, and return the hash and the frame of each.

        `wanted` has each block's offset, length and hash. Blocks that lie close together are read
        as one range. Raises `OSError`.
        """
        ranges: list[Range] = []
        # Each slice is a block's hash, the index of its range, and its start and end in that range.
        slices = []
        range_start = range_end = 0
        for offset, length, digest in sorted(wanted):
            if ranges and offset - range_end < _MAX_GAP:
                ranges.pop()  # The last range is replaced by one that takes in this block too.
            else:
                range_start = offset
            range_end = offset + length
            ranges.append((range_start, range_end))
            slices.append((digest, len(ranges) - 1, offset - range_start, range_end - range_start))
        data = self.store.read(pack, ranges)
        return [(digest, data[index][start:end]) for digest, index, start, end in slices]


def _by_pack(places: dict[bytes, Place]) -> dict[str, list[tuple[int, int, bytes]]]:
    """Return the offset, the length and the hash of each block of `places`, grouped by pack."""
    by_pack = collections.defaultdict(list)
    for digest, place in places.items():
        by_pack[place.pack].append((place.offset, place.length, digest))
    return by_pack


def _sound_blocks(frames: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Decompress frames, and return by hash the blocks whose content matches that hash."""
    blocks = zip(frames, compression.decompress_frames(frames.values()), strict=True)
    return {digest: block for digest, block in blocks if hashlib.sha256(block).digest() == digest}


def _compressed(batch: _Batch, digests: list[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Yield the hash and the frame of the named blocks of `batch`. Plain blocks get zstd."""
    compress = compression.zstd_compressor()
    for digest in digests:
        payload, is_frame = batch[digest]
        frame = payload if is_frame else compress(payload)
        yield digest, frame


def repair_catalog(store: Store, catalog: Catalog, store_id: str) -> dict[str, int]:
    """Bring the catalog in line with the store, and return each stored object's size, by name.

    The two differ after a worker died in the middle of a save, or Redis went back to a backup.
    Raises `Failure` if the store fails, or is no longer the one with the id `store_id`.
    """
    try:
        # A pack is stored before it is listed. So with the catalog read first, a pack that is
        # being saved right now cannot look listed but gone.
        listed = catalog.packs(store_id)
        sizes = store.sizes()
        if store_id not in sizes:
            raise OSError("it is no longer the same store")
        for pack in listed - sizes.keys():
            catalog.drop(pack)
        for pack in filter(packs.is_pack, sizes.keys() - listed):
            with contextlib.suppress(FileNotFoundError):
                if listing := packs.read_listing(store, pack, sizes[pack]):
                    catalog.adopt(store_id, listing)
    except OSError as error:
        raise store_failure("listing", error) from None
    return sizes
