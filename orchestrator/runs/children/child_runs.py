"""Starts a run's children, and waits for them.

Whoever drives the parent drives them too, so they never wait for an orchestrator's slot. A child's
id follows from its parent's journal, so after a crash it is taken up again, not started again.
"""

import contextlib
import threading
import time
from collections.abc import Callable

from fumehood.orchestrator.agents import team
from fumehood.orchestrator.agents.agent import Agent
from fumehood.orchestrator.agents.toolbox import summary
from fumehood.orchestrator.api import events
from fumehood.orchestrator.model.messages_api import Stopped
from fumehood.orchestrator.runs import lifecycle
from fumehood.orchestrator.runs.budget import Budget
from fumehood.orchestrator.runs.owned_run import OwnedRun, Veto
from fumehood.orchestrator.runs.run_state import State
from fumehood.orchestrator.service.backend.journal import RunInfo, Setup
from fumehood.sandbox.contract import policy
from fumehood.sandbox.telemetry import faultpoints, tracing
from fumehood.tools.result import Failure, InvalidInput
from fumehood.tools.text import one_line

_OVER = ("done", "failed", "stopped", "cancelled")


class Children:
    """`drive` runs a child's loop to its end. Use `begin` and `wait` within `together`."""

    def __init__(
        self, run: OwnedRun, budget: Budget, drive: Callable[[OwnedRun, Veto], None]
    ) -> None:
        self._run, self._budget, self._drive = run, budget, drive
        self._backend = run.backend
        self._driven: dict[str, tuple[OwnedRun, threading.Thread]] = {}
        self._relayed: dict[str, int] = {}  # how many events of each

    def together(self) -> contextlib.ExitStack:
        """However the block ends, no child's loop goes on in this process."""
        (stack := contextlib.ExitStack()).callback(self._stop_all)
        return stack

    def begin(self, child: str, call: str, member: Agent, task: Callable[[], str]) -> None:
        """Unless it exists. `call` is the tool_use that it answers, if any."""
        run, state, backend = self._run, self._run.state, self._backend
        if info := backend.runs.info(child):
            self._relayed[child] = info["events"] - (info["status"] == "waiting")
            return
        text, record = task(), backend.sandboxes.settled(run.id)
        if state.awaited.get(call) != child:
            shown = one_line(text, 200)
            run.write(
                events.Child(type="child", call=call, run=child, agent=member.name, task=shown)
            )
        keys = record.policy | team.narrowed(state.policy | record.policy, member.policy)
        keys = policy.parse_policy(keys)
        with contextlib.suppress(InvalidInput):  # it was made just before a crash
            backend.sandboxes.fork(run.id, child, "run", record.head, keys)
        if backend.sandboxes.get(child).kind != "run":
            raise Failure(f"A sandbox called {child} is in the way; remove it.")
        faultpoints.reach("run.after_fork", child)
        agent = team.child(run.agent, member, keys)
        setup = Setup(task=text, agent=agent.to_json(), inputs={}, trace=tracing.current())
        lease = backend.runs.create(child, setup, first=lifecycle.opening(backend, agent, text))
        self._start(OwnedRun(backend, lease))

    def wait(self, children: list[str], insists: bool = False) -> dict[str, State | None]:
        """How each ended, or None if it was removed. Raises `Stopped`.

        If it `insists`, one that had ended short of its answer gets another go.
        """
        run, runs, ended = self._run, self._backend.runs, dict[str, State | None]()
        while waiting := [child for child in children if child not in ended]:
            began, held = time.monotonic(), 0
            for child in waiting:
                is_driven = child in self._driven and self._driven[child][1].is_alive()
                if not (info := runs.info(child)):
                    ended[child] = None
                    continue
                self._relay(info)
                held += info["status"] == "waiting" or (
                    is_driven and self._driven[child][0].is_held
                )
                is_final = info["status"] == "done" or not insists or child in self._driven
                if info["status"] in _OVER and is_final:
                    ended[child] = run.count_child(child)
                    self._budget.forget(child)
                elif not is_driven and not info["owned"] and (lease := runs.claim(child)):
                    self._start(lifecycle.reopen(self._backend, lease))
            if len(ended) < len(children) and run.stop.wait(0.1):
                raise Stopped
            run.hold(time.monotonic() - began if held == len(waiting) else 0)
        return ended

    def _start(self, child: OwnedRun) -> None:
        child.keep_alive()
        work = (child, self._budget.for_child)
        thread = threading.Thread(target=self._drive, args=work, name=child.id, daemon=True)
        self._driven[child.id] = child, thread
        thread.start()

    def _stop_all(self) -> None:
        reason = self._run.stop.reason or "interrupted"
        for child, _ in self._driven.values():
            child.stop.because("cancelled" if reason == "time" else reason)
        while self._driven:
            self._driven.popitem()[1][1].join()

    def _relay(self, info: RunInfo) -> None:
        """Show those who follow the parent what a child is doing."""
        child, seen = info["id"], self._relayed.get(info["id"], 0)
        self._relayed[child] = info["events"]
        for event in self._backend.runs.events(child, seen, info["events"]):
            for block in event["content"] if event["type"] == "turn" else ():
                if block["type"] == "tool_use":
                    name = one_line(block["name"], 64)
                    self._run.report(f"  {child} ▸ {name} {summary(block['input'], 80)}")
            if event["type"] == "approval":
                how = f"`fumehood logs {child}` shows it, and `fumehood approve {child}` allows it"
                self._run.report(f"  {child} waits for approval of {event['tool']}: {how}")
