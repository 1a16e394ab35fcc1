"""Runs a run's `--check`, and says what its result means for how the run ends.

The check runs in a fork of the run's last checkpoint. That has the agent's files and the declared
services, but none of the agent's processes, and only it ever gets the hidden tests.
"""

import codecs
import contextlib
import dataclasses
import math
import re
import secrets
from collections.abc import Iterator

from fumehood.orchestrator.api import events
from fumehood.orchestrator.api.exit_codes import (
    FAILED,
    INFRASTRUCTURE,
    NEVER_STARTED,
    OUT_OF_BUDGET,
    OUTAGE_CODES,
    TIMED_OUT,
)
from fumehood.orchestrator.model.stopping import Stopped
from fumehood.orchestrator.runs import ending
from fumehood.orchestrator.runs.ending import Ending
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.runs.run_state import RunState
from fumehood.orchestrator.service.backend.run_setup import lay_input_calls
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.keeping import Keeping
from fumehood.sandbox.contract.protocol import Call
from fumehood.tools.result import Error, Result
from fumehood.tools.text import one_line

_CHECK_SECONDS = 1800
# A check gives a partial score by writing it to the file that this variable of its shell names.
_SCORE_FILE = "SCORE_FILE"
_MAX_SCORE_BYTES = 100
# With one of these exit codes, these words show that the command itself is wrong. They are those
# of bash, sh, Python and pytest for bad syntax, a script that is missing, and no test to run.
_WRONG_COMMAND = {
    2: re.compile(r"\A[^\n]*(-c: line \d+: (syntax error|unexpected EOF)|(cannot|can't) open )"),
    4: re.compile(r"^ERROR: (file or directory not found|not found|usage):", re.MULTILINE),
    5: re.compile(r"\b(no tests ran|\d+ deselected) in \d"),
}


def grade(run: OwnedRun) -> None:
    """Run the run's check, and journal its result. Raises `Stopped` if the run is to stop first."""
    command = run.agent.check or ""
    run.announce(events.Checking(type="checking", command=command))
    place = _own_container(run) if run.agent.check_live else _fresh_fork(run)
    with run.outside_time_budget(), place as (sandbox, checkpoint):
        result = _add_hidden_tests(run, sandbox)
        score, is_broken = 0.0, False
        if not result.error:
            result, score, is_broken = _run_and_score(run, sandbox, command)
    if result.error and run.stop.is_set():
        raise Stopped
    graded = dataclasses.replace(result, checkpoint=checkpoint, changes=[])
    run.write_check(graded, score, is_broken)


@contextlib.contextmanager
def _fresh_fork(run: OwnedRun) -> Iterator[tuple[str, int]]:
    """Yield the name of a new copy of the run's sandbox, and the checkpoint that it was made of."""
    sandboxes = run.backend.sandboxes
    ledger = run.backend.ledger
    if not run.setup.warm:  # The services write their data, and the fork gets the container's room.
        sandboxes.park(run.id, run.stop, unless_attached=True)
    checkpoint = sandboxes.save(run.id).head
    copy = ending.name_of_check_fork(run.id)
    ledger.remove(copy)  # An owner that crashed may have left one.
    try:
        sandboxes.fork(run.id, copy, "temporary", run.creator, head_only=True, is_exempt=True)
        ledger.set_keeping(copy, keeping=Keeping(ttl=2 * _CHECK_SECONDS))
        yield copy, checkpoint
    finally:
        ledger.remove(copy)


@contextlib.contextmanager
def _own_container(run: OwnedRun) -> Iterator[tuple[str, int]]:
    """Yield the run's own sandbox and its checkpoint. Hidden tests are rewound away afterwards."""
    checkpoint = run.backend.sandboxes.save(run.id).head
    if run.setup.check_inputs:
        run.write(events.FilesSaved(type="saved", checkpoint=checkpoint, is_before_tests=True))
    try:
        yield run.id, checkpoint
    finally:
        run.finish_rewind()


def _add_hidden_tests(run: OwnedRun, sandbox: str) -> Result:
    """Lay the hidden tests over a sandbox's workspace, and return the first result that failed."""
    for hidden in lay_input_calls(run.setup.check_inputs):
        result = run.backend.calls.call(sandbox, Call(hidden.request), None, run.stop, run.report)
        if error := result.error:
            code = error.code if error.code in OUTAGE_CODES else "tool_failed"
            return Result.failed(code, f"The hidden tests could not go in: {error.message}")
    return Result("")


