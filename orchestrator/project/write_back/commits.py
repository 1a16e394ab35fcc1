"""Reads the commits that an agent has made.

The agent's git runs only in a copy of its sandbox, and all that comes back is hostile text.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.interface import SandboxApi
from fumehood.orchestrator.project.diff.merging import version_with
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.versions import Version
from fumehood.sandbox.contract.protocol import EXECUTABLE, LINK, NOW, PLAIN
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line, printable

MAX_COMMITS = 500
_GIT_SECONDS = 600
_MAX_MESSAGE_CHARACTERS = 100_000
_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
# Without one of these files, the agent has made no commit. An input has no log of refs, so the
# first is there only once the agent has used git.
_TRACES = (".git/logs/HEAD", ".git/reftable/tables.list")
# These number the two sides of a change, in the order in which git lists them.
_BEFORE = 0
_AFTER = 1

# This runs git in a sandbox with the given arguments and `stdin`, and returns what it printed.
Git = Callable[..., bytes]


class Commit(NamedTuple):
    """One of the agent's commits, with the files that differ from its first parent."""

    # This is the id that the commit had first, before any sync carried it over.
    id: str
    name: str
    email: str
    date: str
    message: str
    # Each path has its version before and after the commit. None stands for the file's absence.
    files: dict[str, tuple[Version | None, Version | None]]


def read_new_commits(
    sandboxes: SandboxApi,
    snapshot: Snapshot,
    find_known: Callable[[list[str]], set[str]],
    has_stand_in_root: bool,
    spool: Path,
) -> list[Commit]:
    """Return the commits that the agent has added to HEAD's first-parent line, oldest first.

    `find_known` is given the line's ids, and returns ids that the user already has. Only commits
    after the newest of those count. `has_stand_in_root` says that fumehood made the first commit,
    which is then skipped. Raises `Failure` if the commits cannot be read, or are too many.
    """
    if not snapshot.present((NOW, path) for path in _TRACES):
        return []
    with _copy_of(sandboxes, snapshot) as copy, _explaining_bad_output():
        git = _git_in(sandboxes, copy)
        # One more than the limit shows that there are too many, and one may be the made-up root.
        listing = git(
            "rev-list", "--first-parent", f"-{MAX_COMMITS + 2}", "--ignore-missing", "HEAD"
        )
        newest_first = [word for word in listing.decode().split() if _ID.fullmatch(word)]
        known = find_known(newest_first)
        if has_stand_in_root:
            newest_first = newest_first[:-1]
        new = list(itertools.takewhile(lambda commit: commit not in known, newest_first))
        if len(new) > MAX_COMMITS:
            raise ValueError(f"there are more than {MAX_COMMITS}")
        found = (_read_commit(git, commit, spool) for commit in reversed(new))
        return [commit for commit in found if commit.id not in known]


@contextlib.contextmanager
def _explaining_bad_output() -> Iterator[None]:
    """Turn an error in running the sandbox's git, or in parsing its output, into a `Failure`."""
    try:
        yield
    except (ValueError, IndexError) as error:
        why = one_line(str(error), 300)
        raise Failure(
            f"Nothing was applied, as the agent's commits cannot be read: {why}. "
            "Add --squash to do without them.",
            "tool_failed",
        ) from None


@contextlib.contextmanager
def _copy_of(sandboxes: SandboxApi, snapshot: Snapshot) -> Iterator[str]:
    """Yield the name of a temporary sandbox with a snapshot's files, and remove it afterwards.

    The original, which may be at work, is thus neither delayed nor changed.
    """
    copy = sandboxes.fork(snapshot.sandbox, requests.ForkSandbox(checkpoint=snapshot.checkpoint))
    try:
        yield copy
    finally:
        sandboxes.remove(copy)


