"""Type annotations as JSON Schema. Runs in the sandbox, on plain Python 3.9."""

from __future__ import annotations

import collections.abc
import contextlib
import dataclasses
import datetime
import enum
import types
import typing
from typing import Any

_PLAIN = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_FORMATS = {datetime.datetime: "date-time", datetime.date: "date"}
_UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))
_BOUNDS = {
    "ge": "minimum",
    "le": "maximum",
    "gt": "exclusiveMinimum",
    "lt": "exclusiveMaximum",
    "min_length": "minLength",
    "max_length": "maxLength",
    "pattern": "pattern",
    "description": "description",
}


@dataclasses.dataclass(frozen=True)
class Field:
    """Bounds and a description for a parameter: `Annotated[int, Field(ge=1, le=50)]`."""

    description: str | None = None
    ge: float | None = None
    le: float | None = None
    gt: float | None = None
    lt: float | None = None
    min_length: int | None = None
    max_length: int | None = None
    pattern: str | None = None


def schema_of(kind: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is Any or kind is object:
        return {}
    if origin is typing.Annotated:
        return _bounded(schema_of(arguments[0]), arguments[1:])
    if origin is typing.Literal or isinstance(kind, enum.EnumMeta):
        values = list(arguments) or [member.value for member in kind]
        names = {_PLAIN[type(value)] for value in values}
        return {"enum": values, **({"type": names.pop()} if len(names) == 1 else {})}
    if origin in _UNIONS:
        return {"anyOf": [schema_of(option) for option in arguments]}
    if origin in _PLAIN:
        return {"type": _PLAIN[origin]}
    if origin in _FORMATS:
        return {"type": "string", "format": _FORMATS[origin]}
    if origin in (list, collections.abc.Sequence):
        return {"type": "array", "items": schema_of(arguments[0]) if arguments else {}}
    if origin in (dict, collections.abc.Mapping):
        values_schema = schema_of(arguments[1]) if arguments else {}
        return {"type": "object", "additionalProperties": values_schema}
    if origin in (getattr(typing, "Required", None), getattr(typing, "NotRequired", None)):
        return schema_of(arguments[0])
    if dataclasses.is_dataclass(kind) or hasattr(kind, "__required_keys__"):
        return _record(kind)
    raise TypeError(
        f"{kind!r} has no JSON form. Use str, int, float, bool, date, datetime, list, dict, "
        "Literal, an Enum, a TypedDict or a dataclass"
    )


def _record(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind, include_extras=True)
    if hasattr(kind, "__required_keys__"):
        required = [name for name in hints if name in kind.__required_keys__]
    else:
        fields = dataclasses.fields(kind)
        required = [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]
    return object_schema({name: schema_of(hint) for name, hint in hints.items()}, required)


def object_schema(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def _bounded(schema: dict[str, Any], notes: Any) -> dict[str, Any]:
    """Read by attribute, so that the marks of pydantic and annotated-types work too."""
    is_list = any(option.get("type") == "array" for option in schema.get("anyOf", [schema]))
    for note in notes:
        if isinstance(note, str):
            schema["description"] = note
        _bounded(schema, getattr(note, "metadata", ()))
        for attribute, keyword in _BOUNDS.items():
            if (value := getattr(note, attribute, None)) is not None:
                schema[keyword.replace("Length", "Items") if is_list else keyword] = value
    return schema


def from_json(kind: Any, value: Any) -> Any:
    """A value that passed `schema_of(kind)`, as the annotated type."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if value is None:
        return None
    if origin is typing.Annotated:
        return from_json(arguments[0], value)
    if origin in _UNIONS and type(value) not in arguments:
        for option in arguments:
            with contextlib.suppress(TypeError, ValueError, KeyError, AttributeError):
                if option not in _PLAIN:
                    return from_json(option, value)
    if origin in (list, collections.abc.Sequence) and arguments and isinstance(value, list):
        return [from_json(arguments[0], item) for item in value]
    if origin in (dict, collections.abc.Mapping) and arguments:
        return {key: from_json(arguments[1], item) for key, item in value.items()}
    if kind in _FORMATS:
        return kind.fromisoformat(value.replace("Z", "+00:00"))
    if isinstance(kind, enum.EnumMeta) or kind is int:  # JSON Schema counts 2.0 as an integer
        return kind(value)
    if isinstance(kind, type) and (
        dataclasses.is_dataclass(kind) or hasattr(kind, "__required_keys__")
    ):
        hints = typing.get_type_hints(kind)
        return kind(**{key: from_json(hints[key], item) for key, item in value.items()})
    return value


def to_json(value: Any) -> Any:
    """The `default` of `json.dumps` for the types that `schema_of` knows."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, datetime.date):
        return value.isoformat()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    raise TypeError(f"the tool returned a {type(value).__name__}, which JSON cannot hold")
