"""Defines `Backend`, which reaches the processes and the data behind the service."""

import contextlib
import functools

from fumehood.orchestrator.api.interface import Report
from fumehood.orchestrator.api.replies import Status
from fumehood.orchestrator.local import disk_reserve
from fumehood.orchestrator.local.stack import LocalStack
from fumehood.orchestrator.service.backend.calls import Calls
from fumehood.orchestrator.service.backend.journal import Journal
from fumehood.orchestrator.service.backend.memories import Memories
from fumehood.orchestrator.service.backend.open_attachment import Attachments
from fumehood.orchestrator.service.backend.sandbox_records import Sandboxes
from fumehood.orchestrator.service.backend.transfers import Transfers
from fumehood.sandbox.config import settings
from fumehood.sandbox.contract.protocol import Call, FetchHistory
from fumehood.sandbox.queue import fitness
from fumehood.sandbox.queue.caller_ledger import CallerLedger
from fumehood.sandbox.queue.connection import Database
from fumehood.sandbox.queue.locks import Locks
from fumehood.tools.result import Failure


class Backend:
    """Gives access to one Redis and its workers, through a part for each kind of thing there.

    The methods of its parts wait out an outage of 30 s, and then raise `Failure`. Threads may share
    a backend.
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
        self._has_started_worker = False
        self.ledger = CallerLedger(self._db)
        self.calls = Calls(self._db, self.ledger, self._revive_worker, report)
        self.transfers = Transfers(self.calls, report)
        self.attachments = Attachments(self._db, self.ledger, self.calls)
        self.sandboxes = Sandboxes(self.ledger, self.calls, self.attachments)
        self.runs = Journal(self._db, self._fetch_history)
        self.memories = Memories(self._db)

    @property
    def is_local(self) -> bool:
        """Return whether this backend uses the local stack, and not a fleet's Redis."""
        return self._local is not None

    def set_retry_timeout(self, seconds: float) -> None:
        """Change for how long an outage of Redis is waited out."""
        self._db.retry_timeout = seconds

    def ensure_worker(self) -> None:
        """Start the local stack's worker, unless this is a fleet. Raises `Failure` if it cannot."""
        if self._local and not self._has_started_worker:
            self._local.start("worker")
            self._has_started_worker = True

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
        """Return the named lock that all clients share. A wait for it reports the note once."""
        report_once = functools.cache(lambda: self.report(waiting_note))
        return Locks(self._db).lock(name, report_once)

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
            self.calls.forget()
        self._db.close()
