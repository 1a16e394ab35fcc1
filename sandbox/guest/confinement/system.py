"""What only a root sandbox has: a writable system, and other users."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import stat
import time
from collections.abc import Iterator

ROOT = b"/."  # the name of the system in a checkpoint; no other saved folder's path starts with it
_FROM_ENGINE = ("/etc/hosts", "/etc/resolv.conf", "/etc/hostname")  # mounted, and writable

_libc = ctypes.CDLL(None)


def not_its_own() -> set[bytes]:
    """Mounts, and what the engine makes anew for each container."""
    with open("/proc/self/mountinfo", "rb") as file:
        points = [line.split()[4] for line in file]
    plain = (re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), p) for p in points)
    return {ROOT + path for path in (*plain, b"/.dockerenv") if path != b"/"}


class Growth:
    """Docker has no quota for a container's own layer on most engines, so this watches it."""

    def __init__(self, disk: int) -> None:
        self._disk, self._began, self._skipped = disk, time.time_ns(), not_its_own()
        self._free, self._unchecked = engine_space(), disk
        self._engine_files = _engine_files()

    def check(self) -> bool:
        """Whether the system has just grown past the disk. Free space is only a hint of that."""
        self._free = max(self._free, free := engine_space())
        if self._free - free <= self._unchecked:
            return False
        used = self._used()
        self._free, self._unchecked = free, max(self._disk - used, self._disk // 16)
        return used > self._disk

    def _used(self) -> int:
        used, folders = sum(size for _, size in _engine_files()), [ROOT]
        while folders:
            with contextlib.suppress(OSError):
                for entry in os.scandir(folders.pop()):
                    if entry.path not in self._skipped:
                        info = entry.stat(follow_symlinks=False)
                        used += info.st_blocks * 512 * (info.st_ctime_ns >= self._began)
                        folders += [entry.path] * stat.S_ISDIR(info.st_mode)
        return used

    @property
    def has_edited_engine_files(self) -> bool:
        return _engine_files() != self._engine_files


def engine_space() -> int:
    """What is free on the disk that holds the engine's containers."""
    space = os.statvfs("/")
    return space.f_bfree * space.f_frsize


def _engine_files() -> list[tuple[int, int]]:
    infos = [os.stat(path) for path in _FROM_ENGINE if os.path.exists(path)]
    return [(info.st_mtime_ns, info.st_blocks * 512) for info in infos]


@contextlib.contextmanager
def as_owner_of(pid: int) -> Iterator[None]:
    """Root here has no right to look into another user's process, but it may pass for that user."""
    try:
        info = None if os.getuid() else os.stat(f"/proc/{pid}")
    except OSError:
        info = None
    if not info or not info.st_uid:
        yield
        return
    _libc.setfsgid(info.st_gid)
    _libc.setfsuid(info.st_uid)
    try:
        yield
    finally:
        _libc.setfsuid(0)
        _libc.setfsgid(0)
        _libc.prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE, which a change of user resets


def become(user: str) -> dict[str, str]:
    """Take on a user by name or number, and return its variables. Raises `LookupError`."""
    row = next((r for r in _rows("/etc/passwd", 7) if user in (r[0], r[2])), None)
    if not row and not user.isdigit():
        raise LookupError(f"there is no user {user}")
    name, _, uid, gid, _, home, _ = row or (user, "", user, user, "", "/", "")
    os.setgroups([int(r[2]) for r in _rows("/etc/group", 4) if name in r[3].split(",")])
    os.setgid(int(gid))
    os.setuid(int(uid))
    return {"USER": name, "LOGNAME": name, **({"HOME": home} if int(uid) else {})}


def _rows(path: str, fields: int) -> list[list[str]]:
    with contextlib.suppress(FileNotFoundError), open(path, errors="replace") as file:
        return [row for line in file if len(row := line.rstrip("\n").split(":")) == fields]
    return []
