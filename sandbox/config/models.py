"""The base of every validated model, and how a model's field becomes an option.

An option is declared once, as a field with an `Option` in its annotation. Its flag, its TOML key,
its typed keyword and its row in the reference are all made from that field.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, TypeVar, cast

import pydantic

from fumehood.sandbox.config.values import Parser, quoted, refuse_unknown
from fumehood.tools.result import InvalidInput, Json
from fumehood.tools.text import one_line

T = TypeVar("T")
OptionsT = TypeVar("OptionsT", bound="Options")


def explain(error: pydantic.ValidationError) -> InvalidInput:
    """Turn pydantic's first complaint into an error that names the field and says what is wrong."""
    first = error.errors(include_url=False)[0]
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, InvalidInput):
        return cause
    field = one_line(".".join(map(str, first["loc"])), 80) or error.title
    if first["type"] == "missing":
        return InvalidInput(f"{field} is missing")
    complaint = one_line(first["msg"], 150)
    return InvalidInput(f"{field} cannot be {quoted(first['input'])}: {complaint}")


@functools.cache
def adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    """Return pydantic's validator for a type that is not a `Model`. It is built on first use."""
    return pydantic.TypeAdapter(kind)


def validate(kind: type[T], data: Any) -> T:
    """Return `data` as a value of the type `kind`. Raises `InvalidInput` if it does not fit."""
    try:
        value: T = adapter(cast(Any, kind)).validate_python(data)
    except pydantic.ValidationError as error:
        raise explain(error) from None
    return value


def parsed_by(parse: Parser, name: str = "") -> pydantic.BeforeValidator:
    """Return an annotation that has pydantic run a parser on a field's value, unless it is None.

    The parser's errors call the value `name`, or else by the field's name.
    """

    def parse_field(value: Any, field: pydantic.ValidationInfo) -> Any:
        """Return a field's value as the parser gives it back, or None if the value is None."""
        return None if value is None else parse(value, name or field.field_name or "")

    return pydantic.BeforeValidator(parse_field)


class Model(pydantic.BaseModel):
    """Validates data that is stored, or that passes between processes.

    Unknown fields are skipped, so that a later release can add optional ones. A field that an older
    release must not skip needs a new kind of request, or a new format version.
    """

    # A short command uses few of the models, so each validator is built on first use.
    model_config = pydantic.ConfigDict(defer_build=True, extra="ignore")

    @classmethod
    def parse(cls, data: Mapping[str, Any]) -> Self:
        """Make the model from its fields. Raises `InvalidInput` that names the wrong one."""
        try:
            # A model that refuses unknown fields refuses them in the models within it too.
            is_strict = cls.model_config.get("extra") == "forbid"
            return cls.model_validate(data, extra="forbid" if is_strict else None)
        except pydantic.ValidationError as error:
            raise explain(error) from None

    def replace(self, **fields: Any) -> Self:
        """Return a copy with other values for some fields. The new values are not validated."""
        return self.model_copy(update=fields)


@dataclasses.dataclass(frozen=True)
class Option:
    """Marks a field as something that users set, and says how its value is read and described."""

    # This checks a value, and returns it in its stored form. It opens no file.
    parse: Parser
    # This is how the help shows the value. A switch has none.
    metavar: str
    help: str
    # This is the default in words, where its value would not say it.
    shown_default: str = ""
    # This names the flag, and is a second key, where Python reserves that word for itself.
    alias: str = ""
    # If this is True, the option has a key in a file but no flag.
    in_file_only: bool = False
    # This replaces the names of files in a user's value with what the files hold.
    read_files: Parser | None = None
    # This is the type of the Python keyword, where it takes more than the field's type suggests.
    keyword_type: str = ""
    # If this is True, a later layer's list takes the place of an earlier one's.
    replaces: bool = False

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        """Have pydantic run `parse` before it checks the field's type."""
        return parsed_by(self.parse, self.alias).__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        """Give the field's JSON Schema the option's help as its description."""
        return handler(schema) | {"description": self.help}


class OptionField(NamedTuple):
    """Holds an option, with the name and the default of its field."""

    name: str
    option: Option
    default: Any

    @property
    def key(self) -> str:
        """Return the name by which users know the option, with underscores."""
        return self.option.alias or self.name

    @property
    def is_list(self) -> bool:
        """Return whether the option can be repeated."""
        return isinstance(self.default, tuple)

    @property
    def description(self) -> str:
        """Return the option's help, followed by its default and whether it can be repeated."""
        default = self.option.shown_default or self.default
        if default and type(default) in (int, float):
            default = f"{default:,.12g}"
        sentences = [self.option.help]
        if default:
            sentences.append(f"Default: {default}.")
        if self.is_list:
            sentences.append("Repeatable.")
        return " ".join(sentences)


class Options(Model):
    """Validates fields that are options, and knows which were given, so that it can be layered."""

    model_config = pydantic.ConfigDict(frozen=True)

    @classmethod
    @functools.cache
    def fields(cls) -> dict[str, OptionField]:
        """Return the fields that are options, by name."""
        options = {}
        for name, field in cls.model_fields.items():
            for marker in field.metadata:
                if isinstance(marker, Option):
                    options[name] = OptionField(name, marker, field.default)
        return options

    @classmethod
    def by_field_name(cls, given: Mapping[str, Any]) -> Json:
        """Return a user's values under the fields' names, without those that are None.

        Raises `InvalidInput` for a key that is not an option.
        """
        aliases = {field.key: name for name, field in cls.fields().items() if field.key != name}
        refuse_unknown(given, [*cls.fields(), *aliases])
        return {aliases.get(key, key): value for key, value in given.items() if value is not None}

    @classmethod
    def load(cls, given: Mapping[str, Any]) -> Self:
        """Make the model from a user's flags, keywords or TOML keys. Raises `InvalidInput`.

        This may read the user's files, so it must never see a value from another process.
        """
        values = cls.by_field_name(given)
        for name, field in cls.fields().items():
            if name in values and field.option.read_files:
                values[name] = field.option.read_files(values[name], field.key)
        return cls.parse(values)

    def given(self) -> Json:
        """Return the fields that were set, by name and in the order of their declaration."""
        names = type(self).model_fields
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}

    def part(self, kind: type[OptionsT]) -> OptionsT:
        """Return a model of the class `kind`, with the given options that it shares with this."""
        shared = {name: value for name, value in self.given().items() if name in kind.model_fields}
        return kind.parse(shared)

    def without(self, *names: str) -> Self:
        """Return a copy in which these options were not given."""
        kept = {name: value for name, value in self.given().items() if name not in names}
        return self.parse(kept)

    def layered_with(self, layer: "Options") -> Self:
        """Return a copy with the options that `layer` was given on top. Most lists add up."""
        merged = self.given()
        for name, value in layer.given().items():
            field = self.fields().get(name)
            adds_up = isinstance(value, tuple) and not (field and field.option.replaces)
            if name in merged and adds_up:
                value = (*merged[name], *value)
            merged[name] = value
        return self.parse(merged)
