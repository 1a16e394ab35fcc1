"""A worker's lease on one lane of a sandbox: it takes the lane's RQ jobs, until it parks."""

import functools
import logging
import math
import threading
import time
from collections.abc import Callable

from redis import RedisError

from fumehood.sandbox import jobs
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.attachments import MAX_ATTACHMENTS
from fumehood.sandbox.contract.records import SandboxRecord
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.ledger import LeaseLost
from fumehood.sandbox.queue.ledger_replies import Began, Claim, Taken
from fumehood.sandbox.telemetry import tracing
from fumehood.sandbox.worker import run_call
from fumehood.sandbox.worker.facilities import Facilities
from fumehood.sandbox.worker.lanes import serve_attachment
from fumehood.sandbox.worker.lanes.live_sandbox import LiveSandbox
from fumehood.sandbox.worker.lanes.stateless import Stateless
from fumehood.sandbox.worker.lanes.workspace import Workspace
from fumehood.tools.result import Failure, Json, Result
from fumehood.tools.spec import BUILTIN

# A containerless lane has nothing that is worth keeping warm, so its lease is soon given up.
_CONTAINERLESS_IDLE_SECONDS = 5
# A request to park that spares attachments waits this long for them to end.
_ATTACHMENT_GRACE_SECONDS = 1
# A resting lane in which something runs looks this often whether there is work to save.
_BUSY_REST_SECONDS = 0.5
log = logging.getLogger("fumehood")


