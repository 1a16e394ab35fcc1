"""The caller's side of a call: enqueue it, watch over it, and get its one result."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence

from fumehood.orchestrator.service.backend.call_watch import POLL_SECONDS, Report, Watch, Workers
from fumehood.sandbox.contract.protocol import Call
from fumehood.sandbox.queue.connection import Connection, Outage
from fumehood.sandbox.queue.ledger import Ledger
from fumehood.sandbox.queue.replies import Progress
from fumehood.sandbox.queue.streams import Stream, StreamBroken
from fumehood.tools.result import Failure, Result

OnOutput = Callable[[int, int, bytes], None]  # stream, offset, bytes
Talk = Callable[[Stream], None]  # the caller's end of a request's stream, for each attempt

_NO_PROGRESS = Progress([], None, b"0")
_CANCEL_SECONDS = 5.0  # for the worker to stop a call before the caller answers for it
_BATCH = 500  # calls in one step, since Lua takes only so many arguments


class Deposed(Exception):
    """Another process owns the run now."""


class Calls:
    """The `calls` of a `Backend`."""

    def __init__(
        self, db: Connection, ledger: Ledger, revive_worker: Callable[[], None], report: Report
    ) -> None:
        self._db, self._ledger = db, ledger
        self._workers, self._report = Workers(db, ledger, revive_worker), report
        self._read: list[tuple[str, str]] = []  # results to delete with the next submit

    def call(
        self,
        sandbox: str,
        call: Call,
        on_output: OnOutput | None = None,
        stop: threading.Event | None = None,
        report: Report | None = None,
        talk: Talk | None = None,
    ) -> Result:
        """Submit a call and wait for its result. Ctrl-C or `stop` kills it.

        Raises `Failure` if the sandbox was removed or Redis stays away, with the code
        `outcome_unknown` if the call was sent.
        """
        sent = False
        call.request.live |= bool(on_output)
        try:
            progress = self._submit(sandbox, [call], wait=0.1)  # one round trip, if it is short
            sent = True
            result = self.wait(call, on_output, stop, report, talk, progress)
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
                _, result, cursor, _ = self._ledger.progress(call, cursor=cursor, wait=0.1)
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
        talk: Talk | None = None,
        progress: Progress = _NO_PROGRESS,
    ) -> Result | None:
        """A submitted call's result, or None once `stop` is set.

        A call that no worker takes, or that a worker never finishes, is answered from here.
        """
        watch = Watch(self._workers, call, report or self._report)
        while not (result := _deliver(progress, on_output)):
            if progress.attach and talk:
                self._talk(call.id, progress.attach, talk, watch, stop)
            if verdict := watch.look():
                return self._force(call.id, verdict)
            if stop and stop.is_set():
                return None
            seconds = 0.1 if stop else POLL_SECONDS
            progress = self._ledger.progress(call.id, cursor=progress.cursor, wait=seconds)
        return result

    def _talk(
        self, call: str, token: str, talk: Talk, watch: Watch, stop: threading.Event | None
    ) -> None:
        """With the attempt under that token. If it breaks off, the result or another will tell."""
        traffic, watch.status = 0, None
        stopped: list[object] = []

        def check() -> None:
            nonlocal traffic
            if traffic != (traffic := stream.traffic):
                watch.stir()
            watch.look()
            if stop and stop.is_set() and not stopped:
                stopped.append(self.cancel([call]))  # the worker then ends the stream
            if watch.status and (watch.status.current, watch.status.token) != (call, token):
                raise StreamBroken("The attempt is over.")

        with Stream(self._db, f"{call}:{token}", "caller", check) as stream:
            try:
                talk(stream)
            except StreamBroken:
                pass
            except Outage:
                raise
            except BaseException:  # before hanging up, or the worker would undo the whole call
                self.cancel([call])
                raise

    def _force(self, call: str, result: Result) -> Result:
        """Answer in the worker's place, unless its own result came first."""
        self._ledger.answer(call, result=result, force=True)
        return self._ledger.progress(call, wait=0).result or result


def _deliver(progress: Progress, on_output: OnOutput | None) -> Result | None:
    if on_output:
        for output in progress.output:
            on_output(*output)
    return progress.result
