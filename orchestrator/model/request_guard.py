"""Refuses the requests by which an agent could leave its sandbox from the provider's side.

A provider runs some tools itself, fetches addresses in a prompt, and keeps files and conversations
for the account. None of that is bound by the sandbox's policy.
"""

import re
from collections.abc import Iterator
from typing import Any

from fumehood.sandbox.config.values import quoted
from fumehood.tools.result import InvalidInput, Json

# The agent runs tools of these types itself. Any type that is not known here is refused.
_LOCAL_TOOL = re.compile(
    r"custom|function|namespace|local_shell|apply_patch|tool_search|computer(_use_preview)?"
    r"|(bash|text_editor|computer|computer_toolset|memory|wait|tool_search_tool_[a-z0-9]+)_\d{8}"
)
_WEB_TOOL = re.compile(r"web_(search|fetch)\w*")
# These fields of a request use what the account keeps, or leave work running after the reply.
_ACCOUNT_FIELDS = ("mcp_servers", "container", "conversation", "prompt", "background")
_ADDRESS_FIELDS = ("url", "image_url", "file_url")
# The provider does not act on what is in these fields, which describe a tool's input or an output.
_SCHEMA_FIELDS = ("input_schema", "input_examples", "parameters", "schema")
_NEEDS_THE_WEB = "would reach the web from the provider's side; to allow that, add --allow '*'"


def check(request: Json, may_reach_web: bool) -> None:
    """Raise `InvalidInput` if a request asks the provider for more than a reply of the model."""
    for name in _ACCOUNT_FIELDS:
        if request.get(name):
            raise InvalidInput(f"a sandbox may not use the field {name}")
    searches = always_searches(request) or "research" in str(request.get("model"))
    if searches and not may_reach_web:
        raise InvalidInput(f"a model that searches {_NEEDS_THE_WEB}")
    for part in _objects_in(request):
        if part.get("file_id") or part.get("type") == "item_reference":
            raise InvalidInput("a sandbox may not use what the provider keeps for the account")
        for tool in _tools_in(part):
            _check_tool(tool, may_reach_web)
        if not may_reach_web and any(map(_is_address, map(part.get, _ADDRESS_FIELDS))):
            raise InvalidInput(f"a file that is given by its address {_NEEDS_THE_WEB}")


def always_searches(request: Json) -> bool:
    """Return whether a request has the provider search the web once, with no tool for that."""
    model = str(request.get("model")).replace("research", "")
    return "web_search_options" in request or "search" in model


def _objects_in(request: Json) -> Iterator[Json]:
    """Yield a request, and each object within it that the provider may act on."""
    pending: list[Any] = [request]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            yield value
            is_a_call = value is not request and value.get("type") == "tool_use"
            skipped = (*_SCHEMA_FIELDS, "input") if is_a_call else _SCHEMA_FIELDS
            pending += (field for name, field in value.items() if name not in skipped)


def _tools_in(part: Json) -> list[Json]:
    """Return the tools that an object defines. One that is added in mid-conversation counts too."""
    listed = part.get("tools")
    candidates = [*(listed if isinstance(listed, list) else [listed]), part.get("definition")]
    return [tool for tool in candidates if isinstance(tool, dict)]


def _check_tool(tool: Json, may_reach_web: bool) -> None:
    """Raise `InvalidInput` unless the agent runs a tool itself, or may use the provider's web."""
    kind = str(tool.get("type") or "custom")
    is_local_shell = kind == "shell" and tool.get("environment") in (None, {"type": "local"})
    if _LOCAL_TOOL.fullmatch(kind) or is_local_shell:
        return
    if not _WEB_TOOL.fullmatch(kind):
        raise InvalidInput(f"the tool {quoted(kind)} would run outside the sandbox")
    if not may_reach_web:
        raise InvalidInput(f"the tool {quoted(kind)} {_NEEDS_THE_WEB}")


def _is_address(value: object) -> bool:
    """Return whether a value is text that a provider would fetch, and not inline data."""
    return isinstance(value, str) and not value.startswith("data:")
