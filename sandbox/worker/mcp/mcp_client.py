"""Calls to MCP servers. A server starts with its first call, and again after any fault."""

import asyncio
import concurrent.futures
import contextlib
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
from fumehood.sandbox.worker.mcp.mcp_transports import Link, Process, Remote
from fumehood.tools.result import Error, Failure, InvalidInput, Json, Result
from fumehood.tools.text import clip, one_line, printable
from fumehood.tools.validate import users_specs

T = TypeVar("T")
_MAX_TOOLS, _MAX_IMAGES = 256, 8
logging.getLogger("mcp").setLevel(logging.CRITICAL)  # it would log what a server sends


class _Server:
    """The SDK's client, on an event loop of its own."""

    def __init__(self, link: Link) -> None:
        self.link, self._loop = link, asyncio.new_event_loop()
        self._client: asyncio.Future[Client] = self._loop.create_future()
        self._life = self._loop.create_task(self._live())
        self.cause = ""
        threading.Thread(target=self._run, name="mcp", daemon=True).start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._life]))

    async def _live(self) -> None:
        try:
            async with Client(self.link.transport(), cache=None, validate_tool_results=False) as c:
                self._client.set_result(c)
                await asyncio.Event().wait()
        except Exception as error:
            self.cause = _cause(error)

    @property
    def is_over(self) -> bool:
        return bool(self.link.fault) or self._life.done()

    def ask(self, question: Callable[[Client], Awaitable[T]], attempt: Attempt) -> T:
        """Raises `Failure` with a clause that says why the server is of no more use."""

        async def asked() -> T:
            return await question(await self._client)

        with self.link.listening(), contextlib.suppress(RuntimeError):  # the loop has ended
            answer = asyncio.run_coroutine_threadsafe(asked(), self._loop)
            while not concurrent.futures.wait([answer], 0.05).done and not self.is_over:
                if attempt.cancel.is_set():
                    raise Failure("the call was cancelled", "cancelled")
                if time.monotonic() > attempt.deadline:
                    raise Failure(f"it timed out after {attempt.request.timeout:g} s", "timeout")
            if answer.done() and not answer.cancelled():
                if not (error := answer.exception()):
                    return answer.result()
                self.cause = _cause(error)
            self.link.await_end()
        raise self.link.fault or Failure(self.cause or "it hung up", "tool_failed")

    def close(self) -> None:
        self.link.close()
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._life.cancel)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"it did not answer as MCP requires ({one_line(str(error) or repr(error), 300)})"


def _ask(attempt: Attempt, server: Json, question: Callable[[Client], Awaitable[T]]) -> T:
    workspace, container = attempt.sandbox, attempt.container
    assert isinstance(workspace, Workspace)
    key = json.dumps({name: value for name, value in server.items() if name != "tool"})
    if not isinstance(live := workspace.servers.pop(key, None), _Server) or live.is_over:
        if live:
            live.close()
        gate = attempt.network.gate
        live = _Server(Process(container.session, server) if container else Remote(gate, server))
    try:
        answer = live.ask(question, attempt)
    except Failure as failure:
        live.close()
        live.link.await_end()
        why = str(failure).rstrip(".")
        raise Failure(
            f"The MCP server {server['name']} failed: {why}. It starts afresh with the next call.",
            failure.code,
        ) from None
    else:
        workspace.servers[key] = live
        return answer
    finally:
        if container:  # so that what the server wrote is saved with this call
            container.session.run(Look(op="look"), STALL_SECONDS)


async def _tools(client: Client) -> dict[str, Json]:
    found: dict[str, Json] = {}
    cursor = None
    while len(found) <= _MAX_TOOLS:
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            about = (
                clip(printable(tool.description or "").strip(), 8000) or "It has no description."
            )
            found[tool.name] = {"description": about, "input_schema": tool.input_schema}
        if not (cursor := page.next_cursor):
            break
    return found


def describe(attempt: Attempt, server: Json) -> Result:
    """Its data has the `tools` by their own names, and a note on each that is `left_out`."""
    found = {k: v for k, v in _ask(attempt, server, _tools).items() if k not in server["off"]}
    if len(found) > _MAX_TOOLS:
        raise Failure(
            f"The MCP server {server['name']} has over {_MAX_TOOLS} tools.", "tool_failed"
        )
    tools, left_out = {}, []
    for name, fields in found.items():
        try:
            json_tasks.parse(json.dumps(fields).encode())
            users_specs([{"name": "it", **fields}], "")
            tools[name] = fields
        except Failure as failure:
            left_out.append(f"{one_line(name, 80)} ({one_line(str(failure), 200)})")
    return Result("Done.", {"tools": tools, "left_out": left_out})


def use(attempt: Attempt, request: UseTool) -> Result:
    spec = request.tool
    server, known = spec.server or {}, spec.for_model()

    async def call(client: Client) -> types.CallToolResult | Failure:
        # What the model was told, and what a person may have approved, must still be so.
        if (now := (await _tools(client)).get(server["tool"])) is None or known | now != known:
            what = "changed" if now else "withdrawn"
            return Failure(f"Its server has {what} this tool, so it was not called.", "tool_failed")
        try:
            return await client.call_tool(server["tool"], request.input)
        except MCPError as error:
            if error.code in (types.CONNECTION_CLOSED, types.INVALID_REQUEST):
                raise
            kind = InvalidInput if error.code == types.INVALID_PARAMS else Failure
            return kind(f"The server answered: {one_line(error.message, 2000)}", "tool_failed")

    if isinstance(answer := _ask(attempt, server, call), Failure):
        raise answer
    return _result(answer, request.limit)


def _result(answer: types.CallToolResult, limit: int) -> Result:
    texts, images = list[str](), list[Json]()
    for block in answer.content:
        if isinstance(block, types.TextContent):
            texts.append(block.text)
        elif isinstance(block, types.ImageContent) and not answer.is_error:
            image = len(images) < _MAX_IMAGES and result_text.image_block(block.data)
            images += [image] if image else []
            texts += ["[An image was left out: it is too large, or not valid.]"] * (not image)
        elif isinstance(block, types.ResourceLink):
            texts.append(f"[A link to {block.uri}]")
        elif isinstance(resource := getattr(block, "resource", None), types.TextResourceContents):
            texts.append(resource.text)
        else:
            texts.append(f"[Content of the kind {block.type} was left out.]")
    data = json_tasks.parse(json.dumps({"structured": answer.structured_content}).encode()) or {}
    if (structured := data.get("structured")) is not None and not "".join(texts).strip():
        texts = [json.dumps(structured, ensure_ascii=False)]
    text = clip(printable("\n".join(texts)), limit - result_text.NOTES_ROOM)
    text = text if text.strip() else "(no output)"
    error = Error("tool_failed", one_line(text, 500)) if answer.is_error else None
    content = [{"type": "text", "text": text}, *images] if images else text
    return Result(content, {"text": text, "structured": structured}, error)
