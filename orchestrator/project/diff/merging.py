"""Merges two edits of one file, by git's own machinery."""

import os
import re
import secrets
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fumehood.orchestrator.project.git.command import ask, git, split_names
from fumehood.orchestrator.project.versions import Version, digest_of, is_same
from fumehood.sandbox.contract.protocol import LINK
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line

# A message names at most this many conflicts.
_SHOWN = 5
# `git merge-file` exits with the number of conflicts, up to 127. A higher code is an error.
_CONFLICT_COUNTS = tuple(range(128))
# A conflict is looked for at this many of the nearest lines that match its first line.
_MAX_CANDIDATES = 100
# git takes a file for binary if it has a NUL among this many of its first bytes.
_SNIFFED_BYTES = 8000
# A larger file is not searched for conflict markers.
_MAX_MERGED_BYTES = 16 * 1024 * 1024


class Conflict(Exception):
    """The edits cannot be merged. For text, `marked` has both, between git's markers."""

    def __init__(self, why: str, marked: Version | None = None) -> None:
        """Keep the reason to show the user, and the file with conflict markers if there is one."""
        super().__init__(why)
        self.marked = marked


class Merger:
    """Merges the files of one of the user's folders, as the attributes of its repository say."""

    def __init__(self, folder: Path, spool: Path) -> None:
        """Write the merged versions below `spool`."""
        self._folder = folder
        self._spool = spool

    def merge(
        self, path: str, ancestor: Version | None, agents: Version | None, users: Version | None
    ) -> Version | None:
        """Return the three-way merge of the file at `path`. Raises `Conflict`, as `merge` does."""
        return merge(ancestor, agents, users, self._spool, lambda: self._text_options(path))

    def _text_options(self, path: str) -> list[str]:
        """Return the options of `git merge-file` for a path. Raises `Conflict` if it has none."""
        asked = ("check-attr", "-z", "merge", "--", path)
        driver = "".join(split_names(git(self._folder, *asked, ok=(0, 128)))[2:])
        if driver == "unspecified":
            driver = ask(self._folder, "config", "--get", "merge.default")
        if ask(self._folder, "config", "--get", f"merge.{driver}.driver"):
            why = f"its merge driver {one_line(driver, 40)} is not run on a sandbox's files"
            raise Conflict(f"both sides changed it, and {why}")
        if driver in ("unset", "binary"):
            raise Conflict("both sides changed it, and its attributes say to merge it as binary")
        return ["--union"] if driver == "union" else []


def merge(
    ancestor: Version | None,
    agents: Version | None,
    users: Version | None,
    spool: Path,
    text_options: Callable[[], list[str]] = list,
) -> Version | None:
    """Return the three-way merge of the agent's and the user's versions of one file.

    None stands for the file's absence, in the result too. A new version is written below `spool`.
    If text must be merged, `text_options` gives options for git. Raises `Conflict` if the two edits
    cannot be merged.
    """
    if is_same(ancestor, users) or is_same(agents, users):
        return agents
    if is_same(ancestor, agents):
        return users
    if not users:
        raise Conflict("you deleted it, and the agent changed it")
    if not agents:
        raise Conflict("the agent deleted it, and you changed it")
    if not ancestor:
        raise Conflict("you have one that did not go in", _side_by_side(agents, users, spool))
    if LINK in (ancestor.mode, agents.mode, users.mode):
        raise Conflict("both sides changed it, and a link cannot be merged")
    mode = users.mode if ancestor.mode == agents.mode else agents.mode
    # If only one side changed the content, or both changed it alike, no text needs merging.
    for changed, other in ((agents, users), (users, agents)):
        if other.digest in (ancestor.digest, changed.digest):
            return Version(mode, changed.digest, changed.file)
    return _merge_text(ancestor, agents, users, mode, spool, text_options())


def _side_by_side(agents: Version, users: Version, spool: Path) -> Version | None:
    """Return one file with two unrelated versions between conflict markers.

    The versions are merged as edits of an empty file. Returns None if they cannot be marked, as a
    link or a binary file cannot.
    """
    empty = spool / "empty"
    empty.touch()
    try:
        return merge(Version(users.mode, digest_of(empty), empty), agents, users, spool)
    except Conflict as conflict:
        return conflict.marked


def can_be_marked(conflicts: Mapping[str, Conflict]) -> bool:
    """Return whether every one of the conflicts can be written as a file with conflict markers."""
    return all(conflict.marked for conflict in conflicts.values())


