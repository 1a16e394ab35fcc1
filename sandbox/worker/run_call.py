"""The path of a call through a worker. `answer` is all of it."""

import logging
import threading
import time
from typing import NamedTuple

from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.engine import STARVED, Container
from fumehood.sandbox.container.session import Overdue
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.protocol import Request, UseTool
from fumehood.sandbox.egress.gate import blocked
from fumehood.sandbox.queue.ledger import LeaseLost
from fumehood.sandbox.queue.replies import Began
from fumehood.sandbox.telemetry import faultpoints
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.caller_stream import Caller
from fumehood.sandbox.worker.handlers import dispatch
from fumehood.sandbox.worker.lanes.live_sandbox import LiveSandbox, Saved
from fumehood.sandbox.worker.result_text import Executed
from fumehood.tools.result import Failure, Json, Result
from fumehood.tools.spec import MAX_OUTPUT

MAX_OPENS = 5  # leases in a row that never got as far as a call
log = logging.getLogger("fumehood")


class Outcome(NamedTuple):
    """How a call ended on this worker."""

    result: Result
    committed: bool  # if not, the lease was lost or the caller answered first
    waited: float  # seconds in the queue


def answer(
    sandbox: LiveSandbox,
    call: str,
    request: Request,
    cancel: threading.Event,
    began: Began | None = None,
) -> Outcome | None:
    """Begin, execute, save and commit a call. None if it needs no answer from this worker.

    `began` is given if the attempt was counted as its job was taken.
    """
    ledger, detail = sandbox.services.ledger, f"{call} {request.label}"

    # Begin. The container starts before the call's clock does.
    container = _prepare(sandbox, request)
    began = began or ledger.begin(sandbox.name, token=sandbox.token, call=call)
    if not began:
        return None
    started, saved, network = time.monotonic(), None, []

    if isinstance(container, Failure):
        executed = Executed(container.result())
    else:
        caller = Caller(sandbox.services, call, sandbox.token, cancel)
        attempt = Attempt(call, request, sandbox, sandbox.network(), container, cancel, caller)
        try:
            # Execute.
            executed = _execute(attempt, began, detail)
            # Save.
            saved = sandbox.save(call, request.label or request.op)
        except Exception as error:
            executed = Executed(_roll_back(sandbox, attempt, error))
        finally:
            caller.close()
        network = attempt.network.gate.take_attempts()

    # Commit.
    if isinstance(request, protocol.Park):
        sandbox.close()  # first, so that the caller who hears of it finds no container
    result = _finished(sandbox, request, executed, network, saved, time.monotonic() - started)
    faultpoints.reach("worker.before_commit", detail)
    committed = sandbox.commit(call, result, saved)
    if committed:
        sandbox.answered.append((call, began.sent))
    faultpoints.reach("worker.after_commit", detail)
    return Outcome(result, committed, began.waited)


def _prepare(sandbox: LiveSandbox, request: Request) -> Container | Failure | None:
    """The container if the request needs one, or why the request cannot run."""
    try:
        if sandbox.record.opens > MAX_OPENS:
            raise Failure(f"{MAX_OPENS} workers in a row were lost while opening the sandbox.")
        sandbox.policy  # noqa: B018  # raises if it is refused
        return sandbox.open() if protocol.traits(request).needs_container else None
    except Failure as failure:
        return failure


def _execute(attempt: Attempt, began: Began, detail: str) -> Executed:
    """Run the request, unless an earlier attempt forbids it. Raises if the files are in doubt."""
    request, attempts, notes = attempt.request, began.attempts, []
    if (attempt.id, began.sent) in attempt.sandbox.answered and not protocol.traits(
        request
    ).repeatable:
        return Executed(Result.failed("outcome_unknown", result_text.RAN_BEFORE_BACKUP))
    if attempts > 1:
        may_have_acted = attempt.policy.allow and not protocol.traits(request).repeatable
        if may_have_acted or (isinstance(request, UseTool) and request.once):
            return Executed(Result.failed("outcome_unknown", result_text.UNKNOWN))
        if attempts > 2:
            return Executed(Result.failed("unavailable", result_text.TWICE_LOST))
        notes.append(result_text.RAN_AGAIN)
    faultpoints.reach("worker.before_execute", detail)
    try:
        executed = dispatch.execute(attempt)
    except Failure as failure:
        is_in_doubt = isinstance(request, protocol.OnHistory) and failure.code != "invalid_input"
        if (is_in_doubt and attempt.sandbox.has_container) or (
            attempt.container and attempt.container.session.broken
        ):
            raise
        executed = Executed(failure.result())
    return Executed(executed.result, [*notes, *executed.notes])


def _roll_back(sandbox: LiveSandbox, attempt: Attempt, error: Exception) -> Result:
    """Go back to the last checkpoint after a failure that leaves the files in doubt."""
    has_network = bool(attempt.policy.allow)
    if isinstance(error, Broken):
        cause = sandbox.lose(attempt.container, error) if attempt.container else str(error)
        failure = Failure(
            f"The sandbox's container ended during the call, because {cause}.",
            "outcome_unknown" if has_network else "unavailable",
        )
        if cause == STARVED and not has_network:
            failure.code = "out_of_memory"
        if isinstance(error, Overdue):
            seconds = attempt.request.timeout
            failure = Failure(
                f"Timed out after {seconds:g} s, and the sandbox stopped answering.", "timeout"
            )
    elif isinstance(error, Failure):
        failure = error
    elif isinstance(error, LeaseLost):
        failure = Failure("The worker lost the sandbox.")  # and so cannot commit this either
    else:
        log.error(
            "call failed", exc_info=error, extra={"sandbox": sandbox.name, "call": attempt.id}
        )
        failure = Failure(f"The worker failed with {error!r}.")
    sandbox.roll_back()
    outside = " What it did on the network stands." * has_network
    return Result.failed(failure.code, f"{failure} {result_text.ROLLED_BACK}{outside}")


def _finished(
    sandbox: LiveSandbox,
    request: Request,
    executed: Executed,
    network: list[Json],
    saved: Saved | None,
    seconds: float,
) -> Result:
    """The result as its reader gets it: within its limit, and with its notes."""
    result, notes = executed.result, list(executed.notes)
    if isinstance(request, UseTool) or (isinstance(request, protocol.Exec) and result.data):
        knows = any(result_text.PROCESSES_LOST in text for text in (result.text, *notes))
        notes += sandbox.take_news("tool" if isinstance(request, UseTool) else "exec", knows)
    own_notes = list(notes)
    refusals = [blocked(attempt) for attempt in network if not attempt["allowed"]]
    notes += [refusal for refusal in refusals[:3] if refusal not in result.text]
    limit, as_json = MAX_OUTPUT, False
    if isinstance(request, UseTool):
        limit, as_json = request.limit, request.tool.source is not None
    worded = result_text.finished(result, notes, limit, as_json)
    return Result(
        worded.content,
        worded.data,
        worded.error,
        network,
        changes=saved.changes if saved else [],
        checkpoint=sandbox.checkpoint_after(saved),
        seconds=round(seconds, 4),
        notes=own_notes,
    )
