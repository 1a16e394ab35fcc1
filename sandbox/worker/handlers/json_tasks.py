"""Tasks whose process answers in JSON on a descriptor of its own, so that it is free to print."""

import errno
import json
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fumehood.sandbox.config.options import MIB
from fumehood.sandbox.container.session import Sink
from fumehood.sandbox.guest import wire
from fumehood.sandbox.guest.messages import ChildTask, TaskEnd
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.result_text import Executed
from fumehood.tools.result import Failure, Json, Result
from fumehood.tools.text import clip, readable

_MAX_ANSWER = 8 * MIB
_MAX_DEPTH = 64
_ERRNO_NAMES = list(errno.errorcode.values())


class Answer(NamedTuple):
    """What the process said, or why it did not succeed."""

    fields: Json
    failure: Failure | None
    notes: list[str]

    def checked(self) -> Json:
        """The fields, or the failure raised."""
        if self.failure:
            raise self.failure
        return self.fields

    def executed(self, result_of: Callable[[Json], Result]) -> Executed:
        """The call's result: what `result_of` makes of the fields, or the failure."""
        try:
            return Executed(result_of(self.checked()), self.notes)
        except Failure as failure:
            name = self.fields.get("errno")
            data = {"errno": name} if name in _ERRNO_NAMES else None
            return Executed(Result.failed(failure.code, str(failure), data), self.notes)


def ask(
    attempt: Attempt,
    task: ChildTask,
    stdin: Iterable[bytes] | None = None,
    stdout: Sink | None = None,
) -> Answer:
    """Run the task, and read its answer as hostile input. Raises `Broken`."""
    answer, printed = bytearray(), bytearray()

    def keep_answer(data: bytes) -> None:
        answer.extend(data[: _MAX_ANSWER + 1 - len(answer)])

    def keep_printed(data: bytes) -> None:
        printed[:] = (printed + data)[-1000:]

    sinks = {
        wire.ANSWER: keep_answer,
        wire.STDOUT: stdout or keep_printed,
        wire.STDERR: keep_printed,
    }
    end = attempt.run(task, sinks, stdin)
    notes = result_text.notes_on(end, attempt.policy)
    try:
        fields = None if end["exit_code"] else parse(answer)
    except Failure as failure:
        return Answer({}, failure, notes)
    if fields is None:
        return Answer({}, _crash(attempt, end, printed.decode(errors="replace")), notes)
    if "error" not in fields:
        return Answer(fields, None, notes)
    message = clip(str(fields["error"]), 4000)
    refusal = Failure(message, "invalid_input" if fields.get("invalid") else "tool_failed")
    return Answer(fields, refusal, notes)


def parse(answer: bytes | bytearray) -> Json | None:
    """None unless it is a JSON object. Raises `Failure` if it is too large or too deep."""
    if len(answer) > _MAX_ANSWER:
        raise Failure("The tool's answer is over the limit of 8 MiB.", "tool_failed")
    try:
        parsed = json.loads(answer, parse_constant=int)  # refuses NaN, which is not JSON
    except (ValueError, RecursionError):
        return None
    level = [parsed]
    for _ in range(_MAX_DEPTH):
        nested = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        )
        level = [item for items in nested for item in items]
    if level:
        raise Failure(f"The tool's answer is nested more than {_MAX_DEPTH} deep.", "tool_failed")
    return parsed if isinstance(parsed, dict) else None


def _crash(attempt: Attempt, end: TaskEnd, printed: str) -> Failure:
    error = result_text.error_of(end, attempt.request.timeout, attempt.policy)
    if error and error.code != "exit_status":
        return Failure(error.message, error.code)
    message = f"The tool ended with status {end['exit_code']} and no answer. {readable(printed)}"
    return Failure(message.strip(), "tool_failed")
