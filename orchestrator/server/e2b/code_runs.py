"""E2B's `run_code`. A context of Python is a kept kernel, and bash is the sandbox's own shell."""

import base64
import contextlib
import json
import secrets
import shlex
import signal
import time
from collections.abc import Iterator
from typing import Annotated, Any

import pydantic

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.http.wire_errors import TooLarge
from fumehood.orchestrator.server.e2b import e2b_doors
from fumehood.orchestrator.server.e2b.e2b_doors import E2bJob, Inside, SandboxDoor
from fumehood.orchestrator.server.e2b.refusals import NotServed
from fumehood.orchestrator.server.exchange import ClientGone
from fumehood.orchestrator.server.visit import Visit, to_json
from fumehood.orchestrator.service.backend.process_service import from_sandbox, printed_lines
from fumehood.orchestrator.service.backend.tokens import StoredToken
from fumehood.sandbox.config.models import Model, parsed_by
from fumehood.sandbox.config.values import MIB, quoted
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.attachments import UseProcess
from fumehood.sandbox.contract.variables import parse_variables
from fumehood.tools.result import Failure, InvalidInput, Json, Missing
from fumehood.tools.spec import MAX_TIMEOUT

_DEFAULT_CONTEXT = "default"
_MAX_CONTEXTS = 32
_MAX_CODE_BYTES = 8 * MIB
_VARIABLES_GONE = "[This is a new interpreter. The earlier variables and imports are gone.]\n"
_FIELD_BY_MEDIA_TYPE = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "text/latex": "latex",
    "application/json": "json",
    "application/javascript": "javascript",
}


class _Cell(Model):
    """Some code to run."""

    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: Annotated[dict[str, str] | None, parsed_by(parse_variables)] = None


class _NewContext(Model):
    """A context to make."""

    language: str = "python"
    cwd: str = ""


class _KernelMessage(Model):
    """The fields of a kernel's messages that E2B's results have."""

    execution_count: int | None = None
    name: str = ""
    text: str = ""
    data: Json = pydantic.Field(default_factory=dict)
    ename: str = ""
    evalue: str = ""
    traceback: list[str] = pydantic.Field(default_factory=list)


class ContextDoor(SandboxDoor):
    """A route about contexts, for which the SDKs send only the key of the sandbox's ports."""

    def secret_in(self, visit: Visit) -> str:
        """Return the access key that a request shows, or else its key for ports."""
        traffic_key = visit.connection.headers.get("E2B-Traffic-Access-Token", "")
        return super().secret_in(visit) or traffic_key

    def is_proven(self, visit: Visit, token: StoredToken) -> bool:
        """Return whether a request has either key that a token gives to its sandbox."""
        traffic_key = e2b_doors.traffic_key(token, e2b_doors.target_of(visit).sandbox)
        is_traffic_key = e2b_doors.is_same(self.secret_in(visit), traffic_key)
        return is_traffic_key or super().is_proven(visit, token)


class ExecuteDoor(SandboxDoor):
    """The route whose reply is lines of JSON, which its handler sends as they come."""

    async def handle(self, visit: Visit) -> None:
        """Send the handler's lines. Nothing is sent in between, as the SDKs time the silence."""
        await e2b_doors.send_as_body(await self.start(visit), "application/x-ndjson")


def _contexts(inside: Inside) -> dict[str, Json]:
    """Return the "cwd" of each of a sandbox's contexts by its id, and whether it "has_run"."""
    stored = inside.job.visit.backend.e2b.find("contexts", inside.id) or {}
    default = {_DEFAULT_CONTEXT: {"cwd": inside.sandbox.cwd, "has_run": False}}
    return default | dict(stored.get("by_id", {}))


def _context(inside: Inside, context_id: str) -> Json:
    """Return one of a sandbox's contexts. Raises `Missing`."""
    if context := _contexts(inside).get(context_id):
        return context
    raise Missing(f"there is no context {quoted(context_id)}")


@contextlib.contextmanager
def _changing_contexts(inside: Inside) -> Iterator[dict[str, Json]]:
    """Yield a sandbox's contexts, and store them as the block leaves them."""
    backend = inside.job.visit.backend
    with backend.lock(f"e2b-{inside.id}-contexts", "waiting for another change of a context"):
        contexts = _contexts(inside)
        yield contexts
        backend.e2b.store("contexts", inside.id, {"by_id": contexts})


def _described(context_id: str, context: Json) -> Json:
    """Return a context as E2B describes it."""
    return {"id": context_id, "language": "python", "cwd": context["cwd"]}


def list_contexts(job: E2bJob) -> list[Json]:
    """List a sandbox's contexts."""
    return [_described(*item) for item in _contexts(Inside(job)).items()]


def create_context(job: E2bJob) -> Json:
    """Make a context, whose kernel starts with its first code."""
    inside = Inside(job)
    asked = _NewContext.parse(job.fields)
    if asked.language.lower() != "python":
        raise NotServed(f"contexts of {quoted(asked.language)}", "Only Python has several.")
    context_id = secrets.token_hex(16)
    with _changing_contexts(inside) as contexts:
        if len(contexts) >= _MAX_CONTEXTS:
            raise InvalidInput(f"a sandbox may have {_MAX_CONTEXTS} contexts; remove some")
        contexts[context_id] = {"cwd": inside.path(asked.cwd), "has_run": False}
    return _described(context_id, contexts[context_id])


def _reach(context_id: str) -> UseProcess:
    """Return a request that finds a context's kernel, and does nothing to it."""
    return UseProcess(tag=f"context {context_id}")


