"""Requests about all that a stack keeps: freeing it, checking it and measuring it."""

import socket

from fumehood.sandbox.checkpoints import damage
from fumehood.sandbox.checkpoints.gc import Collector
from fumehood.sandbox.checkpoints.store import store_failure
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.contract.records import EngineRoom, Verified
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.setups.caches import Caches
from fumehood.tools.result import Json


def _collector(attempt: Attempt, trees: Trees, doing: str) -> Collector:
    """Return a collector for the worker's store, which tells the caller that it is `doing` this."""
    facilities = attempt.facilities
    tick = attempt.sandbox.progress_reporter(doing)
    return Collector(facilities.ledger, facilities.catalog, facilities.store, trees, tick)


def collect_garbage(attempt: Attempt, trees: Trees) -> Json:
    """Free the blocks, images and volumes that nothing needs, and return the counts."""
    caches = Caches(attempt.facilities)
    caches.drop_old_setups()
    caches.drop_stored_images(trees)
    counts = _collector(attempt, trees, "looking for blocks that nothing needs").collect()
    freed = caches.free_unused(trees)
    freed_bytes = sum(item["bytes"] for item in freed)
    return counts | {"images_and_volumes": len(freed), "engine_bytes": freed_bytes}


def measure(attempt: Attempt, trees: Trees) -> EngineRoom:
    """Return what takes room in the store and on this worker's engine."""
    facilities = attempt.facilities
    try:
        store_bytes = sum(facilities.store.sizes().values())
    except OSError as error:
        raise store_failure("listing", error) from None
    return EngineRoom(
        host=socket.gethostname(),
        store_bytes=store_bytes,
        cache_size=facilities.config.options.cache_size,
        items=Caches(facilities).list_items(trees),
    )


def verify(attempt: Attempt, trees: Trees) -> Verified:
    """Read every block that a sandbox needs, and name the files of those that are bad."""
    ledger = attempt.facilities.ledger
    store_id = trees.blocks.account.store
    needed, _, unwalkable = _collector(attempt, trees, "listing the blocks").walk_all_sandboxes()
    tick = attempt.sandbox.progress_reporter("reading the blocks")
    bad = trees.blocks.find_bad(needed.blocks, tick)
    mended = (trees.blocks.known_damage() & needed.blocks) - bad
    attempt.facilities.catalog.mark_damaged(store_id, mended, is_damaged=False)
    damaged = {}
    for record in ledger.records():
        if record.store == store_id and (bad or record.name in unwalkable):
            tick()
            checkpoints = list(ledger.checkpoints(record.name).values())
            if files := damage.files_in_history(trees, checkpoints, record.head, bad):
                damaged[record.name] = files
    return Verified(blocks=len(needed.blocks), bad_blocks=len(bad), damaged=damaged)
