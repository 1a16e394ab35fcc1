"""Extended attributes and ACLs, which no checkpoint holds."""

from __future__ import annotations

import os
import stat
import struct

_ACCESS_ACL = "system.posix_acl_access"
# The engine gives a file its other attributes again by itself, such as an SELinux label.
_LOST_PREFIXES = ("user.", "system.posix_acl_", "security.capability")
# After a version of four bytes, an ACL has entries of a tag, permissions and an id.
_ACL_HEADER_BYTES = 4
_ACL_ENTRY = struct.Struct("<HHI")
_NAMED_USER = 0x02
_OWNING_GROUP = 0x04
_NAMED_GROUP = 0x08


def names_of(path: bytes) -> list[str]:
    """Return the names of a file's or folder's attributes that a new container would lack."""
    try:
        names = os.listxattr(path, follow_symlinks=False)
    except OSError:
        return []
    return [name for name in names if name.startswith(_LOST_PREFIXES)]


def mode_without_acl(path: bytes, info: os.stat_result, names: list[str]) -> int:
    """Return a mode that gives nobody more than the file's mode and ACL give together.

    `names` are the file's attributes. With an ACL, the group's bits are only an upper bound.
    """
    mode = stat.S_IMODE(info.st_mode)
    if _ACCESS_ACL not in names:
        return mode
    mask = mode >> 3 & 7
    group = mask
    others = mode & 7
    acl = os.getxattr(path, _ACCESS_ACL, follow_symlinks=False)
    for tag, permissions, _ in _ACL_ENTRY.iter_unpack(acl[_ACL_HEADER_BYTES:]):
        if tag in (_OWNING_GROUP, _NAMED_USER):
            group &= permissions
        if tag in (_NAMED_USER, _NAMED_GROUP):
            others &= permissions & mask
    return mode & ~0o77 | group << 3 | others