class Lease:
    """A worker's lease on one lane, with the calls and attachments that are running under it.

    `serve` runs in a thread of its own. The other public methods are for the worker's threads.
    """

    def __init__(self, facilities: Facilities, claim: Claim, token: str) -> None:
        """Take charge of the lane in `claim`, under the lease with `token`."""
        # The ledger calls a stateless lane "side", and a containerless one "bare".
        kind = claim.record.kind
        lane_class = Stateless if kind in ("side", "bare") else Workspace
        self.sandbox: LiveSandbox = lane_class(facilities, claim, token)
        self.token = token
        self.takes_slot = kind != "bare"
        # These map the id of each call, and the name of each attachment, to the event that
        # cancels it.
        self.running_calls: dict[str, threading.Event] = {}
        self.attachments: dict[str, threading.Event] = {}
        self.idle_since = time.monotonic()
        self.began_at = self.idle_since
        self._resynced_at = self.idle_since
        # While this is true the lane does not wait on Redis, and `wake` must tell it of a call.
        self.is_resting = False
        self._may_have_job = False
        # This is set to have a resting lane look up.
        self._alarm = threading.Event()
        # If this is true, the lane has been asked to park, to make room for another.
        self.is_evicted = False
        # From this time on, the lane is to park between two calls if that loses nothing.
        self.turn_ended_at: float | None = None
        self._facilities = facilities
        self._ledger = facilities.ledger
        self._max_idle_seconds = 0.0
        self._awake_until = 0.0
        self.set_lifetime(claim.record)
        # Each running call takes one permit.
        self._call_permits = threading.Semaphore(self.sandbox.max_parallel_calls)
        # These are the ids of the calls that ask to park the lane.
        self._park_calls: set[str] = set()
        # Once this is true, no more calls are taken and no last checkpoint is made.
        self._is_over = False

    def serve(self) -> None:
        """Answer calls until it is time to park or the lease is lost, then give the lease up."""
        try:
            while not self._is_over and not self._should_park():
                self._take_and_start_call()
                self._save_between_calls()
            # Taking every permit waits for the calls that still run.
            for _ in range(self.sandbox.max_parallel_calls):
                self._call_permits.acquire()
            if not self._is_over and self.sandbox.has_container:
                self._park()
        finally:
            self.sandbox.close()
            self.sandbox.is_lease_over = True
            self._ledger.release(self.sandbox.name, token=self.token)

    def set_lifetime(self, record: SandboxRecord) -> None:
        """Take from the lane's record how long it must stay open when idle, and how long it may.

        It parks by the end of its time to live, since nothing expires while it is held.
        """
        idle = self._facilities.config.options.idle
        usual = idle if self.takes_slot else _CONTAINERLESS_IDLE_SECONDS
        self._max_idle_seconds = min(usual, record.ttl or math.inf)
        self._awake_until = record.awake_until
        self._alarm.set()

    def wake(self) -> None:
        """Have the lane look for a job, if it is resting."""
        self._may_have_job = True
        self._alarm.set()

    def evict(self) -> None:
        """Ask the lane to park, to make room for another."""
        self.is_evicted = True
        self._alarm.set()

    def end_turn(self) -> None:
        """Ask the lane to park once its call has ended, unless that call leaves a process."""
        self.turn_ended_at = time.monotonic()
        self._alarm.set()

    def can_park_without_loss(self) -> bool:
        """Return whether parking would end no background process, terminal or connection."""
        return not self.sandbox.has_processes and not self._working_attachments()

    def _working_attachments(self) -> set[str]:
        """Return the names of the attachments that do more than keep the sandbox open."""
        # Other threads change the dict, so it is copied in one step.
        attachments = set(self.attachments.copy())
        if isinstance(self.sandbox, Workspace):
            attachments -= self.sandbox.keep_open_attachments
        return attachments

    def cancel_calls(self) -> None:
        """Cancel every call that is running in the lane."""
        for cancel in list(self.running_calls.values()):
            cancel.set()

    def revoke(self) -> None:
        """Cancel the calls and drop the container at once, since the ledger has ended the lease."""
        self._is_over = True
        self._alarm.set()
        self.cancel_calls()
        self.sandbox.close()

    def idle_seconds(self, ignore_keep_open: bool = False) -> float:
        """Return how long the lane has had no call and no attachment, or 0 if it has one now.

        With `ignore_keep_open`, attachments that only keep the sandbox open do not count. They must
        not keep out work that waits for a slot, such as their own run's children.
        """
        attachments = self._working_attachments() if ignore_keep_open else self.attachments
        if self.running_calls or attachments:
            return 0
        return time.monotonic() - self.idle_since

    def start_attachment(self, name: str) -> None:
        """Serve the attachment whose stream is called `name` in a new thread, unless one does."""
        sandbox = self.sandbox
        assert isinstance(sandbox, Workspace)
        is_over_limit = len(self.attachments) >= MAX_ATTACHMENTS

        def serve_and_forget() -> None:
            """Serve the attachment until it ends, and then take it off the lease's lists."""
            try:
                serve_attachment.serve(sandbox, name, self.attachments[name], is_over_limit)
            finally:
                self.idle_since = time.monotonic()
                del self.attachments[name]
                sandbox.keep_open_attachments.discard(name)
                self._alarm.set()

        # The request to attach may have been sent twice.
        if name not in self.attachments:
            self.attachments[name] = threading.Event()
            threading.Thread(target=serve_and_forget, name="attachment", daemon=True).start()
            self._alarm.set()

    def _save_between_calls(self) -> None:
        """Commit what has been written in a workspace since its last call, if it is time to."""
        if isinstance(self.sandbox, Workspace) and not self._is_over:
            self._commit_or_roll_back(self.sandbox.save_between_calls)

    def _should_park(self) -> bool:
        """Return whether the lane is evicted or long idle, or its worker is leaving or unfit."""
        facilities = self._facilities
        if facilities.retiring.is_set() and not self.sandbox.has_processes:
            return True
        if self.is_evicted or facilities.draining.is_set() or facilities.redis_problem:
            return True
        if self.turn_ended_at is not None:
            if self.can_park_without_loss():
                return True
            self.turn_ended_at = None
        return self._seconds_until_idle() < 0

    def _seconds_until_idle(self) -> float:
        """Return how long the lane may yet go without work before it parks."""
        return max(self._max_idle_seconds - self.idle_seconds(), self._awake_until - time.time())

    def _take_and_start_call(self) -> None:
        """Wait a while for the lane's next call, and run it if one comes.

        A workspace's call runs in this thread, and any other in a new one. After an outage of
        Redis, this only resyncs the lease.
        """
        sandbox = self.sandbox
        runs_in_order = sandbox.max_parallel_calls == 1
        self._may_have_job = False
        if self._facilities.db.lost_at > self._resynced_at:
            # The connection was lost since the last resync, as when Redis restarts during a call.
            self._resync()
            return
        # A call that begins as it is taken counts as tried, even if this worker is frozen by then.
        # With a network that would make its outcome unknown, so there it begins in a second step.
        taken = self._take_job(begin=runs_in_order and sandbox.is_open and not sandbox.policy.allow)
        if not taken or taken.id in self.running_calls:
            return
        self.idle_since = time.monotonic()
        if not taken.began and (self._is_over or self._should_park()):
            # Releasing the lease queues the job again.
            self.is_evicted = True
            return
        self._call_permits.acquire()
        self.running_calls[taken.id] = threading.Event()
        if runs_in_order:
            self._perform_job(taken)
        else:
            threading.Thread(target=self._perform_job, args=(taken,), daemon=True).start()

    def _take_job(self, begin: bool) -> Taken | None:
        """Return the lane's next RQ job once there is room to run it, or None if none comes soon.

        With `begin`, its attempt is counted in the same step. If Redis fails or denies the lease,
        this resyncs and returns None. If no job comes, the lane rests before this returns.
        """
        # Waiting for a permit leaves the job in its queue until it can start.
        with self._call_permits:
            try:
                if taken := self._ledger.take(self.sandbox.name, token=self.token, begin=begin):
                    return taken
            except LeaseLost:
                self._resync()
                return None
            except RedisError:
                time.sleep(0.1)
                self._resync()
                return None
        self._rest()
        return None

    def _rest(self) -> None:
        """Sleep until the lane may have a job or should park. Meanwhile, save other work."""
        self.is_resting = True
        while not (self._may_have_job or self._is_over or self._should_park()):
            is_busy = self.sandbox.has_processes or self.attachments or self.running_calls
            if isinstance(self.sandbox, Workspace) and not self.attachments:
                self._commit_or_roll_back(self.sandbox.give_watches_back)
            self._alarm.wait(_BUSY_REST_SECONDS if is_busy else self._seconds_until_idle())
            self._alarm.clear()
            self._save_between_calls()
        self.is_resting = False

    def _resync(self) -> None:
        """Confirm the lease with a Redis that may have restarted, or even gone back to a backup.

        Calls that were taken but never arrived are queued again. A lost lease is marked as over.
        """
        self._resynced_at = time.monotonic()
        if self._is_over:
            return
        sandbox = self.sandbox
        self._is_over = not self._ledger.resync(sandbox.record, running=list(self.running_calls))
        if not self._is_over and sandbox.max_parallel_calls == 1 and sandbox.answered_calls:
            # An empty commit finds out whether Redis has forgotten checkpoints, and repairs that.
            sandbox.commit(None, Result(""), None)

    def _perform_job(self, taken: Taken) -> None:
        """Answer the call in an RQ job, or discard a job that is not genuine, and free its permit.

        An unexpected error is logged, and ends the lease.
        """
        handler = functools.partial(self._answer_call, taken.id, taken.began)
        running_call = (self.sandbox.name, self.token, taken.id)
        self._facilities.running_calls.add(running_call)
        try:
            job = jobs.OwnJob(taken.id, taken.data, jobs.run_call, handler)
            if job.is_genuine():
                job.perform()
            else:
                log.warning("job refused", extra={"call": taken.id})
                self._ledger.discard_job(taken.id, queue=keys.CALL_QUEUE + self.sandbox.name)
        except Exception:
            # The lease is given up, and the next one counts the attempt.
            self._is_over = True
            log.exception("call abandoned", extra={"sandbox": self.sandbox.name, "call": taken.id})
        finally:
            self.idle_since = time.monotonic()
            self._facilities.running_calls.discard(running_call)
            del self.running_calls[taken.id]
            self._call_permits.release()
            self._alarm.set()

    def _answer_call(self, call: str, began: Began | None, fields: Json) -> None:
        """Decode the request in `fields`, answer its call, and log, measure and trace the outcome.

        `began` is given if the attempt was counted as its job was taken. A request that cannot be
        decoded is answered with an error.
        """
        sandbox = self.sandbox
        try:
            request = protocol.decode(fields)
        except Failure as failure:
            if began or self._ledger.begin(sandbox.name, token=self.token, call=call):
                sandbox.commit(call, failure.result(), None)
            return
        if isinstance(request, protocol.Park):
            if request.spares_attachments and self._has_lasting_attachments():
                request = protocol.Save()
            else:
                self._stop_for_parking(call)
        with tracing.span(f"call {protocol.name_of(request)}", request.trace) as span_facts:
            outcome = run_call.answer(sandbox, call, request, self.running_calls[call], began)
            if outcome:
                self._log_and_measure(call, request, outcome)
                error = outcome.result.error
                span_facts["fumehood.sandbox"] = sandbox.name
                span_facts["fumehood.call"] = call
                span_facts["fumehood.waited"] = outcome.waited
                span_facts["error.type"] = error.code if error else None
        if outcome:
            sandbox.free_dropped_checkpoints()
        if sandbox.record.opens > run_call.MAX_OPENS:
            self._is_over = True

    def _stop_for_parking(self, park_call: str) -> None:
        """Take no more calls, and wait until only calls that ask to park, like `park_call`, run.

        The other calls still use the container.
        """
        self._is_over = True
        self._park_calls.add(park_call)
        while not self._park_calls.issuperset(list(self.running_calls)):
            time.sleep(0.02)

    def _has_lasting_attachments(self) -> bool:
        """Wait up to a second for the lane's attachments to end, and return whether any remain.

        The news that a caller has ended its attachment may come just after that caller's request.
        """
        deadline = time.monotonic() + _ATTACHMENT_GRACE_SECONDS
        while self.attachments and time.monotonic() < deadline:
            time.sleep(0.01)
        return bool(self.attachments)

    def _commit_or_roll_back(self, commit: Callable[[], None]) -> None:
        """Call `commit`, which saves writes between calls. If it fails, log that and roll back."""
        try:
            commit()
        except (Failure, Broken, LeaseLost) as error:
            log.warning("not saved", extra={"sandbox": self.sandbox.name, "error": str(error)})
            self.sandbox.roll_back()

    def _park(self) -> None:
        """Commit background jobs' writes, end the container, and tell the ledger what was lost."""
        self.sandbox.unused_seconds = self.idle_seconds()
        self._commit_or_roll_back(self.sandbox.commit_before_closing)
        self.sandbox.close()
        self.sandbox.commit(None, Result(""), None)

    def _log_and_measure(
        self, call: str, request: protocol.Request, outcome: run_call.AttemptOutcome
    ) -> None:
        """Write a finished call to the log, and count it in the worker's metrics."""
        result = outcome.result
        name = protocol.name_of(request)
        code = result.error.code if result.error else "ok"
        # Users' tools share one label, since their names would make the set of labels endless.
        is_custom = isinstance(request, protocol.UseTool) and name not in BUILTIN
        metric_label = "custom" if is_custom else name
        self._facilities.metrics.record_call(metric_label, code, outcome.waited, result.seconds)
        ids = {"run": request.run or None, "sandbox": self.sandbox.name, "call": call}
        facts = {"tool": name, "code": code, "seconds": result.seconds, "waited": outcome.waited}
        event = "call" if outcome.committed else "call dropped"
        log.info(event, extra={**ids, **facts, "network": result.network or None})
