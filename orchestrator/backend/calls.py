"""The caller's side of a call: enqueue it, watch over it, and get its one result."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence

from fumehood.sandbox import settings
from fumehood.sandbox.protocol import Call
from fumehood.sandbox.queue import blobs
from fumehood.sandbox.queue.connection import Connection, Outage
from fumehood.sandbox.queue.ledger import CallStatus, Ledger, Progress
from fumehood.tools.result import Failure, Result

OnOutput = Callable[[int, int, bytes], None]  # stream, offset, bytes
Report = Callable[[str], None]

OVERDUE_SECONDS = 150.0  # past a call's timeout: the worker's own limits, and its checkpoint
_POLL_SECONDS = 0.5
_CANCEL_SECONDS = 5.0  # for the worker to stop a call before the caller answers for it
_BATCH = 500  # calls in one step, since Lua takes only so many arguments


class Deposed(Exception):
    """Another process owns the run now."""


class Calls:
    """The `calls` of a `Backend`. Every wait is timed by this process's monotonic clock."""

    def __init__(
        self, db: Connection, ledger: Ledger, revive_worker: Callable[[], None], report: Report
    ) -> None:
        self._db, self._ledger = db, ledger
        self._revive_worker, self._report = revive_worker, report
        self._read: list[tuple[str, str]] = []  # results to delete with the next submit
        self._deserted_since: float | None = None
        self._wait_limit = settings.seconds("FUMEHOOD_WAIT")

    def call(
        self,
        sandbox: str,
        call: Call,
        on_output: OnOutput | None = None,
        stop: threading.Event | None = None,
        report: Report | None = None,
    ) -> Result:
        """Submit a call and wait for its result. Ctrl-C or `stop` kills it.

        Raises `Failure` if the sandbox was removed or Redis stays away, with the code
        `outcome_unknown` if the call was sent.
        """
        sent = False
        call.request.live = bool(on_output)
        try:
            progress = self._submit(sandbox, [call], wait=0.1)  # one round trip, if it is short
            sent = True
            result = _deliver(progress, on_output)
            result = result or self.wait(call, on_output, stop, report, cursor=progress.cursor)
            return result or self.cancel([call.id])[0]
        except Outage as outage:
            if sent or outage.code == "outcome_unknown":
                raise Outage(f"{outage} The call may still run.", "outcome_unknown") from None
            raise
        except (KeyboardInterrupt, BrokenPipeError):  # nobody reads the output any more
            self.cancel([call.id])
            raise
        finally:
            self._read.append((sandbox, call.id))

    def submit(self, run: str, calls: Sequence[Call], owner: str | None = None) -> None:
        """Enqueue a run's calls, whose results stay until they are journaled.

        One that is already known is left as it is. Raises `Deposed` unless `owner`, if given, is
        the token of the run's lease.
        """
        for start in range(0, len(calls), _BATCH):
            self._submit(run, calls[start : start + _BATCH], owner, durable=True)

    def submit_again(self, run: str, call: Call, owner: str) -> None:
        """Drop a result that was not journaled and enqueue its call anew, in one step."""
        self._submit(run, [call], owner, durable=True, drop=[(run, call.id)])

    def _submit(
        self,
        sandbox: str,
        calls: Sequence[Call],
        owner: str | None = None,
        durable: bool = False,
        drop: Sequence[tuple[str, str]] = (),
        wait: float = 0,
    ) -> Progress:
        read = [*drop, *self._take_read()]
        outcome, progress = self._ledger.submit(
            sandbox, calls, owner=owner, durable=durable, read=read, wait=wait
        )
        if outcome == "deposed":
            raise Deposed
        if outcome == "removed":
            raise Failure(f"The sandbox {sandbox} was removed.")
        return progress

    def _take_read(self) -> Iterator[tuple[str, str]]:
        try:
            while True:
                yield self._read.pop()  # atomic, so threads may share the list
        except IndexError:
            return

    def forget(self) -> None:
        """Delete the results that `call` has returned, without waiting for another submit."""
        self._ledger.forget(self._take_read())

    def knows(self, call: str) -> bool:
        """Whether a call is unanswered, or has a result that can still be read."""
        return self._ledger.knows(call)

    def unanswered(self, run: str) -> list[str]:
        """The ids of all of a run's calls that wait or run."""
        return self._ledger.unanswered(run)

    def cancel(self, calls: Sequence[str]) -> list[Result]:
        """End calls and return their results. One that has finished keeps its own."""
        cancelled = Result.failed("cancelled", "The call was cancelled and changed no file.")
        for call in reversed(calls):  # or the next in line would start as the first stops
            self._ledger.answer(call, result=cancelled, force=False)
        deadline, results = time.monotonic() + _CANCEL_SECONDS, []
        for call in calls:
            result, cursor = None, b"0"
            while not result and time.monotonic() < deadline:
                _, result, cursor = self._ledger.progress(call, cursor=cursor, wait=0.1)
                if not result and self._ledger.poll(call).state == "gone":
                    break
            results.append(result or self._force(call, cancelled))
        return results

    def wait(
        self,
        call: Call,
        on_output: OnOutput | None = None,
        stop: threading.Event | None = None,
        report: Report | None = None,
        cursor: bytes = b"0",
    ) -> Result | None:
        """A submitted call's result, or None once `stop` is set.

        A call that no worker takes, or that a worker never finishes, is answered from here.
        """
        told, running = "", ("", "")
        stirred = polled = time.monotonic()  # `stirred`: the last sign of progress
        while not (stop and stop.is_set()):
            progress = self._ledger.progress(
                call.id, cursor=cursor, wait=0.1 if stop else _POLL_SECONDS
            )
            if result := _deliver(progress, on_output):
                return result
            cursor, now = progress.cursor, time.monotonic()
            if now - polled < _POLL_SECONDS:
                continue
            status, polled = self._poll(call.id), now
            if running != (running := (status.current, status.token)):
                stirred = now
            if (why := _why_waiting(status, now - stirred)) and why != told:
                (report or self._report)(told := why)
                stirred = now if status.note else stirred  # an image build that moves is no hang
            if status.state == "running" and now - stirred > status.timeout + OVERDUE_SECONDS:
                # This call, or one ahead of it whose caller is gone.
                stuck = Result.failed("timeout", "The worker never finished the call.")
                self._ledger.answer(status.current, result=stuck, force=True)
            elif verdict := self._verdict(status, now - stirred, call.made):
                return self._force(call.id, verdict)
        return None

    def _poll(self, call: str) -> CallStatus:
        status = self._ledger.poll(call)
        if status.workers or (status.draining and not status.problem):
            self._deserted_since = None
        elif status.state == "unowned":
            self._deserted_since = self._deserted_since or time.monotonic()
        if status.state == "unowned" and not status.workers:
            self._revive_worker()
        return status

    def _verdict(self, status: CallStatus, waited: float, made: float) -> Result | None:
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

    def _force(self, call: str, result: Result) -> Result:
        """Answer in the worker's place, unless its own result came first."""
        self._ledger.answer(call, result=result, force=True)
        return self._ledger.progress(call, wait=0).result or result

    def upload(self, call: str) -> blobs.BlobWriter:
        """A writer for the input of a call that is about to be submitted."""
        return blobs.BlobWriter(self._db, call)

    def download(self, sent: blobs.Sent) -> Iterator[bytes]:
        """The bytes that a result refers to. They can be read once."""
        return blobs.read_output(self._db, sent)


def _patience(status: CallStatus) -> float:
    """Seconds to wait with no fit worker. One may be starting, unless the cause is known."""
    return 5 if status.problem else 20


def _deliver(progress: Progress, on_output: OnOutput | None) -> Result | None:
    if on_output:
        for output in progress.output:
            on_output(*output)
    return progress.result


def _why_waiting(status: CallStatus, waited: float) -> str:
    if status.state == "opening":
        return status.note
    if status.state != "unowned" or waited < 1:
        return ""
    if not status.workers:
        absence = "every worker is draining" if status.draining else "no worker is running"
        return f"waiting: {status.problem or absence}"
    return f"waiting for room: all workers are full ({status.workers} running)"
