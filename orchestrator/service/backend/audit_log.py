"""Keeps a tenant's audit log, which says who did what through the HTTP service."""

import itertools

from fumehood.orchestrator.api.accounts import AuditEntry
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Database, text_fields
from fumehood.tools.text import encodable, one_line

# A log keeps about this many entries, the newest.
MAX_ENTRIES = 100_000
_MAX_FIELD_CHARACTERS = 300
# This is the format version of an entry.
_VERSION = 1


class AuditLog:
    """Adds to and reads one tenant's log."""

    def __init__(self, db: Database, tenant: str) -> None:
        self._db = db
        self._key = keys.AUDIT + tenant
        # Entries without a token are kept apart, so that strangers cannot push the others out.
        self._strangers_key = f"{self._key}:strangers"

    def add(self, **fields: str) -> None:
        """Append an entry. It is durable by the time that this returns."""
        pairs = ["version", str(_VERSION)]
        for name, text in fields.items():
            if text:
                pairs += (name, encodable(one_line(text, _MAX_FIELD_CHARACTERS)))
        key = self._key if fields["token"] else self._strangers_key
        self._db("XADD", key, "MAXLEN", "~", MAX_ENTRIES, "*", *pairs)

    def newest(self, limit: int, after: str | None) -> list[AuditEntry]:
        """Return up to `limit` entries, the newest first, from the one that follows `after`."""
        start = f"({after}" if after else "+"
        entries = []
        both = (self._key, self._strangers_key)
        parts = self._db.pipeline(("XREVRANGE", key, start, "-", "COUNT", limit) for key in both)
        for stored_id, fields in itertools.chain(*parts):
            entry_id = stored_id.decode()
            at = int(entry_id.partition("-")[0]) / 1000
            entries.append(AuditEntry.parse({**text_fields(fields), "id": entry_id, "at": at}))
        entries.sort(key=lambda entry: tuple(map(int, entry.id.split("-"))), reverse=True)
        return entries[:limit]
