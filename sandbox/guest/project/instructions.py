"""Finds a project's instructions for agents: each AGENTS.md or CLAUDE.md, with what it imports."""

from __future__ import annotations

import contextlib
import os
import re
import time

from fumehood.tools.in_sandbox import files

_NAMES = ("agents.md", "claude.md")
# This many characters of one folder's instructions are read. The model is given fewer.
_MAX_CHARACTERS = 40_000
_MAX_TOTAL_CHARACTERS = 400_000
_MAX_FOLDERS = 100
_MAX_IMPORT_DEPTH = 5
_SEARCH_SECONDS = 2
# Instructions in these folders are for those who work on other people's packages.
_FOREIGN_FOLDERS = {".git", "node_modules", "site-packages", "vendor", "third_party", "__pycache__"}
# This matches code, in which an @ is only text, or else an import, whose group is the path.
_CODE_OR_IMPORT = re.compile(r"```.*?```|`[^`\n]*`|(?<!\S)@([\w./-]*\w)", re.DOTALL)


def find_all(workdir: str) -> list[tuple[str, str]]:
    """Return the relative path and the text of each folder's instructions, the topmost first."""
    top = os.path.realpath(workdir)
    found: list[tuple[str, str]] = []
    room = _MAX_TOTAL_CHARACTERS
    deadline = time.monotonic() + _SEARCH_SECONDS
    folders = [top]
    for folder in folders:  # The list grows as folders are found.
        entries = []
        with contextlib.suppress(OSError):
            entries = sorted(os.scandir(folder), key=lambda entry: (entry.name.lower(), entry.name))
        for entry in entries:
            text = _with_imports(top, entry.path, set(), 0) if entry.name.lower() in _NAMES else ""
            if text:
                found.append((os.path.relpath(entry.path, top), text[: _MAX_CHARACTERS + 1]))
                room -= len(found[-1][1])
                break
        if len(found) == _MAX_FOLDERS or room < 0 or time.monotonic() > deadline:
            break
        for entry in entries:
            if entry.name not in _FOREIGN_FOLDERS and entry.is_dir(follow_symlinks=False):
                folders.append(entry.path)
    return found


def _with_imports(top: str, path: str, seen: set[str], depth: int) -> str:
    """Return a file's text, followed by that of each file which it names after an @.

    A file that is outside the folder `top`, in `seen`, in a .git or unreadable gives "".
    """
    real = os.path.realpath(path)
    if real in seen or not real.startswith(f"{top}/") or "/.git/" in real:
        return ""
    seen.add(real)
    try:
        text = files.read_text_start(real, _MAX_CHARACTERS + 1).strip()
    except (OSError, ValueError):
        return ""
    if "\0" in text:
        return ""
    names = filter(None, _CODE_OR_IMPORT.findall(text)) if depth < _MAX_IMPORT_DEPTH else ()
    for name in names:
        if len(text) > _MAX_CHARACTERS:
            break
        if imported := _with_imports(
            top, os.path.join(os.path.dirname(real), name), seen, depth + 1
        ):
            text += f"\n\n[The content of {name}:]\n{imported}"
    return text
