"""Implements `RunApi`."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Literal

from fumehood.orchestrator.agents.agent import Agent, AgentChanges
from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.events import (
    CheckResult,
    Event,
    LiveEvent,
    fingerprint_of,
    was_cut_short,
)
from fumehood.orchestrator.api.replies import (
    ACTIVE,
    DecidedCall,
    OpenCall,
    RunDetails,
    RunInfo,
    Started,
    Transcript,
)
from fumehood.orchestrator.model import prices
from fumehood.orchestrator.runs import ending, lifecycle
from fumehood.orchestrator.runs.driver import Drivers
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.runs.run_state import RunState
from fumehood.orchestrator.runs.transcript import transcript_of
from fumehood.orchestrator.service import first_content
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.journal import Verdict
from fumehood.orchestrator.service.backend.run_setup import RunOrigin, RunSetup
from fumehood.orchestrator.service.file_service import FileService
from fumehood.orchestrator.service.following import Follower
from fumehood.orchestrator.service.leftovers import Leftovers
from fumehood.sandbox.config.settings import has_model_key, missing_key
from fumehood.sandbox.telemetry import tracing
from fumehood.tools.result import Failure, InvalidInput, Overloaded

# This many runs may be left to the orchestrators at once.
MAX_SUBMITTED = 100_000
_RESERVER_POLL_SECONDS = 0.1


class RunService:
    """Starts, reads, steers and removes runs for one user, as `RunApi` describes.

    `drivers` has the loops that run in this process. With none, orchestrators drive every run.
    """

    def __init__(
        self, backend: Backend, user: str, leftovers: Leftovers, drivers: Drivers | None
    ) -> None:
        self._backend = backend
        self._journal = backend.runs
        self._user = user
        self._leftovers = leftovers
        self._drivers = drivers

    def _is_driven_here(self, run: str) -> bool:
        """Return whether a run's loop is a thread of this process."""
        return self._drivers is not None and run in self._drivers

    def check(self, request: requests.NewRun) -> bool:
        """Raise if a run could not start. Return whether an orchestrator would drive it."""
        if request.has_check_inputs and not request.agent.check:
            raise InvalidInput("--check-in needs --check")
        request.agent.check_consistent()
        self._check_priced(prices.with_own_prices(request.agent), request.driving)
        self._check_ceiling(request.agent)
        detach = self._needs_orchestrator(request.driving, request.agent)
        if detach and self._journal.count_submitted() >= MAX_SUBMITTED:
            raise Overloaded(f"{MAX_SUBMITTED:,} runs are queued already. Try later.")
        return detach

    def _check_ceiling(self, agent: Agent) -> None:
        """Raise a `denied` failure if an agent or its team asks for more than the tenant may."""
        self._backend.ledger.check_image(agent.policy.image)
        tenant = self._backend.ledger.tenant()
        for member in (agent, *agent.team.values()):
            tenant.limited(member.policy)

    def _check_priced(self, agent: Agent, driving: requests.Driving) -> None:
        """Raise `InvalidInput` if a run's cost has a cap, and a model of its has no known price."""
        has_quota = self._backend.ledger.tenant().max_spending is not None
        if not (agent.budgets.max_cost or driving.shared_budget or has_quota):
            return
        cap = "the tenant's --max-spending" if has_quota else "--max-cost"
        for member in (agent, *agent.team.values()):
            prices.check_priced(member.model, member.extra_fields, agent.prices, cap)

    def _changed_agent(
        self, agent: Agent, request: requests.ResumeRun | requests.ForkRun
    ) -> Agent | None:
        """Return a run's agent with a request's changes, or None if the request has none.

        Raises `InvalidInput` if a cap on its cost could not be kept.
        """
        changed = agent.with_changes(request.changes) if request.changes.given() else None
        # The prices that the run began with stay, unless there are new ones or another model.
        if changed and (prices.from_settings() or changed.model != agent.model):
            changed = prices.with_own_prices(changed)
        self._check_priced(changed or agent, request.driving)
        return changed

    def reserve(self, request: requests.NewRun) -> str | None:
        """Make a new run's sandbox, so that inputs can be uploaded to it before `start`.

        Return the run's id, or None if a run with the chosen id exists.
        """
        driving = request.driving.replace(detach=self.check(request))
        backend = self._backend
        backend.ensure_ready_for_work()
        run = request.id or lifecycle.new_run_id()
        with contextlib.ExitStack() as lock:
            if request.id:
                lock.enter_context(self._lock_id(run))
                while self._leftovers.is_reserved_by_another(run):
                    time.sleep(_RESERVER_POLL_SECONDS)
                if self._journal.exists(run):
                    return None
                self._clear_way_for(run)
            policy = request.agent.policy
            first_content.create(
                backend, run, "run", self._user, policy, request.first_content, request.keeping
            )
            self._leftovers.reserve(run, request.replace(driving=driving), lock.pop_all())
        return run

    def _lock_id(self, run: str) -> contextlib.AbstractContextManager[object]:
        """Return the lock under which only one client at a time starts or takes up a chosen id."""
        return self._backend.lock(f"run-{run}", f"waiting for {run}")

    def _clear_way_for(self, run: str) -> None:
        """Remove the sandbox that a crash may have left under the id of a run that never started.

        Raises `InvalidInput` if a sandbox that is not a run's has that name.
        """
        record = self._backend.sandboxes.find(run)
        if record and record.kind != "run":
            raise InvalidInput(f"a sandbox is called {run}; choose another id")
        if record:
            self._backend.ledger.remove(run)

    def start(self, run: str, request: requests.RunInputs) -> Started:
        """Begin a run that `reserve` has prepared, with the inputs that were uploaded for it."""
        new = self._leftovers.reservation(run)
        if not new:
            raise InvalidInput(f"the run {run} was not reserved")
        files = FileService(self._backend, self._user)
        setup = RunSetup(
            task=new.task,
            agent=prices.with_own_prices(new.agent),
            inputs=files.input_calls(run, request.inputs),
            check_inputs=files.input_calls(run, request.check_inputs),
            warm=new.driving.warm,
            shared_budget=new.driving.shared_budget,
            terminal=new.driving.terminal if new.agent.program else None,
            trace=tracing.current_traceparent(),
        )
        is_id_chosen = bool(new.id) and not new.is_id_generated
        origin = RunOrigin(self._user, new.place, is_id_chosen)
        owned = lifecycle.create(self._backend, run, setup, origin, new.is_task_a_title)
        started = self._launch(owned, new.driving.detach)
        self._leftovers.forget(run)
        return started

    def resume(self, run: str, request: requests.ResumeRun) -> Started:
        """Go on with a run. One that is going on gets the message, and refuses any other change."""
        setup = self._journal.setup(run)
        if request.expected_task not in (None, setup.task):
            raise InvalidInput(f"the run {run} has another task; remove it, or choose another id")
        agent = self._changed_agent(setup.agent, request)
        self._journal.mark_used(run, self._user)
        if not request.only_if_cut_short:
            return self._resume(run, request, setup.agent, agent)
        with self._lock_id(run):
            info = lifecycle.require(self._backend, run)
            if self._is_cut_short(info):
                return self._resume(run, request, setup.agent, agent)
            return Started(run, info["events"])

    def _is_cut_short(self, info: RunInfo) -> bool:
        """Return whether a crash, Ctrl-C or an outage has stopped a run before its own end."""
        run = info["id"]
        if end := self._state(run).end:
            return was_cut_short(end)
        if info["detached"] or self._journal.has_live_owner(run):
            return False
        return not self._state(run).end  # It may have ended while its owner was waited for.

    def _resume(
        self, run: str, request: requests.ResumeRun, agent_so_far: Agent, agent: Agent | None
    ) -> Started:
        """Take a run up, unless it needs nothing but to be followed or to be sent the message.

        `agent` is the run's agent with the request's changes, or None if there are none.
        """
        backend = self._backend
        info = lifecycle.require(backend, run)
        as_it_is = Started(run, info["events"])
        goes_on_by_itself = info["owned"] and info["detached"]
        is_over = info["status"] == "done" and not request.driving.terminal
        if not agent and not request.message and (is_over or goes_on_by_itself):
            return as_it_is
        is_only_a_message = not agent and info["status"] in ACTIVE
        if request.message and is_only_a_message and self._post_if_driven(run, request.message):
            backend.report("the run is going on, and gets the message with its next results")
            return as_it_is
        detach = self._needs_orchestrator(request.driving, agent_so_far)
        if agent and not info["owned"]:  # With an owner, the claim below refuses.
            backend.ensure_worker()
            lifecycle.allow_hosts(backend, run, agent)
        lease = lifecycle.claim(backend, run)
        lifecycle.set_driving(backend, lease, request.driving)
        fresh = False if request.keeps_budgets else None
        owned = lifecycle.reopen(backend, lease, request.message, agent, fresh)
        return self._launch(owned, detach)

    def _post_if_driven(self, run: str, message: str) -> bool:
        """Leave a message for a run's loop, and return whether a loop was there to accept it.

        If the loop is ending, wait to see whether it goes on.
        """
        if self.send(run, requests.NewMessage(message=message)):
            return True
        while self._journal.has_live_owner(run):
            if self._journal.post(run, message):
                return True
        return False

    def fork(self, run: str, request: requests.ForkRun) -> Started:
        """Start a new run from the conversation and the files after one of a run's turns."""
        backend = self._backend
        of_source = self._journal.setup(run).agent
        agent = self._changed_agent(of_source, request)
        state = lifecycle.state_at(backend, run, request.turn)
        detach = self._needs_orchestrator(request.driving, of_source)
        origin = RunOrigin(self._user, self._journal.origin(run).place)
        lease = lifecycle.fork(backend, run, state, agent, origin)
        backend.sandboxes.change_keeping(backend.sandboxes.get(lease.run), request.keeping)
        lifecycle.set_driving(backend, lease, request.driving)
        owned = lifecycle.reopen(backend, lease, request.message, agent, fresh=True)
        return self._launch(owned, detach)

    def _needs_orchestrator(self, driving: requests.Driving, agent: Agent) -> bool:
        """Return whether an orchestrator is to drive a run. Raises `Failure` if nobody could.

        An orchestrator must drive it if this process cannot ask the model.
        """
        detach = driving.detach or self._drivers is None
        makers = agent.program.makers if agent.program else ("anthropic",)
        has_sdk_client = self._drivers is not None and self._drivers.sdk_client
        if not detach and has_sdk_client and "anthropic" in makers:
            return False
        if any(map(has_model_key, makers)):
            if detach:
                self._backend.ensure_orchestrator()
            return detach
        if self._journal.orchestrators() or (driving.detach and not self._backend.is_local):
            return True
        if self._drivers is None:
            raise Failure(
                "The service cannot drive runs. Its operator must start an orchestrator, or give "
                "`fumehood serve` a model key."
            )
        raise Failure(missing_key(*makers))

    def _launch(self, owned: OwnedRun, detach: bool) -> Started:
        """Drive a run that this process owns, or with `detach` queue it for an orchestrator."""
        started = Started(owned.id, owned.state.count)
        if detach or self._drivers is None:
            owned.lease.hand_over()
            owned.let_go()
        else:
            self._drivers.start(owned)
        return started

    def find(self, run: str) -> RunInfo | None:
        """Return a run's row in `fumehood ps`, or None if there is no run of that id."""
        return self._journal.info(run)

    def query(self, request: requests.RunQuery) -> list[RunInfo]:
        """Return the rows of runs, the newest first."""
        self._backend.ledger.expire()
        if request.below is None:
            matches = request.matches if request.has_filters else None
            rows = self._journal.rows(request.after, matches)
        else:
            below = (run for run in self._journal.ids() if run.startswith(f"{request.below}."))
            rows = filter(None, map(self._journal.info, below))
        # A run may have changed since its outline was read, so its row is tested too.
        return list(itertools.islice(filter(request.matches, rows), request.limit or None))

    def awaiting(self, limit: int) -> list[RunInfo]:
        """Return the rows of up to `limit` runs that wait for approval, the longest wait first."""
        return self._journal.awaiting(limit)

    def offshoots(self, run: str) -> list[RunInfo]:
        """Return the rows of a run's own children, and then those of its forks."""
        children = _own_children(run, self._journal.children_named(run))
        return [*filter(None, map(self._journal.info, children)), *self._journal.forks(run)]

    def events_between(self, run: str, start: int, end: int) -> list[Event]:
        """Return a slice of a run's journal."""
        self._journal.check_version(run)
        return self._journal.events(run, start, end)

    def describe(self, run: str, turn: int | None = None) -> RunDetails:
        """Return what a run's journal adds up to, now or after one of its turns."""
        setup = self._journal.setup(run)
        state = self._state(run) if turn is None else lifecycle.state_at(self._backend, run, turn)
        return RunDetails(
            task=setup.task,
            place=self._journal.origin(run).place,
            answer=state.answer,
            is_finished=state.finished,
            has_started=state.system is not None,
            end=state.end,
            check=state.check,
            totals=state.totals(),
            usage=dict(state.usage),
            open_calls=[OpenCall(use.name, use.input) for use in state.open_uses],
            last_message=state.marks[-1].text if state.marks else None,
            children=list(filter(self._journal.exists, _own_children(run, state.children))),
            checkpoint=state.checkpoint,
            undo_checkpoint=state.marks[-1].attributes["checkpoint"] if state.marks else None,
            redo_checkpoint=state.undos[-1].attributes["checkpoint"] if state.undos else None,
            seconds=round(state.total.seconds, 3),
            image=state.image,
            check_command=setup.agent.check,
            has_hidden_tests=bool(setup.check_inputs),
            program=setup.agent.program.title if setup.agent.program else None,
            has_terminal=bool(setup.terminal),
        )

    def transcript(self, run: str) -> Transcript:
        """Return a run's conversation as plain messages."""
        self._journal.check_version(run)
        return transcript_of(self._journal.events(run))

    def grade(self, run: str, request: requests.GradeRun) -> CheckResult:
        """Run the check of a run that is at rest again, and return its result."""
        self._journal.check_version(run)
        hidden_tests = FileService(self._backend, self._user).input_calls(run, request.check_inputs)
        return lifecycle.grade_again(self._backend, run, request.changes, hidden_tests)

    def _state(self, run: str) -> RunState:
        """Return a run's state after all of its events."""
        self._journal.check_version(run)
        return RunState(self._journal.events(run))

    def events(
        self, run: str, follow: bool, stop: Callable[[], bool] = lambda: False
    ) -> Iterator[Event | LiveEvent]:
        """Yield a run's events. With `follow`, go on until the run rests or `stop` returns true."""
        if follow:
            yield from self.follower(run).events(stop)
        else:
            self._journal.check_version(run)
            yield from self._journal.events(run)

    def follower(self, run: str, start: int = 0) -> Follower:
        """Return a reader of a run's events as they happen, from the index `start` on."""
        self._journal.check_version(run)
        return Follower(self._backend, run, lambda: self._is_driven_here(run), start)

    def send(self, run: str, request: requests.NewMessage) -> bool:
        """Leave a message for a run. Return False, and leave none, if the run is not going on."""
        info = lifecycle.require(self._backend, run)
        if not (self._is_driven_here(run) or info["detached"] or self._journal.has_live_owner(run)):
            return False
        self._journal.mark_used(run, self._user)
        return self._journal.post(run, request.message)

    def undo(self, run: str) -> str:
        """Take back the last message, with all that followed it. Return that message."""
        self._journal.check_version(run)
        self._journal.mark_used(run, self._user)
        return lifecycle.undo(self._backend, run)

    def redo(self, run: str) -> str:
        """Take back the last undo. Return the message that it had taken back."""
        self._journal.check_version(run)
        self._journal.mark_used(run, self._user)
        return lifecycle.redo(self._backend, run)

    def add_note(self, run: str, request: requests.NewMessage) -> None:
        """Leave text that the model gets with its next results or message. It prompts no turn."""
        lifecycle.require(self._backend, run)
        self._journal.post(run, request.message, is_note=True)

    def allow(self, run: str, request: requests.AllowHosts) -> None:
        """Let a run that is at rest reach more hosts, and leave its model a note of that."""
        changes = AgentChanges.parse({"allow": request.hosts})
        agent = self._journal.setup(run).agent.with_changes(changes)
        lifecycle.allow_while_resting(self._backend, run, agent)

    def decide(self, run: str, request: requests.Decide) -> DecidedCall:
        """Approve or deny the call that waits. The first answer counts."""
        use = self._state(run).awaiting
        if not use or request.call not in (None, use.call):
            which = f"call {request.call}" if request.call else "call"
            raise InvalidInput(f"the run {run} has no {which} that waits for approval")
        if request.fingerprint not in (None, fingerprint_of(use.name, use.input)):
            raise InvalidInput("another call waits now than the one that you saw; read it first")
        verdict = Verdict(approved=request.approved, reason=request.reason, by=self._user)
        if self._journal.decide(run, use.call, verdict)["approved"] != request.approved:
            other = "denied" if request.approved else "approved"
            raise InvalidInput(f"the call {use.call} was already {other}")
        if lifecycle.require(self._backend, run)["status"] == "queued":
            lifecycle.wake_orchestrator(self._backend)
        return DecidedCall(
            run=run, call=use.call, tool=use.name, input=use.input, approved=request.approved
        )

    def stop(self, run: str, how: Literal["interrupt", "cancel"]) -> None:
        """End a run and its calls, and wait for that.

        A service that drives runs itself interrupts only those.
        """
        if how == "interrupt" and self._drivers is not None:
            self._drivers.stop([run], "interrupted")
        else:
            lifecycle.require(self._backend, run)
            ending.cancel(self._backend, run, "cancelled" if how == "cancel" else "interrupted")

    def remove(self, run: str) -> None:
        """Delete a run, its sandbox and its children. One that is active is cancelled first."""
        lifecycle.require(self._backend, run)
        ending.cancel(self._backend, run)
        # A child goes before its parent, so that a crash here leaves none without one.
        for member in reversed(self.family(run)):
            ending.cancel(self._backend, member)
            self._backend.ledger.remove(ending.name_of_check_fork(member))
            self._backend.ledger.remove(member)
        self._backend.wake_worker_to_free_files()

    def family(self, run: str) -> list[str]:
        """Return a run's id, and then the ids of its descendants. Some may have only a sandbox."""
        members = [run]
        for child in _own_children(run, self._journal.children_named(run)):
            members += self.family(child)
        return members


def _own_children(run: str, named: list[str]) -> list[str]:
    """Return a run's own children, once each, out of those that its journal has `named`.

    A fork's journal also names the children of its source.
    """
    return [child for child in dict.fromkeys(named) if child.startswith(f"{run}.")]
