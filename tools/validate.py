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
from fumehood.tools.spec import BUILTIN, MAX_COMMAND, MAX_TIMEOUT, REPLACEABLE, Spec
from fumehood.tools.text import encodable, one_line

_TIME_LIMIT_SECONDS = 2.0
_PATTERN_TIMEOUT_SECONDS = 1
_MAX_SCHEMA_CHARACTERS = 64_000
_MAX_ERRORS_SHOWN = 5
# A message of this length or more is cut down to its tail.
_LONG_MESSAGE_CHARACTERS = 300
_MESSAGE_TAIL_CHARACTERS = 200
_MAX_NAME_SHOWN = 80
_BASH = BUILTIN["bash"]
# Each thread keeps the `deadline` of its current validation here.
_clock = threading.local()


def _check_pattern(
    _validator: Any, pattern: str, value: Any, _schema: Any
) -> Iterator[jsonschema.ValidationError]:
    """Yield an error if a string does not match a schema's "pattern". Raises `TimeoutError`.

    This replaces jsonschema's own check, whose `re` cannot be interrupted, and so would stall
    every sandbox of the worker.
    """
    if not isinstance(value, str):
        return
    if not regex.search(pattern, value, timeout=_PATTERN_TIMEOUT_SECONDS, concurrent=True):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _with_deadline(check_keyword: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap jsonschema's check of a keyword, so that it raises `TimeoutError` once time is up."""

    def check_in_time(*arguments: Any) -> Any:
        """Run the keyword's check, or raise `TimeoutError` if this thread's deadline has passed."""
        if time.monotonic() > _clock.deadline:
            raise TimeoutError
        return check_keyword(*arguments)

    return check_in_time


_KEYWORDS = {**jsonschema.Draft202012Validator.VALIDATORS, "pattern": _check_pattern}
_Validator = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
    jsonschema.Draft202012Validator,
    {name: _with_deadline(check) for name, check in _KEYWORDS.items()},
)
_evolve_by_dialect = _Validator.evolve


def _evolve(validator: Any, **changes: Any) -> Any:
    """Make the validator for a part of a schema, and pay no heed to that part's "$schema".

    The keyword would switch to a stock validator, which has no time limit.
    """
    part = changes.get("schema", validator.schema)
    if isinstance(part, dict):
        changes["schema"] = {key: value for key, value in part.items() if key != "$schema"}
    return _evolve_by_dialect(validator, **changes)


_Validator.evolve = _evolve


@functools.lru_cache(maxsize=256)
def _validator_for(schema: str) -> Any:
    """Return a validator for a schema's JSON, which heeds the time limit and fetches nothing."""
    return _Validator(json.loads(schema), registry=Registry())


def problems(schema: Json, value: Any) -> str:
    """Return in words the first few ways in which a value breaks a schema, or "" if it fits.

    A value that cannot be checked within the time limit counts as breaking the schema.
    """
    _clock.deadline = time.monotonic() + _TIME_LIMIT_SECONDS
    try:
        validator = _validator_for(json.dumps(schema))
        errors = list(itertools.islice(validator.iter_errors(value), _MAX_ERRORS_SHOWN))
    except (TimeoutError, RecursionError):
        return "it is too large or too deeply nested to check against the schema"
    except Unresolvable as error:
        return f"the schema refers to {error.ref}, which is not part of it"
    return "; ".join(_describe_error(error) for error in errors)


def _describe_error(error: jsonschema.ValidationError) -> str:
    """Return a validation error as a short message, after the path of the field that is wrong."""
    place = ".".join(str(part) for part in error.absolute_path)
    message = error.message
    if len(message) >= _LONG_MESSAGE_CHARACTERS:
        # The message starts with the offending value, which may be huge.
        message = "…" + message[-_MESSAGE_TAIL_CHARACTERS:]
    return f"{place}: {message}" if place else message


def check_input(spec: Spec, value: Any) -> None:
    """Raise `InvalidInput`, which lists the tool's fields, unless a value is valid input for it."""
    if problem := _input_problem(spec, value):
        fields = ", ".join(spec.input_schema.get("properties", {})) or "none"
        raise InvalidInput(f"Invalid input for {spec.name}: {problem}. Its fields are: {fields}.")


