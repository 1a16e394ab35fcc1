"""Defines `Backend`, which reaches the processes and the data behind the service."""

import contextlib
import copy
import functools
import threading

from fumehood.orchestrator.api.interface import Report
from fumehood.orchestrator.api.replies import Status
from fumehood.orchestrator.local import disk_reserve
from fumehood.orchestrator.local.stack import LocalStack
from fumehood.orchestrator.service.backend.audit_log import AuditLog
from fumehood.orchestrator.service.backend.calls import Calls
from fumehood.orchestrator.service.backend.e2b_records import E2bRecords
from fumehood.orchestrator.service.backend.journal import Journal
from fumehood.orchestrator.service.backend.memories import Memories
from fumehood.orchestrator.service.backend.open_attachment import Attachments
from fumehood.orchestrator.service.backend.sandbox_records import Sandboxes
from fumehood.orchestrator.service.backend.sessions import Sessions
from fumehood.orchestrator.service.backend.timers import Timers
from fumehood.orchestrator.service.backend.tokens import Tokens
from fumehood.orchestrator.service.backend.transfers import Transfers
from fumehood.sandbox.config import settings
from fumehood.sandbox.contract.protocol import Call, FetchHistory
from fumehood.sandbox.contract.tenant import Tenant
from fumehood.sandbox.contract.tenant_names import DEFAULT_TENANT, qualify
from fumehood.sandbox.queue import fitness, keys, tenant_records
from fumehood.sandbox.queue.caller_ledger import CallerLedger
from fumehood.sandbox.queue.catalog import Catalog
from fumehood.sandbox.queue.connection import Database, Subscription
from fumehood.sandbox.queue.locks import Locks
from fumehood.tools.result import Failure


