"""A worker: takes sandboxes while it has room, keeps its leases alive, and leaves on request."""

import contextlib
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

from fumehood.sandbox import jobs
from fumehood.sandbox.container.engine import STACK_LABEL, WORKER_LABEL
from fumehood.sandbox.contract.records import WorkerState
from fumehood.sandbox.contract.worker_config import WorkerConfig
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.link import Lost, RedisError
from fumehood.sandbox.worker.admission import Admission
from fumehood.sandbox.worker.janitor import Janitor
from fumehood.sandbox.worker.lanes.lease import Lease
from fumehood.sandbox.worker.services import Services

log = logging.getLogger("fumehood")


def serve(url: str, config: WorkerConfig, ready: Callable[[], None] = lambda: None) -> None:
    """Be a worker until a signal. Raises `Failure` if Docker or Redis is not fit for it.

    SIGTERM and SIGINT drain it, and a second one cancels the calls that still run. SIGUSR1 retires
    it: it takes no more sandboxes, and keeps those with running processes until they are idle.
    """
    sys.setswitchinterval(0.001)  # or one thread's bulk work stalls the others 5 ms at a time
    worker = Worker(Services(url, config))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: worker.drain())
    signal.signal(signal.SIGUSR1, lambda *_: worker.retire())
    worker.run(ready)


