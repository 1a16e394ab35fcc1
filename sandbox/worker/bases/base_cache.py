"""Chooses the base that a sandbox is opened on, makes one if need be, and frees unused ones.

A sandbox may get a base that differs from its checkpoint, and then has the difference restored into
its own layer. The difference may be large only for the first sandbox that has those files, such as
a fork that was parked. No sandbox gets a base with a name that it lacks, because its layer would
show that name as removed.
"""

import collections
import logging
import stat
import threading
import time
from collections.abc import Callable

from fumehood.sandbox.checkpoints.blocks import Damaged
from fumehood.sandbox.checkpoints.state import SYSTEM, State
from fumehood.sandbox.checkpoints.tree import Trees, folder_ref, is_folder
from fumehood.sandbox.container import image_accounts
from fumehood.sandbox.container.engine import Engine
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.records import EngineItem
from fumehood.sandbox.contract.tenant_names import tenant_of
from fumehood.sandbox.worker.bases.shared_base import BaseKind, SharedBase
from fumehood.sandbox.worker.lanes.mirror import Tick
from fumehood.tools.result import Failure, Json

# Copying an entry costs about as much as copying this many bytes.
_BYTES_PER_ENTRY = 8192
# An overlay cannot move a folder whose path in the base is longer than this.
_MAX_FOLDER_PATH = 255
_LISTABLE = stat.S_IRUSR | stat.S_IXUSR
# A base that no sandbox has used for this long is freed.
_KEEP_SECONDS = 600
# The bases may take this share of the engine's memory.
_MEMORY_SHARE = 0.25
# The first sandbox with some files may differ from a base by this share of the base's size.
_MAX_OWN_SHARE = 0.5
_MAX_REMEMBERED_TREES = 10_000
# A sandbox is compared with this many bases, the most recently used ones.
_MAX_COMPARED = 8
# After failures in a row, no base is tried for this long, and then four times as long each time.
_FIRST_PAUSE_SECONDS = 15
_MAX_PAUSE_SECONDS = 86400
log = logging.getLogger("fumehood")


