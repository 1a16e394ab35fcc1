"""Watches over a call that has no result yet, and decides when to stop waiting for it."""

import time
from collections.abc import Callable

from fumehood.sandbox.config import settings
from fumehood.sandbox.contract.protocol import Call
from fumehood.sandbox.queue.connection import Connection
from fumehood.sandbox.queue.ledger import Ledger
from fumehood.sandbox.queue.replies import CallStatus
from fumehood.tools.result import Result

Report = Callable[[str], None]

OVERDUE_SECONDS = 150.0  # past a call's timeout, with no sign of life: more than S3 may take
POLL_SECONDS = 0.5


class Workers:
    """What one client knows of whether any worker is there."""

    def __init__(self, db: Connection, ledger: Ledger, revive: Callable[[], None]) -> None:
        self.ledger, self._db, self._revive = ledger, db, revive
        self._deserted_since: float | None = None
        self._wait_limit = settings.seconds("FUMEHOOD_WAIT")

    def poll(self, call: str) -> CallStatus:
        """How a call stands. A local worker that has stopped is started again."""
        status = self.ledger.poll(call)
        if status.workers or (status.draining and not status.problem):
            self._deserted_since = None
        elif status.state == "unowned":
            self._deserted_since = self._deserted_since or time.monotonic()
        if status.state == "unowned" and not status.workers:
            self._revive()
        return status

    def verdict(self, status: CallStatus, waited: float, made: float) -> Result | None:
        """The result of a call that is not worth waiting for any longer."""
        if status.state == "gone":
            return Result.failed(
                "outcome_unknown", "Redis no longer has this call. Was it flushed?"
            )
        if status.state in ("running", "answered"):
            return None
        since, limit = self._deserted_since, self._wait_limit or 600
        deserted = time.monotonic() - max(since, made) if since and status.state == "unowned" else 0
        if deserted and (waited > limit or deserted > (self._wait_limit or _patience(status))):
            why = status.problem or self._why_no_worker()
        elif waited > limit:
            why = (
                f"No worker took the call within {limit:g} s. Add workers, or raise FUMEHOOD_WAIT."
            )
        else:
            return None
        if status.may_have_acted:
            return Result.failed("outcome_unknown", f"The call's worker was lost as it ran. {why}")
        return Result.failed("unavailable", why)

    def _why_no_worker(self) -> str:
        from fumehood.sandbox.queue import fitness

        found = fitness.examine(self._db)
        if found.unusable:
            return f"No worker is running, and none would start. {found.unusable}"
        return f"No worker is running. Start one with `fumehood worker`. {found.lossy}".strip()


class Watch:
    """One wait. It is timed by this process's monotonic clock."""

    def __init__(self, workers: Workers, call: Call, report: Report) -> None:
        self._workers, self._call, self._report = workers, call, report
        self.status: CallStatus | None = None  # as of the last look
        self._told, self._running = "", ("", "")
        self._stirred = self._polled = time.monotonic()

    def stir(self) -> None:
        """Hear of a sign of progress."""
        self._stirred = time.monotonic()

    def look(self) -> Result | None:
        """Call it often. Returns the result to give in the worker's place, if it is time to."""
        if (now := time.monotonic()) - self._polled < POLL_SECONDS:
            return None
        self._polled = now
        status = self.status = self._workers.poll(self._call.id)
        if self._running != (running := (status.current, status.token)):
            self._running, self._stirred = running, now
        if (why := _why_waiting(status, now - self._stirred)) and why != self._told:
            self._report(why)
            self._told, self._stirred = why, now if status.note else self._stirred
        if status.state == "running" and now - self._stirred > status.timeout + OVERDUE_SECONDS:
            # This call, or one ahead of it whose caller is gone.
            stuck = Result.failed("timeout", "The worker never finished the call.")
            self._workers.ledger.answer(status.current, result=stuck, force=True)
        return self._workers.verdict(status, now - self._stirred, self._call.made)


def _patience(status: CallStatus) -> float:
    """Seconds to wait with no fit worker. One may be starting, unless the cause is known."""
    return 5 if status.problem else 20


def _why_waiting(status: CallStatus, waited: float) -> str:
    if status.state != "unowned" or waited < 1:
        return status.note
    if not status.workers:
        absence = "every worker is draining" if status.draining else "no worker is running"
        return f"waiting: {status.problem or absence}"
    return f"waiting for room: all workers are full ({status.workers} running)"
