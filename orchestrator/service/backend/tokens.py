"""Keeps the tokens of the HTTP service. Only a hash of each is stored."""

import hashlib
import hmac
import json
import re
import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

from fumehood.orchestrator.api.accounts import NewToken, TokenInfo
from fumehood.sandbox.contract.records import check_version
from fumehood.sandbox.contract.tenant import Tenant
from fumehood.sandbox.queue import keys, tenant_records
from fumehood.sandbox.queue.connection import Database

# This is the format version of a token's record.
VERSION = 1
_PORT_LINK_SECONDS = 12 * 3600
# E2B's SDKs take only keys of this form. The first twelve digits are the token's id.
_TOKEN = re.compile(r"e2b_([0-9a-f]{12})[0-9a-f]{40}")


class StoredToken(NamedTuple):
    """A token that has not been revoked."""

    info: TokenInfo
    # This is the SHA-256 of the whole token, in hex.
    digest: str

    @property
    def has_expired(self) -> bool:
        """Return whether the token's time is over."""
        return self.info.expires < time.time()

    def is_for(self, secret: str) -> bool:
        """Return whether `secret` is this very token."""
        return hmac.compare_digest(self.digest, _digest_of(secret))

    def derive(self, purpose: str) -> str:
        """Return a key that is good for one purpose, and only for as long as this token is."""
        proof = hmac.new(self.digest.encode(), purpose.encode(), "sha256").hexdigest()
        return f"{self.info.id}.{proof}"


class PortLink(NamedTuple):
    """A port of a sandbox, which whoever has a link may reach for as long as a token is valid."""

    token_id: str
    sandbox: str
    # This tells the sandbox from a later one of the same name.
    identity: str
    port: int


def id_in(secret: str) -> str:
    """Return the id in a token or in a key that was derived from one, or "" if there is none."""
    found = _TOKEN.fullmatch(secret) or re.fullmatch(r"([0-9a-f]{12})\.[0-9a-f]{64}", secret)
    return found[1] if found else ""


def _digest_of(secret: str) -> str:
    """Return a token's hash. A token is too long to be guessed, so one round is enough."""
    return hashlib.sha256(secret.encode()).hexdigest()


def _parse(stored: bytes) -> StoredToken:
    """Return a token from its record. Raises `Failure` if a later release wrote that."""
    fields = json.loads(stored)
    check_version(fields["version"], VERSION, "The token")
    return StoredToken(TokenInfo.parse(fields), fields["digest"])


class Tokens:
    """Makes, finds and revokes the tokens of all tenants."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, request: NewToken, tenant: str) -> tuple[str, TokenInfo]:
        """Make a token of a tenant. Return the token itself, and what is known of it later."""
        token_id = secrets.token_hex(6)
        secret = f"e2b_{token_id}{secrets.token_hex(20)}"
        now = time.time()
        info = TokenInfo(
            id=token_id,
            user=request.user,
            tenant=tenant,
            scopes=request.scopes,
            created=now,
            expires=now + request.expires,
        )
        record = info.model_dump() | {"version": VERSION, "digest": _digest_of(secret)}
        self._db("HSET", keys.TOKENS, token_id, json.dumps(record))
        return secret, info

    def find(self, token_id: str) -> StoredToken | None:
        """Return the token with an id, even if it has expired, or None if there is none."""
        stored = self._db("HGET", keys.TOKENS, token_id)
        return _parse(stored) if stored else None

    def find_with_tenant(self, token_id: str, tenant: str) -> tuple[StoredToken | None, Tenant]:
        """Return a token as `find` does, and a tenant's settings, in one round trip."""
        questions = [("HGET", keys.TOKENS, token_id), ("HGET", keys.TENANTS, tenant)]
        token, settings = self._db.pipeline(questions)
        return _parse(token) if token else None, tenant_records.parse(tenant, settings)

    def still_valid(self, token_ids: Sequence[str]) -> set[str]:
        """Return those of the ids whose tokens are neither revoked nor expired."""
        found = self._db("HMGET", keys.TOKENS, *token_ids) if token_ids else ()
        tokens = map(_parse, filter(None, found))
        return {token.info.id for token in tokens if not token.has_expired}

    def all(self) -> list[TokenInfo]:
        """Return every token that has not been revoked, the oldest first."""
        tokens = (_parse(stored).info for stored in self._db("HVALS", keys.TOKENS))
        return sorted(tokens, key=lambda token: token.created)

    def add_port_link(self, link: PortLink) -> str:
        """Keep a link for twelve hours, and return the secret by which it is found."""
        secret = secrets.token_hex(16)
        record = json.dumps(link)
        self._db("SET", keys.PORT_LINK + _digest_of(secret), record, "EX", _PORT_LINK_SECONDS)
        return secret

    def find_port_link(self, secret: str) -> PortLink | None:
        """Return the link that has a secret, or None if there is none."""
        stored = self._db("GET", keys.PORT_LINK + _digest_of(secret))
        return PortLink(*json.loads(stored)) if stored else None

    def revoke(self, token_id: str) -> None:
        """Delete a token. Servers end its open streams within a second or two."""
        self._db("HDEL", keys.TOKENS, token_id)
