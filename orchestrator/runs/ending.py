"""How a run comes to rest: no call is left running and no container stays."""

import contextlib
import hashlib
import threading
import time
from typing import Literal

from fumehood.orchestrator.agents import loop_tools, team
from fumehood.orchestrator.api.events import BudgetKind, End, EndStatus
from fumehood.orchestrator.api.exit_codes import INFRASTRUCTURE, INTERRUPTED, OUT_OF_BUDGET
from fumehood.orchestrator.api.replies import ACTIVE, Totals
from fumehood.orchestrator.project.diff import merge_sandboxes
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.runs.run_state import RunState
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.run_lease import RunLease
from fumehood.tools.result import Error, Failure, Result
from fumehood.tools.text import clip, one_line, printable

_Stopped = Literal["cancelled", "interrupted"]
_PARK_SECONDS = 20
# A sub-agent's answer leaves this many characters of its result for the notes that follow it.
_ROOM_FOR_NOTES = 2000


class Ending(Exception):
    """The reason why a run ends, which can be raised from anywhere in the loop."""

    def __init__(
        self, status: EndStatus, reason: str, exit_code: int, budget: BudgetKind | None = None
    ) -> None:
        """Make the `End` event to journal. `budget` says which kind of budget ran out, if any."""
        self.event = End(type="end", status=status, reason=reason, exit_code=exit_code)
        if budget:
            self.event["budget"] = budget


def ending_for_stop(run: OwnedRun) -> Ending | None:
    """Return the ending for a run that was asked to stop.

    If another owner is to go on with the run, hand the lease over and return None.
    """
    match run.stop.reason:
        case "time":
            limit = run.agent.budgets.max_time
            return Ending(
                "stopped", f"The budget ran out: --max-time {limit:g}s.", OUT_OF_BUDGET, "own"
            )
        case "interrupted" | "cancelled" as reason:
            return Ending(reason, f"The run was {reason}.", INTERRUPTED)
    # A child is not queued, because whoever takes its parent goes on with it.
    run.lease.hand_over(queued=not team.parent_of(run.id))
    return None


def end(run: OwnedRun, ending: Ending) -> None:
    """End every call of the run, park its sandbox, and journal the end. Raises `RunLeaseLost`."""
    run.lease.close_mail(unless_waiting=False)
    end_calls(run)
    run.finish_rewind()
    if run.agent.check:
        _end_abandoned_check(run)
    if not run.setup.warm:
        _park(run, run.id)
    run.backend.calls.forget()
    run.write(ending.event)


def name_of_check_fork(run: str) -> str:
    """Return the name of the sandbox in which a run is checked."""
    return f"tmp-check-{hashlib.sha256(run.encode()).hexdigest()[:16]}"


def _end_abandoned_check(run: OwnedRun) -> None:
    """Kill a check that an earlier owner left running, wait for that, and remove its sandbox."""
    backend = run.backend
    fork = name_of_check_fork(run.id)
    if not backend.sandboxes.find(fork):
        return
    with contextlib.suppress(Failure):
        backend.calls.cancel(backend.ledger.pending(fork))
        _park(run, fork)
    backend.ledger.remove(fork)


def end_calls(run: OwnedRun) -> None:
    """Cancel a run's children and calls, and journal the results of its uses."""
    calls = run.backend.calls
    results = _end_children(run)
    # An earlier owner may have sent calls that this one never waited for.
    uses = [use for use in run.state.open_uses if use.call in results or calls.knows(use.call)]
    sent = [*calls.unanswered(run.id), *(use.call for use in uses)]
    to_cancel = [call for call in dict.fromkeys(sent) if call not in results]
    results.update(zip(to_cancel, calls.cancel(to_cancel), strict=True))
    for use in uses:
        run.write_result(use.call, use.name, results[use.call])