def _run_and_score(run: OwnedRun, sandbox: str, command: str) -> tuple[Result, float, bool]:
    """Run a check in a sandbox. Return its result, its score, and whether the check is broken."""
    calls = run.backend.calls
    # The variable is not exported, and the name is random, so code under test does not come by it.
    score_file = f"/tmp/score-{secrets.token_hex(8)}"
    gives_score = _SCORE_FILE in command
    script = f"{_SCORE_FILE}={score_file}; {command}" if gives_score else command
    if sandbox != run.id:  # Python would run code from the agent's home, which no patch shows.
        script = f"export PYTHONNOUSERSITE=1; {script}"
    request = protocol.Check(
        command=script, timeout=_CHECK_SECONDS, only_declared_services=sandbox != run.id, run=run.id
    )
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def show(_: int, __: int, data: bytes) -> None:
        """Show the run's followers some bytes of the check's output, as text."""
        text = decoder.decode(data)
        run.announce(events.CallOutput(type="output", call=run.check_call, text=text))

    result = calls.call(sandbox, Call(request), show, run.stop, run.report)
    if result.error and result.error.code != "exit_status":
        return result, 0, False
    if result.error and _is_wrong_command(result):
        return result, 0, True
    if not gives_score:
        return result, 0 if result.error else 1, False
    return _with_written_score(result, _read_score_file(run, sandbox, score_file))


def _is_wrong_command(result: Result) -> bool:
    """Return whether a check that exited with an error never got as far as testing anything."""
    exit_code = result.data["exit_code"]
    telling_words = _WRONG_COMMAND.get(exit_code)
    return exit_code in NEVER_STARTED or bool(telling_words and telling_words.search(result.text))


def _read_score_file(run: OwnedRun, sandbox: str, path: str) -> str:
    """Return what a check has written as its score, or "" if the file cannot be read."""
    request = protocol.ReadFile(path=path, limit=_MAX_SCORE_BYTES)
    result, content = run.backend.transfers.pipe(
        sandbox, request, lambda pieces: b"".join(data for _, data in pieces)
    )
    if result.error and result.error.code in OUTAGE_CODES:
        result.checked()
    return (content or b"").decode(errors="replace").strip()


def _with_written_score(result: Result, written: str) -> tuple[Result, float, bool]:
    """Return what `_run_and_score` does, for a check that has `written` its own score."""
    try:
        score = float(written)
    except ValueError:
        score = math.nan
    is_valid = 0 <= score <= 1
    if result.error:
        # A full score would contradict the exit code.
        return result, score if is_valid and score < 1 else 0, False
    if score == 1:
        return result, 1, False
    if is_valid:
        problem = f"Its score is {score:g}."
    else:
        problem = f"${_SCORE_FILE} must hold a number from 0 to 1, not {one_line(written, 40)!r}."
    failed = dataclasses.replace(result, error=Error("tool_failed", problem))
    return failed, score if is_valid else 0, not is_valid


def is_to_be_graded(cut_off: events.End) -> bool:
    """Return whether a run that ends before its model has finished was given its full chance."""
    return cut_off.get("budget") == "own" or cut_off["exit_code"] == FAILED


def ending_after_check(state: RunState, cut_off: events.End | None = None) -> Ending:
    """Return how a run ends, given its check if it has one.

    `cut_off` is the ending of a run whose model did not finish, as at a spent budget.
    """
    check = state.check
    error = check["error"] if check else None
    if error and error["code"] in OUTAGE_CODES:
        return Ending("failed", f"The check could not be run. {error['message']}", INFRASTRUCTURE)
    if cut_off and cut_off.get("budget") == "own":
        return Ending("stopped", cut_off["reason"], OUT_OF_BUDGET if error else 0, "own")
    if cut_off:
        return _as_before(cut_off)
    if not check or not error:
        return Ending("done", "", 0)
    if check.get("is_broken"):
        return Ending("failed", f"The check itself is broken. {error['message']}", FAILED)
    exit_code = TIMED_OUT if error["code"] == "timeout" else FAILED
    return Ending("failed", f"The check failed. {error['message']}", exit_code)


def grade_again(run: OwnedRun) -> events.CheckResult:
    """Run the check of a run that is at rest, end the run anew, and return the check's result."""
    state = run.state
    earlier = state.end or Ending("interrupted", "The run was cut short.", INFRASTRUCTURE).event
    is_rejected = bool(state.review and not state.review["passed"])
    cut_off = None if state.finished and not is_rejected else earlier
    run.finish_rewind()
    run.write(events.Resumed(type="resumed", fresh=False))
    try:
        grade(run)
    except BaseException:
        ending.end(run, _as_before(earlier))
        raise
    new_ending = ending_after_check(state, cut_off)
    # A later check must still find out why the model did not finish.
    keeps_cut_off = cut_off and new_ending.event["exit_code"] == INFRASTRUCTURE
    ending.end(run, _as_before(earlier) if keeps_cut_off else new_ending)
    assert state.check
    return state.check


def _as_before(end: events.End) -> Ending:
    """Return an ending that repeats an earlier one."""
    return Ending(end["status"], end["reason"], end["exit_code"], end.get("budget"))