def _input_problem(spec: Spec, value: Any) -> str:
    """Return what is wrong with a value as a tool's input, or "" if nothing is."""
    if not _is_plain_bash_command(spec, value):
        schema_problems = problems(spec.input_schema, value)
        if schema_problems:
            return schema_problems
    text = json.dumps(value, ensure_ascii=False)
    if text != encodable(text):
        return "it holds a lone surrogate, which is not text"
    if spec == BUILTIN["python"] and not value.get("code") and not value.get("restart"):
        return "'code' is required unless restart is true"
    if spec.name == "bash":
        if not value.get("command") and not value.get("restart"):
            return "'command' is required unless restart is true"
        if "\0" in value.get("command", ""):
            return "command holds a NUL character, which bash cannot; write it as \\0 for printf"
    return ""


def _is_plain_bash_command(spec: Spec, value: Any) -> bool:
    """Return whether an input is just a command for the built-in bash, and so fits its schema.

    That is the commonest input of all, and this test is much quicker than a validator.
    """
    return (
        spec is _BASH
        and type(value) is dict
        and value.keys() == {"command"}
        and type(value["command"]) is str
        and len(value["command"]) <= MAX_COMMAND
    )


_FLAG = {"type": "boolean"}
# A sandbox's description of one of a user's tools must fit this schema.
_TOOL_DESCRIPTION = {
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
_TOOL_DESCRIPTIONS = {"type": "array", "items": _TOOL_DESCRIPTION, "maxItems": 128}


def parse_user_tools(described: Any, source: str) -> list[Spec]:
    """Check the tools that a sandbox says it found in a user's file, and return their specs.

    `described` is the sandbox's untrusted list, and `source` is the text of the file. Raises
    `InvalidInput` if the list is empty, or a tool's name or schemas cannot be used.
    """
    if wrong := problems(_TOOL_DESCRIPTIONS, described):
        raise InvalidInput(f"a tool is declared wrongly: {wrong}")
    if not described:
        raise InvalidInput("it has no function marked with @tool")
    specs = [Spec(**fields, source=source) for fields in described]
    for spec in specs:
        name = one_line(spec.name, _MAX_NAME_SHOWN)
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", spec.name):
            raise InvalidInput(f"the tool name '{name}' must be 1 to 64 letters, digits, _ or -")
        if spec.name in BUILTIN and spec.name not in REPLACEABLE:
            raise InvalidInput(f"'{name}' is the name of a built-in tool; choose another")
        for schema in (spec.input_schema, spec.output_schema or {}):
            _check_schema(name, schema)
        _check_model_api_accepts(name, spec.input_schema)
    return specs


def _check_model_api_accepts(name: str, schema: Json) -> None:
    """Raise `InvalidInput` if the Messages API does not take the input schema of the tool `name`.

    The API would refuse every request that has such a tool.
    """
    for word in {"anyOf", "oneOf", "allOf"} & schema.keys():
        raise InvalidInput(f"{name}: the model API takes no {word} at the top of a schema")
    for key in schema.get("properties", {}):
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", key):
            shown_key = one_line(key, _MAX_NAME_SHOWN)
            raise InvalidInput(
                f"{name}: the model API takes no parameter called '{shown_key}'; use 1 to "
                "64 letters, digits, _, . or -"
            )


def _check_schema(name: str, schema: Json) -> None:
    """Raise `InvalidInput` if a schema of the tool `name` is invalid, too large or unsupported."""
    text = json.dumps(schema)
    if len(text) > _MAX_SCHEMA_CHARACTERS:
        raise InvalidInput(
            f"the schema of {name} is larger than {_MAX_SCHEMA_CHARACTERS:,} characters"
        )
    if '"patternProperties"' in text:
        raise InvalidInput(f"{name}: patternProperties is not supported; use propertyNames")
    try:
        jsonschema.Draft202012Validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        problem = _describe_error(error)  # type: ignore[arg-type]
        raise InvalidInput(f"the schema of {name} is invalid: {problem}") from None
    except RecursionError:
        raise InvalidInput(f"the schema of {name} is nested too deeply") from None
