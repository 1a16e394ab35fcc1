"""Hears of changes from the kernel, by inotify, and notices where that is not enough."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct

from fumehood.sandbox.guest.snapshot.index import Folder

_MODIFY, _ATTRIB, _CLOSE_WRITE = 0x2, 0x4, 0x8
_MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED, _IS_FOLDER = 0x4000, 0x8000, 0x40000000
_WRITES = _MODIFY | _CLOSE_WRITE | _MOVED_TO | _CREATE
_MASK = _WRITES | _ATTRIB | _MOVED_FROM | _DELETE | 0x1000000 | 0x2000000  # a folder, not a link
_EVENT = struct.Struct("iIII")
_MAX_EVENTS = 200_000  # between two saves; past this a scan is cheaper

_libc = ctypes.CDLL(None)


class Watcher:
    """Raises `OSError` if the host has no instance to spare.

    `touched` has the names that events named, each with whether it may have been written.
    `doubted` has the roots where something may have changed under another name, so that every
    file's times must be looked at. When it is `blind`, events were lost.
    """

    def __init__(self) -> None:
        self._fd = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError("no inotify instance is free")
        self._folders: dict[int, Folder] = {}
        self.is_complete = True  # every folder that was asked for is watched
        self.clear()

    def clear(self) -> None:
        self.touched: dict[Folder, dict[bytes, bool]] = {}
        self.doubted: set[bytes] = set()
        self.blind, self._events = False, 0

    @property
    def has_news(self) -> bool:
        return bool(self.touched or self.doubted or self.blind)

    def watch(self, folder: Folder) -> None:
        if self.is_complete:
            watch = _libc.inotify_add_watch(self._fd, folder.path, _MASK)
            self._folders[watch] = folder
            self.is_complete = watch >= 0

    def forget(self, root: bytes) -> None:
        """Ignore the folders of a root, until they are watched again."""
        self._folders = {watch: f for watch, f in self._folders.items() if f.root != root}

    def close(self) -> None:
        os.close(self._fd)

    def drain(self, ignore_modes: bool = False) -> None:
        """Take in the events that wait. `ignore_modes` is for after a save has changed some."""
        with contextlib.suppress(BlockingIOError):
            for _ in range(16):  # more than the kernel queues, so a busy writer cannot keep us here
                self._take(os.read(self._fd, 1 << 19), _ATTRIB if ignore_modes else 0)

    def _take(self, data: bytes, ignored: int) -> None:
        at = 0
        while at < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, at)
            at += _EVENT.size + length
            self._events += 1
            if mask & _IGNORED:
                self._folders.pop(watch, None)
            elif mask & _OVERFLOW or self._events > _MAX_EVENTS:
                self.blind = True
            elif not mask & ignored and (folder := self._folders.get(watch)):
                self._note(folder, data[at - length : at].rstrip(b"\0"), mask)

    def _note(self, folder: Folder, name: bytes, mask: int) -> None:
        names = self.touched.setdefault(folder, {})
        if mask & _IS_FOLDER:
            # A new folder was not watched at first, and a moved one takes its files along.
            if not mask & _ATTRIB:
                self.doubted.add(folder.root)
            return
        # A name that came and went may have been a hard link, and no event names the other one.
        if mask & (_DELETE | _MOVED_TO) and names.get(name):
            self.doubted.add(folder.root)
        if mask & (_DELETE | _MOVED_FROM):
            names[name] = False
        else:
            names[name] = bool(mask & _WRITES) or names.get(name, False)
