"""The catalog: which pack of the store holds each block, and which sandboxes use each pack.

Packs list their own blocks, so the catalog can be made again from the store. Methods wait out an
outage as the ledger's do.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fumehood.sandbox.config.values import show_size
from fumehood.sandbox.contract.tenant_names import tenant_of
from fumehood.sandbox.queue import keys, tenant_records
from fumehood.sandbox.queue.connection import Database, hash_fields, text_fields
from fumehood.sandbox.queue.ledger import LeaseLost
from fumehood.sandbox.queue.locks import Locks
from fumehood.sandbox.queue.scripts import Script

# This is the user of a pack that was found in the store, whose real users are unknown.
ANYONE = "*"
# This lock stands in for a lease, for an account with no lane.
TIDY = "tidy"
# One round trip asks about this many blocks or packs.
_PAGE = 2000
# `sparse` and `trash` return at most this many names.
_SAMPLE_SIZE = 500
# The Lua op `claim` marks a block that is not stored with this byte.
_NOT_STORED = ord("0")


class Account(NamedTuple):
    """Says on whose behalf blocks are used: a lane of a sandbox, under a lease, in a store."""

    store: str
    lane: str
    token: str


class Listing(NamedTuple):
    """Lists a pack's blocks, which lie one after the other from the offset `start` on."""

    pack: str
    # For each block, this has its SHA-256 and then its length in four bytes.
    table: bytes
    start: int
    # This is the length of all the blocks together.
    size: int


class Place(NamedTuple):
    """Says where in which pack a block is."""

    pack: str
    offset: int
    length: int


class PackUse(NamedTuple):
    """Says how large a pack is, and which sandboxes use it at one moment.

    `pins` changes whenever a sandbox starts to use a block of the pack.
    """

    size: int
    pins: int
    users: set[str]


