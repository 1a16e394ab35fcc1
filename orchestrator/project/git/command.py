"""Runs the user's own git, which knows ignore rules and patch formats better than a copy would."""

import contextlib
import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from fumehood.tools.result import Failure
from fumehood.tools.text import one_line

# These options keep git from running the hooks or the file monitor that a repository names.
_NO_PROGRAMS = ["-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null"]
# These are set when fumehood is run from a hook, and name that hook's repository.
_OUTER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
# git has one exit code for all fatal errors, so only its words say that there is no repository.
_IN_ENGLISH = {"LANGUAGE": "en"}
# With these variables, git reads neither the user's global settings nor the system's.
NO_USER_SETTINGS = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_DEFAULT_REF_FORMAT": "files",
    **dict.fromkeys(("GIT_CONFIG_GLOBAL", "HOME", "XDG_CONFIG_HOME"), os.devnull),
}
# With these, git neither rewrites the user's index nor fetches, and takes no path for a pattern.
ONLY_LOOK = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_LITERAL_PATHSPECS": "1"}
# This many paths fit on one command line.
PATHS_AT_ONCE = 200
_OLDEST_GIT = (2, 30)
_NOT_INSTALLED = "This needs git on this machine. Install it."


class NotARepository(Failure):
    """git has found no repository where it was run."""


@functools.cache
def _check_version(search_path: str | None) -> None:
    """Raise `Failure` if the git on this PATH is missing, or too old for what is asked of it."""
    try:
        printed = subprocess.run(["git", "version"], capture_output=True, check=False).stdout
    except FileNotFoundError:
        raise Failure(_NOT_INSTALLED) from None
    found = re.search(rb"(\d+)\.(\d+)", printed)
    if found and tuple(map(int, found.groups())) < _OLDEST_GIT:
        wanted = ".".join(map(str, _OLDEST_GIT))
        raise Failure(f"This needs git {wanted} or later, not {found[0].decode()}. Upgrade it.")


def git(
    folder: Path,
    *arguments: str,
    stdin: bytes = b"",
    ok: tuple[int, ...] = (0,),
    env: dict[str, str] | None = None,
    stdout: IO[bytes] | int = subprocess.PIPE,
) -> bytes:
    """Run git in a folder, and return what it printed. `env` is added to the user's variables.

    Raises `Failure` in git's own words unless its exit code is in `ok`. That failure is a
    `NotARepository` if git found no repository. Also raises `Failure` if git is missing or old.
    """
    _check_version(os.environ.get("PATH"))
    inherited = {name: value for name, value in os.environ.items() if name not in _OUTER_REPOSITORY}
    options = [] if arguments[0] == "config" else _NO_PROGRAMS
    try:
        done = subprocess.run(
            ["git", *options, *arguments],
            cwd=folder,
            input=stdin,
            stdout=stdout,
            stderr=subprocess.PIPE,
            env=inherited | _IN_ENGLISH | (env or {}),
            check=False,
        )
    except FileNotFoundError:
        raise Failure(_NOT_INSTALLED) from None
    if done.returncode not in ok:
        complaint = done.stderr.decode(errors="replace")
        kind = NotARepository if "fatal: not a git repository" in complaint else Failure
        raise kind(f"git {arguments[0]} failed: {one_line(complaint, 500)}", "tool_failed")
    return done.stdout


def is_repository(folder: Path) -> bool:
    """Return whether a folder is in a repository's work tree.

    Raises `Failure` if git refuses the repository, as it does one that another user owns.
    """
    try:
        return git(folder, "rev-parse", "--is-inside-work-tree").strip() == b"true"
    except NotARepository:
        return False


def ask(folder: Path, *arguments: str) -> str:
    """Run a git query in a folder, and return its output as text, or "" if git has no answer."""
    return os.fsdecode(git(folder, *arguments, ok=(0, 1, 128))).rstrip("\n")


def commit_id(folder: Path, name: str) -> str:
    """Return the id of the commit that a name stands for in a folder's repository, or else ""."""
    if not name:
        return ""
    return ask(folder, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")


def existing_objects(folder: Path, ids: Iterable[str]) -> set[str]:
    """Return those of the object ids that a folder's repository has."""
    asked = "".join(f"{object_id}\n" for object_id in ids).encode()
    rows = git(folder, "cat-file", "--batch-check", stdin=asked, env=ONLY_LOOK).decode()
    return {row.split()[0] for row in rows.splitlines() if not row.endswith(" missing")}


def for_paths(folder: Path, *arguments: str, paths: Sequence[str], stdin: bytes = b"") -> bytes:
    """Run a query that only looks, for any number of literal paths. Return all that it printed."""
    batches = (paths[at : at + PATHS_AT_ONCE] for at in range(0, len(paths), PATHS_AT_ONCE))
    outputs = (
        git(folder, *arguments, "--", *batch, stdin=stdin, env=ONLY_LOOK) for batch in batches
    )
    return b"".join(outputs)


def split_names(output: bytes) -> list[str]:
    """Split git's NUL-separated output, as `-z` gives it, into its non-empty entries."""
    return [os.fsdecode(name) for name in output.split(b"\0") if name]


@contextlib.contextmanager
def scratch_repository(hash_format: str = "sha1") -> Iterator[dict[str, str]]:
    """Make a temporary bare repository, and yield the environment variables that point git at it.

    The repository is empty, and no setting of the user's affects it.
    """
    with tempfile.TemporaryDirectory() as folder:
        variables = {"GIT_DIR": folder, **NO_USER_SETTINGS}
        options = ("--quiet", "--bare", "--template=", f"--object-format={hash_format}")
        git(Path(folder), "init", *options, env=variables)
        yield variables
