"""Compares single files and folders with the index, and writes records for those that differ."""

from __future__ import annotations

import os
import stat
from typing import TYPE_CHECKING

from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK_SIZE, FROM_IMAGE, REMOVE
from fumehood.sandbox.guest import event_loop
from fumehood.sandbox.guest.confinement import identity, system
from fumehood.sandbox.guest.confinement.system_growth import bytes_on_disk
from fumehood.sandbox.guest.snapshot import attributes, index
from fumehood.sandbox.guest.snapshot.index import (
    HASH_PREFIX,
    READ_FLAGS,
    STAMP_SIZE,
    UNREAD_PREFIX,
    Index,
    IndexedFolder,
    sha256,
)

if TYPE_CHECKING:
    from fumehood.sandbox.guest.snapshot.open_files import OpenFile

_REMOVE_META = filestream.meta(REMOVE)


class EntrySaver:
    """Writes one save's records, and updates the index. Raises `OSError` for an unreadable file."""

    def __init__(
        self,
        file_index: Index,
        out: filestream.RecordWriter,
        suspects: set[OpenFile],
        touched: dict[IndexedFolder, dict[bytes, bool]],
        is_skeleton: bool = False,
    ) -> None:
        """Prepare to write to `out` what differs from `file_index`.

        `suspects` are the files that were open or mapped since the last save. `touched` has the
        names that events named in each folder, each with whether it may have been written. With
        `is_skeleton`, regular files are listed as the image's own, without their content.
        """
        self._index = file_index
        self.out = out
        self._is_skeleton = is_skeleton
        self._open_inodes = {file.inode for file in suspects}
        # A write through mmap moves no time, so these are read whatever their times say.
        self._inodes_to_read = {file.inode for file in suspects if file.is_mapped}
        for folder, names in touched.items():
            for name, was_written in names.items():
                if was_written and name in folder.files:
                    self._inodes_to_read.add(index.inode_of(folder.files[name]))
        self.has_changed_modes = False

    def record_removal(self, folder: IndexedFolder, name: bytes) -> None:
        """Drop `name` from a folder of the index, and write a REMOVE record if it was there."""
        if folder.files.pop(name, None) or folder.folders.pop(name, None):
            self.out.add(_REMOVE_META, folder.path + b"/" + name)

    def save_folder(self, folder: IndexedFolder, info: os.stat_result) -> None:
        """Write and index a folder's own record, if its mode, owner or mtime has changed."""
        event_loop.report_progress()
        meta = self._meta_to_save(folder.path, info)
        if meta != folder.meta:
            if not folder.meta:
                self._count_growth(folder, info)
            folder.meta = meta
            self.out.add(meta, folder.path)

    def _meta_to_save(self, path: bytes, info: os.stat_result, link_id: int = 0) -> bytes:
        """Return a file's or a folder's packed meta, and note if it has extended attributes."""
        names = [] if self._is_skeleton else attributes.names_of(path)
        if not names:
            return index.meta_of(info, link_id)
        self._index.has_attributes = True
        return index.meta_of(info, link_id, attributes.mode_without_acl(path, info, names))

    def _count_growth(self, folder: IndexedFolder, info: os.stat_result) -> None:
        """Count the room that something new or changed in `folder` takes, if in the system."""
        if folder.root == system.ROOT and not self._is_skeleton:
            self._index.moved_system_bytes += bytes_on_disk(info)

    def save_if_changed(
        self, folder: IndexedFolder, name: bytes, info: os.stat_result, stamp_prefix: int
    ) -> None:
        """Write and index `name` in `folder`, which is anything but a folder, if it has changed.

        A file that is no suspect is taken to be unchanged if the first `stamp_prefix` bytes of
        its stamp are as in the index. With 0, the file is always read.
        """
        entry = folder.files.get(name)
        inode = info.st_ino
        # A base's file is copied up before it can be written, which gives it a new ctime.
        is_in_base = entry and index.is_in_base(entry)
        if entry and is_in_base and entry.startswith(index.stamp(info)[: index.UNCHANGED_PREFIX]):
            return
        if entry and stamp_prefix and inode not in self._inodes_to_read:
            if inode in self._open_inodes:
                stamp_prefix = UNREAD_PREFIX
            has_same_stamp = entry[:stamp_prefix] == index.stamp(info)[:stamp_prefix]
            if has_same_stamp and not _is_relinked_unseen(entry, info):
                return
        event_loop.report_progress()
        path = folder.path + b"/" + name
        file_type = stat.S_IFMT(info.st_mode)
        if name in folder.folders or file_type not in index.RECORD_KINDS:
            self.record_removal(folder, name)
        self._index.sockets.discard(path)
        self._count_growth(folder, info)
        old_meta_and_hash = entry[STAMP_SIZE:] if entry else b""
        if file_type == stat.S_IFREG and self._is_skeleton:
            self.out.add(index.meta_of(info, FROM_IMAGE), path)
            folder.files[name] = index.stamp(info) + index.meta_of(info)
        elif file_type == stat.S_IFREG:
            folder.files[name] = self._save_regular_file(path, info, old_meta_and_hash)
        elif file_type in index.RECORD_KINDS:
            folder.files[name] = self._save_symlink_or_fifo(path, info, old_meta_and_hash)
        else:
            self._index.sockets.add(path)

    def _save_symlink_or_fifo(
        self, path: bytes, info: os.stat_result, old_meta_and_hash: bytes
    ) -> bytes:
        """Write a symlink or FIFO unless it matches `old_meta_and_hash`. Return its new entry."""
        meta = index.meta_of(info, self._index.link_id_of(info))
        target = os.readlink(path) if stat.S_ISLNK(info.st_mode) else b""
        meta_and_hash = meta + sha256(target)[:HASH_PREFIX]
        if meta_and_hash != old_meta_and_hash:
            self.out.add(meta, path, target)
        return index.cautious_stamp(os.lstat(path)) + meta_and_hash

    def _save_regular_file(
        self, path: bytes, info: os.stat_result, old_meta_and_hash: bytes
    ) -> bytes:
        """Write a regular file and its content, and return its new entry for the index.

        A file of at most one block is not written if it matches `old_meta_and_hash`.
        """
        meta = self._meta_to_save(path, info, self._index.link_id_of(info))
        if not info.st_size:
            if meta != old_meta_and_hash:
                self.out.add(meta, path)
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
                meta_and_hash += sha256(content)[:HASH_PREFIX]
                is_unchanged = meta_and_hash == old_meta_and_hash
        if not is_unchanged:
            self.out.add(meta, path)
            for offset, data in blocks:
                self.out.add(filestream.block_meta(offset), b"", data)
        return index.cautious_stamp(info) + meta_and_hash

    def _write_large_file(self, fd: int, path: bytes, info: os.stat_result, meta: bytes) -> None:
        """Write the record and the blocks of the open file `fd`, which has more than one block.

        Of a block that the worker has from this sandbox, only the hash is sent.
        """
        self.out.add(meta, path)
        known_blocks = self._index.known_blocks
        for offset, data in filestream.blocks_of(fd, info):
            event_loop.report_progress()
            digest = sha256(data)
            if digest in known_blocks:
                self.out.add(filestream.block_meta(offset), digest)
            else:
                known_blocks.add(digest)
                self.out.add(filestream.block_meta(offset), b"", data)

    def _open_for_reading(self, path: bytes, info: os.stat_result) -> int:
        """Open a file and return its descriptor, making it readable for that moment if need be."""
        if info.st_mode & stat.S_IRUSR:
            return os.open(path, READ_FLAGS)
        self.add_permissions(path, info, stat.S_IRUSR)
        try:
            return os.open(path, READ_FLAGS)
        finally:
            os.chmod(path, stat.S_IMODE(info.st_mode))

    def add_permissions(self, path: bytes, info: os.stat_result, bits: int) -> None:
        """Add `bits` to the mode of `path`, and note that the save has changed a mode."""
        self.has_changed_modes = True
        os.chmod(path, stat.S_IMODE(info.st_mode) | bits)


def _is_relinked_unseen(entry: bytes, info: os.stat_result) -> bool:
    """Return whether a file has gained or lost other names under gVisor, which moves no time."""
    return identity.is_under_gvisor() and (info.st_nlink > 1) != index.has_other_names(entry)
