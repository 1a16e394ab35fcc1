"""Decides where to look for changes: at what events named, or wherever there is doubt."""

from __future__ import annotations

import contextlib
import os
import time

from fumehood.sandbox.contract import filestream
from fumehood.sandbox.guest.snapshot import index
from fumehood.sandbox.guest.snapshot.index import Folder, Index
from fumehood.sandbox.guest.snapshot.open_files import Held
from fumehood.sandbox.guest.snapshot.saver import Saver
from fumehood.sandbox.guest.snapshot.watcher import Watcher

# A host has few inotify instances for each user, often 128. So a tree this small is just scanned.
_SMALL = 150
_RETRY_SECONDS = 60  # after the host had no instance or watch to spare


class Tracker:
    """Keeps the index in step with the last checkpoint.

    Unless it `trusts_atime`, a write through mmap shows only as an event. Then even a small tree
    is watched, and whatever no event can vouch for is read.
    """

    def __init__(self, roots: list[bytes], trusts_atime: bool = True) -> None:
        self._trusts_atime = trusts_atime
        self.index = Index(roots)
        self.watcher: Watcher | None = None
        self.unsaved: dict[bytes, list[bytes]] = {}  # by root: paths that no checkpoint can hold
        self.sockets: set[bytes] = set()
        self._held: set[Held] = set()  # at any time since the last save
        self._next_try = 0.0
        self.begin_watching()

    @property
    def _is_small(self) -> bool:
        return self._trusts_atime and not self.index.is_larger_than(_SMALL)

    def _among_ours(self, held: set[Held]) -> set[Held]:
        ours = {file for file in held if self.index.root_of(file.path)}
        return ours if self._trusts_atime else {file._replace(is_mapped=True) for file in ours}

    def listen(self) -> None:
        """To be called often, since the kernel keeps only so many events."""
        if self.watcher:
            self.watcher.drain()

    def is_clean(self, held: set[Held]) -> bool:
        """True only if nothing has changed. It is quick, and leaves every doubt to `save`."""
        self.listen()
        held = self._among_ours(held)
        self._held |= held
        if held != self._held or any(file.is_mapped for file in held):
            return False
        try:
            if self.watcher:
                return not self.watcher.has_news and all(map(self._is_untouched, held))
            roots = self.index.roots.values()
            return self._is_small and all(map(_matches, roots))
        except OSError:
            return False

    def _locate(self, file: Held) -> tuple[Folder | None, bytes, bytes | None]:
        parent, _, name = file.path.rpartition(b"/")
        folder = self.index.folder(parent)
        return folder, name, folder.files.get(name) if folder else None

    def _is_untouched(self, file: Held) -> bool:
        entry = self._locate(file)[2]
        return entry is not None and entry.startswith(index.stamp(os.lstat(file.path)))

    def save(self, out: filestream.Writer, held: set[Held], again: list[bytes]) -> None:
        """Write what has changed, and the files in `again`. No other process may be running."""
        self.listen()
        held = self._among_ours(held)
        suspects = self._held | held | {Held(path, os.lstat(path).st_ino, True) for path in again}
        self._held, old = held, self.watcher
        doubted = self._doubts(old, suspects) if old else set()
        touched = old.touched if old else {}
        is_blind = not old or old.blind
        # With no events to go by, a file that was only read may have been written through mmap.
        same = index.UNCHANGED if not is_blind else index.UNREAD if self._trusts_atime else None
        if old:
            old.clear()
        with Saver(self.index, out, suspects, touched, self.sockets) as saver:
            for path, root in self.index.roots.items():
                if is_blind or path in doubted or not saver.follow_events(root):
                    if old:
                        old.forget(path)
                    self.unsaved[path] = saver.scan(root, same, old)
            self.begin_watching()
        if self.watcher and saver.changed_modes:
            self.watcher.drain(ignore_modes=True)

    def take_in(self, root: Folder, out: filestream.Writer, skipped: set[bytes]) -> None:
        """Index a root that is as its image made it, and write only its skeleton."""
        self.index.skipped, root.meta = skipped, b""
        with Saver(self.index, out, set(), {}, set(), is_skeleton=True) as saver:
            saver.scan(root, index.UNREAD, None)
            self.begin_watching()

    def _doubts(self, watcher: Watcher, suspects: set[Held]) -> set[bytes]:
        """The roots to scan. Suspects that are where they seem to be join the touched names."""
        doubted = set(watcher.doubted)
        for file in suspects:
            folder, name, entry = self._locate(file)
            is_named = folder and name in watcher.touched.get(folder, ())
            if folder and entry and index.inode_of(entry) == file.inode:
                watcher.touched.setdefault(folder, {}).setdefault(name, False)
            elif not is_named and (root := self.index.root_of(file.path)):
                doubted.add(root.path)
        return doubted

    def begin_watching(self) -> None:
        """Once the tree is large. The index must be up to date, and every folder readable."""
        if not self.watcher and time.monotonic() >= self._next_try:
            if self._is_small:
                return
            self._next_try = time.monotonic() + _RETRY_SECONDS
            with contextlib.suppress(OSError):
                self.watcher = Watcher()
                for root in self.index.roots.values():
                    for folder in root.walk():
                        self.watcher.watch(folder)
        if self.watcher and not self.watcher.is_complete:
            self.watcher.close()
            self.watcher, self._next_try = None, time.monotonic() + _RETRY_SECONDS


def _matches(root: Folder) -> bool:
    """Whether a small tree is as the index has it, and no file has even been read."""
    for folder in root.walk():
        if index.meta_of(os.lstat(folder.path)) != folder.meta:
            return False
        names = os.listdir(folder.path)
        if len(names) != len(folder.files) + len(folder.folders):
            return False
        for name, entry in folder.files.items():
            if not entry.startswith(index.stamp(os.lstat(folder.path + b"/" + name))):
                return False
    return True
