"""A worker: takes sandboxes while it has room, keeps its leases alive, and leaves on request."""

import contextlib
import functools
import logging
import os
import resource
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

import rq
from redis import RedisError

from fumehood.sandbox import jobs
from fumehood.sandbox.container.docker_connection import STACK_LABEL, WORKER_LABEL
from fumehood.sandbox.contract.policy import Ceiling
from fumehood.sandbox.contract.records import WorkerState
from fumehood.sandbox.contract.worker_config import WorkerConfig
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import CONNECTION_LOST
from fumehood.sandbox.worker.admission import Admission
from fumehood.sandbox.worker.dispatcher import Dispatcher
from fumehood.sandbox.worker.facilities import Facilities
from fumehood.sandbox.worker.janitor import Janitor
from fumehood.sandbox.worker.lanes.lease import Lease
from fumehood.sandbox.worker.placement import Placement

# A heartbeat also carries the load that `fumehood status` shows, so it is never rarer than this.
_LONGEST_BEAT_SECONDS = 1.0
_BEATS_PER_LEASE = 4
# Python's default would let one thread's bulk work stall the others for 5 ms at a time.
_THREAD_SWITCH_SECONDS = 0.001
# A worker that drains waits only this long for a Redis that is down.
_DRAINING_RETRY_SECONDS = 10
# The worker asks for this many descriptors if the system sets no hard limit.
_DEFAULT_OPEN_FILES = 10240
# After an outage of Redis, workers that have a sandbox alive get this long to say so, before
# another takes its lease. See `WorkerLedger.resync`.
_RESYNC_GRACE_SECONDS = 1
# A worker that leaves a lane to others, or that has starts in line, takes no other for this long.
_GIVE_WAY_SECONDS = 0.05
log = logging.getLogger("fumehood")


def serve(url: str, config: WorkerConfig, ready: Callable[[], None] = lambda: None) -> None:
    """Run a worker for the Redis at `url` until a signal ends it. Call `ready` once it takes work.

    SIGTERM and SIGINT drain it, and a second one cancels the calls that still run. SIGUSR1 retires
    it: it takes no more sandboxes, and keeps those with running processes until they are idle.
    Raises `Failure` if Docker or Redis is not fit for a worker.
    """
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    worker = WorkerProcess(Facilities(url, config))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: worker.drain())
    signal.signal(signal.SIGUSR1, lambda *_: worker.retire())
    worker.run(ready)


def _raise_open_file_limit() -> None:
    """Let this process open as many files as it may, since each sandbox needs a few descriptors."""
    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        soft_limit = hard_limit if hard_limit > 0 else _DEFAULT_OPEN_FILES
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


