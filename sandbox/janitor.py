"""Cleans up dead workers' sandboxes and containers, and removed sandboxes' objects."""

import contextlib

from fumehood.sandbox import keys
from fumehood.sandbox.host import Host
from fumehood.sandbox.store import marks


class Janitor:
    def __init__(self, host: Host) -> None:
        self._host, self._ledger = host, host.ledger
        self._sweeps = 0
        self._doubted: set[str] = set()

    def sweep(self) -> None:
        self._ledger.op("sweep")
        if self._sweeps % 3 == 0:
            self._remove_containers()
            with contextlib.suppress(OSError):
                self._empty_trash()
        self._sweeps += 1

    def _remove_containers(self) -> None:
        """Those of frozen workers, those never started, and those that Docker failed to remove."""
        engine = self._host.engine
        containers = engine.containers(self._host.stack)
        known = {worker.decode() for worker in self._ledger.db("SMEMBERS", keys.WORKERS)}
        strays = {container for container, worker in containers.items() if worker not in known}
        for container in strays & self._doubted:
            engine.remove(container)
        self._doubted = strays

    def _empty_trash(self) -> None:
        host = self._host
        host.marks = host.marks or marks(host.store)
        for mark in host.marks:
            while names := self._ledger.db("SRANDMEMBER", keys.TRASH + mark, 500):
                for name in names:
                    host.store.delete(name.decode())
                self._ledger.db("SREM", keys.TRASH + mark, *names)
