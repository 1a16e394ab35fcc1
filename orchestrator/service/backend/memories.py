"""Named memories. Each has one entry for each run, so writers never clash."""

import itertools
import json
from collections.abc import Collection
from typing import TypedDict

from fumehood.sandbox.contract.records import check_version
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Connection, paired

VERSION = 1
_KEPT = 10_000


class Note(TypedDict):
    """What one run left in a memory."""

    version: int
    run: str
    at: float
    date: str
    task: str
    summary: str


class Memories:
    """The `memories` of a `Backend`."""

    def __init__(self, db: Connection) -> None:
        self._db = db

    def names(self) -> list[str]:
        """Of the memories that hold something."""
        return sorted(set(self._db.scan(keys.MEMORY)))

    def notes(self, name: str) -> list[Note]:
        """Oldest first. Raises `Failure` if a later release wrote one."""
        found = [json.loads(text) for text in self._db("HVALS", keys.MEMORY + name)]
        for note in found:
            check_version(note["version"], VERSION, f"The memory {name}")
        return sorted(found, key=lambda note: note["at"])

    def add(self, name: str, note: Note) -> None:
        """Replace the run's earlier note, if it has one. The newest 10,000 are kept."""
        self._db("HSET", keys.MEMORY + name, note["run"], json.dumps(note))
        if self._db("HLEN", keys.MEMORY + name) > _KEPT and (old := self.notes(name)[:-_KEPT]):
            self._db("HDEL", keys.MEMORY + name, *(note["run"] for note in old))

    def vectors(self, name: str) -> dict[str, bytes]:
        """The embeddings that are kept for a memory, by a key of the caller's."""
        return paired(self._db("HGETALL", keys.VECTORS + name))

    def update_vectors(self, name: str, new: dict[str, bytes], stale: Collection[str]) -> None:
        """Add some of those, and drop others."""
        if new:
            self._db("HSET", keys.VECTORS + name, *itertools.chain(*new.items()))
        if stale:
            self._db("HDEL", keys.VECTORS + name, *stale)

    def clear(self, name: str) -> None:
        """Forget all that a memory holds."""
        self._db("DEL", keys.MEMORY + name, keys.VECTORS + name)
