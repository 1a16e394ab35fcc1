"""Listens on behalf of all a worker's lanes, so that an idle one costs Redis almost nothing.

A lane that has had no call for a second rests: it holds no connection, and its thread sleeps. The
caller of its next call leaves a notice in the worker's inbox.
"""

import threading

from fumehood.sandbox.worker.facilities import Facilities
from fumehood.sandbox.worker.lanes.lease import Lease


class Dispatcher:
    """Passes news to a worker's leases. Each public method is a chore, with a thread of its own."""

    def __init__(self, worker_id: str, facilities: Facilities, leases: dict[str, Lease]) -> None:
        """Serve `leases`, the worker's own dict of leases by token, which other threads change."""
        self._worker_id = worker_id
        self._facilities = facilities
        self._ledger = facilities.ledger
        self._leases = leases
        self._announced_conditions: tuple[object, ...] = ()
        # Each running call is known by its lane, its token and its id.
        self._calls_seen: set[tuple[str, str, str]] = set()
        self._calls_listed: set[tuple[str, str, str]] = set()

    def listen(self) -> None:
        """Wait up to a second for a notice in the worker's inbox, and act on it."""
        notice = self._ledger.next_notice(self._worker_id)
        lease = self._leases.get(notice.token) if notice else None
        if not notice or not lease:
            return
        if notice.what == "wake":
            lease.wake()
        elif notice.what == "ttl":
            if record := self._ledger.record(lease.sandbox.name):
                lease.set_lifetime(record)
        elif notice.what == "revoke":
            self._revoke(lease)
        elif notice.what == "attach":
            lease.start_attachment(notice.call)
        elif cancel := lease.running_calls.get(notice.call) or lease.attachments.get(notice.call):
            cancel.set()

    def wake_lanes_with_jobs(self) -> None:
        """Wake the resting lanes that have a job, of which no notice has come.

        A notice is lost with a connection, and the callers of earlier releases send none.
        """
        leases = list(self._leases.values())
        resting = {lease.sandbox.name: lease for lease in leases if lease.is_resting}
        for lane in self._ledger.with_jobs(resting):
            resting[lane].wake()

    def announce_conditions(self) -> None:
        """Wake every lane when something has happened that concerns them all, such as an outage."""
        facilities = self._facilities
        conditions = (
            facilities.db.lost_at,
            facilities.draining.is_set(),
            facilities.retiring.is_set(),
            facilities.redis_problem,
            facilities.engine.watch_budget.is_tight,
        )
        if conditions != self._announced_conditions:
            self._announced_conditions = conditions
            for lease in list(self._leases.values()):
                lease.wake()

    def confirm_leases(self) -> None:
        """After a lapse of the heartbeat, find out which leases still hold, and drop the others."""
        for lease in list(self._leases.values()):
            if not lease.sandbox.confirm_lease():
                self._revoke(lease)

    def list_executing_calls(self) -> None:
        """Have RQ list as executing the calls that were already running when this was last called.

        A call that is over sooner is spared those records, which cost as much as the rest of it.
        """
        running = set(self._facilities.running_calls)
        lasting = running & self._calls_seen
        if unlisted := lasting - self._calls_listed:
            self._ledger.list_as_executing(self._worker_id, calls=list(unlisted))
        self._calls_seen = running
        self._calls_listed = lasting

    def _revoke(self, lease: Lease) -> None:
        """Forget a lease that the ledger has ended, and have its calls and its container end."""
        self._leases.pop(lease.token, None)
        threading.Thread(target=lease.revoke, daemon=True).start()
