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

_READ_ONLY = ("read", "glob", "grep", "think", *WEB_TOOLS)
_INSTRUCTIONS = (
    "These tools act on a Linux sandbox, not on the user's machine. Work where they start."
)


def _blocks(result: Result) -> list[Any]:
    images = [] if isinstance(result.content, str) else [b["source"] for b in result.content[1:]]
    return [
        types.TextContent(type="text", text=result.text),
        *(
            types.ImageContent(type="image", data=i["data"], mime_type=i["media_type"])
            for i in images
        ),
    ]


def _described(spec: Spec) -> types.Tool:
    only_reads = spec.name in _READ_ONLY
    hints = types.ToolAnnotations(
        read_only_hint=only_reads,
        destructive_hint=not only_reads,
        idempotent_hint=only_reads or spec.repeatable,
        open_world_hint=spec.name in WEB_TOOLS or spec.name == "bash" or spec.name not in BUILTIN,
    )
    return types.Tool(**spec.for_model(), annotations=hints)


def serve(box: Sandbox, leave: Callable[[], None]) -> None:
    """Until stdin ends. At SIGTERM, calls are killed, `leave` is called and the process ends."""
    running: set[asyncio.Task[Result]] = set()

    async def list_tools(*_: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=list(map(_described, box.tools.values())))

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        running.add(call := asyncio.create_task(box.acall(params.name, params.arguments or {})))
        try:
            seconds = 0
            while not (await asyncio.wait([call], timeout=1))[0]:
                seconds += 1  # the SDK sends this only to a client that asked for progress
                await context.session.report_progress(seconds, None, f"running for {seconds} s")
        finally:
            call.cancel()
            running.discard(call)
        return types.CallToolResult(content=_blocks(call.result()), is_error=call.result().is_error)

    async def end_at(terminated: asyncio.Event) -> None:
        await terminated.wait()
        calls = [call for call in running if call.cancel()]
        await asyncio.gather(*calls, return_exceptions=True)
        leave()
        os._exit(128 + signal.SIGTERM)  # the SDK's thread for stdin would hold up any other exit

    async def run() -> None:
        server = Server(
            "fumehood", instructions=_INSTRUCTIONS, on_list_tools=list_tools, on_call_tool=call_tool
        )
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        watcher = asyncio.create_task(end_at(terminated))
        async with stdio_server() as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())
        watcher.cancel()

    asyncio.run(run())
