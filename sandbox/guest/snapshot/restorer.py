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
from fumehood.sandbox.guest import event_loop
from fumehood.sandbox.guest.snapshot import index
from fumehood.sandbox.guest.snapshot.index import Folder
from fumehood.sandbox.guest.snapshot.tracker import Tracker

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_COARSE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which files get their times from


class Restorer:
    """A folder's record comes before those of what changes in it. Raises `OSError`."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._index = tracker, tracker.index
        self._folders: dict[bytes, Folder] = {}  # unlocked until the end
        self._first_names: dict[int, tuple[Folder, bytes]] = {}  # by link id
        self._linked: list[tuple[Folder, bytes]] = []
        self._file: tuple[int, Folder, bytes, bytes] | None = None  # the one being written
        self._end, self._hash = 0, b""
        self.shell: bytes | None = None

    def apply(self, records: Iterable[Record]) -> None:
        mask = os.umask(0)
        try:
            for meta, path, data in records:
                if meta[0] == filestream.BLOCK:
                    self._write(META.unpack(meta)[5], path, data)
                else:
                    self._close()
                    self._make(meta, path, data)
            self._close()
        finally:
            os.umask(mask)
        self._finish()

    def _make(self, meta: bytes, path: bytes, data: bytes) -> None:
        kind = meta[0]
        if kind == filestream.SHELL:
            self.shell = data
            return
        parent_path, _, name = path.rpartition(b"/")
        if kind == filestream.FOLDER:
            self._make_folder(self._folders.get(parent_path), name, path).meta = meta
            return
        parent = self._folders[parent_path]
        if kind == filestream.REMOVE:
            if not parent.files.pop(name, None):
                parent.folders.pop(name, None)
            remove(path)
            return
        try:
            self._make_file(parent, name, path, meta, data)
        except FileExistsError:  # a socket, or something that a background job has just made
            remove(path)
            self._make_file(parent, name, path, meta, data)

    def _make_folder(self, parent: Folder | None, name: bytes, path: bytes) -> Folder:
        event_loop.pulse()
        if parent is None:
            folder = self._index.roots[path]
        elif name in parent.folders:
            folder = parent.folders[name]
        else:
            with contextlib.suppress(FileNotFoundError):
                remove(path)
            os.mkdir(path, 0o700)
            folder = parent.folders[name] = Folder(path, parent.root, os.lstat(path).st_ino)
        if folder.meta and META.unpack(folder.meta)[1] & 0o700 != 0o700:
            os.chmod(path, 0o700)
        self._folders[path] = folder
        return folder

    def _make_file(
        self, parent: Folder, name: bytes, path: bytes, meta: bytes, data: bytes
    ) -> None:
        kind, mode, *_, link = META.unpack(meta)
        if link and (first := self._first_names.get(link)):
            os.link(first[0].path + b"/" + first[1], path, follow_symlinks=False)
            parent.files[name] = first[0].files[first[1]]
            self._linked += (first, (parent, name))
            return
        if kind == filestream.FILE:
            self._file = (os.open(path, _CREATE, mode & 0o777), parent, name, meta)
            self._end, self._hash = 0, b""
        else:
            os.symlink(data, path) if kind == filestream.SYMLINK else os.mkfifo(path, mode)
            _set_meta(path, meta)
            parent.files[name] = index.stamp(os.lstat(path)) + meta
        if link:
            info = os.lstat(path)
            self._first_names[link] = (parent, name)
            self._index.links[info.st_dev, info.st_ino] = link

    def _write(self, offset: int, digest: bytes, data: bytes) -> None:
        assert self._file
        fd, folder, name, meta = self._file
        if os.pwrite(fd, data, offset) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), folder.path + b"/" + name)
        self._end, size = offset + len(data), META.unpack(meta)[5]
        if size > BLOCK_SIZE:
            self._index.blocks.add(digest)
        elif size == len(data):
            self._hash = digest[:16]

    def _close(self) -> None:
        if not self._file:
            return
        (fd, folder, name, meta), self._file = self._file, None
        try:
            if (size := META.unpack(meta)[5]) != self._end:
                os.ftruncate(fd, size)
            _set_meta(fd, meta)
            folder.files[name] = index.stamp(os.fstat(fd)) + meta + self._hash
        finally:
            os.close(fd)

    def _finish(self) -> None:
        for folder, name in self._linked:  # each new name moved the ctime of the others
            info = os.lstat(folder.path + b"/" + name)
            folder.files[name] = index.stamp(info) + folder.files[name][index.UNREAD :]
        written = time.time_ns()
        if watcher := self._tracker.watcher:
            for folder in self._folders.values():
                watcher.watch(folder)
        self._tracker.begin_watching()
        for folder in reversed(self._folders.values()):  # last, or some could not be filled
            _set_meta(folder.path, folder.meta)
            os.chmod(folder.path, META.unpack(folder.meta)[1])
        # Once the file clock has moved on, any write is sure to change a stamp.
        while 0 <= written - time.clock_gettime_ns(_COARSE_CLOCK) < 20_000_000:
            time.sleep(0.001)


def _set_meta(target: bytes | int, meta: bytes) -> None:
    kind, mode, uid, gid, mtime, _, _ = META.unpack(meta)
    follow = kind != filestream.SYMLINK
    if (uid != OWN or gid != OWN) and not os.getuid():  # without root, all becomes the user's own
        os.chown(target, *(-1 if n == OWN else n for n in (uid, gid)), follow_symlinks=follow)
    if mode & 0o7000:  # writing and chown both clear these
        os.chmod(target, mode)
    os.utime(target, ns=(mtime, mtime), follow_symlinks=follow)


def remove(path: bytes) -> None:
    """Whatever is there, however deep and however locked. Links are not followed."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
    except (IsADirectoryError, PermissionError):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            raise
        empty(path)
        os.rmdir(path)


def empty(path: bytes) -> None:
    """It holds one descriptor and climbs back by "..", so that no depth is too great."""
    os.chmod(path, 0o700)
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    trail: list[tuple[str, list[str]]] = [("", os.listdir(fd))]

    def enter(name: str) -> int:
        inner = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
        os.close(fd)
        return inner

    try:
        while trail[-1][1] or len(trail) > 1:
            event_loop.pulse()
            if not trail[-1][1]:
                fd = enter("..")
                os.rmdir(trail.pop()[0], dir_fd=fd)
                continue
            name = trail[-1][1].pop()
            try:
                os.unlink(name, dir_fd=fd)
            except IsADirectoryError:
                os.chmod(name, 0o700, dir_fd=fd)
                fd = enter(name)
                trail.append((name, os.listdir(fd)))
    finally:
        os.close(fd)
