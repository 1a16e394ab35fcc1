"""Removes stored objects that no sandbox refers to. Safe beside running work."""

import time

from fumehood.sandbox.checkpoints.store import ID_PREFIX, Store
from fumehood.sandbox.queue.ledger import Ledger
from fumehood.tools.result import Json

_ABANDONED_SECONDS = 7 * 24 * 3600


def collect(ledger: Ledger, store: Store) -> Json:
    """Raises `OSError` if the store fails."""
    # A client that was killed never removed its unnamed sandbox.
    long_ago = time.time() - _ABANDONED_SECONDS
    abandoned = [
        record.name
        for record in ledger.records()
        if record.kind == "temporary" and record.used < long_ago and not record.token
    ]
    for name in abandoned:
        ledger.remove(name)
    # The order matters. An object listed now was written under a token that existed by then. If
    # that token is gone in the next step, it can never commit, so the last step sees every use.
    sizes = store.sizes()
    live = {record.token for record in ledger.records()}
    wanted = _referenced(ledger)
    garbage = [
        name
        for name in sizes
        if name not in wanted
        and name.partition("-")[0] not in live
        and not name.startswith(ID_PREFIX)
    ]
    for name in garbage:
        store.delete(name)
    freed = sum(sizes[name] for name in garbage)
    return {
        "objects": len(garbage),
        "bytes": freed,
        "kept_bytes": sum(sizes.values()) - freed,
        "abandoned_sandboxes": len(abandoned),
    }


def _referenced(ledger: Ledger) -> set[str]:
    wanted: set[str] = set()
    while True:  # a fork made meanwhile may be all that is left of a removed sandbox
        forks = ledger.forks()
        for record in ledger.records():
            wanted.update(kept.object for kept in ledger.checkpoints(record.name).values())
        if ledger.forks() == forks:
            return wanted
