"""What each kind of request does. A request that fails gives an error result or a `Failure`."""

import concurrent.futures
import contextlib
import functools
import json
import os
import threading
import time
from typing import Any, assert_never

import httpx

from fumehood.sandbox.checkpoints import syncing, version1
from fumehood.sandbox.checkpoints.state import State
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.container import bundle, contents, images
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.protocol import UseTool
from fumehood.sandbox.egress.transport import GuardedTransport
from fumehood.sandbox.guest import wire
from fumehood.sandbox.guest.messages import Bash, FileTool, Program, Transfer
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.caller_stream import Output
from fumehood.sandbox.worker.handlers import checkpoint_reads, receive_upload
from fumehood.sandbox.worker.handlers.json_tasks import Answer, ask
from fumehood.sandbox.worker.lanes.workspace import Workspace
from fumehood.sandbox.worker.result_text import Executed
from fumehood.tools.decorator import TransientError
from fumehood.tools.result import Failure, InvalidInput, Json, Result
from fumehood.tools.retry import with_retries
from fumehood.tools.spec import MAX_OUTPUT, WEB_TOOLS
from fumehood.tools.text import one_line
from fumehood.tools.validate import check_input, problems, users_specs
from fumehood.tools.web import fetch, search

_WEB_SECONDS = 30


def execute(attempt: Attempt) -> Executed:
    """Do what the request asks. Raises `Broken` if the container is lost."""
    if getattr(attempt.request, "user", None) is not None and not attempt.policy.root:
        raise InvalidInput("only a sandbox with root can act as another user")
    match request := attempt.request:
        case UseTool():
            return _use_tool(attempt, request)
        case protocol.Exec():
            return _exec(attempt, request)
        case protocol.Check():
            argv = ["-c", f"exec 2>&1\n{request.command}"]
            return _command(attempt, Program(op="program", needs="bash", argv=argv), MAX_OUTPUT)
        case protocol.DescribeTools():
            return _describe(attempt, request.source)
        case protocol.DescribeServer():
            return Executed(_mcp_client().describe(attempt, request.server))
        case protocol.Survey():
            answer = ask(attempt, Transfer(op="transfer", name="survey", arguments={})).checked()
            programs = one_line(str(answer.get("text")), 500)
            policy = attempt.policy.to_json() | {"workdir": answer.get("workdir")}
            found = answer.get("instructions")
            notes = [str(part)[:50_000] for part in found[:2]] if isinstance(found, list) else []
            return Executed(Result(programs, {"policy": policy, "instructions": notes}))
        case protocol.FindImage():
            image, _ = images.prepare(attempt.services.engine, attempt.policy, attempt.sandbox.note)
            workdir = contents.default_workdir(image, is_root=True)
            return Executed(Result("Done.", {"id": image["Id"], "workdir": workdir}))
        case protocol.WriteFile():
            return _write_file(attempt, request)
        case protocol.ReadFile() | protocol.ReadTree():
            return _read(attempt, request)
        case protocol.LayInput() | protocol.Save() | protocol.Rebase() | protocol.Rewind():
            _change_history(attempt, request)
            return Executed(Result("Done."))
        case protocol.FillWorkspace():
            receive_upload.fill(attempt, request)
            return Executed(Result("Done."))
        case protocol.SyncInput():
            return Executed(Result("Done.", _sync(attempt, request)))
        case protocol.PutFiles():
            return Executed(_put_files(attempt, request))
        case protocol.Park():
            attempt.sandbox.settle()
            return Executed(Result("Parked.", attempt.sandbox.volatile()))
        case (
            protocol.StoreInput()
            | protocol.ListChanges()
            | protocol.ReadFiles()
            | protocol.ExportFiles()
            | protocol.CollectGarbage()
        ):
            return Executed(checkpoint_reads.execute(attempt, request))
        case _:
            assert_never(request)


def _use_tool(attempt: Attempt, request: UseTool) -> Executed:
    given = request.input
    check_input(request.tool, given)
    if request.tool.server:
        return Executed(_mcp_client().use(attempt, request))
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
    return answer.executed(lambda fields: result_text.file_result(fields, request.limit))


def _mcp_client() -> Any:
    try:
        from fumehood.sandbox.worker.mcp import mcp_client
    except ModuleNotFoundError:
        raise Failure(
            "MCP servers need fumehood's `mcp` extra on the worker. Install it."
        ) from None
    return mcp_client


def _command(attempt: Attempt, task: Bash | Program, limit: int) -> Executed:
    task["limit"], task["live"] = limit, attempt.request.live
    end = attempt.run(task, {wire.STDOUT: attempt.live_output(wire.STDOUT)})
    result = result_text.command_result(end, attempt.request.timeout, attempt.policy, limit)
    return Executed(result, result_text.notes_on(end, attempt.policy))


def _exec(attempt: Attempt, request: protocol.Exec) -> Executed:
    output = Output(attempt.caller, request.live, request.limit)
    task = Program(
        op="program", argv=request.argv, env=request.env, cwd=request.cwd, user=request.user
    )
    sinks = {kind: output.sink(kind) for kind in (wire.STDOUT, wire.STDERR)}
    end = attempt.run(task, sinks, attempt.caller.input(request.stdin))
    error = result_text.error_of(end, request.timeout, attempt.policy)
    data = {"exit_code": end["exit_code"], **output.finish()}
    result = Result(error.message if error else "Done.", data, error)
    return Executed(result, result_text.notes_on(end, attempt.policy))