class BaseCache:
    """One worker's shared bases. Threads may share it."""

    def __init__(self, engine: Engine, max_copy: int, trusted_image: Callable[[], Json]) -> None:
        """Share what would cost more to copy than `max_copy` bytes.

        Keepers and holders run in the image that `trusted_image` returns.
        """
        self._engine = engine
        self._max_copy = max_copy
        self._trusted_image = trusted_image
        self._bases: dict[str, SharedBase] = {}
        # Whoever makes a base of some trees has their lock, and the others wait for that base.
        self._making_locks: dict[object, threading.Lock] = collections.defaultdict(threading.Lock)
        # This has the name of the first sandbox that asked for some trees.
        self._first_askers: dict[object, str] = {}
        self._pause_seconds = 0.0
        self._paused_until = 0.0

    def choose(
        self,
        sandbox: str,
        policy: Policy,
        image: Json,
        state: State,
        trees: Callable[[], Trees],
        may_make: bool,
        tick: Tick,
    ) -> SharedBase | None:
        """Return the base on which to open a sandbox's `state`, or None to copy its files.

        If no base is close enough, one is made, provided that `may_make` is true. Raises `Failure`
        if the store fails.
        """
        is_possible = self._engine.can_share_folders(policy) and not self._is_paused
        if not is_possible or not (may_make or self._bases):
            return None
        account = image_accounts.of_sandbox(image, policy.root)
        kind = BaseKind(tenant_of(sandbox), account, state.layout, policy.disk)
        refs = {path: folder_ref(entry) for path, entry in state.roots.items() if path != SYSTEM}
        large = {path: ref for path, ref in refs.items() if self._is_large(trees, path, ref)}
        if not large:
            return None
        key = (kind, *large.items())
        if len(self._first_askers) > _MAX_REMEMBERED_TREES:
            self._first_askers.clear()
        is_alone = self._first_askers.setdefault(key, sandbox) == sandbox
        own_share = _MAX_OWN_SHARE if is_alone else 0
        if (found := self._find(kind, large, trees(), own_share)) or not may_make:
            return found
        lock = self._making_locks[key]
        while not lock.acquire(timeout=0.5):
            tick()
        try:
            return self._find(kind, large, trees()) or self._make(kind, large, trees, tick)
        finally:
            self._making_locks.pop(key, None)
            lock.release()

    @property
    def _is_paused(self) -> bool:
        """Return whether bases have failed so often that sandboxes are to be copied for now."""
        return time.monotonic() < self._paused_until

    def _is_large(self, trees: Callable[[], Trees], path: bytes, ref: bytes) -> bool:
        """Return whether the tree `ref`, which is for `path`, is a base or costs much to copy."""
        if not ref or any(base.refs.get(path) == ref for base in list(self._bases.values())):
            return bool(ref)
        return _cost_of_change(trees(), b"", ref, self._max_copy, may_link=True) > self._max_copy

    def _find(
        self, kind: BaseKind, refs: dict[bytes, bytes], trees: Trees, own_share: float = 0
    ) -> SharedBase | None:
        """Return a base that has just the trees `refs`, or else one that is close, or None.

        A base is close if the difference is cheap to copy, or at most `own_share` of its size.
        """
        fitting = [
            base
            for base in list(self._bases.values())
            if base.kind == kind and base.refs.keys() == refs.keys() and base.is_usable
        ]
        fitting.sort(key=lambda base: (base.refs != refs, -base.used_at))
        for base in fitting[:_MAX_COMPARED]:
            limit = max(self._max_copy, int(base.size * own_share))
            try:
                costs = [
                    _cost_of_change(trees, base.refs[path], ref, limit)
                    for path, ref in refs.items()
                ]
            except Damaged:  # The base's trees have left the store with their last sandbox.
                if not base.users:
                    self._drop(base)
                continue
            if sum(costs) <= limit:
                base.used_at = time.monotonic()
                return base
        return None

    def _make(
        self, kind: BaseKind, refs: dict[bytes, bytes], trees: Callable[[], Trees], tick: Tick
    ) -> SharedBase | None:
        """Make and return a base of the trees `refs`, or return None if they cannot be shared."""
        if self._is_paused or any(_has_unfit_folder(trees(), ref) for ref in refs.values()):
            return None
        try:
            base = SharedBase(self._engine, self._trusted_image(), kind, refs, trees, tick)
        except Damaged:
            raise
        except Failure as failure:
            self.record_failure(None, failure)
            return None
        self._bases[base.name] = base
        log.info("base made", extra={"base": base.name, "bytes": base.size})
        return base

    def record_failure(self, base: SharedBase | None, failure: Failure) -> None:
        """Drop a base that has failed. If that keeps happening, copy for longer and longer."""
        log.warning("files are copied", extra={"error": str(failure)})
        if base and not self._drop(base):
            return
        self._paused_until = time.monotonic() + self._pause_seconds
        longer = max(4 * self._pause_seconds, _FIRST_PAUSE_SECONDS)
        self._pause_seconds = min(longer, _MAX_PAUSE_SECONDS)

    def record_success(self) -> None:
        """Note that a sandbox was opened on a base, so the engine can do that."""
        self._pause_seconds = 0

    def _drop(self, base: SharedBase) -> bool:
        """Free a base and return True, or return False if another thread already has."""
        is_first = self._bases.pop(base.name, None) is not None
        if is_first:
            base.close()
        return is_first

    @property
    def memory_in_use(self) -> int:
        """Return how many bytes of the engine's memory the bases take."""
        return sum(base.size for base in list(self._bases.values()))

    def list_items(self) -> list[EngineItem]:
        """Return the bases, as `fumehood df` lists them."""
        return [_item_of(base) for base in list(self._bases.values())]

    def free_unused(self) -> list[EngineItem]:
        """Free the bases that no container uses, and return those."""
        unused = [base for base in list(self._bases.values()) if not base.users]
        return [_item_of(base) for base in unused if self._drop(base)]

    def trim(self, is_memory_short: bool) -> None:
        """Free the unused bases that are broken or stale, and the stalest while memory is short."""
        room = self._engine.info["MemTotal"] * _MEMORY_SHARE
        newest_first = sorted(self._bases.copy().values(), key=lambda base: -base.used_at)
        for place, base in enumerate(newest_first):
            room -= base.size
            is_stale = time.monotonic() - base.used_at > _KEEP_SECONDS
            lacks_room = place > 0 and (room < 0 or is_memory_short)
            if not base.users and (is_stale or lacks_room or not base.is_usable):
                self._drop(base)

    def close(self) -> None:
        """Free every base. The sandboxes that are open on one keep their files."""
        for base in list(self._bases.values()):
            self._drop(base)


def _item_of(base: SharedBase) -> EngineItem:
    """Return a base as `fumehood df` lists it."""
    return EngineItem(name=base.name, kind="base", bytes=base.size, in_use=bool(base.users))


def _cost_of_change(
    trees: Trees, old: bytes, new: bytes, limit: int, may_link: bool = False
) -> float:
    """Return about how many bytes it costs to turn one tree into another, counted up to `limit`.

    The cost is infinite if a name must be removed. Unless `may_link` is true, so it is if a file
    with several names differs, since those can only be made together.
    """
    cost = 0
    for _, before, after in trees.differences(b"", old, new, lambda _: True):
        if not after or (is_folder(before) and not is_folder(after)):
            return float("inf")
        links = (filestream.fields(entry).link for entry in (before, after) if entry)
        if not may_link and any(links):
            return float("inf")
        cost += _BYTES_PER_ENTRY + filestream.size_of(after)
        if cost > limit:
            break
    return cost


def _has_unfit_folder(trees: Trees, ref: bytes) -> bool:
    """Return whether a tree has a folder that an overlay could not move, or a guest not list."""
    for path, _, entry in trees.differences(b"", b"", ref, lambda _: True):
        if entry and is_folder(entry):
            is_listable = filestream.fields(entry).mode & _LISTABLE == _LISTABLE
            if len(path) > _MAX_FOLDER_PATH or not is_listable:
                return True
    return False
