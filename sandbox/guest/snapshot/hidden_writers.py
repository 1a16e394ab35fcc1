"""Finds the files that may be mapped by a process which the guest cannot look into.

A process is hidden after it has changed its user, as the workers of nginx do, or has asked for
that, as ssh-agent does. The files are then asked instead of the process. The kernel refuses a lease
on a file that anyone has open for writing, and a mapping keeps its file open. The system's overlay
hides mappings from leases, but there the first write through one moves the file's ctime. In an
overlay on a shared base, the files of the upper layer are asked.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import time

from fumehood.sandbox.guest import event_loop
from fumehood.sandbox.guest.confinement import procs, system
from fumehood.sandbox.guest.snapshot import index
from fumehood.sandbox.guest.snapshot.index import Index
from fumehood.sandbox.guest.snapshot.open_files import OpenFile

# The time at which a process started is known only to about this many seconds.
_START_SLACK_SECONDS = 0.05


class HiddenWriters:
    """Remembers which files the hidden processes may write, until they touch a new page."""

    def __init__(self, file_index: Index) -> None:
        """Look only below the roots of `file_index`."""
        self._index = file_index
        self._faults_by_pid: dict[int, int] = {}
        # Each of these files may be mapped by a hidden process.
        self.files: set[OpenFile] = set()

    def is_outdated(self, pids: list[int]) -> bool:
        """Return whether one of the hidden processes `pids` may write a file not in `files`."""
        return any(self._faults_by_pid.get(pid) != procs.page_faults(pid) for pid in pids)

    def update(self, pids: list[int]) -> None:
        """Bring `files` up to date for the hidden processes `pids`. No process may be running."""
        if not pids:
            self.files = set()
        elif self.is_outdated(pids):
            eldest_age = time.clock_gettime(time.CLOCK_BOOTTIME) - min(map(procs.started_at, pids))
            self.files = self._search(since=time.time() - eldest_age - _START_SLACK_SECONDS)
        self._faults_by_pid = {pid: procs.page_faults(pid) for pid in pids}

    def _search(self, since: float) -> set[OpenFile]:
        """Return the files that are open for writing, and the system's that changed `since`."""
        found = set()
        layers = self._index.layers
        # Each folder has its own path, and the one at which its files can be asked.
        folders = [
            (root, layers[root].upper_path(root) if root in layers else root)
            for root in self._index.roots
        ]
        for folder, asked_folder in folders:  # The list grows as folders are found.
            event_loop.report_progress()
            with contextlib.suppress(OSError):
                for name, info in index.list_folder(asked_folder):
                    path = folder + b"/" + name
                    asked = asked_folder + b"/" + name
                    if path in self._index.skipped:
                        continue
                    if stat.S_ISDIR(info.st_mode):
                        folders.append((path, asked))
                    elif stat.S_ISREG(info.st_mode) and _may_be_mapped(asked, info, since):
                        found.add(OpenFile(path, info.st_ino, is_mapped=True))
        return found


def _may_be_mapped(path: bytes, info: os.stat_result, since: float) -> bool:
    """Return whether a process that started at the time `since` may write a file through mmap."""
    if not info.st_size:
        return False
    if path.startswith(system.ROOT + b"/"):
        return info.st_ctime >= since
    try:
        fd = os.open(path, index.READ_FLAGS)
        try:
            with system.as_owner(info):
                fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        finally:
            os.close(fd)
    except OSError:
        return True
    return False
