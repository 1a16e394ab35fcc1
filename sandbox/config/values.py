"""Parsers for the kinds of value that options have, such as sizes, numbers and lists."""

import math
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from fumehood.tools.result import InvalidInput
from fumehood.tools.text import one_line

MIB = 1024 * 1024
_BYTES_BY_UNIT = {"": 1, "k": 1024, "m": MIB, "g": 1024 * MIB, "t": MIB * MIB}
_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}

# A parser takes a value and its option's name. It returns the value in its stored form, or raises
# `InvalidInput` that names the option.
Parser = Callable[[Any, str], Any]


def refuse_unknown(table: Iterable[str], known: Iterable[str]) -> None:
    """Raise `InvalidInput` that lists the known keys, if a table has any other key."""
    known = list(known)
    if unknown := [key for key in table if key not in known]:
        raise InvalidInput(f"unknown key {quoted(unknown[0])}; the keys are: {', '.join(known)}")


def quoted(value: Any) -> str:
    """Return a value's `repr` for an error message, on one short line however large it is."""
    try:
        return one_line(repr(value), 80)
    except (ValueError, RecursionError):
        return "a huge value"


def show_size(size: float) -> str:
    """Return a number of bytes as a person would write it, such as 1.5g."""
    unit = next((unit for unit in "tgmk" if size >= _BYTES_BY_UNIT[unit]), "")
    return f"{round(size / _BYTES_BY_UNIT[unit], 1):g}{unit or 'b'}"


def _lowercase_text(value: Any) -> str:
    """Return a string stripped and in lower case, or any other value as its short `repr`."""
    return value.strip().lower() if isinstance(value, str) else quoted(value)


def size(least: int = 0) -> Parser:
    """Return a parser for a size of at least `least` bytes, with or without a unit."""

    def parse_size(value: Any, name: str) -> int:
        """Return a size such as 512m in bytes. Raises `InvalidInput` if it is not allowed."""
        parts = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", _lowercase_text(value))
        if not parts:
            raise InvalidInput(f"{name} must be a size such as 512m or 2g, not {quoted(value)}")
        amount, unit = parts.groups(default="")
        found = int(float(amount) * _BYTES_BY_UNIT[unit])
        if not least <= found <= 1024 * _BYTES_BY_UNIT["t"]:
            raise InvalidInput(
                f"{name} must be from {show_size(least)} to 1024t, not {quoted(value)}"
            )
        return found

    return parse_size


def number(least: float, most: float, whole: bool = False) -> Parser:
    """Return a parser for a number from `least` to `most`. With `whole`, it must be an integer."""

    def parse_number(value: Any, name: str) -> float:
        """Return a value as a number. Raises `InvalidInput` if it is not one that is allowed."""
        try:
            found = float(value)
        except (TypeError, ValueError, OverflowError):
            found = math.nan
        is_in_range = least <= found <= most
        if isinstance(value, bool) or not is_in_range or (whole and not found.is_integer()):
            kind = "a whole number" if whole else "a number"
            raise InvalidInput(
                f"{name} must be {kind} from {least:,} to {most:,}, not {quoted(value)}"
            )
        return int(found) if whole else found

    return parse_number


def duration(value: Any, name: str) -> float:
    """Return a duration in seconds, from a number of them or from parts with units, as in 1h30m.

    Raises `InvalidInput` that names the option for anything else, and for zero.
    """
    amount = r"\d{1,12}(?:\.\d+)?"
    written = _lowercase_text(value)
    is_duration = re.fullmatch(rf"{amount}|(?:{amount} ?[smhdw] ?){{1,5}}", written)
    parts = re.findall(rf"({amount}) ?([smhdw]?)", written) if is_duration else []
    seconds = sum(float(count) * _SECONDS_BY_UNIT[unit] for count, unit in parts)
    if not seconds:
        raise InvalidInput(
            f"{name} must be a duration such as 90s, 1h30m, 7d or 2w, not {quoted(value)}"
        )
    return seconds


def show_duration(seconds: float) -> str:
    """Return a number of seconds as a person would write it, such as 1.5h."""
    unit = next((unit for unit in "dhm" if seconds >= _SECONDS_BY_UNIT[unit]), "s")
    return f"{round(seconds / _SECONDS_BY_UNIT[unit], 1):g}{unit}"


def text(value: Any, name: str) -> str:
    """Return an option's value if it is a string, or else raise `InvalidInput`."""
    if not isinstance(value, str):
        raise InvalidInput(f"{name} must be a string, not {quoted(value)}")
    return value


def command(value: Any, name: str) -> str:
    """Return a shell command, with Unix line endings. Raises `InvalidInput`."""
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise InvalidInput(f"{name} must be a command, not {quoted(value)}")
    return value.strip().replace("\r\n", "\n")


def switch(value: Any, name: str) -> bool:
    """Return an option's value if it is true or false, or else raise `InvalidInput`."""
    if not isinstance(value, bool):
        raise InvalidInput(f"{name} must be true or false, not {quoted(value)}")
    return value


def strings(value: Any, name: str) -> tuple[str, ...]:
    """Return one string or path, or a list of them, as a tuple of strings.

    Raises `InvalidInput` that names the option for anything else, and for a NUL character.
    """
    items = value if isinstance(value, list | tuple) else [value]
    items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
    if not all(isinstance(item, str) and "\0" not in item for item in items):
        raise InvalidInput(f"{name} must be a string or a list of strings, not {quoted(value)}")
    return tuple(items)


def words(value: Any, name: str) -> tuple[str, ...]:
    """Return the distinct items of a list or a comma-separated string, in order.

    Commas within a Python requirement stay. Raises `InvalidInput` unless the items are strings.
    """
    # A comma does not separate inside brackets or before a comparison, as in `a[b,c]>=1,<2`.
    comma = r",(?![^\[]{0,200}\]|\s{0,20}[<>=!~])"
    found = (word.strip() for item in strings(value, name) for word in re.split(comma, item))
    return tuple(dict.fromkeys(filter(None, found)))
