"""Cleans up dead workers' sandboxes and containers, removed sandboxes' objects, and old runs."""

import contextlib
import logging
import math
import time

from fumehood.sandbox.checkpoints.gc import Collector, empty_trash
from fumehood.sandbox.queue.catalog import TIDY
from fumehood.sandbox.worker.services import Services

log = logging.getLogger("fumehood")


class Janitor:
    """Every worker has one, and they do not get in each other's way."""

    def __init__(self, services: Services) -> None:
        self._services, self._ledger = services, services.ledger
        self._sweeps, self._expired = 0, -math.inf
        self._doubted: set[str] = set()

    def sweep(self) -> None:
        self._ledger.sweep()
        if age := self._services.config.expire_runs:
            self._expire_runs(age)
        with contextlib.suppress(OSError):  # calls report a store that fails
            self._empty_trash()
        if self._sweeps % 3 == 0 and not self._services.engine_problem:
            self._remove_containers()
        self._sweeps += 1

    def _remove_containers(self) -> None:
        """Those of frozen workers, those never started, and those that Docker failed to remove."""
        engine = self._services.engine
        containers, known = engine.containers(self._services.stack), self._ledger.worker_ids()
        strays = {container for container, worker in containers.items() if worker not in known}
        for container in strays & self._doubted:
            engine.remove(container)
        self._doubted = strays

    def _empty_trash(self) -> None:
        for store in self._services.store_ids.look():
            empty_trash(self._services.store, self._services.catalog, store)

    def tidy(self) -> None:
        """It may take long, so it has a thread of its own, and rests for longer than it worked."""
        services, began = self._services, time.monotonic()
        stores = services.store_ids.known[:1]
        if stores and services.catalog.sparse(stores[0]) and not services.catalog.holder(TIDY):
            with services.catalog.turn(TIDY) as token:
                trees = services.trees("", token, stores[0])
                Collector(self._ledger, services.catalog, services.store, trees).tidy()
            time.sleep(5 * (time.monotonic() - began))

    def _expire_runs(self, age: float) -> None:
        if time.monotonic() - self._expired > min(age / 2, 600):
            self._expired = time.monotonic()
            for run in self._ledger.expire_runs(age=age):
                log.info("run expired", extra={"run": run})
