"""The tools `glob` and `grep`. They run in the sandbox, on Python 3.9's standard library.

They are called, and they answer, in the same way as the tools in `files.py`.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fumehood.tools.in_sandbox import files

MAX_MATCHES = 500
# Only this much is read of each line that rg or grep prints.
_MAX_OUTPUT_LINE_BYTES = 32 * 1024 * 1024
# A match that starts further into a long line than this many characters is brought into view, by
# leaving out the start of the line.
_FAR_MATCH_CHARACTERS = files.MAX_LINE_CHARACTERS // 2
# When the start of a line is left out, this many characters are kept before the match.
_CONTEXT_CHARACTERS = files.MAX_LINE_CHARACTERS // 4
# Folders with these names are filled by package managers and other programs, not by the user.
_INSTALLED_FOLDERS = {"node_modules", "site-packages", "__pycache__", ".venv", ".tox"}
# These patterns match what grep and rg print before the text of a matching line.
_GREP_PREFIX = rb"(?P<path>[^\0]*)\0(?P<line_number>\d+):"
_RG_PREFIX = _GREP_PREFIX + rb"(?P<column>\d+):"


def _find_on_path(name: str) -> list[str] | None:
    """Return the command that runs the program `name`, or None if that is not on PATH."""
    return [name] if shutil.which(name) else None


# This function gives the command for "rg" or "grep". The guest replaces it with one that also
# looks in places other than PATH.
find_searcher = _find_on_path


def glob(pattern: str, limit: int, path: str = ".") -> dict[str, Any]:
    """Run the `glob` tool: return the paths below `path` that match `pattern`, as lines of "text".

    The newest come first, and ignored or installed files come last. A note counts the paths that
    did not fit in `limit` characters or MAX_MATCHES lines. Raises FileNotFoundError if `path` is
    not a folder.
    """
    root = Path(path).expanduser()
    if not root.is_dir():
        raise files.not_found_error(path, f"{path} is not a folder.")
    matches = _sort_by_relevance(_matching_paths(root, pattern), root)
    lines = []
    room = limit
    for match in matches[:MAX_MATCHES]:
        room -= len(str(match)) + 1
        if room > 0:
            lines.append(str(match))
    if len(matches) > len(lines):
        lines.append(f"[{len(matches) - len(lines):,} older or ignored matches left out]")
    return {"text": "\n".join(lines) or "No matches."}


def _matching_paths(root: Path, pattern: str) -> set[Path]:
    """Return the paths that match a glob pattern, which starts at `root` unless it is absolute.

    The pattern may use `~` and `{a,b}`, and a final `**` matches files too. Nothing in a `.git`
    folder matches unless the pattern has ".git" in it.
    """
    found: set[Path] = set()
    for alternative in _expand_braces(os.path.expanduser(pattern)):
        base = Path("/") if alternative.startswith("/") else root
        if alternative.endswith("**"):
            alternative += "/*"
        wants_git = ".git" in alternative
        for variant in _bracket_variants(alternative.lstrip("/") or "*"):
            for match in base.glob(variant):
                if wants_git or ".git" not in match.relative_to(base).parts:
                    found.add(match)
    return found


def _sort_by_relevance(paths: set[Path], root: Path) -> list[Path]:
    """Return `paths` with the newest first, but with those ignored in the folder `root` last."""
    # Learning what is ignored takes a run of rg, which a single path does not need.
    is_ignored = _make_ignore_check(root) if len(paths) > 1 else lambda _: False
    return sorted(paths, key=lambda path: (is_ignored(path), -path.lstat().st_mtime_ns, path))


def _expand_braces(pattern: str) -> list[str]:
    """Return every pattern that braces stand for: `*.{c,h}` gives `*.c` and `*.h`."""
    braces = re.search(r"\{([^{}]*,[^{}]*)\}", pattern)
    if not braces:
        return [pattern]
    before = pattern[: braces.start()]
    after = pattern[braces.end() :]
    expanded = []
    for option in braces[1].split(","):
        expanded += _expand_braces(before + option + after)
    return expanded


def _bracket_variants(pattern: str) -> set[str]:
    """Return the patterns for `Path.glob` that cover both meanings of the brackets in `pattern`.

    Brackets may be a character class, or part of a name such as `app/[id]`. In one variant they
    are a class unless a backslash escapes them. In the other they are always part of the name.
    """
    as_classes = re.sub(r"\\([][*?()])", _translate_escape, pattern)
    as_names = pattern.replace("[", "[[]")
    return {as_classes, as_names}


def _translate_escape(escape: re.Match[str]) -> str:
    """Return a backslash-escaped character in the form that `Path.glob` takes literally."""
    character = escape[1]
    return f"[{character}]" if character in "[*?" else character


def _make_ignore_check(root: Path) -> Callable[[Path], bool]:
    """Return a function that says whether a path below the folder `root` counts as ignored.

    A path is ignored if a package manager has installed it. Where there is an rg to ask, a path
    that git ignores is ignored too.
    """
    rg = find_searcher("rg")
    if not rg:
        return _is_installed
    unignored = _list_unignored(rg, root)
    prefix_length = len(os.path.abspath(root)) + len("/")

    def is_ignored(path: Path) -> bool:
        """Return whether a package manager has installed `path`, or git ignores it."""
        return _is_installed(path) or os.path.abspath(path)[prefix_length:] not in unignored

    return is_ignored


def _is_installed(path: Path) -> bool:
    """Return whether `path` is, or is inside, a folder such as `node_modules` or `.venv`."""
    return not _INSTALLED_FOLDERS.isdisjoint(path.parts)


def _list_unignored(rg: list[str], root: Path) -> set[str]:
    """Return the files below `root` that git does not ignore, and their folders, relative to it.

    `rg` is the command that runs ripgrep, which reads the ignore files.
    """
    command = [*rg, "--files", "--null", "--hidden", "--no-require-git", "--glob=!.git"]
    listing = subprocess.run(command, cwd=root, capture_output=True, check=False).stdout
    unignored = set()
    for name in os.fsdecode(listing).split("\0"):
        while name and name not in unignored:
            unignored.add(name)
            name = os.path.dirname(name)
    return unignored


def grep(pattern: str, limit: int, path: str = ".") -> dict[str, Any]:
    """Run the `grep` tool: return the lines in a file or folder that match a regular expression.

    The answer's "text" has a `path:number:line` for each, and ends with a note if they did not all
    fit in `limit` characters or MAX_MATCHES lines. The search uses rg, or else grep. Raises OSError
    if `path` is neither a folder nor a regular file that can be read, and ValueError with the
    program's error output if that is all it printed.
    """
    path = os.path.expanduser(path)
    if not os.path.isdir(path):
        # The file is opened only to raise a good error if it is missing, a FIFO or a device.
        os.close(files.open_regular(path, os.O_RDONLY))
    rg = find_searcher("rg")
    if rg:
        command = [*rg, "--column", "--no-heading", "--hidden", "--glob=!.git", "--no-messages"]
    else:
        plain_grep = find_searcher("grep") or ["grep"]
        command = [*plain_grep, "-rIEs"]
    command += ["-nH", "--null", "-e", pattern, "--", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        lines: list[str] = []
        room = limit
        for output_line in files.read_lines(process.stdout, _MAX_OUTPUT_LINE_BYTES):
            line = _format_match(output_line, pattern, has_column=bool(rg)).removeprefix("./")
            room -= len(line) + 1
            if room < 0 or len(lines) >= MAX_MATCHES:
                lines.append("[more matches left out; narrow the pattern or the path]")
                process.kill()
                break
            lines.append(line)
        _, stderr = process.communicate()
    error_output = stderr.decode(errors="replace").strip()
    if error_output and not lines:
        raise ValueError(error_output)
    return {"text": "\n".join(lines) or "No matches."}


def _format_match(output_line: bytes, pattern: str, has_column: bool) -> str:
    """Return a line of rg's or grep's output as `path:number:text`, cut around the match if long.

    `has_column` says whether the line gives the match's column, as rg's lines do. If not, the match
    is found by searching for `pattern` again. A line that reports no match is only shortened.
    """
    prefix = re.match(_RG_PREFIX if has_column else _GREP_PREFIX, output_line)
    if not prefix:
        return files.shorten_line(output_line.replace(b"\0", b":").decode(errors="replace"))
    place = f"{prefix['path'].decode(errors='replace')}:{int(prefix['line_number'])}"
    raw_text = output_line[prefix.end() :]
    text = raw_text.decode("utf-8-sig", "replace").rstrip("\r\n")
    if len(text) <= files.MAX_LINE_CHARACTERS:
        return f"{place}:{text}"
    if has_column:
        # rg counts columns in bytes, from 1.
        before_match = raw_text[: int(prefix["column"]) - 1]
        match_start = len(before_match.decode(errors="replace"))
    else:
        match_start = _find_match_start(pattern, text)
    return f"{place}:{_shorten_around(text, match_start)}"


def _find_match_start(pattern: str, text: str) -> int:
    """Return where `pattern` first matches `text`, or 0 if Python finds no match or rejects it."""
    try:
        match = re.search(pattern, text)
    except re.error:
        return 0
    return match.start() if match else 0


def _shorten_around(line: str, match_start: int) -> str:
    """Cut a long line so that the match at index `match_start` is in view, and mark each cut."""
    if match_start <= _FAR_MATCH_CHARACTERS:
        return files.shorten_line(line)
    start = match_start - _CONTEXT_CHARACTERS
    return f"[{start:,} characters left out] {files.shorten_line(line[start:])}"
