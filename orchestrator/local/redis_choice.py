"""Chooses the Redis server that the local stack runs, and explains why one did not start."""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fumehood.sandbox.queue.fitness import OLDEST
from fumehood.tools.text import one_line

# This stands in place of a server program's path, and means the official image.
CONTAINER = "container"
_SCAN_BYTES = 64 * 1024


def candidates(folder: Path) -> Iterator[str]:
    """Yield the Redis servers to try, starting with the one that last wrote the data in `folder`.

    Each is the path of a program that is recent enough, or `CONTAINER`. There is at least one.
    """
    # Redis 7 moved its log into a folder. Redis 6 would not look there, and start empty.
    oldest = (7, 0) if (folder / "appendonlydir").exists() else OLDEST
    tried = set()
    for server in filter(None, (last_used(folder), *_possible_programs())):
        real_path = os.path.realpath(server)
        if real_path not in tried and (server == CONTAINER or _version(server) >= oldest):
            tried.add(real_path)
            yield server
    if not tried:
        yield CONTAINER


def _possible_programs() -> Iterator[str]:
    """Yield each absolute path at which PATH could have a Redis server, and then a Valkey one."""
    for name in ("redis-server", "valkey-server"):
        for folder in os.get_exec_path():
            if os.path.isabs(folder):
                yield os.path.join(folder, name)


def _version(server: str) -> tuple[int, ...]:
    """Return a server program's major and minor version, or () if it does not run or tell."""
    try:
        banner = subprocess.run([server, "--version"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ()
    found = re.search(rb"v=(\d+)\.(\d+)", banner)
    return tuple(map(int, found.groups())) if found else ()


def last_used(folder: Path) -> str | None:
    """Return the server that last ran on the data in `folder`, or None if none has."""
    with contextlib.suppress(FileNotFoundError):
        return (folder / "redis.server").read_text()
    return None


def remember(folder: Path, server: str) -> None:
    """Record that a server has run on the data in `folder`, so that it is tried first next time."""
    if server != last_used(folder):
        (folder / "redis.server").write_text(server)


def trim_zeros(folder: Path, log: str) -> bool:
    """Cut trailing zeros off Redis's append-only file, if `log` says that the file stopped Redis.

    Return whether any were cut. A power cut leaves them where the file had grown for a write that
    was never acknowledged.
    """
    complaint = re.search(r"Bad file format reading the append only file ?([\w.]*)", log)
    if not complaint:
        return False
    file_name = complaint[1]
    path = folder / "appendonlydir" / file_name if file_name else folder / "appendonly.aof"
    with contextlib.suppress(OSError), open(path, "r+b") as file:
        size = file.seek(0, os.SEEK_END)
        trimmed_size = _size_without_trailing_zeros(file, size)
        file.truncate(trimmed_size)
        return trimmed_size < size
    return False


def _size_without_trailing_zeros(file: IO[bytes], size: int) -> int:
    """Return the offset after the last byte that is not zero in a file of `size` bytes."""
    end = size
    while end:
        start = file.seek(max(end - _SCAN_BYTES, 0))
        if content := file.read(end - start).rstrip(b"\0"):
            return start + len(content)
        end = start
    return 0


def diagnosis(folder: Path, server: str, log: str) -> str:
    """Return a message that says why a Redis server did not start and what to do, from its log."""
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
    last_line = one_line(log.strip().rpartition("\n")[2], 300)
    return f"The local Redis ({server}) did not start: {last_line}"
