"""Blocks, named by their SHA-256 and stored once, however many sandboxes use them."""

import collections
import concurrent.futures
import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Sequence

from fumehood.sandbox.checkpoints import packs
from fumehood.sandbox.checkpoints.store import Store, store_failure
from fumehood.sandbox.config.options import MIB
from fumehood.sandbox.contract import compression
from fumehood.sandbox.queue.catalog import Account, Catalog, Place
from fumehood.tools.result import Failure

_PACK_BYTES, _PACK_BLOCKS = 8 * MIB, 4000  # as they wait in memory
_GAP = 32 * 1024  # between two blocks, below which one read takes both

_Batch = dict[bytes, tuple[bytes, bool]]  # by hash: a block, and whether it is compressed


class Damaged(Failure):
    """A block is missing from the store, or is not what its name says."""

    def __init__(self, why: str) -> None:
        super().__init__(
            f"The checkpoint store failed while restoring: {why}. Nothing was opened in part. "
            "Check FUMEHOOD_STORE, or rewind to an earlier checkpoint."
        )


class Blocks:
    """One sandbox's use of the store, from one thread at a time. Methods raise `Failure`.

    What is `put` is safe only after `flush`. One pack is written while the next fills.
    """

    def __init__(self, store: Store, catalog: Catalog, account: Account) -> None:
        self._store, self._catalog, self.account = store, catalog, account
        self._filling: _Batch = {}
        self._filled = 0
        self._writing: tuple[_Batch, concurrent.futures.Future[None]] | None = None
        self._seen_packs: set[str] = set()  # that the store is known to have
        self._stored = 0  # bytes, since the last flush
        self._caches = True

    def put(self, data: bytes) -> bytes:
        """Returns its hash."""
        return self._add(data, b"")

    def put_frame(self, frame: bytes) -> tuple[bytes, bytes]:
        """A block that came compressed. Returns its hash and its data, or raises `ValueError`."""
        data = compression.from_quick(frame)
        return self._add(data, frame), data

    def _add(self, data: bytes, frame: bytes) -> bytes:
        digest = hashlib.sha256(data).digest()
        if digest not in self._filling:
            self._filling[digest] = (frame or data, bool(frame))
            self._filled += len(frame or data)
            if self._filled >= _PACK_BYTES or len(self._filling) >= _PACK_BLOCKS:
                self._await_writing()
                pool, batch = concurrent.futures.ThreadPoolExecutor(1), self._take_filling()
                self._writing = (batch, pool.submit(self._write, batch))
                pool.shutdown(wait=False)
        return digest

    def flush(self) -> int:
        """Returns how many bytes were added to the store since the last time."""
        self._await_writing()
        if self._filling:
            self._write(self._take_filling())
        stored, self._stored = self._stored, 0
        return stored

    @contextlib.contextmanager
    def uncached(self) -> Iterator[None]:
        """Packs that are written meanwhile do not stay in this machine's memory."""
        self._caches = False
        try:
            yield
        finally:
            self._caches = True

    def discard(self) -> None:
        """Forget what is not yet written."""
        self._take_filling()
        with contextlib.suppress(Exception):
            self._await_writing()

    def _take_filling(self) -> _Batch:
        batch, self._filling, self._filled = self._filling, {}, 0
        return batch

    def _await_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing[1].result()

    def _unwritten(self, digest: bytes) -> tuple[bytes, bool] | None:
        return self._filling.get(digest) or (
            self._writing[0].get(digest) if self._writing else None
        )

    def _write(self, batch: _Batch) -> None:
        if not (missing := self._claim(list(batch))):
            return
        compress = compression.small()
        try:
            frames = ((d, batch[d][0] if batch[d][1] else compress(batch[d][0])) for d in missing)
            listing = packs.write(self._store, self.account.token, frames)
            if not self._caches:
                self._store.uncache(listing.pack)
        except OSError as error:
            raise store_failure("saving", error) from None
        self._seen_packs.add(listing.pack)
        self._catalog.add(self.account, listing)
        self._stored += listing.size

    def claim(self, digests: Iterable[bytes]) -> list[bytes]:
        """Start to use these blocks without sending them. Returns those that must be `put`."""
        return self._claim([d for d in dict.fromkeys(digests) if not self._unwritten(d)])

    def _claim(self, digests: list[bytes]) -> list[bytes]:
        while True:
            missing, used = self._catalog.claim(self.account, digests)
            try:  # a Redis that was restored from a backup lists packs that are long gone
                gone = [pack for pack in used - self._seen_packs if self._store.size(pack) is None]
            except OSError as error:
                raise store_failure("saving", error) from None
            if not gone:
                self._seen_packs |= used
                return missing
            recover(self._store, self._catalog, self.account.store)

    def in_stored_order(self, digests: Sequence[bytes]) -> list[int]:
        """The indexes of these blocks, in the order that is quickest to read."""
        places, nowhere = self._catalog.locate(self.account.store, digests), Place("", 0, 0)
        return sorted(range(len(digests)), key=lambda at: places.get(digests[at], nowhere))

    def read(self, digests: Iterable[bytes]) -> dict[bytes, bytes]:
        """Each block is checked against its hash. Raises `Damaged`."""
        wanted = {digest: self._unwritten(digest) for digest in digests}
        found = {digest: own[0] for digest, own in wanted.items() if own and not own[1]}
        frames = {digest: own[0] for digest, own in wanted.items() if own and own[1]}
        frames |= self.read_frames([digest for digest, own in wanted.items() if not own])
        for digest, block in zip(frames, compression.expanded(frames.values()), strict=True):
            if hashlib.sha256(block).digest() != digest:
                raise Damaged(f"the block {digest.hex()[:12]} is damaged")
            found[digest] = block
        return found

    def read_frames(self, digests: Sequence[bytes]) -> dict[bytes, bytes]:
        """Still compressed. gc may move a block at any time, so a miss is looked up again."""
        missing = "a block is missing"
        for tries in range(4 if digests else 0):
            if tries == 2:
                recover(self._store, self._catalog, self.account.store)
            places = self._catalog.locate(self.account.store, digests)
            try:
                if len(places) == len(digests):
                    return dict(self._fetch(places))
            except FileNotFoundError:
                missing = "a pack of blocks is missing"
            except OSError as error:
                raise store_failure("restoring", error) from None
        if digests:
            raise Damaged(missing)
        return {}

    def _fetch(self, places: dict[bytes, Place]) -> Iterator[tuple[bytes, bytes]]:
        by_pack = collections.defaultdict(list)
        for digest, place in places.items():
            by_pack[place.pack].append((place.offset, place.length, digest))

        def fetch(pack: str) -> list[tuple[bytes, bytes]]:
            ranges: list[tuple[int, int]] = []
            parts = []
            for offset, length, digest in sorted(by_pack[pack]):
                joins = ranges and offset - ranges[-1][1] < _GAP
                ranges.append((ranges.pop()[0] if joins else offset, offset + length))
                parts.append((digest, len(ranges) - 1, offset - ranges[-1][0], length))
            data = self._store.read(pack, ranges)
            return [(digest, data[n][at : at + length]) for digest, n, at, length in parts]

        if len(by_pack) < 4:
            for pack in by_pack:
                yield from fetch(pack)
            return
        with concurrent.futures.ThreadPoolExecutor(8) as pool:  # each request to S3 takes a while
            for frames in pool.map(fetch, by_pack):
                yield from frames


def recover(store: Store, catalog: Catalog, store_id: str) -> dict[str, int]:
    """Bring the catalog in line with the store, and return the store's objects with their sizes.

    The two differ after a worker died in the middle of a save, or Redis went back to a backup.
    """
    try:
        listed, sizes = catalog.packs(store_id), store.sizes()  # a pack is stored, then listed
        if store_id not in sizes:
            raise OSError("it is no longer the same store")
        for pack in listed - sizes.keys():
            catalog.drop(pack)
        for pack in filter(packs.is_pack, sizes.keys() - listed):
            with contextlib.suppress(FileNotFoundError):
                if listing := packs.listing(store, pack, sizes[pack]):
                    catalog.adopt(store_id, listing)
    except OSError as error:
        raise store_failure("listing", error) from None
    return sizes
