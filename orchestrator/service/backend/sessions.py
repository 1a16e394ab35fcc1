"""Keeps what the HTTP service must remember of a client between requests, for any server."""

import time

from fumehood.sandbox.contract.tenant_names import qualify
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Database, text_fields

# A request with an idempotency key is not carried out again for this long.
KEY_SECONDS = 600
_DAY_SECONDS = 86400


class Sessions:
    """Reads and writes one tenant's sessions, and the replies to its requests that have a key."""

    def __init__(self, db: Database, tenant: str) -> None:
        self._db = db
        self._tenant = tenant

    def _key(self, prefix: str, name: str) -> str:
        """Return the key for one of the tenant's sessions, runs or requests."""
        return prefix + qualify(self._tenant, name)

    def note_heard(self, session: str) -> None:
        """Record that a session's client is there."""
        self._db("SET", self._key(keys.SESSION_HEARD, session), time.time(), "EX", _DAY_SECONDS)

    def silent_seconds(self, session: str) -> float:
        """Return how long ago a session's client was last heard from."""
        return time.time() - float(self._db("GET", self._key(keys.SESSION_HEARD, session)) or 0)

    def add(self, session: str, sandbox: str, reservation: str = "") -> None:
        """List a sandbox as one that ends with a session. A run's has its `reservation`."""
        self._db("HSET", self._key(keys.SESSION, session), sandbox, reservation)

    def forget(self, session: str, sandbox: str) -> None:
        """Take a sandbox off a session's list."""
        self._db("HDEL", self._key(keys.SESSION, session), sandbox)

    def find(self, session: str, sandbox: str) -> bytes | None:
        """Return what `add` was given as a sandbox's reservation, or None if it is not listed."""
        found: bytes | None = self._db("HGET", self._key(keys.SESSION, session), sandbox)
        return found

    def sandboxes(self, session: str) -> list[str]:
        """Return the names of the sandboxes that end with a session."""
        return list(map(bytes.decode, self._db("HKEYS", self._key(keys.SESSION, session))))

    def set_reserver(self, run: str, session: str, request: str) -> None:
        """Record which request of which session has reserved a run's id."""
        key = self._key(keys.RESERVER, run)
        fields = ("session", session, "request", request)
        self._db.pipeline([("HSET", key, *fields), ("EXPIRE", key, _DAY_SECONDS)])

    def reserver(self, run: str) -> dict[str, str]:
        """Return the "session" and the "request" that last reserved a run's id, if any did."""
        return text_fields(self._db("HGETALL", self._key(keys.RESERVER, run)))

    def stored_reply(self, request: str) -> bytes | None:
        """Return the reply to a request with a key. It is empty if the request has only begun."""
        found: bytes | None = self._db("GET", self._key(keys.KEYED_REPLY, request))
        return found

    def store_reply(self, request: str, reply: bytes | None) -> None:
        """Keep the reply to a request with a key. None forgets that the request was made."""
        key = self._key(keys.KEYED_REPLY, request)
        if reply is None:
            self._db("DEL", key)
        else:
            self._db("SET", key, reply, "EX", KEY_SECONDS)
