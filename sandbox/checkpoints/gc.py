"""Frees the blocks that no checkpoint needs. It is safe beside running work.

Removing a sandbox frees the packs that only it used. What is left for here is packs that are needed
in part, and those that a lost worker left behind.

A sandbox comes to need a block only by pinning its pack, or by keeping it from one checkpoint to
the next. So a pack is looked at first, then every checkpoint is walked, and the pack is replaced
only if nobody has pinned it in between.
"""

import collections
import contextlib
import time
from collections.abc import Callable, Iterable

from fumehood.sandbox.checkpoints import packs, version1
from fumehood.sandbox.checkpoints.blocks import Damaged, recover
from fumehood.sandbox.checkpoints.state import State
from fumehood.sandbox.checkpoints.store import ID_PREFIX, Store, store_failure
from fumehood.sandbox.checkpoints.tree import Trees, folder_ref, lists_of, ref_of
from fumehood.sandbox.contract.filestream import FOLDER
from fumehood.sandbox.queue.catalog import ANYONE, TIDY, Catalog, PackUse
from fumehood.sandbox.queue.ledger import Ledger
from fumehood.tools.result import Json

_ABANDONED_SECONDS = 7 * 24 * 3600


class Needed:
    """The blocks that some checkpoints need. Methods raise `Damaged` if one cannot be walked."""

    def __init__(self, trees: Trees, progress: Callable[[], None] = lambda: None) -> None:
        self._trees, self._progress = trees, progress
        self.blocks: set[bytes] = set()
        self._walked: set[bytes] = set()  # apart, as a file may have the same bytes as a node

    def add_state(self, state: State) -> None:
        self.blocks.update(filter(None, [state.shell]))
        roots = map(folder_ref, state.roots.values())
        self.add_trees([*roots, state.base, *(ref for _, ref in state.inputs)])

    def add_checkpoint(self, name: str) -> None:
        if name not in ("", version1.LOST):
            self.blocks.add(bytes.fromhex(name))
            self.add_state(State.load(self._trees.blocks, name))

    def add_trees(self, refs: Iterable[bytes]) -> None:
        waiting, walked = list(refs), set()
        while waiting:
            self._progress()
            batch = {ref for ref in waiting[-200:] if ref and ref not in walked} - self._walked
            del waiting[-200:]
            walked |= batch
            self.blocks |= batch
            for node in self._trees.nodes(batch).values():
                if isinstance(node, list):
                    waiting += node
                    continue
                for entry in node.values():
                    if entry[0] == FOLDER:
                        waiting.append(ref_of(entry))
                    elif (ref := ref_of(entry)) not in self._walked:
                        self.blocks.update(lists := lists_of(ref))
                        self.blocks.update(digest for _, digest in self._trees.content(ref))
                        walked.update([ref] if lists else ())
        self._walked |= walked  # only now, or damage in one tree would hide it in the next


