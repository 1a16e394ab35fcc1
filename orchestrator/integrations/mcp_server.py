"""Serves one sandbox's tools over MCP on stdio."""

import asyncio
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from fumehood.orchestrator.client.sandbox import Sandbox
from fumehood.tools.result import Result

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


def serve(box: Sandbox) -> None:
    async def list_tools(*_: Any) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[types.Tool(**spec.for_model()) for spec in box.tools.values()]
        )

    async def call_tool(_: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        result = await box.acall(params.name, params.arguments or {})
        return types.CallToolResult(content=_blocks(result), is_error=result.is_error)

    async def run() -> None:
        server = Server(
            "fumehood", instructions=_INSTRUCTIONS, on_list_tools=list_tools, on_call_tool=call_tool
        )
        async with stdio_server() as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())

    asyncio.run(run())
