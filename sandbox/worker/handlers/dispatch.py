"""Carries out each kind of request. A request that fails gives an error result or a `Failure`."""

import concurrent.futures
import contextlib
import functools
import json
import threading
import time
from typing import Any, assert_never

import httpx

from fumehood.sandbox.container import bundle, contents, image_accounts, images
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.protocol import UseTool
from fumehood.sandbox.egress.transport import GuardedTransport
from fumehood.sandbox.guest import wire
from fumehood.sandbox.guest.messages import Bash, FileTool, Program, Transfer
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.caller_stream import ProgramOutput
from fumehood.sandbox.worker.handlers import (
    change_inputs,
    checkpoint_reads,
    kept_processes,
    python_tool,
    receive_upload,
    service_tool,
)
from fumehood.sandbox.worker.handlers.json_tasks import TaskAnswer, run_json_task
from fumehood.sandbox.worker.lanes.workspace import Workspace
from fumehood.sandbox.worker.result_text import Executed
from fumehood.sandbox.worker.setups import renewal, steps
from fumehood.tools.decorator import TransientError
from fumehood.tools.result import Failure, InvalidInput, Json, Result
from fumehood.tools.retry import with_retries
from fumehood.tools.spec import MAX_OUTPUT, WEB_TOOLS
from fumehood.tools.text import one_line
from fumehood.tools.validate import check_input, parse_user_tools, problems
from fumehood.tools.web import fetch, web_search

_MAX_WEB_SECONDS = 30
# A web tool waits this long for any one step of an HTTP request.
_HTTP_STEP_SECONDS = 10
# A file tool's text must stay this many characters below the result's limit.
_FILE_TOOL_MARGIN = 2000
# A survey passes on this many files of instructions for the model, each of this length at most.
_MAX_INSTRUCTION_FILES = 100
_MAX_INSTRUCTION_CHARACTERS = 50_000
# For a check, a program that the agent has put in ~/.local/bin does not hide one of the image's.
_BEFORE_CHECK = 'exec 2>&1; PATH=${PATH//"$HOME/.local/bin:"/}:$HOME/.local/bin\n'


def execute(attempt: Attempt) -> Executed:
    """Do what the attempt's request asks, and return the result with its notes.

    A request that fails gives an error result, or raises `Failure`. Raises `Broken` if the
    container is lost.
    """
    request = attempt.request
    attempt.policy.check_may_act_as(getattr(request, "user", None))
    match request:
        case UseTool():
            return _use_tool(attempt, request)
        case protocol.Exec():
            return _exec(attempt, request)
        case protocol.StartProcess():
            return kept_processes.start(attempt, request)
        case protocol.ManageFiles():
            return _manage_files(attempt, request)
        case protocol.Check():
            task = Program(op="program", needs="bash", argv=["-c", _BEFORE_CHECK + request.command])
            return _run_command(attempt, task, MAX_OUTPUT)
        case protocol.DescribeTools():
            return _describe_users_tools(attempt, request.source)
        case protocol.DescribeServer():
            return Executed(_import_mcp_client().describe_server(attempt, request.server))
        case protocol.Survey():
            return Executed(_survey(attempt))
        case protocol.DescribeImage():
            return Executed(_describe_image(attempt))
        case protocol.FindImage():
            return Executed(_find_image(attempt))
        case protocol.WriteFile():
            return _write_file(attempt, request)
        case protocol.ReadFile() | protocol.ReadTree():
            return _read_from_container(attempt, request)
        case protocol.LayInput() | protocol.Save() | protocol.Rebase() | protocol.Rewind():
            _change_history(attempt, request)
            return Executed(Result("Done."))
        case protocol.FillWorkspace():
            receive_upload.fill_workspace(attempt, request)
            return Executed(Result("Done."))
        case protocol.SyncInput():
            return Executed(Result("Done.", change_inputs.sync(attempt, request).model_dump()))
        case protocol.PutFiles():
            return Executed(change_inputs.put_files(attempt, request))
        case protocol.RunSetupStep():
            return steps.run(attempt, request)
        case protocol.RefreshSetup():
            return Executed(steps.refresh(attempt, request))
        case protocol.TakeSetup():
            return Executed(renewal.take(attempt, request))
        case protocol.Warm():
            return Executed(Result("Done.", attempt.sandbox.warm(request.count, attempt.cancel)))
        case protocol.Park():
            attempt.sandbox.commit_before_closing()
            return Executed(Result("Parked.", attempt.sandbox.volatile_losses()))
        case (
            protocol.StoreInput()
            | protocol.ListChanges()
            | protocol.ReadFiles()
            | protocol.ExportFiles()
            | protocol.CollectGarbage()
            | protocol.VerifyStore()
            | protocol.MeasureRoom()
            | protocol.StoreHistory()
            | protocol.FetchHistory()
        ):
            return Executed(checkpoint_reads.execute(attempt, request))
        case _:
            assert_never(request)