class Catalog:
    """Records where each block is, and which sandboxes use each pack. Threads may share it.

    `claim`, `add` and `stage` raise `LeaseLost` if their account's lease has ended.
    """

    def __init__(self, db: Database) -> None:
        self._db = db
        self._op = Script(db, "tenants.lua", "pins.lua", "catalog.lua")
        # Those who change the store outside any lease take one of these.
        self.locks = Locks(db)

    def _op_under_lease(self, op: str, account: Account, **arguments: Any) -> Any:
        """Run a Lua op for an account and return its reply, or raise `LeaseLost`."""
        reply = self._op(op, **account._asdict(), **arguments)
        if reply is None:
            raise LeaseLost
        return reply

    def locate(self, store: str, digests: Sequence[bytes]) -> dict[bytes, Place]:
        """Return the place of each block, by digest. Blocks that are not listed are left out."""
        found = {}
        for start in range(0, len(digests), _PAGE):
            page = digests[start : start + _PAGE]
            (places,) = self._db.pipeline([("HMGET", keys.BLOCKS + store, *page)])
            for digest, place in zip(page, places, strict=True):
                if place:
                    pack, offset, length = place.split()
                    found[digest] = Place(pack.decode(), int(offset), int(length))
        return found

    def claim(self, account: Account, digests: Sequence[bytes]) -> tuple[list[bytes], set[str]]:
        """Have an account's sandbox start to use those of the blocks that are already stored.

        Returns the digests of the blocks that are not stored, and the packs that have the rest.
        Raises `LeaseLost`.
        """
        missing: list[bytes] = []
        packs: set[str] = set()
        for start in range(0, len(digests), _PAGE):
            page = digests[start : start + _PAGE]
            marks, *used = self._op_under_lease("claim", account, digests=b"".join(page))
            missing += (
                digest for digest, mark in zip(page, marks, strict=True) if mark == _NOT_STORED
            )
            packs.update(pack.decode() for pack in used)
        return missing, packs

    def add(self, account: Account, listing: Listing) -> None:
        """List a pack that has just been stored, and start to use its blocks.

        Raises `LeaseLost`, or a `denied` failure if the pack is over its tenant's quota.
        """
        if not self._op_under_lease("add", account, **listing._asdict()):
            tenant = tenant_records.read(self._db, tenant_of(account.lane))
            wish = f"more than {show_size(tenant.max_storage or 0)} of checkpoints"
            raise tenant.refusal(f"{wish}, so remove some sandboxes or runs", "--max-storage SIZE")

    def size(self, store: str) -> int:
        """Return the bytes of all the packs of a store."""
        return int(self._op("size", store=store))

    def note_tenant_store(self, tenant: str, store: str) -> None:
        """Record the id of the store that has a tenant's packs."""
        self._db("HSET", keys.TENANT_STORES, tenant, store)

    def tenant_stores(self) -> dict[str, str]:
        """Return the id of each tenant's store by the tenant, apart from the default tenant's."""
        return text_fields(self._db("HGETALL", keys.TENANT_STORES))

    def adopt(self, store: str, listing: Listing) -> None:
        """List a pack that was found in the store, for `ANYONE`, unless it is known or trash."""
        self._op("adopt", store=store, **listing._asdict())

    def stage(self, account: Account, *, tree: str) -> None:
        """Keep a tree for as long as the sandbox exists, though no checkpoint has it yet.

        Raises `LeaseLost`.
        """
        self._op_under_lease("stage", account, tree=tree)

    def staged(self, sandbox: str) -> list[str]:
        """Return the refs of the trees that `stage` keeps for a sandbox."""
        names = (name.decode() for name in self._db("HKEYS", keys.INPUTS + sandbox))
        return [name.removeprefix("tree:") for name in names if name.startswith("tree:")]

    def mark_damaged(self, store: str, digests: Iterable[bytes], is_damaged: bool = True) -> None:
        """Record that blocks are corrupt, or are not. Whoever next has a corrupt one stores it."""
        command = "SADD" if is_damaged else "SREM"
        self._db.pipeline((command, keys.DAMAGED + store, digest) for digest in digests)

    def damaged(self, store: str) -> set[bytes]:
        """Return the hashes of the listed blocks that are known to be corrupt."""
        marked = set(self._db("SMEMBERS", keys.DAMAGED + store))
        listed = set(self.locate(store, list(marked)))
        if marked != listed:
            self.mark_damaged(store, marked - listed, is_damaged=False)
        return listed

    def packs(self, store: str) -> set[str]:
        """Return the names of all the packs that are listed for a store."""
        return {pack.decode() for pack in self._db("SMEMBERS", keys.PACKS + store)}

    def packs_of(self, sandbox: str) -> set[str]:
        """Return the names of the packs that a sandbox uses."""
        return {pack.decode() for pack in self._db("HKEYS", keys.USES + sandbox)}

    def shares_of(self, sandbox: str) -> dict[str, int]:
        """Return about how many bytes a sandbox uses of each of its packs, by the pack's name."""
        shares = hash_fields(self._db("HGETALL", keys.USES + sandbox))
        return {pack: int(size) for pack, size in shares.items()}

    def sparse(self, store: str) -> list[str]:
        """Return a sample of the packs that may have blocks which only a removed sandbox needed."""
        return [
            pack.decode() for pack in self._db("SRANDMEMBER", keys.SPARSE + store, _SAMPLE_SIZE)
        ]

    def clear_sparse(self, store: str, *, packs: Iterable[str]) -> None:
        """Record that these packs were looked at, so that `sparse` no longer returns them."""
        self._db.pipeline(("SREM", keys.SPARSE + store, pack) for pack in packs)

    def drop(self, pack: str) -> None:
        """Unlist a pack that the store no longer has."""
        self._op("drop", pack=pack)

    def inspect(self, packs: Sequence[str]) -> dict[str, PackUse]:
        """Return the size and the users of each pack, by name.

        A pack is left out if it is not listed, or if one of its users is in the middle of a save.
        """
        uses = {}
        for start in range(0, len(packs), _PAGE):
            page = packs[start : start + _PAGE]
            replies = self._db.pipeline(self._op.command("inspect", pack=pack) for pack in page)
            for pack, reply in zip(page, replies, strict=True):
                if reply:
                    size, pins, users = reply
                    uses[pack] = PackUse(int(size), int(pins), set(map(bytes.decode, users)))
        return uses

    def replace(self, account: Account, old: str, *, pins: int, new: Listing | None) -> bool:
        """Trash the pack `old`, give its users the `new` one if any, and return True.

        Returns False and changes nothing if the old pack has been pinned since `inspect` gave
        `pins`. So it does once the lease is lost, as gc may then have deleted the new pack.
        """
        listing = new._asdict() if new else {}
        return bool(self._op("replace", **account._asdict(), old=old, pins=pins, **listing))

    def unlist(self, store: str, listing: Listing) -> None:
        """Forget the places of a trashed pack's blocks."""
        self._op("unlist", store=store, **listing._asdict())

    def prune(self, store: str) -> None:
        """Forget the place of every block whose pack is not listed."""
        cursor = b"0"
        while True:
            cursor = self._op("prune", store=store, cursor=cursor)
            if cursor == b"0":
                return

    def trash(self, store: str) -> list[str]:
        """Return a sample of the names of a store's objects that wait to be deleted."""
        return [name.decode() for name in self._db("SRANDMEMBER", keys.TRASH + store, _SAMPLE_SIZE)]

    def is_backup_under_way(self) -> bool:
        """Return whether an operator is copying the stores, so that no object may be deleted."""
        return bool(self._db("EXISTS", keys.BACKING_UP))

    def clear_trash(self, store: str, *, objects: Sequence[str]) -> None:
        """Record that these objects are deleted, so that `trash` no longer returns them."""
        self._db("SREM", keys.TRASH + store, *objects)
