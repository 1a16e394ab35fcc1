"""One save: compares files with the index, writes records for what differs, and updates it."""

from __future__ import annotations

import collections
import os
import stat
from typing import TYPE_CHECKING

from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK_SIZE, FROM_IMAGE, GRAFT, MAX_PATH, REMOVE
from fumehood.sandbox.guest import event_loop
from fumehood.sandbox.guest.confinement import system
from fumehood.sandbox.guest.snapshot import index
from fumehood.sandbox.guest.snapshot.index import (
    HASH_PREFIX,
    STAMP_SIZE,
    TYPE_BITS,
    UNCHANGED_PREFIX,
    UNREAD_PREFIX,
    Index,
    IndexedFolder,
)

if TYPE_CHECKING:
    from fumehood.sandbox.guest.snapshot.open_files import OpenFile
    from fumehood.sandbox.guest.snapshot.watcher import Watcher

_REMOVE_META = filestream.meta(REMOVE)
_GRAFT_META = filestream.meta(GRAFT)
_READ_FLAGS = os.O_RDONLY | os.O_NOATIME | os.O_NONBLOCK | os.O_NOFOLLOW
# A folder's owner needs these permissions to list it.
_LISTABLE = stat.S_IRUSR | stat.S_IXUSR


def _sha256(data: bytes) -> bytes:
    """Return the SHA-256 digest of `data`."""
    # The import is here, as it costs 4 ms and 1 MiB that an empty sandbox can do without.
    from hashlib import sha256

    return sha256(data).digest()


