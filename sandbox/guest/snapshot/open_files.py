"""Files that processes have open in a way that lets them change with no event and no new time."""

from __future__ import annotations

import contextlib
import os
import stat
from typing import NamedTuple

from fumehood.sandbox.guest.confinement import procs, system

# A line of /proc/PID/maps has an address, permissions, an offset, a device, an inode and a path.
_MAPS_FIELDS = 6


class OpenFile(NamedTuple):
    """A file that is open for writing, or in a shared mapping."""

    path: bytes
    inode: int
    # If the file is not mapped yet, mapping it would at least move its time of access.
    is_mapped: bool


def of_processes(pids: list[int]) -> set[OpenFile]:
    """Return the files that the processes `pids` have open for writing, or in a shared mapping."""
    found = set()
    for pid in pids:
        with system.as_owner_of(pid):
            found |= of_descriptors(pid, descriptors_of(pid))
            maps = procs.read_proc_file(pid, "maps")
        found |= _shared_mappings(maps)
    return found


def _shared_mappings(maps: bytes) -> set[OpenFile]:
    """Return the files that are mapped as shared, given the content of a /proc/PID/maps."""
    found = set()
    for line in maps.split(b"\n"):
        # A shared mapping's permissions end in "s". This quick test spares splitting most lines.
        if b"s " not in line:
            continue
        fields = line.split(None, _MAPS_FIELDS - 1)
        if len(fields) == _MAPS_FIELDS:
            _, permissions, _, _, inode, path = fields
            if permissions.endswith(b"s"):
                found.add(OpenFile(path, int(inode), is_mapped=True))
    return found


def descriptors_of(pid: int) -> set[str]:
    """Return the numbers of a process's descriptors as text, or none if they cannot be listed."""
    try:
        return set(os.listdir(f"/proc/{pid}/fd"))
    except OSError:
        return set()


def of_descriptors(pid: int, numbers: set[str]) -> set[OpenFile]:
    """Return the regular files that a process can write to by the descriptors `numbers`.

    A file that has been deleted is left out.
    """
    found = set()
    for number in numbers:
        link = f"/proc/{pid}/fd/{number}".encode()
        with contextlib.suppress(OSError):
            # The link's mode shows how the descriptor was opened.
            if os.lstat(link).st_mode & stat.S_IWUSR:
                info = os.stat(link)
                if stat.S_ISREG(info.st_mode) and info.st_nlink:
                    found.add(OpenFile(os.readlink(link), info.st_ino, is_mapped=False))
    return found