def end_context(job: E2bJob) -> Json:
    """End a context's kernel. The method DELETE also removes the context."""
    inside = Inside(job)
    context_id = job.visit.connection.path_params["context"]
    _context(inside, context_id)
    inside.kill_process(_reach(context_id))
    with _changing_contexts(inside) as contexts:
        context = contexts.pop(context_id, None)
        if context and job.visit.connection.scope["method"] != "DELETE":
            contexts[context_id] = context | {"has_run": False}
    return {}


def _send_line(job: E2bJob, kind: str, **fields: Any) -> None:
    """Send one line of the reply. Raises `ClientGone`."""
    job.exchange.send(to_json({"type": kind, **fields}) + b"\n")


def _send_text(job: E2bJob, stream: str, text: str) -> None:
    """Send what the code has printed on "stdout" or "stderr"."""
    _send_line(job, stream, text=text, timestamp=time.time_ns())


def execute(job: E2bJob) -> None:
    """Run some code, and send what it gives. It is interrupted if the client hangs up."""
    inside = Inside(job)
    cell = _Cell.parse(job.given_fields)
    language = (cell.language or "python").lower()
    if len(cell.code) > _MAX_CODE_BYTES:
        raise TooLarge("the code is over the limit of 8 MiB")
    if language == "bash":
        _run_bash(inside, cell)
        return
    if language != "python":
        raise NotServed(f"the language {quoted(language)}", "It runs Python and bash.")
    context_id = cell.context_id or _DEFAULT_CONTEXT
    context = _context(inside, context_id)
    backend = job.visit.backend
    with backend.lock(f"e2b-{inside.id}-{context_id}", "waiting for the context's other code"):
        if job.stop.is_set():
            raise ClientGone
        try:
            _run_in_kernel(inside, context_id, cell)
        except Missing:
            _start_kernel(inside, context_id, context)
            _run_in_kernel(inside, context_id, cell)
    backend.sandboxes.save(inside.id)


def _start_kernel(inside: Inside, context_id: str, context: Json) -> None:
    """Start a context's kernel, and tell the client if an earlier one had variables."""
    request = protocol.StartProcess(
        program="kernel",
        cwd=context["cwd"],
        user=inside.user,
        keeps_input=True,
        tag=_reach(context_id).tag,
    )
    inside.processes.start(request, inside.job.stop)
    if context["has_run"]:
        _send_text(inside.job, "stderr", _VARIABLES_GONE)
    else:
        with _changing_contexts(inside) as contexts:
            contexts[context_id] = context | {"has_run": True}


def _run_in_kernel(inside: Inside, context_id: str, cell: _Cell) -> None:
    """Run a cell in a context's kernel. Raises `Missing` if that is not running."""
    job = inside.job
    cell_id = secrets.token_hex(8)
    line = to_json({"id": cell_id, "code": cell.code, "env": cell.env_vars}) + b"\n"
    request = _reach(context_id).replace(input=base64.b64encode(line).decode(), follows=True)
    own_start = json.dumps([cell_id])[:-1].encode()
    complaints = bytearray()
    try:
        with inside.processes.using(request, job.stop) as answers:
            for printed in printed_lines(answers, complaints):
                if printed.startswith(own_start):
                    _, kind, message = from_sandbox(tuple[str, str, _KernelMessage], printed)
                    if kind == "done":
                        return
                    _send_message(job, kind, message)
    except (ClientGone, Failure) as error:
        if not isinstance(error, Missing):
            inside.kill_process(_reach(context_id), signal.SIGINT)
        raise
    why = (
        f"The interpreter ended, and its variables are gone. {complaints.decode(errors='replace')}"
    )
    _send_line(job, "error", name="InterpreterEnded", value=why.strip(), traceback="")


def _send_message(job: E2bJob, kind: str, message: _KernelMessage) -> None:
    """Send the line that E2B has for a kernel's message."""
    if kind == "execute_input":
        _send_line(job, "number_of_executions", execution_count=message.execution_count)
    elif kind == "stream":
        _send_text(job, "stderr" if message.name == "stderr" else "stdout", message.text)
    elif kind == "error":
        traceback = "\n".join(message.traceback)
        _send_line(job, "error", name=message.ename, value=message.evalue, traceback=traceback)
    else:
        extra = dict(message.data)
        fields = {
            name: extra.pop(key) for key, name in _FIELD_BY_MEDIA_TYPE.items() if key in extra
        }
        text = fields.get("text")
        if isinstance(text, str) and text[:1] in ("'", '"') and text[1:].endswith(text[0]):
            fields["text"] = text[1:-1]  # E2B gives a string without its quotes.
        _send_line(job, "result", is_main_result=kind == "execute_result", extra=extra, **fields)


def _run_bash(inside: Inside, cell: _Cell) -> None:
    """Run a cell in the sandbox's shell, which keeps its folder and its variables."""
    job = inside.job
    command = cell.code
    if cell.env_vars:
        pairs = (f"{shlex.quote(name)}={shlex.quote(text)}" for name, text in cell.env_vars.items())
        command = f"{' '.join(pairs)} eval {shlex.quote(command)}"
    call = requests.ToolCall(tool="bash", input={"command": command}, timeout=MAX_TIMEOUT)
    result = job.service.sandboxes.run_tool(inside.id, call, None, job.stop)
    if not result.data:
        result.checked()
    for note in result.notes:
        _send_text(job, "stderr", f"[{note}]\n")
    if result.data["output"]:
        _send_text(job, "stdout", result.data["output"])
    if result.error:
        _send_line(job, "error", name=result.error.code, value=result.error.message, traceback="")
