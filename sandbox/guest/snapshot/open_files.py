"""Files that processes have open in a way that lets them change with no event and no new time."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from typing import NamedTuple

from fumehood.sandbox.guest import places
from fumehood.sandbox.guest.confinement import procs, system

# A line of /proc/PID/maps has an address, permissions, an offset, a device, an inode and a path.
_MAPS_FIELDS = 6


class OpenFile(NamedTuple):
    """A file that is open for writing, or in a shared mapping that can be written."""

    path: bytes
    inode: int
    # The file may have been written without any sign. If not, mapping it would at least have
    # moved its time of access.
    is_mapped: bool


class Inspection(NamedTuple):
    """What a look into some processes has found."""

    files: set[OpenFile]
    # These processes do not let the guest look, as after a change of user.
    hidden_pids: list[int]


def inspect(pids: list[int]) -> Inspection:
    """Return the files that the processes `pids` can write to, as far as they let that be seen."""
    found = Inspection(set(), [])
    for pid in pids:
        with system.as_owner_of(pid):
            for thread in (pid, *procs.threads_of(pid)):
                # A process whose first thread has ended shows its memory only under the others.
                if maps := procs.read_proc_file(thread, "maps"):
                    found.files.update(of_descriptors(thread, descriptors_of(thread)))
                    found.files.update(_writable_mappings(thread, maps))
                    break
            else:
                if _has_memory(pid):
                    found.hidden_pids.append(pid)
    return found


def _has_memory(pid: int) -> bool:
    """Return whether a process has any memory, which one that is ending has not."""
    return procs.read_proc_file(pid, "statm")[:1] not in (b"", b"0")


def _writable_mappings(pid: int, maps: bytes) -> set[OpenFile]:
    """Return the files that a process can write through shared mappings, given its `maps`."""
    found = set()
    for line in maps.split(b"\n"):
        # A shared mapping's permissions end in "s". This quick test spares splitting most lines.
        if b"s " not in line:
            continue
        fields = line.split(None, _MAPS_FIELDS - 1)
        if len(fields) == _MAPS_FIELDS:
            addresses, permissions, _, _, inode, path = fields
            if permissions.endswith(b"s") and (b"w" in permissions or _may_write(pid, addresses)):
                found.add(OpenFile(path.replace(b"\\012", b"\n"), int(inode), is_mapped=True))
    return found


def _may_write(pid: int, addresses: bytes) -> bool:
    """Return whether a read-only mapping could be made writable, as its file was opened so."""
    start, end = (int(address, 16) for address in addresses.split(b"-"))
    try:
        return bool(os.lstat(f"/proc/{pid}/map_files/{start:x}-{end:x}").st_mode & stat.S_IWUSR)
    except OSError:
        return True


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
            access = os.lstat(link).st_mode
            if access & stat.S_IWUSR:
                info = os.stat(link)
                if stat.S_ISREG(info.st_mode) and info.st_nlink:
                    can_be_mapped = bool(access & stat.S_IRUSR)
                    is_unseen = can_be_mapped and not _moves_atime(pid, number)
                    found.add(OpenFile(os.readlink(link), info.st_ino, is_mapped=is_unseen))
    return found


def _moves_atime(pid: int, number: str) -> bool:
    """Return whether mapping a process's descriptor would move its file's time of access."""
    if not places.trusts_atime:
        return False
    flags = re.search(rb"flags:\s+(\d+)", procs.read_proc_file(pid, f"fdinfo/{number}"))
    return flags is not None and not int(flags[1], 8) & os.O_NOATIME
