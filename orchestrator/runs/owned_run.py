"""A run that this process owns: its state, and the one way to change it, which is an event."""

import collections
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Literal, cast

from fumehood.orchestrator.agents import team
from fumehood.orchestrator.agents.agent import Agent
from fumehood.orchestrator.api import events
from fumehood.orchestrator.runs.run_state import Spending, State
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.journal import RunLease, RunStatus
from fumehood.sandbox.telemetry import faultpoints
from fumehood.tools.result import Failure, Result

Veto = Callable[[str, Spending], str | None]  # takes a run's total, and says why it must stop
StopReason = Literal["interrupted", "cancelled", "time", "handover", "deposed"]
log = logging.getLogger("fumehood")


class Stop(threading.Event):
    """Asks a loop to stop. The first reason counts."""

    reason: StopReason | None = None

    def because(self, reason: StopReason) -> None:
        self.reason = self.reason or reason
        self.set()


class OwnedRun:
    """Its lease lapses unless `keep_alive` is called."""

    def __init__(self, backend: Backend, lease: RunLease) -> None:
        self.backend, self.lease, self.id = backend, lease, lease.run
        self.setup = backend.runs.setup(self.id)
        self.first_agent = Agent.from_json(self.setup["agent"])
        self.state = State(backend.runs.events(self.id))
        self.stop, self.is_held = Stop(), False
        self._let_go = threading.Event()
        self._written = time.monotonic()

    @property
    def agent(self) -> Agent:
        """The one that has the run now."""
        return team.successor(self.first_agent, self.state.agent)

    def keep_alive(self) -> None:
        """Renew the lease and watch the time budget, in a thread, until `let_go`."""
        threading.Thread(target=self._renew, name=f"lease-{self.id}", daemon=True).start()

    def hold(self, seconds: float) -> None:
        """Say how long all its children have just waited for approval. That is not time."""
        self._written, self.is_held = self._written + seconds, bool(seconds)

    def let_go(self) -> None:
        self._let_go.set()

    def _renew(self) -> None:
        limit, renewed = self.agent.budgets.max_time, 0.0
        while not self._let_go.is_set():
            now, state = time.monotonic(), self.state
            if limit and not state.awaiting and state.spent.seconds + now - self._written > limit:
                self.stop.because("time")
            if now - renewed > 0.5:
                renewed = now
                try:
                    if reason := self.lease.renew():
                        self.stop.because(reason)
                except Failure:
                    continue  # Redis is away, which the loop will notice too
            self._let_go.wait(0.1)

    def write(self, event: events.Event, answered: Sequence[str] = ()) -> None:
        """Journal an event, which takes over the `answered` calls' results. Raises `Deposed`."""
        state, now = self.state, time.monotonic()
        event["at"], event["worked"] = time.time(), round(now - self._written, 3)
        self._written = now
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
        """Journal what was sent meanwhile. Notes alone wake no run that has finished."""
        waiting = self.backend.runs.mail(self.id)
        if wakes or not self.state.finished or any(mail["kind"] == "message" for mail in waiting):
            for mail in waiting:
                self.write(events.User(type="user", text=mail["text"], mail=mail["kind"]))

    def finish_undo(self) -> None:
        """Take the files back too. A crash may have come between the event and this."""
        if self.state.owes_rewind:
            self.backend.sandboxes.rewind(self.id, self.state.checkpoint)

    def write_result(self, call: str, tool: str, result: Result, handoff: str = "") -> None:
        event = cast(events.CallResult, {"type": "result", "tool": tool, **_fields(call, result)})
        if handoff:
            event["handoff"] = handoff
        self.write(event, [call])

    def count_child(self, child: str) -> State:
        """Journal what it has spent that is not counted yet, and return its state."""
        theirs, ours = State(self.backend.runs.events(child)), self.state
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

    def write_check(self, result: Result) -> None:
        call, command = self.check_call, self.agent.check or ""
        self.write({"type": "check", "command": command, **_fields(call, result)}, [call])

    @property
    def check_call(self) -> str:
        """The id of the call that runs `--check` after the current turn."""
        return self.call_id("check", self.state.turns)

    def call_id(self, *parts: object) -> str:
        """One that is the same after a crash. RQ takes no dot in it."""
        return "-".join(map(str, (self.id.replace(".", "__"), *parts)))

    def announce(self, event: events.LiveEvent) -> None:
        """Show followers an event that is not kept."""
        event["live"] = True
        self.lease.announce(event, after=self.state.count)

    def report(self, text: str) -> None:
        self.announce(events.Progress(type="progress", text=text))


def _fields(call: str, result: Result) -> events.ResultFields:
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
