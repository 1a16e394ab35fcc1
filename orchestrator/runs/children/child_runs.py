"""Starts a run's children, and waits for them.

Whoever drives the parent drives them too, so they never wait for an orchestrator's slot. A child's
id follows from its parent's journal, so after a crash it is taken up again, not started again.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from fumehood.orchestrator.agents import team
from fumehood.orchestrator.agents.agent import Agent
from fumehood.orchestrator.agents.toolbox import summary
from fumehood.orchestrator.api import events
from fumehood.orchestrator.api.replies import RunInfo
from fumehood.orchestrator.model.stopping import Stopped
from fumehood.orchestrator.runs import lifecycle
from fumehood.orchestrator.runs.budget import Budget, Veto
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.runs.run_state import RunState
from fumehood.orchestrator.service.backend.run_setup import RunOrigin, RunSetup
from fumehood.sandbox.telemetry import faultpoints, tracing
from fumehood.tools.result import Failure, NameTaken
from fumehood.tools.text import one_line

_ENDED_STATUSES = ("done", "failed", "stopped", "cancelled")


class _DrivenChild(NamedTuple):
    """A child whose loop this process has started, with the thread of that loop."""

    run: OwnedRun
    thread: threading.Thread


class Children:
    """The sub-agents and reviewers of one run. Call `begin` and `wait` within `together`."""

    def __init__(
        self, run: OwnedRun, budget: Budget, drive: Callable[[OwnedRun, Veto], None]
    ) -> None:
        """Take the parent `run` and its `budget`. `drive` runs a child's loop to its end."""
        self._run = run
        self._budget = budget
        self._drive = drive
        self._backend = run.backend
        self._driven: dict[str, _DrivenChild] = {}
        # This many of each child's events have been relayed to the parent's followers.
        self._relayed_events: dict[str, int] = {}

    def together(self) -> contextlib.ExitStack:
        """Return a context manager that stops every child's loop here, however its block ends."""
        stack = contextlib.ExitStack()
        stack.callback(self._stop_all)
        return stack

    def begin(self, child: str, call: str, member: Agent, task: Callable[[], str]) -> None:
        """Fork the sandbox and start the run `child`, or do nothing if the child exists.

        `call` is the id of the call that the child answers, or "" for a reviewer. `member` is the
        child's agent, and `task` returns its task. Raises `Failure` if another sandbox has the
        child's name.
        """
        run = self._run
        state = run.state
        backend = self._backend
        if info := backend.runs.info(child):
            self._relayed_events[child] = info["events"]
            if info["status"] == "waiting":  # Its request for approval is to be shown again.
                self._relayed_events[child] -= 1
            return
        text = task()
        record = backend.sandboxes.save(run.id)
        if state.awaited.get(call) != child:
            shown = one_line(text, 200)
            run.write(
                events.ChildStarted(
                    type="child", call=call, run=child, agent=member.name, task=shown
                )
            )
        widest = state.policy.replace(**record.policy.given())
        policy = record.policy.replace(**team.narrowed(widest, member.policy).given())
        with contextlib.suppress(NameTaken):  # It was made just before a crash.
            backend.sandboxes.fork(run.id, child, "run", run.creator, record.head, policy)
        if backend.sandboxes.get(child).kind != "run":
            raise Failure(f"A sandbox called {child} is in the way; remove it.")
        faultpoints.reach("run.after_fork", child)
        agent = team.child(run.agent, member, policy)
        setup = RunSetup(task=text, agent=agent, trace=tracing.current_traceparent())
        origin = RunOrigin(run.creator, backend.runs.origin(run.id).place)
        self._start(lifecycle.create(backend, child, setup, origin))

    def wait(self, children: list[str], retries: bool = False) -> dict[str, RunState | None]:
        """Wait for children to end, and drive any that has no owner.

        Returns each child's last state by its id, or None for a child that was removed. With
        `retries`, a child that had earlier ended short of its answer gets another go. Raises
        `Stopped` if the parent is to stop.
        """
        run = self._run
        ended: dict[str, RunState | None] = {}
        while pending := [child for child in children if child not in ended]:
            began = time.monotonic()
            awaiting_approval = 0
            for child in pending:
                driven = self._driven.get(child)
                running_here = driven.run if driven and driven.thread.is_alive() else None
                info = self._backend.runs.info(child)
                if not info:
                    ended[child] = None
                    continue
                self._relay(info)
                waits_for_its_children = running_here and running_here.children_await_approval
                if info["status"] == "waiting" or waits_for_its_children:
                    awaiting_approval += 1
                gets_another_go = retries and info["status"] != "done" and not driven
                if info["status"] in _ENDED_STATUSES and not gets_another_go:
                    ended[child] = run.count_child(child)
                    self._budget.forget_child(child)
                elif not running_here and not info["owned"]:
                    self._take_over(child)
            if len(ended) < len(children) and run.stop.wait(0.1):
                raise Stopped
            all_await_approval = awaiting_approval == len(pending)
            run.exclude_approval_wait(time.monotonic() - began if all_await_approval else 0)
        return ended

    def _take_over(self, child: str) -> None:
        """Resume a child that has no owner in this process, unless another claims it first."""
        if lease := self._backend.runs.claim(child):
            self._start(lifecycle.reopen(self._backend, lease))

    def _start(self, child: OwnedRun) -> None:
        """Drive a child in a new thread, under its parent's budget."""
        child.keep_alive()
        work = (child, self._budget.veto_for_child)
        thread = threading.Thread(target=self._drive, args=work, name=child.id, daemon=True)
        self._driven[child.id] = _DrivenChild(child, thread)
        thread.start()

    def _stop_all(self) -> None:
        """Stop the loop of every child that is driven here, and wait for the threads.

        The children stop for the parent's reason, but are cancelled if the parent's time ran out.
        """
        reason = self._run.stop.reason or "interrupted"
        for child, _ in self._driven.values():
            child.stop.because("cancelled" if reason == "time" else reason)
        while self._driven:
            _, driven = self._driven.popitem()
            driven.thread.join()

    def _relay(self, info: RunInfo) -> None:
        """Show the parent's followers a child's new tool uses and requests for approval."""
        child = info["id"]
        seen = self._relayed_events.get(child, 0)
        self._relayed_events[child] = info["events"]
        for event in self._backend.runs.events(child, seen, info["events"]):
            if event["type"] == "turn":
                for block in event["content"]:
                    if block["type"] == "tool_use":
                        name = one_line(block["name"], 64)
                        self._run.report(f"  {child} ▸ {name} {summary(block['input'], 80)}")
            elif event["type"] == "approval":
                how = f"`fumehood logs {child}` shows it, and `fumehood approve {child}` allows it"
                self._run.report(f"  {child} waits for approval of {event['tool']}: {how}")
