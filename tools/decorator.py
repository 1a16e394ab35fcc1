"""`@tool` and its errors. It is also sent to the sandbox, so it is plain Python 3.9."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class ToolError(Exception):
    """Raise this to fail a call with a message and no traceback."""


class TransientError(ToolError):
    """A failure that may pass. A `repeatable` tool is tried up to three times."""


def tool(
    function: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    description: str | None = None,
    input_schema: dict[str, Any] | None = None,
    output_schema: dict[str, Any] | None = None,
    stateless: bool = False,
    repeatable: bool = False,
    irreversible: bool = False,
    timeout: float | None = None,
) -> Any:
    """Mark a function as a tool. It stays an ordinary function.

    Its name, docstring and annotations describe it to the model, unless `name`, `description`,
    `input_schema` or `output_schema` take their place. A `stateless` tool does not see the
    workspace, and runs beside other calls. A `repeatable` one is tried again after a transient
    failure. An `irreversible` one waits for approval, and never runs twice. `timeout` is in
    seconds. A wrong declaration is reported as `InvalidInput` when the file is loaded.
    """
    options = {key: value for key, value in locals().items() if key != "function" and value}

    def mark(marked: Any) -> Any:
        marked.tool_options = {"name": marked.__name__, **options}
        return marked

    return mark(function) if function else mark