class Saver:
    """One save, as a context manager. Its methods raise `OSError` if a file cannot be read.

    A folder that had to be made readable stays so until the block is left.
    """

    def __init__(
        self,
        file_index: Index,
        out: filestream.RecordWriter,
        suspects: set[OpenFile],
        touched: dict[IndexedFolder, dict[bytes, bool]],
        sockets: set[bytes],
        is_skeleton: bool = False,
    ) -> None:
        """Prepare to write to `out` what differs from `file_index`.

        `suspects` are the files that were open or mapped since the last save. `touched` has the
        names that events named in each folder, each with whether it may have been written. The
        set `sockets` is kept up to date with the paths of the special files that cannot be saved.
        With `is_skeleton`, regular files are listed as the image's own, without their content.
        """
        self._index = file_index
        self._out = out
        self._touched = touched
        self._sockets = sockets
        self._is_skeleton = is_skeleton
        self._open_inodes = {file.inode for file in suspects}
        # A write through mmap moves no time, so these are read whatever their times say.
        self._inodes_to_read = {file.inode for file in suspects if file.is_mapped}
        for folder, names in touched.items():
            for name, was_written in names.items():
                if was_written and name in folder.files:
                    self._inodes_to_read.add(index.inode_of(folder.files[name]))
        # These are the paths and the former modes of the folders that were made readable.
        self._modes_to_restore: list[tuple[bytes, int]] = []
        self.has_changed_modes = False

    def __enter__(self) -> Saver:
        return self

    def __exit__(self, *_: object) -> None:
        """Give each folder that was made readable its own mode back."""
        for path, mode in reversed(self._modes_to_restore):
            os.chmod(path, mode)

    def follow_events(self, root: IndexedFolder) -> bool:
        """Save the changes in `root` by looking only at the names that events touched.

        Return False, with nothing done, if the events may not tell all and a scan is needed.
        """
        to_save = []
        for folder, names in self._touched.items():
            if folder.root != root.path:
                continue
            try:
                folder_info = os.lstat(folder.path)
                infos = self._stat_touched_names(folder)
            except OSError:
                return False
            for name, info in infos.items():
                if _needs_scan(folder, name, info, was_written=names[name]):
                    return False
            to_save.append((folder, folder_info, infos))
        for folder, folder_info, infos in to_save:
            self._save_folder_meta(folder, folder_info)
            for name, info in infos.items():
                if info:
                    self._save_if_changed(folder, name, info, UNCHANGED_PREFIX)
                else:
                    self._sockets.discard(folder.path + b"/" + name)
                    self._record_removal(folder, name)
        return True

    def _stat_touched_names(self, folder: IndexedFolder) -> dict[bytes, os.stat_result | None]:
        """Return the status of each name that events touched in `folder`, or None if it is gone."""
        infos: dict[bytes, os.stat_result | None] = {}
        for name in self._touched[folder]:
            path = folder.path + b"/" + name
            if path in self._index.skipped:
                continue
            try:
                infos[name] = os.lstat(path)
            except FileNotFoundError:
                infos[name] = None
        return infos

    def scan(self, root: IndexedFolder, stamp_prefix: int, watcher: Watcher | None) -> list[bytes]:
        """Save the changes in `root` by looking at every entry. Return the paths too long to save.

        A file is read unless the first `stamp_prefix` bytes of its stamp are as in the index.
        With 0 every file is read, except in the system, where the whole stamp is compared.
        Each folder is added to `watcher`, if there is one.
        """
        is_system = root.path == system.ROOT
        if is_system and not stamp_prefix:
            stamp_prefix = UNREAD_PREFIX
        skipped = self._index.skipped if is_system else None
        unseen_by_inode = {folder.inode: folder for folder in root.walk()}
        del unseen_by_inode[root.inode]
        self._sockets -= {path for path in self._sockets if path.startswith(root.path + b"/")}
        too_long = []
        waiting = collections.deque([(root, os.lstat(root.path))])
        while waiting:
            folder, folder_info = waiting.popleft()
            self._save_folder_meta(folder, folder_info)
            self._make_listable(folder.path, folder_info)
            if watcher:
                watcher.watch(folder)
            names = set()
            max_name_length = MAX_PATH - len(folder.path) - 1
            for name, info in _list_folder(folder.path):
                if skipped and folder.path + b"/" + name in skipped:
                    continue
                if len(name) > max_name_length:
                    too_long.append(folder.path + b"/" + name)
                    continue
                names.add(name)
                if _is_folder(info):
                    subfolder = self._index_subfolder(folder, name, info, unseen_by_inode)
                    waiting.append((subfolder, info))
                else:
                    self._save_if_changed(folder, name, info, stamp_prefix)
            for name in (folder.files.keys() | folder.folders.keys()) - names:
                self._record_removal(folder, name)
        return too_long

    def _index_subfolder(
        self,
        parent: IndexedFolder,
        name: bytes,
        info: os.stat_result,
        unseen_by_inode: dict[int, IndexedFolder],
    ) -> IndexedFolder:
        """Return the index's folder for `name` in `parent`, adding it there if it is new or moved.

        `unseen_by_inode` has the folders that the scan has yet to meet, and loses this one. A
        moved folder is found there and written as a GRAFT, so its files need not be read again.
        """
        path = parent.path + b"/" + name
        folder = unseen_by_inode.pop(info.st_ino, None)
        if parent.root == system.ROOT:
            # A moved folder of the system is read again, as the image's files have no blocks.
            folder = parent.folders.get(name)
        if folder is None:
            self._record_removal(parent, name)
            folder = IndexedFolder(path, parent.root, info.st_ino)
            parent.folders[name] = folder
        elif parent.folders.get(name) is not folder:
            self._record_removal(parent, name)
            self._out.add(_GRAFT_META, path, folder.path)
            parent.folders[name] = folder
        folder.path = path
        return folder

    def _record_removal(self, folder: IndexedFolder, name: bytes) -> None:
        """Drop `name` from a folder of the index, and write a REMOVE record if it was there."""
        if folder.files.pop(name, None) or folder.folders.pop(name, None):
            self._out.add(_REMOVE_META, folder.path + b"/" + name)

    def _save_folder_meta(self, folder: IndexedFolder, info: os.stat_result) -> None:
        """Write and index a folder's own record, if its mode, owner or mtime has changed."""
        event_loop.report_progress()
        meta = index.meta_of(info)
        if meta != folder.meta:
            folder.meta = meta
            self._out.add(meta, folder.path)

    def _save_if_changed(
        self, folder: IndexedFolder, name: bytes, info: os.stat_result, stamp_prefix: int
    ) -> None:
        """Write and index `name` in `folder`, which is anything but a folder, if it has changed.

        A file that is no suspect is taken to be unchanged if the first `stamp_prefix` bytes of
        its stamp are as in the index. With 0, the file is always read.
        """
        entry = folder.files.get(name)
        inode = info.st_ino
        if entry and stamp_prefix and inode not in self._inodes_to_read:
            if inode in self._open_inodes:
                stamp_prefix = UNREAD_PREFIX
            if entry[:stamp_prefix] == index.stamp(info)[:stamp_prefix]:
                return
        event_loop.report_progress()
        path = folder.path + b"/" + name
        file_type = stat.S_IFMT(info.st_mode)
        if name in folder.folders or file_type not in index.RECORD_KINDS:
            self._record_removal(folder, name)
        self._sockets.discard(path)
        old_meta_and_hash = entry[STAMP_SIZE:] if entry else b""
        if file_type == stat.S_IFREG and self._is_skeleton:
            self._out.add(index.meta_of(info, FROM_IMAGE), path)
            folder.files[name] = index.stamp(info) + index.meta_of(info)
        elif file_type == stat.S_IFREG:
            folder.files[name] = self._save_regular_file(path, info, old_meta_and_hash)
        elif file_type in index.RECORD_KINDS:
            folder.files[name] = self._save_symlink_or_fifo(path, info, old_meta_and_hash)
        else:
            self._sockets.add(path)

    def _link_id(self, info: os.stat_result) -> int:
        """Return the random odd id that all of a file's hard links share, or 0 if it has one."""
        if info.st_nlink == 1:
            return 0
        new_id = int.from_bytes(os.urandom(8), "big") | 1
        return self._index.link_ids.setdefault((info.st_dev, info.st_ino), new_id)

    def _save_symlink_or_fifo(
        self, path: bytes, info: os.stat_result, old_meta_and_hash: bytes
    ) -> bytes:
        """Write a symlink or FIFO unless it matches `old_meta_and_hash`. Return its new entry."""
        meta = index.meta_of(info, self._link_id(info))
        target = os.readlink(path) if stat.S_ISLNK(info.st_mode) else b""
        meta_and_hash = meta + _sha256(target)[:HASH_PREFIX]
        if meta_and_hash != old_meta_and_hash:
            self._out.add(meta, path, target)
        return index.cautious_stamp(os.lstat(path)) + meta_and_hash

    def _save_regular_file(
        self, path: bytes, info: os.stat_result, old_meta_and_hash: bytes
    ) -> bytes:
        """Write a regular file and its content, and return its new entry for the index.

        A file of at most one block is not written if it matches `old_meta_and_hash`.
        """
        meta = index.meta_of(info, self._link_id(info))
        if not info.st_size:
            if meta != old_meta_and_hash:
                self._out.add(meta, path)
            return index.cautious_stamp(info) + meta
        fd = self._open_for_reading(path, info)
        try:
            if info.st_size > BLOCK_SIZE:
                self._write_large_file(fd, path, info, meta)
                return index.cautious_stamp(os.fstat(fd)) + meta
            blocks = list(filestream.blocks_of(fd, info))
            info = os.fstat(fd)
        finally:
            os.close(fd)
        # A file with holes gets no hash, so it is sent whenever it is in doubt.
        meta_and_hash = meta
        is_unchanged = False
        if len(blocks) == 1:
            _, content = blocks[0]
            if len(content) == info.st_size:
                meta_and_hash += _sha256(content)[:HASH_PREFIX]
                is_unchanged = meta_and_hash == old_meta_and_hash
        if not is_unchanged:
            self._out.add(meta, path)
            for offset, data in blocks:
                self._out.add(filestream.block_meta(offset), b"", data)
        return index.cautious_stamp(info) + meta_and_hash

    def _write_large_file(self, fd: int, path: bytes, info: os.stat_result, meta: bytes) -> None:
        """Write the record and the blocks of the open file `fd`, which has more than one block.

        Of a block that the worker has from this sandbox, only the hash is sent.
        """
        self._out.add(meta, path)
        known_blocks = self._index.known_blocks
        for offset, data in filestream.blocks_of(fd, info):
            event_loop.report_progress()
            digest = _sha256(data)
            if digest in known_blocks:
                self._out.add(filestream.block_meta(offset), digest)
            else:
                known_blocks.add(digest)
                self._out.add(filestream.block_meta(offset), b"", data)

    def _open_for_reading(self, path: bytes, info: os.stat_result) -> int:
        """Open a file and return its descriptor, making it readable for that moment if need be."""
        if info.st_mode & stat.S_IRUSR:
            return os.open(path, _READ_FLAGS)
        self._add_permissions(path, info, stat.S_IRUSR)
        try:
            return os.open(path, _READ_FLAGS)
        finally:
            os.chmod(path, stat.S_IMODE(info.st_mode))

    def _make_listable(self, path: bytes, info: os.stat_result) -> None:
        """Let the owner list the folder at `path` until the save ends, if its mode forbids that."""
        if info.st_mode & _LISTABLE != _LISTABLE:
            self._add_permissions(path, info, stat.S_IRWXU)
            self._modes_to_restore.append((path, stat.S_IMODE(info.st_mode)))

    def _add_permissions(self, path: bytes, info: os.stat_result, bits: int) -> None:
        """Add `bits` to the mode of `path`, and note that the save has changed a mode."""
        self.has_changed_modes = True
        os.chmod(path, stat.S_IMODE(info.st_mode) | bits)


def _needs_scan(
    folder: IndexedFolder, name: bytes, info: os.stat_result | None, was_written: bool
) -> bool:
    """Return whether an event on `name` in `folder` can be dealt with only by scanning its root.

    That is so for a folder, a file that may have other names, and a path too long to save.
    `info` is the name's status now, or None if it is gone.
    """
    entry = folder.files.get(name)
    if (entry and index.has_other_names(entry)) or name in folder.folders:
        return True
    if info is None:
        # A name that is gone was written through a descriptor, perhaps to a file with another name.
        if was_written:
            return True
    elif info.st_nlink > 1 or _is_folder(info):
        return True
    return len(folder.path) + 1 + len(name) > MAX_PATH


def _is_folder(info: os.stat_result) -> bool:
    """Return whether `info` is the status of a folder."""
    return info.st_mode & TYPE_BITS == stat.S_IFDIR


def _list_folder(path: bytes) -> list[tuple[bytes, os.stat_result]]:
    """Return the name and status of each entry of the folder at `path`.

    Entries are reached by way of a descriptor, as a whole path may be too long for the kernel.
    """
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        return [(name, os.lstat(name, dir_fd=fd)) for name in os.listdir(path)]
    finally:
        os.close(fd)