def _write_file(attempt: Attempt, request: protocol.WriteFile) -> Executed:
    arguments = {"path": request.path, "size": request.size}
    task = Transfer(op="transfer", name="write_bytes", arguments=arguments, user=request.user)
    answer = ask(attempt, task, attempt.caller.input(request.stdin))
    if answer.failure and not answer.fields and attempt.container:  # it was killed halfway
        attempt.container.session.end(Broken("a file was left half-written"))
        raise answer.failure
    return answer.executed(lambda _: Result("Done."))


def _read(attempt: Attempt, request: protocol.ReadFile | protocol.ReadTree) -> Executed:
    room, is_tree = attempt.policy.room, isinstance(request, protocol.ReadTree)
    arguments = {"path": request.path, "limit": room}
    task = Transfer(
        op="transfer", name="read_tree" if is_tree else "read_bytes", arguments=arguments
    )
    if isinstance(request, protocol.ReadFile):
        task["user"] = request.user
        arguments["limit"] = room if request.limit is None else min(request.limit, room)
    output = Output(attempt.caller, request.live, 2 * room)
    answer = ask(attempt, task, None, output.sink(wire.STDOUT))
    return answer.executed(lambda _: Result("Done.", output.finish()))


def _change_history(
    attempt: Attempt, request: protocol.LayInput | protocol.Save | protocol.Rebase | protocol.Rewind
) -> None:
    workspace = attempt.sandbox
    assert isinstance(workspace, Workspace)
    if isinstance(request, protocol.Rewind):
        workspace.rewind(request.checkpoint)
    elif isinstance(request, protocol.Rebase):
        workspace.rebase(attempt.id, request)
    elif isinstance(request, protocol.Save):
        workspace.history.current()  # converts what 0.1.0 stored
        workspace.settle()
    else:
        workspace.lay(functools.partial(_with_input, attempt, request))


def _merged(trees: Trees, state: str, tree: str, paths: list[str]) -> dict[bytes, syncing.Merged]:
    """What the caller made of each path, beside what it saw there in `state`."""
    seen, ref = State.load(trees.blocks, state).workspace, bytes.fromhex(tree)
    return {
        path: syncing.Merged(
            trees.find(ref, b"v%d" % n), trees.find(ref, b"b%d" % n), trees.find(seen, path)
        )
        for n, path in enumerate(map(os.fsencode, paths))
    }


def _sync(attempt: Attempt, request: protocol.SyncInput) -> Json:
    workspace, outcome = attempt.sandbox, []
    assert isinstance(workspace, Workspace)

    def with_edits(state: State, trees: Trees) -> State:
        if syncing.earlier(state, request.source) is None:
            raise InvalidInput("the sandbox was rewound to before that input went in")
        merged = _merged(trees, request.state, request.merged, request.paths)
        new, spared = bytes.fromhex(request.tree), set(map(os.fsencode, request.spared))
        outcome.append(syncing.sync(trees, state, request.source, new, merged, spared))
        return state if outcome[0].contested else outcome[0].state

    workspace.lay(with_edits)
    if contested := outcome[0].contested:
        return {"contested": list(map(os.fsdecode, contested))}
    changes = [(verb, os.fsdecode(path)) for verb, path in outcome[0].changes]
    news = result_text.synced(changes)
    if news and request.tells:
        workspace.tell_model(news)
    return {"contested": [], "changes": changes, "news": news}


def _put_files(attempt: Attempt, request: protocol.PutFiles) -> Result:
    workspace, outcome = attempt.sandbox, []
    assert isinstance(workspace, Workspace)

    def with_files(state: State, trees: Trees) -> State:
        files = _merged(trees, request.state, request.tree, request.paths)
        outcome.append(syncing.put(trees, state, files))
        return state if outcome[0].contested else outcome[0].state

    workspace.lay(with_files)
    changes = [(verb, os.fsdecode(path)) for verb, path in outcome[0].changes]
    return result_text.taken(changes, request.marked, list(map(os.fsdecode, outcome[0].contested)))


def _with_input(attempt: Attempt, request: protocol.LayInput, state: State, trees: Trees) -> State:
    if request.fresh:
        return state.refreshed(
            trees, [(i["source"], bytes.fromhex(i["tree"])) for i in request.fresh]
        )
    if request.source:
        return state.with_input(trees, request.source, bytes.fromhex(request.tree))
    ledger = attempt.services.ledger
    chunks = (ledger.archive_v1(attempt.id, chunk=n) or b"" for n in range(request.archive))
    record = ledger.inputs_v1(attempt.sandbox.name)[attempt.id]
    return state.with_input(trees, *version1.queued_input(trees, chunks, record))


def _ask_users_file(attempt: Attempt, source: str, tool: str | None, arguments: Any) -> Answer:
    question = json.dumps({"source": source, "tool": tool, "input": arguments}).encode()
    message = bundle.users_tool_program() + question
    chunks = (message[at : at + wire.CHUNK] for at in range(0, len(message), wire.CHUNK))
    task = Program(op="program", needs="python", argv=["-c", bundle.BOOT], answers=True)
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
        room = request.limit - result_text.NOTES_ROOM
        once = functools.partial(fetch.fetch, client, deadline, room, **request.input)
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
