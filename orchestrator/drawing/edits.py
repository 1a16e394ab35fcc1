"""Shows a call of the `edit` or `write` tool as the lines of a diff."""

import difflib
import itertools
from typing import Any

# difflib takes quadratic time, so texts with more lines than this between them are not compared.
_MAX_COMPARED_LINES = 2000
# A unified diff starts with a "---" line, a "+++" line and the first hunk's "@@" line.
_DIFF_HEADER_LINES = 3


def diff_lines(tool: str, arguments: Any) -> list[str]:
    """Return the lines of a diff that shows what a call of `edit` or `write` asks to change.

    Each line starts with "+", "-" or " ", or is "@@" between two hunks. The list is empty for any
    other tool, and for arguments of the wrong shape.
    """
    if not isinstance(arguments, dict):
        return []
    if tool == "edit":
        old_text = arguments.get("old_string")
        new_text = arguments.get("new_string")
    elif tool == "write":
        old_text = ""
        new_text = arguments.get("content")
    else:
        return []
    if not isinstance(old_text, str) or not isinstance(new_text, str):
        return []
    return _diff(old_text.splitlines(), new_text.splitlines())


def _diff(old_lines: list[str], new_lines: list[str]) -> list[str]:
    """Return a unified diff of two lists of lines, with no header and a bare "@@" between hunks.

    If there are too many lines to compare, all the old are shown as removed and the new as added.
    """
    if not old_lines or len(old_lines) + len(new_lines) > _MAX_COMPARED_LINES:
        removed = [f"-{line}" for line in old_lines]
        added = [f"+{line}" for line in new_lines]
        return removed + added
    diff = difflib.unified_diff(old_lines, new_lines, lineterm="")
    hunks = itertools.islice(diff, _DIFF_HEADER_LINES, None)
    return ["@@" if line.startswith("@") else line for line in hunks]
