"""Frees the blocks that no checkpoint needs. It is safe beside running work.

Removing a sandbox frees the packs that only it used. This module frees the rest: packs that are
needed only in part, and objects that a lost worker left behind.

A sandbox pins a pack when it starts to use one of the pack's blocks, and the catalog counts the
pins. A sandbox comes to need a block only by pinning its pack, or by keeping the block from one
checkpoint to the next. So a pack's count is read first, then every checkpoint is walked, and the
pack is replaced only if nobody has pinned it in between.
"""

import collections
import contextlib
import time
from collections.abc import Callable, Iterable

from fumehood.sandbox.checkpoints import packs, version1
from fumehood.sandbox.checkpoints.blocks import Damaged, repair_catalog
from fumehood.sandbox.checkpoints.state import State
from fumehood.sandbox.checkpoints.store import ID_PREFIX, Store, store_failure
from fumehood.sandbox.checkpoints.tree import (
    NODES_PER_READ,
    Trees,
    block_list_hashes,
    folder_ref,
    ref_of,
)
from fumehood.sandbox.contract.filestream import FOLDER
from fumehood.sandbox.queue.catalog import ANYONE, TIDY, Catalog, PackUse
from fumehood.sandbox.queue.worker_ledger import WorkerLedger
from fumehood.tools.result import Failure, Json

# A temporary sandbox that has not been used for this long is removed.
_ABANDONED_SECONDS = 7 * 24 * 3600
# A temporary sandbox may drop a checkpoint while it is being read, so a failed walk is repeated.
_WALK_TRIES = 3
# `Collector.trim` replaces a pack only if more than this share of it is not needed.
_TRIM_MAX_WASTE = 0.5


class NeededBlocks:
    """Gathers in `blocks` the hash of every block that some checkpoints or trees need.

    Methods raise `Damaged` if a checkpoint or a tree cannot be read.
    """

    def __init__(self, trees: Trees, progress: Callable[[], None] = lambda: None) -> None:
        """Start with no blocks. `progress` is called again and again while trees are walked."""
        self._trees = trees
        self._progress = progress
        self.blocks: set[bytes] = set()
        # Everything below these refs is in `blocks`. Being in `blocks` does not show that, because
        # a file may have the same bytes as a node, and so the same hash.
        self._walked: set[bytes] = set()

    def add_state(self, state: State) -> None:
        """Mark as needed all that a state refers to, such as its shell, roots and inputs."""
        self.blocks.update(filter(None, (state.shell, state.session)))
        root_refs = [folder_ref(entry) for entry in state.roots.values()]
        input_refs = [ref for _, ref in state.inputs]
        self.add_trees([*root_refs, state.base, *input_refs])
        if setup := state.setup:
            self._add_file(setup.reads)
            self.add_trees(map(folder_ref, [*setup.before.values(), *setup.after.values()]))

    def _add_file(self, ref: bytes) -> None:
        """Mark as needed the blocks and the block lists of the file with this ref."""
        self.blocks.update(block_list_hashes(ref))
        self.blocks.update(digest for _, digest in self._trees.content(ref))

    def add_checkpoint(self, name: str) -> None:
        """Mark as needed the state whose hash in hex is `name`, and all that it refers to.

        The empty state, whose name is "", and a lost checkpoint of 0.1.0 need nothing.
        """
        if name not in ("", version1.LOST):
            self.blocks.add(bytes.fromhex(name))
            self.add_state(State.load(self._trees.blocks, name))

    def add_trees(self, refs: Iterable[bytes]) -> None:
        """Mark as needed the folders with these refs, and every node and block below them."""
        waiting = list(refs)
        visited: set[bytes] = set()
        while waiting:
            self._progress()
            batch = {ref for ref in waiting[-NODES_PER_READ:] if ref and ref not in visited}
            batch = batch - self._walked
            del waiting[-NODES_PER_READ:]
            visited |= batch
            self.blocks |= batch
            for node in self._trees.nodes(batch).values():
                if isinstance(node, list):  # The node of a large folder lists its shards.
                    waiting += node
                    continue
                for entry in node.values():
                    ref = ref_of(entry)
                    if entry[0] == FOLDER:
                        waiting.append(ref)
                    elif ref not in self._walked:
                        self._add_file(ref)
                        if block_list_hashes(ref):
                            visited.add(ref)
        # Refs count as walked only once the whole walk has succeeded. Otherwise the next tree that
        # shares a damaged part with this one would skip that part, and seem whole.
        self._walked |= visited


