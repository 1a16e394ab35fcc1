"""`Backend`: all that the client can ask of the processes and the data behind it."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypedDict

from fumehood.orchestrator.local import disk_reserve
from fumehood.orchestrator.local.stack import LocalStack
from fumehood.orchestrator.service.backend.calls import Calls
from fumehood.orchestrator.service.backend.journal import Journal
from fumehood.orchestrator.service.backend.memories import Memories
from fumehood.orchestrator.service.backend.open_attachment import Visits
from fumehood.orchestrator.service.backend.sandbox_records import Sandboxes
from fumehood.orchestrator.service.backend.transfers import Transfers
from fumehood.sandbox.config import settings
from fumehood.sandbox.contract.records import WorkerState
from fumehood.sandbox.queue.connection import Connection
from fumehood.sandbox.queue.ledger import Ledger
from fumehood.tools.result import Failure


class Status(TypedDict):
    """What `fumehood status` shows."""

    redis: str | None
    workers: list[WorkerState]
    orchestrators: list[str]
    waiting_sandboxes: int
    queue_age: float
    submitted_runs: int


class Backend:
    """The Redis at `url` or FUMEHOOD_REDIS_URL with its workers, or else the local stack.

    Its parts are `sandboxes`, `calls`, `transfers`, `visits`, `runs` and `memories`. Their methods
    sit out an outage of 30 s, then raise `Failure`. Threads may share it. `report` gets lines of
    progress.
    """

    def __init__(
        self,
        url: str | None = None,
        report: Callable[[str], None] = lambda _: None,
        local: LocalStack | None = None,
    ) -> None:
        url = url or settings.get("FUMEHOOD_REDIS_URL")
        self.report = report
        self._local = None if url else local or LocalStack()
        if self._local:
            advice = f"See {self._local.log('redis')}."
            self._db = Connection(self._local.start_redis(), 30, self._local.start_redis, advice)
        else:
            self._db = Connection(url or "")
        self._ledger = Ledger(self._db)
        self._has_worker = False
        self.calls = Calls(self._db, self._ledger, self._revive_worker, self._tell)
        self.sandboxes = Sandboxes(self._ledger, self.calls)
        self.transfers = Transfers(self.calls, self._tell)
        self.visits = Visits(self._db, self._ledger, self.calls)
        self.runs = Journal(self._db)
        self.memories = Memories(self._db)

    def _tell(self, text: str) -> None:
        self.report(text)  # looked up each time, since a caller may replace it

    @property
    def is_local(self) -> bool:
        """Whether it is the stack that starts by itself."""
        return self._local is not None

    def be_patient(self, seconds: float) -> None:
        """Change how long an outage is sat out."""
        self._db.patience = seconds

    def need_worker(self) -> None:
        """Start the local worker, if that is what serves. Raises `Failure` with the cause."""
        if self._local and not self._has_worker:
            self._local.start("worker")
            self._has_worker = True

    def need_space(self) -> None:
        """Raises `Failure` if the local stack's disk is too full for new work."""
        if self._local:
            disk_reserve.require(self._local.home)

    def need_orchestrator(self, renew: bool = True) -> None:
        """Start the local one. With `renew`, one that has other settings is replaced."""
        if self._local:
            self._local.start("orchestrator", renew)

    def _revive_worker(self) -> None:
        if self._local:
            self._local.start("worker", renew=False)

    def widest_hosts(self) -> tuple[str, ...]:
        """The hosts that the most generous worker allows, or every public one."""
        ceilings = [worker["policy"] for worker in self._ledger.workers()]
        allowed = [tuple(ceiling["allow"]) if ceiling else ("*",) for ceiling in ceilings]
        return max(allowed, key=lambda hosts: ("*" in hosts, len(hosts)), default=("*",))

    def turn(self, name: str, waiting: str) -> contextlib.AbstractContextManager[object]:
        """A lock among all clients, which ends with its holder. A wait is reported once."""
        from fumehood.sandbox.queue.catalog import Catalog

        return Catalog(self._db).turn(name, functools.cache(lambda: self.report(waiting)))

    def status(self) -> Status:
        """The workers, the orchestrators and the queue."""
        waiting, seconds = self._ledger.waiting()
        return Status(
            redis=self._db.where,
            workers=self._ledger.workers(),
            orchestrators=self.runs.orchestrators(),
            waiting_sandboxes=waiting,
            queue_age=seconds,
            submitted_runs=self.runs.submitted(),
        )

    def problem(self) -> str:
        """Why this Redis cannot keep the promises, or nothing. A loss counts even if accepted."""
        from fumehood.sandbox.queue import fitness

        found = fitness.examine(self._db)
        return found.unusable or found.lossy

    def activity(self) -> int | None:
        """None while there is work. Otherwise a value that changes only if there was some."""
        return None if self.runs.any_owned() else self._ledger.activity()

    def close(self) -> None:
        """Remove this client's unnamed sandboxes, and hang up. Never raises."""
        self.be_patient(1)
        with contextlib.suppress(Failure):
            self.sandboxes.remove_temporary()
            self.calls.forget()
        self._db.close()
