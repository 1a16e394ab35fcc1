"""Watches over a call that has no result yet, and decides when to stop waiting for it."""

import time
from collections.abc import Callable

from fumehood.orchestrator.api.interface import Report
from fumehood.sandbox.config import settings
from fumehood.sandbox.contract.protocol import Call
from fumehood.sandbox.queue import fitness
from fumehood.sandbox.queue.caller_ledger import CallerLedger
from fumehood.sandbox.queue.connection import Database
from fumehood.sandbox.queue.ledger_replies import CallStatus
from fumehood.tools.result import ErrorCode, Result

# A call is given up this long after its timeout, if it shows no sign of life.
# That is more than S3 may take.
OVERDUE_SECONDS = 150.0
POLL_SECONDS = 0.5
# A call waits this long for a worker to take it, unless FUMEHOOD_WAIT is set.
_DEFAULT_WAIT_SECONDS = 600
# With no fit worker, a call waits this long, as one may be starting.
_NO_WORKER_SECONDS = 20
# It waits only this long if a worker has said why it is unfit.
_UNFIT_WORKER_SECONDS = 5
# A call is given up once its worker's store has been silent for its timeout, and this much more.
_SILENT_STORE_SECONDS = 5


class WorkerAvailability:
    """Tracks for one client whether any worker is there, and decides when a call waits in vain."""

    def __init__(
        self, db: Database, ledger: CallerLedger, revive_worker: Callable[[], None]
    ) -> None:
        """Take `revive_worker`, which starts the local stack's worker again if it has stopped."""
        self.ledger = ledger
        self._db = db
        self._revive_worker = revive_worker
        self._no_worker_since: float | None = None
        self._wait_setting = settings.seconds("FUMEHOOD_WAIT")

    def poll(self, call: str) -> CallStatus:
        """Return a call's status, and start the local worker again if it has stopped."""
        status = self.ledger.poll(call)
        if status.workers or (status.draining and not status.problem):
            self._no_worker_since = None
        elif status.state == "unowned":
            self._no_worker_since = self._no_worker_since or time.monotonic()
        if status.state == "unowned" and not status.workers:
            self._revive_worker()
        return status

    def result_if_hopeless(self, status: CallStatus, waited: float, made: float) -> Result | None:
        """Return the failed result of a call that is not worth waiting for any longer, or None.

        The call has shown no progress for `waited` seconds, and was `made` at that monotonic time.
        """
        if status.state == "gone":
            return Result.failed(
                "outcome_unknown", "Redis no longer has this call. Was it flushed?"
            )
        if status.state in ("running", "answered"):
            return None
        why = self._why_give_up(status, waited, made)
        if not why:
            return None
        if status.may_have_acted:
            return Result.failed("outcome_unknown", f"The call's worker was lost as it ran. {why}")
        return Result.failed("unavailable", why)

    def _why_give_up(self, status: CallStatus, waited: float, made: float) -> str:
        """Return why a call that is not running should fail now, or "" if it should wait on.

        The call has shown no progress for `waited` seconds, and was `made` at that monotonic time.
        """
        limit = self._wait_setting or _DEFAULT_WAIT_SECONDS
        no_worker_since = self._no_worker_since
        if no_worker_since and status.state == "unowned":
            seconds_without_worker = time.monotonic() - max(no_worker_since, made)
            patience = _UNFIT_WORKER_SECONDS if status.problem else _NO_WORKER_SECONDS
            if waited > limit or seconds_without_worker > (self._wait_setting or patience):
                return status.problem or self._why_no_worker()
        if waited > limit:
            return (
                f"No worker took the call within {limit:g} s. Add workers, or raise FUMEHOOD_WAIT."
            )
        return ""

    def _why_no_worker(self) -> str:
        """Return the message that no worker runs, with any fault of Redis that would stop one."""
        found = fitness.examine(self._db)
        if found.unusable:
            return f"No worker is running, and none would start. {found.unusable}"
        return f"No worker is running. Start one with `fumehood worker`. {found.lossy}".strip()


class CallWatch:
    """Watches over the wait for one call's result, timed by this process's monotonic clock."""

    def __init__(self, workers: WorkerAvailability, call: Call, report: Report) -> None:
        """Start to watch a submitted call. `report` is told why the call waits."""
        self._workers = workers
        self._call = call
        self._report = report
        # This is the call's status at the last poll, if there has been one.
        self.status: CallStatus | None = None
        self._reported_reason = ""
        # This has the id and the lease's token of the call that was last seen running in the lane.
        self._running_attempt = ("", "")
        self._polled_at = time.monotonic()
        self._progress_at = self._polled_at
        # The store of the lane's worker was last known to answer at this time.
        self._store_answered_at = self._polled_at

    def record_progress(self) -> None:
        """Note that the call has just shown a sign of progress, so that its wait counts anew."""
        self._progress_at = time.monotonic()

    def check(self) -> Result | None:
        """Poll the call if that is due, report why it waits, and time out a stuck call in its lane.

        Return the result to give in the worker's place, or None to wait on. Call this often.
        """
        now = time.monotonic()
        if now - self._polled_at < POLL_SECONDS:
            return None
        self._polled_at = now
        status = self._workers.poll(self._call.id)
        self.status = status
        running_attempt = (status.current, status.token)
        if running_attempt != self._running_attempt:
            self._running_attempt = running_attempt
            self._progress_at = now
        reason = _why_waiting(status, now - self._progress_at)
        if reason and reason != self._reported_reason:
            self._report(reason)
            self._reported_reason = reason
            if reason == status.note:  # A new note from the worker is a sign of progress.
                self._progress_at = now
        if not status.store_problem:
            self._store_answered_at = now
        elif now - self._store_answered_at > self._call.request.timeout + _SILENT_STORE_SECONDS:
            code: ErrorCode = "outcome_unknown" if status.may_have_acted else "unavailable"
            return Result.failed(code, f"{status.store_problem} The call changed no file.")
        waited = now - self._progress_at
        if status.state == "running" and waited > status.timeout + OVERDUE_SECONDS:
            # The stuck call is this one, or one ahead of it whose caller is gone.
            stuck = Result.failed("timeout", "The worker never finished the call.")
            self._workers.ledger.answer(status.current, result=stuck, force=True)
        return self._workers.result_if_hopeless(status, waited, self._call.made)


def _why_waiting(status: CallStatus, waited: float) -> str:
    """Return a line that tells the user why a call has waited so many seconds, or "" for none."""
    if status.store_problem:
        return f"waiting: {status.store_problem}"
    if status.state != "unowned" or waited < 1:
        return status.note
    if not status.workers:
        absence = "every worker is draining" if status.draining else "no worker is running"
        return f"waiting: {status.problem or absence}"
    return "waiting for room: all workers are full"
