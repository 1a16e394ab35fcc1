"""Makes untrusted text harmless to print, and short enough for a limit."""

import json
import re
from typing import Any

_ESCAPE_SEQUENCE = re.compile(
    # Control sequences set colours and move the cursor.
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]?"
    # Control strings set titles, make links and write to the clipboard.
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?"
    # This matches any other sequence, or an ESC by itself.
    r"|\x1b[ -/]*[0-~]?"
)
# This pattern matches lone surrogates, and all control characters but the tab and the newline.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# Unicode's bidirectional controls can make a terminal show text in another order than it has.
_BIDI_CONTROL = re.compile(r"[\u202a-\u202e\u2066-\u2069]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")

# `one_line` looks at only this many times its limit, so that a huge text costs little.
_ONE_LINE_SCAN_FACTOR = 8
# `clip` keeps this many characters of its limit free for the note on what was left out.
_CLIP_NOTE_CHARACTERS = 50
# `clip_json` allows a list one item for every so many characters that it allows a string.
_CHARACTERS_PER_ITEM = 20
# `clip_json` never cuts a string to fewer characters than this.
_MIN_STRING_CHARACTERS = 80
# `clip_json` never cuts an object to fewer keys than this, because the few fields of a record
# matter more than the rows of a list.
_MIN_KEYS = 20


def readable(output: str) -> str:
    """Return a program's output as a terminal would have left it, with no colours or progress bars.

    Escape sequences are removed. Of a line that carriage returns redraw, only the last version is
    kept. Other control characters, except tabs and newlines, become U+FFFD.
    """
    output = _ESCAPE_SEQUENCE.sub("", output)
    if "\r" in output:
        lines = (line.rstrip("\r") for line in output.split("\n"))
        output = "\n".join(line.rpartition("\r")[2] for line in lines)
    return _CONTROL.sub("\ufffd", output)


def printable(text: str) -> str:
    """Return `text` with each character that could steer a terminal spelled out as a Python escape.

    Nothing is removed, so nothing is hidden from the reader, except that a CRLF becomes an LF.
    """
    text = text.replace("\r\n", "\n")
    text = _CONTROL.sub(_python_escape, text)
    return _BIDI_CONTROL.sub(_python_escape, text)


def _python_escape(match: re.Match[str]) -> str:
    r"""Return the matched character as Python would write it in a string, such as `\x1b`."""
    quoted = ascii(match[0])
    return quoted[1:-1]


def encodable(text: str) -> str:
    """Return `text` with U+FFFD for lone surrogates, which UTF-8 and the Messages API refuse."""
    return _SURROGATE.sub("\ufffd", text)


def one_line(text: str, limit: int) -> str:
    """Return the start of `text` as one line of at most `limit` characters that is safe to print.

    Each run of white space becomes one space. A line that is too long is cut, and ends in "…".
    """
    start = text[: limit * _ONE_LINE_SCAN_FACTOR]
    line = " ".join(printable(start).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def clip(text: str, limit: int) -> str:
    """Return `text` within `limit` characters, by replacing its middle with a count of the cut."""
    if len(text) <= limit:
        return text
    half = max(1, (limit - _CLIP_NOTE_CHARACTERS) // 2)
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def clip_json(envelope: dict[str, Any], limit: int) -> str:
    """Return the dict `envelope` as valid JSON within `limit` characters, by cutting its "data".

    The strings, lists and objects in "data" are cut shorter and shorter until the whole fits, and
    a "truncated" key says so. As a last resort "data" becomes null. Other keys are never cut.
    """
    text = _dump_json(envelope)
    note = f"cut from {len(text):,} characters; each cut is marked with '… more'"
    max_characters = limit
    while len(text) > limit and max_characters:
        max_characters = max_characters * 2 // 3
        max_items = max(1, max_characters // _CHARACTERS_PER_ITEM)
        data = _truncate(envelope["data"], max_characters, max_items) if max_characters else None
        text = _dump_json({**envelope, "data": data, "truncated": note})
    return text


def _dump_json(value: Any) -> str:
    """Return `value` as JSON that keeps non-ASCII characters, and can be encoded as UTF-8."""
    return encodable(json.dumps(value, ensure_ascii=False))


def _truncate(value: Any, max_characters: int, max_items: int) -> Any:
    """Return a copy of a JSON value with its strings, lists and objects cut short at every depth.

    A string keeps `max_characters`, but no fewer than _MIN_STRING_CHARACTERS. A list keeps
    `max_items`, and so does an object, but no fewer than _MIN_KEYS. Each cut gets a count.
    """
    if isinstance(value, str):
        length = max(max_characters, _MIN_STRING_CHARACTERS)
        if len(value) > length:
            return f"{value[:length]}… {len(value) - length:,} more characters"
    elif isinstance(value, list):
        items = [_truncate(item, max_characters, max_items) for item in value[:max_items]]
        if len(value) > max_items:
            items.append(f"… {len(value) - max_items:,} more items")
        return items
    elif isinstance(value, dict):
        kept_keys = list(value)[: max(max_items, _MIN_KEYS)]
        fields = {key: _truncate(value[key], max_characters, max_items) for key in kept_keys}
        if len(value) > len(kept_keys):
            fields["…"] = f"{len(value) - len(kept_keys):,} more keys"
        return fields
    return value