def _use_tool(attempt: Attempt, request: UseTool) -> Executed:
    """Check a tool's input against its schema, and run the tool: built in, the user's or MCP's."""
    tool_input = request.input
    check_input(request.tool, tool_input)
    if request.tool.server:
        return Executed(_import_mcp_client().use_tool(attempt, request))
    if request.spec:
        return _use_users_tool(attempt, request)
    if request.name == "bash":
        command = tool_input.get("command", "")
        task = Bash(op="bash", command=command, restart=tool_input.get("restart", False))
        return _run_command(attempt, task, request.limit)
    if request.name == "python":
        return python_tool.use(attempt, request)
    if request.name == "service":
        return service_tool.use(attempt, request)
    if request.name == "think":
        return Executed(Result("Noted."))
    if request.name in WEB_TOOLS:
        return Executed(_use_web_tool(attempt, request))
    arguments = {**tool_input, "limit": request.limit - _FILE_TOOL_MARGIN}
    file_task = FileTool(op="file_tool", name=request.name, arguments=arguments)
    answer = run_json_task(attempt, file_task)
    return answer.to_executed(lambda fields: result_text.file_tool_result(fields, request.limit))


def _import_mcp_client() -> Any:
    """Import and return the module `mcp_client`. Raises `Failure` if the `mcp` extra is missing."""
    try:
        from fumehood.sandbox.worker.mcp import mcp_client
    except ModuleNotFoundError:
        raise Failure(
            "MCP servers need fumehood's `mcp` extra on the worker. Install it."
        ) from None
    return mcp_client


def _survey(attempt: Attempt) -> Result:
    """Answer a `Survey` request, with a text that says which programs the image has.

    The data has the granted "policy", the id of the "image", and the "instructions" that the guest
    found, by path.
    """
    task = Transfer(op="transfer", name="survey", arguments={})
    fields = run_json_task(attempt, task).fields_or_raise()
    programs = one_line(str(fields.get("text")), 500)
    policy = attempt.policy.model_dump() | {"workdir": fields.get("workdir")}
    found = fields.get("instructions")
    pairs = found[:_MAX_INSTRUCTION_FILES] if isinstance(found, list) else []
    instructions = {
        one_line(str(pair[0]), 500): str(pair[-1])[:_MAX_INSTRUCTION_CHARACTERS]
        for pair in pairs
        if isinstance(pair, list) and pair
    }
    pin = attempt.sandbox.live_state.image if isinstance(attempt.sandbox, Workspace) else None
    image = pin.final if pin else ""
    return Result(programs, {"policy": policy, "image": image, "instructions": instructions})


def _find_image(attempt: Attempt) -> Result:
    """Prepare the policy's image, and answer with its "id" and the "workdir" it has with root."""
    image, _ = images.prepare(attempt.facilities.engine, attempt.policy, attempt.sandbox.report)
    workdir = contents.default_workdir(image, is_root=True)
    return Result("Done.", {"id": image["Id"], "workdir": workdir})


