"""A run that this process owns: its state, and the one way to change it, which is an event."""

import collections
import contextlib
import hashlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Literal, cast

from fumehood.orchestrator.agents import team
from fumehood.orchestrator.agents.agent import Agent
from fumehood.orchestrator.api import events
from fumehood.orchestrator.api.replies import RunStatus
from fumehood.orchestrator.runs.run_state import RunState
from fumehood.orchestrator.runs.spending import Spending
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.run_lease import RunLease
from fumehood.orchestrator.service.file_service import FileService
from fumehood.sandbox.contract.tenant_names import DEFAULT_TENANT
from fumehood.sandbox.telemetry import faultpoints
from fumehood.tools.result import Failure, Result

StopReason = Literal["interrupted", "cancelled", "time", "handover", "lease_lost"]
# A lease is renewed this often within its length, and at least once in this many seconds.
_RENEWALS_IN_A_LEASE = 8
_MAX_SECONDS_BETWEEN_RENEWALS = 0.5
log = logging.getLogger("fumehood")


class Stop(threading.Event):
    """A flag that asks a run's loop to stop, with the first reason that was given."""

    reason: StopReason | None = None

    def because(self, reason: StopReason) -> None:
        """Ask the loop to stop. `reason` is kept unless an earlier one was given."""
        self.reason = self.reason or reason
        self.set()

    @property
    def is_for_another_owner(self) -> bool:
        """Return whether the run passes to another owner, for whom its work is left running."""
        return self.reason in ("handover", "lease_lost")

    def withdraw(self, reason: StopReason) -> None:
        """Let the loop go on after all, if it was asked to stop for this reason."""
        if self.reason == reason:
            self.reason = None
            self.clear()


