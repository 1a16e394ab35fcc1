"""Keeps what set-ups and `--with` leave behind within a budget: caches, images and volumes.

An image of a set-up's system can be made again from the store, so any that no container uses may
go. An image of `--with` cannot be made again byte for byte, so it stays while a sandbox needs it.
Only this stack's own images are ever removed, since others may share the engine.
"""

import contextlib
import time
from typing import NamedTuple

from fumehood.sandbox.checkpoints import version1
from fumehood.sandbox.checkpoints.blocks import Damaged
from fumehood.sandbox.checkpoints.state import SYSTEM, State
from fumehood.sandbox.container import images
from fumehood.sandbox.container.docker_connection import ERRORS
from fumehood.sandbox.container.images import OwnImage
from fumehood.sandbox.contract import records
from fumehood.sandbox.contract.records import EngineItem
from fumehood.sandbox.contract.tenant_names import tenant_of
from fumehood.sandbox.worker import stored_images
from fumehood.sandbox.worker.facilities import Facilities

# A cached set-up is dropped once it has not been used for this long.
MAX_IDLE_SECONDS = 30 * 24 * 3600
# To keep the budget, nothing is dropped that was made or used this recently.
_RECENT_SECONDS = 600


class _Needs(NamedTuple):
    """The tag of a sandbox's system image and the id of its own image, each "" if it has none."""

    system_tag: str
    image_id: str


class Caches:
    """Lists and frees one worker's caches. Methods raise `Failure` if the store or Docker fails."""

    def __init__(self, facilities: Facilities) -> None:
        self._facilities = facilities
        self._engine = facilities.engine
        self._budget = facilities.config.options.cache_size
        self._needs_by_state: dict[str, _Needs] = {}
        # If this is true, the last look at the sandboxes could not tell what one of them needs.
        self._has_met_damage = False

    def drop_old_setups(self) -> None:
        """Remove the cached set-ups that are long unused, and the stalest past the budget."""
        ledger = self._facilities.ledger
        cached = sorted(filter(records.is_setup_cache, ledger.records()), key=lambda row: -row.used)
        shares: dict[str, int] = {}
        for record in cached:
            # The steps of one set-up share most of their packs, which count once.
            for pack, size in self._facilities.catalog.shares_of(record.name).items():
                shares[pack] = max(size, shares.get(pack, 0))
            idle = time.time() - record.used
            is_over_budget = sum(shares.values()) > self._budget and idle > _RECENT_SECONDS
            if is_over_budget or idle > MAX_IDLE_SECONDS:
                ledger.remove_unused([record.name])

    def drop_stored_images(self, unused_for: float = 0) -> None:
        """Remove the stored images that are so many seconds old, and that no system needs."""
        facilities = self._facilities
        everything = facilities.ledger.records()
        store_id = next(iter(facilities.stores.default.ids.known), "")
        stored = [each for each in everything if each.kind == "image" and each.store == store_id]
        # A sandbox with root that is open may be about to save its first system.
        is_root_open = any(each.token and each.stored_policy.get("root") for each in everything)
        if not stored or is_root_open:
            return
        self._needed_names()
        if self._has_met_damage:
            return
        with_systems = [needs for needs in self._needs_by_state.values() if needs.system_tag]
        needed = {stored_images.record_name(store_id, needs.image_id) for needs in with_systems}
        for record in stored:
            is_old = time.time() - record.used >= unused_for
            is_being_stored = facilities.catalog.locks.holder(record.name)
            if is_old and record.name not in needed and not is_being_stored:
                facilities.ledger.remove(record.name)

    def keep_images_in_budget(self) -> None:
        """Remove the system images that nothing needs, and the least recently used past budget."""
        own = images.list_own(self._engine)
        needed = self._needed_names() if own else set()
        total = 0
        for image in sorted(own, key=lambda each: -each.used):
            is_needed = bool({image.id, image.tag} & needed)
            total += image.size
            if image.kind == "default" or time.time() - image.used < _RECENT_SECONDS:
                continue
            is_over_budget = total > self._budget
            if image.kind == "system":
                should_go = is_over_budget or not is_needed
            else:
                should_go = is_over_budget and not is_needed
            if should_go and images.remove(self._engine, image):
                total -= image.size

    def free_unused(self) -> list[EngineItem]:
        """Remove every image and volume of ours that no sandbox needs, and return those."""
        own = images.list_own(self._engine)
        needed = self._needed_names()
        freed = self._facilities.bases.free_unused()
        # A system image may be built on one of `--with`, so it goes first.
        for image in sorted(own, key=lambda each: each.kind != "system"):
            item = _item_of(image, needed)
            if not item["in_use"] and images.remove(self._engine, image):
                freed.append(item)
        with contextlib.suppress(*ERRORS):
            freed += self._engine.runtime.remove_unused()
        return freed

    def list_items(self) -> list[EngineItem]:
        """Return the images and volumes that fumehood has made on the engine."""
        needed = self._needed_names()
        items = [_item_of(image, needed) for image in images.list_own(self._engine)]
        items += self._facilities.bases.list_items()
        try:
            return items + self._engine.runtime.list_volumes()
        except ERRORS as error:
            raise self._engine.failure("Docker could not list its volumes", error) from None

    def _needed_names(self) -> set[str]:
        """Return the tags and the ids of the images that the sandboxes would open with."""
        ledger = self._facilities.ledger
        known = self._needs_by_state
        self._needs_by_state = {}
        self._has_met_damage = False
        names = set()
        store_ids = self._facilities.stores.ids_by_tenant()
        for record in ledger.records():
            if record.first_image:
                names.add(record.first_image.final)
            head = ledger.checkpoint(record.name, number=record.head) if record.head else None
            is_readable = record.store == store_ids.get(tenant_of(record.name))
            if head and is_readable and head.state not in ("", version1.LOST):
                try:
                    blocks = self._facilities.trees(record.name, "", record.store).blocks
                    needs = known.get(head.state) or _needs_of(State.load(blocks, head.state))
                except Damaged:
                    self._has_met_damage = True
                else:
                    self._needs_by_state[head.state] = needs
                    names.update(needs)
        return names


def _needs_of(state: State) -> _Needs:
    """Return the images that a sandbox with this state would open with."""
    if not state.image:
        return _Needs("", "")
    system = state.roots.get(SYSTEM)
    tag = images.system_tag(state.image.final, system.hex()) if system else ""
    return _Needs(tag, state.image.final)


def _item_of(image: OwnImage, needed: set[str]) -> EngineItem:
    """Return an image as `fumehood df` lists it. A default image may be another stack's too."""
    in_use = image.kind == "default" or bool({image.id, image.tag} & needed)
    return EngineItem(name=image.tag, kind=image.kind, bytes=image.size, in_use=in_use)
