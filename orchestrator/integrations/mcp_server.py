"""Serves one sandbox's tools over MCP on stdio."""

import asyncio
import os
import signal
from collections.abc import Callable
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from fumehood.orchestrator.client.sandbox import Sandbox
from fumehood.tools.result import Result
from fumehood.tools.spec import BUILTIN, WEB_TOOLS, Spec

_READ_ONLY_TOOLS = ("read", "glob", "grep", "think", *WEB_TOOLS)
_INSTRUCTIONS = (
    "These tools act on a Linux sandbox, not on the user's machine. Work where they start."
)


def _mcp_content(result: Result) -> list[Any]:
    """Return a result as MCP's blocks of content: its text, and then each of its images."""
    blocks: list[Any] = [types.TextContent(type="text", text=result.text)]
    if not isinstance(result.content, str):
        for image in result.content[1:]:
            source = image["source"]
            blocks.append(
                types.ImageContent(
                    type="image", data=source["data"], mime_type=source["media_type"]
                )
            )
    return blocks


def _mcp_tool(spec: Spec) -> types.Tool:
    """Return a tool's definition for MCP, with hints on what a call to it can change or reach."""
    only_reads = spec.name in _READ_ONLY_TOOLS
    hints = types.ToolAnnotations(
        read_only_hint=only_reads,
        destructive_hint=not only_reads,
        idempotent_hint=only_reads or spec.repeatable,
        open_world_hint=spec.name in (*WEB_TOOLS, "bash", "python") or spec.name not in BUILTIN,
    )
    return types.Tool(**spec.for_model(), annotations=hints)


async def _wait_with_progress(call: asyncio.Task[Result], session: Any) -> None:
    """Wait until a call has ended, and tell the MCP session each second that it still runs."""
    seconds = 0
    while True:
        finished, _ = await asyncio.wait([call], timeout=1)
        if finished:
            return
        seconds += 1
        # The SDK sends this only to a client that has asked for progress.
        await session.report_progress(seconds, None, f"running for {seconds} s")


def serve(box: Sandbox, leave: Callable[[], None]) -> None:
    """Serve a sandbox's tools over MCP on stdin and stdout, until stdin ends.

    At SIGTERM, kill the running calls, call `leave` to clean up, and end the process.
    """
    running: set[asyncio.Task[Result]] = set()

    async def list_tools(*_: Any) -> types.ListToolsResult:
        """Answer MCP's tools/list with the sandbox's tools."""
        return types.ListToolsResult(tools=[_mcp_tool(spec) for spec in box.tools.values()])

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        """Answer MCP's tools/call by running the tool. Cancelling the request kills the call."""
        call = asyncio.create_task(box.acall(params.name, params.arguments or {}))
        running.add(call)
        try:
            await _wait_with_progress(call, context.session)
        finally:
            call.cancel()
            running.discard(call)
        result = call.result()
        return types.CallToolResult(content=_mcp_content(result), is_error=result.is_error)

    async def exit_when_set(terminated: asyncio.Event) -> None:
        """Wait for `terminated`. Then kill the running calls, clean up, and end the process."""
        await terminated.wait()
        unfinished = [call for call in running if not call.done()]
        for call in unfinished:
            call.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        leave()
        # The SDK's thread that reads stdin would hold up any other kind of exit.
        os._exit(128 + signal.SIGTERM)

    async def run_server() -> None:
        """Answer MCP's requests until stdin ends, and watch for SIGTERM meanwhile."""
        server = Server(
            "fumehood", instructions=_INSTRUCTIONS, on_list_tools=list_tools, on_call_tool=call_tool
        )
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        watcher = asyncio.create_task(exit_when_set(terminated))
        async with stdio_server() as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())
        watcher.cancel()

    asyncio.run(run_server())
