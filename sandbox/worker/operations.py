"""What each kind of request does. A request that fails gives an error result or a `Failure`."""

import concurrent.futures
import contextlib
import functools
import json
import threading
import time
from collections.abc import Iterator
from typing import Any, assert_never

import httpx

from fumehood.sandbox import protocol
from fumehood.sandbox.checkpoints import gc
from fumehood.sandbox.checkpoints.store import store_failure
from fumehood.sandbox.container import bundle
from fumehood.sandbox.egress.transport import GuardedTransport
from fumehood.sandbox.guest import wire
from fumehood.sandbox.guest.messages import Bash, FileTool, Program, Transfer
from fumehood.sandbox.options import MIB
from fumehood.sandbox.protocol import Stdin, UseTool
from fumehood.sandbox.queue import blobs
from fumehood.sandbox.worker import wording
from fumehood.sandbox.worker.answers import Answer, ask
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.wording import Executed
from fumehood.tools.decorator import TransientError
from fumehood.tools.result import Failure, InvalidInput, Json, Result
from fumehood.tools.retry import with_retries
from fumehood.tools.spec import MAX_OUTPUT, WEB_TOOLS
from fumehood.tools.text import one_line
from fumehood.tools.validate import check_input, problems, users_specs
from fumehood.tools.web import fetch, search

MAX_STREAM = 256 * MIB  # of exec's stdout and stderr, each
_WEB_SECONDS = 30


def execute(attempt: Attempt) -> Executed:
    """Do what the request asks. Raises `Broken` if the container is lost."""
    room = sum(attempt.policy.mounts.values())
    match request := attempt.request:
        case UseTool():
            return _use_tool(attempt, request)
        case protocol.Exec():
            return _exec(attempt, request)
        case protocol.Check():
            argv = ["bash", "-c", f"exec 2>&1\n{request.command}"]
            return _command(attempt, Program(op="program", argv=argv), MAX_OUTPUT)
        case protocol.DescribeTools():
            return _describe(attempt, request.source)
        case protocol.Survey():
            answer = ask(attempt, Transfer(op="transfer", name="survey", arguments={})).checked()
            programs = one_line(str(answer.get("text")), 500)
            return Executed(Result(programs, {"policy": attempt.policy.to_json()}))
        case protocol.WriteFile():
            arguments = {"path": request.path, "size": request.size}
            task = Transfer(op="transfer", name="write_bytes", arguments=arguments)
            return _transfer(attempt, task, request.stdin)
        case protocol.ReadFile():
            arguments = {"path": request.path, "limit": room}
            return _transfer(
                attempt, Transfer(op="transfer", name="read_bytes", arguments=arguments)
            )
        case protocol.Unpack():
            task = Transfer(op="transfer", name="unpack", arguments={})
            return _transfer(attempt, task, request.stdin)
        case protocol.Pack():
            arguments = {"root": request.root, "limit": room}
            task = Transfer(op="transfer", name="pack", arguments=arguments)
            return _transfer(attempt, task, request.stdin)
        case protocol.Manifest():
            task = Transfer(op="transfer", name="manifest", arguments={"limit": room})
            return _transfer(attempt, task)
        case protocol.Park():
            return Executed(Result("Parked."))
        case protocol.CollectGarbage():
            return _collect_garbage(attempt)
        case _:
            assert_never(request)


def _use_tool(attempt: Attempt, request: UseTool) -> Executed:
    given = request.input
    check_input(request.tool, given)
    if request.spec:
        return _users_tool(attempt, request)
    if request.name == "bash":
        task = Bash(
            op="bash", command=given.get("command", ""), restart=given.get("restart", False)
        )
        return _command(attempt, task, request.limit)
    if request.name == "think":
        return Executed(Result("Noted."))
    if request.name in WEB_TOOLS:
        return Executed(_web(attempt, request))
    arguments = {**given, "limit": request.limit - 2000}
    answer = ask(attempt, FileTool(op="file_tool", name=request.name, arguments=arguments))
    return answer.executed(lambda fields: wording.file_result(fields, request.limit))


def _command(attempt: Attempt, task: Bash | Program, limit: int) -> Executed:
    task["limit"], task["live"] = limit, attempt.request.live
    end = attempt.run(task, {wire.STDOUT: attempt.live_output(wire.STDOUT)})
    result = wording.command_result(end, attempt.request.timeout, attempt.policy, limit)
    return Executed(result, wording.notes_on(end, attempt.policy))