class Collector:
    """Frees room in the store. Methods raise `Failure` if the store fails."""

    def __init__(
        self,
        ledger: WorkerLedger,
        catalog: Catalog,
        trees: Trees,
        progress: Callable[[], None] = lambda: None,
    ) -> None:
        """Work under the account of `trees`. `progress` is called again and again in long work."""
        self._ledger = ledger
        self._catalog = catalog
        self._store = trees.blocks.store
        self._trees = trees
        self._progress = progress
        self._store_id = trees.blocks.account.store
        self._freed_objects = 0
        self._freed_bytes = 0

    def collect(self) -> Json:
        """Remove abandoned sandboxes, free all that no sandbox needs, and return a report.

        The report has the `objects` and `bytes` that were freed, the `kept_bytes`, the number of
        `abandoned_sandboxes`, the names of the `damaged_sandboxes`, whose packs are left alone, and
        the number of needed `damaged_blocks` that are known to be corrupt.
        """
        abandoned = self._remove_abandoned()
        sizes = repair_catalog(self._store, self._catalog, self._store_id)
        # An object in `sizes` was written under a token that existed by then. If that token is
        # gone now, the object can never be added to the catalog or committed.
        live_tokens = {record.token for record in self._ledger.records()}
        live_tokens.add(self._catalog.locks.holder(TIDY))
        listed = self._catalog.packs(self._store_id)
        if self._catalog.is_backup_under_way():
            raise Failure(
                "Nothing is freed during a backup. Once that is over, delete the key "
                "fumehood:backing-up from Redis.",
                "denied",
            )
        uses = {}
        for pack, use in self._catalog.inspect(sorted(listed)).items():
            may_be_mid_save = ANYONE in use.users and packs.writer_of(pack) in live_tokens
            if not may_be_mid_save:
                uses[pack] = use
        needed, deltas, damaged = self.walk_all_sandboxes()
        if damaged:
            # Nobody knows what a damaged sandbox needs, so every pack that it may use is kept.
            uses = _not_used_by({*damaged, ANYONE}, uses)
        self._shrink_packs(uses, needed, max_waste=0)
        try:
            self._delete_strays(sizes, listed | deltas, live_tokens)
            empty_trash(self._store, self._catalog, self._store_id)
            self._catalog.prune(self._store_id)
            kept_bytes = sum(self._store.sizes().values())
        except OSError as error:
            raise store_failure("collecting", error) from None
        return {
            "objects": self._freed_objects,
            "bytes": self._freed_bytes,
            "kept_bytes": kept_bytes,
            "abandoned_sandboxes": abandoned,
            "damaged_sandboxes": damaged,
            "damaged_blocks": len(self._catalog.damaged(self._store_id) & needed.blocks),
        }

    def trim(self, sandbox: str) -> int:
        """Shrink the packs that only `sandbox` uses, where it no longer needs most of a pack.

        Returns how many blocks the sandbox needs.
        """
        uses = self._catalog.inspect(sorted(self._catalog.packs_of(sandbox)))
        needed = NeededBlocks(self._trees)
        self._walk_sandbox(needed, sandbox)
        unshared = {pack: use for pack, use in uses.items() if use.users == {sandbox}}
        self._shrink_packs(unshared, needed, _TRIM_MAX_WASTE)
        return len(needed.blocks)

    def tidy(self) -> None:
        """Free the blocks that removed sandboxes left in packs which other sandboxes still use."""
        uses = self._catalog.inspect(self._catalog.sparse(self._store_id))
        needed = NeededBlocks(self._trees)
        users = {user for use in uses.values() for user in use.users}
        users_with_unknown_needs = set()
        for user in users:
            if user == ANYONE or not self._try_walk_sandbox(needed, user):
                users_with_unknown_needs.add(user)
        shrinkable = _not_used_by(users_with_unknown_needs, uses)
        pinned = self._shrink_packs(shrinkable, needed, max_waste=0)
        self._catalog.clear_sparse(self._store_id, packs=uses.keys() - pinned)

    def _remove_abandoned(self) -> int:
        """Remove the temporary sandboxes that have been idle for a week, and return how many.

        A client that was killed never removed its unnamed sandbox.
        """
        long_ago = time.time() - _ABANDONED_SECONDS
        abandoned = [
            record.name
            for record in self._ledger.records()
            if record.kind == "temporary" and record.used < long_ago
        ]
        return sum(self._ledger.remove_unused([name]) for name in abandoned)

    def _walk_sandbox(self, needed: NeededBlocks, sandbox: str) -> None:
        """Add the blocks of a sandbox's staged inputs and checkpoints to `needed`.

        Raises `Damaged` if one of them cannot be read.
        """
        needed.add_trees(map(bytes.fromhex, self._catalog.staged(sandbox)))
        for checkpoint in self._ledger.checkpoints(sandbox).values():
            needed.add_checkpoint(checkpoint.state)

    def _try_walk_sandbox(self, needed: NeededBlocks, sandbox: str) -> bool:
        """Add a sandbox's blocks to `needed`. Return False if damage stopped the walk part way."""
        try:
            self._walk_sandbox(needed, sandbox)
        except Damaged:
            return False
        return True

    def walk_all_sandboxes(self) -> tuple[NeededBlocks, set[str], list[str]]:
        """Walk the checkpoints of every sandbox in this store, to find what must be kept.

        Returns the needed blocks, the names of the objects that sandboxes in the format of 0.1.0
        use, and the sorted names of the sandboxes that are damaged.
        """
        needed = NeededBlocks(self._trees, self._progress)
        deltas: set[str] = set()
        damaged: set[str] = set()
        walked_identities: set[str] = set()
        # A fork that is made meanwhile may be all that is left of a removed sandbox. So the pass
        # is repeated, for the new sandboxes, until no fork is made during one.
        while True:
            forks_before = self._ledger.forks()
            for record in self._ledger.records():
                if record.identity in walked_identities or not record.store:
                    continue
                deltas.update(old["object"] for old in self._ledger.checkpoints_v1(record.name))
                if record.store == self._store_id or record.version == 1:
                    walks = (
                        self._try_walk_sandbox(needed, record.name) for _ in range(_WALK_TRIES)
                    )
                    if not any(walks):
                        damaged.add(record.name)
                if record.identity:
                    walked_identities.add(record.identity)
            if self._ledger.forks() == forks_before:
                break
        # A sandbox that was removed during its walk only seemed to be damaged.
        return needed, deltas, sorted(name for name in damaged if self._ledger.record(name))

    def _shrink_packs(
        self, uses: dict[str, PackUse], needed: NeededBlocks, max_waste: float
    ) -> set[str]:
        """Replace each wasteful pack in `uses` with one that has only its needed blocks.

        A pack is wasteful if more than the share `max_waste`, from 0 to 1, of it is not needed.
        Returns the packs that were left alone because a sandbox has pinned them meanwhile.
        """
        # For each pack, this has the stored length of each needed block, by hash.
        kept: dict[str, dict[bytes, int]] = collections.defaultdict(dict)
        for digest, place in self._catalog.locate(self._store_id, list(needed.blocks)).items():
            kept[place.pack][digest] = place.length
        account = self._trees.blocks.account
        pinned = set()
        for pack, use in uses.items():
            self._progress()
            wasted_bytes = use.size - sum(kept[pack].values())
            if wasted_bytes <= max_waste * use.size:
                continue
            try:
                frames = self._trees.blocks.read_frames(list(kept[pack]))
                new = packs.write(self._store, account.token, frames.items()) if frames else None
                if self._catalog.replace(account, pack, pins=use.pins, new=new):
                    self._freed_objects += 1
                    self._freed_bytes += wasted_bytes
                else:
                    pinned.add(pack)
                    if new:
                        self._store.delete(new.pack)
            except (OSError, Damaged):
                # On a full disk no copy can be written, but the packs that are not needed at all
                # can still be freed, which makes room.
                continue
        return pinned

    def _delete_strays(
        self, sizes: dict[str, int], known: set[str], live_tokens: set[str | None]
    ) -> None:
        """Delete the objects that nothing refers to, and count them as freed. Raises `OSError`.

        `sizes` has every object of the store. Those in `known`, those written under one of
        `live_tokens`, and those that give the store its id are kept.
        """
        strays = [
            name
            for name in sizes.keys() - known
            if not name.startswith(ID_PREFIX) and packs.writer_of(name) not in live_tokens
        ]
        if any(map(packs.is_pack, strays)):
            # A pack may have been listed in the catalog just before its writer's lease ended.
            strays = list(set(strays) - self._catalog.packs(self._store_id))
        for name in strays:
            self._store.delete(name)
            self._freed_objects += 1
            self._freed_bytes += sizes[name]


def _not_used_by(users: set[str], uses: dict[str, PackUse]) -> dict[str, PackUse]:
    """Return the items of `uses` for the packs that none of `users` uses."""
    return {pack: use for pack, use in uses.items() if use.users.isdisjoint(users)}


def empty_trash(store: Store, catalog: Catalog, store_id: str) -> None:
    """Delete the objects that the catalog has marked as trash, and unlist their blocks.

    A backup's copy of Redis may still name them, so they stay until it is over. Raises `OSError` if
    the store fails.
    """
    while (objects := catalog.trash(store_id)) and not catalog.is_backup_under_way():
        for name in objects:
            if packs.is_pack(name):
                _unlist_blocks(store, catalog, store_id, name)
            store.delete(name)
        catalog.clear_trash(store_id, objects=objects)


def _unlist_blocks(store: Store, catalog: Catalog, store_id: str, pack: str) -> None:
    """Remove a trashed pack's blocks from the catalog, unless the pack is gone or not whole."""
    with contextlib.suppress(FileNotFoundError):
        size = store.size(pack)
        listing = packs.read_listing(store, pack, size) if size else None
        if listing:
            catalog.unlist(store_id, listing)
