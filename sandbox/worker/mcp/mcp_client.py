"""Calls to MCP servers. A server starts with its first call, and again after any fault."""

import asyncio
import concurrent.futures
import contextlib
import fnmatch
import json
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from mcp import Client, MCPError, types

from fumehood.sandbox.container.session import STALL_SECONDS
from fumehood.sandbox.contract.protocol import UseTool
from fumehood.sandbox.guest.messages import Look
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.handlers import json_tasks
from fumehood.sandbox.worker.lanes.workspace import Workspace
from fumehood.sandbox.worker.mcp.mcp_transports import HttpLink, ProcessLink, ServerLink
from fumehood.tools.in_sandbox.image_files import MAX_PER_RESULT
from fumehood.tools.result import NO_OUTPUT, Error, Failure, InvalidInput, Json, Result
from fumehood.tools.spec import McpServer
from fumehood.tools.text import clip, one_line, printable
from fumehood.tools.validate import parse_user_tools

T = TypeVar("T")
_MAX_TOOLS = 256
_MAX_INSTRUCTION_CHARACTERS = 8000
_MAX_DESCRIPTION_CHARACTERS = 8000
# The SDK would otherwise log what a server sends.
logging.getLogger("mcp").setLevel(logging.CRITICAL)


class _ServerSession:
    """A session with one MCP server. It runs the SDK's client on an event loop of its own."""

    def __init__(self, link: ServerLink, is_legacy: bool) -> None:
        """Begin to connect over `link`, in a new thread.

        With `is_legacy`, greet the server in the old way, without first asking what it knows.
        """
        self.is_legacy = is_legacy
        self.link = link
        self._loop = asyncio.new_event_loop()
        self._client: asyncio.Future[Client] = self._loop.create_future()
        self._connection_task = self._loop.create_task(self._stay_connected())
        # After an error in the SDK's client, this is a clause that says what went wrong.
        self._protocol_error = ""
        threading.Thread(target=self._run_event_loop, name="mcp", daemon=True).start()

    def _run_event_loop(self) -> None:
        """Run the session's event loop in this thread, until the connection ends."""
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._connection_task]))

    async def _stay_connected(self) -> None:
        """Greet the server, and keep the client open until it fails or this task is cancelled."""
        try:
            async with Client(
                self.link.transport(),
                mode="legacy" if self.is_legacy else "auto",
                cache=None,
                validate_tool_results=False,
            ) as client:
                self._client.set_result(client)
                await asyncio.Event().wait()
        except Exception as error:
            self._protocol_error = _describe_protocol_error(error)

    @property
    def is_over(self) -> bool:
        """Return whether the link has failed or the connection has ended."""
        return bool(self.link.fault) or self._connection_task.done()

    @property
    def has_greeted(self) -> bool:
        """Return whether the server got through the greeting that starts a session."""
        return self._client.done() and not self._client.cancelled()

    def ask(self, question: Callable[[Client], Awaitable[T]], attempt: Attempt) -> T:
        """Run `question` with the SDK's client, and return its answer within the call's deadline.

        Raises `Failure`, with a clause that says why the server is of no more use, if the server
        fails or the call is cancelled or times out.
        """

        async def ask_once_connected() -> T:
            """Wait for the greeting to end, and then return the answer to the question."""
            return await question(await self._client)

        # A `RuntimeError` means that the event loop has ended.
        with self.link.listening(), contextlib.suppress(RuntimeError):
            answer = asyncio.run_coroutine_threadsafe(ask_once_connected(), self._loop)
            while not concurrent.futures.wait([answer], timeout=0.05).done and not self.is_over:
                attempt.save_other_work()
                if attempt.cancel.is_set():
                    raise Failure("the call was cancelled", "cancelled")
                if time.monotonic() > attempt.deadline:
                    raise Failure(f"it timed out after {attempt.request.timeout:g} s", "timeout")
            if answer.done() and not answer.cancelled():
                error = answer.exception()
                if not error:
                    return answer.result()
                self._protocol_error = _describe_protocol_error(error)
            self.link.wait_for_end()
        raise self.link.fault or Failure(self._protocol_error or "it hung up", "tool_failed")

    def close(self) -> None:
        """Close the link to the server and end the event loop, without waiting for either."""
        self.link.close()
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._connection_task.cancel)


