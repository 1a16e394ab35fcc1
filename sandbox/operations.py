"""What each kind of request does. Each returns a result or raises a `Failure`."""

import concurrent.futures
import errno
import functools
import json
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import httpx

from fumehood.sandbox import bundle, gc, wording
from fumehood.sandbox.call import Call, Outflow
from fumehood.sandbox.checkpoints import store_failure
from fumehood.sandbox.gate import Gate
from fumehood.sandbox.guest import wire
from fumehood.sandbox.policy import MIB
from fumehood.sandbox.session import Reply
from fumehood.sandbox.transport import GuardedTransport
from fumehood.tools import search, web
from fumehood.tools.custom import TransientError
from fumehood.tools.result import Failure, InvalidInput, Json, Result
from fumehood.tools.retry import with_retries
from fumehood.tools.spec import BUILTIN, WEB_TOOLS, Spec
from fumehood.tools.text import clip, one_line, readable
from fumehood.tools.validate import check_input, problems, users_specs

MAX_STREAM = 256 * MIB  # of exec's stdout and stderr, each
_MAX_ANSWER = 8 * MIB
_MAX_DEPTH = 64
_WEB_SECONDS = 30
_ERRNO_NAMES = list(errno.errorcode.values())


def spec_of(request: Json) -> Spec | None:
    if request["op"] != "tool":
        return None
    return Spec(**request["spec"]) if "spec" in request else BUILTIN[request["name"]]


def needs_container(request: Json) -> bool:
    return request["op"] not in ("park", "gc") and request.get("name") not in (*WEB_TOOLS, "think")


def execute(call: Call) -> Result:
    if not (spec := spec_of(call.request)):
        return _OPERATIONS[call.request["op"]](call)
    arguments = call.request["input"]
    check_input(spec, arguments)
    if spec.source is not None:
        return _users_tool(call, spec, arguments)
    if spec.name == "bash":
        return _command(call, {"op": "bash", "command": "", **arguments})
    if spec.name == "think":
        return Result("Noted.")
    if spec.name in WEB_TOOLS:
        return _web(call, spec.name, arguments)
    task = {"op": f"files.{spec.name}", "arguments": {**arguments, "limit": call.limit - 2000}}
    answer = _answer(call, task, save=spec.name in ("write", "edit"))
    try:
        return wording.file_result(answer, call.limit)
    except (ValueError, TypeError, KeyError):
        raise Failure("The sandbox sent an image that is not valid.", "tool_failed") from None


def _command(call: Call, task: Json) -> Result:
    task |= {"limit": call.limit, "live": call.request.get("live", False)}
    reply = call.run(task, {wire.STDOUT: functools.partial(call.show, wire.STDOUT)}, save=True)
    return wording.command_result(reply, call.timeout, call.box.policy, call.limit)


def _check(call: Call) -> Result:
    """The user's own test. It runs apart from the shell, whose state the model controls."""
    argv = ["bash", "-c", f"exec 2>&1\n{call.request['command']}"]
    return _command(call, {"op": "exec", "argv": argv, "answers": False})


def _exec(call: Call) -> Result:
    flows = {stream: Outflow(call, stream, MAX_STREAM) for stream in (wire.STDOUT, wire.STDERR)}
    task = {"op": "exec", "answers": False, **call.request["process"]}
    reply = call.run(task, {stream: f.write for stream, f in flows.items()}, call.stdin(), True)
    error = wording.error_of(reply, call.timeout, call.box.policy)
    stdout, stderr = (flow.close() for flow in flows.values())
    data = {"exit_code": reply.exit_code, "stdout": stdout, "stderr": stderr}
    return Result(error.message if error else "Done.", data, error)


def _transfer(call: Call) -> Result:
    function = call.request["function"]
    limit = sum(call.box.policy.mounts.values())
    flow, arguments = Outflow(call, wire.STDOUT, 2 * limit), call.request["arguments"]
    if function in ("read_bytes", "pack", "manifest"):
        arguments["limit"] = limit
    task = {"op": f"transfer.{function}", "arguments": arguments}
    try:
        answer = _answer(
            call, task, call.stdin(), flow.write, function in ("write_bytes", "unpack")
        )
    except _Refusal as refusal:
        return Result.failed("tool_failed", str(refusal), {"errno": refusal.errno})
    text = one_line(str(answer.get("text", "Done.")), 500)
    return Result(text, {"stdout": flow.close(), "policy": call.box.policy.to_json()})


