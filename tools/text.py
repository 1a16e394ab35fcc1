"""Untrusted text made harmless and short enough."""

import json
import re
from typing import Any

_ESCAPE = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]?"  # colours and cursor moves
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?"  # titles, links, clipboard writes
    r"|\x1b[ -/]*[0-~]?"
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_REORDERING = re.compile(r"[\u202a-\u202e\u2066-\u2069]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def readable(output: str) -> str:
    """A program's output as a terminal would have left it, without colours or progress bars."""
    output = _ESCAPE.sub("", output)
    if "\r" in output:
        output = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in output.split("\n"))
    return _CONTROL.sub("\ufffd", output)


def printable(text: str) -> str:
    """Text with every character that could steer a terminal spelled out, so that none is hidden."""
    return _REORDERING.sub(_spelled, _CONTROL.sub(_spelled, text.replace("\r\n", "\n")))


def _spelled(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def encodable(text: str) -> str:
    """Text without lone surrogates, which UTF-8 and the Messages API refuse."""
    return _SURROGATE.sub("\ufffd", text)


def one_line(text: str, limit: int) -> str:
    line = " ".join(printable(text[: limit * 8]).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def clip(text: str, limit: int) -> str:
    """At most `limit` characters: the head, the tail, and how much lay between."""
    if len(text) <= limit:
        return text
    half = max(1, (limit - 50) // 2)
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def clip_json(envelope: dict[str, Any], limit: int) -> str:
    """The envelope as valid JSON within `limit` characters, with its `data` cut down to fit."""
    text = _dumps(envelope)
    full_size, width = len(text), limit
    while len(text) > limit and width:
        width = width * 2 // 3
        data = _narrowed(envelope["data"], width, max(1, width // 20)) if width else None
        note = f"cut from {full_size:,} characters; each cut is marked with '… more'"
        text = _dumps({**envelope, "data": data, "truncated": note})
    return text


def _dumps(value: Any) -> str:
    return encodable(json.dumps(value, ensure_ascii=False))


def _narrowed(value: Any, width: int, count: int) -> Any:
    if isinstance(value, str) and len(value) > max(width, 80):
        width = max(width, 80)
        return f"{value[:width]}… {len(value) - width:,} more characters"
    if isinstance(value, list):
        items = [_narrowed(item, width, count) for item in value[:count]]
        return items + ([f"… {len(value) - count:,} more items"] if len(value) > count else [])
    if isinstance(value, dict):
        kept = list(value)[: max(count, 20)]  # a record's few fields matter more than its rows
        fields = {key: _narrowed(value[key], width, count) for key in kept}
        return fields | (
            {"…": f"{len(value) - len(kept):,} more keys"} if len(kept) < len(value) else {}
        )
    return value
