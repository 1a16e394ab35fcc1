"""Shows a Jupyter notebook as its cells and their output, with its pictures apart from the text.

This runs in the sandbox, on Python 3.9's standard library.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

PICTURE_TYPES = ("image/png", "image/jpeg", "image/gif")
_TEXT_TYPES = ("text/markdown", "text/plain", "text/html")
# Of a longer output, only the start and the end are shown.
_MAX_OUTPUT_CHARACTERS = 3000
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")


class Cell(NamedTuple):
    """One cell, as it is shown."""

    text: str
    # These are the cell's pictures in base64, in the order in which its text names them.
    pictures: list[str]


def _joined(text: Any) -> str:
    """Return a notebook's text, which is stored as one string or as a list of lines."""
    return "".join(text) if isinstance(text, list) else str(text or "")


def _shortened(text: str) -> str:
    """Return an output without its middle, if it is long."""
    half = _MAX_OUTPUT_CHARACTERS // 2
    left_out = len(text) - 2 * half
    if left_out <= 0:
        return text
    return f"{text[:half]}\n[{left_out:,} characters left out]\n{text[-half:]}"


def _bundle_text(bundle: dict[str, Any], pictures: list[str]) -> str:
    """Return the text for data in several media types. A picture is added to `pictures`."""
    for media_type in PICTURE_TYPES:
        if media_type in bundle:
            pictures.append("".join(_joined(bundle[media_type]).split()))
            return f"[picture: {media_type}]"
    for media_type in _TEXT_TYPES:
        if media_type in bundle:
            return _joined(bundle[media_type])
    return f"[{', '.join(bundle)}]"


def output_text(output: dict[str, Any], pictures: list[str]) -> str:
    """Return one output of a code cell as text. A picture is added to `pictures`."""
    if output.get("output_type") == "error":
        traceback = "\n".join(output.get("traceback") or ())
        return _COLOUR_CODE.sub("", traceback) or f"{output.get('ename')}: {output.get('evalue')}"
    if "data" in output:
        return _bundle_text(output["data"], pictures)
    return _joined(output.get("text"))


def cells_of(notebook: Any) -> Iterator[Cell]:
    """Yield the cells of a notebook's parsed JSON.

    Raises `LookupError`, `TypeError` or `AttributeError` if it is no notebook of format 4.
    """
    for number, cell in enumerate(notebook["cells"], 1):
        pictures: list[str] = []
        parts = [f"--- cell {number} ({cell['cell_type']})", _joined(cell.get("source")).rstrip()]
        for bundle in (cell.get("attachments") or {}).values():
            parts.append(_bundle_text(bundle, pictures))
        if outputs := cell.get("outputs"):
            printed = "\n".join(output_text(output, pictures).rstrip() for output in outputs)
            parts += ["--- output", _shortened(printed)]
        yield Cell("\n".join(parts) + "\n", pictures)
