"""Requests about all that a stack keeps: freeing it, checking it and measuring it.

A request of the default tenant, which is the operator's, covers every tenant and the engine. That
of any other covers only its own store.
"""

import socket
from collections.abc import Iterator

from fumehood.sandbox.checkpoints import damage
from fumehood.sandbox.checkpoints.gc import Collector
from fumehood.sandbox.checkpoints.store import store_failure
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.contract.records import EngineRoom, Verified
from fumehood.sandbox.contract.tenant_names import DEFAULT_TENANT, own_name, tenant_of
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.setups.caches import Caches
from fumehood.tools.result import Json


def _is_operators(attempt: Attempt) -> bool:
    """Return whether a request comes from the default tenant."""
    return tenant_of(attempt.sandbox.name) == DEFAULT_TENANT


def _covered_stores(attempt: Attempt, own: Trees) -> Iterator[Trees]:
    """Yield access to each store that a request covers, starting with its `own`."""
    yield own
    facilities = attempt.facilities
    lane = attempt.sandbox
    if _is_operators(attempt):
        for tenant, store_id in facilities.catalog.tenant_stores().items():
            yield facilities.stores.of(tenant).trees(lane.name, lane.token, store_id)


def _shown_name(attempt: Attempt, sandbox: str) -> str:
    """Return a sandbox's name as the caller knows it. The operator also sees its tenant."""
    return sandbox if _is_operators(attempt) else own_name(sandbox)


def _collector(attempt: Attempt, trees: Trees, doing: str) -> Collector:
    """Return a collector for one store, which tells the caller that it is `doing` this."""
    facilities = attempt.facilities
    tick = attempt.sandbox.progress_reporter(doing)
    return Collector(facilities.ledger, facilities.catalog, trees, tick)


def collect_garbage(attempt: Attempt, own: Trees) -> Json:
    """Free the blocks, images and volumes that nothing needs, and return the counts."""
    caches = Caches(attempt.facilities)
    if _is_operators(attempt):
        caches.drop_old_setups()
        caches.drop_stored_images()
    counts, *of_others = (
        _collector(attempt, trees, "looking for blocks that nothing needs").collect()
        for trees in _covered_stores(attempt, own)
    )
    for more in of_others:
        counts = {name: count + more[name] for name, count in counts.items()}
    counts["damaged_sandboxes"] = [_shown_name(attempt, box) for box in counts["damaged_sandboxes"]]
    freed = caches.free_unused() if _is_operators(attempt) else []
    freed_bytes = sum(item["bytes"] for item in freed)
    return counts | {"images_and_volumes": len(freed), "engine_bytes": freed_bytes}


def measure(attempt: Attempt, own: Trees) -> EngineRoom:
    """Return what takes room in the store and on this worker's engine."""
    facilities = attempt.facilities
    try:
        sizes = [sum(each.blocks.store.sizes().values()) for each in _covered_stores(attempt, own)]
    except OSError as error:
        raise store_failure("listing", error) from None
    return EngineRoom(
        host=socket.gethostname(),
        store_bytes=sum(sizes),
        cache_size=facilities.config.options.cache_size,
        items=Caches(facilities).list_items() if _is_operators(attempt) else [],
    )


def verify(attempt: Attempt, own: Trees) -> Verified:
    """Read every block that a sandbox needs, and name the files of those that are bad."""
    report = Verified(blocks=0, bad_blocks=0, damaged={})
    for trees in _covered_stores(attempt, own):
        _verify_store(attempt, trees, report)
    return report


def _verify_store(attempt: Attempt, trees: Trees, report: Verified) -> None:
    """Read the needed blocks of one store, and add the counts and the damage to `report`."""
    ledger = attempt.facilities.ledger
    store_id = trees.blocks.account.store
    needed, _, unwalkable = _collector(attempt, trees, "listing the blocks").walk_all_sandboxes()
    tick = attempt.sandbox.progress_reporter("reading the blocks")
    bad = trees.blocks.find_bad(needed.blocks, tick)
    mended = (trees.blocks.known_damage() & needed.blocks) - bad
    attempt.facilities.catalog.mark_damaged(store_id, mended, is_damaged=False)
    report["blocks"] += len(needed.blocks)
    report["bad_blocks"] += len(bad)
    for record in ledger.records():
        if record.store == store_id and (bad or record.name in unwalkable):
            tick()
            checkpoints = list(ledger.checkpoints(record.name).values())
            if files := damage.files_in_history(trees, checkpoints, record.head, bad):
                report["damaged"][_shown_name(attempt, record.name)] = files
