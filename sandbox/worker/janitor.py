"""Cleans up dead workers' sandboxes and containers, removed sandboxes' objects, and old runs."""

import contextlib
import logging
import math
import time

from fumehood.sandbox.checkpoints.gc import Collector, empty_trash
from fumehood.sandbox.contract.protocol import Call, StoreHistory
from fumehood.sandbox.queue.caller_ledger import CallerLedger
from fumehood.sandbox.queue.catalog import TIDY
from fumehood.sandbox.queue.histories import Histories
from fumehood.sandbox.worker.facilities import Facilities
from fumehood.sandbox.worker.setups.caches import MAX_IDLE_SECONDS, Caches

_SWEEPS_PER_CONTAINER_CHECK = 3
_MAX_SECONDS_BETWEEN_EXPIRIES = 600
_SECONDS_BETWEEN_CACHE_CHECKS = 300
# After tidying the store, the janitor rests this many times as long as it worked.
_REST_FACTOR = 5
# The janitor waits this long for a history to be stored, before it goes on to the next.
_STORE_HISTORY_SECONDS = 8
log = logging.getLogger("fumehood")


class Janitor:
    """Does a worker's periodic clean-up. Every worker has one, and they can all work at once."""

    def __init__(self, facilities: Facilities) -> None:
        self._facilities = facilities
        self._ledger = facilities.ledger
        self._as_caller = CallerLedger(facilities.db)
        self._histories = Histories(facilities.db)
        self._sweep_count = 0
        self._caches = Caches(facilities)
        self._caches_trimmed_at = -math.inf
        self._runs_expired_at = -math.inf
        # These containers had no listed worker at the last check.
        self._earlier_strays: set[str] = set()

    def sweep(self) -> None:
        """End dead workers' leases, and delete what has expired. This needs only Redis."""
        self._ledger.sweep()
        for name in self._ledger.expire():
            log.info("expired", extra={"sandbox": name})
        if max_age := self._facilities.config.options.expire_runs:
            self._expire_runs(max_age)

    def store_histories(self) -> None:
        """Have the histories of runs that ended a while ago moved to the store, one at a time."""
        if self._facilities.problem:
            return
        for run in self._histories.due(age=self._facilities.config.history_seconds):
            call = Call(StoreHistory())
            _, progress = self._as_caller.submit(run, [call], wait=_STORE_HISTORY_SECONDS)
            if progress.result:
                self._as_caller.forget([(run, call.id)])

    def free_containers_and_trash(self) -> None:
        """Empty the store's trash. Every third time, also remove stray containers."""
        # A store that fails is reported by the calls that use it.
        with contextlib.suppress(OSError):
            self._empty_trash()
        is_check_due = self._sweep_count % _SWEEPS_PER_CONTAINER_CHECK == 0
        if is_check_due and not self._facilities.engine_problem:
            self._remove_stray_containers()
        self._sweep_count += 1

    def _remove_stray_containers(self) -> None:
        """Remove the stack's containers whose worker was unlisted at this check and the last one.

        They include frozen workers' containers, containers that never started, and containers that
        Docker failed to remove.
        """
        engine = self._facilities.engine
        containers = engine.containers(self._facilities.stack)
        workers = self._ledger.worker_ids()
        strays = {container for container, worker in containers.items() if worker not in workers}
        for container in strays & self._earlier_strays:
            engine.remove(container)
        self._earlier_strays = strays

    def _empty_trash(self) -> None:
        """Delete from the store the objects that the catalog lists as trash."""
        stores = self._facilities.stores
        catalog = self._facilities.catalog
        for store_id in stores.default.ids.list_ids():
            empty_trash(stores.default.objects, catalog, store_id)
        for tenant, store_id in catalog.tenant_stores().items():
            if catalog.trash(store_id) and store_id in stores.of(tenant).ids.list_ids():
                empty_trash(stores.of(tenant).objects, catalog, store_id)

    def tidy(self) -> None:
        """Free the blocks that removed sandboxes left in shared packs, if there are any.

        Only one worker does so at a time. It may take long, so it needs a thread of its own, and
        afterwards sleeps for longer than it worked.
        """
        facilities = self._facilities
        catalog = facilities.catalog
        began = time.monotonic()
        for tenant, store_id in facilities.stores.ids_by_tenant().items():
            if catalog.sparse(store_id) and not catalog.locks.holder(TIDY):
                with catalog.locks.lock(TIDY) as token:
                    trees = facilities.stores.of(tenant).trees("", token, store_id)
                    Collector(self._ledger, catalog, trees).tidy()
        time.sleep(_REST_FACTOR * (time.monotonic() - began))

    def trim_caches(self) -> None:
        """Keep cached set-ups and images within their budget, if it is time to check that."""
        facilities = self._facilities
        is_due = time.monotonic() - self._caches_trimmed_at > _SECONDS_BETWEEN_CACHE_CHECKS
        if is_due and facilities.stores.ids_by_tenant() and not facilities.engine_problem:
            self._caches_trimmed_at = time.monotonic()
            self._caches.drop_old_setups()
            self._caches.keep_images_in_budget()
            self._caches.drop_stored_images(unused_for=MAX_IDLE_SECONDS)

    def _expire_runs(self, max_age: float) -> None:
        """Delete the ended runs that are unused for `max_age` seconds, if a check is due."""
        interval = min(max_age / 2, _MAX_SECONDS_BETWEEN_EXPIRIES)
        if time.monotonic() - self._runs_expired_at > interval:
            self._runs_expired_at = time.monotonic()
            for run in self._ledger.expire_runs(age=max_age):
                log.info("run expired", extra={"run": run})
