"""The tools that look for files and for text. As `files`, they run inside the sandbox."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fumehood.tools.in_sandbox import files

MAX_MATCHES = 500
_LONGEST_LINE = 32 * 1024 * 1024
_INSTALLED = {"node_modules", "site-packages", "__pycache__", ".venv", ".tox"}


def _on_path(name: str) -> list[str] | None:
    return [name] if shutil.which(name) else None


find_searcher = _on_path  # the guest knows of more


def glob(pattern: str, limit: int, path: str = ".") -> dict[str, Any]:
    root = Path(path).expanduser()
    if not root.is_dir():
        raise files.missing(path, f"{path} is not a folder.")
    found: set[Path] = set()
    for choice in _without_braces(os.path.expanduser(pattern)):
        base = Path("/") if choice.startswith("/") else root
        choice += "/*" if choice.endswith("**") else ""
        for reading in _readings(choice.lstrip("/") or "*"):
            matches = base.glob(reading)
            found.update(
                p for p in matches if ".git" in choice or ".git" not in p.relative_to(base).parts
            )
    is_ignored = _ignored_below(root) if len(found) > 1 else lambda _: False
    paths = sorted(found, key=lambda p: (is_ignored(p), -p.lstat().st_mtime_ns, p))
    lines = []
    for one in paths[:MAX_MATCHES]:
        if (limit := limit - len(str(one)) - 1) > 0:
            lines.append(str(one))
    if len(paths) > len(lines):
        lines.append(f"[{len(paths) - len(lines):,} older or ignored matches left out]")
    return {"text": "\n".join(lines) or "No matches."}


def _without_braces(pattern: str) -> list[str]:
    braces = re.search(r"\{([^{}]*,[^{}]*)\}", pattern)
    if not braces:
        return [pattern]
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    return [p for part in braces[1].split(",") for p in _without_braces(before + part + after)]


def _readings(pattern: str) -> set[str]:
    """Brackets may be a class, or part of a name such as app/[id]. A backslash says the latter."""
    plain = re.sub(r"\\([][*?()])", lambda m: f"[{m[1]}]" if m[1] in "[*?" else m[1], pattern)
    return {plain, pattern.replace("[", "[[]")}


def _ignored_below(root: Path) -> Callable[[Path], bool]:
    """Tells what git ignores, or else what a package manager has installed."""
    if not (rg := find_searcher("rg")):
        return lambda path: not _INSTALLED.isdisjoint(path.parts)
    command = [*rg, "--files", "--null", "--hidden", "--no-require-git", "--glob=!.git"]
    listed = os.fsdecode(subprocess.run(command, cwd=root, capture_output=True, check=False).stdout)
    own, top = set(), os.path.abspath(root)
    for name in listed.split("\0"):
        while name and name not in own:
            own.add(name)
            name = os.path.dirname(name)
    return lambda path: (
        not _INSTALLED.isdisjoint(path.parts) or os.path.abspath(path)[len(top) + 1 :] not in own
    )


def grep(pattern: str, limit: int, path: str = ".") -> dict[str, Any]:
    path = os.path.expanduser(path)
    if not os.path.isdir(path):
        os.close(files.open_regular(path, os.O_RDONLY))
    if rg := find_searcher("rg"):
        command = [*rg, "--column", "--no-heading", "--hidden", "--glob=!.git", "--no-messages"]
    else:
        command = [*(find_searcher("grep") or ["grep"]), "-rIEs"]
    shown = functools.partial(_around_the_match, pattern, bool(rg))
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*command, "-nH", "--null", "-e", pattern, "--", path], stdout=pipe, stderr=pipe
    ) as search:
        lines: list[str] = []
        for line in files.lines_of(search.stdout, _LONGEST_LINE):
            lines.append(shown(line).removeprefix("./"))
            limit -= len(lines[-1]) + 1
            if limit < 0 or len(lines) > MAX_MATCHES:
                lines[-1] = "[more matches left out; narrow the pattern or the path]"
                search.kill()
                break
        complaint = search.communicate()[1].decode(errors="replace").strip()
    if complaint and not lines:
        raise ValueError(complaint)
    return {"text": "\n".join(lines) or "No matches."}


def _around_the_match(pattern: str, has_column: bool, line: bytes) -> str:
    parts = re.match(rb"([^\0]*)\0(\d+):" + (rb"(\d+):" if has_column else b"()"), line)
    if not parts:
        return files.shortened(line.replace(b"\0", b":").decode(errors="replace"))
    rest = line[parts.end() :]
    text, at = rest.decode("utf-8-sig", "replace").rstrip("\r\n"), 0
    if len(text) > files.MAX_LINE and has_column:
        at = len(rest[: int(parts[3]) - 1].decode(errors="replace"))
    elif len(text) > files.MAX_LINE:
        with contextlib.suppress(re.error):
            at = found.start() if (found := re.search(pattern, text)) else 0
    start = at - files.MAX_LINE // 4 if at > files.MAX_LINE // 2 else 0
    before = f"[{start:,} characters left out] " * bool(start)
    place = f"{parts[1].decode(errors='replace')}:{int(parts[2])}"
    return f"{place}:{before}{files.shortened(text[start:])}"
