"""Decides whether a worker has room for a sandbox, and which to park."""

import collections
import contextlib
import math
import time

from fumehood.sandbox.contract.tenant_names import DEFAULT_TENANT, tenant_of
from fumehood.sandbox.worker.facilities import Facilities
from fumehood.sandbox.worker.lanes.lease import Lease

# No sandbox is admitted while the worker's sandboxes use more than this share of the engine's
# memory, or while less than the second share of it is free.
_MAX_USED_MEMORY_SHARE = 0.8
_MIN_FREE_MEMORY_SHARE = 0.05
# Each containerless lane costs a thread and a connection.
_MAX_CONTAINERLESS_LANES = 1000
# Sandboxes that wait for a worker cause evictions only after this long.
_WAIT_BEFORE_EVICTING_SECONDS = 0.2
# A sandbox can be evicted once it has been idle for this long.
_EVICTABLE_AFTER_SECONDS = 1
_EVICTABLE_WITH_PROCESSES_AFTER_SECONDS = 15
# A busy sandbox that has had its slot for this long gives way to one that has waited as long.
_TURN_SECONDS = 5
# A sandbox whose turn has ended is expected to give way within this time.
_GIVE_WAY_SECONDS = 1
# Even a full worker may keep this many spare containers, for the slots that come free.
_MIN_SPARES = 4
_RECOUNT_SECONDS = 0.5


class Admission:
    """Shares out a worker's slots. Only a lease that may need a container takes a slot."""

    def __init__(self, facilities: Facilities, leases: dict[str, Lease]) -> None:
        """Watch `leases`, the worker's own dict of leases by token, which other threads change."""
        self._facilities = facilities
        self._leases = leases
        self._counted_memory = 0
        self._counted_at = -math.inf

    def leases_in_slots(self) -> list[Lease]:
        """Return the leases that take a slot, which are all but those of containerless lanes."""
        return [lease for lease in list(self._leases.values()) if lease.takes_slot]

    def memory_in_use(self) -> int:
        """Return the bytes of memory that the bases use, and the sandboxes at their last tasks."""
        of_sandboxes = sum(lease.sandbox.memory_in_use for lease in self.leases_in_slots())
        return of_sandboxes + self._facilities.bases.memory_in_use

    def room_for_spares(self) -> int:
        """Return how many spare containers the worker has the slots and the memory for."""
        if self._is_short_of_memory():
            return 0
        return max(self._facilities.config.options.capacity - len(self._leases) + 1, _MIN_SPARES)

    def trim_bases(self) -> None:
        """Free the shared bases that are long unused, or whose memory is needed."""
        bases = self._facilities.bases
        bases.trim(is_memory_short=bool(bases.memory_in_use) and self._is_short_of_memory())

    def has_free_slot(self) -> bool:
        """Return whether the worker has the capacity and the memory for another sandbox.

        A worker with no sandbox takes one even if memory is short.
        """
        slots_taken = len(self.leases_in_slots())
        if slots_taken >= self._facilities.config.options.capacity:
            return False
        return slots_taken == 0 or not self._is_short_of_memory()

    def has_room_for_containerless(self) -> bool:
        """Return whether the worker can take another containerless lane."""
        return len(self._leases) - len(self.leases_in_slots()) < _MAX_CONTAINERLESS_LANES

    def _is_short_of_memory(self) -> bool:
        """Return whether the sandboxes use too much of the engine's memory, or little is free."""
        total: int = self._facilities.engine.info["MemTotal"]
        # Adding up a thousand sandboxes takes a while, and this is asked for each that starts.
        if time.monotonic() > self._counted_at + _RECOUNT_SECONDS:
            self._counted_memory = self.memory_in_use()
            self._counted_at = time.monotonic()
        if self._counted_memory > total * _MAX_USED_MEMORY_SHARE:
            return True
        return _free_memory(total) < total * _MIN_FREE_MEMORY_SHARE

    def make_room(self) -> None:
        """Ask idle sandboxes to park, if others are waiting for a slot or memory is short.

        The longest idle go first, and those with running processes, such as servers, go last.
        If none is idle, busy ones take turns with those that wait, first those of the user who has
        the most.
        """
        if self.has_free_slot() or self._facilities.retiring.is_set():
            return
        waiting_count, waited_seconds = self._facilities.ledger.waiting()
        leases = self.leases_in_slots()
        slots_wanted = waiting_count if waited_seconds > _WAIT_BEFORE_EVICTING_SECONDS else 0
        if self._is_short_of_memory():
            slots_wanted = max(slots_wanted, 1)
        slots_wanted -= len([lease for lease in leases if lease.is_evicted])
        evictable = [lease for lease in leases if _can_evict(lease)]
        evictable.sort(key=lambda lease: (lease.sandbox.has_processes, lease.idle_since))
        for lease in evictable[: max(slots_wanted, 0)]:
            lease.evict()
        if waited_seconds > _TURN_SECONDS:
            _end_turns(leases, slots_wanted - len(evictable))


def _end_turns(leases: list[Lease], slots_wanted: int) -> None:
    """Ask so many busy leases to give way after their calls, those of the largest user first.

    One that was asked a while ago is in a long call, so another is asked too.
    """
    just_now = time.monotonic() - _GIVE_WAY_SECONDS
    slots_wanted -= len([lease for lease in leases if (lease.turn_ended_at or 0) > just_now])
    slots = collections.Counter(map(_user_of, leases))
    busy = [lease for lease in leases if _has_had_turn(lease)]
    busy.sort(key=lambda lease: (-slots[_user_of(lease)], lease.began_at))
    for lease in busy[: max(slots_wanted, 0)]:
        lease.end_turn()


def _user_of(lease: Lease) -> tuple[str, str | None]:
    """Return whose share a lease counts for: its tenant's, or in the default one its creator's."""
    tenant = tenant_of(lease.sandbox.name)
    return tenant, lease.sandbox.record.creator if tenant == DEFAULT_TENANT else None


def _can_evict(lease: Lease) -> bool:
    """Return whether a lease has been idle for long enough to evict, and is not yet evicted."""
    if lease.is_evicted:
        return False
    idle_seconds = lease.idle_seconds(ignore_keep_open=True)
    if lease.sandbox.has_processes:
        return idle_seconds > _EVICTABLE_WITH_PROCESSES_AFTER_SECONDS
    return idle_seconds > _EVICTABLE_AFTER_SECONDS


def _has_had_turn(lease: Lease) -> bool:
    """Return whether a lease has lasted for a turn, and is yet to be asked to give way."""
    has_lasted = time.monotonic() - lease.began_at > _TURN_SECONDS
    was_asked = lease.is_evicted or lease.turn_ended_at is not None
    return has_lasted and not was_asked and lease.can_park_without_loss()


def _free_memory(engine_memory: int) -> float:
    """Return this machine's available bytes of memory, or infinity if the engine is elsewhere.

    The engine is taken to be here if its total, `engine_memory`, equals the machine's. The figure
    reflects what other workers and programs use too.
    """
    with contextlib.suppress(OSError), open("/proc/meminfo") as file:
        # The first three lines are MemTotal, MemFree and MemAvailable, in KiB.
        total, _, available = (int(next(file).split()[1]) * 1024 for _ in range(3))
        if total == engine_memory:
            return available
    return float("inf")