class OwnedRun:
    """A run whose lease this process has. The lease lapses unless `keep_alive` is called."""

    def __init__(self, backend: Backend, lease: RunLease) -> None:
        """Read the setup and the journal of the run that `lease` is for."""
        self.backend = backend
        self.lease = lease
        self.id = lease.run
        self.setup = backend.runs.setup(self.id)
        self.first_agent = self.setup.agent
        self.creator = backend.runs.origin(self.id).creator
        self.files = FileService(backend, self.creator)
        self.state = RunState(backend.runs.events(self.id))
        self.stop = Stop()
        self.children_await_approval = False
        self._has_time_budget = True
        self._time_budget_lock = threading.Lock()
        self._is_let_go = threading.Event()
        # The time since this moment counts as work, and goes into the next event.
        self._clock_started = time.monotonic()

    @property
    def agent(self) -> Agent:
        """Return the agent that has the run now, after any handoffs."""
        return team.successor(self.first_agent, self.state.agent)

    @property
    def seconds_since_last_event(self) -> float:
        """Return how long the run has worked since its last event."""
        return time.monotonic() - self._clock_started

    def keep_alive(self) -> None:
        """Renew the lease and watch the time budget, in a thread, until `let_go`."""
        threading.Thread(target=self._renew, name=f"lease-{self.id}", daemon=True).start()

    def exclude_approval_wait(self, seconds: float) -> None:
        """Leave `seconds` out of `--max-time`, because every child was waiting for approval.

        Zero says that they no longer all wait.
        """
        self._clock_started += seconds
        self.children_await_approval = bool(seconds)

    @contextlib.contextmanager
    def outside_time_budget(self) -> Iterator[None]:
        """Let a block run, whether or not `--max-time` has run out."""
        with self._time_budget_lock:
            self._has_time_budget = False
            self.stop.withdraw("time")
        try:
            yield
        finally:
            self._has_time_budget = True

    def let_go(self) -> None:
        """Stop renewing the run's lease and watching its time budget."""
        self._is_let_go.set()

    def _renew(self) -> None:
        """Renew the lease until `let_go`. Set `stop` if Redis orders that, or the time runs out."""
        max_time = self.agent.budgets.max_time
        interval = min(self.lease.seconds / _RENEWALS_IN_A_LEASE, _MAX_SECONDS_BETWEEN_RENEWALS)
        renewed_at = 0.0
        while not self._is_let_go.is_set():
            now = time.monotonic()
            if max_time and not self.state.awaiting:
                worked = self.state.spent.seconds + now - self._clock_started
                with self._time_budget_lock:
                    if worked > max_time and self._has_time_budget:
                        self.stop.because("time")
            if now - renewed_at > interval:
                renewed_at = now
                try:
                    if reason := self.lease.renew():
                        self.stop.because(reason)
                except Failure:
                    continue  # Redis is away, which the loop will notice too.
            self._is_let_go.wait(0.1)

    def write(self, event: events.Event, answered: Sequence[str] = ()) -> None:
        """Apply an event to the state, and journal it. Raises `RunLeaseLost`.

        `answered` has the ids of the calls whose results the event takes over from the ledger.
        """
        state = self.state
        now = time.monotonic()
        event["at"] = time.time()
        event["worked"] = round(now - self._clock_started, 3)
        self._clock_started = now
        faultpoints.reach("run.before_event", event["type"])
        state.apply(event)
        status: RunStatus = "waiting" if state.awaiting else "running"
        if event["type"] == "end":
            status = event["status"]
        self.lease.append(
            event, index=state.count - 1, status=status, totals=state.totals(), answered=answered
        )
        faultpoints.reach("run.after_event", event["type"])
        facts = {name: event.get(name) for name in ("call", "status", "stop_reason", "why")}
        log.info(event["type"], extra={"run": self.id, "sandbox": self.id, **facts})

    def read_mail(self, wakes: bool = False) -> None:
        """Journal the messages and notes that were sent to the run while it went on.

        If the model has finished and only notes wait, they are left waiting, unless `wakes` is set.
        """
        waiting = self.backend.runs.mail(self.id)
        if wakes or not self.state.finished or any(mail["kind"] == "message" for mail in waiting):
            for mail in waiting:
                self.write(events.User(type="user", text=mail["text"], mail=mail["kind"]))

    def finish_rewind(self) -> None:
        """Rewind the sandbox's files if the journal calls for that, as after an undo.

        A crash may have come between that event and the rewind.
        """
        if self.state.owes_rewind:
            self.backend.sandboxes.rewind(self.id, self.state.checkpoint)
            self.state.owes_rewind = False

    def write_result(self, call: str, tool: str, result: Result, handoff: str = "") -> None:
        """Journal a call's result. `handoff` names the agent that it passes the run to, if any."""
        event = cast(
            events.CallResult, {"type": "result", "tool": tool, **_result_fields(call, result)}
        )
        if handoff:
            event["handoff"] = handoff
        self.write(event, [call])

    def count_child(self, child: str) -> RunState:
        """Journal what a child has spent that is not counted yet, and return the child's state."""
        theirs = RunState(self.backend.runs.events(child))
        ours = self.state
        more = theirs.total - ours.counted.get(child, Spending())
        if more.tokens > 0:
            usage = dict(theirs.usage - ours.counted_usage.get(child, collections.Counter()))
            cost = None if theirs.cost is None else more.cost
            self.write(
                events.Spent(
                    type="spent", why="child", run=child, turns=more.turns, usage=usage, cost=cost
                )
            )
        return theirs

    def write_check(self, result: Result, score: float, is_broken: bool) -> None:
        """Journal the result and the score of the `--check` command."""
        verdict = {"command": self.agent.check, "score": score, "is_broken": is_broken}
        fields = _result_fields(self.check_call, result)
        self.write(cast(events.CheckResult, {"type": "check", **verdict, **fields}))

    @property
    def check_call(self) -> str:
        """Return the id under which the output and the result of the next check are shown."""
        return self.call_id("check", self.state.checks + 1)

    def call_id(self, *parts: object) -> str:
        """Return a call id made of the run's id and `parts`, so it is the same after a crash.

        The dots of a child's id are replaced, as RQ takes none in a job's id. Two tenants may have
        runs of the same id, so a last part stands for any tenant but the default one.
        """
        if self.backend.tenant != DEFAULT_TENANT:
            parts += (f"t{hashlib.sha256(self.backend.tenant.encode()).hexdigest()[:12]}",)
        return "-".join(map(str, (self.id.replace(".", "__"), *parts)))

    def announce(self, event: events.LiveEvent) -> None:
        """Show followers an event that is not kept."""
        event["live"] = True
        self.lease.announce(event, after=self.state.count)

    def report(self, text: str) -> None:
        """Show the run's followers a line of progress, which is not journaled."""
        self.announce(events.ProgressNote(type="progress", text=text))


def _result_fields(call: str, result: Result) -> events.ResultFields:
    """Return a call's result as the fields that the "result" and "check" events share."""
    error = result.error
    return events.ResultFields(
        call=call,
        success=result.success,
        is_error=result.is_error,
        content=result.content,
        error=events.ErrorFields(code=error.code, message=error.message) if error else None,
        network=result.network,
        changes=result.changes,
        checkpoint=result.checkpoint,
        seconds=result.seconds,
    )