class Worker:
    """One process, with a thread for each lease and a few for its chores."""

    def __init__(self, services: Services) -> None:
        self._host = socket.gethostname().partition(".")[0]
        self.id = f"{self._host}-{secrets.token_hex(3)}"
        self._services, self._ledger = services, services.ledger
        services.engine.labels = {STACK_LABEL: services.stack, WORKER_LABEL: self.id}
        self._leases: dict[str, Lease] = {}  # by token
        self._threads: set[threading.Thread] = set()  # that serve them
        self._admission = Admission(self.id, services, self._leases)
        self._stopped = threading.Event()
        self._claiming = threading.Lock()
        self._audited = time.monotonic()
        self._identity = {
            "hostname": self._host,
            "ip_address": "unknown",  # as RQ says it
            "pid": str(os.getpid()),
            "birth": rq.utils.utcformat(rq.utils.now()),
            "version": rq.version.VERSION,
        }

    def drain(self) -> None:
        if self._services.draining.is_set():
            for lease in list(self._leases.values()):
                lease.cancel_calls()
        self._services.db.patience = 10
        self._services.draining.set()

    def retire(self) -> None:
        self._services.retiring.set()

    @property
    def _is_leaving(self) -> bool:
        return self._services.draining.is_set() or self._services.retiring.is_set()

    def run(self, ready: Callable[[], None]) -> None:
        """Returns once calls have finished and sandboxes are parked."""
        services, admission = self._services, self._admission
        with contextlib.suppress(ValueError, OSError):  # each sandbox needs a few descriptors
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most if most > 0 else 10240, most))
        if services.config.metrics:
            services.metrics.serve(services.config.metrics, lambda: len(admission.in_slots()))
        self._beat()
        beating = self._every(1, self._beat)
        self._every(0, self._listen)
        self._every(0.25, admission.make_room)
        self._every(0.5, self._audit)
        self._every(2, self._check_health)
        self._every(2, (janitor := Janitor(services)).sweep)
        self._every(2, janitor.tidy)
        containerless = threading.Thread(
            target=self._admit, args=(keys.OPEN_BARE_QUEUE, admission.takes_containerless)
        )
        containerless.start()
        log.info("worker ready", extra={"worker": self.id, "capacity": services.config.capacity})
        ready()
        try:
            self._admit(
                keys.OPEN_QUEUE, lambda: not services.engine_problem and admission.has_slot()
            )
        finally:
            if not self._is_leaving:
                self.drain()
            containerless.join()
            services.pool.close()
            for thread in list(self._threads):
                thread.join()
            self._stopped.set()
            beating.join()
            self._ledger.leave(self.id)
            log.info("worker stopped", extra={"worker": self.id})

    def _every(self, seconds: float, chore: Callable[[], None]) -> threading.Thread:
        def repeat() -> None:
            while not self._stopped.wait(seconds):
                try:
                    chore()
                except Exception as error:
                    facts = {"chore": chore.__name__, "error": str(error)}
                    log.warning("chore failed", extra=facts)
                    self._stopped.wait(1)

        thread = threading.Thread(target=repeat, name=chore.__name__, daemon=True)
        thread.start()
        return thread

    def _beat(self) -> None:
        services, config, leases = self._services, self._services.config, self._admission.in_slots()
        state = WorkerState(
            id=self.id,
            host=self._host,
            pid=os.getpid(),
            sandboxes=len(leases),
            busy=sum(bool(lease.calls) for lease in leases),
            capacity=config.capacity,
            warm=len(services.pool),
            memory=self._admission.memory(),
            engine_memory=services.engine.info["MemTotal"],
            draining=self._is_leaving,
            problem=services.redis_problem or services.engine_problem,
            accepts_data_loss=config.accept_data_loss,
            policy=None if config.unlimited else config.ceiling.to_json(),
            stores=services.store_ids.known,
        )
        self._ledger.beat(state, identity=self._identity, stack=services.stack)

    def _check_health(self) -> None:
        services = self._services
        before = (services.engine_problem, services.redis_problem)
        services.engine_problem = services.engine.problem()
        services.check_redis()
        if (now := (services.engine_problem, services.redis_problem)) != before:
            problem = " ".join(now).strip()
            log.warning(
                "worker unfit" if problem else "worker fit", extra={"error": problem or None}
            )
            self._beat()

    def _audit(self) -> None:
        """A Redis that comes back from a backup may list leases that this worker has given up."""
        if self._services.db.lost_at > self._audited:
            self._audited = time.monotonic()
            with self._claiming:
                for token, name in self._ledger.leases_of(self.id).items():
                    if token not in self._leases:
                        self._ledger.release(name, token=token)

    def _listen(self) -> None:
        notice = self._ledger.next_notice(self.id)
        if not notice or not (lease := self._leases.get(notice.token)):
            return
        if notice.what == "revoke":
            self._leases.pop(notice.token, None)
            threading.Thread(target=lease.revoke, daemon=True).start()
        elif notice.what == "visit":
            lease.take_visit(notice.call)
        elif cancel := lease.calls.get(notice.call) or lease.visits.get(notice.call):
            cancel.set()

    def _admit(self, queue: str, has_room: Callable[[], bool]) -> None:
        while not self._is_leaving:
            try:
                if has_room() and not self._services.redis_problem:
                    self._take_open_job(queue)
                else:
                    time.sleep(0.02)
            except Lost:
                time.sleep(0.1)  # a sweep, or the caller's poll, sends the job again
            except Exception as error:
                log.warning("open failed", extra={"error": repr(error)})
                time.sleep(0.2 if isinstance(error, RedisError) else 1)

    def _take_open_job(self, queue: str) -> None:
        if not (taken := self._ledger.take_open_job(queue)):
            return
        job = jobs.OwnJob(taken.id, taken.data, jobs.open_sandbox, self._open)
        if job.is_genuine():
            job.perform()
        elif taken.data:  # otherwise its calls were cancelled meanwhile
            log.warning("job refused", extra={"call": taken.id})
            self._ledger.discard_job(taken.id, queue=queue)

    def _open(self, name: str) -> None:
        # After an outage, those who have a sandbox alive get a moment to say so. See `resync`.
        is_early = time.monotonic() - self._services.db.lost_at < 1
        is_unfit = self._is_leaving or self._services.redis_problem
        if is_early or is_unfit or self._admission.suits_another(name):
            self._ledger.decline(name)
            time.sleep(0.2)
            return
        token = secrets.token_hex(8)
        with self._claiming:
            if not (claim := self._ledger.claim(name, worker=self.id, token=token)):
                return
            lease = self._leases[token] = Lease(self._services, claim, token)
        thread = threading.Thread(target=self._hold, args=(lease,), name=name, daemon=True)
        self._threads.add(thread)
        thread.start()

    def _hold(self, lease: Lease) -> None:
        ids = {"worker": self.id, "sandbox": lease.sandbox.name}
        log.info("opened", extra=ids)
        try:
            lease.serve()
            log.info("released", extra=ids)
        except Exception:
            log.exception("sandbox abandoned", extra=ids)
        finally:
            self._leases.pop(lease.token, None)
            self._threads.discard(threading.current_thread())
