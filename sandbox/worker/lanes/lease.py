"""A worker's lease on one lane of a sandbox: it takes the lane's RQ jobs, until it parks."""

import functools
import logging
import threading
import time
from collections.abc import Callable

from fumehood.sandbox import jobs
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.attachments import MAX_VISITS
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.ledger import LeaseLost
from fumehood.sandbox.queue.link import RedisError
from fumehood.sandbox.queue.replies import Began, Claim, Taken
from fumehood.sandbox.telemetry import tracing
from fumehood.sandbox.worker import run_call
from fumehood.sandbox.worker.lanes import serve_attachment
from fumehood.sandbox.worker.lanes.live_sandbox import LiveSandbox
from fumehood.sandbox.worker.lanes.stateless import Stateless
from fumehood.sandbox.worker.lanes.workspace import Workspace
from fumehood.sandbox.worker.services import Services
from fumehood.tools.result import Failure, Json, Result
from fumehood.tools.spec import BUILTIN

_CONTAINERLESS_IDLE_SECONDS = 5  # such a lane has nothing that is worth keeping warm
log = logging.getLogger("fumehood")


class Lease:
    """`serve` runs in a thread of its own. The other methods are for the worker's threads."""

    def __init__(self, services: Services, claim: Claim, token: str) -> None:
        kind = claim.record.kind
        lane = Stateless if kind in ("side", "bare") else Workspace
        self.sandbox: LiveSandbox = lane(services, claim, token)
        self.token, self.takes_slot = token, kind != "bare"
        self.calls: dict[str, threading.Event] = {}  # those that run; setting one cancels it
        self.visits: dict[str, threading.Event] = {}  # the same, of those beside the calls
        self.idle_since = self._synced = time.monotonic()
        self.evicted = False  # asked to park, to make room
        self._services, self._ledger = services, services.ledger
        self._idle_limit = services.config.idle if self.takes_slot else _CONTAINERLESS_IDLE_SECONDS
        self._room = threading.Semaphore(self.sandbox.parallel)
        self._parking: set[str] = set()  # those of the calls that ask for that
        self._over = False

    def serve(self) -> None:
        """Answer calls until it is time to park or the lease is lost, then give it up."""
        try:
            while not self._over and not self._should_park():
                self._take_job()
                self._save_visitors_work()
            for _ in range(self.sandbox.parallel):
                self._room.acquire()
            if not self._over and self.sandbox.has_container:
                self._park()
        finally:
            self.sandbox.close()
            self.sandbox.is_given_up = True
            self._ledger.release(self.sandbox.name, token=self.token)

    def cancel_calls(self) -> None:
        for cancel in list(self.calls.values()):
            cancel.set()

    def revoke(self) -> None:
        """Drop the sandbox at once, since the ledger has ended this lease."""
        self._over = True
        self.cancel_calls()
        self.sandbox.close()

    def idle_for(self, despite_holds: bool = False) -> float:
        """A hold must not keep out work that waits, such as its own run's children."""
        holds = self.sandbox.holds if despite_holds and isinstance(self.sandbox, Workspace) else ()
        is_visited = bool(self.visits.copy().keys() - holds)
        return 0 if self.calls or is_visited else time.monotonic() - self.idle_since

    def take_visit(self, name: str) -> None:
        """Serve it in a thread of its own."""
        sandbox, is_crowded = self.sandbox, len(self.visits) >= MAX_VISITS
        assert isinstance(sandbox, Workspace)

        def serve() -> None:
            try:
                serve_attachment.serve(sandbox, name, self.visits[name], is_crowded)
            finally:
                self.idle_since = time.monotonic()
                del self.visits[name]
                sandbox.holds.discard(name)

        if name not in self.visits:  # its knock may have been sent twice
            self.visits[name] = threading.Event()
            threading.Thread(target=serve, name="visit", daemon=True).start()

    def _save_visitors_work(self) -> None:
        if isinstance(self.sandbox, Workspace) and self.sandbox.needs_a_look and not self._over:
            self._save(self.sandbox.look)

    def _should_park(self) -> bool:
        services = self._services
        if services.retiring.is_set() and not self.sandbox.has_processes:
            return True
        leaving = self.evicted or services.draining.is_set() or bool(services.redis_problem)
        return leaving or self.idle_for() > self._idle_limit

    def _take_job(self) -> None:
        sandbox, in_order = self.sandbox, self.sandbox.parallel == 1
        if self._services.db.lost_at > self._synced:  # as when Redis restarted during a call
            self._resync()
            return
        # A call that begins as it is taken counts as tried, even if this worker is frozen by then.
        # With a network that would make its outcome unknown, so there it begins in a second step.
        begin = in_order and sandbox.is_open and not sandbox.policy.allow
        with self._room:  # a job stays in its queue until it can start
            try:
                taken = self._ledger.take(sandbox.name, token=self.token, begin=begin)
            except LeaseLost:
                taken = None
                self._resync()
            except RedisError:
                taken = None
                time.sleep(0.1)
                self._resync()
        if not taken or taken.id in self.calls:
            return
        self.idle_since = time.monotonic()
        if not taken.began and (self._over or self._should_park()):
            self.evicted = True  # releasing the lease queues the job again
            return
        self._room.acquire()
        self.calls[taken.id] = threading.Event()
        if in_order:
            self._perform(taken)
        else:
            threading.Thread(target=self._perform, args=(taken,), daemon=True).start()

    def _resync(self) -> None:
        """Redis may have restarted, and even gone back to a backup."""
        self._synced = time.monotonic()
        self._over = self._over or not self._ledger.resync(
            self.sandbox.record, running=list(self.calls)
        )
        if not self._over and self.sandbox.parallel == 1 and self.sandbox.answered:
            self.sandbox.commit(None, Result(""), None)  # finds out whether it is behind

    def _perform(self, taken: Taken) -> None:
        handler = functools.partial(self._answer, taken.id, taken.began)
        try:
            job = jobs.OwnJob(taken.id, taken.data, jobs.run_call, handler)
            if job.is_genuine():
                job.perform()
            else:
                log.warning("job refused", extra={"call": taken.id})
                self._ledger.discard_job(taken.id, queue=keys.CALL_QUEUE + self.sandbox.name)
        except Exception:
            self._over = True  # the lease goes back, and the next one counts the attempt
            log.exception("call abandoned", extra={"sandbox": self.sandbox.name, "call": taken.id})
        finally:
            self.idle_since = time.monotonic()
            del self.calls[taken.id]
            self._room.release()

    def _answer(self, call: str, began: Began | None, fields: Json) -> None:
        sandbox = self.sandbox
        try:
            request = protocol.decode(fields)
        except Failure as failure:
            if began or self._ledger.begin(sandbox.name, token=self.token, call=call):
                sandbox.commit(call, failure.result(), None)
            return
        if isinstance(request, protocol.Park) and request.spares_visits and self._stays_visited():
            request = protocol.Save()
        if isinstance(request, protocol.Park):
            self._over = True
            self._parking.add(call)
            while not self._parking.issuperset(list(self.calls)):  # they still use the container
                time.sleep(0.02)
        with tracing.span(f"call {protocol.name_of(request)}", request.trace) as facts:
            if outcome := run_call.answer(sandbox, call, request, self.calls[call], began):
                self._report(call, request, outcome)
                facts["fumehood.sandbox"], facts["fumehood.call"] = sandbox.name, call
                facts["fumehood.waited"] = outcome.waited
                facts["error.type"] = outcome.result.error and outcome.result.error.code
        if outcome:
            sandbox.tidy()
        self._over |= sandbox.record.opens > run_call.MAX_OPENS

    def _stays_visited(self) -> bool:
        """Word that a caller has ended its visit may come just after that caller's request."""
        deadline = time.monotonic() + 1
        while self.visits and time.monotonic() < deadline:
            time.sleep(0.01)
        return bool(self.visits)

    def _save(self, save: Callable[[], None]) -> None:
        try:
            save()
        except (Failure, Broken, LeaseLost) as error:
            log.warning("not saved", extra={"sandbox": self.sandbox.name, "error": str(error)})
            self.sandbox.roll_back()

    def _park(self) -> None:
        """Save what background jobs have written."""
        self._save(self.sandbox.settle)
        self.sandbox.close()
        self.sandbox.commit(None, Result(""), None)

    def _report(self, call: str, request: protocol.Request, outcome: run_call.Outcome) -> None:
        result, name = outcome.result, protocol.name_of(request)
        code = result.error.code if result.error else "ok"
        is_custom = isinstance(request, protocol.UseTool) and name not in BUILTIN
        tool = "custom" if is_custom else name  # users' names would make the labels endless
        self._services.metrics.call(tool, code, outcome.waited, result.seconds)
        ids = {"run": request.run or None, "sandbox": self.sandbox.name, "call": call}
        facts = {"tool": name, "code": code, "seconds": result.seconds, "waited": outcome.waited}
        event = "call" if outcome.committed else "call dropped"
        log.info(event, extra={**ids, **facts, "network": result.network or None})