class WorkerProcess:
    """A running worker, with a thread for each lease and a few for its periodic chores."""

    def __init__(self, facilities: Facilities) -> None:
        self._host = socket.gethostname().partition(".")[0]
        self.id = f"{self._host}-{secrets.token_hex(3)}"
        self._facilities = facilities
        self._ledger = facilities.ledger
        facilities.engine.labels = {STACK_LABEL: facilities.stack, WORKER_LABEL: self.id}
        self._leases_by_token: dict[str, Lease] = {}
        self._lease_threads: set[threading.Thread] = set()
        self._admission = Admission(facilities, self._leases_by_token)
        self._placement = Placement(self.id, facilities)
        facilities.pool.room = self._admission.room_for_spares
        self._reported_problem = ""
        self._announced_as_ready: set[str] = set()
        self._stopped = threading.Event()
        # This lock keeps `_audit` from releasing a lease that is claimed but not yet listed here.
        self._claim_lock = threading.Lock()
        self._audited_at = time.monotonic()
        # The reply to each heartbeat says how long the stack's leases last.
        self._lease_seconds = 0.0
        # RQ's tools show these fields of a worker. "unknown" is RQ's own word for no address.
        self._rq_identity = {
            "hostname": self._host,
            "ip_address": "unknown",
            "pid": str(os.getpid()),
            "birth": rq.utils.utcformat(rq.utils.now()),
            "version": rq.version.VERSION,
        }

    def drain(self) -> None:
        """Begin to stop: take no more work, let running calls finish, and park every sandbox.

        If the worker is already draining, the calls that still run are cancelled.
        """
        if self._facilities.draining.is_set():
            for lease in list(self._leases_by_token.values()):
                lease.cancel_calls()
        self._facilities.db.retry_timeout = _DRAINING_RETRY_SECONDS
        self._facilities.draining.set()

    def retire(self) -> None:
        """Begin to stop as `drain` does, but keep sandboxes with processes until they are idle."""
        self._facilities.retiring.set()

    @property
    def _is_leaving(self) -> bool:
        """Return whether the worker is draining or retiring, and so takes no more sandboxes."""
        return self._facilities.draining.is_set() or self._facilities.retiring.is_set()

    def run(self, ready: Callable[[], None]) -> None:
        """Take and serve sandboxes until the worker is told to drain or retire.

        Calls `ready` once it takes work. Returns once calls have finished and sandboxes are parked.
        """
        facilities = self._facilities
        admission = self._admission
        options = facilities.config.options
        _raise_open_file_limit()
        if options.metrics:
            facilities.metrics.serve(options.metrics, lambda: len(admission.leases_in_slots()))
        self._send_heartbeat()
        heartbeats = threading.Thread(target=self._keep_beating, name="beat", daemon=True)
        heartbeats.start()
        self._start_chores()
        containerless = threading.Thread(
            target=self._keep_admitting,
            args=(keys.OPEN_BARE_QUEUE, admission.has_room_for_containerless),
        )
        containerless.start()
        log.info("worker ready", extra={"worker": self.id, "capacity": options.capacity})
        ready()
        try:
            self._keep_admitting(
                keys.OPEN_QUEUE, lambda: not facilities.problem and admission.has_free_slot()
            )
        finally:
            if not self._is_leaving:
                self.drain()
            containerless.join()
            facilities.pool.close()
            for thread in list(self._lease_threads):
                thread.join()
            facilities.bases.close()
            self._stopped.set()
            heartbeats.join()
            self._ledger.leave(self.id)
            log.info("worker stopped", extra={"worker": self.id})

    def _start_chores(self) -> None:
        """Start a thread for each of the worker's periodic chores."""
        janitor = Janitor(self._facilities)
        dispatcher = Dispatcher(self.id, self._facilities, self._leases_by_token)
        self._start_chore(dispatcher.listen, pause_seconds=0)
        self._start_chore(dispatcher.announce_conditions, pause_seconds=0.1)
        self._start_chore(dispatcher.list_executing_calls, pause_seconds=0.1)
        self._start_chore(dispatcher.confirm_leases, pause_seconds=0.25)
        self._start_chore(dispatcher.wake_lanes_with_jobs, pause_seconds=1)
        self._start_chore(self._admission.make_room, pause_seconds=0.25)
        self._start_chore(self._audit, pause_seconds=0.5)
        self._start_chore(self._check_health, pause_seconds=2)
        self._start_chore(self._facilities.probe_store, pause_seconds=2)
        self._start_chore(janitor.sweep, pause_seconds=2)
        self._start_chore(janitor.free_containers_and_trash, pause_seconds=2)
        self._start_chore(janitor.store_histories, pause_seconds=2)
        self._start_chore(self._admission.trim_bases, pause_seconds=2)
        self._start_chore(janitor.tidy, pause_seconds=2)
        self._start_chore(janitor.trim_caches, pause_seconds=2)

    def _start_chore(self, chore: Callable[[], None], pause_seconds: float) -> None:
        """Start a thread that calls `chore` after each pause, until the worker has stopped."""

        def repeat() -> None:
            """Call the chore again and again. After an error, log it and rest for a second."""
            while not self._stopped.wait(pause_seconds):
                try:
                    chore()
                except Exception as error:
                    facts = {"chore": chore.__name__, "error": str(error)}
                    log.warning("chore failed", extra=facts)
                    self._stopped.wait(1)

        threading.Thread(target=repeat, name=chore.__name__, daemon=True).start()

    def _keep_beating(self) -> None:
        """Send a heartbeat four times in each lease's length, until the worker has stopped."""
        while True:
            pause_seconds = min(self._lease_seconds / _BEATS_PER_LEASE, _LONGEST_BEAT_SECONDS)
            if self._stopped.wait(pause_seconds):
                return
            try:
                self._send_heartbeat()
            except Exception as error:
                log.warning("chore failed", extra={"chore": "beat", "error": str(error)})

    def _send_heartbeat(self) -> None:
        """Renew all of the worker's leases, and publish its load, its health and its limits."""
        facilities = self._facilities
        config = facilities.config
        leases = self._admission.leases_in_slots()
        ceiling = {name: getattr(config.options, name) for name in Ceiling.fields()}
        state = WorkerState(
            id=self.id,
            host=self._host,
            pid=os.getpid(),
            sandboxes=len(leases),
            busy=len([lease for lease in leases if lease.running_calls]),
            capacity=config.options.capacity,
            warm=len(facilities.pool),
            memory=self._admission.memory_in_use(),
            engine_memory=facilities.engine.info["MemTotal"],
            draining=self._is_leaving,
            problem=facilities.problem,
            store_problem=facilities.store_problem,
            accepts_data_loss=config.options.accept_data_loss,
            policy=None if config.unlimited else ceiling,
            stores=facilities.stores.default.ids.known,
            tenants=list(config.options.tenants),
            has_ready=self._placement.recently_opened(),
        )
        self._announced_as_ready = set(state["has_ready"])
        sent_at = time.monotonic()
        self._lease_seconds, was_missed = self._ledger.beat(
            state, identity=self._rq_identity, stack=facilities.stack
        )
        facilities.lease_clock.renew(sent_at, self._lease_seconds, was_missed)

    def _check_health(self) -> None:
        """Check Docker and Redis, and log and publish any change in the worker's fitness."""
        facilities = self._facilities
        facilities.engine_problem = facilities.engine.problem()
        facilities.check_redis()
        problem = facilities.problem
        if problem != self._reported_problem:
            self._reported_problem = problem
            log.warning(
                "worker unfit" if problem else "worker fit", extra={"error": problem or None}
            )
            self._send_heartbeat()

    def _audit(self) -> None:
        """After an outage of Redis, release the leases that it wrongly lists as this worker's.

        A Redis that comes back from a backup may list leases that this worker has given up.
        """
        if self._facilities.db.lost_at > self._audited_at:
            self._audited_at = time.monotonic()
            with self._claim_lock:
                for token, lane in self._ledger.leases_of(self.id).items():
                    if token not in self._leases_by_token:
                        self._ledger.release(lane, token=token)

    def _keep_admitting(self, queue: str, has_room: Callable[[], bool]) -> None:
        """Take "open" jobs from `queue` whenever `has_room()`, until the worker is leaving."""
        while not self._is_leaving:
            try:
                if has_room() and not self._facilities.redis_problem:
                    self._take_open_job(queue)
                else:
                    time.sleep(0.02)
            except CONNECTION_LOST:
                # If a job was lost, a sweep or the caller's poll sends it again.
                time.sleep(0.1)
            except Exception as error:
                log.warning("open failed", extra={"error": repr(error)})
                time.sleep(0.2 if isinstance(error, RedisError) else 1)

    def _take_open_job(self, queue: str) -> None:
        """Wait up to a second for an "open" job, and perform it if genuine, or else discard it."""
        tenants = self._facilities.config.options.tenants
        refused = self._placement.refused_lanes()
        found = self._ledger.next_open_job(queue, skipped=refused, tenants=tenants)
        if not found:
            if refused or tenants:  # Jobs that are passed over keep the wait from blocking.
                time.sleep(_GIVE_WAY_SECONDS)
            return
        claim = functools.partial(self._claim_lane, found.waited)
        job = jobs.OwnJob(found.id, found.data, jobs.open_sandbox, claim)
        if job.is_genuine():
            job.perform()
            return
        if found.data:  # A job has no data if its calls were cancelled meanwhile.
            log.warning("job refused", extra={"call": found.id})
        self._ledger.discard_job(found.id, queue=queue)

    def _claim_lane(self, waited: float, lane: str) -> None:
        """Take the lease on a lane and serve it in a new thread, or leave it to another worker.

        The lane has `waited` for so many seconds.
        """
        facilities = self._facilities
        is_just_after_outage = time.monotonic() - facilities.db.lost_at < _RESYNC_GRACE_SECONDS
        is_unfit = self._is_leaving or facilities.redis_problem
        if is_just_after_outage or is_unfit or self._placement.leaves_to_others(lane, waited):
            time.sleep(_GIVE_WAY_SECONDS)
            return
        token = secrets.token_hex(8)
        with self._claim_lock:
            claim = self._ledger.claim(lane, worker=self.id, token=token)
            if not claim:
                return
            lease = Lease(self._facilities, claim, token)
            self._leases_by_token[token] = lease
        thread = threading.Thread(target=self._serve_lease, args=(lease,), name=lane, daemon=True)
        self._lease_threads.add(thread)
        thread.start()
        if lease.takes_slot:
            self._placement.note_opened(claim.record)
        if not set(self._placement.recently_opened()) <= self._announced_as_ready:
            self._send_heartbeat()
        if lease.takes_slot and facilities.engine.has_starts_in_line:
            time.sleep(_GIVE_WAY_SECONDS)

    def _serve_lease(self, lease: Lease) -> None:
        """Answer a lease's calls until it ends, then log how it ended and forget it."""
        ids = {"worker": self.id, "sandbox": lease.sandbox.name}
        log.info("opened", extra=ids)
        try:
            lease.serve()
            log.info("released", extra=ids)
        except Exception:
            log.exception("sandbox abandoned", extra=ids)
        finally:
            self._leases_by_token.pop(lease.token, None)
            self._lease_threads.discard(threading.current_thread())
