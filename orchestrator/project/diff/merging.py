"""Merges two edits of one file, by git's own machinery."""

import os
import re
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path

from fumehood.orchestrator.project.git.command import git
from fumehood.orchestrator.project.versions import Version, digest_of, is_same
from fumehood.sandbox.contract.protocol import LINK
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line

_SHOWN = 5


class Conflict(Exception):
    """The edits cannot be merged. For text, `marked` has both, between git's markers."""

    def __init__(self, why: str, marked: Version | None = None) -> None:
        super().__init__(why)
        self.marked = marked


def merge(
    ancestor: Version | None, agents: Version | None, users: Version | None, spool: Path
) -> Version | None:
    """None stands for a file's absence. A new version is written below `spool`."""
    if is_same(ancestor, users) or is_same(agents, users):
        return agents
    if is_same(ancestor, agents):
        return users
    if not agents or not users:
        deleter, changer = ("the agent", "you") if users else ("you", "the agent")
        raise Conflict(f"{deleter} deleted it, and {changer} changed it")
    if not ancestor:
        raise Conflict("you have one that did not go in", _side_by_side(agents, users, spool))
    if LINK in (ancestor.mode, agents.mode, users.mode):
        raise Conflict("both sides changed it, and a link cannot be merged")
    mode = users.mode if ancestor.mode == agents.mode else agents.mode
    for changed, other in ((agents, users), (users, agents)):
        if other.digest in (ancestor.digest, changed.digest):
            return Version(mode, changed.digest, changed.file)
    return _merge_text(ancestor, agents, users, mode, spool)


def _side_by_side(agents: Version, users: Version, spool: Path) -> Version | None:
    (empty := spool / "empty").touch()
    try:
        return merge(Version(users.mode, digest_of(empty), empty), agents, users, spool)
    except Conflict as conflict:
        return conflict.marked


def can_be_marked(obstacles: Mapping[str, Conflict]) -> bool:
    return all(conflict.marked for conflict in obstacles.values())


def _merge_text(
    ancestor: Version, agents: Version, users: Version, mode: str, spool: Path
) -> Version:
    tag = secrets.token_hex(8)  # so that no line of the file can pass for a marker
    labels = [word for side in ("yours", "base", "agent") for word in ("-L", f"{side} {tag}")]
    sides = [str(version.file.absolute()) for version in (users, ancestor, agents)]
    try:
        command = ("-c", "merge.conflictStyle=merge", "merge-file", "-p", *labels, *sides)
        text = git(spool, *command, ok=tuple(range(128)))
    except Failure as failure:
        if failure.code != "tool_failed":
            raise
        raise Conflict("both sides changed it, and it is not text") from None
    fd, name = tempfile.mkstemp(dir=spool)
    with open(fd, "wb") as file:
        file.write(text.replace(f" {tag}".encode(), b""))
    merged = Version(mode, digest_of(name), Path(name))
    hunks = list(re.finditer(rb"(?ms)^<{7} yours %s\r?\n(.*?)^={7}\r?$" % tag.encode(), text))
    if hunks:
        own = users.file.read_bytes()
        lines = [_lines(own, text.count(b"\n", 0, h.start()), h[1]) for h in hunks[:_SHOWN]]
        more = f" and {len(hunks) - _SHOWN} more places" * (len(hunks) > _SHOWN)
        raise Conflict(f"both sides changed {', '.join(lines)}{more}", merged)
    return merged


def _lines(own: bytes, about: int, hunk: bytes) -> str:
    """Where the user's side of a conflict is in the user's file. Other hunks may have moved it."""
    lines, wanted = own.splitlines(), hunk.splitlines()
    starts = [n for n, line in enumerate(lines) if wanted and line == wanted[0]]
    starts = [
        n
        for n in sorted(starts, key=lambda n: abs(n - about))[:100]
        if lines[n : n + len(wanted)] == wanted
    ]
    if not starts:
        return f"lines that you deleted near line {min(about, len(lines)) + 1}"
    first = starts[0] + 1
    return f"line {first}" if len(wanted) == 1 else f"lines {first}-{first + len(wanted) - 1}"


def listed(obstacles: Mapping[str, Conflict]) -> str:
    """The first few paths, each with what is wrong there."""
    shown = [f"{one_line(path, 200)} ({why})" for path, why in list(obstacles.items())[:_SHOWN]]
    return ", ".join(shown) + f" and {len(obstacles) - _SHOWN:,} more" * (len(obstacles) > _SHOWN)


def content(version: Version) -> bytes:
    """Of a file, or the target of a link."""
    file = version.file
    return os.readlink(bytes(file)) if file.is_symlink() else file.read_bytes()
