"""What only a root sandbox has: a writable system, and other users."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator

# This is the path of the system in a checkpoint. No other saved folder's path starts with it.
ROOT = b"/."
# This is the position of the mount point in a line of /proc/self/mountinfo.
_MOUNT_POINT = 4
_ENGINES_FILES = (b"/.dockerenv", b"/etc/hosts", b"/etc/resolv.conf")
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
    return {ROOT + path for path in (*mount_points, *_ENGINES_FILES) if path != b"/"}


def _unescape_octal(path: bytes) -> bytes:
    """Decode the octal escapes that mountinfo has in a path for spaces and the like."""
    return re.sub(rb"\\(\d{3})", lambda escape: bytes([int(escape[1], 8)]), path)


def engine_free_bytes() -> int:
    """Return how many bytes are free on the disk that the engine's containers are on."""
    space = os.statvfs("/")
    return space.f_bfree * space.f_frsize


def as_owner_of(pid: int) -> contextlib.AbstractContextManager[None]:
    """Return a context manager in which the guest, if root, passes for the user of a process.

    Root here has no right to look into another user's process, but it may pass for that user.
    """
    if os.getuid() == 0:
        with contextlib.suppress(OSError):
            return as_owner(os.stat(f"/proc/{pid}"))
    return contextlib.nullcontext()


@contextlib.contextmanager
def as_owner(info: os.stat_result) -> Iterator[None]:
    """Pass for the owner of the file with this status for a block, if the guest is root."""
    if os.getuid() != 0 or (info.st_uid, info.st_gid) == (0, 0):
        yield
        return
    # Tracing goes by the real ids, and access to files by the file system's.
    os.setresgid(info.st_gid, 0, 0)
    os.setresuid(info.st_uid, 0, 0)
    _libc.setfsgid(info.st_gid)
    _libc.setfsuid(info.st_uid)
    try:
        yield
    finally:
        # This comes first, since only `setfsuid` itself gives root its rights over files back.
        _libc.setfsuid(0)
        _libc.setfsgid(0)
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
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