class Collector:
    """Methods raise `Failure` if the store does."""

    def __init__(
        self,
        ledger: Ledger,
        catalog: Catalog,
        store: Store,
        trees: Trees,
        progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._ledger, self._catalog, self._store = ledger, catalog, store
        self._trees, self._progress = trees, progress
        self._id = trees.blocks.account.store
        self._objects = self._bytes = 0  # freed

    def collect(self) -> Json:
        """Free all that no sandbox needs, and say how much that was."""
        abandoned = self._remove_abandoned()
        sizes = recover(self._store, self._catalog, self._id)
        # An object listed above was written under a token that existed by then. If that token is
        # gone now, it can never be added or committed.
        writers = {record.token for record in self._ledger.records()}
        writers.add(self._catalog.holder(TIDY))
        listed = self._catalog.packs(self._id)
        uses = {
            pack: use
            for pack, use in self._catalog.inspect(sorted(listed)).items()
            if not (ANYONE in use.users and packs.writer_of(pack) in writers)
        }
        needed, deltas, damaged = self._walk_all()
        spared = {*damaged, ANYONE} if damaged else set()  # what they need is not known
        self._shrink({p: use for p, use in uses.items() if not use.users & spared}, needed, 0)
        try:
            self._objects += len(self._delete_strays(sizes, listed | deltas, writers))
            empty_trash(self._store, self._catalog, self._id)
            self._catalog.prune(self._id)
            kept = sum(self._store.sizes().values())
        except OSError as error:
            raise store_failure("collecting", error) from None
        return {
            "objects": self._objects,
            "bytes": self._bytes,
            "kept_bytes": kept,
            "abandoned_sandboxes": abandoned,
            "damaged_sandboxes": damaged,
        }

    def trim(self, sandbox: str) -> int:
        """Free most of what only this sandbox used. Returns how many blocks it needs."""
        uses = self._catalog.inspect(sorted(self._catalog.packs_of(sandbox)))
        self._walk(needed := Needed(self._trees), sandbox)
        self._shrink({p: use for p, use in uses.items() if use.users == {sandbox}}, needed, 0.5)
        return len(needed.blocks)

    def tidy(self) -> None:
        """Free what removed sandboxes had in packs of which others use only a part."""
        uses, needed = self._catalog.inspect(self._catalog.sparse(self._id)), Needed(self._trees)
        users = {user for use in uses.values() for user in use.users}
        unknown = {user for user in users if user == ANYONE or not self._is_whole(needed, user)}
        left = self._shrink(
            {p: use for p, use in uses.items() if not use.users & unknown}, needed, 0
        )
        self._catalog.clear_sparse(self._id, packs=uses.keys() - left)

    def _remove_abandoned(self) -> int:
        """A client that was killed never removed its unnamed sandbox."""
        long_ago = time.time() - _ABANDONED_SECONDS
        abandoned = [
            record.name
            for record in self._ledger.records()
            if record.kind == "temporary" and record.used < long_ago and not record.token
        ]
        for name in abandoned:
            self._ledger.remove(name)
        return len(abandoned)

    def _walk(self, needed: Needed, sandbox: str) -> None:
        needed.add_trees(map(bytes.fromhex, self._catalog.staged(sandbox)))
        for checkpoint in self._ledger.checkpoints(sandbox).values():
            needed.add_checkpoint(checkpoint.state)

    def _is_whole(self, needed: Needed, sandbox: str) -> bool:
        with contextlib.suppress(Damaged):
            self._walk(needed, sandbox)
            return True
        return False

    def _walk_all(self) -> tuple[Needed, set[str], list[str]]:
        """Also the objects of sandboxes in the format of 0.1.0, and the damaged sandboxes."""
        needed, damaged = Needed(self._trees, self._progress), set()
        deltas: set[str] = set()
        walked: set[str] = set()
        while True:  # a fork made meanwhile may be all that is left of a removed sandbox
            forks = self._ledger.forks()
            for record in self._ledger.records():
                if record.identity in walked or not record.store:
                    continue
                deltas.update(c["object"] for c in self._ledger.checkpoints_v1(record.name))
                is_here = record.store == self._id or record.version == 1
                # A temporary sandbox may drop a checkpoint as it is read, so each gets three tries.
                if is_here and not any(self._is_whole(needed, record.name) for _ in range(3)):
                    damaged.add(record.name)
                walked.update(filter(None, [record.identity]))
            if self._ledger.forks() == forks:
                return needed, deltas, sorted(filter(self._ledger.record, damaged))

    def _shrink(self, uses: dict[str, PackUse], needed: Needed, waste: float) -> set[str]:
        """Replace each pack of which more than that share is not needed.

        Returns those that were pinned meanwhile.
        """
        account, pinned = self._trees.blocks.account, set()
        kept: dict[str, dict[bytes, int]] = collections.defaultdict(dict)
        for digest, place in self._catalog.locate(self._id, list(needed.blocks)).items():
            kept[place.pack][digest] = place.length
        for pack, use in uses.items():
            self._progress()
            if (freed := use.size - sum(kept[pack].values())) <= waste * use.size:
                continue
            try:
                frames = self._trees.blocks.read_frames(list(kept[pack]))
                new = packs.write(self._store, account.token, frames.items()) if frames else None
                if self._catalog.replace(account, pack, pins=use.pins, new=new):
                    self._objects, self._bytes = self._objects + 1, self._bytes + freed
                    continue
                pinned.add(pack)
                if new:
                    self._store.delete(new.pack)
            except (OSError, Damaged):
                continue  # on a full disk, the packs that go whole still make room
        return pinned

    def _delete_strays(
        self, sizes: dict[str, int], known: set[str], writers: set[str | None]
    ) -> list[str]:
        strays = [
            name
            for name in sizes.keys() - known
            if not name.startswith(ID_PREFIX) and packs.writer_of(name) not in writers
        ]
        if any(map(packs.is_pack, strays)):  # one may have been listed just before its lease ended
            strays = list(set(strays) - self._catalog.packs(self._id))
        for name in strays:
            self._store.delete(name)
            self._bytes += sizes[name]
        return strays


def empty_trash(store: Store, catalog: Catalog, store_id: str) -> None:
    """Raises `OSError`."""
    while objects := catalog.trash(store_id):
        for name in objects:
            with contextlib.suppress(FileNotFoundError):
                size = store.size(name) if packs.is_pack(name) else None
                if listing := size and packs.listing(store, name, size):
                    catalog.unlist(store_id, listing)
            store.delete(name)
        catalog.clear_trash(store_id, objects=objects)
