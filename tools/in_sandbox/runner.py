"""The program that loads a user's file of tools, and describes them or calls one."""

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

_FILE = "<tools>"
_ANSWER_FD = 3


class _WrongInput(ToolError):
    """What a schema cannot rule out, such as the 30th of February."""


def describe(function: Any) -> dict[str, Any]:
    spec: dict[str, Any] = dict(function.tool_options)
    summary, _, arguments = (inspect.getdoc(function) or "").partition("\nArgs:\n")
    if not spec.setdefault("description", summary.strip()):
        raise ToolError(f"{spec['name']} needs a docstring that says when to use it")
    hints = typing.get_type_hints(function, include_extras=True)
    try:
        if "input_schema" not in spec:
            spec["input_schema"] = _parameters(function, hints, arguments)
        if "output_schema" not in spec and "return" in hints:
            spec["output_schema"] = schema_of(hints["return"])
    except TypeError as error:
        raise ToolError(f"{spec['name']}: {error}") from None
    except RecursionError:
        raise ToolError(f"{spec['name']}: a type that holds itself needs a raw schema") from None
    return spec


def _parameters(function: Any, hints: dict[str, Any], documented: str) -> dict[str, Any]:
    properties, required = {}, []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"the parameter {parameter} needs an input_schema")
        if name not in hints:
            raise TypeError(f"the parameter {name} needs a type annotation")
        schema = properties[name] = schema_of(hints[name])
        if found := re.search(rf"^( +){name}(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", documented, re.M):
            schema.setdefault("description", " ".join(found[2].split()))
        if type(parameter.default).__name__ in ("Field", "FieldInfo"):
            raise TypeError(f"write the parameter as {name}: Annotated[TYPE, Field(...)] = DEFAULT")
        if parameter.default is parameter.empty:
            required.append(name)
        else:
            schema["default"] = parameter.default
    return object_schema(properties, required)


def _load(source: str) -> list[Any]:
    module = sys.modules["users_tools"] = types.ModuleType("users_tools")
    module.__file__ = _FILE
    linecache.cache[_FILE] = (len(source), None, source.splitlines(True), _FILE)
    exec(compile(source, _FILE, "exec", dont_inherit=True), vars(module))
    found = (v for v in vars(module).values() if "tool_options" in getattr(v, "__dict__", ()))
    return list(dict.fromkeys(found))


def _run(request: dict[str, Any]) -> Any:
    functions = _load(request["source"])
    if request["tool"] is None:
        return [describe(function) for function in functions]
    function = next(f for f in functions if f.tool_options["name"] == request["tool"])
    hints = {} if "input_schema" in function.tool_options else typing.get_type_hints(function)
    arguments = {}
    for name, given in request["input"].items():
        try:
            arguments[name] = from_json(hints.get(name, Any), given)
        except ValueError as error:
            raise _WrongInput(f"Invalid input for {request['tool']}: {name}: {error}") from None
    value = function(**arguments)
    if inspect.iscoroutine(value):
        import asyncio

        return asyncio.run(value)
    return value


def _explain(error: Exception) -> str:
    if isinstance(error, ToolError):
        return str(error) or type(error).__name__
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == _FILE]
    place = f" (line {frames[-1].lineno}: {frames[-1].line})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def main() -> None:
    """Answer one request from stdin. The answer has its own descriptor, so a tool may print."""
    request = json.load(sys.stdin.buffer)
    os.set_inheritable(_ANSWER_FD, False)
    try:
        answer = json.dumps({"value": _run(request)}, default=to_json, allow_nan=False)
    except Exception as error:
        cause = getattr(error, "reason", error)  # urllib wraps the socket's error
        transient = isinstance(cause, (TransientError, ConnectionError, TimeoutError))
        answer = json.dumps(
            {
                "error": _explain(error),
                "transient": transient,
                "invalid": isinstance(error, _WrongInput),
            }
        )
    with open(_ANSWER_FD, "w") as file:
        file.write(answer)
    sys.stdout.flush()
    os._exit(0)  # a thread that the tool left running must not hold the call
