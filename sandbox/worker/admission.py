"""Whether a worker has room for another sandbox, which to park, and which to leave to others."""

import contextlib

from fumehood.sandbox.contract.policy import Policy, parse_policy
from fumehood.sandbox.contract.records import SandboxRecord, WorkerState
from fumehood.sandbox.worker.lanes.lease import Lease
from fumehood.sandbox.worker.services import Services
from fumehood.tools.result import Failure

_MEMORY_SHARE = 0.8  # of the engine's memory, above which no sandbox is admitted
_MAX_CONTAINERLESS = 1000  # lanes, each of which costs a thread and a connection


class Admission:
    """Only a lease that may need a container takes one of the worker's slots."""

    def __init__(self, worker: str, services: Services, leases: dict[str, Lease]) -> None:
        self._worker, self._services, self._leases = worker, services, leases

    def in_slots(self) -> list[Lease]:
        return [lease for lease in list(self._leases.values()) if lease.takes_slot]

    def memory(self) -> int:
        return sum(lease.sandbox.memory for lease in self.in_slots())

    def has_slot(self) -> bool:
        held = len(self.in_slots())
        return held < self._services.config.capacity and not (held and self._short_of_memory())

    def takes_containerless(self) -> bool:
        return len(self._leases) - len(self.in_slots()) < _MAX_CONTAINERLESS

    def _short_of_memory(self) -> bool:
        total = self._services.engine.info["MemTotal"]
        return bool(self.memory() > total * _MEMORY_SHARE or _available(total) < total * 0.05)

    def make_room(self) -> None:
        """Park idle sandboxes when others wait or memory is short; those with servers last."""
        if self.has_slot() or self._services.retiring.is_set():
            return
        (count, seconds), leases = self._services.ledger.waiting(), self.in_slots()
        wanted = max(count * (seconds > 0.2), self._short_of_memory())
        wanted -= sum(lease.evicted for lease in leases)
        idle = [
            lease
            for lease in leases
            if not lease.evicted
            and lease.idle_for(despite_holds=True) > (15 if lease.sandbox.has_processes else 1)
        ]
        idle.sort(key=lambda lease: (lease.sandbox.has_processes, lease.idle_since))
        for lease in idle[: max(wanted, 0)]:
            lease.evicted = True

    def suits_another(self, name: str) -> bool:
        """Whether this worker would refuse a sandbox that another would not."""
        services = self._services
        if not (record := services.ledger.record(name.partition("/")[0])):
            return False
        with contextlib.suppress(Failure):
            services.config.ceiling.grant(record.policy, services.config.unlimited)
            if record.store:
                services.store_ids.confirm(record.store)
            return False
        others = (worker for worker in services.ledger.workers() if worker["id"] != self._worker)
        return any(_would_open(worker, record) for worker in others)


def _would_open(worker: WorkerState, record: SandboxRecord) -> bool:
    try:
        ceiling = Policy(**parse_policy(worker["policy"] or {}))
        ceiling.grant(record.policy, unlimited=worker["policy"] is None)
    except Failure:
        return False
    is_fit = not worker["draining"] and not worker.get("problem")
    return is_fit and (not record.store or record.store in worker["stores"])


def _available(engine_memory: int) -> float:
    """Free memory, if the engine is on this machine. It covers other workers and programs too."""
    with contextlib.suppress(OSError), open("/proc/meminfo") as file:
        total, _, available = (int(next(file).split()[1]) * 1024 for _ in range(3))
        if total == engine_memory:
            return available
    return float("inf")
