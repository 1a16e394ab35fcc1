"""Runs the user's own git, which knows ignore rules and patch formats better than a copy would."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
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
NO_USER_SETTINGS = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


class NotARepository(Failure):
    """git has found no repository where it was run."""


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
    `NotARepository` if git found no repository. Also raises `Failure` if git is not installed.
    """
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
        raise Failure("This needs git on this machine. Install it.") from None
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


def split_names(output: bytes) -> list[str]:
    """Split git's NUL-separated output, as `-z` gives it, into its non-empty entries."""
    return [os.fsdecode(name) for name in output.split(b"\0") if name]


@contextlib.contextmanager
def scratch_repository() -> Iterator[dict[str, str]]:
    """Make a temporary bare repository, and yield the environment variables that point git at it.

    The repository is empty, and no setting of the user's affects it.
    """
    with tempfile.TemporaryDirectory() as folder:
        variables = {"GIT_DIR": folder, **NO_USER_SETTINGS}
        git(Path(folder), "init", "--quiet", "--bare", "--template=", env=variables)
        yield variables
