"""How a run comes to rest: no call is left running and no container stays."""

import threading
import time

from fumehood.orchestrator.agents import loop_tools, team
from fumehood.orchestrator.api.events import End, EndStatus
from fumehood.orchestrator.project.diff import merge_sandboxes
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.runs.run_state import State
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.journal import ACTIVE
from fumehood.tools.result import Error, Result
from fumehood.tools.text import clip, one_line, printable

_PARK_SECONDS = 20


class Ending(Exception):
    """Why a run ends. Raised from anywhere in the loop."""

    def __init__(self, status: EndStatus, reason: str, exit_code: int) -> None:
        self.status, self.reason, self.exit_code = status, reason, exit_code


def stopped(run: OwnedRun) -> Ending | None:
    """The ending for a stop that was asked for, or None if another owner goes on."""
    match run.stop.reason:
        case "time":
            limit = run.agent.budgets.max_time
            return Ending("stopped", f"The budget ran out: --max-time {limit:g}s.", 3)
        case "interrupted" | "cancelled" as reason:
            return Ending(reason, f"The run was {reason}.", 130)
    run.lease.hand_over(queued=not team.parent_of(run.id))  # a child goes on with its parent
    return None


def end(run: OwnedRun, ending: Ending) -> None:
    """End every call of the run, park its sandbox, and journal the end. Raises `Deposed`."""
    calls = run.backend.calls
    run.lease.close_mail(unless_waiting=False)
    # An earlier owner may have sent calls that this one never waited for.
    children = _end_children(run)
    uses = [use for use in run.state.open_uses if use.call in children or calls.knows(use.call)]
    check = [run.check_call] if calls.knows(run.check_call) else []
    ids = list(dict.fromkeys([*calls.unanswered(run.id), *(use.call for use in uses), *check]))
    ids = [call for call in ids if call not in children]
    results = children | dict(zip(ids, calls.cancel(ids), strict=True))
    for use in uses:
        run.write_result(use.call, use.name, results[use.call])
    if check:
        run.write_check(results[run.check_call])
    # Parking is a courtesy: an idle sandbox is parked anyway, so it must not hold up the end.
    impatient = threading.Event()
    timer = threading.Timer(_PARK_SECONDS, impatient.set)
    timer.start()
    try:
        if not run.setup.get("warm"):
            run.backend.sandboxes.park(run.id, impatient, spares_visits=True)
    finally:
        timer.cancel()
    calls.forget()
    run.write(
        End(type="end", status=ending.status, reason=ending.reason, exit_code=ending.exit_code)
    )


def _end_children(run: OwnedRun) -> dict[str, Result]:
    """By the calls that they were to answer."""
    results = {}
    for call, child in list(run.state.awaited.items()):
        if child.startswith(f"{run.id}."):  # a fork's journal may name another run's
            cancel(run.backend, child)
            state = run.count_child(child)
            if call:
                results[call] = child_answer(run, child, state)
    return results


def child_answer(run: OwnedRun, child: str, state: State | None) -> Result:
    """The result of the call that started a sub-agent, which has ended in this state."""
    if not state or not (end := state.end):
        return Result.failed("cancelled", f"The sub-agent {child} was removed before it answered.")
    files = merge_sandboxes.summary(run.backend, child) if state.system is not None else []
    note = f"The sub-agent {child} changed no file, unless git ignores it."
    if files != []:
        listed = f": {one_line(', '.join(files), 1000)}" if files else ", if it has any"
        note = f'To get its changes, call {loop_tools.TAKE} with run "{child}"{listed}.'
    text = clip(printable(state.answer).strip(), run.agent.tools.max_output - 2000)
    seconds = round(state.spent.seconds, 2)
    if end["status"] == "done":
        return Result(f"{text}\n[{note}]", seconds=seconds)
    why = one_line(f"The sub-agent did not finish. {end['reason']}", 600)
    error = Error("cancelled" if end["exit_code"] == 130 else "tool_failed", why)
    return Result(f"{text}\n[{why}]\n[{note}]".lstrip(), None, error, seconds=seconds)


def cancel(backend: Backend, run: str) -> None:
    """Ask the owner to stop, and wait for the end. A run without one is ended from here."""
    while (info := backend.runs.info(run)) and info["status"] in (*ACTIVE, "crashed"):
        backend.runs.cancel(run)
        if not info["owned"] and (lease := backend.runs.claim(run)):
            owned = OwnedRun(backend, lease)
            owned.keep_alive()
            try:
                end(owned, Ending("cancelled", "The run was cancelled.", 130))
            finally:
                owned.let_go()
        time.sleep(0.05)
