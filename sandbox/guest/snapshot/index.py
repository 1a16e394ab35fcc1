"""What the guest knows of the files as they were at the last checkpoint.

A file's entry is one bytes object, since there may be a million. It has three parts:

    stamp   the inode, ctime and atime, which tell whether the file needs to be read again
    meta    the kind, mode, owner, mtime, size and link id, as `filestream.META` packs them
    hash    the start of the SHA-256 of the content, only if that is small

A file that is still a shared base's has its bytes on disk in place of the hash. See layers.py.
"""

from __future__ import annotations

import os
import stat
import struct
import time
from typing import Protocol

from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import FIFO, FILE, FOLDER, META, OWN, SYMLINK

# A checkpoint can contain these types of file. Each maps to the kind of its record.
RECORD_KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: SYMLINK, stat.S_IFIFO: FIFO}
# These masks do what `stat.S_IFMT` and `stat.S_IMODE` do, without a call for each file.
TYPE_BITS = 0o170000
_MODE_BITS = 0o7777

_STAMP = struct.Struct("<Qqq")
STAMP_SIZE = _STAMP.size
# This many bytes of a stamp, its inode and ctime, stay the same while a file is not changed.
UNCHANGED_PREFIX = 16
# This many bytes of a stamp, which is all of it, stay the same while a file is not even read.
UNREAD_PREFIX = STAMP_SIZE
# An entry keeps this many bytes of a hash.
HASH_PREFIX = 16
BASE_BYTES = struct.Struct("<Q")
_SIZE_OF_BASE_ENTRY = STAMP_SIZE + META.size + BASE_BYTES.size
# No file matches this entry.
UNKNOWN_ENTRY = bytes(STAMP_SIZE + META.size)
# The clock that gives files their times moves on at least once in this many nanoseconds.
CLOCK_TICK_NS = 20_000_000

# A file that is opened with these flags is read without a trace in its time of access.
READ_FLAGS = os.O_RDONLY | os.O_NOATIME | os.O_NONBLOCK | os.O_NOFOLLOW

# Commands run as this user and group. Making an `Index` sets them.
_own_uid = 0
_own_gid = 0


class IndexedFolder:
    """A folder of the index. `files` has the entry of everything in it that is not a folder."""

    __slots__ = ("files", "folders", "inode", "meta", "path", "root", "sealed")

    def __init__(self, path: bytes, root: bytes, inode: int = 0) -> None:
        """Make an empty folder at the absolute `path`, which is in the saved folder `root`."""
        self.path = path
        self.root = root
        self.inode = inode
        self.meta = b""
        self.files: dict[bytes, bytes] = {}
        self.folders: dict[bytes, IndexedFolder] = {}
        # A folder that is still a shared base's has no `files`, but the bytes and the number of its
        # entries here.
        self.sealed: tuple[int, int] | None = None

    def walk(self) -> list[IndexedFolder]:
        """Return this folder and every folder below it, parents first."""
        found = [self]
        for folder in found:
            found += folder.folders.values()
        return found

    def walk_unsealed(self) -> list[IndexedFolder]:
        """Return this folder and those below it whose files are indexed, parents first."""
        found = [self]
        for folder in found:
            found += [inner for inner in folder.folders.values() if not inner.sealed]
        return found


class RootOverlay(Protocol):
    """What the index's users need of a root that is an overlay. `layers.Layer` provides it."""

    def upper_path(self, path: bytes) -> bytes:
        """Return where the upper layer has, or would have, what is at `path` in the root."""

    def has_changed(self, path: bytes) -> bool:
        """Return whether what is at `path` has been copied up, replaced or removed."""

    def unseal(self, folder: IndexedFolder) -> None:
        """Index the files that a sealed folder has in the base."""

    def unseal_down_to(self, path: bytes) -> None:
        """Unseal each folder that the index has on the way from the root to `path`."""

    def is_over_quota(self) -> bool:
        """Return whether a copy of the root would not fit its quota."""


