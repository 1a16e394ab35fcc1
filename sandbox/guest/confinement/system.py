"""What only a root sandbox has: a writable system, and other users."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import stat
import time
from collections.abc import Iterator

# This is the path of the system in a checkpoint. No other saved folder's path starts with it.
ROOT = b"/."
# The engine mounts these files into each container, and root can write to them.
_ENGINE_FILES = ("/etc/hosts", "/etc/resolv.conf", "/etc/hostname")
# This is the position of the mount point in a line of /proc/self/mountinfo.
_MOUNT_POINT = 4
# `st_blocks` counts units of this many bytes.
_STAT_BLOCK_BYTES = 512
# The system is measured again only after at least one part in this many of its limit was used.
_REMEASURE_DIVISOR = 16
_PASSWD_FIELDS = 7
_GROUP_FIELDS = 4
_PR_SET_DUMPABLE = 4

_libc = ctypes.CDLL(None)


def foreign_paths() -> set[bytes]:
    """Return the paths below `ROOT` that are no part of the system, and are not saved with it.

    They are the mount points, and what the engine makes anew for each container.
    """
    with open("/proc/self/mountinfo", "rb") as file:
        mount_points = [_unescape_octal(line.split()[_MOUNT_POINT]) for line in file]
    return {ROOT + path for path in (*mount_points, b"/.dockerenv") if path != b"/"}


def _unescape_octal(path: bytes) -> bytes:
    """Decode the octal escapes that mountinfo has in a path for spaces and the like."""
    return re.sub(rb"\\(\d{3})", lambda escape: bytes([int(escape[1], 8)]), path)


class SystemGrowth:
    """Watches the container's own layer grow, since on most engines Docker has no quota for it."""

    def __init__(self, limit: int) -> None:
        """Begin to watch the system, which may grow by `limit` bytes from now on."""
        self._limit = limit
        self._started_ns = time.time_ns()
        self._skipped = foreign_paths()
        # This is the most that was free on the engine's disk since the system was last measured.
        self._most_free = engine_free_bytes()
        # The system is measured again once free space has fallen by more than this.
        self._allowed_fall = limit
        self._engine_files_at_start = _engine_file_stats()

    def has_passed_limit(self) -> bool:
        """Return whether the system has just grown past its limit.

        Measuring it is slow, so that is done only when the engine's free space hints at growth.
        """
        free = engine_free_bytes()
        self._most_free = max(self._most_free, free)
        if self._most_free - free <= self._allowed_fall:
            return False
        grown = self._measure_growth()
        self._most_free = free
        self._allowed_fall = max(self._limit - grown, self._limit // _REMEASURE_DIVISOR)
        return grown > self._limit

    def _measure_growth(self) -> int:
        """Walk the system, and return the bytes in the files changed since the container began."""
        grown = sum(size for _, size in _engine_file_stats())
        folders = [ROOT]
        while folders:
            with contextlib.suppress(OSError):
                for entry in os.scandir(folders.pop()):
                    if entry.path in self._skipped:
                        continue
                    info = entry.stat(follow_symlinks=False)
                    if info.st_ctime_ns >= self._started_ns:
                        grown += info.st_blocks * _STAT_BLOCK_BYTES
                    if stat.S_ISDIR(info.st_mode):
                        folders.append(entry.path)
        return grown

    @property
    def has_edited_engine_files(self) -> bool:
        """Return whether a file that the engine mounts, such as /etc/hosts, has been changed."""
        return _engine_file_stats() != self._engine_files_at_start


def engine_free_bytes() -> int:
    """Return how many bytes are free on the disk that the engine's containers are on."""
    space = os.statvfs("/")
    return space.f_bfree * space.f_frsize


def _engine_file_stats() -> list[tuple[int, int]]:
    """Return the mtime and the bytes on disk of /etc/hosts and the engine's other mounted files."""
    infos = [os.stat(path) for path in _ENGINE_FILES if os.path.exists(path)]
    return [(info.st_mtime_ns, info.st_blocks * _STAT_BLOCK_BYTES) for info in infos]


@contextlib.contextmanager
def as_owner_of(pid: int) -> Iterator[None]:
    """Access files as the user of the process `pid` for a block, if the guest is root.

    Root here has no right to look into another user's process, but it may pass for that user.
    """
    info = None
    if os.getuid() == 0:
        with contextlib.suppress(OSError):
            info = os.stat(f"/proc/{pid}")
    if info is None or info.st_uid == 0:
        yield
        return
    _libc.setfsgid(info.st_gid)
    _libc.setfsuid(info.st_uid)
    try:
        yield
    finally:
        _libc.setfsuid(0)
        _libc.setfsgid(0)
        # A change of user resets this flag, and the guest must stay undumpable.
        _libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def switch_user(user: str) -> dict[str, str]:
    """Make this process run as `user`, a name or a uid, and return that user's variables.

    They are USER, LOGNAME and, except for root, HOME. Raises `LookupError` for an unknown name.
    """
    name, uid, gid, home = _look_up_user(user)
    groups = []
    for _, _, group_id, members in _read_account_file("/etc/group", _GROUP_FIELDS):
        if name in members.split(","):
            groups.append(int(group_id))
    os.setgroups(groups)
    os.setgid(int(gid))
    os.setuid(int(uid))
    variables = {"USER": name, "LOGNAME": name}
    if int(uid) != 0:
        variables["HOME"] = home
    return variables


def _look_up_user(user: str) -> tuple[str, str, str, str]:
    """Return the name, uid, gid and home of `user`, which is a name or a uid.

    A uid need not be in /etc/passwd. Raises `LookupError` for a name that is not there.
    """
    for name, _, uid, gid, _, home, _ in _read_account_file("/etc/passwd", _PASSWD_FIELDS):
        if user in (name, uid):
            return name, uid, gid, home
    if not user.isdigit():
        raise LookupError(f"there is no user {user}")
    return user, user, user, "/"


def _read_account_file(path: str, field_count: int) -> list[list[str]]:
    """Return the rows of a file like /etc/passwd that have `field_count` fields, if it exists."""
    with contextlib.suppress(FileNotFoundError), open(path, errors="replace") as file:
        rows = [line.rstrip("\n").split(":") for line in file]
        return [row for row in rows if len(row) == field_count]
    return []
