"""Gets a result for every call of a turn: refused, approved, run or cancelled."""

import codecs
import itertools
from collections.abc import Mapping
from typing import cast

from fumehood.orchestrator.agents.loop_tools import HANDOFF
from fumehood.orchestrator.agents.toolbox import Toolbox
from fumehood.orchestrator.api import events
from fumehood.orchestrator.model import pictures
from fumehood.orchestrator.model.stopping import Stopped
from fumehood.orchestrator.runs import model_text
from fumehood.orchestrator.runs.children import delegation
from fumehood.orchestrator.runs.children.child_runs import Children
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.runs.run_state import Use
from fumehood.sandbox.contract.protocol import Call, UseTool
from fumehood.sandbox.telemetry import faultpoints
from fumehood.tools.result import Failure, InvalidInput, Result
from fumehood.tools.spec import LoopKind
from fumehood.tools.validate import check_input


class Paused(Exception):
    """The run waits for an approval, and nobody owns it meanwhile."""


class TurnCalls:
    """Answers the tool uses of a run's turns. Its methods raise `Stopped` if the run is to stop."""

    def __init__(self, run: OwnedRun, may_leave: bool, children: Children) -> None:
        """Serve `run`. With `may_leave`, a wait for approval gives it up and raises `Paused`."""
        self._run = run
        self._may_leave = may_leave
        self._children = children
        self._backend = run.backend
        # These are the results of the calls that a stop has cancelled, by call id.
        self._cancelled: dict[str, Result] = {}

    def answer_all(self) -> list[Result]:
        """Get and journal a result for each open use of the last turn, and return the results.

        Their order matters to the model, so calls go out together only up to one that needs
        approval or is of another kind.
        """
        results = []
        while uses := self._run.state.open_uses:
            if self._run.stop.is_set():
                raise Stopped
            if self._needs_decision(uses[0]):
                self._await_decision(uses[0])
            kind = self._loop_kind(uses[0])
            results += self._answer_batch(kind, self._next_batch(kind, uses))
        return results

    def _next_batch(self, kind: LoopKind, uses: list[Use]) -> list[Use]:
        """Return the first of the model's tool uses that can be run together, which may be none.

        They are all of one `kind`, and none waits for approval. Only a worker's tools and
        sub-agents go several at a time.
        """
        batch = []
        for use in uses:
            if self._loop_kind(use) != kind or self._needs_decision(use):
                break
            batch.append(use)
        return batch if kind in ("", "agent") else batch[:1]

    def _answer_batch(self, kind: LoopKind, uses: list[Use]) -> list[Result]:
        """Run uses that are all of one `kind` of tool. Journal and return the results in order."""
        run = self._run
        plans = {use.call: self._plan(use) for use in uses}
        if kind:
            accepted = [use for use in uses if isinstance(plans[use.call], Call)]
            plans |= self._answer_in_loop(kind, accepted)
        calls = [plan for plan in plans.values() if isinstance(plan, Call)]
        self.submit(calls)
        results = []
        for use, plan in zip(uses, plans.values(), strict=True):
            result = self.wait(plan, calls) if isinstance(plan, Call) else plan
            is_handoff = kind == "handoff" and result.success
            successor = use.name.removeprefix(HANDOFF) if is_handoff else ""
            so_far = itertools.chain(run.state.messages, map(dict, run.state.results.values()))
            result = pictures.enforce_image_limits(result, so_far)
            run.write_result(use.call, use.name, result, successor)
            results.append(result)
        return results

    def _loop_kind(self, use: Use) -> LoopKind:
        """Return which kind of the loop's own tools is used, or "" for any other tool."""
        spec = self._run.state.specs.get(use.name)
        return spec.loop if spec else ""

    def _answer_in_loop(self, kind: LoopKind, uses: list[Use]) -> Mapping[str, Call | Result]:
        """Answer uses of one `kind` of the loop's own tools.

        Returns, by call id, each use's result, or the call that a worker must still run for it.
        """
        if kind == "agent" or not uses:
            return delegation.run_subagents(self._run, self._children, uses)
        (use,) = uses
        if kind == "recall":
            return {use.call: delegation.recall(self._run, use)}
        if kind == "handoff":
            return {use.call: Result("The run is passed on after this turn.")}
        try:
            return {use.call: delegation.take_changes_call(self._run, use)}
        except Failure as refusal:
            return {use.call: refusal.result()}

    def submit(self, calls: list[Call]) -> None:
        """Queue calls for the run's sandbox, and ask for their output as it comes."""
        run = self._run
        for call in calls:
            call.request.live = True
            call.request.run = run.id
        self._backend.calls.submit(run.id, calls, run.lease.token)
        faultpoints.reach("run.after_enqueue", " ".join(call.id for call in calls))

    def wait(self, call: Call, calls: list[Call]) -> Result:
        """Wait for the result of `call`, which is one of `calls`, and show followers its output.

        A stop cancels the call and the later `calls`. If the run passes to another owner, they are
        left running, and `Stopped` is raised.
        """
        run = self._run
        decoder = codecs.getincrementaldecoder("utf-8")("replace")

        def show(_: int, __: int, data: bytes) -> None:
            """Show the run's followers some bytes of the call's output, as text."""
            run.announce(events.CallOutput(type="output", call=call.id, text=decoder.decode(data)))

        if result := self._backend.calls.wait(call, show, run.stop, run.report):
            return result
        if run.stop.is_for_another_owner:
            raise Stopped
        if call.id not in self._cancelled:
            rest = [later.id for later in calls[calls.index(call) :]]
            self._cancelled = dict(zip(rest, self._backend.calls.cancel(rest), strict=True))
        return self._cancelled[call.id]

    def _plan(self, use: Use) -> Call | Result:
        """Return the call to make for a use, or a failed result if it is invalid or was denied."""
        try:
            call = self._checked_call(use)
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

    def _checked_call(self, use: Use) -> Call:
        """Return the call for a use. Raises `Failure` if the use is cut off or invalid."""
        specs = self._run.state.specs
        if not use.runnable:
            raise InvalidInput(model_text.CUT_OFF)
        request = Toolbox(choice=self._run.agent.tools, specs=specs).request(use.name, use.input)
        # A worker checks the input of other calls. Nobody is asked to approve one that cannot run.
        if request.once or self._loop_kind(use):
            check_input(specs[use.name], use.input)
        if self._loop_kind(use):
            delegation.check_use(self._run.state, use)
        return Call(request, use.call)

    def _needs_decision(self, use: Use) -> bool:
        """Return whether a use is valid, needs approval, and has no journaled decision yet."""
        state = self._run.state
        if use.name not in state.specs or not state.specs[use.name].irreversible:
            return False
        try:
            self._checked_call(use)
        except Failure:
            return False
        return use.call not in state.decided

    def _await_decision(self, use: Use) -> None:
        """Ask for approval of a use, wait until a person decides, and journal the decision.

        Raises `Paused` if the run is given up meanwhile, and `Stopped` if it is to stop.
        """
        run = self._run
        if not run.state.awaiting:
            self._backend.sandboxes.park(run.id, unless_attached=True)  # The wait may take days.
            run.write(
                events.Approval(type="approval", call=use.call, tool=use.name, input=use.input)
            )
        while not (verdict := self._backend.runs.verdict(run.id, use.call)):
            if self._may_leave and run.lease.pause(use.call):
                raise Paused
            if run.stop.wait(0.2):
                raise Stopped
        run.write(cast(events.Decision, {"type": "decision", "call": use.call, **verdict}))
