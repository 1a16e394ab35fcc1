"""A sandbox's chain of deltas, on their way to and from the store. The worker never unpacks one."""

import io
import secrets
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import zstandard

from fumehood.sandbox.checkpoints.store import Store, store_failure
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.guest import wire
from fumehood.sandbox.options import MIB
from fumehood.sandbox.records import Checkpoint
from fumehood.tools.result import Failure

MAX_CHAIN = 32


class Delta:
    """Takes a delta from the guest, compressed and spooled so that memory stays flat."""

    def __init__(self, level: int, limit: int) -> None:
        self.level, self.size, self._limit = level, 0, limit
        self._spool: Any = None
        self._writer: Any = None

    def write(self, data: bytes) -> None:
        self.size += len(data)
        if self.size > self._limit:
            raise Broken("it sent a checkpoint larger than its disk")
        try:
            if self._spool is None:
                self._spool = tempfile.SpooledTemporaryFile(4 * MIB)  # noqa: SIM115
                compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
                self._writer = compressor.stream_writer(self._spool, closefd=False)
            self._writer.write(data)
        except OSError as error:
            raise Failure(f"The worker has no room to spool a checkpoint: {error}.") from None

    def put(self, store: Store, name: str) -> None:
        with self._spool:
            self._writer.close()
            self._spool.seek(0)
            store.put(name, self._spool)


class Chain:
    """The checkpoints that a restore of the current one reads, oldest first."""

    def __init__(self, store: Store, checkpoints: list[Checkpoint], last: int) -> None:
        self._store, self.checkpoints, self._last = store, checkpoints, last
        self.used: int | None = None  # bytes of live files, as of the last scan

    @property
    def head(self) -> int:
        return self.checkpoints[-1].number if self.checkpoints else 0

    def next_level(self) -> int:
        """How many deltas the next one should follow. The rest are merged into it."""
        sizes = [checkpoint.size for checkpoint in self.checkpoints]
        if self.used is not None and sum(sizes) > 2 * self.used + 64 * MIB:
            return 0  # a restore would read mostly dead bytes
        if len(sizes) < MAX_CHAIN:
            return len(sizes)
        # Small recent deltas are merged often, and a large old one only by its equal.
        level = len(sizes) - 1
        while level and (level > MAX_CHAIN // 2 or sizes[level - 1] <= 2 * sum(sizes[level:])):
            level -= 1
        return level

    def store(self, delta: Delta, token: str, call: str, label: str) -> Checkpoint:
        """Store a delta. It counts only once it is committed and passed to `advance`."""
        name = f"{token}-{secrets.token_hex(6)}"  # gc spares the objects of live tokens
        try:
            delta.put(self._store, name)
        except OSError as error:
            raise store_failure("saving", error) from None
        parent = self.checkpoints[delta.level - 1].number if delta.level else 0
        return Checkpoint(
            self._last + 1, parent, self.head, name, delta.size, call, label, time.time()
        )

    def replaced_by(self, checkpoint: Checkpoint) -> list[int]:
        return [old.number for old in self.checkpoints if old.number > checkpoint.parent]

    def advance(self, checkpoint: Checkpoint) -> None:
        self.checkpoints = [old for old in self.checkpoints if old.number <= checkpoint.parent] + [
            checkpoint
        ]
        self._last = checkpoint.number

    def read(self) -> Iterator[bytes]:
        try:
            for checkpoint in self.checkpoints:
                yield from self._read_one(checkpoint)
        except (OSError, zstandard.ZstdError) as error:
            raise store_failure("restoring", error) from None

    def _read_one(self, checkpoint: Checkpoint) -> Iterator[bytes]:
        source: Any = _Reader(self._store.get(checkpoint.object))
        size = 0
        for chunk in zstandard.ZstdDecompressor().read_to_iter(source, write_size=wire.CHUNK):
            size += len(chunk)
            yield chunk
        if size != checkpoint.size:
            raise OSError(f"the object {checkpoint.object} is damaged")


class _Reader:
    """zstandard overruns its buffer if a read returns more than it asked for."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._current = chunks, io.BytesIO()

    def read(self, size: int) -> bytes:
        if not (data := self._current.read(size)):
            self._current = io.BytesIO(next(self._chunks, b""))
            data = self._current.read(size)
        return data
