"""Begins, resumes, forks and undoes runs. Most steps give a run that the caller then owns."""

import contextlib
import itertools
import secrets
import time
from collections.abc import Iterator

from fumehood.orchestrator.agents.agent import Agent, CheckSettings
from fumehood.orchestrator.api import events
from fumehood.orchestrator.api.replies import RunInfo
from fumehood.orchestrator.api.requests import Driving
from fumehood.orchestrator.model.stopping import Stopped
from fumehood.orchestrator.runs import grading, model_text
from fumehood.orchestrator.runs.memory import notes
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.runs.run_state import RunState
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.run_lease import RunLease
from fumehood.orchestrator.service.backend.run_setup import (
    InputCalls,
    RunOrigin,
    RunSetup,
    lay_input_calls,
)
from fumehood.sandbox.config.settings import has_any_model_key
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.telemetry import tracing
from fumehood.tools.result import Failure, InvalidInput, Missing


def new_run_id() -> str:
    """Return a random id for a run."""
    return secrets.token_hex(5)


def require(backend: Backend, run: str) -> RunInfo:
    """Return a run's row in `fumehood ps`. Raises `InvalidInput` if the run was removed."""
    info = backend.runs.info(run)
    if not info:
        raise Missing(f"the run {run} was removed")
    return info


def wake_orchestrator(backend: Backend) -> bool:
    """Start the local orchestrator if there is a model key. Return whether any is running."""
    if has_any_model_key():
        backend.ensure_orchestrator(renew=False)
    return bool(backend.runs.orchestrators())


def create(
    backend: Backend, run: str, setup: RunSetup, origin: RunOrigin, is_task_a_title: bool = False
) -> OwnedRun:
    """Make a run whose sandbox exists, and queue the calls that put its inputs in place.

    The first event is the task, after the notes that earlier runs have left for it.
    """
    memory = setup.agent.remember
    preamble = notes.preamble(backend.memories, memory, setup.task) if memory else ""
    first = events.User(type="user", at=time.time(), text=preamble + setup.task)
    if is_task_a_title:
        first["is_typed"] = True
    backend.calls.submit(run, lay_input_calls(setup.inputs))
    return OwnedRun(backend, backend.runs.create(run, setup, origin, first=first))


def claim(backend: Backend, run: str) -> RunLease:
    """Take a run's lease, and wait for a dead owner's to lapse if need be.

    Raises `InvalidInput` if the run has a live owner.
    """
    backend.ensure_ready_for_work()
    deadline = time.monotonic() + backend.ledger.lease_seconds() + 1
    while not (lease := backend.runs.claim(run)):
        if time.monotonic() > deadline:
            raise InvalidInput(
                f"the run {run} is running, and has one owner at a time; follow it with "
                f"`fumehood logs -f {run}`, or cancel it"
            )
        time.sleep(0.1)
    return lease


def reopen(
    backend: Backend,
    lease: RunLease,
    message: str | None = None,
    agent: Agent | None = None,
    fresh: bool | None = None,
) -> OwnedRun:
    """Take up a run again, with a further message and a changed agent if they are given.

    With `fresh`, its budgets count anew. By default they do after a message or a spent budget.
    """
    new_hosts = _change_agent(backend, lease, agent) if agent else []
    run = OwnedRun(backend, lease)
    if fresh is None:
        was_stopped = run.state.end and run.state.end["status"] == "stopped"
        fresh = bool(message or was_stopped)
    if new_hosts:  # The system prompt cannot change, so the model hears of them from the user.
        message = f"{model_text.new_hosts_notice(new_hosts)}\n\n{message or ''}".strip()
    try:
        if run.state.owes_rewind:
            run.keep_alive()
            run.finish_rewind()
        run.write(events.Resumed(type="resumed", fresh=fresh))
        if message:
            run.read_mail(wakes=True)
            checkpoint = backend.sandboxes.get(run.id).head
            run.write(events.User(type="user", text=message, checkpoint=checkpoint))
    except BaseException:
        run.let_go()
        raise
    return run


def _change_agent(backend: Backend, lease: RunLease, agent: Agent) -> list[str]:
    """Store a run's changed agent, and return the hosts that it may newly reach."""
    setup = backend.runs.setup(lease.run)
    new_hosts = [host for host in agent.policy.allow if host not in setup.agent.policy.allow]
    if new_hosts:
        allow_hosts(backend, lease.run, agent)  # As a rule, the sandbox has them already.
    lease.set_setup(setup.replace(agent=agent))
    return new_hosts


def set_driving(backend: Backend, lease: RunLease, driving: Driving) -> None:
    """Store how a run is to be driven, until it next comes to rest."""
    setup = backend.runs.setup(lease.run)
    terminal = driving.terminal if setup.agent.program else None
    changed = setup.replace(
        warm=driving.warm, shared_budget=driving.shared_budget, terminal=terminal
    )
    if changed != setup:
        lease.set_setup(changed)


def undo(backend: Backend, run_id: str) -> str:
    """Take back the user's last message, with all that followed it and the changes to files.

    Returns the message. Raises `InvalidInput` if there is none, or if the run is running.
    """
    state = RunState(backend.runs.events(run_id))
    if not state.marks or state.system is None:
        raise InvalidInput("there is no message to take back")
    with _moving_in_history(backend, run_id) as (run, left):
        # A waiting note about synced files is journaled first, so that it is undone with them.
        run.read_mail(wakes=True)
        mark = run.state.marks[-1]
        run.write(events.Undo(type="undo", checkpoint=mark.attributes["checkpoint"], left=left))
    return mark.text


