"""Has the workers start containers ahead of a burst."""

import concurrent.futures
import contextlib
import threading

from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.sandbox_records import temporary_name
from fumehood.sandbox.config.values import show_size
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.records import WorkerState, would_grant
from fumehood.sandbox.contract.tenant import Tenant
from fumehood.tools.result import Overloaded


def warm(backend: Backend, user: str, source: str, count: int) -> None:
    """Return once `count` containers are ready for sandboxes that start as `source` is now.

    They are shared out among the workers by their free slots. Raises `Failure` if the workers lack
    room for them all. Those that were started then stay ready.
    """
    policy = backend.sandboxes.get(source).policy
    workers = backend.ledger.workers()
    willing = [worker for worker in workers if would_grant(worker, backend.tenant, policy)]
    _check_quota(backend.ledger.tenant(), policy, count, willing)
    shares = _shares(willing, count)
    stop = threading.Event()

    def warm_on(worker: str | None, share: int) -> int:
        """Have one worker, or any, start its share of the containers. Return how many it has."""
        probe = temporary_name()
        with contextlib.ExitStack() as at_end:
            at_end.callback(backend.ledger.remove, probe)
            backend.sandboxes.fork(source, probe, "temporary", user, head_only=True)
            if worker:
                backend.ledger.assign(probe, worker=worker)
            call = protocol.Call(protocol.Warm(count=share))
            return int(backend.calls.call(probe, call, stop=stop).checked().data)

    with concurrent.futures.ThreadPoolExecutor(len(shares)) as pool:
        try:
            ready = sum(pool.map(warm_on, shares.keys(), shares.values()))
        finally:
            stop.set()
    if ready < count:
        raise Overloaded(
            f"The workers have room for only {ready:,} of the {count:,} containers. Raise their "
            "--capacity, or add workers."
        )


def _check_quota(tenant: Tenant, policy: Policy, count: int, workers: list[WorkerState]) -> None:
    """Raise `Failure` if a tenant could not use so many containers, or would leave others none."""
    if not tenant.has_ceiling:
        return
    if count > tenant.max_sandboxes:
        raise tenant.refusal(f"{count:,} sandboxes", f"--max-sandboxes {count}")
    memory = count * tenant.limited(policy).memory
    if tenant.max_memory and memory > tenant.max_memory:
        raise tenant.refusal(f"{show_size(memory)} of memory", f"--max-memory {show_size(memory)}")
    room = sum(
        worker["capacity"] if worker.get("tenants") == [tenant.name] else worker["capacity"] // 2
        for worker in workers
    )
    if workers and count > room:
        raise Overloaded(
            f"A tenant may warm half of the workers that it shares, which is {room:,}."
        )


def _shares(workers: list[WorkerState], count: int) -> dict[str | None, int]:
    """Return how many containers each worker is to start, by its id. None stands for any worker."""
    free = {worker["id"]: worker["capacity"] - worker["sandboxes"] for worker in workers}
    shares: dict[str | None, int] = {}
    for _ in range(count):
        roomiest = max(free, key=free.__getitem__, default=None)
        shares[roomiest] = shares.get(roomiest, 0) + 1
        if roomiest:
            free[roomiest] -= 1
    return shares
