"""Checks values against schemas. A user's schema is untrusted, so it gets no network and 2 s."""

import functools
import itertools
import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jsonschema
import regex
from referencing import Registry
from referencing.exceptions import Unresolvable

from fumehood.tools.result import InvalidInput, Json
from fumehood.tools.spec import BUILTIN, MAX_TIMEOUT, Spec
from fumehood.tools.text import encodable, one_line

_SECONDS = 2.0
_MAX_SCHEMA = 64_000
_clock = threading.local()


def _pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[jsonschema.ValidationError]:
    # `re` cannot be interrupted, and would stall every sandbox of the worker.
    if isinstance(value, str) and not regex.search(pattern, value, timeout=1, concurrent=True):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _timed(keyword: Callable[..., Any]) -> Callable[..., Any]:
    def check(*arguments: Any) -> Any:
        if time.monotonic() > _clock.deadline:
            raise TimeoutError
        return keyword(*arguments)

    return check


_KEYWORDS = {**jsonschema.Draft202012Validator.VALIDATORS, "pattern": _pattern}
_Validator = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
    jsonschema.Draft202012Validator, {name: _timed(check) for name, check in _KEYWORDS.items()}
)


_BASH = BUILTIN["bash"]
_MAX_COMMAND = _BASH.input_schema["properties"]["command"]["maxLength"]


@functools.lru_cache(maxsize=256)
def _validator(schema: str) -> Any:
    # A "$schema" would switch to a stock validator, which has no time limit.
    plain = json.loads(
        schema, object_hook=lambda part: {k: part[k] for k in part if k != "$schema"}
    )
    return _Validator(plain, registry=Registry())


def problems(schema: Json, value: Any) -> str:
    """What is wrong with the value, or an empty string."""
    _clock.deadline = time.monotonic() + _SECONDS
    try:
        errors = list(itertools.islice(_validator(json.dumps(schema)).iter_errors(value), 5))
    except (TimeoutError, RecursionError):
        return "it is too large or too deeply nested to check against the schema"
    except Unresolvable as error:
        return f"the schema refers to {error.ref}, which is not part of it"
    return "; ".join(_describe(error) for error in errors)


def _describe(error: jsonschema.ValidationError) -> str:
    place = ".".join(str(part) for part in error.absolute_path)
    # The message starts with the offending value, which may be huge.
    message = error.message if len(error.message) < 300 else "…" + error.message[-200:]
    return f"{place}: {message}" if place else message


def check_input(spec: Spec, value: Any) -> None:
    # The commonest input of all fits the built-in schema at a glance.
    is_plain = spec is _BASH and type(value) is dict and value.keys() == {"command"}
    is_plain = is_plain and type(value["command"]) is str and len(value["command"]) <= _MAX_COMMAND
    wrong = "" if is_plain else problems(spec.input_schema, value)
    if not wrong and (text := json.dumps(value, ensure_ascii=False)) != encodable(text):
        wrong = "it holds a lone surrogate, which is not text"
    if not wrong and spec.name == "bash":
        if not value.get("command") and not value.get("restart"):
            wrong = "'command' is required unless restart is true"
        elif "\0" in value.get("command", ""):
            wrong = "command holds a NUL character, which bash cannot; write it as \\0 for printf"
    if wrong:
        fields = ", ".join(spec.input_schema.get("properties", {})) or "none"
        raise InvalidInput(f"Invalid input for {spec.name}: {wrong}. Its fields are: {fields}.")


_FLAG = {"type": "boolean"}
_DESCRIBED = {
    "type": "object",
    "additionalProperties": False,
    "required": ["name", "description", "input_schema"],
    "properties": {
        "name": {"type": "string"},
        "description": {"type": "string", "minLength": 1, "maxLength": 16_000},
        "input_schema": {
            "type": "object",
            "required": ["type"],
            "properties": {"type": {"const": "object"}},
        },
        "output_schema": {"type": ["object", "null"]},
        "stateless": _FLAG,
        "repeatable": _FLAG,
        "irreversible": _FLAG,
        "timeout": {"type": ["number", "null"], "exclusiveMinimum": 0, "maximum": MAX_TIMEOUT},
    },
}


def users_specs(described: Any, source: str) -> list[Spec]:
    """The tools that a sandbox says it found in a user's file."""
    if wrong := problems({"type": "array", "items": _DESCRIBED, "maxItems": 128}, described):
        raise InvalidInput(f"a tool is declared wrongly: {wrong}")
    if not described:
        raise InvalidInput("it has no function marked with @tool")
    specs = [Spec(**fields, source=source) for fields in described]
    for spec in specs:
        name = one_line(spec.name, 80)
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", spec.name):
            raise InvalidInput(f"the tool name '{name}' must be 1 to 64 letters, digits, _ or -")
        if spec.name in BUILTIN:
            raise InvalidInput(f"'{name}' is the name of a built-in tool; choose another")
        for schema in (spec.input_schema, spec.output_schema or {}):
            _check_schema(name, schema)
        _check_for_the_api(name, spec.input_schema)
    return specs


def _check_for_the_api(name: str, schema: Json) -> None:
    """The Messages API would refuse every request that has such a tool."""
    for word in {"anyOf", "oneOf", "allOf"} & schema.keys():
        raise InvalidInput(f"{name}: the model API takes no {word} at the top of a schema")
    for key in schema.get("properties", {}):
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", key):
            raise InvalidInput(
                f"{name}: the model API takes no parameter called '{one_line(key, 80)}'; use 1 to "
                "64 letters, digits, _, . or -"
            )


def _check_schema(name: str, schema: Json) -> None:
    text = json.dumps(schema)
    if len(text) > _MAX_SCHEMA:
        raise InvalidInput(f"the schema of {name} is larger than {_MAX_SCHEMA:,} characters")
    if '"patternProperties"' in text:
        raise InvalidInput(f"{name}: patternProperties is not supported; use propertyNames")
    try:
        jsonschema.Draft202012Validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise InvalidInput(f"the schema of {name} is invalid: {_describe(error)}") from None  # type: ignore[arg-type]
    except RecursionError:
        raise InvalidInput(f"the schema of {name} is nested too deeply") from None
