"""Which Redis server the local stack runs, and why one would not read its data."""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from fumehood.sandbox.queue.fitness import OLDEST
from fumehood.tools.text import one_line

CONTAINER = "container"  # in place of a program's path: the official image


def candidates(folder: Path) -> Iterator[str]:
    """The servers to try, starting with the one that last wrote the data in `folder`."""
    last = last_used(folder)
    on_path = [
        path
        for name in ("redis-server", "valkey-server")
        for place in os.get_exec_path()
        if os.path.isabs(path := os.path.join(place, name))
    ]
    # Redis 7 moved its log into a folder. Redis 6 would not look there, and start empty.
    oldest = (7, 0) if (folder / "appendonlydir").exists() else OLDEST
    tried = set()
    for server in filter(None, (last, *on_path)):
        is_new = (real := os.path.realpath(server)) not in tried
        if is_new and (server == CONTAINER or _version(server) >= oldest):
            tried.add(real)
            yield server
    if not tried:
        yield CONTAINER


def _version(server: str) -> tuple[int, ...]:
    try:
        banner = subprocess.run([server, "--version"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ()
    found = re.search(rb"v=(\d+)\.(\d+)", banner)
    return tuple(map(int, found.groups())) if found else ()


def last_used(folder: Path) -> str | None:
    with contextlib.suppress(FileNotFoundError):
        return (folder / "redis.server").read_text()
    return None


def remember(folder: Path, server: str) -> None:
    if server != last_used(folder):
        (folder / "redis.server").write_text(server)


def trim_zeros(folder: Path, log: str) -> bool:
    """Cut zeros off the end of Redis's log of writes, if they stopped it. True if any were cut.

    A power cut leaves them where the file had grown for a write that was never acknowledged.
    """
    if not (named := re.search(r"Bad file format reading the append only file ?([\w.]*)", log)):
        return False
    path = folder / "appendonlydir" / named[1] if named[1] else folder / "appendonly.aof"
    with contextlib.suppress(OSError), open(path, "r+b") as file:
        size = end = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(max(end - 65536, 0))
            if (end := start + len(file.read(end - start).rstrip(b"\0"))) > start:
                break
        file.truncate(end)
        return end < size
    return False


def diagnosis(folder: Path, server: str, log: str) -> str:
    """Why a server did not start, from what it logged, and the cure."""
    what = f"The local Redis ({server}) cannot read its data in {folder}"
    if re.search("Can't handle RDB format|Wrong signature|Unknown RDB|Unknown command", log):
        last = last_used(folder)
        writer = f" It was written by {last}." if last and last != server else ""
        return (
            f"{what}, which is in the format of a later Redis or Valkey.{writer} Put that "
            "server on PATH again. Nothing was changed."
        )
    if "Bad file format" in log or "Unexpected end of file" in log:
        manifest = folder / "appendonlydir/appendonly.aof.manifest"
        path = manifest if manifest.exists() else folder / "appendonly.aof"
        return (
            f"{what}, because its log of writes is damaged. Copy that folder, then run "
            f"`redis-check-aof --fix {path}`, which drops all that follows the damage."
        )
    last_words = one_line(log.strip().rpartition("\n")[2], 300)
    return f"The local Redis ({server}) did not start: {last_words}"
