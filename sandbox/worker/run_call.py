"""The path of a call through a worker. `answer` is all of it."""

import logging
import threading
import time
from typing import NamedTuple

from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.docker_connection import Container, Death
from fumehood.sandbox.container.session import Overdue
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.protocol import Request, UseTool
from fumehood.sandbox.contract.traits import traits_of
from fumehood.sandbox.egress.gate import blocked_message
from fumehood.sandbox.queue.ledger import LeaseLost
from fumehood.sandbox.queue.ledger_replies import Began
from fumehood.sandbox.telemetry import faultpoints
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.caller_stream import Caller
from fumehood.sandbox.worker.handlers import dispatch
from fumehood.sandbox.worker.lanes.live_sandbox import LiveSandbox, Saved
from fumehood.sandbox.worker.result_text import Executed
from fumehood.tools.result import Failure, NetworkAttempt, Result
from fumehood.tools.spec import MAX_OUTPUT

# A sandbox's calls fail once this many leases in a row never got as far as a call.
MAX_OPENS = 5
_MAX_ATTEMPTS = 2
# A result's notes name at most this many connections that were blocked.
_MAX_BLOCKED_NOTES = 3
log = logging.getLogger("fumehood")


class AttemptOutcome(NamedTuple):
    """How a call ended on this worker."""

    result: Result
    # This is False if the lease was lost, or if the caller answered the call first.
    committed: bool
    # The call spent this many seconds in the queue.
    waited: float


def answer(
    sandbox: LiveSandbox,
    call: str,
    request: Request,
    cancel: threading.Event,
    began: Began | None = None,
) -> AttemptOutcome | None:
    """Begin, execute, save and commit the call whose id is `call`, and return how it ended.

    Returns None if the call needs no answer from this worker. Setting `cancel` stops the call.
    `began` is given if the attempt was counted as its job was taken.
    """
    ledger = sandbox.facilities.ledger
    fault_detail = f"{call} {request.label}"

    # Begin. The container starts before the call's clock does.
    container = _prepare_container(sandbox, request, cancel)
    began = began or ledger.begin(sandbox.name, token=sandbox.token, call=call)
    if not began:
        return None
    started = time.monotonic()
    saved = None
    network = []

    if isinstance(container, Failure):
        executed = Executed(container.result())
    else:
        caller = Caller(sandbox.facilities, call, sandbox.token, cancel)
        attempt = Attempt(call, request, sandbox, sandbox.network(), container, cancel, caller)
        try:
            # Execute.
            executed = _execute(attempt, began, fault_detail)
            # Save.
            saved = sandbox.save(call, request.label or request.op)
        except Exception as error:
            executed = Executed(_roll_back(sandbox, attempt, error), tells_of_lost_processes=True)
        finally:
            caller.close()
        network = attempt.network.gate.take_attempts()

    # Commit.
    if isinstance(request, protocol.Park):
        # The container ends first, so that a caller who gets the result finds it gone.
        sandbox.close()
    result = _final_result(sandbox, request, executed, network, saved, time.monotonic() - started)
    faultpoints.reach("worker.before_commit", fault_detail)
    committed = sandbox.commit(call, result, saved)
    if committed:
        sandbox.answered_calls.append((call, began.sent))
    faultpoints.reach("worker.after_commit", fault_detail)
    return AttemptOutcome(result, committed, began.waited)


def _prepare_container(
    sandbox: LiveSandbox, request: Request, cancel: threading.Event
) -> Container | Failure | None:
    """Return the sandbox's container, started if need be, or None if the request needs none.

    If the request cannot run, the `Failure` that says why is returned, not raised.
    """
    try:
        if sandbox.record.opens > MAX_OPENS:
            raise Failure(f"{MAX_OPENS} workers in a row were lost while opening the sandbox.")
        # Reading the policy raises `Failure` if this worker refuses it.
        sandbox.policy  # noqa: B018
        traits = traits_of(request)
        if not traits.needs_container:
            return None
        sandbox.needs_own_files = traits.needs_own_files
        if not traits.needs_services:
            return sandbox.open()
        only_declared = isinstance(request, protocol.Check) and request.only_declared_services
        return sandbox.open_with_services(cancel, only_declared)
    except Failure as failure:
        return failure


def _execute(attempt: Attempt, began: Began, fault_detail: str) -> Executed:
    """Run the attempt's request and return its result, unless an earlier attempt forbids that.

    A `Failure` becomes an error result. Anything that is raised leaves the files in doubt, so they
    must be rolled back. `fault_detail` names the call to the fault points that tests set.
    """
    if refusal := _refusal_to_repeat(attempt, began):
        return refusal
    faultpoints.reach("worker.before_execute", fault_detail)
    try:
        executed = dispatch.execute(attempt)
    except Failure as failure:
        if _leaves_files_in_doubt(attempt, failure):
            raise
        executed = Executed(failure.result())
    if began.attempts > 1:
        notes = [result_text.RAN_AGAIN, *executed.notes]
        return Executed(executed.result, notes, tells_of_lost_processes=True)
    return Executed(executed.result, executed.notes)