class Backend:
    """Gives access to one Redis and its workers, through a part for each kind of thing there.

    The parts know only one tenant's things, which at first is the default tenant. Their methods
    wait out an outage of 30 s, and then raise `Failure`. Threads may share a backend.
    """

    def __init__(
        self,
        url: str | None = None,
        report: Report = lambda _: None,
        local: LocalStack | None = None,
    ) -> None:
        """Use the Redis at `url` or FUMEHOOD_REDIS_URL, or else start that of the `local` stack.

        `report` gets lines of progress.
        """
        url = url or settings.get("FUMEHOOD_REDIS_URL")
        self.report = report
        self._local = None
        if url:
            self._db = Database(url)
        else:
            self._local = local or LocalStack()
            self._db = Database(
                self._local.start_redis(),
                revive=self._local.start_redis,
                advice=f"See {self._local.log_path('redis')}.",
            )
        self._has_started_worker = threading.Event()
        self._backends_by_tenant = {DEFAULT_TENANT: self}
        self.tokens = Tokens(self._db)
        self.timers = Timers(self._db)
        self._make_parts(DEFAULT_TENANT)

    def _make_parts(self, tenant: str) -> None:
        """Give this backend the parts that know one tenant's things."""
        self.tenant = tenant
        self.ledger = CallerLedger(self._db, tenant)
        self.calls = Calls(self._db, self.ledger, self._revive_worker, self.report)
        self.transfers = Transfers(self.calls, self.report)
        self.attachments = Attachments(self._db, self.ledger, self.calls)
        self.sandboxes = Sandboxes(self.ledger, self.calls, self.attachments)
        self.runs = Journal(self._db, tenant, self._fetch_history)
        self.memories = Memories(self._db, tenant)
        self.audit = AuditLog(self._db, tenant)
        self.sessions = Sessions(self._db, tenant)
        self.e2b = E2bRecords(self._db, tenant)

    def for_tenant(self, tenant: str) -> "Backend":
        """Return the backend that has this one's connections, and knows a tenant's things."""
        if tenant not in self._backends_by_tenant:
            backend = copy.copy(self)
            backend._make_parts(tenant)
            self._backends_by_tenant.setdefault(tenant, backend)
        return self._backends_by_tenant[tenant]

    def tenants_in_use(self) -> list["Backend"]:
        """Return the backend of each tenant that this process has served."""
        return list(self._backends_by_tenant.values())

    def all_tenants(self) -> list[Tenant]:
        """Return every tenant that has a record, sorted by name."""
        return tenant_records.read_all(self._db)

    def store_tenant(self, tenant: Tenant) -> None:
        """Store a tenant's record, in place of any earlier one."""
        tenant_records.write(self._db, tenant)

    def stored_bytes(self) -> int | None:
        """Return what the tenant's checkpoints take together, or None for the default tenant."""
        catalog = Catalog(self._db)
        store = catalog.tenant_stores().get(self.tenant)
        if store:
            return catalog.size(store)
        return None if self.tenant == DEFAULT_TENANT else 0

    def news_of_all_runs(self) -> Subscription:
        """Subscribe to the news of every tenant's runs. `Journal.channel_of` names each channel."""
        return Subscription(self._db, self._db.channel(keys.NEWS) + "*")

    @property
    def is_local(self) -> bool:
        """Return whether this backend uses the local stack, and not a fleet's Redis."""
        return self._local is not None

    def set_retry_timeout(self, seconds: float) -> None:
        """Change for how long an outage of Redis is waited out."""
        self._db.retry_timeout = seconds

    def ensure_worker(self) -> None:
        """Start the local stack's worker, unless this is a fleet. Raises `Failure` if it cannot."""
        if self._local and not self._has_started_worker.is_set():
            self._local.start("worker")
            self._has_started_worker.set()

    def ensure_ready_for_work(self) -> None:
        """Start the local stack's worker. Raises `Failure` if its disk is too full for new work."""
        if self._local:
            disk_reserve.require_free_space(self._local.home)
        self.ensure_worker()

    def ensure_orchestrator(self, renew: bool = True) -> None:
        """Start the local stack's orchestrator. With `renew`, replace one with other settings."""
        if self._local:
            self._local.start("orchestrator", renew)

    def wake_worker_to_free_files(self) -> None:
        """Start the local worker, so that it frees the files of removed sandboxes.

        If it cannot start, nothing is raised, and the next worker frees them.
        """
        with contextlib.suppress(Failure):
            self.ensure_worker()

    def _revive_worker(self) -> None:
        """Start the local stack's worker again if it has stopped, with the settings that it had."""
        if self._local:
            self._local.start("worker", renew=False)

    def _fetch_history(self, run: str) -> None:
        """Have a worker bring a run's history back from the store. Raises `Failure`."""
        self.ensure_worker()
        result = self.calls.call(run, Call(FetchHistory()))
        if result.error:
            why = result.error.message
            raise Failure(f"The history of {run} is in the store, and was not fetched. {why}")

    def lock(self, name: str, waiting_note: str) -> contextlib.AbstractContextManager[object]:
        """Return a lock that the tenant's clients share. A wait for it reports the note once."""
        report_once = functools.cache(lambda: self.report(waiting_note))
        return Locks(self._db).lock(qualify(self.tenant, name), report_once)

    def status(self) -> Status:
        """Return the workers, the orchestrators and the queue."""
        waiting, seconds = self.ledger.waiting()
        return Status(
            redis=self._db.where,
            workers=self.ledger.workers(),
            orchestrators=self.runs.orchestrators(),
            waiting_sandboxes=waiting,
            queue_age=seconds,
            submitted_runs=self.runs.count_submitted(),
        )

    def redis_problem(self) -> str:
        """Return why Redis is unusable or could lose data, or "" if it is fit.

        A risk of loss is returned even if a worker has been told to accept it.
        """
        found = fitness.examine(self._db)
        return found.unusable or found.lossy

    def activity(self) -> int | None:
        """Return None while a run or a sandbox is active, or else a count that rises with use."""
        return None if self.runs.is_any_owned() else self.ledger.activity()

    def close(self) -> None:
        """Delete the results that were read, and hang up. Never raises."""
        self.set_retry_timeout(1)
        with contextlib.suppress(Failure):
            for backend in self.tenants_in_use():
                backend.calls.forget()
        self._db.close()