def _describe_protocol_error(error: BaseException) -> str:
    """Return a clause that blames the server for an SDK error, or for the first one of a group."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"it did not answer as MCP requires ({one_line(str(error) or repr(error), 300)})"


class _ServerFailed(Failure):
    """An MCP server is of no more use, and has been stopped."""


def _ask_server(
    attempt: Attempt, server: McpServer, question: Callable[[Client], Awaitable[T]]
) -> T:
    """Run `question` with a client of `server`, which is started if need be, and return the answer.

    The session is kept for later calls. Raises `_ServerFailed` if the server fails.
    """
    workspace = attempt.sandbox
    assert isinstance(workspace, Workspace)
    key = json.dumps({name: value for name, value in server.items() if name != "tool"})
    session = workspace.mcp_sessions.pop(key, None)
    if not isinstance(session, _ServerSession):
        session = _start_session(attempt, server, is_legacy=False)
    elif session.is_over:
        session.close()
        session = _start_session(attempt, server, session.is_legacy)
    try:
        while True:
            try:
                answer = session.ask(question, attempt)
            except Failure as failure:
                session.close()
                session.link.wait_for_end()
                # Some older servers exit at the newer greeting, rather than refuse it.
                has_quit = failure.code == "tool_failed" and "argv" in server
                if has_quit and not session.has_greeted and not session.is_legacy:
                    session = _start_session(attempt, server, is_legacy=True)
                    continue
                why = str(failure).rstrip(".")
                message = f"The MCP server {server['name']} failed: {why}."
                raise _ServerFailed(message, failure.code) from None
            workspace.mcp_sessions[key] = session
            return answer
    finally:
        if attempt.container:
            # The guest looks for changes, so that what the server wrote is saved with this call.
            attempt.container.session.run(Look(op="look"), STALL_SECONDS)


def _start_session(attempt: Attempt, server: McpServer, is_legacy: bool) -> _ServerSession:
    """Return a new session with a server, which is started in the sandbox unless it is remote.

    With `is_legacy`, the server is greeted in the way of MCP's older versions.
    """
    if attempt.container:
        return _ServerSession(ProcessLink(attempt.container.session, server), is_legacy)
    return _ServerSession(HttpLink(attempt.network.gate, server), is_legacy)


def _is_turned_on(server: McpServer, tool: str) -> bool:
    """Return whether the user's file lets the model have one of a server's tools."""
    prefix = server["name"]
    # Claude Code writes a tool as mcp__SERVER__TOOL, and all of a server's as mcp__SERVER.
    spellings = (tool, f"{prefix}__{tool}", f"mcp__{prefix}__{tool}", f"mcp__{prefix}")

    def is_among(patterns: list[str]) -> bool:
        """Return whether a list has the tool, in any letter case, or a pattern for it."""
        return any(
            fnmatch.fnmatchcase(name.lower(), each.lower())
            for name in spellings
            for each in patterns
        )

    return not is_among(server["off"]) and is_among(server.get("only", ["*"]))


async def _list_tools(client: Client) -> dict[str, Json]:
    """Return the "description" and "input_schema" of each of a server's tools, by name.

    No more pages are read once the server has listed more than `_MAX_TOOLS`.
    """
    found: dict[str, Json] = {}
    cursor = None
    while len(found) <= _MAX_TOOLS:
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            text = printable(tool.description or "").strip()
            description = clip(text, _MAX_DESCRIPTION_CHARACTERS) or "It has no description."
            found[tool.name] = {"description": description, "input_schema": tool.input_schema}
        cursor = page.next_cursor
        if not cursor:
            break
    return found


def describe_server(attempt: Attempt, server: McpServer) -> Result:
    """List the tools of an MCP server that the user has turned on.

    The result's data has the `tools` by their own names, a note on each that is `left_out` as not
    valid, and the server's `instructions` for a model. Raises `Failure` if the server fails, or
    has too many tools.
    """

    async def tools_and_instructions(client: Client) -> tuple[dict[str, Json], str]:
        """Return the server's tools by name, and its instructions for a model."""
        return await _list_tools(client), client.instructions or ""

    offered, instructions = _ask_server(attempt, server, tools_and_instructions)
    instructions = clip(printable(instructions).strip(), _MAX_INSTRUCTION_CHARACTERS)
    turned_on = {name: fields for name, fields in offered.items() if _is_turned_on(server, name)}
    if len(turned_on) > _MAX_TOOLS:
        raise Failure(
            f"The MCP server {server['name']} has over {_MAX_TOOLS} tools.", "tool_failed"
        )
    tools = {}
    left_out = []
    for name, fields in turned_on.items():
        try:
            # These two calls only check the tool's size and its schema.
            json_tasks.parse_untrusted_object(json.dumps(fields).encode())
            parse_user_tools([{"name": "it", **fields}], "")
            tools[name] = fields
        except Failure as failure:
            left_out.append(f"{one_line(name, 80)} ({one_line(str(failure), 200)})")
    return Result("Done.", {"tools": tools, "left_out": left_out, "instructions": instructions})


