"""One save: compares files with the index, writes records for what differs, and updates it."""

from __future__ import annotations

import collections
import os
import stat
from typing import TYPE_CHECKING, Any

from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK_SIZE, FROM_IMAGE, GRAFT, MAX_PATH, REMOVE
from fumehood.sandbox.guest import event_loop
from fumehood.sandbox.guest.confinement import system
from fumehood.sandbox.guest.snapshot import index
from fumehood.sandbox.guest.snapshot.index import UNCHANGED, UNREAD, Folder, Index

if TYPE_CHECKING:
    from fumehood.sandbox.guest.snapshot.open_files import Held
    from fumehood.sandbox.guest.snapshot.watcher import Watcher

_REMOVE, _GRAFT = filestream.meta(REMOVE), filestream.meta(GRAFT)
_READ = os.O_RDONLY | os.O_NOATIME | os.O_NONBLOCK | os.O_NOFOLLOW


def _sha256(data: bytes) -> Any:
    from hashlib import sha256  # here, as it costs 4 ms and 1 MiB that an empty sandbox can spare

    return sha256(data)


class Saver:
    """Folders that it had to unlock stay so until its block is left. Raises `OSError`."""

    def __init__(
        self,
        known: Index,
        out: filestream.Writer,
        suspects: set[Held],
        touched: dict[Folder, dict[bytes, bool]],
        sockets: set[bytes],
        is_skeleton: bool = False,
    ) -> None:
        self._index, self._out = known, out
        self._touched, self._sockets, self._is_skeleton = touched, sockets, is_skeleton
        # A write through mmap moves no time, so these are read whatever their times say.
        self._rewritten = {file.inode for file in suspects if file.is_mapped}
        self._rewritten.update(
            index.inode_of(entry)
            for folder, names in touched.items()
            for name, was_written in names.items()
            if was_written and (entry := folder.files.get(name))
        )
        self._open = {file.inode for file in suspects}
        self._unlocked: list[tuple[bytes, int]] = []
        self.changed_modes = False

    def __enter__(self) -> Saver:
        return self

    def __exit__(self, *_: object) -> None:
        for path, mode in reversed(self._unlocked):
            os.chmod(path, mode)

    def follow_events(self, root: Folder) -> bool:
        """Look at the names that were touched. False, with nothing done, if a scan is needed."""
        plans = []
        for folder, names in self._touched.items():
            if folder.root != root.path:
                continue
            try:
                own = os.lstat(folder.path)
                paths = {name: folder.path + b"/" + name for name in names}
                infos = {n: _lstat(p) for n, p in paths.items() if p not in self._index.skipped}
            except OSError:
                return False
            for name, info in infos.items():
                entry = folder.files.get(name)
                if (entry and index.has_other_names(entry)) or name in folder.folders:
                    return False
                # Written but gone: through a descriptor, so perhaps to a file with another name.
                if names[name] if info is None else info.st_nlink > 1 or _is_folder(info):
                    return False
                if len(folder.path) + 1 + len(name) > MAX_PATH:
                    return False
            plans.append((folder, own, infos))
        for folder, own, infos in plans:
            self._check_folder(folder, own)
            for name, info in infos.items():
                if info:
                    self._check_file(folder, name, info, UNCHANGED)
                else:
                    self._sockets.discard(folder.path + b"/" + name)
                    self._remove(folder, name)
        return True

    def scan(self, root: Folder, same: int | None, watcher: Watcher | None) -> list[bytes]:
        """Look at everything, and return the paths that are too long to save.

        A file is read unless so much of its stamp is the `same`. None spares only a system.
        """
        same = same or (UNREAD if root.path == system.ROOT else 0)
        by_inode = {folder.inode: folder for folder in root.walk()}
        del by_inode[root.inode]
        skipped = self._index.skipped if root.path == system.ROOT else None
        self._sockets -= {path for path in self._sockets if path.startswith(root.path + b"/")}
        waiting, too_long = collections.deque([(root, os.lstat(root.path))]), []
        while waiting:
            folder, own = waiting.popleft()
            self._check_folder(folder, own)
            if own.st_mode & 0o500 != 0o500:
                self._unlock(folder.path, own, 0o700)
                self._unlocked.append((folder.path, stat.S_IMODE(own.st_mode)))
            if watcher:
                watcher.watch(folder)
            names, room = set(), MAX_PATH - len(folder.path) - 1
            for name, info in _listing(folder.path):
                if skipped and folder.path + b"/" + name in skipped:
                    continue
                if len(name) > room:
                    too_long.append(folder.path + b"/" + name)
                    continue
                names.add(name)
                if _is_folder(info):
                    waiting.append((self._subfolder(folder, name, info, by_inode), info))
                else:
                    self._check_file(folder, name, info, same)
            for name in (folder.files.keys() | folder.folders.keys()) - names:
                self._remove(folder, name)
        return too_long

    def _subfolder(
        self, parent: Folder, name: bytes, info: os.stat_result, by_inode: dict[int, Folder]
    ) -> Folder:
        """A folder that has moved is known by its inode, so its files need not be read again."""
        path, folder = parent.path + b"/" + name, by_inode.pop(info.st_ino, None)
        if parent.root == system.ROOT:  # a moved folder is read again, as the image's has no blocks
            folder = parent.folders.get(name)
        if folder is None or parent.folders.get(name) is not folder:
            self._remove(parent, name)
            if folder:
                self._out.add(_GRAFT, path, folder.path)
            folder = parent.folders[name] = folder or Folder(path, parent.root, info.st_ino)
        folder.path = path
        return folder

    def _remove(self, folder: Folder, name: bytes) -> None:
        if folder.files.pop(name, None) or folder.folders.pop(name, None):
            self._out.add(_REMOVE, folder.path + b"/" + name)

    def _check_folder(self, folder: Folder, info: os.stat_result) -> None:
        event_loop.pulse()
        if (meta := index.meta_of(info)) != folder.meta:
            folder.meta = meta
            self._out.add(meta, folder.path)

    def _check_file(self, folder: Folder, name: bytes, info: os.stat_result, same: int) -> None:
        entry, inode = folder.files.get(name), info.st_ino
        if entry and same and inode not in self._rewritten:
            same = UNREAD if inode in self._open else same
            if entry[:same] == index.stamp(info)[:same]:
                return
        event_loop.pulse()
        path, kind = folder.path + b"/" + name, stat.S_IFMT(info.st_mode)
        if name in folder.folders or kind not in index.KINDS:
            self._remove(folder, name)
        self._sockets.discard(path)
        old = entry[UNREAD:] if entry else b""
        if kind == stat.S_IFREG and self._is_skeleton:
            self._out.add(index.meta_of(info, FROM_IMAGE), path)
            folder.files[name] = index.stamp(info) + index.meta_of(info)
        elif kind == stat.S_IFREG:
            folder.files[name] = self._save_regular(path, info, old)
        elif kind in index.KINDS:
            meta = index.meta_of(info, self._link_id(info))
            target = os.readlink(path) if kind == stat.S_IFLNK else b""
            new = meta + _sha256(target).digest()[:16]
            if new != old:
                self._out.add(meta, path, target)
            folder.files[name] = index.cautious_stamp(os.lstat(path)) + new
        else:
            self._sockets.add(path)

    def _link_id(self, info: os.stat_result) -> int:
        if info.st_nlink == 1:
            return 0
        fresh = int.from_bytes(os.urandom(8), "big") | 1
        return self._index.links.setdefault((info.st_dev, info.st_ino), fresh)

    def _save_regular(self, path: bytes, info: os.stat_result, old: bytes) -> bytes:
        meta = index.meta_of(info, self._link_id(info))
        if not info.st_size:
            if meta != old:
                self._out.add(meta, path)
            return index.cautious_stamp(info) + meta
        fd = self._open_file(path, info)
        try:
            if info.st_size > BLOCK_SIZE:
                self._send_large(fd, path, info, meta)
                return index.cautious_stamp(os.fstat(fd)) + meta
            blocks = list(filestream.blocks_of(fd, info))
            info = os.fstat(fd)
        finally:
            os.close(fd)
        # A file with holes gets no hash, so it is sent whenever it is in doubt.
        is_whole = len(blocks) == 1 and len(blocks[0][1]) == info.st_size
        new = meta + (_sha256(blocks[0][1]).digest()[:16] if is_whole else b"")
        if new != old or not is_whole:
            self._out.add(meta, path)
            for offset, data in blocks:
                self._out.add(filestream.block_meta(offset), b"", data)
        return index.cautious_stamp(info) + new

    def _send_large(self, fd: int, path: bytes, info: os.stat_result, meta: bytes) -> None:
        """Of a block that the worker has from this sandbox, only the hash is sent."""
        self._out.add(meta, path)
        known = self._index.blocks
        for offset, data in filestream.blocks_of(fd, info):
            event_loop.pulse()
            if (digest := _sha256(data).digest()) in known:
                self._out.add(filestream.block_meta(offset), digest)
            else:
                known.add(digest)
                self._out.add(filestream.block_meta(offset), b"", data)

    def _open_file(self, path: bytes, info: os.stat_result) -> int:
        if info.st_mode & 0o400:
            return os.open(path, _READ)
        self._unlock(path, info, 0o400)
        try:
            return os.open(path, _READ)
        finally:
            os.chmod(path, stat.S_IMODE(info.st_mode))

    def _unlock(self, path: bytes, info: os.stat_result, bits: int) -> None:
        self.changed_modes = True
        os.chmod(path, stat.S_IMODE(info.st_mode) | bits)


def _is_folder(info: os.stat_result) -> bool:
    return info.st_mode & 0o170000 == stat.S_IFDIR


def _lstat(path: bytes) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except FileNotFoundError:
        return None


def _listing(path: bytes) -> list[tuple[bytes, os.stat_result]]:
    """By way of a descriptor, as a whole path may be longer than the kernel takes."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        return [(name, os.lstat(name, dir_fd=fd)) for name in os.listdir(path)]
    finally:
        os.close(fd)
