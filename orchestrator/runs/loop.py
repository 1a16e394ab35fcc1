"""The model loop: ask, journal, run the calls, and again. It can be picked up after any event."""

import contextlib
import logging
from collections.abc import Callable

from fumehood.orchestrator.agents import team
from fumehood.orchestrator.api import events
from fumehood.orchestrator.api.exit_codes import BAD_USAGE, FAILED, INFRASTRUCTURE, OUT_OF_BUDGET
from fumehood.orchestrator.model.messages_api import ModelClient
from fumehood.orchestrator.model.stopping import Stopped
from fumehood.orchestrator.runs import briefing, grading, model_text
from fumehood.orchestrator.runs.budget import Budget, SpentBudget, Veto
from fumehood.orchestrator.runs.children import review
from fumehood.orchestrator.runs.children.child_runs import Children
from fumehood.orchestrator.runs.ending import Ending, end, end_calls, ending_for_stop
from fumehood.orchestrator.runs.hosted.hosted_agent import HostedAgent
from fumehood.orchestrator.runs.memory import notes
from fumehood.orchestrator.runs.model_turn import MAX_SETBACKS, TurnTaker
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.runs.spending import Spending
from fumehood.orchestrator.runs.tool_calls import Paused, TurnCalls
from fumehood.orchestrator.service.backend.calls import RunLeaseLost
from fumehood.sandbox.telemetry import tracing
from fumehood.tools.result import Failure, InvalidInput

log = logging.getLogger("fumehood")


def drive(run: OwnedRun, model: ModelClient, may_leave: bool, veto: Veto) -> None:
    """Run the model loop until the run ends or is handed over, and then stop renewing its lease.

    With `may_leave`, also give the run up when it waits for approval. `veto` stands for the budget
    above the run's own: its parent's, or a shared one.
    """
    try:
        with (
            tracing.span("run", run.setup.trace) as facts,
            contextlib.suppress(RunLeaseLost, Paused),
        ):
            facts["fumehood.run"] = run.id
            trace = tracing.current_traceparent()
            if trace and not run.setup.trace:
                # Whoever goes on with the run later adds to the same trace.
                run.lease.set_setup(run.setup.replace(trace=trace))
            if ending := _Loop(run, model, may_leave, veto).run_until_ending():
                facts["error.type"] = ending.event["status"] if ending.event["exit_code"] else None
                veto(run.id, run.state.total)  # The budget above must hear of the last turn too.
                end(run, ending)
    except Failure as failure:  # Redis is away, so not even the end can be journaled.
        log.warning("run abandoned", extra={"run": run.id, "error": str(failure)})
    finally:
        run.let_go()


def shared_budget_veto(run: OwnedRun) -> Veto:
    """Return the `Veto` of a run that has no parent: its batch's budget, and its tenant's."""
    budget = run.setup.shared_budget

    def veto(run_id: str, spent: Spending) -> SpentBudget | None:
        """Record what the run has cost, and return the shared budget if that has run out."""
        tenant = run.backend.ledger.tenant()
        if tenant.has_ceiling or tenant.max_spending is not None:
            spent_by_tenant = run.backend.runs.spend_for_tenant(run_id, spent.cost)
            if tenant.max_spending is not None and spent_by_tenant >= tenant.max_spending:
                return SpentBudget(
                    "shared",
                    "The tenant's --max-spending for this month ran out. Ask an operator.",
                )
        if budget and run.backend.runs.spend(budget, run_id, spent.cost) >= budget.max_cost:
            return SpentBudget("shared", "The batch's --max-cost ran out.")
        return None

    return veto


