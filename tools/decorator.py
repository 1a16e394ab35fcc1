"""The `@tool` decorator, and the errors that a tool may raise.

This module is also sent to the sandbox, so it is plain Python 3.9.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class ToolError(Exception):
    """Raise this to fail a call with a message and no traceback."""


class TransientError(ToolError):
    """Raise this for a failure that may pass. A `repeatable` tool is tried up to three times."""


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
    options = {
        "name": name,
        "description": description,
        "input_schema": input_schema,
        "output_schema": output_schema,
        "stateless": stateless,
        "repeatable": repeatable,
        "irreversible": irreversible,
        "timeout": timeout,
    }
    given_options = {key: value for key, value in options.items() if value}

    def mark(marked: Any) -> Any:
        """Store the tool's options on the function `marked`, as `tool_options`, and return it."""
        marked.tool_options = {"name": marked.__name__, **given_options}
        return marked

    # A bare `@tool` is given the function at once, while `@tool(...)` has to return a decorator.
    return mark(function) if function else mark
