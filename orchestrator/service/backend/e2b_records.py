"""Keeps the records of the adapter for E2B's API: its sandboxes, templates and builds."""

import json

from fumehood.sandbox.contract.records import check_version
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Database, hash_fields
from fumehood.tools.result import Json

# This is the format version of each of these records.
VERSION = 1


def _parse(stored: bytes) -> Json:
    """Return a record's fields. Raises `Failure` if a later release wrote it."""
    fields: Json = json.loads(stored)
    check_version(fields.pop("version"), VERSION, "The record")
    return fields


class E2bRecords:
    """Reads and writes one tenant's records, each of which has a kind and a name."""

    def __init__(self, db: Database, tenant: str) -> None:
        self._db = db
        self._tenant = tenant

    def _key(self, kind: str) -> str:
        """Return the key of the hash that has the tenant's records of one kind."""
        return f"{keys.E2B_RECORDS}{self._tenant}:{kind}"

    def find(self, kind: str, name: str) -> Json | None:
        """Return a record, or None if there is none."""
        stored = self._db("HGET", self._key(kind), name.encode(errors="replace"))
        return _parse(stored) if stored else None

    def all(self, kind: str) -> dict[str, Json]:
        """Return every record of one kind, by its name."""
        stored = hash_fields(self._db("HGETALL", self._key(kind)))
        return {name: _parse(text) for name, text in stored.items()}

    def store(self, kind: str, name: str, fields: Json) -> None:
        """Store a record, in place of any earlier one."""
        self._db("HSET", self._key(kind), name, json.dumps(fields | {"version": VERSION}))

    def delete(self, kind: str, name: str) -> None:
        """Delete a record. A missing one is fine."""
        self._db("HDEL", self._key(kind), name)

    def publish_id(self, sandbox_id: str) -> None:
        """Record that a sandbox's id is this tenant's, so that a host name can lead to it."""
        self._db("HSET", keys.E2B_TENANTS, sandbox_id, self._tenant)

    def withdraw_id(self, sandbox_id: str) -> None:
        """Forget whose a sandbox's id is."""
        self._db("HDEL", keys.E2B_TENANTS, sandbox_id)

    def tenants_with_sandboxes(self) -> set[str]:
        """Return each tenant, of all there are, that has a sandbox."""
        return set(map(bytes.decode, self._db("HVALS", keys.E2B_TENANTS)))

    def tenant_of_id(self, sandbox_id: str) -> str | None:
        """Return the tenant, of all there are, that has the sandbox with an id."""
        tenant: bytes | None = self._db("HGET", keys.E2B_TENANTS, sandbox_id)
        return tenant.decode() if tenant else None
