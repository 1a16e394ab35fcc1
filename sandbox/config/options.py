"""How an option is declared: once, with its parser, its default and its help.

Flags, TOML keys, Python keywords and the reference page are all made from these declarations.
"""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from fumehood.tools.result import InvalidInput, Json
from fumehood.tools.text import one_line

MIB = 1024 * 1024
_UNITS = {"": 1, "k": 1024, "m": MIB, "g": 1024 * MIB, "t": MIB * MIB}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}

Parser = Callable[[Any, str], Any]  # takes the value and the option's name; raises InvalidInput


class Option(NamedTuple):
    """One setting. With a tuple as its default it is a list, and with no `metavar` a switch."""

    parse: Parser
    default: Any
    metavar: str
    help: str
    shown: str = ""  # the default in words, where its value would not say it
    alias: str = ""  # the flag and a second key, where Python reserves the word
    in_file_only: bool = False
    may_be_empty: bool = False  # an empty list means something other than the default

    @property
    def is_list(self) -> bool:
        """Whether it can be repeated, and its layers add up."""
        return isinstance(self.default, tuple)

    @property
    def described(self) -> str:
        """The help, with the default."""
        is_number = type(self.default) in (int, float)
        default = self.shown or (f"{self.default:,.12g}" if is_number else self.default)
        text = f"{self.help} Default: {default}." if default else self.help
        return text + " Repeatable." * self.is_list


Options = Mapping[str, Option]


def option(parse: Parser, default: Any, metavar: str, help: str, **more: Any) -> Any:
    """A field of a dataclass that is also an `Option`."""
    declaration = Option(parse, default, metavar, help, **more)
    return dataclasses.field(default=default, metadata={"option": declaration})


def declared(holder: Any) -> dict[str, Option]:
    """The options among a dataclass's fields, by name."""
    fields = dataclasses.fields(holder)
    return {field.name: field.metadata["option"] for field in fields if field.metadata}


def named(options: Options, given: Json) -> Json:
    """The values that are not None, under their options' names. Refuses an unknown key."""
    names = {option.alias: name for name, option in options.items() if option.alias}
    refuse_unknown(given, [*options, *names])
    return {names.get(key, key): value for key, value in given.items() if value is not None}


def parse(options: Options, given: Json) -> Json:
    """The values that are set, checked and in their stored form. Raises `InvalidInput`."""
    return {
        name: options[name].parse(value, options[name].alias or name)
        for name, value in named(options, given).items()
    }


def layered(options: Options, base: Json, layer: Json) -> Json:
    """One set of values on top of another. What is unset changes nothing, and lists add up."""
    merged = named(options, base)
    for name, value in named(options, layer).items():
        if options[name].is_list and name in merged:
            both = (*options[name].parse(merged[name], name), *options[name].parse(value, name))
            merged[name] = options[name].parse(both, name)
        elif value != () or options[name].may_be_empty:
            merged[name] = value
    return merged


def pick(options: Options, given: Json) -> Json:
    """Those of the given values that belong to these options."""
    keys = {*options, *(option.alias for option in options.values())}
    return {key: value for key, value in given.items() if key in keys}


def refuse_unknown(table: Json, known: Iterable[str]) -> None:
    """Raises `InvalidInput` that lists the known keys."""
    known = list(known)
    if unknown := [key for key in table if key not in known]:
        raise InvalidInput(f"unknown key {quoted(unknown[0])}; the keys are: {', '.join(known)}")


def quoted(value: Any) -> str:
    """A wrong value as an error shows it, however large it is."""
    try:
        return one_line(repr(value), 80)
    except (ValueError, RecursionError):
        return "a huge value"


def show_size(size: float) -> str:
    """Bytes as a person would write them, such as 1.5g."""
    unit = next((unit for unit in "tgmk" if size >= _UNITS[unit]), "")
    return f"{round(size / _UNITS[unit], 1):g}{unit or 'b'}"


def _spelled(value: Any) -> str:
    return value.strip().lower() if isinstance(value, str) else quoted(value)


def size(least: int = 0) -> Parser:
    """Parses bytes, with or without a unit."""

    def parse_size(value: Any, name: str) -> int:
        parts = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", _spelled(value))
        if not parts:
            raise InvalidInput(f"{name} must be a size such as 512m or 2g, not {quoted(value)}")
        found = int(float(parts[1]) * _UNITS[parts[2] or ""])
        if not least <= found <= 1024 * _UNITS["t"]:
            raise InvalidInput(
                f"{name} must be from {show_size(least)} to 1024t, not {quoted(value)}"
            )
        return found

    return parse_size


def number(least: float, most: float, whole: bool = False) -> Parser:
    """Parses a number within bounds."""

    def parse_number(value: Any, name: str) -> float:
        try:
            found = float(value)
        except (TypeError, ValueError, OverflowError):
            found = math.nan
        if isinstance(value, bool) or not least <= found <= most or (whole and found % 1):
            kind = "a whole number" if whole else "a number"
            raise InvalidInput(
                f"{name} must be {kind} from {least:,} to {most:,}, not {quoted(value)}"
            )
        return int(found) if whole else found

    return parse_number


def duration(value: Any, name: str) -> float:
    """Parses seconds, or a number with the unit s, m, h or d."""
    parts = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([smhd]?)", _spelled(value))
    if not parts or not float(parts[1]):
        raise InvalidInput(f"{name} must be a duration such as 90s, 30m or 2h, not {quoted(value)}")
    return float(parts[1]) * _SECONDS[parts[2]]


def text(value: Any, name: str) -> str:
    """Parses a string."""
    if not isinstance(value, str):
        raise InvalidInput(f"{name} must be a string, not {quoted(value)}")
    return value


def switch(value: Any, name: str) -> bool:
    """Parses true or false."""
    if not isinstance(value, bool):
        raise InvalidInput(f"{name} must be true or false, not {quoted(value)}")
    return value


def strings(value: Any, name: str) -> tuple[str, ...]:
    """Parses one string or path, or a list of them."""
    items = value if isinstance(value, list | tuple) else [value]
    items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
    if not all(isinstance(item, str) and "\0" not in item for item in items):
        raise InvalidInput(f"{name} must be a string or a list of strings, not {quoted(value)}")
    return tuple(items)


def words(value: Any, name: str) -> tuple[str, ...]:
    """Parses a list, or a comma-separated string. Commas within a requirement stay."""
    comma = r",(?![^\[]{0,200}\]|\s{0,20}[<>=!~])"
    found = (word.strip() for item in strings(value, name) for word in re.split(comma, item))
    return tuple(dict.fromkeys(filter(None, found)))
