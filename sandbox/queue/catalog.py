"""The catalog: which pack of the store holds each block, and which sandboxes use each pack.

Packs list their own blocks, so the catalog can be made again from the store. Methods sit out an
outage as the ledger's do.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Connection
from fumehood.sandbox.queue.ledger import LeaseLost

ANYONE = "*"  # the user of a pack that was found in the store
TIDY = "tidy"  # the turn that stands in for a lease, for an account with no lane
_PAGE = 2000


class Account(NamedTuple):
    """On whose behalf blocks are used: a lane of a sandbox, under a lease, in a store."""

    store: str
    lane: str
    token: str


class Listing(NamedTuple):
    """A pack's blocks. They lie one after the other, from `start` on."""

    pack: str
    table: bytes  # for each: its SHA-256, and its length in four bytes
    start: int
    size: int  # of them all


class Place(NamedTuple):
    """Where a block is."""

    pack: str
    offset: int
    length: int


class PackUse(NamedTuple):
    """A pack at one moment. `pins` changes whenever a sandbox starts to use a block of it."""

    size: int
    pins: int
    users: set[str]


class Catalog:
    """Safe to share between threads. A method that takes an `Account` raises `LeaseLost`."""

    def __init__(self, connection: Connection) -> None:
        self._db = connection
        here = Path(__file__).parent
        self._op = connection.script(here / "pins.lua", here / "catalog.lua")

    def _fenced(self, op: str, account: Account, **arguments: Any) -> Any:
        if (reply := self._op(op, **account._asdict(), **arguments)) is None:
            raise LeaseLost
        return reply

    def locate(self, store: str, digests: Sequence[bytes]) -> dict[bytes, Place]:
        """The places of those blocks that are listed."""
        found = {}
        for start in range(0, len(digests), _PAGE):
            page = digests[start : start + _PAGE]
            (places,) = self._db.each([("HMGET", keys.BLOCKS + store, *page)])
            for digest, place in zip(page, places, strict=True):
                if place:
                    pack, offset, length = place.split()
                    found[digest] = Place(pack.decode(), int(offset), int(length))
        return found

    def claim(self, account: Account, digests: Sequence[bytes]) -> tuple[list[bytes], set[str]]:
        """Start to use those blocks that are stored. Returns the others, and the packs used."""
        missing: list[bytes] = []
        packs: set[str] = set()
        for start in range(0, len(digests), _PAGE):
            page = digests[start : start + _PAGE]
            found, *used = self._fenced("claim", account, digests=b"".join(page))
            missing += (d for d, is_there in zip(page, found, strict=True) if is_there == ord("0"))
            packs.update(pack.decode() for pack in used)
        return missing, packs

    def add(self, account: Account, listing: Listing) -> None:
        """List a pack that has just been stored, and start to use its blocks."""
        self._fenced("add", account, **listing._asdict())

    def adopt(self, store: str, listing: Listing) -> None:
        """List a pack that was found in the store, for `ANYONE`, unless it is known or trash."""
        self._op("adopt", store=store, **listing._asdict())

    def stage(self, account: Account, *, tree: str) -> None:
        """Keep a tree for as long as the sandbox exists, though no checkpoint holds it yet."""
        self._fenced("stage", account, tree=tree)

    def staged(self, sandbox: str) -> list[str]:
        """Those trees."""
        names = (name.decode() for name in self._db("HKEYS", keys.INPUTS + sandbox))
        return [name.removeprefix("tree:") for name in names if name.startswith("tree:")]

    def packs(self, store: str) -> set[str]:
        """All that are listed."""
        return {pack.decode() for pack in self._db("SMEMBERS", keys.PACKS + store)}

    def packs_of(self, sandbox: str) -> set[str]:
        """Those that a sandbox uses."""
        return {pack.decode() for pack in self._db("HKEYS", keys.USES + sandbox)}

    def sparse(self, store: str) -> list[str]:
        """Some of those that may hold blocks which only a removed sandbox needed."""
        return [pack.decode() for pack in self._db("SRANDMEMBER", keys.SPARSE + store, 500)]

    def clear_sparse(self, store: str, *, packs: Iterable[str]) -> None:
        """Note that these were looked at."""
        self._db.each(("SREM", keys.SPARSE + store, pack) for pack in packs)

    def drop(self, pack: str) -> None:
        """Unlist a pack that the store no longer has."""
        self._op("drop", pack=pack)

    def inspect(self, packs: Sequence[str]) -> dict[str, PackUse]:
        """The use of each pack, less those with a user that is in the middle of a save."""
        uses = {}
        for start in range(0, len(packs), _PAGE):
            page = packs[start : start + _PAGE]
            replies = self._db.each(self._op.command("inspect", pack=pack) for pack in page)
            for pack, reply in zip(page, replies, strict=True):
                if reply:
                    uses[pack] = PackUse(
                        int(reply[0]), int(reply[1]), set(map(bytes.decode, reply[2]))
                    )
        return uses

    def replace(self, account: Account, old: str, *, pins: int, new: Listing | None) -> bool:
        """Trash a pack, and give its users the `new` one. False if it has been pinned since.

        It is also False once the lease is lost, as gc may then have deleted the new one.
        """
        listing = new._asdict() if new else {}
        return bool(self._op("replace", **account._asdict(), old=old, pins=pins, **listing))

    def unlist(self, store: str, listing: Listing) -> None:
        """Forget the places of a trashed pack's blocks."""
        self._op("unlist", store=store, **listing._asdict())

    def prune(self, store: str) -> None:
        """Forget every place in a pack that is not listed."""
        cursor = b"0"
        while (cursor := self._op("prune", store=store, cursor=cursor)) != b"0":
            pass

    def trash(self, store: str) -> list[str]:
        """Some of the objects that wait to be deleted."""
        return [name.decode() for name in self._db("SRANDMEMBER", keys.TRASH + store, 500)]

    def clear_trash(self, store: str, *, objects: Sequence[str]) -> None:
        """Note that these objects are deleted."""
        self._db("SREM", keys.TRASH + store, *objects)

    def holder(self, name: str) -> str:
        """The token that has a `turn` now, or nothing."""
        return str((self._db("GET", keys.TURN + name) or b"").decode())

    @contextlib.contextmanager
    def turn(self, name: str, waiting: Callable[[], None] = lambda: None) -> Iterator[str]:
        """Hold a lock, and give its token. It lapses for good after 10 s of silence."""
        token, over = secrets.token_hex(8), threading.Event()

        def renew() -> None:
            while not over.wait(2):
                self._op("take_turn", name=name, token=token)

        while not self._op("take_turn", name=name, token=token, begins=True):
            waiting()
            time.sleep(0.05)
        threading.Thread(target=renew, name="turn", daemon=True).start()
        try:
            yield token
        finally:
            over.set()
            self._op("take_turn", name=name, token=token, ends=True)
