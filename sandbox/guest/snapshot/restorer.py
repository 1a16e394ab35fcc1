"""Makes the files that the worker sends, and keeps the index in step with them."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterable

from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK_SIZE, META, OWN, Record
from fumehood.sandbox.guest import event_loop, places
from fumehood.sandbox.guest.confinement import call_filter, system
from fumehood.sandbox.guest.confinement.system_growth import bytes_on_disk
from fumehood.sandbox.guest.snapshot import index
from fumehood.sandbox.guest.snapshot.index import IndexedFolder
from fumehood.sandbox.guest.snapshot.tracker import Tracker

_CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_PERMISSION_BITS = 0o777
_SPECIAL_BITS = stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX
# Files get their times from this clock.
_CLOCK_REALTIME_COARSE = 5
# These are positions among the fields of `META`.
_MODE_FIELD = 1
_SIZE_FIELD = 5


class Restorer:
    """One restore, which applies the records of a `filestream` to the disk and to the index."""

    def __init__(self, tracker: Tracker) -> None:
        """Prepare a restore that keeps the index and the watcher of `tracker` up to date."""
        self._tracker = tracker
        self._index = tracker.index
        # The folders that records have named are kept by path. They stay writable until the end.
        self._folders: dict[bytes, IndexedFolder] = {}
        # Each link id maps to the folder and the name under which its file was first made.
        self._first_names: dict[int, tuple[IndexedFolder, bytes]] = {}
        # These are the folders and names of all hard links to the files with several names.
        self._hard_links: list[tuple[IndexedFolder, bytes]] = []
        # This is the descriptor, folder, name and meta of the file that is being written.
        self._current_file: tuple[int, IndexedFolder, bytes, bytes] | None = None
        self._current_end = 0
        self._current_hash = b""
        # This has the data of the SHELL and the SESSION record by their kind, if they came.
        self.states: dict[int, bytes] = {}
        # If this is true, a folder of a shared base was opened, which nothing was watching.
        self.has_unsealed = False

    def apply(self, records: Iterable[Record]) -> None:
        """Make every change that `records` describe. Raises `OSError` if one cannot be made.

        A folder's record must come before those of what changes in it, or `KeyError` is raised.
        """
        old_umask = os.umask(0)
        try:
            for meta, path, data in records:
                if meta[0] == filestream.BLOCK:
                    # A block's record has its offset as the size, and its hash as the path.
                    offset = META.unpack(meta)[_SIZE_FIELD]
                    self._write_block(offset, path, data)
                else:
                    self._finish_file()
                    self._apply_record(meta, path, data)
            self._finish_file()
        finally:
            os.umask(old_umask)
        self._restamp_hard_links()
        self._watch_folders()
        self._set_folder_metas()
        places.restored_at_ns = time.time_ns()
        _wait_for_file_clock(places.restored_at_ns)

    def _apply_record(self, meta: bytes, path: bytes, data: bytes) -> None:
        """Apply any record but a BLOCK: make or remove `path`, or keep a state for later."""
        kind = meta[0]
        if kind in (filestream.SHELL, filestream.SESSION):
            self.states[kind] = data
            return
        parent_path, _, name = path.rpartition(b"/")
        if kind == filestream.FOLDER:
            folder = self._make_folder(self._folders.get(parent_path), name, path)
            folder.meta = meta
            return
        parent = self._folders[parent_path]
        if kind == filestream.REMOVE:
            if not parent.files.pop(name, None):
                parent.folders.pop(name, None)
            remove_path(path)
            return
        try:
            self._make_file(parent, name, path, meta, data)
        except FileExistsError:
            # A socket is in the way, or something that a background job has just made.
            remove_path(path)
            self._make_file(parent, name, path, meta, data)

    def _make_folder(self, parent: IndexedFolder | None, name: bytes, path: bytes) -> IndexedFolder:
        """Make sure that a writable folder is at `path`, and return it from the index.

        `parent` is None if the folder is a root.
        """
        event_loop.report_progress()
        if parent is None:
            folder = self._index.roots[path]
        elif name in parent.folders:
            folder = parent.folders[name]
        else:
            with contextlib.suppress(FileNotFoundError):
                remove_path(path)
            os.mkdir(path, stat.S_IRWXU)
            folder = IndexedFolder(path, parent.root, os.lstat(path).st_ino)
            parent.folders[name] = folder
        if folder.meta:
            old_mode = META.unpack(folder.meta)[_MODE_FIELD]
            if old_mode & stat.S_IRWXU != stat.S_IRWXU:
                os.chmod(path, stat.S_IRWXU)
        if folder.sealed:
            self._index.layers[folder.root].unseal(folder)
            self.has_unsealed = True
        self._folders[path] = folder
        return folder

    def _make_file(
        self, parent: IndexedFolder, name: bytes, path: bytes, meta: bytes, data: bytes
    ) -> None:
        """Make the regular file, hard link, symlink (to `data`) or FIFO that `meta` describes.

        A regular file is left open for the blocks that follow. Raises `FileExistsError` if
        something is at `path`.
        """
        kind, mode, *_, link_id = META.unpack(meta)
        if link_id and link_id in self._first_names:
            first_folder, first_name = self._first_names[link_id]
            call_filter.link(first_folder.path + b"/" + first_name, path)
            parent.files[name] = first_folder.files[first_name]
            self._hard_links += [(first_folder, first_name), (parent, name)]
            return
        if kind == filestream.FILE:
            fd = os.open(path, _CREATE_FLAGS, mode & _PERMISSION_BITS)
            self._current_file = (fd, parent, name, meta)
            self._current_end = 0
            self._current_hash = b""
        else:
            if kind == filestream.SYMLINK:
                os.symlink(data, path)
            else:
                os.mkfifo(path, mode)
            _set_meta(path, meta)
            parent.files[name] = index.stamp(os.lstat(path)) + meta
        if link_id:
            info = os.lstat(path)
            self._first_names[link_id] = (parent, name)
            self._index.link_ids[info.st_dev, info.st_ino] = link_id

    def _write_block(self, offset: int, digest: bytes, data: bytes) -> None:
        """Write `data` at `offset` in the file being restored, and note its hash for the index."""
        assert self._current_file
        fd, folder, name, meta = self._current_file
        if os.pwrite(fd, data, offset) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), folder.path + b"/" + name)
        self._current_end = offset + len(data)
        file_size = META.unpack(meta)[_SIZE_FIELD]
        if file_size > BLOCK_SIZE:
            self._index.known_blocks.add(digest)
        elif file_size == len(data):
            self._current_hash = digest[: index.HASH_PREFIX]

    def _finish_file(self) -> None:
        """Give the file being restored, if any, its size and meta, and index and close it."""
        if not self._current_file:
            return
        fd, folder, name, meta = self._current_file
        self._current_file = None
        try:
            file_size = META.unpack(meta)[_SIZE_FIELD]
            if file_size != self._current_end:
                os.ftruncate(fd, file_size)
            _set_meta(fd, meta)
            info = os.fstat(fd)
            folder.files[name] = index.stamp(info) + meta + self._current_hash
            if folder.root == system.ROOT:
                self._index.moved_system_bytes += bytes_on_disk(info)
        finally:
            os.close(fd)

    def _restamp_hard_links(self) -> None:
        """Renew the stamps of the files with several names, as each new name moved the ctime."""
        for folder, name in self._hard_links:
            info = os.lstat(folder.path + b"/" + name)
            folder.files[name] = index.stamp(info) + folder.files[name][index.STAMP_SIZE :]

    def _watch_folders(self) -> None:
        """Add the restored folders to the watcher, or open a watcher if the tree is now large."""
        if watcher := self._tracker.watcher:
            for folder in self._folders.values():
                watcher.watch(folder)
        self._tracker.update_watcher()

    def _set_folder_metas(self) -> None:
        """Give each restored folder its owner, mtime and mode, subfolders first.

        This comes last in a restore, or a read-only folder could not be filled.
        """
        for folder in reversed(self._folders.values()):
            _set_meta(folder.path, folder.meta)
            os.chmod(folder.path, META.unpack(folder.meta)[_MODE_FIELD])


def _wait_for_file_clock(time_ns: int) -> None:
    """Wait until the file clock has passed `time_ns`, so that any later write changes a stamp."""
    while 0 <= time_ns - time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) < index.CLOCK_TICK_NS:
        time.sleep(0.001)


def _set_meta(target: bytes | int, meta: bytes) -> None:
    """Give a path or a descriptor the owner, mtime and special mode bits that `meta` has.

    Without root, the owner stays the sandbox's own user.
    """
    kind, mode, uid, gid, mtime, _, _ = META.unpack(meta)
    follow = kind != filestream.SYMLINK
    if (uid != OWN or gid != OWN) and os.getuid() == 0:
        # To chown, -1 means that the id stays as it is.
        new_uid = -1 if uid == OWN else uid
        new_gid = -1 if gid == OWN else gid
        os.chown(target, new_uid, new_gid, follow_symlinks=follow)
    if mode & _SPECIAL_BITS:  # Writing and chown both clear these bits.
        os.chmod(target, mode)
    os.utime(target, ns=(mtime, mtime), follow_symlinks=follow)


def remove_path(path: bytes) -> None:
    """Remove whatever is at `path`, however deep and whatever its modes, following no links."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
    except (IsADirectoryError, PermissionError):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            raise
        empty_folder(path)
        os.rmdir(path)


