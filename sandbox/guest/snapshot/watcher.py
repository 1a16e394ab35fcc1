"""Hears of changes from the kernel, by inotify, and notices where that is not enough."""

from __future__ import annotations

import contextlib
import ctypes
import os

from fumehood.sandbox.guest import places
from fumehood.sandbox.guest.snapshot.index import Index, IndexedFolder
from fumehood.sandbox.guest.snapshot.inotify_events import IN_ISDIR, IN_Q_OVERFLOW, events_in

# These are the flags of inotify(7).
_IN_MODIFY = 0x2
_IN_ATTRIB = 0x4
_IN_CLOSE_WRITE = 0x8
_IN_MOVED_FROM = 0x40
_IN_MOVED_TO = 0x80
_IN_CREATE = 0x100
_IN_DELETE = 0x200
_IN_IGNORED = 0x8000
_IN_ONLYDIR = 0x1000000
_IN_DONT_FOLLOW = 0x2000000

# After one of these events, a name may have new content.
_WRITES = _IN_MODIFY | _IN_CLOSE_WRITE | _IN_MOVED_TO | _IN_CREATE
_WATCH_MASK = _WRITES | _IN_ATTRIB | _IN_MOVED_FROM | _IN_DELETE | _IN_ONLYDIR | _IN_DONT_FOLLOW
_UPPER_WATCH_MASK = _IN_MOVED_TO | _IN_CREATE | _IN_ONLYDIR | _IN_DONT_FOLLOW
# At most this many names are remembered between two saves.
_MAX_NAMES = 200_000
# So many reads take more than the kernel queues. With the limit, a busy writer cannot keep us.
_MAX_READS = 16
_READ_BYTES = 1 << 19

_libc = ctypes.CDLL(None)


class Watcher:
    """An inotify instance, and what its events have said since they were last cleared.

    `touched` has, for each folder, the names that events named, each with whether it may have
    been written. `unseen` has the roots where a hard link could have come and gone unseen, in a new
    folder or under a name that is gone. With `has_lost_events`, anything may have happened.
    """

    def __init__(self, file_index: Index) -> None:
        """Open an inotify instance. Raises `OSError` if the host has none to spare."""
        self._index = file_index
        self._fd = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError("no inotify instance is free")
        self._folders_by_watch: dict[int, IndexedFolder] = {}
        # These watches are on upper layers, where a sealed folder appears once it changes.
        self._folders_by_upper_watch: dict[int, IndexedFolder] = {}
        # This stays true while every folder that was asked for is watched.
        self.is_complete = True
        self.clear()

    def clear(self) -> None:
        """Forget the events that have been read so far. The folders stay watched."""
        self.touched: dict[IndexedFolder, dict[bytes, bool]] = {}
        self.unseen: set[bytes] = set()
        self.has_lost_events = False
        self._name_count = 0

    @property
    def has_changes(self) -> bool:
        """Return whether the events read since the last `clear` show that a file may differ."""
        return bool(self.touched or self.has_lost_events)

    @property
    def watch_count(self) -> int:
        """Return how many of the host's inotify watches this takes."""
        return len(self._folders_by_watch) + len(self._folders_by_upper_watch)

    def watch(self, folder: IndexedFolder) -> None:
        """Watch one folder, without its subfolders. If that fails, `is_complete` becomes false."""
        if self.is_complete:
            watch = _libc.inotify_add_watch(self._fd, folder.path, _WATCH_MASK)
            self._folders_by_watch[watch] = folder
            self.is_complete = watch >= 0 and self.watch_count <= places.max_watches
        layer = self._index.layers.get(folder.root)
        if layer and self.is_complete and any(inner.sealed for inner in folder.folders.values()):
            upper = layer.upper_path(folder.path)
            watch = _libc.inotify_add_watch(self._fd, upper, _UPPER_WATCH_MASK)
            self._folders_by_upper_watch[watch] = folder
            self.is_complete = watch >= 0

    def identify(self, path: bytes) -> IndexedFolder | None:
        """Return the watched folder that is at `path` now, wherever it was before, or else None.

        The kernel gives a folder the same watch for as long as it exists, and reuses none.
        """
        return self._folders_by_watch.get(_libc.inotify_add_watch(self._fd, path, _WATCH_MASK))

    def forget_root(self, root: bytes) -> None:
        """Ignore the events of every folder of `root`, until that folder is watched again."""
        self._folders_by_watch = {
            watch: folder for watch, folder in self._folders_by_watch.items() if folder.root != root
        }

    def close(self) -> None:
        """Give the inotify instance and its watches back to the host."""
        os.close(self._fd)

    def drain(self, ignore_modes: bool = False) -> None:
        """Read the kernel's queued events, and record them in `touched` and `unseen`.

        `ignore_modes` drops changes of attributes, for after a save has changed modes itself.
        """
        ignored_mask = _IN_ATTRIB if ignore_modes else 0
        with contextlib.suppress(BlockingIOError):
            for _ in range(_MAX_READS):
                self._parse_events(os.read(self._fd, _READ_BYTES), ignored_mask)

    def _parse_events(self, data: bytes, ignored_mask: int) -> None:
        """Record each inotify event in `data`, unless it has a flag of `ignored_mask`."""
        for watch, mask, name in events_in(data):
            if mask & _IN_IGNORED:
                self._folders_by_watch.pop(watch, None)
                self._folders_by_upper_watch.pop(watch, None)
            elif mask & IN_Q_OVERFLOW or self._name_count > _MAX_NAMES:
                self.has_lost_events = True
            elif not mask & ignored_mask:
                if folder := self._folders_by_watch.get(watch):
                    self._record_event(folder, name, mask)
                elif folder := self._folders_by_upper_watch.get(watch):
                    self._record_copy_up(folder, name)

    def _record_copy_up(self, folder: IndexedFolder, name: bytes) -> None:
        """Mark a name that has appeared in an upper layer as touched, if its folder is sealed."""
        if name in folder.folders and folder.folders[name].sealed:
            self.touched.setdefault(folder, {}).setdefault(name, False)

    def _record_event(self, folder: IndexedFolder, name: bytes, mask: int) -> None:
        """Mark `name` in `folder` as touched, and note if the event may hide a hard link."""
        was_written = self.touched.setdefault(folder, {})
        if mask & IN_ISDIR and mask & _IN_ATTRIB:
            return  # The folder's own watch has this event too.
        if name not in was_written:
            self._name_count += 1
        is_new_folder = mask & IN_ISDIR and mask & _IN_CREATE
        has_come_and_gone = mask & (_IN_DELETE | _IN_MOVED_TO) and was_written.get(name)
        if is_new_folder or has_come_and_gone:
            self.unseen.add(folder.root)
        if mask & (_IN_DELETE | _IN_MOVED_FROM):
            was_written[name] = False
        elif mask & _WRITES:
            was_written[name] = True
        else:
            was_written.setdefault(name, False)