class _Output:
    """Exact bytes on their way to the caller, up to a limit."""

    def __init__(self, attempt: Attempt, stream: int, limit: int) -> None:
        name = f"{attempt.id}:{attempt.token}:{stream}"  # a deposed worker writes elsewhere
        self._blob = blobs.BlobWriter(attempt.services.db, name, attempt.request.timeout)
        self._show, self._room = attempt.live_output(stream), limit

    def write(self, data: bytes) -> None:
        self._blob.write(data[: max(self._room, 0)])
        self._room -= len(data)
        self._show(data)

    def close(self) -> Json:
        return {**self._blob.as_output(), "cut": self._room < 0}


def _input(attempt: Attempt, stdin: Stdin) -> Iterator[bytes] | None:
    return blobs.read_stdin(attempt.services.db, attempt.id, stdin) if stdin else None


def _exec(attempt: Attempt, request: protocol.Exec) -> Executed:
    stdout, stderr = (_Output(attempt, s, MAX_STREAM) for s in (wire.STDOUT, wire.STDERR))
    task = Program(op="program", argv=request.argv, env=request.env, cwd=request.cwd)
    sinks = {wire.STDOUT: stdout.write, wire.STDERR: stderr.write}
    end = attempt.run(task, sinks, _input(attempt, request.stdin))
    error = wording.error_of(end, request.timeout, attempt.policy)
    data = {"exit_code": end["exit_code"], "stdout": stdout.close(), "stderr": stderr.close()}
    result = Result(error.message if error else "Done.", data, error)
    return Executed(result, wording.notes_on(end, attempt.policy))


def _transfer(attempt: Attempt, task: Transfer, stdin: Stdin = 0) -> Executed:
    stdout = _Output(attempt, wire.STDOUT, 2 * sum(attempt.policy.mounts.values()))
    answer = ask(attempt, task, _input(attempt, stdin), stdout.write)
    return answer.executed(lambda _: Result("Done.", {"stdout": stdout.close()}))


def _ask_users_file(attempt: Attempt, source: str, tool: str | None, arguments: Any) -> Answer:
    question = json.dumps({"source": source, "tool": tool, "input": arguments}).encode()
    message = bundle.users_tool_program() + question
    chunks = (message[at : at + wire.CHUNK] for at in range(0, len(message), wire.CHUNK))
    task = Program(op="program", argv=["python3", "-c", bundle.BOOT], answers=True)
    return ask(attempt, task, chunks)


def _users_tool(attempt: Attempt, request: UseTool) -> Executed:
    spec = request.tool

    def once() -> Answer:
        answer = _ask_users_file(attempt, spec.source or "", spec.name, request.input)
        if answer.fields.get("transient") is True:
            raise TransientError(str(answer.failure))
        return answer

    def result(fields: Json) -> Result:
        value = fields.get("value")
        if spec.output_schema and (wrong := problems(spec.output_schema, value)):
            raise Failure(f"{spec.name} broke its declared return shape: {wrong}.", "tool_failed")
        return Result("", value)

    return with_retries(once, spec.repeatable, attempt.deadline, attempt.cancel).executed(result)


def _describe(attempt: Attempt, source: str) -> Executed:
    answer = _ask_users_file(attempt, source, None, None)
    if answer.failure:
        raise InvalidInput(str(answer.failure))
    specs = users_specs(answer.fields.get("value"), "")
    return Executed(Result("Done.", [vars(spec) for spec in specs]))


def _web(attempt: Attempt, request: UseTool) -> Result:
    seconds = min(request.timeout, _WEB_SECONDS)
    deadline, transport = time.monotonic() + seconds, GuardedTransport(attempt.network.gate)
    client = httpx.Client(transport=transport, timeout=10, trust_env=False)
    if request.name == "web_search":
        once = functools.partial(search.search, client, deadline, request.search, **request.input)
    else:
        once = functools.partial(fetch.fetch, client, deadline, **request.input)
    outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def work() -> None:
        try:
            outcome.set_result(with_retries(once, True, deadline, attempt.cancel))
        except Exception as error:
            outcome.set_exception(error)

    # In a thread, because neither DNS nor a server that drips its headers heeds a deadline.
    threading.Thread(target=work, daemon=True).start()
    with contextlib.closing(client):
        while not concurrent.futures.wait([outcome], 0.1).done:
            if attempt.cancel.is_set():
                raise Failure("The call was cancelled.", "cancelled")
            if time.monotonic() > deadline:
                raise Failure(f"Timed out after {seconds:g} s.", "timeout")
        return outcome.result()


def _collect_garbage(attempt: Attempt) -> Executed:
    try:
        return Executed(
            Result("Done.", gc.collect(attempt.services.ledger, attempt.services.store))
        )
    except OSError as error:
        raise store_failure("collecting", error) from None