def _describe_image(attempt: Attempt) -> Result:
    """Answer with the "id" and the "user" of the image that the open container runs on."""
    assert isinstance(attempt.sandbox, Workspace)
    image = attempt.sandbox.image
    return Result("Done.", {"id": image["Id"], "user": image_accounts.image_user(image)})


def _run_command(attempt: Attempt, task: Bash | Program, limit: int) -> Executed:
    """Run a shell command in the guest, and return its output as text within `limit` characters."""
    task["limit"] = limit
    task["live"] = attempt.request.live
    end = attempt.run(task, {wire.STDOUT: attempt.live_output_sink(wire.STDOUT)})
    result = result_text.command_result(end, attempt.request.timeout, attempt.policy, limit)
    return Executed(result, result_text.task_notes(end, attempt.policy))


def _exec(attempt: Attempt, request: protocol.Exec) -> Executed:
    """Run a program apart from the shell, and give the caller its exit code and exact output."""
    output = ProgramOutput(attempt.caller, request.live, request.limit)
    task = Program(
        op="program", argv=request.argv, env=request.env, cwd=request.cwd, user=request.user
    )
    sinks = {kind: output.sink(kind) for kind in (wire.STDOUT, wire.STDERR)}
    end = attempt.run(task, sinks, attempt.caller.input(request.stdin))
    error = result_text.task_error(end, request.timeout, attempt.policy)
    data = {"exit_code": end["exit_code"], **output.finish()}
    result = Result(error.message if error else "Done.", data, error)
    return Executed(result, result_text.task_notes(end, attempt.policy))


def _write_file(attempt: Attempt, request: protocol.WriteFile) -> Executed:
    """Write the caller's bytes to a file in the container.

    If the writing process was killed halfway, this ends the container's session and raises
    `Failure`, so that the call is rolled back.
    """
    arguments = {"path": request.path, "size": request.size}
    task = Transfer(op="transfer", name="write_bytes", arguments=arguments, user=request.user)
    answer = run_json_task(attempt, task, attempt.caller.input(request.stdin))
    if answer.failure and not answer.fields and attempt.container:
        attempt.container.session.end(Broken("a file was left half-written"))
        raise answer.failure
    return answer.to_executed(lambda _: Result("Done."))


def _manage_files(attempt: Attempt, request: protocol.ManageFiles) -> Executed:
    """Look at or change an entry of a folder in the container, and answer with the entries."""
    arguments = request.model_dump(include={"action", "path", "destination", "depth"})
    task = Transfer(op="transfer", name="manage_files", arguments=arguments, user=request.user)
    answer = run_json_task(attempt, task)
    return answer.to_executed(lambda fields: Result("Done.", fields.get("entries")))


def _read_from_container(
    attempt: Attempt, request: protocol.ReadFile | protocol.ReadTree
) -> Executed:
    """Send the caller a file's bytes, or a whole tree as a `filestream`, from the container."""
    room = attempt.policy.room
    if isinstance(request, protocol.ReadTree):
        arguments = {"path": request.path, "limit": room}
        task = Transfer(op="transfer", name="read_tree", arguments=arguments)
    else:
        limit = room if request.limit is None else min(request.limit, room)
        arguments = {"path": request.path, "limit": limit}
        task = Transfer(op="transfer", name="read_bytes", arguments=arguments, user=request.user)
    output = ProgramOutput(attempt.caller, request.live, 2 * room)
    answer = run_json_task(attempt, task, stdout=output.sink(wire.STDOUT))
    return answer.to_executed(lambda _: Result("Done.", output.finish()))


def _change_history(
    attempt: Attempt, request: protocol.LayInput | protocol.Save | protocol.Rebase | protocol.Rewind
) -> None:
    """Rewind, rebase or save the attempt's workspace, or lay an input over it, as requested."""
    workspace = attempt.sandbox
    assert isinstance(workspace, Workspace)
    if isinstance(request, protocol.Rewind):
        workspace.rewind(request.checkpoint)
    elif isinstance(request, protocol.Rebase):
        workspace.replace_state(
            attempt.call_id, request.label, lambda state, _: state._replace(base=state.workspace)
        )
    elif isinstance(request, protocol.Save):
        # Loading the state converts the checkpoints that release 0.1.0 stored.
        workspace.history.current_state()
        workspace.commit_background_writes()
    else:
        workspace.change_files(functools.partial(change_inputs.state_with_input, attempt, request))