def _merge_text(
    ancestor: Version, agents: Version, users: Version, mode: str, spool: Path, options: list[str]
) -> Version:
    """Merge two edits of a text with `git merge-file`, and return a version that has `mode`.

    Raises `Conflict` if the files are not text. Edits that overlap also raise `Conflict`, which
    then names the user's lines and has the file with markers.
    """
    # The labels get a random tag, so that no line of the file can pass for a marker.
    tag = secrets.token_hex(8)
    labels = ["-L", f"yours {tag}", "-L", f"base {tag}", "-L", f"agent {tag}"]
    sides = [str(version.file.absolute()) for version in (users, ancestor, agents)]
    try:
        command = ("-c", "merge.conflictStyle=merge", "merge-file", "-p", *options, *labels, *sides)
        text = git(spool, *command, ok=_CONFLICT_COUNTS)
    except Failure as failure:
        if failure.code != "tool_failed":
            raise
        raise Conflict("both sides changed it, and it is not text") from None
    merged = version_with(text.replace(f" {tag}".encode(), b""), mode, spool)
    hunks = list(re.finditer(rb"(?ms)^<{7} yours %s\r?\n(.*?)^={7}\r?$" % tag.encode(), text))
    if hunks:
        users_text = users.file.read_bytes()
        places = []
        for hunk in hunks[:_SHOWN]:
            near_line = text.count(b"\n", 0, hunk.start())
            places.append(_describe_place(users_text, near_line, hunk[1]))
        more = f" and {len(hunks) - _SHOWN} more places" if len(hunks) > _SHOWN else ""
        raise Conflict(f"both sides changed {', '.join(places)}{more}", merged)
    return merged


def _describe_place(users_text: bytes, near_line: int, hunk: bytes) -> str:
    """Return words such as "lines 3-5" for where the user's side of a conflict is in their file.

    `hunk` is that side's text. `near_line` is its place in the merged file, counted from 0, which
    other hunks may have moved.
    """
    lines = users_text.splitlines()
    wanted = hunk.splitlines()
    candidates = [index for index, line in enumerate(lines) if wanted and line == wanted[0]]
    candidates.sort(key=lambda index: abs(index - near_line))
    for index in candidates[:_MAX_CANDIDATES]:
        if lines[index : index + len(wanted)] == wanted:
            first = index + 1
            last = index + len(wanted)
            return f"line {first}" if first == last else f"lines {first}-{last}"
    return f"lines that you deleted near line {min(near_line, len(lines)) + 1}"


def describe_conflicts(conflicts: Mapping[str, Conflict]) -> str:
    """Return the first few conflicts as text for a message: each path, with what is wrong there."""
    shown = [f"{one_line(path, 200)} ({why})" for path, why in list(conflicts.items())[:_SHOWN]]
    more = f" and {len(conflicts) - _SHOWN:,} more" if len(conflicts) > _SHOWN else ""
    return ", ".join(shown) + more


def name_some(paths: Sequence[str]) -> str:
    """Return the first few paths as text for a message, with a count of the rest."""
    more = f" and {len(paths) - _SHOWN:,} more" if len(paths) > _SHOWN else ""
    return ", ".join(one_line(path, 200) for path in paths[:_SHOWN]) + more


def version_with(content: bytes, mode: str, spool: Path) -> Version:
    """Write `content` to a new file below `spool`, and return it as a version with `mode`."""
    fd, name = tempfile.mkstemp(dir=spool)
    with open(fd, "wb") as file:
        file.write(content)
    return Version(mode, digest_of(name), Path(name))


def is_text(version: Version) -> bool:
    """Return whether a version is a regular file that git would take for text."""
    if version.mode == LINK:
        return False
    with open(version.file, "rb") as file:
        return b"\0" not in file.read(_SNIFFED_BYTES)


def has_markers(version: Version) -> bool:
    """Return whether a version is text with a conflict as a merge of ours marks it."""
    if not is_text(version) or version.file.stat().st_size > _MAX_MERGED_BYTES:
        return False
    return bool(re.search(rb"(?m)^<{7} yours\r?$", content_of(version)))


def content_of(version: Version) -> bytes:
    """Return the bytes of a file's version, or the target of a link's."""
    file = version.file
    return os.readlink(bytes(file)) if file.is_symlink() else file.read_bytes()
