"""Removes stored objects that no sandbox refers to. Safe beside running work."""

import time

from fumehood.sandbox import keys
from fumehood.sandbox.ledger import Ledger
from fumehood.sandbox.store import MARK, Store
from fumehood.tools.result import Json

_ABANDONED_SECONDS = 7 * 24 * 3600


def collect(ledger: Ledger, store: Store) -> Json:
    abandoned = 0
    for name in ledger.boxes():
        box = ledger.box(name)
        # A client that was killed never removed its unnamed sandbox.
        if (
            box.get("kind") == "temporary"
            and int(box["used"]) / 1000 < time.time() - _ABANDONED_SECONDS
        ):
            ledger.remove(name)
            abandoned += 1
    # The order matters. An object listed now was written under a token that existed by then. If
    # that token is gone in the next step, it can never commit, so the last step sees every use.
    sizes = store.sizes()
    live = {ledger.box(name).get("token") for name in ledger.boxes()}
    wanted = _referenced(ledger)
    garbage = [
        name
        for name in sizes
        if name not in wanted and name.partition("-")[0] not in live and not name.startswith(MARK)
    ]
    for name in garbage:
        store.delete(name)
    freed = sum(sizes[name] for name in garbage)
    return {
        "objects": len(garbage),
        "bytes": freed,
        "kept_bytes": sum(sizes.values()) - freed,
        "abandoned_sandboxes": abandoned,
    }


def _referenced(ledger: Ledger) -> set[str]:
    wanted: set[str] = set()
    while True:  # a fork made meanwhile may be all that is left of a removed sandbox
        forks = ledger.db("HGET", keys.STACK, "forks")
        for name in ledger.boxes():
            wanted.update(point.object for point in ledger.points(name).values())
        if ledger.db("HGET", keys.STACK, "forks") == forks:
            return wanted