def _refusal_to_repeat(attempt: Attempt, began: Began) -> Executed | None:
    """Return the error result for a call that must not be tried again, or None if it may run.

    A call is not repeated if it may have had effects, needed approval, has lost two workers, or
    cannot start again from the state before it.
    """
    request = attempt.request
    # Redis hands out an answered call again if it was restored from a backup.
    was_answered = (attempt.call_id, began.sent) in attempt.sandbox.answered_calls
    if was_answered and not traits_of(request).repeatable:
        return Executed(Result.failed("outcome_unknown", result_text.RAN_BEFORE_BACKUP))
    if began.attempts <= 1:
        return None
    if not traits_of(request).repeatable and attempt.sandbox.has_saved_part_of(attempt.call_id):
        cut_off = Result.failed("outcome_unknown", result_text.CUT_OFF_AFTER_SAVE)
        return Executed(cut_off, tells_of_lost_processes=True)
    may_have_acted = attempt.policy.allow and not traits_of(request).repeatable
    if may_have_acted or (isinstance(request, UseTool) and request.once):
        unknown = Result.failed("outcome_unknown", result_text.OUTCOME_UNKNOWN)
        return Executed(unknown, tells_of_lost_processes=True)
    if began.attempts > _MAX_ATTEMPTS:
        given_up = Result.failed("unavailable", result_text.TWO_WORKERS_LOST)
        return Executed(given_up, tells_of_lost_processes=True)
    return None


def _leaves_files_in_doubt(attempt: Attempt, failure: Failure) -> bool:
    """Return whether the container's files cannot be trusted after a request's `failure`.

    That is so if a change to the sandbox's history may be half done, or the container has broken.
    """
    changes_history = isinstance(attempt.request, protocol.OnHistory)
    if changes_history and failure.code != "invalid_input" and attempt.sandbox.has_container:
        return True
    return bool(attempt.container and attempt.container.session.broken)


def _roll_back(sandbox: LiveSandbox, attempt: Attempt, error: Exception) -> Result:
    """Go back to the last checkpoint after an error that leaves the files in doubt.

    Returns the call's error result, which gives the cause and says what was undone.
    """
    if isinstance(error, Broken):
        failure = _diagnose_broken_container(attempt, error)
    elif isinstance(error, Failure):
        failure = error
    elif isinstance(error, LeaseLost):
        # Without the lease, this result cannot be committed either.
        failure = Failure("The worker lost the sandbox.")
    else:
        log.error(
            "call failed", exc_info=error, extra={"sandbox": sandbox.name, "call": attempt.call_id}
        )
        failure = Failure(f"The worker failed with {error!r}.")
    sandbox.roll_back()
    is_partly_saved = sandbox.has_saved_part_of(attempt.call_id)
    message = (
        f"{failure} {result_text.PARTLY_SAVED if is_partly_saved else result_text.ROLLED_BACK}"
    )
    if attempt.policy.allow:
        message += " What it did on the network stands."
    return Result.failed(failure.code, message)


def _diagnose_broken_container(attempt: Attempt, error: Broken) -> Failure:
    """Drop the container that broke during an attempt, and return a `Failure` with the cause."""
    if attempt.container:
        death = attempt.sandbox.drop_broken_container(attempt.container, error)
    else:
        death = Death(str(error))
    if isinstance(error, Overdue):
        seconds = attempt.request.timeout
        return Failure(
            f"Timed out after {seconds:g} s, and the sandbox stopped answering.", "timeout"
        )
    message = f"The sandbox's container ended during the call, because {death.cause}."
    if attempt.policy.allow:
        # The call may have had effects on the network.
        return Failure(message, "outcome_unknown")
    return Failure(message, "out_of_memory" if death.is_out_of_memory else "unavailable")


def _final_result(
    sandbox: LiveSandbox,
    request: Request,
    executed: Executed,
    network: list[NetworkAttempt],
    saved: Saved | None,
    seconds: float,
) -> Result:
    """Return a call's result as its reader gets it: within its limit, and with all its notes.

    The notes include the sandbox's news, which then counts as told. The result also records the
    connections tried in `network`, the checkpoint and changes in `saved`, and the call's `seconds`.
    """
    result = executed.result
    notes = list(executed.notes)
    if isinstance(request, UseTool):
        notes += sandbox.take_news("tool", executed.tells_of_lost_processes)
    elif isinstance(request, protocol.Exec) and result.data:
        notes += sandbox.take_news("exec", executed.tells_of_lost_processes)
    limit = request.limit if isinstance(request, UseTool) else MAX_OUTPUT
    as_json = isinstance(request, UseTool) and request.tool.source is not None
    shown_notes = notes + _blocked_connection_notes(network, result)
    worded = result_text.clip_and_add_notes(result, shown_notes, limit, as_json)
    return Result(
        worded.content,
        worded.data,
        worded.error,
        network,
        changes=saved.changes if saved else [],
        checkpoint=sandbox.checkpoint_after(saved),
        seconds=round(seconds, 4),
        notes=notes,
    )


def _blocked_connection_notes(network: list[NetworkAttempt], result: Result) -> list[str]:
    """Return notes on the first few blocked connections, except those that `result` already has."""
    notes = [
        blocked_message(tried["host"], tried["port"], tried["reason"])
        for tried in network
        if not tried["allowed"]
    ]
    return [note for note in notes[:_MAX_BLOCKED_NOTES] if note not in result.text]
