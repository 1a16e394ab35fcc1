"""Keeps each tenant's settings in Redis. The Lua scripts read the quotas there too."""

import json

from fumehood.sandbox.contract.records import check_version
from fumehood.sandbox.contract.tenant import VERSION, Tenant
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Database, hash_fields


def parse(name: str, stored: bytes | None) -> Tenant:
    """Return a tenant from its stored JSON, if it has any. Raises `Failure` for a later format."""
    fields = json.loads(stored) if stored else {"version": VERSION}
    check_version(fields["version"], VERSION, f"The tenant {name}")
    return Tenant.parse(fields | {"name": name})


def read(db: Database, name: str) -> Tenant:
    """Return a tenant, which has the default settings if it has no record."""
    return parse(name, db("HGET", keys.TENANTS, name))


def read_all(db: Database) -> list[Tenant]:
    """Return every tenant that has a record, sorted by name."""
    stored = hash_fields(db("HGETALL", keys.TENANTS))
    return [parse(name, stored[name]) for name in sorted(stored)]


def write(db: Database, tenant: Tenant) -> None:
    """Store a tenant's record, in place of any earlier one."""
    fields = tenant.model_dump(exclude_none=True) | {"version": VERSION}
    db("HSET", keys.TENANTS, tenant.name, json.dumps(fields))