def _git_in(sandboxes: SandboxApi, sandbox: str) -> Git:
    """Return a function that runs git in a sandbox. It raises `ValueError` if git fails."""

    def git(*arguments: str, stdin: bytes = b"") -> bytes:
        """Run git with these arguments, and return what it printed."""
        request = requests.RunProgram(argv=("git", *arguments), timeout=_GIT_SECONDS)
        try:
            done = sandboxes.exec(sandbox, request, stdin)
        except Failure as failure:
            why = str(failure)
        else:
            if not done.error:
                return done.stdout
            why = done.error.message
        raise ValueError(f"git {arguments[0]} failed in the sandbox ({why.rstrip('.')})")

    return git


def _read_commit(git: Git, commit: str, spool: Path) -> Commit:
    """Read one commit from a sandbox, with its author and message made safe to store and show.

    Its files are copied below `spool`. Raises `ValueError` or `IndexError` on malformed output.
    """
    about = git(
        "log", "-1", "--no-show-signature", "--format=%an%x00%ae%x00%ad%x00%B", "--date=raw", commit
    )
    name, email, date, message = about.decode(errors="replace").split("\0", 3)
    if not re.fullmatch(r"\d{1,11} [+-]\d{4}", date):
        raise ValueError("one has no date")
    blobs = _changed_blobs(git, commit)
    versions = dict(zip(blobs, _fetch_blobs(git, list(blobs.values()), spool), strict=True))
    files = {
        path: (versions.get((path, _BEFORE)), versions.get((path, _AFTER))) for path, _ in blobs
    }
    message = printable(message[:_MAX_MESSAGE_CHARACTERS]).strip()
    header = git("cat-file", "commit", commit).partition(b"\n\n")[0].decode(errors="replace")
    first_id = re.search(rf"(?m)^fumehood-was ({_ID.pattern})$", header)
    commit = first_id[1] if first_id else commit
    return Commit(commit, _clean_identity(name), _clean_identity(email), date, message, files)


def _changed_blobs(git: Git, commit: str) -> dict[tuple[str, int], tuple[str, str]]:
    """Return the mode and blob id of each file or link that a commit changes from its first parent.

    Each key is a path, and `_BEFORE` or `_AFTER`. A side with no file or link is left out.
    """
    form = ("-z", "--raw", "--root", "--no-renames", "--no-abbrev", "--format=")
    listing = git("log", "-1", "-m", "--first-parent", "--no-show-signature", *form, commit)
    # Each change is ":OLD_MODE NEW_MODE OLD_ID NEW_ID STATUS", and then the path.
    parts = listing.split(b"\0")
    rows = {
        path.decode(errors="surrogateescape"): fields.decode().split()
        for fields, path in zip(parts[::2], parts[1::2], strict=False)
    }
    blobs = {}
    for path, row in rows.items():
        modes = row[:2]
        ids = row[2:]
        for side in (_BEFORE, _AFTER):
            mode = modes[side].lstrip(":")
            if mode in (PLAIN, EXECUTABLE, LINK):
                blobs[path, side] = (mode, ids[side])
    return blobs


def _fetch_blobs(git: Git, blobs: list[tuple[str, str]], spool: Path) -> list[Version]:
    """Copy blobs, each given as a mode and an id, below `spool`. Return their versions in order."""
    asked = "".join(f"{blob_id}\n" for _, blob_id in blobs).encode()
    # For each blob, git prints a line of "ID TYPE SIZE", the content, and a newline.
    data = git("cat-file", "--batch", stdin=asked)
    versions = []
    header_start = 0
    for mode, _ in blobs:
        content_start = data.index(b"\n", header_start) + 1
        size = int(data[header_start:content_start].split()[2])
        content_end = content_start + max(size, 0)
        versions.append(version_with(data[content_start:content_end], mode, spool))
        header_start = content_end + 1
    return versions


def _clean_identity(text: str) -> str:
    """Return an author's name or email as one line without "<" or ">", or "agent" if empty."""
    return re.sub("[<>]", "", one_line(text, 200)) or "agent"
