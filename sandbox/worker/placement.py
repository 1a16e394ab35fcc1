"""Decides whether a worker takes a sandbox that waits, or leaves it to one that suits it better."""

import contextlib
import hashlib
import time

from fumehood.sandbox.contract.records import VERSION, SandboxRecord, WorkerState, would_grant
from fumehood.sandbox.contract.tenant_names import DEFAULT_TENANT, tenant_of
from fumehood.sandbox.worker.facilities import Facilities
from fumehood.tools.result import Failure

# A lane that this worker has refused is passed over for this long.
_REFUSAL_SECONDS = 1
# A heartbeat names this many things that the worker has ready.
_MAX_ANNOUNCED = 64


class Placement:
    """One worker's choice among the lanes that wait."""

    def __init__(self, worker_id: str, facilities: Facilities) -> None:
        self._worker_id = worker_id
        self._facilities = facilities
        # Each lane here is passed over until this time of the monotonic clock.
        self._refused_until: dict[str, float] = {}
        # The keys name the families and images that were taken here, the most recent last.
        self._has_ready: dict[str, None] = {}

    def recently_opened(self) -> list[str]:
        """Return the names of the families and images that this worker has opened lately."""
        return list(self._has_ready)

    def refused_lanes(self) -> list[str]:
        """Return the lanes that this worker has just refused, and does not want to see for now."""
        now = time.monotonic()
        refusals = self._refused_until.copy().items()
        self._refused_until = {lane: until for lane, until in refusals if until > now}
        return list(self._refused_until)

    def leaves_to_others(self, lane: str, waited: float) -> bool:
        """Return whether another worker should take a lane, which has `waited` so many seconds.

        A lane that this worker would refuse goes to the back of the line.
        """
        ledger = self._facilities.ledger
        record = ledger.record(lane.partition("/")[0])
        if not record:
            return False
        if self._is_for_another(record):
            self._refused_until[lane] = time.monotonic() + _REFUSAL_SECONDS
            ledger.decline(lane)
            return True
        if lane.endswith("/bare"):
            return False
        missing = [need for need in _costly_needs(record) if need not in self._has_ready]
        patience = self._facilities.config.options.patience
        if not missing or waited >= patience or record.assignee:
            return False
        return any(_is_better_placed(other, missing) for other in self._others_for(record))

    def note_opened(self, record: SandboxRecord) -> None:
        """Remember the family and the image of a sandbox that this worker has taken."""
        needs = _costly_needs(record)
        earlier = [name for name in self._has_ready if name not in needs]
        self._has_ready = dict.fromkeys([*earlier, *needs][-_MAX_ANNOUNCED:])

    def _is_for_another(self, record: SandboxRecord) -> bool:
        """Return whether this worker should not open a sandbox, while another would.

        A worker refuses a sandbox whose policy it cannot grant, or whose store it lacks. One of a
        tenant that it does not serve is never for this worker.
        """
        facilities = self._facilities
        reserved_for = facilities.config.options.tenants
        if reserved_for and tenant_of(record.name) not in reserved_for:
            return True
        if record.assignee not in (None, self._worker_id):
            return any(other["id"] == record.assignee for other in self._others_for(record))
        with contextlib.suppress(Failure):
            facilities.config.options.grant(record.policy, facilities.config.unlimited)
            if record.store:
                facilities.store_of(record.name).ids.confirm(record.store)
            return False
        return bool(self._others_for(record))

    def _others_for(self, record: SandboxRecord) -> list[WorkerState]:
        """Return the other workers that would open a sandbox."""
        return [
            worker
            for worker in self._facilities.ledger.workers()
            if worker["id"] != self._worker_id and _would_open(worker, record)
        ]


def _costly_needs(record: SandboxRecord) -> list[str]:
    """Return names for what a sandbox needs that a worker may have ready: a base, and an image."""
    policy = record.stored_policy
    image = repr((policy.get("image"), policy.get("packages"))).encode()
    return [*filter(None, [record.family]), hashlib.sha256(image).hexdigest()[:12]]


def _is_better_placed(worker: WorkerState, needs: list[str]) -> bool:
    """Return whether a worker has a free slot, and has one of the `needs` ready."""
    has_room = worker["sandboxes"] < worker["capacity"]
    return has_room and not set(needs).isdisjoint(worker.get("has_ready", ()))


def _would_open(worker: WorkerState, record: SandboxRecord) -> bool:
    """Return whether a worker is fit for work, grants a sandbox's policy, and has its store."""
    tenant = tenant_of(record.name)
    # A worker names only the default tenant's store, which lies beside the others.
    has_store = not record.store or tenant != DEFAULT_TENANT or record.store in worker["stores"]
    return has_store and record.version <= VERSION and would_grant(worker, tenant, record.policy)
