"""The `python` tool, which runs code in a Jupyter kernel that lasts from call to call."""

from fumehood.sandbox.container import bundle
from fumehood.sandbox.contract.protocol import UseTool
from fumehood.sandbox.guest import wire
from fumehood.sandbox.guest.messages import PythonCell, TaskEnd
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.handlers import json_tasks
from fumehood.sandbox.worker.result_text import Executed
from fumehood.tools.in_sandbox.image_files import MAX_PER_RESULT
from fumehood.tools.result import NO_OUTPUT, Error, Json, Result
from fumehood.tools.text import one_line

_VARIABLES_GONE = "Its variables and imports are gone, and the next call gets a new one."
_ENDED_BEFORE = (
    "The Python interpreter had ended since the last cell, so this one ran in a new interpreter, "
    "without the earlier variables and imports."
)
_MAX_MESSAGE_CHARACTERS = 500


def use(attempt: Attempt, request: UseTool) -> Executed:
    """Run the code in the tool's input, which matches its schema, and return the result.

    The data has the "output", the "value" of the last expression, the "results" that were shown
    and the "exception". Raises `Failure` if the kernel's answer is too large or too deep.
    """
    task = PythonCell(
        op="python",
        code=request.input.get("code", ""),
        restart=request.input.get("restart", False),
        driver=bundle.kernel_driver_program(),
        limit=request.limit,
        live=request.live,
    )
    encoded = bytearray()
    sinks = {
        wire.STDOUT: attempt.live_output_sink(wire.STDOUT),
        wire.ANSWER: json_tasks.answer_sink(encoded),
    }
    end = attempt.run(task, sinks)
    answer = json_tasks.parse_untrusted_object(encoded) or {}
    output = result_text.clipped_output(end, request.limit)
    data = {
        "output": output,
        "value": answer.get("value"),
        "results": answer.get("results", []),
        "exception": answer.get("exception"),
    }
    error = _stop_error(attempt, end) or _exception_error(answer)
    notes = result_text.task_notes(end, attempt.policy)
    if end["variables"] == "lost_before":
        notes.append(_ENDED_BEFORE)
    text = output if output.strip() else NO_OUTPUT
    if end["stopped"] or end["variables"] == "lost":
        assert error
        text = f"{text.rstrip()}\n[{error.message}]"
    images = _image_blocks(answer, error, notes)
    content = [{"type": "text", "text": text}, *images] if images else text
    return Executed(Result(content, data, error), notes)


def _stop_error(attempt: Attempt, end: TaskEnd) -> Error | None:
    """Return the error of a cell that was stopped, or whose interpreter ended, or else None."""
    has_ended = end["variables"] == "lost"
    if end["stopped"]:
        outcome = "The code was interrupted, and the variables are kept."
        if has_ended:
            outcome = f"The interpreter did not heed an interrupt and was killed. {_VARIABLES_GONE}"
        if end["stopped"] == "cancelled":
            return Error("cancelled", f"The call was cancelled. {outcome}")
        return Error("timeout", f"Timed out after {attempt.request.timeout:g} s. {outcome}")
    if not has_ended:
        return None
    error = result_text.task_error(end, attempt.request.timeout, attempt.policy)
    if error and error.code == "out_of_memory":
        return Error(error.code, f"{error.message} The interpreter was killed. {_VARIABLES_GONE}")
    status = end["exit_code"]
    return Error("tool_failed", f"The interpreter ended with status {status}. {_VARIABLES_GONE}")


def _exception_error(answer: Json) -> Error | None:
    """Return the error for the exception in a cell's answer, or None if it has none."""
    raised = answer.get("exception")
    if not isinstance(raised, dict):
        return None
    summary = f"{raised.get('name')}: {raised.get('message')}".removesuffix(": ")
    return Error("tool_failed", one_line(summary, _MAX_MESSAGE_CHARACTERS))


def _image_blocks(answer: Json, error: Error | None, notes: list[str]) -> list[Json]:
    """Return the pictures in a cell's answer as content blocks. `notes` names any left out."""
    pictures = answer.get("images")
    if not isinstance(pictures, list) or not pictures:
        return []
    if error:  # The model's API takes only text in an error.
        notes.append("The pictures were left out, because the cell failed.")
        return []
    blocks = [result_text.image_block(picture) for picture in pictures[:MAX_PER_RESULT]]
    if not all(blocks):
        notes.append("A picture was left out: it is too large, or not valid.")
    return [block for block in blocks if block]
