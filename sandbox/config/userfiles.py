"""Reads the small files that people write: settings, agents, tools and lists of tasks."""

import contextlib
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fumehood.sandbox.config.options import quoted
from fumehood.tools.result import InvalidInput, Json

_MAX_KEY_PARTS = 32
_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""


@contextlib.contextmanager
def naming(place: Path | str) -> Iterator[None]:
    """Put a file's name in front of any `InvalidInput` from the block."""
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{place}: {error}") from None


def read_text(path: Path, limit: int = 1_000_000, pipes: bool = False) -> str:
    """A UTF-8 file of at most `limit` bytes. Raises `InvalidInput` that names it.

    A pipe could block for ever, so it is read only with `pipes`, for a path that the user typed.
    """
    try:
        mode = os.stat(path).st_mode
        if not (stat.S_ISREG(mode) or (pipes and stat.S_ISFIFO(mode))):
            raise OSError(0, "it is not a regular file")
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > limit:
        raise InvalidInput(f"{path} is larger than the limit of {limit:,} bytes")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8; save it in that encoding") from None


def read_toml(path: Path, *sections: str) -> Json:
    """`parse_toml` of a file or a pipe. Raises `InvalidInput` that names it."""
    text = read_text(path, pipes=True)
    with naming(path):
        return parse_toml(text, *sections)


def parse_toml(text: str, *sections: str) -> Json:
    """A table with normal keys, and with those of `sections` moved up. Raises `InvalidInput`."""
    import tomllib

    if re.search(f"(?:{_KEY_PART}){{{_MAX_KEY_PARTS}}}", text):  # tomllib is quadratic in these
        raise InvalidInput(f"a dotted key has more than {_MAX_KEY_PARTS} parts")
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"not valid TOML: {str(error)[-300:]}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"not valid TOML: {_excess(error)}") from None
    table = normal_keys(table)
    for section in sections:
        if isinstance(table.get(section), dict):
            table |= normal_keys(table.pop(section))
    return table


def parse_json(text: str | bytes) -> Any:
    """Raises `InvalidInput` with the cause."""
    try:
        return json.loads(text)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InvalidInput(f"not valid JSON: {error if text.strip() else 'it is empty'}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"not valid JSON: {_excess(error)}") from None


def _excess(error: Exception) -> str:
    too_deep = isinstance(error, RecursionError)
    return "it is nested too deeply" if too_deep else "a number has too many digits"


def normal_keys(table: Json) -> Json:
    """Keys as Python spells them, so that `Max-Turns` is `max_turns`. Refuses one given twice."""
    normal: Json = {}
    for key, value in table.items():
        if (name := key.strip().lower().replace("-", "_")) in normal:
            raise InvalidInput(f"the key {quoted(name)} is given twice, in different spellings")
        normal[name] = value
    return normal
