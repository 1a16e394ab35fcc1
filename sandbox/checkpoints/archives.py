"""Turns a tar into a tree."""

import os
import tarfile
from collections.abc import Callable

from fumehood.sandbox.checkpoints.builder import Builder
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK_SIZE, META, OWN

_KINDS = {
    tarfile.DIRTYPE: filestream.FOLDER,
    tarfile.SYMTYPE: filestream.SYMLINK,
    tarfile.FIFOTYPE: filestream.FIFO,
}


def add(
    builder: Builder,
    archive: tarfile.TarFile,
    below: bytes,
    tick: Callable[[], None] = lambda: None,
    keeps_owners: bool = False,
) -> None:
    """Hard links become copies, and devices are left out. Raises as `Builder` does.

    Without `keeps_owners`, all becomes the sandbox's own.
    """
    for member in archive:
        tick()
        path, target = below + b"/" + os.fsencode(member.name), os.fsencode(member.linkname)
        if member.islnk():
            builder.copy(path, below + b"/" + target)
        elif kind := filestream.FILE if member.isreg() else _KINDS.get(member.type):
            mtime, size = int(member.mtime) * 10**9, member.size or len(target)
            mode = member.mode & (0o7777 if keeps_owners else 0o1777)
            uid, gid = (number * keeps_owners or OWN for number in (member.uid, member.gid))
            builder.add(
                META.pack(kind, mode, uid, gid, filestream.clamped(mtime), size, 0), path, target
            )
            file = archive.extractfile(member) if member.isreg() else None
            for offset in range(0, member.size, BLOCK_SIZE) if file else ():
                builder.add(
                    filestream.block_meta(offset), b"", file.read(BLOCK_SIZE) if file else b""
                )
