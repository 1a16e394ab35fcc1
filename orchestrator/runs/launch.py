"""Begins, resumes, forks and cancels runs: whatever takes a run's lease outside an orchestrator."""

from __future__ import annotations

import json
import secrets
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fumehood.orchestrator.box import Sandbox
from fumehood.orchestrator.local import has_model_key
from fumehood.orchestrator.runs import memory
from fumehood.orchestrator.runs.agent import Agent
from fumehood.orchestrator.runs.ending import Ending, end
from fumehood.orchestrator.runs.handle import Run
from fumehood.orchestrator.runs.journal import ACTIVE, LEASE_SECONDS, Lease
from fumehood.orchestrator.runs.record import Record
from fumehood.orchestrator.runs.state import State
from fumehood.tools.result import Failure, InvalidInput, Json
from fumehood.tools.text import encodable

if TYPE_CHECKING:
    from fumehood.orchestrator.client import Client

MAX_TASK = 1_000_000
NO_KEY = "There is no model key. Set ANTHROPIC_API_KEY, or try `fumehood demo`, which needs none."


def new_run_id() -> str:
    return secrets.token_hex(5)


def check_text(text: Any, what: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput(f"the {what} must be text that is not empty")
    if len(text) > MAX_TASK:
        raise InvalidInput(
            f"the {what} is over the limit of {MAX_TASK:,} characters; pass data with --in"
        )
    return encodable(text)


def begin(client: Client, task: str, options: Json, detach: bool) -> Run:
    inputs, with_secrets = options.pop("inputs", ()), options.pop("in_secrets", False)
    defaults = options.pop("defaults", None)
    task, agent = check_text(task, "task"), Agent.parse(options, defaults)
    detach = _choose_driver(client, detach)
    return _go(client, create(client, new_run_id(), task, agent, inputs, with_secrets), detach)


def create(
    client: Client, run: str, task: str, agent: Agent, inputs: Any = (), with_secrets: bool = False
) -> Record:
    """A new run, owned by the caller. Its inputs wait in the queue for a worker."""
    from fumehood.orchestrator.project import intake

    box = client.create_box(run, "run", agent.policy)
    try:
        tickets = intake.upload(box, inputs, with_secrets)
        notes = memory.recall(client.ledger.db, agent.remember) if agent.remember else ""
        client.dispatcher.submit(run, tickets, durable=True)
        chunks = {ticket.id: ticket.request["stdin"] for ticket in tickets}
        setup = {"task": task, "agent": agent.to_json(), "inputs": chunks}
        first = {"type": "user", "at": time.time(), "text": notes + task}
        return Record(client.journal.create(run, task[:500], setup, first=first))
    except BaseException:
        box.remove()
        raise


def _choose_driver(client: Client, detach: bool) -> bool:
    """Whether an orchestrator is to drive the run. One must, if this process has no key."""
    if has_model_key():
        if detach and client.local:
            client.local.start("orchestrator")
        return detach
    if client.journal.orchestrators() or (detach and not client.local):
        return True
    raise Failure(NO_KEY)


def _go(client: Client, record: Record, detach: bool) -> Run:
    run = Run(client, record.id)
    run.first_new = record.state.count
    if detach:
        record.lease.op("hand_over")
    else:
        run.drive(record)
    return run


def claim(client: Client, run: str) -> Lease | None:
    """The lease, if it is free or its owner is dead."""
    deadline = time.monotonic() + LEASE_SECONDS + 1
    while not (lease := client.journal.claim(run)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return lease


def reopen(
    lease: Lease, message: str | None = None, agent: Agent | None = None, fresh: bool | None = None
) -> Record:
    """Take up a run again. Its budgets count anew, unless it only crashed or was interrupted."""
    if agent:
        setup = lease.journal.setup(lease.run) | {"agent": agent.to_json()}
        lease.op("set", "setup", json.dumps(setup))
    record = Record(lease)
    last = record.state.end or {}
    if fresh is None:
        fresh = bool(message) or last.get("status") == "stopped"
    record.write("resumed", fresh=fresh)
    if message:
        record.write("user", text=message)
    return record


def resume(run: Run, message: str | None, detach: bool, changes: Json) -> Run:
    client, info = run.client, run.info()
    message = None if message is None else check_text(message, "message")
    agent = _changed(client, run.id, changes)
    idle_wish = message is None and agent is None
    if idle_wish and (info["status"] == "done" or (info["owned"] and info["detached"])):
        run.first_new = info["events"]
        return run  # there is nothing to do but follow it
    detach = _choose_driver(client, detach)
    client.need_worker()
    if not (lease := claim(client, run.id)):
        raise InvalidInput(
            f"the run {run.id} is running, and has one owner at a time; follow it with "
            f"`fumehood logs -f {run.id}`, or cancel it"
        )
    return _go(client, reopen(lease, message, agent), detach)


def _changed(client: Client, run: str, changes: Json) -> Agent | None:
    if not (changes := {key: value for key, value in changes.items() if value is not None}):
        return None
    agent = Agent.from_json(client.journal.setup(run)["agent"])
    agent = replace(agent, model=changes.pop("model", agent.model))
    agent = replace(agent, budgets=agent.budgets.changed(changes))
    agent.check_cap(agent.budgets.max_cost)
    return agent


def state_at(run: Run, turn: int) -> State:
    """A run's state once a turn's calls were answered. Turn 0 is its start."""
    state = State()
    for event in run.client.journal.events(run.id):
        state.apply(event)
        if state.system is not None and state.turns == turn and not state.uses:
            return state
    whole = state.finished_turns
    raise InvalidInput(f"the run {run.id} has no finished turn {turn}; choose from 0 to {whole}")


def fork(run: Run, turn: int | None, message: str | None, detach: bool, changes: Json) -> Run:
    client = run.client
    message = None if message is None else check_text(message, "message")
    state = state_at(run, run.state().finished_turns if turn is None else turn)
    agent, setup = _changed(client, run.id, changes), client.journal.setup(run.id)
    detach = _choose_driver(client, detach)
    copy = client.find_sandbox(run.id).fork(state.checkpoint, new_run_id(), "run")
    lease = client.journal.create(copy.name, setup["task"][:500], setup, run.id, state.count)
    return _go(client, reopen(lease, message, agent, fresh=True), detach)


def cancel(run: Run) -> None:
    """Ask the owner to stop. A run without one is ended from here."""
    client = run.client
    while (info := run.info())["status"] in (*ACTIVE, "crashed"):
        client.journal.op("cancel", run.id)
        if not info["owned"] and (lease := client.journal.claim(run.id)):
            lease.keep_alive(lambda: False)
            try:
                ending = Ending("cancelled", "The run was cancelled.", 130)
                end(Record(lease), Sandbox(client.dispatcher, run.id), ending)
            finally:
                lease.over.set()
        time.sleep(0.05)


def wake_orchestrator(client: Client) -> bool:
    """Whether some orchestrator will take a queued run."""
    if client.local and has_model_key():
        client.local.start("orchestrator", renew=False)
    return bool(client.journal.orchestrators())
