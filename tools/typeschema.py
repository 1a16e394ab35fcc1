"""Type annotations as JSON Schema. Runs in the sandbox, on plain Python 3.9."""

from __future__ import annotations

import collections.abc
import contextlib
import dataclasses
import datetime
import enum
import pathlib
import types
import typing
from typing import Any

_PLAIN = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_FORMATS = {datetime.datetime: "date-time", datetime.date: "date"}
_UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))
_SEQUENCES = (list, collections.abc.Sequence, tuple, set, frozenset)
_MAPPINGS = (dict, collections.abc.Mapping)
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


def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    """A type's origin and arguments, seen through NewType, Required and NotRequired."""
    if hasattr(kind, "__supertype__"):
        return _parts(kind.__supertype__)
    if _mark(kind):
        return _parts(typing.get_args(kind)[0])
    return typing.get_origin(kind) or kind, typing.get_args(kind)


def _mark(kind: Any) -> str | None:
    name = getattr(typing.get_origin(kind), "_name", None)
    return name if name in ("Required", "NotRequired") else None


def _choices(origin: Any, arguments: tuple[Any, ...]) -> list[tuple[Any, Any]] | None:
    """For a Literal or an Enum, each choice as JSON and as itself."""
    if origin is not typing.Literal and not isinstance(origin, enum.EnumMeta):
        return None
    choices: Any = arguments or origin
    return [(getattr(choice, "value", choice), choice) for choice in choices]


def _is_fixed(origin: Any, arguments: tuple[Any, ...]) -> bool:
    return origin is tuple and bool(arguments) and arguments[-1] is not ...


def _fields(kind: Any) -> tuple[dict[str, Any], list[str]] | None:
    """For a dataclass or a TypedDict, its fields' types, and the names of the required ones."""
    if not (dataclasses.is_dataclass(kind) or hasattr(kind, "__required_keys__")):
        return None
    hints = typing.get_type_hints(kind, include_extras=True)
    if dataclasses.is_dataclass(kind):
        fields = dataclasses.fields(kind)
        required = [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]
        return {field.name: hints[field.name] for field in fields}, required
    # __required_keys__ cannot see the marks when annotations are postponed.
    usual = dict.fromkeys(kind.__required_keys__, "Required")
    return hints, [n for n, hint in hints.items() if (_mark(hint) or usual.get(n)) == "Required"]


def schema_of(kind: Any) -> dict[str, Any]:
    origin, arguments = _parts(kind)
    if origin is Any or origin is object:
        return {}
    if origin is typing.Annotated:
        return _bounded(schema_of(arguments[0]), arguments[1:])
    if choices := _choices(origin, arguments):
        values = [value for value, _ in choices]
        names = {schema_of(type(value))["type"] for value in values}
        return {"enum": values, **({"type": names.pop()} if len(names) == 1 else {})}
    if origin in _UNIONS:
        return {"anyOf": [schema_of(option) for option in arguments]}
    if origin in _PLAIN or origin is pathlib.Path:
        return {"type": _PLAIN.get(origin, "string")}
    if origin in _FORMATS:
        return {"type": "string", "format": _FORMATS[origin]}
    if _is_fixed(origin, arguments):
        size = {"minItems": len(arguments), "maxItems": len(arguments)}
        return {"type": "array", "prefixItems": [schema_of(item) for item in arguments], **size}
    if origin in _SEQUENCES:
        return {"type": "array", "items": schema_of(arguments[0]) if arguments else {}}
    if origin in _MAPPINGS:
        values_schema = schema_of(arguments[1]) if arguments else {}
        return {"type": "object", "additionalProperties": values_schema}
    if fields := _fields(origin):
        return object_schema({name: schema_of(hint) for name, hint in fields[0].items()}, fields[1])
    if hasattr(origin, "model_json_schema"):  # pydantic
        schema = origin.model_json_schema()
        return dict(_inlined(schema, schema.pop("$defs", {})))
    raise TypeError(
        f"{kind!r} has no JSON form. Use str, int, float, bool, date, datetime, list, dict, "
        "Literal, an Enum, a TypedDict or a dataclass"
    )


def _inlined(part: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(part, list):
        return [_inlined(item, definitions) for item in part]
    if not isinstance(part, dict):
        return part
    named = definitions[part["$ref"].rpartition("/")[2]] if "$ref" in part else {}
    return {k: _inlined(v, definitions) for k, v in {**named, **part}.items() if k != "$ref"}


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
    """A JSON value as the annotated type. Raises ValueError if it cannot be one."""
    origin, arguments = _parts(kind)
    if origin is Any or origin is object or type(value) is kind:
        return value
    if origin is typing.Annotated:
        return from_json(arguments[0], value)
    if origin in _UNIONS:
        for option in sorted(arguments, key=lambda option: option is not type(value)):
            with contextlib.suppress(ValueError):
                return from_json(option, value)
    elif choices := _choices(origin, arguments):
        for plain, choice in choices:
            if plain == value and isinstance(plain, bool) == isinstance(value, bool):
                return choice
    elif origin in (int, float) and type(value) in (int, float) and origin(value) == value:
        return origin(value)  # JSON Schema counts 2.0 as an integer
    elif type(value) is origin and origin in _PLAIN:
        return value
    elif isinstance(value, str) and origin in _FORMATS:
        return origin.fromisoformat(value.replace("Z", "+00:00"))
    elif isinstance(value, str) and origin is pathlib.Path:
        return origin(value)
    elif isinstance(value, list) and origin in _SEQUENCES:
        kinds = (
            arguments if _is_fixed(origin, arguments) else (arguments or (Any,))[:1] * len(value)
        )
        if len(kinds) == len(value):
            items = list(map(from_json, kinds, value))
            return items if origin is collections.abc.Sequence else origin(items)
    elif isinstance(value, dict) and origin in _MAPPINGS:
        keys, values = arguments or (Any, Any)
        return {
            keys(key) if keys in (int, float) else from_json(keys, key): from_json(values, item)
            for key, item in value.items()
        }
    elif isinstance(value, dict) and (fields := _fields(origin)):
        if set(fields[1]) <= value.keys() <= fields[0].keys():
            return origin(**{key: from_json(fields[0][key], item) for key, item in value.items()})
    elif hasattr(origin, "model_validate"):
        return origin.model_validate(value)
    raise ValueError(f"{value!r:.80} is not a valid {kind!r}")


def to_json(value: Any) -> Any:
    """The `default` of `json.dumps` for the types that `schema_of` knows."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, (set, frozenset)):
        return list(value)
    if isinstance(value, pathlib.Path):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")
