"""Starts a process that outlives its call. See `contract/processes.py`."""

import base64

from fumehood.sandbox.container import bundle
from fumehood.sandbox.contract.protocol import StartProcess
from fumehood.sandbox.guest import wire
from fumehood.sandbox.guest.messages import StartKept
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.handlers import json_tasks
from fumehood.sandbox.worker.result_text import Executed
from fumehood.tools.result import Failure, Result

# Most commands end within this long, and then need nothing but their one call.
_WAIT_SECONDS = 0.04


def start(attempt: Attempt, request: StartProcess) -> Executed:
    """Start the request's process. The result's data has the fields of a `ProcessNews`."""
    task = StartKept(
        op="start_kept",
        program="watcher" if request.program == "watcher" else "argv",
        argv=request.argv,
        env=request.env,
        cwd=request.cwd,
        user=request.user,
        terminal=request.terminal,
        tag=request.tag,
        description=request.description,
        input="",
        keeps_input=request.keeps_input,
        lifetime=request.lifetime,
        opens_model_port=request.opens_model_port,
        wait=0 if request.terminal or request.keeps_input else _WAIT_SECONDS,
    )
    if request.program == "kernel":
        task["argv"] = ["python3", "-c", bundle.BOOT]
        task["input"] = base64.b64encode(bundle.cell_stream_program()).decode()
    answer = bytearray()
    end = attempt.run(task, {wire.ANSWER: json_tasks.answer_sink(answer)})
    news = json_tasks.parse_untrusted_object(answer)
    if news is None:
        raise Failure("The process was stopped as it started.", "cancelled")
    return Executed(Result("Done.", news), result_text.task_notes(end, attempt.policy))
