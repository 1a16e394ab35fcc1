"""The checkpoint format, and how a chain of deltas is unpacked. Only the guest reads it.

A delta is a 4-byte length and a JSON header, then the content of each "file" entry in order:

    {"version": 1, "shell": [directory, definitions], "gone": [path, ...],
     "entries": [[path, kind, mode, mtime_ns, detail], ...]}

`detail` is the size of a file, the target of a symlink, or the earlier path of a hardlink; a dir
and a fifo have none. Content is a list of extents (offset, length, bytes) that ends with length 0,
so holes cost nothing.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from fumehood.sandbox.guest import wire

VERSION = 1
LENGTH = struct.Struct(">I")
EXTENT = struct.Struct(">QI")
ROOTS = (wire.WORKSPACE, wire.HOME, "/tmp")


def extents(fd: int) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while True:
        try:
            offset = os.lseek(fd, offset, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, offset, os.SEEK_HOLE)
        while offset < end:
            data = os.pread(fd, min(end - offset, wire.CHUNK), offset)
            if not data:
                return
            yield offset, data
            offset += len(data)


class Unpacker:
    """Makes the files of one delta after another."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._folders: dict[str, tuple[int, int]] = {}
        self.shell: list[str] = []
        self.known: dict[str, tuple[int, int]] = {}  # path: the delta that wrote it, its checksum
        self.gone: dict[str, int] = {}

    def unpack(self, level: int) -> None:
        header = json.loads(self._read(LENGTH.unpack(self._read(LENGTH.size))[0]))
        if header["version"] != VERSION:
            raise ValueError(f"its format version {header['version']} needs a newer fumehood")
        self.shell = header["shell"]
        # All removals come first, children before parents, or a nearly full disk would overflow.
        replaced = [
            p for p, kind, *_ in header["entries"] if kind != "dir" or p not in self._folders
        ]
        for path in sorted({*header["gone"], *replaced}, reverse=True):
            if self.known.pop(path, None) and path not in ROOTS:
                (os.rmdir if self._folders.pop(path, None) else os.unlink)(path)
        self.gone.update(dict.fromkeys(header["gone"], level))
        for entry in header["entries"]:
            self.known[entry[0]] = (level, self._create(*entry))
            self.gone.pop(entry[0], None)

    def _create(self, path: str, kind: str, mode: int, mtime: int, detail: Any) -> int:
        checksum = 0
        if kind == "dir":
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, 0o700)
            self._folders[path] = (mode, mtime)
            return 0
        if kind == "hardlink":
            os.link(detail, path)
            return self.known[detail][1]
        if kind == "symlink":
            os.symlink(detail, path)
        elif kind == "fifo":
            os.mkfifo(path)
        else:
            checksum = self._fill(path, detail)
        if kind != "symlink":
            os.chmod(path, mode)
        os.utime(path, ns=(mtime, mtime), follow_symlinks=False)
        return checksum

    def _fill(self, path: str, size: int) -> int:
        checksum = 0
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            while (extent := EXTENT.unpack(self._read(EXTENT.size)))[1]:
                data = self._read(extent[1])
                if os.pwrite(fd, data, extent[0]) < len(data):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
                checksum = zlib.crc32(data, checksum)
            os.ftruncate(fd, size)
        finally:
            os.close(fd)
        return checksum

    def finish(self) -> None:
        """Folders get their modes last, as one without permissions could not be filled."""
        for path, (mode, mtime) in sorted(self._folders.items(), reverse=True):
            os.utime(path, ns=(mtime, mtime))
            os.chmod(path, mode)
