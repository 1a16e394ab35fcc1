"""Reads the small files that people write: settings, agents, tools and lists of tasks."""

import contextlib
import json
import os
import re
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fumehood.sandbox.config.values import quoted
from fumehood.tools.result import InvalidInput, Json

# A string or a comment that is never closed matches to the end, so no text is read twice.
_JSON_STRING = r'"(?:[^"\\]|\\.)*+"?'
_STRING_OR_COMMENT = re.compile(rf"{_JSON_STRING}|//[^\n]*+|/\*.*?(?:\*/|\Z)", re.DOTALL)
_STRING_OR_TRAILING_COMMA = re.compile(rf"{_JSON_STRING}|,(?=\s*+[\]}}])", re.DOTALL)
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
    """Return the text of a UTF-8 file of at most `limit` bytes, with Unix line ends.

    A pipe could block for ever, so it is read only with `pipes`, for a path that the user typed.
    Raises `InvalidInput` that names the file.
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
    """Return the table in a TOML file or pipe, with its keys as Python spells them.

    The keys of the tables named in `sections` are moved to the top level. Raises `InvalidInput`
    that names the file.
    """
    text = read_text(path, pipes=True)
    with naming(path):
        return parse_toml(text, *sections)


def parse_toml(text: str, *sections: str) -> Json:
    """Return the table in a TOML text, with its keys as Python spells them.

    The keys of the tables named in `sections` are moved to the top level. Raises `InvalidInput`
    with the cause.
    """
    import tomllib

    # tomllib's time grows with the square of the number of a key's parts.
    if re.search(f"(?:{_KEY_PART}){{{_MAX_KEY_PARTS}}}", text):
        raise InvalidInput(f"a dotted key has more than {_MAX_KEY_PARTS} parts")
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"not valid TOML: {str(error)[-300:]}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"not valid TOML: {_describe_excess(error)}") from None
    table = normal_keys(table)
    for section in sections:
        if isinstance(table.get(section), dict):
            table |= normal_keys(table.pop(section))
    return table


def parse_json(text: str | bytes) -> Any:
    """Return the value in a JSON text. Raises `InvalidInput` with the cause if it is not valid."""
    try:
        return json.loads(text)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        cause = str(error) if text.strip() else "it is empty"
        raise InvalidInput(f"not valid JSON: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"not valid JSON: {_describe_excess(error)}") from None


def parse_json_with_comments(text: str) -> Any:
    """Parse JSON as editors allow it in their settings, with comments and trailing commas.

    Raises `InvalidInput` with the cause.
    """

    def blank_unless_string(found: re.Match[str]) -> str:
        """Keep a string, and turn anything else into spaces, so that errors keep their places."""
        return found[0] if found[0].startswith('"') else re.sub(r"[^\n]", " ", found[0])

    without_comments = _STRING_OR_COMMENT.sub(blank_unless_string, text)
    return parse_json(_STRING_OR_TRAILING_COMMA.sub(blank_unless_string, without_comments))


def read_stdin(limit: int, what: str) -> bytes:
    """Return all of standard input. Raises `InvalidInput` that names `what` past `limit` bytes."""
    data = sys.stdin.buffer.read(limit + 1)
    if len(data) > limit:
        raise InvalidInput(f"{what} is over the limit of {limit:,} bytes")
    return data


def _describe_excess(error: Exception) -> str:
    """Return in words which limit a parser met: that of nesting, or that of a number's digits."""
    too_deep = isinstance(error, RecursionError)
    return "it is nested too deeply" if too_deep else "a number has too many digits"


def normal_keys(table: Json) -> Json:
    """Return a table with its keys as Python spells them, so that `Max-Turns` is `max_turns`.

    Raises `InvalidInput` if a key is given twice, in different spellings.
    """
    normal: Json = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        if name in normal:
            raise InvalidInput(f"the key {quoted(name)} is given twice, in different spellings")
        normal[name] = value
    return normal
