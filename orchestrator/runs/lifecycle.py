"""Begins, resumes, forks and cancels runs. Each step gives a run that the caller then owns."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from fumehood.orchestrator.agents.agent import Agent
from fumehood.orchestrator.api import events
from fumehood.orchestrator.project.copy_in import intake, provision
from fumehood.orchestrator.project.copy_in.secret_files import Secrets
from fumehood.orchestrator.runs import model_text
from fumehood.orchestrator.runs.memory import notes
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.runs.run_state import State
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.journal import LEASE_SECONDS, RunLease, Setup
from fumehood.sandbox.config.settings import NO_KEY, has_model_key
from fumehood.sandbox.telemetry import tracing
from fumehood.tools.result import Failure, InvalidInput, Json
from fumehood.tools.text import encodable

MAX_TASK = 1_000_000


def new_run_id() -> str:
    return secrets.token_hex(5)


def check_text(text: Any, what: str) -> str:
    """A task or a message, as the API takes it. Raises `InvalidInput`."""
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput(f"the {what} must be text that is not empty")
    if len(text) > MAX_TASK:
        raise InvalidInput(
            f"the {what} is over the limit of {MAX_TASK:,} characters; pass data with --in"
        )
    return encodable(text)


def needs_orchestrator(backend: Backend, detach: bool, has_client: bool = False) -> bool:
    """Whether an orchestrator is to drive a run. One must, if this process cannot ask the model."""
    if has_client and not detach:
        return False
    if has_model_key():
        if detach:
            backend.need_orchestrator()
        return detach
    if backend.runs.orchestrators() or (detach and not backend.is_local):
        return True
    raise Failure(NO_KEY)


def wake_orchestrator(backend: Backend) -> bool:
    """Whether some orchestrator will take a queued run."""
    if has_model_key():
        backend.need_orchestrator(renew=False)
    return bool(backend.runs.orchestrators())


def create(
    backend: Backend,
    run: str,
    task: str,
    agent: Agent,
    inputs: Sequence[str] = (),
    with_secrets: Secrets = False,
    source: str | None = None,
    check_inputs: Sequence[str] = (),
    warm: bool = False,
    detach: bool = False,
) -> OwnedRun:
    """A new run. Its inputs are stored, and the calls that put them in place are queued.

    With `detach`, this never waits for the run's container.
    """
    if check_inputs and not agent.check:
        raise InvalidInput("--check-in needs --check")
    backend.need_space()
    backend.need_worker()
    with provision.removed_on_failure(backend, run):
        stored = provision.provide(
            backend, run, "run", agent.policy, inputs, with_secrets, source, may_fill=not detach
        )
        first = opening(backend, agent, task)
        backend.calls.submit(run, intake.calls(stored))
        setup = Setup(task=task, agent=agent.to_json(), inputs=stored, warm=warm)
        setup["trace"] = tracing.current()
        if check_inputs:
            setup["check_inputs"] = intake.upload(backend, run, check_inputs, with_secrets)
        return OwnedRun(backend, backend.runs.create(run, setup, first=first))


def opening(backend: Backend, agent: Agent, task: str) -> events.User:
    """A run's first event: its task, after what earlier runs have left for it."""
    preamble = notes.preamble(backend.memories, agent.remember, task) if agent.remember else ""
    return events.User(type="user", at=time.time(), text=preamble + task)


