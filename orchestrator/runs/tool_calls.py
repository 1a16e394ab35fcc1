"""Gets a result for every call of a turn: refused, approved, run or cancelled."""

import codecs
import itertools
from collections.abc import Callable, Mapping

from fumehood.orchestrator.agents.loop_tools import HANDOFF
from fumehood.orchestrator.agents.toolbox import Toolbox
from fumehood.orchestrator.api import events
from fumehood.orchestrator.model import pictures
from fumehood.orchestrator.model.messages_api import Stopped
from fumehood.orchestrator.runs import model_text
from fumehood.orchestrator.runs.children import delegation
from fumehood.orchestrator.runs.children.child_runs import Children
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.runs.run_state import Use
from fumehood.sandbox.contract.protocol import Call, UseTool
from fumehood.sandbox.telemetry import faultpoints
from fumehood.tools.result import Failure, InvalidInput, Result
from fumehood.tools.validate import check_input

_LEAVE_RUNNING = ("handover", "deposed")  # the next owner collects the results


class Paused(Exception):
    """The run waits for an approval, and nobody owns it meanwhile."""


class TurnCalls:
    """With `may_leave`, a wait for approval raises `Paused`. A stop raises `Stopped`."""

    def __init__(self, run: OwnedRun, may_leave: bool, children: Children) -> None:
        self._run, self._may_leave, self._children = run, may_leave, children
        self._backend = run.backend
        self._cancelled: dict[str, Result] = {}

    def answer_all(self) -> list[Result]:
        """Calls go out together, up to one that needs approval or is of another kind.

        Their order matters to the model.
        """
        run, results = self._run, []
        while uses := run.state.open_uses:
            if run.stop.is_set():
                raise Stopped
            if self._undecided(uses[0]):
                self._await_decision(uses[0])
            kind = self._kind(uses[0])
            ready = list(itertools.takewhile(self._is_ready_as(kind), uses))
            ready = ready if kind in ("", "agent") else ready[:1]
            plans = {use.call: self._plan(use) for use in ready}
            if kind:
                plans |= self._own(kind, [u for u in ready if isinstance(plans[u.call], Call)])
            calls = [plan for plan in plans.values() if isinstance(plan, Call)]
            self.submit(calls)
            for use, plan in zip(ready, plans.values(), strict=True):
                result = self.wait(plan, calls) if isinstance(plan, Call) else plan
                so_far = itertools.chain(run.state.messages, map(dict, run.state.results.values()))
                results.append(pictures.admitted(result, so_far))
                to = use.name.removeprefix(HANDOFF) * (kind == "handoff" and result.success)
                run.write_result(use.call, use.name, results[-1], to)
        return results

    def _kind(self, use: Use) -> str:
        """Empty for a call that a worker answers."""
        return spec.loop if (spec := self._run.state.specs.get(use.name)) else ""

    def _is_ready_as(self, kind: str) -> Callable[[Use], bool]:
        return lambda use: self._kind(use) == kind and not self._undecided(use)

    def _own(self, kind: str, uses: list[Use]) -> Mapping[str, Call | Result]:
        if kind == "agent" or not uses:
            return delegation.subagents(self._run, self._children, uses)
        (use,) = uses
        if kind == "recall":
            return {use.call: delegation.recall(self._run, use)}
        if kind == "handoff":
            return {use.call: Result("The run is passed on after this turn.")}
        try:
            return {use.call: delegation.take(self._run, use)}
        except Failure as refusal:
            return {use.call: refusal.result()}

    def submit(self, calls: list[Call]) -> None:
        run = self._run
        for call in calls:
            call.request.live, call.request.run = True, run.id
        self._backend.calls.submit(run.id, calls, run.lease.token)
        faultpoints.reach("run.after_enqueue", " ".join(call.id for call in calls))

    def wait(self, call: Call, calls: list[Call]) -> Result:
        """A call's result. A stop cancels it and the `calls` after it."""
        run, decoder = self._run, codecs.getincrementaldecoder("utf-8")("replace")

        def show(_: int, __: int, data: bytes) -> None:
            run.announce(events.Output(type="output", call=call.id, text=decoder.decode(data)))

        if result := self._backend.calls.wait(call, show, run.stop, run.report):
            return result
        if run.stop.reason in _LEAVE_RUNNING:
            raise Stopped
        if call.id not in self._cancelled:
            rest = [later.id for later in calls[calls.index(call) :]]
            self._cancelled = dict(zip(rest, self._backend.calls.cancel(rest), strict=True))
        return self._cancelled[call.id]

    def _plan(self, use: Use) -> Call | Result:
        try:
            call = self._call(use)
        except Failure as refusal:
            return refusal.result()
        if isinstance(call.request, UseTool) and call.request.once:
            verdict = self._backend.runs.verdict(self._run.id, use.call)
            if not verdict or not verdict["approved"]:
                why = f" Their reason: {verdict['reason']}" if verdict and verdict["reason"] else ""
                return Result.failed(
                    "denied", f"The user denied this call, so it did not run.{why}"
                )
        return call

    def _call(self, use: Use) -> Call:
        specs = self._run.state.specs
        if not use.runnable:
            raise InvalidInput(model_text.CUT_OFF)
        request = Toolbox(self._run.agent.tools, specs).request(use.name, use.input)
        if request.once or self._kind(use):  # nobody is asked about a call that cannot run
            check_input(specs[use.name], use.input)
        if self._kind(use):
            delegation.check(self._run.state, use)
        return Call(request, use.call)

    def _undecided(self, use: Use) -> bool:
        state = self._run.state
        if use.name not in state.specs or not state.specs[use.name].irreversible:
            return False
        try:
            self._call(use)
        except Failure:
            return False
        return use.call not in state.decided

    def _await_decision(self, use: Use) -> None:
        run = self._run
        if not run.state.awaiting:
            self._backend.sandboxes.park(run.id, spares_visits=True)  # the wait may take days
            run.write(
                events.Approval(type="approval", call=use.call, tool=use.name, input=use.input)
            )
        while not (verdict := self._backend.runs.verdict(run.id, use.call)):
            if self._may_leave and run.lease.pause(use.call):
                raise Paused
            if run.stop.wait(0.2):
                raise Stopped
        approved, reason = verdict["approved"], verdict["reason"]
        run.write(events.Decision(type="decision", call=use.call, approved=approved, reason=reason))
