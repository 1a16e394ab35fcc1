"""A sandbox's tools, for the Anthropic SDK's own loops."""

from collections.abc import Callable
from typing import Any

from anthropic.lib.tools import BetaAsyncBuiltinFunctionTool, BetaBuiltinFunctionTool, ToolError

from fumehood.orchestrator.client.aio import in_thread
from fumehood.orchestrator.client.client import Client
from fumehood.orchestrator.client.sandbox import Sandbox
from fumehood.tools.result import Result


def _content(result: Result) -> Any:
    if result.is_error:
        raise ToolError(result.text)
    return result.content


class _Tool(BetaBuiltinFunctionTool):
    def __init__(self, box: Sandbox, name: str) -> None:
        self._box, self._name = box, name

    def to_dict(self) -> Any:
        return self._box.tools[self._name].for_model()

    def call(self, input: object) -> Any:
        return _content(self._box.call(self._name, input))


class _AsyncTool(BetaAsyncBuiltinFunctionTool):
    def __init__(self, box: Sandbox, name: str, parks: bool) -> None:
        self._box, self._name, self._parks = box, name, parks

    def to_dict(self) -> Any:
        return self._box.tools[self._name].for_model()

    async def call(self, input: object) -> Any:
        return _content(await self._box.acall(self._name, input))

    async def aclose(self) -> None:
        """The SDK calls this when a session's work ends."""
        if self._parks:
            await in_thread(self._box.park)


def tools(box: Sandbox) -> list[BetaBuiltinFunctionTool]:
    """For `client.beta.messages.tool_runner(tools=...)`. A failed call is an is_error result."""
    return [_Tool(box, name) for name in box.tools]


def async_tools(box: Sandbox) -> list[BetaAsyncBuiltinFunctionTool]:
    """For the `tool_runner` of AsyncAnthropic."""
    return [_AsyncTool(box, name, parks=False) for name in box.tools]


def session_tools(
    client: Client, **options: Any
) -> Callable[[Any], list[BetaAsyncBuiltinFunctionTool]]:
    """For `EnvironmentWorker(tools=...)`. Each session gets a lasting sandbox of its name."""

    def factory(context: Any) -> list[BetaAsyncBuiltinFunctionTool]:
        session = context.session.id if context.session else context.session_id
        box = client.sandbox(session, **options)
        return [_AsyncTool(box, name, parks=True) for name in box.tools]

    return factory
