"""Keeps a root sandbox's system within its `disk`, since on most engines Docker has no quota."""

from __future__ import annotations

import contextlib
import os
import stat
import time

from fumehood.sandbox.guest.confinement import procs, system

# The engine mounts these files into each container, and root can write to them.
_ENGINE_FILES = ("/etc/hosts", "/etc/resolv.conf", "/etc/hostname")
# `st_blocks` counts units of this many bytes.
_STAT_BLOCK_BYTES = 512
# The system is measured again only after at least one part in this many of its limit was used.
_REMEASURE_DIVISOR = 16
# A system that was restored above its limit may grow by this much, so that it can be cleaned up.
_ROOM_TO_CLEAN_UP = 1 << 20


class SystemGrowth:
    """Watches the container's own layer grow.

    Measuring the layer is slow, so that is done only on a hint. One hint is that the engine's free
    space has fallen, which stops a runaway writer. Another sandbox can hide that by freeing space,
    so the other hint is how much the saves have found, which is known before any commit.
    """

    def __init__(self, limit: int) -> None:
        """Begin to watch the system, which may grow by `limit` bytes from now on."""
        self._limit = limit
        self._started_ns = time.time_ns()
        self._skipped = system.foreign_paths()
        # This is the most that was free on the engine's disk since the system was last measured.
        self._most_free = system.engine_free_bytes()
        # Saves and restores have moved this many bytes of the system since it was last measured.
        self._moved_bytes = 0
        # The system is measured again once either hint is larger than this.
        self._room = limit
        self._engine_files_at_start = _engine_file_stats()

    def count_saved(self, size: int) -> None:
        """Take note that a save has found `size` bytes of new or changed system files."""
        self._moved_bytes += size

    def count_restored(self, size: int) -> None:
        """Take note of a restore. If it has passed the limit, what it wrote is the new limit."""
        self._moved_bytes += size
        if self._moved_bytes > self._room:
            grown = self._measure_growth()
            if grown > self._limit:
                self._limit = grown + _ROOM_TO_CLEAN_UP
            self._start_counting_from(grown)

    def has_passed_limit(self, with_deleted_files: bool = False) -> bool:
        """Return whether the system has just grown past its limit.

        With `with_deleted_files`, the size of the files that are deleted but open is a hint too.
        """
        free = system.engine_free_bytes()
        self._most_free = max(self._most_free, free)
        written = self._moved_bytes + (self._deleted_bytes() if with_deleted_files else 0)
        if max(self._most_free - free, written) <= self._room:
            return False
        grown = self._measure_growth()
        self._start_counting_from(grown)
        return grown + self._deleted_bytes() > self._limit

    def _start_counting_from(self, grown: int) -> None:
        """Reset both hints, now that the system is known to have grown by `grown` bytes."""
        self._most_free = system.engine_free_bytes()
        self._moved_bytes = 0
        self._room = max(self._limit - grown, self._limit // _REMEASURE_DIVISOR)

    def _measure_growth(self) -> int:
        """Walk the system, and return the bytes in the files changed since the container began."""
        sizes_by_inode = {}
        folders = [system.ROOT]
        while folders:
            with contextlib.suppress(OSError):
                for entry in os.scandir(folders.pop()):
                    if entry.path in self._skipped:
                        continue
                    info = entry.stat(follow_symlinks=False)
                    if info.st_ctime_ns >= self._started_ns:
                        sizes_by_inode[info.st_dev, info.st_ino] = bytes_on_disk(info)
                    if stat.S_ISDIR(info.st_mode):
                        folders.append(entry.path)
        return sum(sizes_by_inode.values()) + sum(size for _, size in _engine_file_stats())

    def _deleted_bytes(self) -> int:
        """Return the size of the system's files that have no name, but that a process has open."""
        sizes_by_inode = {}
        for pid in procs.all_pids():
            with contextlib.suppress(OSError), system.as_owner_of(pid):
                for entry in os.scandir(f"/proc/{pid}/fd"):
                    with contextlib.suppress(OSError):
                        info = entry.stat()
                        if not info.st_nlink and self._is_in_system(entry.path):
                            sizes_by_inode[info.st_dev, info.st_ino] = bytes_on_disk(info)
        return sum(sizes_by_inode.values())

    def _is_in_system(self, descriptor_link: str) -> bool:
        """Return whether the file behind a link of /proc/PID/fd is on the system's own mount."""
        return os.statvfs(descriptor_link).f_fsid == os.statvfs("/").f_fsid

    @property
    def has_edited_engine_files(self) -> bool:
        """Return whether a file that the engine mounts, such as /etc/hosts, has been changed."""
        return _engine_file_stats() != self._engine_files_at_start


def bytes_on_disk(info: os.stat_result) -> int:
    """Return how much room a file takes, which leaves out its holes."""
    return info.st_blocks * _STAT_BLOCK_BYTES


def _engine_file_stats() -> list[tuple[int, int]]:
    """Return the mtime and the bytes on disk of /etc/hosts and the engine's other mounted files."""
    infos = [os.stat(path) for path in _ENGINE_FILES if os.path.exists(path)]
    return [(info.st_mtime_ns, bytes_on_disk(info)) for info in infos]