def redo(backend: Backend, run_id: str) -> str:
    """Take back the last undo, of the conversation and of the files. Return the message it undid.

    Raises `InvalidInput` if the run has gone on since, or is running.
    """
    if not RunState(backend.runs.events(run_id)).undos:
        raise InvalidInput("there is no undo to take back")
    with _moving_in_history(backend, run_id) as (run, left):
        run.read_mail(wakes=True)
        if not run.state.undos:
            raise InvalidInput("the run has gone on since its last undo")
        point = run.state.undos[-1]
        run.write(events.Redo(type="redo", checkpoint=point.attributes["checkpoint"], left=left))
    return point.undone.text


@contextlib.contextmanager
def _moving_in_history(backend: Backend, run_id: str) -> Iterator[tuple[OwnedRun, int]]:
    """Own a run for a block that journals an undo or a redo, and then have its files follow.

    The block gets the run, and a checkpoint with all that has been written up to now.
    """
    run = OwnedRun(backend, claim(backend, run_id))
    run.keep_alive()
    try:
        # A driver that died may have left calls behind.
        if open_calls := backend.calls.unanswered(run_id):
            backend.calls.cancel(open_calls)
        run.finish_rewind()
        yield run, backend.sandboxes.save(run_id).head
        run.finish_rewind()
        run.write(events.End(type="end", status="done", reason="", exit_code=0))
    finally:
        run.let_go()


def allow_while_resting(backend: Backend, run: str, agent: Agent) -> None:
    """Give a run that nobody drives the hosts of its changed agent, and leave its model a note."""
    owned = OwnedRun(backend, claim(backend, run))
    owned.keep_alive()
    try:
        if new_hosts := _change_agent(backend, owned.lease, agent):
            backend.runs.post(run, model_text.new_hosts_notice(new_hosts), is_note=True)
    finally:
        owned.let_go()


def allow_hosts(backend: Backend, run: str, agent: Agent) -> None:
    """Give a run's sandbox the hosts of its changed agent. Raises `Failure` if that is denied."""
    if agent.policy.allow:
        record = backend.sandboxes.get(run)
        backend.sandboxes.change_policy(record, Policy(allow=agent.policy.allow))


def state_at(backend: Backend, run: str, turn: int | None) -> RunState:
    """Return the state that a run had once the calls of a turn were all answered.

    Turn 0 is the run's start. None is its last finished turn, after any undo. Raises `InvalidInput`
    if the run has no such finished turn.
    """
    journal = backend.runs.events(run)
    finished_turns = RunState(journal).finished_turns
    fewest_events = 0
    if turn is None:
        undos = (
            count for count, event in enumerate(journal, 1) if event["type"] in ("undo", "redo")
        )
        fewest_events = max(undos, default=0)
    wanted = finished_turns if turn is None else turn
    state = RunState()
    for event in journal:
        state.apply(event)
        is_between_turns = state.system is not None and not state.uses
        if is_between_turns and state.turns == wanted and state.count >= fewest_events:
            _apply_later_save(state, journal)
            return state
    raise InvalidInput(
        f"the run {run} has no finished turn {turn or 0}; choose from 0 to {finished_turns}"
    )


def _apply_later_save(state: RunState, journal: list[events.Event]) -> None:
    """Apply the saves that follow a turn of someone else's agent, which have all of that turn."""
    for event in itertools.islice(journal, state.count, None):
        is_save = event["type"] == "saved" and not event.get("is_before_tests")
        if not state.has_program or not (is_save or event["type"] == "spent"):
            return
        state.apply(event)


def grade_again(
    backend: Backend, run_id: str, changes: CheckSettings, hidden_tests: InputCalls
) -> events.CheckResult:
    """Check a run that is at rest, with a changed check or other hidden tests if those are given.

    The run keeps them. Raises `InvalidInput` if it has no check, never started, or is running.
    """
    setup = backend.runs.setup(run_id)
    agent = setup.agent.replace(**changes.given())
    if not agent.check:
        raise InvalidInput(f"the run {run_id} has no check; give one with --check COMMAND")
    if RunState(backend.runs.events(run_id)).system is None:
        raise InvalidInput(f"the run {run_id} never started, so there is nothing to check")
    if agent.check_live and not backend.sandboxes.get(run_id).token:
        raise InvalidInput(
            f"the run {run_id} has a live check, and the processes that it would test have ended"
        )
    lease = claim(backend, run_id)
    lease.set_setup(setup.replace(agent=agent, check_inputs=hidden_tests or setup.check_inputs))
    run = OwnedRun(backend, lease)
    run.keep_alive()
    try:
        return grading.grade_again(run)
    except Stopped:
        raise Failure("The check was cancelled.", "cancelled") from None
    finally:
        run.let_go()


def fork(
    backend: Backend, source: str, state: RunState, agent: Agent | None, origin: RunOrigin
) -> RunLease:
    """Make a run with the conversation and the files that `source` had in a state.

    Its sandbox gets the hosts of `agent`, if that is given. Returns its lease, for `reopen`.
    """
    run = new_run_id()
    setup = backend.runs.setup(source).replace(trace=tracing.current_traceparent())
    backend.ensure_ready_for_work()
    backend.sandboxes.fork(source, run, "run", origin.creator, state.checkpoint)
    if agent:
        with backend.sandboxes.removed_on_failure(run):
            allow_hosts(backend, run, agent)
    return backend.runs.fork(run, setup, origin, source=source, count=state.count)
