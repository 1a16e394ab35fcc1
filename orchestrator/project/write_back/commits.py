"""The commits that an agent has made. Its git runs only in a copy of its sandbox, so all that
comes back is hostile text."""

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.versions import Version, digest_of
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.config.options import MIB
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.protocol import EXECUTABLE, LINK, NOW, PLAIN
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line, printable

MAX_COMMITS = 500
_MAX_OUTPUT = 512 * MIB
_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
# An input has no log of refs, so the first is there only once the agent has used git.
_TRACES = (".git/logs/HEAD", ".git/reftable/tables.list")

Git = Callable[..., bytes]


class Commit(NamedTuple):
    """With the files that differ from its first parent. None stands for a file's absence."""

    id: str
    name: str
    email: str
    date: str
    message: str
    files: dict[str, tuple[Version | None, Version | None]]  # before and after


def read(
    snapshot: Snapshot, known: Callable[[list[str]], set[str]], has_stand_in_root: bool, spool: Path
) -> list[Commit]:
    """Those on HEAD's line since the last one that is `known`, oldest first. Raises `Failure`."""
    if not snapshot.present((NOW, path) for path in _TRACES):
        return []
    with snapshot.copy() as copy, _hostile():
        git = _git_in(snapshot.backend, copy)
        listing = git(
            "rev-list", "--first-parent", f"-{MAX_COMMITS + 2}", "--ignore-missing", "HEAD"
        )
        line = [found for found in listing.decode().split() if _ID.fullmatch(found)]
        line, old = line[: len(line) - has_stand_in_root], known(line)
        new = line[: next((n for n, found in enumerate(line) if found in old), len(line))]
        if len(new) > MAX_COMMITS:
            raise ValueError(f"there are more than {MAX_COMMITS}")
        return [_commit(git, found, spool) for found in reversed(new)]


@contextlib.contextmanager
def _hostile() -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError) as error:
        why = one_line(str(error), 300)
        raise Failure(
            f"Nothing was applied, as the agent's commits cannot be read: {why}. "
            "Add --squash to do without them.",
            "tool_failed",
        ) from None


def _git_in(backend: Backend, sandbox: str) -> Git:
    def git(*arguments: str, stdin: bytes = b"") -> bytes:
        request = protocol.Exec(argv=["git", *arguments], env={}, cwd=None, limit=_MAX_OUTPUT)
        result, output = backend.transfers.pipe(
            sandbox,
            request,
            lambda pieces: b"".join(data for kind, data in pieces if kind == protocol.STDOUT),
            stdin,
        )
        if result.error or result.data["cut"]:
            why = result.error.message.rstrip(".") if result.error else "its output is over 512 MiB"
            raise ValueError(f"git {arguments[0]} failed in the sandbox ({why})")
        return output or b""

    return git


def _commit(git: Git, commit: str, spool: Path) -> Commit:
    about = git(
        "log", "-1", "--no-show-signature", "--format=%an%x00%ae%x00%ad%x00%B", "--date=raw", commit
    )
    name, email, date, message = about.decode(errors="replace").split("\0", 3)
    if not re.fullmatch(r"\d{1,11} [+-]\d{4}", date):
        raise ValueError("one has no date")
    form = ("-z", "--raw", "--root", "--no-renames", "--no-abbrev", "--format=")
    parts = git("log", "-1", "-m", "--first-parent", "--no-show-signature", *form, commit).split(
        b"\0"
    )
    rows = {
        path.decode(errors="surrogateescape"): meta.decode().split()
        for meta, path in zip(parts[::2], parts[1::2], strict=False)
    }
    sides = {
        (path, side): (mode, row[2 + side])
        for path, row in rows.items()
        for side in (0, 1)
        if (mode := row[side].lstrip(":")) in (PLAIN, EXECUTABLE, LINK)
    }
    asked = "".join(f"{blob}\n" for _, blob in sides.values()).encode()
    data, at, found = git("cat-file", "--batch", stdin=asked), 0, {}
    for key, (mode, _) in sides.items():
        start = data.index(b"\n", at) + 1
        at = start + max(int(data[at:start].split()[2]), 0) + 1
        fd, copy = tempfile.mkstemp(dir=spool)
        with open(fd, "wb") as file:
            file.write(data[start : at - 1])
        found[key] = Version(mode, digest_of(copy), Path(copy))
    files = {path: (found.get((path, 0)), found.get((path, 1))) for path, _ in sides}
    name, email = (re.sub("[<>]", "", one_line(text, 200)) or "agent" for text in (name, email))
    return Commit(commit, name, email, date, printable(message[:100_000]).strip(), files)