def claim(backend: Backend, run: str) -> RunLease:
    """A run's lease, once a dead owner's has lapsed. Raises `InvalidInput` if its owner lives."""
    backend.need_space()
    backend.need_worker()
    deadline = time.monotonic() + LEASE_SECONDS + 1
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
    """Take up a run again. Its budgets count anew, unless it only crashed or was interrupted."""
    hosts: list[str] = []
    if agent:
        setup = backend.runs.setup(lease.run)
        had = setup["agent"]["policy"].get("allow", ())
        hosts = [host for host in agent.policy.get("allow", ()) if host not in had]
        if hosts:
            allow(backend, lease.run, agent)  # as a rule it has them already
        lease.set_setup({**setup, "agent": agent.to_json()})
    run = OwnedRun(backend, lease)
    if fresh is None:
        fresh = bool(message or (run.state.end and run.state.end["status"] == "stopped"))
    if run.state.owes_rewind:
        run.keep_alive()
        run.finish_undo()
    run.write(events.Resumed(type="resumed", fresh=fresh))
    if hosts:  # the system prompt cannot change, so the model hears of it from the user
        message = f"{model_text.now_allowed(hosts)}\n\n{message or ''}".strip()
    if message:
        run.read_mail(wakes=True)
        head = backend.sandboxes.get(run.id).head
        run.write(events.User(type="user", text=message, checkpoint=head))
    return run


def set_warm(backend: Backend, lease: RunLease, warm: bool) -> None:
    """Say whether the sandbox is to stay open when the run next comes to rest."""
    if (setup := backend.runs.setup(lease.run)).get("warm", False) != warm:
        lease.set_setup({**setup, "warm": warm})


def undo(backend: Backend, run_id: str) -> str:
    """Take back the last message, and return it. Raises `InvalidInput` if there is none."""
    state = State(backend.runs.events(run_id))
    if not state.marks or state.system is None:
        raise InvalidInput("there is no message to take back")
    run = OwnedRun(backend, claim(backend, run_id))
    run.keep_alive()
    try:
        if open_calls := backend.calls.unanswered(run_id):  # of a driver that died
            backend.calls.cancel(open_calls)
        run.read_mail(wakes=True)  # word of a sync goes back with the files
        mark = run.state.marks[-1]
        run.write(events.Undo(type="undo", checkpoint=mark.kept["checkpoint"]))
        run.finish_undo()
        run.write(events.End(type="end", status="done", reason="", exit_code=0))
    finally:
        run.let_go()
    return mark.text


def allow(backend: Backend, run: str, agent: Agent | None) -> None:
    """Give a run's sandbox the hosts of its changed agent. Raises `Failure` if it is denied."""
    if agent and (hosts := agent.policy.get("allow")):
        backend.sandboxes.change_policy(backend.sandboxes.get(run), {"allow": tuple(hosts)})


def changed_agent(backend: Backend, run: str, changes: Json) -> Agent | None:
    """A run's agent with other budgets, model or hosts, or None if nothing is to change."""
    if all(value is None for value in changes.values()):
        return None
    return Agent.from_json(backend.runs.setup(run)["agent"]).changed(changes)


def state_at(backend: Backend, run: str, turn: int | None) -> State:
    """A run's state once a turn's calls were answered. Turn 0 is its start, and None its last."""
    journal, state = backend.runs.events(run), State()
    whole = State(journal).finished_turns
    undone = max((n for n, e in enumerate(journal, 1) if e["type"] == "undo"), default=0)
    for event in journal:
        state.apply(event)
        if (
            state.system is not None
            and (turn is not None or state.count >= undone)
            and not state.uses
            and state.turns == (whole if turn is None else turn)
        ):
            return state
    raise InvalidInput(f"the run {run} has no finished turn {turn or 0}; choose from 0 to {whole}")


def fork(
    backend: Backend, source: str, state: State, message: str | None, agent: Agent | None
) -> OwnedRun:
    """A new run with the conversation and the files that `source` had in that state."""
    run, setup = new_run_id(), backend.runs.setup(source)
    backend.need_space()
    backend.need_worker()
    backend.sandboxes.fork(source, run, "run", state.checkpoint)
    with provision.removed_on_failure(backend, run):
        allow(backend, run, agent)
    setup["trace"] = tracing.current()
    lease = backend.runs.fork(run, setup, source=source, count=state.count)
    return reopen(backend, lease, message, agent, fresh=True)