class _Loop:
    """The model loop of one run, for as long as this process owns the run."""

    def __init__(self, run: OwnedRun, model: ModelClient, may_leave: bool, veto: Veto) -> None:
        """Set up the loop. `may_leave` lets a wait for approval raise `Paused`.

        `veto` stands for the budget above the run's own.
        """

        def drive_child(child: OwnedRun, parents_veto: Veto) -> None:
            """Run a child's loop with the same model client, also while it waits for approval."""
            drive(child, model, may_leave=False, veto=parents_veto)

        self._run = run
        self._backend = run.backend
        self._state = run.state
        self._turn_taker = TurnTaker(run, model)
        self._budget = Budget(run, veto)
        self._hosted = HostedAgent(run, model, self._budget) if run.agent.program else None
        self._children = Children(run, self._budget, drive_child)
        self._calls = TurnCalls(run, may_leave, self._children)
        # For this many turns in a row, every call has found the sandbox unavailable.
        self._outages = 0
        # The model has finished, and the check has been run if one was due.
        self._has_finished = False

    def run_until_ending(self) -> Ending | None:
        """Run the loop, and return how the run is to end, or None if it was handed over.

        Any error becomes an ending, except `RunLeaseLost` and `Paused`, which are raised.
        """
        ending = self._ending_of(self._converse)
        run = self._run
        is_gradable = run.agent.check and self._state.system is not None
        if not ending or not is_gradable or self._has_finished:
            return ending
        cut_off = ending.event
        if not grading.is_to_be_graded(cut_off):
            return ending
        return self._ending_of(lambda: self._grade_unfinished(cut_off))

    def _grade_unfinished(self, cut_off: events.End) -> Ending:
        """Check the work of a model that a budget or its own failure has cut off."""
        end_calls(self._run)
        grading.grade(self._run)
        return grading.ending_after_check(self._state, cut_off)

    def _ending_of(self, work: Callable[[], Ending]) -> Ending | None:
        """Return the ending that some work gives or leads to, as `run_until_ending` does."""
        try:
            return work()
        except (Stopped, Failure) as error:
            if self._run.stop.is_set():
                return ending_for_stop(self._run)
            exit_code = BAD_USAGE if isinstance(error, InvalidInput) else INFRASTRUCTURE
            return Ending("failed", str(error), exit_code)
        except Ending as ending:
            return ending
        except (RunLeaseLost, Paused):
            raise
        except Exception as error:
            # The run must end, or one orchestrator after another would take it and die of it.
            log.exception("loop failed", extra={"run": self._run.id})
            return Ending("failed", f"fumehood failed with {error!r}.", INFRASTRUCTURE)

    def _converse(self) -> Ending:
        """Take turns, handoffs and reviews until the model is done and no message waits.

        Returns the ending of a run that got so far. One that ends sooner raises `Ending` or
        `Stopped`.
        """
        run = self._run
        state = self._state
        self._budget.find_spent()  # A shared budget first learns what the run has cost so far.
        briefing.prepare(run)
        if not self._hosted:
            self._run_calls()
        elif run.setup.terminal:  # The user may have more to say, even if the agent has finished.
            self._hosted.work_until_done()
        while True:
            if state.handoff:
                briefing.hand_off(run, *state.handoff)
            run.read_mail()
            if not state.finished and self._hosted:
                self._hosted.work_until_done()
            elif not state.finished:
                self._take_turn()
            elif run.agent.review and not state.review and team.may_have_children(run.id):
                review.take_round(run, self._children)
            else:
                ending = self._finish()
                if run.lease.close_mail(unless_waiting=True):
                    self._has_finished = True
                    return ending

    def _take_turn(self) -> None:
        """Ask the model for one turn, and run its calls.

        Raises `Stopped` if the run is to stop, and `Ending` if it is out of budget or stuck.
        """
        run = self._run
        state = self._state
        if run.stop.is_set():
            raise Stopped
        if spent := self._budget.find_spent():
            raise Ending("stopped", spent.reason, OUT_OF_BUDGET, spent.kind)
        self._check_repeats()
        with tracing.span("turn") as facts:
            before = state.usage.copy()
            self._turn_taker.step()
            facts |= {f"fumehood.{kind}": n for kind, n in (state.usage - before).items()}
            facts |= {"fumehood.turn": state.turns, "gen_ai.request.model": run.agent.model}
            self._run_calls()

    def _check_repeats(self) -> None:
        """Warn a model that keeps repeating a call. Raises `Ending` if it goes on after that."""
        repeats = self._state.repeats
        if repeats.has_ignored_warning:
            call = "failing call" if repeats.is_of_a_failure else "call with the same result"
            why = f"The model made the same {call} {repeats.most} times, despite a warning."
            raise Ending("failed", why, FAILED)
        if repeats.needs_warning:
            warning = model_text.repeat_warning(repeats.is_of_a_failure)
            self._run.write(events.RepeatWarning(type="note", text=warning))

    def _run_calls(self) -> None:
        """Get a result for each open call of the last turn.

        Raises `Failure` if the sandbox stays unavailable, as more turns would only cost money.
        """
        errors = [result.error for result in self._calls.answer_all()]
        if not errors:
            return
        is_outage = all(error and error.code == "unavailable" for error in errors)
        self._outages = self._outages + 1 if is_outage else 0
        if self._outages >= MAX_SETBACKS and errors[-1]:
            raise Failure(errors[-1].message)

    def _finish(self) -> Ending:
        """Run `--check`, leave a note for later runs, and return the ending of a finished run.

        Raises `Stopped` if the run is asked to stop during the check.
        """
        run = self._run
        state = self._state
        agent = run.agent
        is_rejected = bool(state.review and not state.review["passed"])
        if agent.check and not state.check and not is_rejected:
            grading.grade(run)
        if agent.remember:
            note = notes.note(run.id, run.setup.task, state.answer)
            self._backend.memories.add(agent.remember, note)
        if is_rejected:
            rounds = "rounds" if state.reviews > 1 else "round"
            return Ending("failed", f"The review did not pass in {state.reviews} {rounds}.", FAILED)
        return grading.ending_after_check(state)