def use_tool(attempt: Attempt, request: UseTool) -> Result:
    """Call a tool on its MCP server, and return the result.

    Raises `Failure` if the server fails, refuses the call, or has changed or withdrawn the tool.
    """
    spec = request.tool
    server = spec.server
    assert server
    described = spec.for_model()

    async def call_if_unchanged(client: Client) -> types.CallToolResult | Failure:
        """Call the tool and return its answer, or a `Failure` that leaves the server usable."""
        # What the model was told, and what a person may have approved, must still be so.
        current = (await _list_tools(client)).get(server["tool"])
        if current is None or described | current != described:
            what = "changed" if current else "withdrawn"
            return Failure(f"Its server has {what} this tool, so it was not called.", "tool_failed")
        try:
            return await client.call_tool(server["tool"], request.input)
        except MCPError as error:
            if error.code in (types.CONNECTION_CLOSED, types.INVALID_REQUEST):
                raise
            kind = InvalidInput if error.code == types.INVALID_PARAMS else Failure
            return kind(f"The server answered: {one_line(error.message, 2000)}", "tool_failed")

    try:
        answer = _ask_server(attempt, server, call_if_unchanged)
    except _ServerFailed as failure:
        raise Failure(f"{failure} It starts afresh with the next call.", failure.code) from None
    if isinstance(answer, Failure):
        raise answer
    return _tool_result(answer, request.limit)


def _texts_and_images(answer: types.CallToolResult) -> tuple[list[str], list[Json]]:
    """Return the texts in an MCP tool's answer, and its images as content blocks for the model.

    In place of content that the model cannot be given, there is a text that says so.
    """
    texts: list[str] = []
    images: list[Json] = []
    for block in answer.content:
        resource = getattr(block, "resource", None)
        if isinstance(block, types.TextContent):
            texts.append(block.text)
        elif isinstance(block, types.ImageContent) and not answer.is_error:
            image = result_text.image_block(block.data) if len(images) < MAX_PER_RESULT else None
            if image:
                images.append(image)
            else:
                texts.append("[An image was left out: it is too large, or not valid.]")
        elif isinstance(block, types.ResourceLink):
            texts.append(f"[A link to {block.uri}]")
        elif isinstance(resource, types.TextResourceContents):
            texts.append(resource.text)
        else:
            texts.append(f"[Content of the kind {block.type} was left out.]")
    return texts, images


def _tool_result(answer: types.CallToolResult, limit: int) -> Result:
    """Return an MCP tool's answer as a `Result`, whose text is clipped to fit `limit` characters.

    The data has the "text" and the "structured" content, which also stands in for a missing text.
    Raises `Failure` if the structured content is too large or nested too deep.
    """
    texts, images = _texts_and_images(answer)
    encoded = json.dumps({"structured": answer.structured_content}).encode()
    checked = json_tasks.parse_untrusted_object(encoded) or {}
    structured = checked.get("structured")
    if structured is not None and not "".join(texts).strip():
        texts = [json.dumps(structured, ensure_ascii=False)]
    text = clip(printable("\n".join(texts)), limit - result_text.NOTES_ROOM)
    if not text.strip():
        text = NO_OUTPUT
    error = Error("tool_failed", one_line(text, 500)) if answer.is_error else None
    content = [{"type": "text", "text": text}, *images] if images else text
    return Result(content, {"text": text, "structured": structured}, error)
