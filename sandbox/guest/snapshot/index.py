"""What the guest knows of the files as they were at the last checkpoint."""

from __future__ import annotations

import os
import stat
import struct
import time

from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import FIFO, FILE, FOLDER, META, OWN, SYMLINK

KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: SYMLINK, stat.S_IFIFO: FIFO}

# A file's entry is one bytes object, since there may be a million: its stamp, then its meta, then
# the start of the hash of its content if that is small.
_STAMP = struct.Struct("<Qqq")  # inode, ctime, atime
UNCHANGED, UNREAD = 16, _STAMP.size  # how much of a stamp stays the same while a file is so
_CLOCK_TICK_NS = 20_000_000
_own = [0, 0]  # the user and the group of commands


class Folder:
    """`files` holds all that is not a folder."""

    __slots__ = ("files", "folders", "inode", "meta", "path", "root")

    def __init__(self, path: bytes, root: bytes, inode: int = 0) -> None:
        self.path, self.root, self.inode = path, root, inode
        self.meta = b""
        self.files: dict[bytes, bytes] = {}
        self.folders: dict[bytes, Folder] = {}

    def walk(self) -> list[Folder]:
        """This folder and all below it."""
        found = [self]
        for folder in found:
            found += folder.folders.values()
        return found


class Index:
    """One tree for each folder that is saved."""

    def __init__(self, roots: list[bytes]) -> None:
        _own[:] = os.geteuid(), os.getegid()
        self.roots = {path: Folder(path, path) for path in roots}
        for root in self.roots.values():
            info = os.lstat(root.path)
            root.inode, root.meta = info.st_ino, meta_of(info)
        self.links: dict[tuple[int, int], int] = {}  # the ids of files with several names
        self.skipped: set[bytes] = set()  # paths in the system that are not its own
        self.blocks: set[bytes] = set()  # of large files; the worker has these

    def root_of(self, path: bytes) -> Folder | None:
        path += b"/"
        return next((root for at, root in self.roots.items() if path.startswith(at + b"/")), None)

    def folder(self, path: bytes) -> Folder | None:
        folder = self.root_of(path)
        for name in path[len(folder.path) :].split(b"/")[1:] if folder else ():
            folder = folder and folder.folders.get(name)
        return folder

    def is_larger_than(self, entries: int) -> bool:
        folders = list(self.roots.values())
        for folder in folders:
            entries -= len(folder.files) + 1
            if entries < len(folder.folders):
                return True
            folders += folder.folders.values()
        return False


def meta_of(info: os.stat_result, link: int = 0) -> bytes:
    kind = KINDS[info.st_mode & 0o170000]
    uid, gid = info.st_uid, info.st_gid
    return META.pack(
        kind,
        info.st_mode & 0o7777,
        OWN if uid == _own[0] else uid,
        OWN if gid == _own[1] else gid,
        filestream.clamped(info.st_mtime_ns),
        info.st_size if kind in (FILE, SYMLINK) else 0,
        link,
    )


def stamp(info: os.stat_result) -> bytes:
    return _STAMP.pack(info.st_ino, info.st_ctime_ns, filestream.clamped(info.st_atime_ns))


def cautious_stamp(info: os.stat_result) -> bytes:
    """The file clock is coarse, so a second write within its tick would leave the same times.

    A file that was touched just now gets a stamp that the next scan cannot match.
    """
    now = time.time_ns()
    if now - info.st_ctime_ns < _CLOCK_TICK_NS or 0 <= now - info.st_atime_ns < _CLOCK_TICK_NS:
        return _STAMP.pack(info.st_ino, 0, 0)
    return stamp(info)


def inode_of(entry: bytes) -> int:
    return int(_STAMP.unpack_from(entry)[0])


def has_other_names(entry: bytes) -> bool:
    return bool(META.unpack_from(entry, _STAMP.size)[6])
