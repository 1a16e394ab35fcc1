"""Makes JSON Schemas from type annotations, and converts values between JSON and those types.

This module runs in the sandbox, on plain Python 3.9. So it knows pydantic's models and constraints
only by their attributes, and never imports pydantic.

An annotation is taken apart as `typing` does it: `list[int]` has the origin `list` and the
arguments `(int,)`.
"""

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

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_DATE_FORMATS = {datetime.datetime: "date-time", datetime.date: "date"}
# The origin of `X | Y` is types.UnionType, which Python 3.9 does not have.
_UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))
_SEQUENCES = (list, collections.abc.Sequence, tuple, set, frozenset)
_MAPPINGS = (dict, collections.abc.Mapping)
# Each attribute of a Field, or of a constraint like it, becomes this keyword of JSON Schema.
_KEYWORD_BY_ATTRIBUTE = {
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
    """Bounds and a description for a tool's parameter: `Annotated[int, Field(ge=1, le=50)]`.

    `ge` and `le` are inclusive bounds on a number, and `gt` and `lt` are exclusive ones.
    `min_length` and `max_length` count a string's characters or a list's items. `pattern` is a
    regular expression that a string must match.
    """

    description: str | None = None
    ge: float | None = None
    le: float | None = None
    gt: float | None = None
    lt: float | None = None
    min_length: int | None = None
    max_length: int | None = None
    pattern: str | None = None


def _origin_and_arguments(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return an annotation's origin and arguments, such as `list` and `(int,)` for `list[int]`.

    A plain class is its own origin. NewType, Required and NotRequired give what they wrap.
    """
    if hasattr(annotation, "__supertype__"):
        return _origin_and_arguments(annotation.__supertype__)
    if _required_qualifier(annotation):
        return _origin_and_arguments(typing.get_args(annotation)[0])
    return typing.get_origin(annotation) or annotation, typing.get_args(annotation)


def _required_qualifier(annotation: Any) -> str | None:
    """Return "Required" or "NotRequired" if the annotation is wrapped in one, or else None."""
    name = getattr(typing.get_origin(annotation), "_name", None)
    return name if name in ("Required", "NotRequired") else None


def _choices(origin: Any, arguments: tuple[Any, ...]) -> list[tuple[Any, Any]] | None:
    """Return what a Literal or an Enum allows, as pairs of a JSON value and its Python value.

    The type is given as its `typing` origin and arguments. Any other type gives None.
    """
    if origin is not typing.Literal and not isinstance(origin, enum.EnumMeta):
        return None
    # A Literal has its choices as arguments. An Enum has none, and is iterated for its members.
    choices: Any = arguments or origin
    return [(getattr(choice, "value", choice), choice) for choice in choices]


def _is_fixed_tuple(origin: Any, arguments: tuple[Any, ...]) -> bool:
    """Return whether a type is a fixed-length tuple: `tuple[int, str]`, not `tuple[int, ...]`."""
    return origin is tuple and bool(arguments) and arguments[-1] is not ...


def _is_record(origin: Any) -> bool:
    """Return whether a type is a dataclass or a TypedDict."""
    return dataclasses.is_dataclass(origin) or hasattr(origin, "__required_keys__")


def _record_fields(record_type: Any) -> tuple[dict[str, Any], list[str]]:
    """Return a dataclass's or a TypedDict's annotations by field name, and the required names."""
    if dataclasses.is_dataclass(record_type):
        return _dataclass_fields(record_type)
    return _typed_dict_fields(record_type)


def _dataclass_fields(record_type: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the annotations of a dataclass's fields, and the names of those with no default."""
    hints = typing.get_type_hints(record_type, include_extras=True)
    annotations = {}
    required = []
    for field in dataclasses.fields(record_type):
        annotations[field.name] = hints[field.name]
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            required.append(field.name)
    return annotations, required


def _typed_dict_fields(record_type: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the annotations of a TypedDict's keys, and the names of the required keys."""
    annotations = typing.get_type_hints(record_type, include_extras=True)
    required = []
    for name, annotation in annotations.items():
        # `__required_keys__` misses Required and NotRequired when annotations are postponed, so it
        # decides only for a key that has neither.
        if qualifier := _required_qualifier(annotation):
            is_required = qualifier == "Required"
        else:
            is_required = name in record_type.__required_keys__
        if is_required:
            required.append(name)
    return annotations, required


def schema_of(annotation: Any) -> dict[str, Any]:
    """Return the JSON Schema for a type annotation.

    Raises TypeError if the type has no JSON form, and RecursionError if it contains itself.
    """
    origin, arguments = _origin_and_arguments(annotation)
    if origin is Any or origin is object:
        return {}
    if origin is typing.Annotated:
        schema = schema_of(arguments[0])
        _add_constraints(schema, arguments[1:])
        return schema
    if choices := _choices(origin, arguments):
        return _enum_schema([json_value for json_value, _ in choices])
    if origin in _UNIONS:
        return {"anyOf": [schema_of(option) for option in arguments]}
    if origin in _JSON_TYPES:
        return {"type": _JSON_TYPES[origin]}
    if origin is pathlib.Path:
        return {"type": "string"}
    if origin in _DATE_FORMATS:
        return {"type": "string", "format": _DATE_FORMATS[origin]}
    if _is_fixed_tuple(origin, arguments):
        size = {"minItems": len(arguments), "maxItems": len(arguments)}
        return {"type": "array", "prefixItems": [schema_of(item) for item in arguments], **size}
    if origin in _SEQUENCES:
        items_schema = schema_of(arguments[0]) if arguments else {}
        return {"type": "array", "items": items_schema}
    if origin in _MAPPINGS:
        values_schema = schema_of(arguments[1]) if arguments else {}
        return {"type": "object", "additionalProperties": values_schema}
    if _is_record(origin):
        field_types, required = _record_fields(origin)
        properties = {name: schema_of(field_type) for name, field_type in field_types.items()}
        return object_schema(properties, required)
    if hasattr(origin, "model_json_schema"):
        # The type is a pydantic model.
        schema = origin.model_json_schema()
        definitions = schema.pop("$defs", {})
        return dict(_inline_references(schema, definitions))
    raise TypeError(
        f"{annotation!r} has no JSON form. Use str, int, float, bool, date, datetime, list, dict, "
        "Literal, an Enum, a TypedDict or a dataclass"
    )


def _enum_schema(values: list[Any]) -> dict[str, Any]:
    """Return a schema that allows only `values`, and names their JSON type if they share one."""
    schema: dict[str, Any] = {"enum": values}
    type_names = {schema_of(type(value))["type"] for value in values}
    if len(type_names) == 1:
        schema["type"] = type_names.pop()
    return schema


def _inline_references(part: Any, definitions: dict[str, Any]) -> Any:
    """Return a copy of a schema, or a part of one, with each "$ref" replaced by its definition."""
    if isinstance(part, list):
        return [_inline_references(item, definitions) for item in part]
    if not isinstance(part, dict):
        return part
    if "$ref" in part:
        _, _, name = part["$ref"].rpartition("/")
        part = {**definitions[name], **part}
        del part["$ref"]
    return {key: _inline_references(value, definitions) for key, value in part.items()}


def object_schema(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    """Return the schema of an object that may have only `properties`, and must have `required`."""
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def _add_constraints(schema: dict[str, Any], metadata: Any) -> None:
    """Add to `schema` the bounds and the description in the metadata of an `Annotated` type.

    A string is a description. Other items are read by attribute, so that the constraints of
    pydantic and annotated-types work as well as our own Field.
    """
    options = schema.get("anyOf", [schema])
    is_array = any(option.get("type") == "array" for option in options)
    for item in metadata:
        if isinstance(item, str):
            schema["description"] = item
        # pydantic's Field keeps its bounds in a list of its own.
        _add_constraints(schema, getattr(item, "metadata", ()))
        for attribute, keyword in _KEYWORD_BY_ATTRIBUTE.items():
            value = getattr(item, attribute, None)
            if value is None:
                continue
            if is_array:
                keyword = keyword.replace("Length", "Items")
            schema[keyword] = value


def from_json(annotation: Any, value: Any) -> Any:
    """Convert a decoded JSON value to the annotated type. Raises ValueError if it does not fit."""
    origin, arguments = _origin_and_arguments(annotation)
    if origin is Any or origin is object or type(value) is annotation:
        return value
    if origin is typing.Annotated:
        return from_json(arguments[0], value)
    if origin in _UNIONS:
        # The value's own type is tried first, so that a value that fits as it is stays as it is.
        for option in sorted(arguments, key=lambda option: option is not type(value)):
            with contextlib.suppress(ValueError):
                return from_json(option, value)
    elif choices := _choices(origin, arguments):
        for json_value, choice in choices:
            # Python counts True as equal to 1, but JSON does not.
            if json_value == value and isinstance(json_value, bool) == isinstance(value, bool):
                return choice
    elif origin in (int, float) and type(value) in (int, float) and origin(value) == value:
        # JSON Schema counts 2.0 as an integer.
        return origin(value)
    elif type(value) is origin and origin in _JSON_TYPES:
        return value
    elif isinstance(value, str) and origin in _DATE_FORMATS:
        # Python 3.9 does not know "Z" for UTC.
        return origin.fromisoformat(value.replace("Z", "+00:00"))
    elif isinstance(value, str) and origin is pathlib.Path:
        return origin(value)
    elif isinstance(value, list) and origin in _SEQUENCES:
        item_types = _item_types(origin, arguments, len(value))
        if len(item_types) == len(value):
            items = list(map(from_json, item_types, value))
            return items if origin is collections.abc.Sequence else origin(items)
    elif isinstance(value, dict) and origin in _MAPPINGS:
        key_type, value_type = arguments or (Any, Any)
        return _dict_from_json(key_type, value_type, value)
    elif isinstance(value, dict) and _is_record(origin):
        field_types, required = _record_fields(origin)
        if set(required) <= value.keys() <= field_types.keys():
            converted = {name: from_json(field_types[name], item) for name, item in value.items()}
            return origin(**converted)
    elif hasattr(origin, "model_validate"):
        # The type is a pydantic model.
        return origin.model_validate(value)
    raise ValueError(f"{value!r:.80} is not a valid {annotation!r}")


def _item_types(origin: Any, arguments: tuple[Any, ...], length: int) -> tuple[Any, ...]:
    """Return the type of each item in a sequence type that is given as its origin and arguments.

    A fixed tuple gives its own types, however many. Any other repeats its item type `length` times.
    """
    if _is_fixed_tuple(origin, arguments):
        return arguments
    item_type = arguments[0] if arguments else Any
    return (item_type,) * length


def _dict_from_json(key_type: Any, value_type: Any, json_object: dict[str, Any]) -> dict[Any, Any]:
    """Convert a JSON object's keys and values to their types. Raises ValueError if that fails.

    JSON's keys are always strings, so an int or float key is parsed from its string.
    """
    converted = {}
    for json_key, json_value in json_object.items():
        key = key_type(json_key) if key_type in (int, float) else from_json(key_type, json_key)
        converted[key] = from_json(value_type, json_value)
    return converted


def to_json(value: Any) -> Any:
    """Return a form of `value` that `json.dumps` can write. Pass this function as its `default`.

    It handles the types that `schema_of` knows and `json` does not, such as enums, dates, sets and
    dataclasses. Raises TypeError for any other.
    """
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
        # The value is an instance of a pydantic model.
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")
