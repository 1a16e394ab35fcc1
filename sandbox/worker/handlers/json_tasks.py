"""Tasks whose process answers in JSON on a descriptor of its own, so that it is free to print."""

import errno
import json
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.container.session import Sink
from fumehood.sandbox.guest import wire
from fumehood.sandbox.guest.messages import ChildTask, TaskEnd
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.result_text import Executed
from fumehood.tools.result import Failure, Json, Result
from fumehood.tools.text import clip, readable

_MAX_ANSWER_BYTES = 8 * MIB
_MAX_DEPTH = 64
_MAX_ERROR_CHARACTERS = 4000
# If a process gives no answer, the error quotes this many of the last bytes that it printed.
_QUOTED_OUTPUT_BYTES = 1000
_ERRNO_NAMES = list(errno.errorcode.values())


class TaskAnswer(NamedTuple):
    """The JSON that a task's process answered with, or why the task did not succeed."""

    # This is empty if the process gave no valid answer.
    fields: Json
    failure: Failure | None
    # These tell of the limits that the task hit.
    notes: list[str]

    def fields_or_raise(self) -> Json:
        """Return the answer's JSON fields, or raise its `Failure` if the task failed."""
        if self.failure:
            raise self.failure
        return self.fields

    def to_executed(self, make_result: Callable[[Json], Result]) -> Executed:
        """Return the result that `make_result` makes of the answer's fields, with the task's notes.

        If the task failed or `make_result` raises `Failure`, the result is an error. Its data then
        has the name of the "errno", if the process gave one.
        """
        try:
            return Executed(make_result(self.fields_or_raise()), self.notes)
        except Failure as failure:
            errno_name = self.fields.get("errno")
            data = {"errno": errno_name} if errno_name in _ERRNO_NAMES else None
            return Executed(Result.failed(failure.code, str(failure), data), self.notes)


def run_json_task(
    attempt: Attempt,
    task: ChildTask,
    stdin: Iterable[bytes] | None = None,
    stdout: Sink | None = None,
) -> TaskAnswer:
    """Run a task in the guest, and return its JSON answer, which is read as hostile input.

    `stdout`, if given, takes what the process prints there. A task that fails gives an answer with
    a `failure`. Raises `Broken` if the container is lost.
    """
    answer = bytearray()
    printed = bytearray()

    def keep_printed(data: bytes) -> None:
        """Remember the end of what the process has printed, to quote it after a crash."""
        printed[:] = (printed + data)[-_QUOTED_OUTPUT_BYTES:]

    sinks = {
        wire.ANSWER: answer_sink(answer),
        wire.STDOUT: stdout or keep_printed,
        wire.STDERR: keep_printed,
    }
    end = attempt.run(task, sinks, stdin)
    notes = result_text.task_notes(end, attempt.policy)
    try:
        fields = None if end["exit_code"] else parse_untrusted_object(answer)
    except Failure as failure:
        return TaskAnswer({}, failure, notes)
    if fields is None:
        crash = _crash_failure(attempt, end, printed.decode(errors="replace"))
        return TaskAnswer({}, crash, notes)
    if "error" not in fields:
        return TaskAnswer(fields, None, notes)
    message = clip(str(fields["error"]), _MAX_ERROR_CHARACTERS)
    refusal = Failure(message, "invalid_input" if fields.get("invalid") else "tool_failed")
    return TaskAnswer(fields, refusal, notes)


def answer_sink(answer: bytearray) -> Sink:
    """Return a sink that fills `answer` up to one byte over the limit, to show it is too large."""
    return lambda data: answer.extend(data[: _MAX_ANSWER_BYTES + 1 - len(answer)])


def parse_untrusted_object(answer: bytes | bytearray) -> Json | None:
    """Return the JSON object in a tool's `answer`, or None if the answer is anything else.

    Raises `Failure` if the answer is too large, or nested too deep.
    """
    if len(answer) > _MAX_ANSWER_BYTES:
        raise Failure("The tool's answer is over the limit of 8 MiB.", "tool_failed")
    try:
        # `int` raises `ValueError` for NaN and Infinity, which are not JSON.
        parsed = json.loads(answer, parse_constant=int)
    except (ValueError, RecursionError):
        return None
    if _is_nested_too_deep(parsed):
        raise Failure(f"The tool's answer is nested more than {_MAX_DEPTH} deep.", "tool_failed")
    return parsed if isinstance(parsed, dict) else None


def _is_nested_too_deep(parsed: object) -> bool:
    """Return whether parsed JSON has a value inside `_MAX_DEPTH` or more lists and objects."""
    level = [parsed]
    for _ in range(_MAX_DEPTH):
        next_level: list[object] = []
        for value in level:
            if isinstance(value, dict):
                next_level.extend(value.values())
            elif isinstance(value, list):
                next_level.extend(value)
        level = next_level
    return bool(level)


def _crash_failure(attempt: Attempt, end: TaskEnd, printed: str) -> Failure:
    """Return the `Failure` for a task that ended without an answer.

    It says if the task was stopped or ran out of memory, and otherwise quotes what it `printed`.
    """
    error = result_text.task_error(end, attempt.request.timeout, attempt.policy)
    if error and error.code != "exit_status":
        return Failure(error.message, error.code)
    message = f"The tool ended with status {end['exit_code']} and no answer. {readable(printed)}"
    return Failure(message.strip(), "tool_failed")
