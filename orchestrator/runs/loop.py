"""The model loop: ask, journal, run the calls, and again. It can be picked up after any event."""

import contextlib
import logging

from fumehood.orchestrator.agents import team
from fumehood.orchestrator.api import events
from fumehood.orchestrator.model.messages_api import Model, Stopped
from fumehood.orchestrator.project.copy_in import intake
from fumehood.orchestrator.runs import briefing, model_text
from fumehood.orchestrator.runs.budget import Budget
from fumehood.orchestrator.runs.children import review
from fumehood.orchestrator.runs.children.child_runs import Children
from fumehood.orchestrator.runs.ending import Ending, end, stopped
from fumehood.orchestrator.runs.memory import notes
from fumehood.orchestrator.runs.model_turn import PATIENCE, Asker
from fumehood.orchestrator.runs.owned_run import OwnedRun, Veto
from fumehood.orchestrator.runs.tool_calls import Paused, TurnCalls
from fumehood.orchestrator.service.backend.calls import Deposed
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.protocol import Call
from fumehood.sandbox.telemetry import tracing
from fumehood.tools.result import Failure, InvalidInput

_CHECK_SECONDS = 1800
_REPEATS = 4  # of a failing call before a warning, and as many again before the end
log = logging.getLogger("fumehood")


def drive(run: OwnedRun, model: Model, may_leave: bool, veto: Veto) -> None:
    """Until the run rests. With `may_leave`, a wait for approval counts as that."""
    try:
        with (
            tracing.span("run", run.setup.get("trace", "")) as facts,
            contextlib.suppress(Deposed, Paused),
        ):
            facts["fumehood.run"] = run.id
            if not run.setup.get("trace") and (trace := tracing.current()):
                run.lease.set_setup({**run.setup, "trace": trace})  # for whoever goes on with it
            if ending := _Loop(run, model, may_leave, veto).attempt():
                facts["error.type"] = ending.status if ending.exit_code else None
                end(run, ending)
    except Failure as failure:  # Redis is away, so not even the end can be journaled
        log.warning("run abandoned", extra={"run": run.id, "error": str(failure)})
    finally:
        run.let_go()


class _Loop:
    def __init__(self, run: OwnedRun, model: Model, may_leave: bool, veto: Veto) -> None:
        self._run, self._backend, self._state = run, run.backend, run.state
        self._asker, self._budget = Asker(run, model), Budget(run, veto)
        self._children = Children(
            run, self._budget, lambda child, above: drive(child, model, False, above)
        )
        self._calls = TurnCalls(run, may_leave, self._children)
        self._outages = 0

    def attempt(self) -> Ending | None:
        try:
            return self._converse()
        except (Stopped, Failure) as error:
            if self._run.stop.is_set():
                return stopped(self._run)
            return Ending("failed", str(error), 2 if isinstance(error, InvalidInput) else 125)
        except Ending as ending:
            return ending
        except (Deposed, Paused):
            raise
        except Exception as error:  # or each orchestrator in turn would take the run and die of it
            log.exception("loop failed", extra={"run": self._run.id})
            return Ending("failed", f"fumehood failed with {error!r}.", 125)

    def _converse(self) -> Ending:
        run, state = self._run, self._state
        briefing.prepare(run)
        self._run_calls()
        while True:
            if state.handoff:
                briefing.hand_off(run, *state.handoff)
            run.read_mail()
            if not state.finished:
                self._take_turn()
            elif run.agent.review and not state.review and team.may_have_children(run.id):
                review.take_round(run, self._children)
            else:
                ending = self._finish()
                if run.lease.close_mail(unless_waiting=True):
                    return ending

    def _take_turn(self) -> None:
        run, state = self._run, self._state
        if run.stop.is_set():
            raise Stopped
        if reason := self._budget.objection():
            raise Ending("stopped", reason, 3)
        if state.warned_at and state.repeats >= state.warned_at + _REPEATS:
            why = f"The model made the same failing call {state.repeats} times, despite a warning."
            raise Ending("failed", why, 1)
        if state.repeats >= _REPEATS and not state.warned_at:
            run.write(events.Note(type="note", text=model_text.REPEATING))
        with tracing.span("turn") as facts:
            before = state.usage.copy()
            self._asker.step()
            facts |= {f"fumehood.{kind}": n for kind, n in (state.usage - before).items()}
            facts |= {"fumehood.turn": state.turns, "gen_ai.request.model": run.agent.model}
            self._run_calls()

    def _run_calls(self) -> None:
        if errors := [result.error for result in self._calls.answer_all()]:
            down = all(error and error.code == "unavailable" for error in errors)
            self._outages = self._outages + 1 if down else 0
            if self._outages >= PATIENCE and errors[-1]:
                raise Failure(errors[-1].message)  # more turns would only cost money

    def _finish(self) -> Ending:
        run, state, agent = self._run, self._state, self._run.agent
        is_rejected = bool(state.review and not state.review["passed"])
        if agent.check and not state.check and not is_rejected:
            self._check(agent.check)
        if run.stop.is_set() and state.check and state.check["error"]:
            raise Stopped
        if agent.remember:
            note = notes.note(run.id, run.setup["task"], state.answer)
            self._backend.memories.add(agent.remember, note)
        if is_rejected:
            rounds = f"{state.reviews} round{'s' * (state.reviews > 1)}"
            return Ending("failed", f"The review did not pass in {rounds}.", 1)
        if state.check and (error := state.check["error"]):
            code = {"timeout": 124, "unavailable": 125}.get(error["code"], 1)
            return Ending("failed", f"The check failed. {error['message']}", code)
        return Ending("done", "", 0)

    def _check(self, command: str) -> None:
        run = self._run
        for hidden in intake.calls(run.setup.get("check_inputs", {})):
            self._backend.calls.call(run.id, Call(hidden.request), None, None, run.report).checked()
        call = Call(protocol.Check(command=command, timeout=_CHECK_SECONDS), run.check_call)
        run.announce(events.Checking(type="checking", command=command))
        self._calls.submit([call])
        run.write_check(self._calls.wait(call, [call]))
