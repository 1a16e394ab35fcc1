"""Does the caller's side of a call: enqueues it, watches over it, and gets its one result."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence

from fumehood.orchestrator.api.interface import OnOutput, Report
from fumehood.orchestrator.service.backend.call_watch import (
    POLL_SECONDS,
    CallWatch,
    WorkerAvailability,
)
from fumehood.orchestrator.service.backend.kept_results import KeptResults
from fumehood.sandbox.contract.protocol import Call
from fumehood.sandbox.queue.caller_ledger import CallerLedger
from fumehood.sandbox.queue.connection import Database, Outage
from fumehood.sandbox.queue.ledger_replies import Progress
from fumehood.sandbox.queue.streams import Stream, StreamBroken
from fumehood.tools.result import Overloaded, Result, SandboxRemoved

# This sends and receives at the caller's end of a request's stream. It is run for each attempt.
Talk = Callable[[Stream], None]

_NO_PROGRESS = Progress([], None, b"0")
# A worker gets this long to stop a call, and at least a lease, before the caller answers for it.
_CANCEL_SECONDS = 5.0
# One step submits at most this many calls, since Lua takes only so many arguments.
_CALLS_PER_STEP = 500


class RunLeaseLost(Exception):
    """Raised when a process acts for a run whose lease another process has taken."""


class Calls:
    """Submits calls to sandboxes, waits for their results, and cancels them."""

    def __init__(
        self, db: Database, ledger: CallerLedger, revive_worker: Callable[[], None], report: Report
    ) -> None:
        """Take `revive_worker`, which restarts a stopped local worker, and the default `report`."""
        self._db = db
        self._ledger = ledger
        self._workers = WorkerAvailability(db, ledger, revive_worker)
        self._report = report
        # Each sandbox and call here has a result that was read. The next submit deletes those.
        self._read_results: list[tuple[str, str]] = []
        self.kept_results = KeptResults(ledger)

    def call(
        self,
        sandbox: str,
        call: Call,
        on_output: OnOutput | None = None,
        stop: threading.Event | None = None,
        report: Report | None = None,
        talk: Talk | None = None,
    ) -> Result:
        """Submit a call, wait for its result, and return that. Ctrl-C or `stop` kills the call.

        `on_output` gets live output, `report` hears why the call waits, and `talk` serves each
        attempt's stream. Raises `Failure` if the sandbox was removed or Redis stays away, with
        the code `outcome_unknown` if the call was sent.
        """
        sent = False
        result = None
        if on_output:
            call.request.live = True
        try:
            # A short call gets its result in this same round trip.
            progress = self._submit(sandbox, [call], wait=0.1)
            sent = True
            result = self.wait(call, on_output, stop, report, talk, progress)
            return result or self.cancel([call.id])[0]
        except Outage as outage:
            if sent or outage.code == "outcome_unknown":
                raise Outage(f"{outage} The call may still run.", "outcome_unknown") from None
            raise
        except (KeyboardInterrupt, BrokenPipeError):  # Nobody reads the output any more.
            self.cancel([call.id])
            raise
        finally:
            if call.is_keyed:
                self.kept_results.add(sandbox, call.id, result)
            else:
                self._read_results.append((sandbox, call.id))

    def submit(self, run: str, calls: Sequence[Call], owner: str | None = None) -> None:
        """Enqueue a run's calls, whose results stay until they are journaled.

        A call that is already known is left as it is. Raises `RunLeaseLost` if `owner` is given and
        is not the token of the run's lease.
        """
        for start in range(0, len(calls), _CALLS_PER_STEP):
            self._submit(run, calls[start : start + _CALLS_PER_STEP], owner, durable=True)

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
        """Enqueue calls in one step, and return what progress comes within `wait` seconds.

        The step also deletes the results that were read, and those of the sandboxes and calls in
        `drop`. A `durable` call's result stays until it is journaled. Raises `RunLeaseLost` if
        `owner` is given and is not the token of the run's lease, and `Failure` if the sandbox was
        removed.
        """
        read = [*drop, *self._pop_read_results()]
        outcome, progress = self._ledger.submit(
            sandbox, calls, owner=owner, durable=durable, read=read, wait=wait
        )
        if outcome == "lease_lost":
            raise RunLeaseLost
        if outcome == "removed":
            raise SandboxRemoved.named(sandbox)
        if outcome == "line_full":
            raise Overloaded(
                "Too many sandboxes of yours wait for a worker already. Try later, or add workers."
            )
        if outcome == "lane_full":
            raise Overloaded(f"Too many calls wait in the sandbox {sandbox} already. Try later.")
        return progress

    def _pop_read_results(self) -> Iterator[tuple[str, str]]:
        """Yield the sandbox and the call of each result that was read, and take it off the list."""
        try:
            while True:
                yield self._read_results.pop()  # This is atomic, so threads may share the list.
        except IndexError:
            return

    def forget(self) -> None:
        """Delete the results that `call` has returned, without waiting for another submit."""
        self._ledger.forget(self._pop_read_results())

    def knows(self, call: str) -> bool:
        """Return whether a call is unanswered, or has a result that can still be read."""
        return self._ledger.knows(call)

    def unanswered(self, run: str) -> list[str]:
        """Return the ids of all of a run's calls that wait or run."""
        return self._ledger.unanswered(run)

    def cancel(self, calls: Sequence[str]) -> list[Result]:
        """End calls and return their results. One that has finished keeps its own.

        By the time of a result, even a worker that is cut off has stopped the call's traffic.
        """
        cancelled = Result.failed("cancelled", "The call was cancelled and changed no file.")
        # The last goes first, or the next in line would start as the first one stops.
        for call in reversed(calls):
            self._ledger.answer(call, result=cancelled, force=False)
        deadline = time.monotonic() + max(_CANCEL_SECONDS, self._ledger.lease_seconds())
        results = []
        for call in calls:
            result = self._result_by(call, deadline)
            results.append(result or self._force_result(call, cancelled))
        return results

    def _result_by(self, call: str, deadline: float) -> Result | None:
        """Wait for a call's result until a monotonic time. Return None if it is late or gone."""
        cursor = b"0"
        while time.monotonic() < deadline:
            progress = self._ledger.progress(call, cursor=cursor, wait=0.1)
            if progress.result:
                return progress.result
            if self._ledger.poll(call).state == "gone":
                break
            cursor = progress.cursor
        return None

    def wait(
        self,
        call: Call,
        on_output: OnOutput | None = None,
        stop: threading.Event | None = None,
        report: Report | None = None,
        talk: Talk | None = None,
        progress: Progress = _NO_PROGRESS,
    ) -> Result | None:
        """Wait for a submitted call's result and return it, or return None once `stop` is set.

        `on_output` gets live output, `report` hears why the call waits, and `talk` serves each
        attempt's stream. `progress` is what the submit has already read. A call that no worker
        takes, or that a worker never finishes, is answered from here.
        """
        watch = CallWatch(self._workers, call, report or self._report)
        while True:
            if on_output:
                for output in progress.output:
                    on_output(*output)
            if progress.result:
                return progress.result
            if progress.attach and talk:
                self._talk_to_attempt(call.id, progress.attach, talk, watch, stop)
            if failed := watch.check():
                return self._force_result(call.id, failed)
            if stop and stop.is_set():
                return None
            seconds = 0.1 if stop else POLL_SECONDS
            progress = self._ledger.progress(call.id, cursor=progress.cursor, wait=seconds)

    def _talk_to_attempt(
        self, call: str, token: str, talk: Talk, watch: CallWatch, stop: threading.Event | None
    ) -> None:
        """Run `talk` on the stream of the call's attempt that runs under the lease of `token`.

        A broken stream raises nothing, since a result or another attempt will follow. If `stop` is
        set, or `talk` raises anything else but an `Outage`, the call is cancelled. An error of
        `talk` is then raised again.
        """
        last_traffic = 0
        is_cancelled = False
        watch.status = None

        def check() -> None:
            """Watch the call as the stream waits. Raise `StreamBroken` if the attempt ends."""
            nonlocal last_traffic, is_cancelled
            traffic = stream.traffic
            if traffic != last_traffic:
                last_traffic = traffic
                watch.record_progress()
            watch.check()
            if stop and stop.is_set() and not is_cancelled:
                self.cancel([call])  # The worker then ends the stream.
                is_cancelled = True
            if watch.status and (watch.status.current, watch.status.token) != (call, token):
                raise StreamBroken("The attempt is over.")

        with Stream(self._db, f"{call}:{token}", "caller", check) as stream:
            try:
                talk(stream)
            except StreamBroken:
                pass
            except Outage:
                raise
            except BaseException:
                # This comes before hanging up, or the worker would undo the whole call.
                self.cancel([call])
                raise

    def _force_result(self, call: str, result: Result) -> Result:
        """Give a call `result`, unless its worker's came first. Return the result that stands."""
        self._ledger.answer(call, result=result, force=True)
        return self._ledger.progress(call, wait=0).result or result
