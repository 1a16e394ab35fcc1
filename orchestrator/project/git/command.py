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

# No program that a repository names is run.
_HARMLESS = ["-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null"]


def git(
    folder: Path,
    *arguments: str,
    stdin: bytes = b"",
    ok: tuple[int, ...] = (0,),
    env: dict[str, str] | None = None,
    stdout: IO[bytes] | int = subprocess.PIPE,
) -> bytes:
    outer = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    environment = {k: v for k, v in os.environ.items() if k not in outer} | (env or {})
    guards = [] if arguments[0] == "config" else _HARMLESS
    try:
        done = subprocess.run(
            ["git", *guards, *arguments],
            cwd=folder,
            input=stdin,
            stdout=stdout,
            stderr=subprocess.PIPE,
            env=environment,
            check=False,
        )
    except FileNotFoundError:
        raise Failure("This needs git on this machine. Install it.") from None
    if done.returncode not in ok:
        complaint = one_line(done.stderr.decode(errors="replace"), 300)
        raise Failure(f"git {arguments[0]} failed: {complaint}", "tool_failed")
    return done.stdout


def is_repository(folder: Path) -> bool:
    return git(folder, "rev-parse", "--is-inside-work-tree", ok=(0, 128)).strip() == b"true"


def names(output: bytes) -> list[str]:
    return [os.fsdecode(name) for name in output.split(b"\0") if name]


@contextlib.contextmanager
def scratch_repository() -> Iterator[dict[str, str]]:
    """The variables for an empty repository that no setting of the user's affects."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"GIT_DIR": folder, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        git(Path(folder), "init", "--quiet", "--bare", "--template=", env=variables)
        yield variables
