"""Has the workers start containers ahead of a burst."""

import concurrent.futures
import contextlib
import threading

from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.sandbox_records import temporary_name
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.records import WorkerState, would_grant
from fumehood.tools.result import Overloaded


def warm(backend: Backend, user: str, source: str, count: int) -> None:
    """Return once `count` containers are ready for sandboxes that start as `source` is now.

    They are shared out among the workers by their free slots. Raises `Failure` if the workers lack
    room for them all. Those that were started then stay ready.
    """
    policy = backend.sandboxes.get(source).policy
    workers = backend.ledger.workers()
    willing = [worker for worker in workers if would_grant(worker, backend.tenant, policy)]
    quota = backend.ledger.tenant()
    if count > quota.max_sandboxes and quota.has_ceiling:
        raise quota.refusal(f"{count:,} sandboxes", f"--max-sandboxes {count}")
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