def _run_tool_file(attempt: Attempt, source: str, tool: str | None, arguments: Any) -> TaskAnswer:
    """Load a user's tool file in the container, call one of its tools, and return the answer.

    `source` is the file's Python text. If `tool` is None, the answer describes all of its tools.
    """
    question = json.dumps({"source": source, "tool": tool, "input": arguments}).encode()
    message = bundle.users_tool_program() + question
    chunks = (message[at : at + wire.CHUNK] for at in range(0, len(message), wire.CHUNK))
    task = Program(op="program", needs="python", argv=["-c", bundle.BOOT], answers=True)
    return run_json_task(attempt, task, chunks)


def _use_users_tool(attempt: Attempt, request: UseTool) -> Executed:
    """Run one of the user's own tools. A repeatable one is retried after a transient error."""
    spec = request.tool

    def try_once() -> TaskAnswer:
        """Run the tool and return its answer. Raises `TransientError` if the tool raised that."""
        answer = _run_tool_file(attempt, spec.source or "", spec.name, request.input)
        if answer.fields.get("transient") is True:
            raise TransientError(str(answer.failure))
        return answer

    def checked_result(fields: Json) -> Result:
        """Return the tool's value as a result. Raises `Failure` if it breaks the output schema."""
        value = fields.get("value")
        wrong = problems(spec.output_schema, value) if spec.output_schema else None
        if wrong:
            raise Failure(f"{spec.name} broke its declared return shape: {wrong}.", "tool_failed")
        return Result("", value)

    answer = with_retries(try_once, spec.repeatable, attempt.deadline, attempt.cancel)
    return answer.to_executed(checked_result)


def _describe_users_tools(attempt: Attempt, source: str) -> Executed:
    """Load a user's tool file, whose text is `source`, and answer with the spec of each tool.

    Raises `InvalidInput` if the file cannot be loaded.
    """
    answer = _run_tool_file(attempt, source, None, None)
    if answer.failure:
        raise InvalidInput(str(answer.failure))
    specs = parse_user_tools(answer.fields.get("value"), "")
    return Executed(Result("Done.", [vars(spec) for spec in specs]))


def _use_web_tool(attempt: Attempt, request: UseTool) -> Result:
    """Search the web or fetch a page from the worker itself, under the sandbox's network rules.

    Raises `Failure` if the tool fails, times out or is cancelled.
    """
    seconds = min(request.timeout, _MAX_WEB_SECONDS)
    deadline = time.monotonic() + seconds
    transport = GuardedTransport(attempt.network.gate)
    client = httpx.Client(transport=transport, timeout=_HTTP_STEP_SECONDS, trust_env=False)
    if request.name == "web_search":
        try_once = functools.partial(
            web_search.search, client, deadline, request.search, **request.input
        )
    else:
        room = request.limit - result_text.NOTES_ROOM
        try_once = functools.partial(fetch.fetch, client, deadline, room, **request.input)
    outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def run_tool() -> None:
        """Run the web tool with retries, and put its result or its error in `outcome`."""
        try:
            outcome.set_result(with_retries(try_once, True, deadline, attempt.cancel))
        except Exception as error:
            outcome.set_exception(error)

    # The tool runs in a thread, because neither DNS nor a server that sends its headers very
    # slowly heeds a deadline.
    threading.Thread(target=run_tool, daemon=True).start()
    with contextlib.closing(client):
        while not concurrent.futures.wait([outcome], timeout=0.1).done:
            if attempt.cancel.is_set():
                raise Failure("The call was cancelled.", "cancelled")
            if time.monotonic() > deadline:
                raise Failure(f"Timed out after {seconds:g} s.", "timeout")
        return outcome.result()
