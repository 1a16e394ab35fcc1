"""Files that processes hold in a way that lets them change with no event and no new time."""

from __future__ import annotations

import contextlib
import os
import stat
from typing import NamedTuple

from fumehood.sandbox.guest.confinement import procs, system


class Held(NamedTuple):
    """A file that is open for writing, or in a shared mapping."""

    path: bytes
    inode: int
    is_mapped: bool  # if not, mapping it would at least show as an access


def by_processes(pids: list[int]) -> set[Held]:
    held = set()
    for pid in pids:
        with system.as_owner_of(pid):
            held |= by_descriptors(pid, descriptors(pid))
            maps = procs.proc_file(pid, "maps")
        for line in maps.split(b"\n"):
            if b"s " in line and len(row := line.split(None, 5)) == 6 and row[1].endswith(b"s"):
                held.add(Held(row[5], int(row[4]), True))
    return held


def descriptors(pid: int) -> set[str]:
    try:
        return set(os.listdir(f"/proc/{pid}/fd"))
    except OSError:
        return set()


def by_descriptors(pid: int, numbers: set[str]) -> set[Held]:
    held = set()
    for number in numbers:
        link = f"/proc/{pid}/fd/{number}".encode()
        with contextlib.suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR:  # the link's mode is the descriptor's
                info = os.stat(link)
                if stat.S_ISREG(info.st_mode) and info.st_nlink:
                    held.add(Held(os.readlink(link), info.st_ino, False))
    return held
