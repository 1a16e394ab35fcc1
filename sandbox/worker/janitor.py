"""Cleans up dead workers' sandboxes and containers, and removed sandboxes' objects."""

import contextlib

from fumehood.sandbox.worker.services import Services


class Janitor:
    """Every worker has one, and they do not get in each other's way."""

    def __init__(self, services: Services) -> None:
        self._services, self._ledger = services, services.ledger
        self._sweeps = 0
        self._doubted: set[str] = set()

    def sweep(self) -> None:
        self._ledger.sweep()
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
            while objects := self._ledger.trash(store):
                for name in objects:
                    self._services.store.delete(name)
                self._ledger.clear_trash(store, objects=objects)
