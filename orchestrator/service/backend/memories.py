"""Stores named memories. Each has one note for each run, so writers never clash."""

import itertools
import json
from collections.abc import Collection

from fumehood.orchestrator.api.replies import MemoryNote
from fumehood.sandbox.contract.records import check_version
from fumehood.sandbox.contract.tenant_names import DEFAULT_TENANT
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Database, hash_fields

# This is the format version of a stored note.
VERSION = 1
_MAX_NOTES = 10_000


class Memories:
    """Reads and writes the notes of one tenant's named memories in Redis, and their embeddings."""

    def __init__(self, db: Database, tenant: str) -> None:
        self._db = db
        of_tenant = "" if tenant == DEFAULT_TENANT else f"{keys.OF_TENANT}{tenant}:"
        self._notes_prefix = of_tenant + keys.MEMORY
        self._vectors_prefix = of_tenant + keys.VECTORS

    def names(self) -> list[str]:
        """Return the sorted names of the memories that have any notes."""
        return sorted(set(self._db.scan(self._notes_prefix)))

    def notes(self, name: str) -> list[MemoryNote]:
        """Return a memory's notes, oldest first. Raises `Failure` if a later release wrote one."""
        found = [json.loads(text) for text in self._db("HVALS", self._notes_prefix + name)]
        for note in found:
            check_version(note["version"], VERSION, f"The memory {name}")
        return sorted(found, key=lambda note: note["at"])

    def add(self, name: str, note: MemoryNote) -> None:
        """Add a run's note to a memory, in place of its earlier one. The newest 10,000 are kept."""
        self._db("HSET", self._notes_prefix + name, note["run"], json.dumps(note))
        if self._db("HLEN", self._notes_prefix + name) <= _MAX_NOTES:
            return
        if oldest := self.notes(name)[:-_MAX_NOTES]:
            self._db("HDEL", self._notes_prefix + name, *(old["run"] for old in oldest))

    def vectors(self, name: str) -> dict[str, bytes]:
        """Return the embeddings that are kept for a memory, by the keys that the caller chose."""
        return hash_fields(self._db("HGETALL", self._vectors_prefix + name))

    def update_vectors(self, name: str, new: dict[str, bytes], stale: Collection[str]) -> None:
        """Store `new` embeddings for a memory by key, and delete those with the `stale` keys."""
        if new:
            self._db("HSET", self._vectors_prefix + name, *itertools.chain(*new.items()))
        if stale:
            self._db("HDEL", self._vectors_prefix + name, *stale)

    def clear(self, name: str) -> None:
        """Delete all of a memory's notes and embeddings."""
        self._db("DEL", self._notes_prefix + name, self._vectors_prefix + name)
