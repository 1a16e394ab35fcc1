"""Adds the members of a tar archive to a stored tree."""

import os
import tarfile
from collections.abc import Callable

from fumehood.sandbox.checkpoints.builder import Builder
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK_SIZE, META, OWN

# The record kind for each type of member that has no content.
_KINDS = {
    tarfile.DIRTYPE: filestream.FOLDER,
    tarfile.SYMTYPE: filestream.SYMLINK,
    tarfile.FIFOTYPE: filestream.FIFO,
}
_ALL_MODE_BITS = 0o7777
_WITHOUT_SETUID_AND_SETGID = 0o1777
_NANOSECONDS_PER_SECOND = 10**9


def add(
    builder: Builder,
    archive: tarfile.TarFile,
    below: bytes,
    tick: Callable[[], None] = lambda: None,
    keeps_owners: bool = False,
) -> None:
    """Add the archive's members to `builder`, inside the folder at the absolute path `below`.

    Hard links become copies, and devices are left out. `tick` is called before each member, to
    report progress. Unless `keeps_owners` is set, the sandbox's own user owns everything, and
    setuid and setgid bits are dropped. Raises `ValueError` for a member that `builder` refuses.
    """
    for member in archive:
        tick()
        path = below + b"/" + os.fsencode(member.name)
        target = os.fsencode(member.linkname)
        if member.islnk():
            builder.copy(path, below + b"/" + target)
            continue
        kind = filestream.FILE if member.isreg() else _KINDS.get(member.type)
        if not kind:
            continue
        builder.add(_member_meta(member, kind, target, keeps_owners), path, target)
        file = archive.extractfile(member) if member.isreg() else None
        if file:
            for offset in range(0, member.size, BLOCK_SIZE):
                builder.add(filestream.block_meta(offset), b"", file.read(BLOCK_SIZE))


def _member_meta(member: tarfile.TarInfo, kind: int, target: bytes, keeps_owners: bool) -> bytes:
    """Return the packed `filestream` meta for a tar member. `target` is a symlink's target.

    With `keeps_owners`, the member keeps its whole mode and its owner, except that root's ids
    become the sandbox's own. Without, all ids do, and setuid and setgid bits are dropped.
    """
    if keeps_owners:
        mode = member.mode & _ALL_MODE_BITS
        uid = member.uid or OWN
        gid = member.gid or OWN
    else:
        mode = member.mode & _WITHOUT_SETUID_AND_SETGID
        uid = gid = OWN
    mtime = filestream.clamped(int(member.mtime) * _NANOSECONDS_PER_SECOND)
    size = member.size or len(target)
    return META.pack(kind, mode, uid, gid, mtime, size, 0)