def _park(run: OwnedRun, sandbox: str) -> None:
    """Park one of a run's sandboxes unless it has an attachment, and wait only a short while.

    An idle sandbox is parked anyway, so parking must not delay the run's end.
    """
    timed_out = threading.Event()
    timer = threading.Timer(_PARK_SECONDS, timed_out.set)
    timer.start()
    try:
        run.backend.sandboxes.park(sandbox, timed_out, unless_attached=True)
    finally:
        timer.cancel()


def _end_children(run: OwnedRun) -> dict[str, Result]:
    """Cancel running children. Return their results, keyed by the parent's call id."""
    results = {}
    for call, child in list(run.state.awaited.items()):
        if child.startswith(f"{run.id}."):  # A fork's journal may name another run's children.
            cancel(run.backend, child)
            state = run.count_child(child)
            if call:
                results[call] = child_answer(run, child, state)
    return results


def child_answer(run: OwnedRun, child: str, state: RunState | None) -> Result:
    """Return the result of the call that started the sub-agent `child`.

    `state` is the child's state at its end, or None if the child was removed.
    """
    if not state or not state.end:
        return Result.failed("cancelled", f"The sub-agent {child} was removed before it answered.")
    note = _note_on_changes(run, child, state)
    text = clip(printable(state.answer).strip(), run.agent.tools.max_output - _ROOM_FOR_NOTES)
    seconds = round(state.spent.seconds, 2)
    if state.end["status"] == "done":
        return Result(f"{text}\n[{note}]", seconds=seconds)
    why = one_line(f"The sub-agent did not finish. {state.end['reason']}", 600)
    error = Error("cancelled" if state.end["exit_code"] == INTERRUPTED else "tool_failed", why)
    return Result(f"{text}\n[{why}]\n[{note}]".lstrip(), None, error, seconds=seconds)


def _note_on_changes(run: OwnedRun, child: str, state: RunState) -> str:
    """Return a sentence that tells the model what a sub-agent changed, and how to take that."""
    has_started = state.system is not None
    changes = merge_sandboxes.summary(run.files, child) if has_started else []
    how_to_take = f'To get its changes, call {loop_tools.TAKE} with run "{child}"'
    if changes is None:  # The child's files could not be read.
        return f"{how_to_take}, if it has any."
    if changes:
        return f"{how_to_take}: {one_line(', '.join(changes), 1000)}."
    return f"The sub-agent {child} changed no file, unless git ignores it."


def end_unreadable(backend: Backend, lease: RunLease, status: EndStatus, reason: str) -> None:
    """Journal the end of a run that cannot be opened, so that nobody goes on trying to."""
    info = backend.runs.info(lease.run)
    if not info:
        return
    backend.calls.cancel(backend.calls.unanswered(lease.run))
    exit_code = INFRASTRUCTURE if status == "failed" else INTERRUPTED
    event = End(type="end", at=time.time(), status=status, reason=reason, exit_code=exit_code)
    totals = Totals(
        turns=info["turns"],
        calls=info["calls"],
        tokens=info["tokens"],
        cost=info["cost"],
        score=info["score"],
    )
    lease.append(event, index=info["events"], status=status, totals=totals)


def cancel(backend: Backend, run: str, status: _Stopped = "cancelled") -> None:
    """Ask a run's owner to stop, and wait for the end. A run without one is ended from here."""
    while info := backend.runs.info(run):
        if info["status"] not in (*ACTIVE, "crashed"):
            return
        backend.runs.cancel(run, status)
        lease = None if info["owned"] else backend.runs.claim(run)
        if lease:
            _cancel_unowned(backend, lease, status)
        time.sleep(0.05)


def _cancel_unowned(backend: Backend, lease: RunLease, status: _Stopped) -> None:
    """End a run with a `status`, under a lease that this process has just claimed."""
    reason = f"The run was {status}."
    try:
        owned = OwnedRun(backend, lease)
    except (Failure, ValueError):
        end_unreadable(backend, lease, status, reason)
        return
    owned.keep_alive()
    try:
        end(owned, Ending(status, reason, INTERRUPTED))
    finally:
        owned.let_go()