def empty_folder(path: bytes) -> None:
    """Remove everything in the folder at `path`, and leave the folder with mode 700.

    Only one descriptor is open, and the way back is by "..", so that no depth is too great.
    """
    os.chmod(path, stat.S_IRWXU)
    fd = os.open(path, _FOLDER_FLAGS)
    # Each folder from `path` down to the open one has its name here, and the names still in it.
    stack: list[tuple[str, list[str]]] = [("", os.listdir(fd))]
    try:
        while True:
            folder_name, remaining = stack[-1]
            if not remaining and len(stack) == 1:
                return
            event_loop.report_progress()
            if not remaining:
                fd = _move_descriptor(fd, "..")
                os.rmdir(folder_name, dir_fd=fd)
                stack.pop()
                continue
            name = remaining.pop()
            try:
                os.unlink(name, dir_fd=fd)
            except IsADirectoryError:
                os.chmod(name, stat.S_IRWXU, dir_fd=fd)
                fd = _move_descriptor(fd, name)
                stack.append((name, os.listdir(fd)))
    finally:
        os.close(fd)


def _move_descriptor(fd: int, name: str) -> int:
    """Open the folder `name` within the open folder `fd`, close `fd`, and return the new one."""
    new_fd = os.open(name, _FOLDER_FLAGS, dir_fd=fd)
    os.close(fd)
    return new_fd