class Index:
    """The files of the last checkpoint, as one tree for each root, which is a saved folder."""

    def __init__(self, roots: list[bytes]) -> None:
        """Start with an empty tree for each of the paths `roots`."""
        global _own_uid, _own_gid
        _own_uid = os.geteuid()
        _own_gid = os.getegid()
        self.roots = {path: IndexedFolder(path, path) for path in roots}
        for root in self.roots.values():
            info = os.lstat(root.path)
            root.inode = info.st_ino
            root.meta = meta_of(info)
        # Each root that is an overlay on a shared base has its layer here, by its path.
        self.layers: dict[bytes, RootOverlay] = {}
        # Each file with several names has a link id, kept here by device and inode.
        self.link_ids: dict[tuple[int, int], int] = {}
        # These paths are below the system's root but no part of the system, such as mounts.
        self.skipped: set[bytes] = set()
        # These are the hashes of the blocks of large files that the worker has.
        self.known_blocks: set[bytes] = set()
        # These are the paths of sockets and other special files, which no checkpoint contains.
        self.sockets: set[bytes] = set()
        # A save has met an extended attribute or an ACL, which no checkpoint contains either.
        self.has_attributes = False
        # Saves and restores have moved this many bytes of the system since it was last asked.
        self.moved_system_bytes = 0

    def take_moved_system_bytes(self) -> int:
        """Return how many bytes of the system were saved or restored since the last such call."""
        moved = self.moved_system_bytes
        self.moved_system_bytes = 0
        return moved

    def link_id_of(self, info: os.stat_result) -> int:
        """Return the random odd id that all of a file's hard links share, or 0 if it has one."""
        if info.st_nlink == 1:
            return 0
        new_id = int.from_bytes(os.urandom(8), "big") | 1
        return self.link_ids.setdefault((info.st_dev, info.st_ino), new_id)

    def root_of(self, path: bytes) -> IndexedFolder | None:
        """Return the root that is or contains `path`, or None if the path is not saved."""
        path += b"/"
        for root_path, root in self.roots.items():
            if path.startswith(root_path + b"/"):
                return root
        return None

    def find_folder(self, path: bytes) -> IndexedFolder | None:
        """Return the folder at the absolute `path`, or None if the index has none there."""
        folder = self.root_of(path)
        if folder is None:
            return None
        below_root = path[len(folder.path) :]
        for name in below_root.split(b"/")[1:]:
            folder = folder.folders.get(name)
            if folder is None:
                return None
        return folder

    def is_larger_than(self, limit: int) -> bool:
        """Return whether the index has more than `limit` files and folders, counting no further.

        What is in a sealed folder does not count.
        """
        room = limit
        folders = list(self.roots.values())
        for folder in folders:
            room -= len(folder.files) + 1
            if folder.sealed:
                continue
            if room < len(folder.folders):
                return True
            folders += folder.folders.values()
        return False


def meta_of(info: os.stat_result, link_id: int = 0, mode: int | None = None) -> bytes:
    """Pack a file's status as a `filestream.META`. `link_id` is 0 for a file with one name.

    `mode` replaces the file's own.
    """
    kind = RECORD_KINDS[info.st_mode & TYPE_BITS]
    uid = info.st_uid
    gid = info.st_gid
    return META.pack(
        kind,
        info.st_mode & _MODE_BITS if mode is None else mode,
        OWN if uid == _own_uid else uid,
        OWN if gid == _own_gid else gid,
        filestream.clamped(info.st_mtime_ns),
        info.st_size if kind in (FILE, SYMLINK) else 0,
        link_id,
    )


def stamp(info: os.stat_result) -> bytes:
    """Pack a file's inode, ctime and atime, which are the start of its entry in the index."""
    return _STAMP.pack(info.st_ino, info.st_ctime_ns, filestream.clamped(info.st_atime_ns))


def cautious_stamp(info: os.stat_result) -> bytes:
    """Return a file's stamp, or if it was touched just now, one that the next scan cannot match.

    The file clock is coarse, so a second write within its tick would leave the same times.
    """
    now = time.time_ns()
    if now - info.st_ctime_ns < CLOCK_TICK_NS or 0 <= now - info.st_atime_ns < CLOCK_TICK_NS:
        return _STAMP.pack(info.st_ino, 0, 0)
    return stamp(info)


def inode_of(entry: bytes) -> int:
    """Return the inode in a file's index entry."""
    inode, _, _ = _STAMP.unpack_from(entry)
    return int(inode)


def has_other_names(entry: bytes) -> bool:
    """Return whether a file's index entry says that the file has several hard links."""
    *_, link_id = META.unpack_from(entry, STAMP_SIZE)
    return bool(link_id)


def is_in_base(entry: bytes) -> bool:
    """Return whether a file's index entry says that the file is still a shared base's."""
    return len(entry) == _SIZE_OF_BASE_ENTRY


def bytes_in_base(entry: bytes) -> int:
    """Return how much room a file takes in a shared base, which is 0 if it is not there."""
    return BASE_BYTES.unpack(entry[-BASE_BYTES.size :])[0] if is_in_base(entry) else 0


def size_of(entry: bytes) -> int:
    """Return the size in a file's index entry."""
    *_, size, _ = META.unpack_from(entry, STAMP_SIZE)
    return int(size)


def sha256(data: bytes) -> bytes:
    """Return the SHA-256 digest of `data`."""
    # The import is here, as it costs 4 ms and 1 MiB that an empty sandbox can do without.
    import hashlib

    return hashlib.sha256(data).digest()


def list_folder(path: bytes) -> list[tuple[bytes, os.stat_result]]:
    """Return the name and status of each entry of a folder, and leave its time of access alone.

    Entries are reached by way of a descriptor, as a whole path may be too long for the kernel.
    """
    fd = os.open(path, READ_FLAGS | os.O_DIRECTORY)
    try:
        # The guest runs in Python's UTF-8 mode, so this does what `os.fsencode` does, but faster.
        names = [name.encode("utf-8", "surrogateescape") for name in os.listdir(fd)]
        return [(name, os.lstat(name, dir_fd=fd)) for name in names]
    finally:
        os.close(fd)
