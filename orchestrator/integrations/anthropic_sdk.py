"""A sandbox's tools, for the Anthropic SDK's own loops."""

from collections.abc import Callable
from typing import Any

from anthropic.lib.tools import BetaAsyncBuiltinFunctionTool, BetaBuiltinFunctionTool, ToolError

from fumehood.orchestrator.client.aio import in_thread
from fumehood.orchestrator.client.client import Client
from fumehood.orchestrator.client.sandbox import Sandbox
from fumehood.tools.result import Result


def _content_or_raise(result: Result) -> Any:
    """Return a result's content for the model. Raises the SDK's `ToolError` if the call failed."""
    if result.is_error:
        raise ToolError(result.text)
    return result.content


class _SdkTool(BetaBuiltinFunctionTool):
    """One of a sandbox's tools, in the form that the SDK's synchronous tool runner takes."""

    def __init__(self, box: Sandbox, name: str) -> None:
        self._box = box
        self._name = name

    def to_dict(self) -> Any:
        """Return the tool's definition for the Messages API."""
        return self._box.tools[self._name].for_model()

    def call(self, input: object) -> Any:
        """Run the tool in the sandbox, and return its content. Raises `ToolError` if it fails."""
        return _content_or_raise(self._box.call(self._name, input))


class _AsyncSdkTool(BetaAsyncBuiltinFunctionTool):
    """One of a sandbox's tools, in the form that the SDK's asynchronous loops take."""

    def __init__(self, box: Sandbox, name: str, parks_on_close: bool) -> None:
        """Wrap the sandbox's tool `name`. With `parks_on_close`, `aclose` parks the sandbox."""
        self._box = box
        self._name = name
        self._parks_on_close = parks_on_close

    def to_dict(self) -> Any:
        """Return the tool's definition for the Messages API."""
        return self._box.tools[self._name].for_model()

    async def call(self, input: object) -> Any:
        """Run the tool in the sandbox, and return its content. Raises `ToolError` if it fails."""
        return _content_or_raise(await self._box.acall(self._name, input))

    async def aclose(self) -> None:
        """Park the sandbox, if it is a session's. The SDK calls this when a session's work ends."""
        if self._parks_on_close:
            await in_thread(self._box.park)


def tools(box: Sandbox) -> list[BetaBuiltinFunctionTool]:
    """Return a sandbox's tools, for `client.beta.messages.tool_runner(tools=...)`.

    A call that fails reaches the model as a result with is_error.
    """
    return [_SdkTool(box, name) for name in box.tools]


def async_tools(box: Sandbox) -> list[BetaAsyncBuiltinFunctionTool]:
    """Return a sandbox's tools, for the `tool_runner` of `AsyncAnthropic`."""
    return [_AsyncSdkTool(box, name, parks_on_close=False) for name in box.tools]


def session_tools(
    client: Client, **options: Any
) -> Callable[[Any], list[BetaAsyncBuiltinFunctionTool]]:
    """Return a function that gives each session its tools, for `EnvironmentWorker(tools=...)`.

    Each session gets a lasting sandbox, named by its id. `options` are those of `Client.sandbox`.
    """

    def tools_for_session(context: Any) -> list[BetaAsyncBuiltinFunctionTool]:
        """Open the sandbox of the context's session, and return its tools."""
        session = context.session.id if context.session else context.session_id
        box = client.sandbox(session, **options)
        return [_AsyncSdkTool(box, name, parks_on_close=True) for name in box.tools]

    return tools_for_session
