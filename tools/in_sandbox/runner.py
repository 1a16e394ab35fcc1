"""The program that loads a user's file of tools in the sandbox, and describes them or calls one.

It reads one request as JSON from stdin. "source" is the text of the file, "tool" is the name of the
tool to call, or null to describe all of them, and "input" has the tool's arguments.

It writes one answer as JSON to descriptor 3. On success that has only "value". On failure, "error"
is the message, "transient" says whether another try may succeed, and "invalid" says whether the
input was at fault.
"""

from __future__ import annotations

import inspect
import json
import linecache
import os
import re
import sys
import traceback
import types
import typing
from typing import Any

from fumehood.tools.decorator import ToolError, TransientError
from fumehood.tools.typeschema import from_json, object_schema, schema_of, to_json

# The user's file has this name in tracebacks.
_SOURCE_NAME = "<tools>"
_MODULE_NAME = "users_tools"
_ANSWER_FD = 3


class _WrongInput(ToolError):
    """An argument fits the tool's schema but not its Python type, such as the 30th of February."""


def _describe_tool(function: Any) -> dict[str, Any]:
    """Return the spec of a `@tool` function: its options, its description and its schemas.

    What was not given to the decorator is taken from the docstring and the annotations. Raises
    ToolError if there is no description, or if no schema can be made from the signature.
    """
    spec: dict[str, Any] = dict(function.tool_options)
    docstring = inspect.getdoc(function) or ""
    summary, _, args_section = docstring.partition("\nArgs:\n")
    spec.setdefault("description", summary.strip())
    if not spec["description"]:
        raise ToolError(f"{spec['name']} needs a docstring that says when to use it")
    hints = typing.get_type_hints(function, include_extras=True)
    try:
        if "input_schema" not in spec:
            spec["input_schema"] = _input_schema(function, hints, args_section)
        if "output_schema" not in spec and "return" in hints:
            spec["output_schema"] = schema_of(hints["return"])
    except TypeError as error:
        raise ToolError(f"{spec['name']}: {error}") from None
    except RecursionError:
        raise ToolError(f"{spec['name']}: a type that holds itself needs a raw schema") from None
    return spec


def _input_schema(function: Any, hints: dict[str, Any], args_section: str) -> dict[str, Any]:
    """Return the JSON Schema of an object that has one property for each parameter of `function`.

    `hints` are the function's type hints, and `args_section` is what follows "Args:" in its
    docstring. Raises TypeError for a parameter that cannot be described, such as `*args`.
    """
    properties = {}
    required = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"the parameter {parameter} needs an input_schema")
        if name not in hints:
            raise TypeError(f"the parameter {name} needs a type annotation")
        schema = schema_of(hints[name])
        description = _parameter_description(name, args_section)
        if description is not None:
            schema.setdefault("description", description)
        # Our Field and pydantic's FieldInfo are told by name, as pydantic may not be installed.
        if type(parameter.default).__name__ in ("Field", "FieldInfo"):
            raise TypeError(f"write the parameter as {name}: Annotated[TYPE, Field(...)] = DEFAULT")
        if parameter.default is parameter.empty:
            required.append(name)
        else:
            schema["default"] = parameter.default
        properties[name] = schema
    return object_schema(properties, required)


def _parameter_description(name: str, args_section: str) -> str | None:
    """Return what a docstring's "Args:" section says of a parameter, on one line, or else None.

    An entry is `name: text` or `name (type): text`, and goes on in lines that are indented further.
    """
    pattern = rf"^(?P<indent> +){name}(?: \(.*?\))?:(?P<text>.*(?:\n(?P=indent) +.*)*)"
    entry = re.search(pattern, args_section, re.MULTILINE)
    return " ".join(entry["text"].split()) if entry else None


def _load_tools(source: str) -> list[Any]:
    """Run the source of a user's file as a module, and return each `@tool` function in it once."""
    module = types.ModuleType(_MODULE_NAME)
    module.__file__ = _SOURCE_NAME
    sys.modules[_MODULE_NAME] = module
    # The source is not on disk, so tracebacks can quote its lines only from this cache.
    lines = source.splitlines(keepends=True)
    linecache.cache[_SOURCE_NAME] = (len(source), None, lines, _SOURCE_NAME)
    code = compile(source, _SOURCE_NAME, "exec", dont_inherit=True)
    exec(code, vars(module))
    functions = filter(_is_tool, vars(module).values())
    return list(dict.fromkeys(functions))


def _is_tool(value: Any) -> bool:
    """Return whether `@tool` has marked `value`."""
    return "tool_options" in getattr(value, "__dict__", ())


def _handle_request(request: dict[str, Any]) -> Any:
    """Load the tools in the request's "source", and return the result of the "tool" that it names.

    If the request names no tool, return a list of the specs of all the tools instead.
    """
    functions = _load_tools(request["source"])
    name = request["tool"]
    if name is None:
        return [_describe_tool(function) for function in functions]
    function = next(each for each in functions if each.tool_options["name"] == name)
    return _call_tool(function, request["input"])


def _call_tool(function: Any, tool_input: dict[str, Any]) -> Any:
    """Call a `@tool` function, plain or async, with JSON arguments, and return its result.

    The arguments are converted to their annotated types, unless the tool has an `input_schema` of
    its own. Raises _WrongInput if one cannot be converted.
    """
    options = function.tool_options
    hints = {} if "input_schema" in options else typing.get_type_hints(function)
    arguments = {}
    for name, given in tool_input.items():
        try:
            arguments[name] = from_json(hints.get(name, Any), given)
        except ValueError as error:
            raise _WrongInput(f"Invalid input for {options['name']}: {name}: {error}") from None
    value = function(**arguments)
    if inspect.iscoroutine(value):
        # asyncio is slow to import, and most tools do not need it.
        import asyncio

        return asyncio.run(value)
    return value


def _error_message(error: Exception) -> str:
    """Return the message that reports an exception from a user's file of tools.

    A ToolError gives only its own text. Any other exception also gives its type, and the last line
    of the user's file in its traceback.
    """
    if isinstance(error, ToolError):
        return str(error) or type(error).__name__
    message = f"{type(error).__name__}: {error}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename == _SOURCE_NAME:
            return f"{message} (line {frame.lineno}: {frame.line})"
    return message


def _failure_answer(error: Exception) -> dict[str, Any]:
    """Return the answer for a request that raised `error`.

    "error" is the message, "transient" says whether another try may succeed, and "invalid" says
    whether the tool's input was at fault.
    """
    # urllib wraps a socket's error in its own, as the attribute `reason`.
    cause = getattr(error, "reason", error)
    return {
        "error": _error_message(error),
        "transient": isinstance(cause, (TransientError, ConnectionError, TimeoutError)),
        "invalid": isinstance(error, _WrongInput),
    }


def main() -> None:
    """Answer one request from stdin, and end the process.

    The answer goes to a descriptor of its own, so that a tool may print.
    """
    request = json.load(sys.stdin.buffer)
    os.set_inheritable(_ANSWER_FD, False)
    try:
        value = _handle_request(request)
        answer = json.dumps({"value": value}, default=to_json, allow_nan=False)
    except Exception as error:
        answer = json.dumps(_failure_answer(error))
    with open(_ANSWER_FD, "w") as file:
        file.write(answer)
    sys.stdout.flush()
    # An ordinary exit would keep the call waiting for any thread that the tool left running.
    os._exit(0)
