"""A call that changes a file, as the lines of a diff."""

import difflib
import itertools
from typing import Any

_MAX_COMPARED = 2000  # lines; difflib is quadratic


def lines_of(tool: str, arguments: Any) -> list[str]:
    """Each starts with "+", "-", " " or "@". There are none for another tool, or a wrong input."""
    if tool not in ("edit", "write") or not isinstance(arguments, dict):
        return []
    old = arguments.get("old_string") if tool == "edit" else ""
    new = arguments.get("new_string" if tool == "edit" else "content")
    if not isinstance(old, str) or not isinstance(new, str):
        return []
    before, after = old.splitlines(), new.splitlines()
    if not before or len(before) + len(after) > _MAX_COMPARED:
        return [*(f"-{line}" for line in before), *(f"+{line}" for line in after)]
    found = itertools.islice(difflib.unified_diff(before, after, lineterm=""), 3, None)
    return ["@@" if line.startswith("@") else line for line in found]