class _Refusal(Failure):
    """The guest's child answered with an error."""

    def __init__(self, answer: Json) -> None:
        message = clip(str(answer["error"]), 4000)
        super().__init__(message, "invalid_input" if answer.get("invalid") else "tool_failed")
        self.errno = answer.get("errno") if answer.get("errno") in _ERRNO_NAMES else None
        self.transient = answer.get("transient") is True


def _answer(
    call: Call,
    task: Json,
    stdin: Iterable[bytes] | None = None,
    stdout: Callable[[bytes], None] | None = None,
    save: bool = False,
) -> Json:
    """Run a child that answers in JSON on its own descriptor."""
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
    reply = call.run(task, sinks, stdin, save)
    if len(answer) > _MAX_ANSWER:
        raise Failure("The tool's answer is over the limit of 8 MiB.", "tool_failed")
    parsed = None if reply.exit_code else _parse(answer)
    if parsed is None:
        raise _crash(call, reply, readable(printed.decode(errors="replace")).strip())
    if "error" in parsed:
        raise _Refusal(parsed)
    return parsed


def _parse(answer: bytearray) -> Json | None:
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


def _crash(call: Call, reply: Reply, printed: str) -> Failure:
    error = wording.error_of(reply, call.timeout, call.box.policy)
    if error and error.code != "exit_status":
        return Failure(error.message, error.code)
    message = f"The tool ended with status {reply.exit_code} and no answer. {printed}"
    return Failure(message.strip(), "tool_failed")


def _ask_users_file(call: Call, source: str, tool: str | None, arguments: Any) -> Any:
    request = json.dumps({"source": source, "tool": tool, "input": arguments}).encode()
    message = bundle.users_tool_program() + request
    chunks = (message[at : at + wire.CHUNK] for at in range(0, len(message), wire.CHUNK))
    task = {"op": "exec", "argv": ["python3", "-c", bundle.BOOT]}
    try:
        return _answer(call, task, chunks).get("value")
    except _Refusal as refusal:
        raise TransientError(str(refusal)) if refusal.transient and tool else refusal from None


def _users_tool(call: Call, spec: Spec, arguments: Json) -> Result:
    attempt = functools.partial(_ask_users_file, call, spec.source or "", spec.name, arguments)
    try:
        value = with_retries(attempt, spec.repeatable, call.deadline, call.cancel)
    finally:
        if not spec.stateless:
            call.save()
    if spec.output_schema and (wrong := problems(spec.output_schema, value)):
        raise Failure(f"{spec.name} broke its declared return shape: {wrong}.", "tool_failed")
    return Result("", value)


def _describe(call: Call) -> Result:
    try:
        specs = users_specs(_ask_users_file(call, call.request["source"], None, None), "")
    except Failure as error:
        raise InvalidInput(str(error)) from None
    return Result("Done.", [vars(spec) for spec in specs])


def _web(call: Call, name: str, arguments: Json) -> Result:
    # Its own gate, so that each of several calls at once gets its own record.
    gate = Gate(call.box.policy.rules, call.box.host.config.egress)
    seconds = min(call.timeout, _WEB_SECONDS)
    deadline = time.monotonic() + seconds
    client = httpx.Client(transport=GuardedTransport(gate), timeout=10, trust_env=False)
    if name == "web_search":
        attempt = functools.partial(
            search.search, client, deadline, call.request["search"], **arguments
        )
    else:
        attempt = functools.partial(web.fetch, client, deadline, **arguments)
    outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def work() -> None:
        try:
            outcome.set_result(with_retries(attempt, True, deadline, call.cancel))
        except Exception as error:
            outcome.set_exception(error)

    # In a thread, because neither DNS nor a server that drips its headers heeds a deadline.
    threading.Thread(target=work, daemon=True).start()
    try:
        while not concurrent.futures.wait([outcome], 0.1).done:
            if call.cancel.is_set():
                raise Failure("The call was cancelled.", "cancelled")
            if time.monotonic() > deadline:
                raise Failure(f"Timed out after {seconds:g} s.", "timeout")
        return outcome.result()
    finally:
        client.close()
        call.network = gate.take_attempts()


def _park(call: Call) -> Result:
    if call.box.is_open:
        call.save()  # for what background jobs have written
    return Result("Parked.")


def _gc(call: Call) -> Result:
    try:
        return Result("Done.", gc.collect(call.box.host.ledger, call.box.host.store))
    except OSError as error:
        raise store_failure("collecting", error) from None


_OPERATIONS: dict[str, Callable[[Call], Result]] = {
    "exec": _exec,
    "check": _check,
    "transfer": _transfer,
    "describe": _describe,
    "park": _park,
    "gc": _gc,
}
