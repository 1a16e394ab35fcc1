"""Decides where to look for changes: at what events named, or wherever there is doubt.

The index (index.py) has the files as they were at the last checkpoint, in one tree for each root,
which is a saved folder. After each task `is_clean` says whether anything may differ from it. Only
then does the worker ask for a `save`, which sends the differences. See docs/checkpoints.md.

States
------

    state      when                      `is_clean`               `save`
    SMALL      no watcher, and a few     compares every entry,    reads every file
               small files at most       and its content
    WATCHED    there is a watcher        asks the watcher         follows the events, and scans
                                                                  only a root that is in doubt
    UNWATCHED  no watcher, and more      is always False          reads every file
               files than that
    RESTING    no process runs, and the  is not called            is not called
               watcher was given back

    SMALL     -> WATCHED     the tree has grown, and the host had an inotify instance and watches
    SMALL     -> UNWATCHED   the tree has grown, and the host had none to spare
    WATCHED   -> UNWATCHED   a new folder could not be watched, so the watcher was closed
    UNWATCHED -> WATCHED     a minute has passed, and this time the host had enough
    UNWATCHED -> SMALL       the tree has shrunk
    WATCHED   -> RESTING     the sandbox is idle, and the worker is short of instances or watches
    RESTING   -> WATCHED     a task has come. If the worker has nothing to spare, it is UNWATCHED.

The first three states follow from `watcher` and the size of the index. A watcher is opened only by
`update_watcher`, when the index is up to date. SMALL exists because a host has few instances, often
128 for each user. A WATCHED tree that shrinks keeps its watcher.

In a root that is an overlay on a shared base, all of this holds for the folders that have changed.
The others are neither indexed nor watched. See layers.py.

Invariants
----------

1. After a save or a restore that succeeded, the index describes the worker's checkpoint. Nothing
   else changes the index.
2. `is_clean` may say False when nothing has changed, but never True when something has.
3. Between tasks, a watcher watches every unsealed folder of the index. One that cannot is closed.
4. `_open_since_save` has every file that was seen open for writing or mapped, at the last save or
   at any check since.
5. No other process runs during a save, so a checkpoint shows one moment.

Theory of operation
-------------------

There are three kinds of evidence that a file has changed, and each covers a gap in the others.

A stamp is a file's inode, ctime and atime. A scan looks at every entry of a root, and reads only
the files whose stamps have moved. Its cost grows with the tree.

An event names what changed, so following events costs only what changed. A new folder is listed,
and a moved one is known by its watch. But no event names the other names of a hard-linked file. So
a root is in doubt, and is scanned, if a touched file has several names. It is also in doubt if a
link could have come and gone unseen, unless call_filter.py knows that no link was made.

An open file can be written through mmap, which moves no ctime and gives no event until the file
is unmapped. So the files that processes have open or mapped are suspects. A mapped one is read at
every save, whatever its stamp. Mapping a file moves its atime, so a suspect that is only open is
read if its atime has moved, or if it was opened in a way that leaves that alone. A process that
cannot be inspected is dealt with in hidden_writers.py.

A file can be mapped, written and unmapped within a call, with no trace but an event. So with no
events to go by, every file outside the system is read.
"""

from __future__ import annotations

import contextlib
import os
import stat
import time

from fumehood.sandbox.contract import filestream
from fumehood.sandbox.guest import places
from fumehood.sandbox.guest.confinement import call_filter
from fumehood.sandbox.guest.snapshot import attributes, index
from fumehood.sandbox.guest.snapshot.entry_saver import EntrySaver
from fumehood.sandbox.guest.snapshot.index import Index, IndexedFolder
from fumehood.sandbox.guest.snapshot.open_files import OpenFile
from fumehood.sandbox.guest.snapshot.saver import Saver
from fumehood.sandbox.guest.snapshot.watcher import Watcher

# A tree within these limits is read after every call, and takes no inotify instance.
_MAX_SMALL_ENTRIES = 150
_MAX_SMALL_FILES = 32
_MAX_SMALL_BYTES = 256 * 1024
# After the host had no inotify instance or watch to spare, it is not asked for this long.
_RETRY_SECONDS = 60


class Tracker:
    """Finds the files that differ from the last checkpoint, and keeps the index in step."""

    def __init__(self, roots: list[bytes]) -> None:
        """Track the folders `roots`, which the index takes to be empty at first."""
        self.index = Index(roots)
        self.watcher: Watcher | None = None
        # For each root, these are the paths that its last scan found too long to save.
        self.too_long: dict[bytes, list[bytes]] = {}
        self._open_since_save: set[OpenFile] = set()
        self._next_watch_attempt = 0.0
        self._is_resting = False
        self.update_watcher()

    @property
    def _is_small(self) -> bool:
        """Return whether reading the whole tree is cheap enough to need no watcher."""
        if not places.trusts_atime or self.index.is_larger_than(_MAX_SMALL_ENTRIES):
            return False
        entries = [entry for folder in self._unsealed() for entry in folder.files.values()]
        sizes = [index.size_of(entry) for entry in entries if not index.is_in_base(entry)]
        return sum(map(bool, sizes)) <= _MAX_SMALL_FILES and sum(sizes) <= _MAX_SMALL_BYTES

    def _unsealed(self) -> list[IndexedFolder]:
        """Return the folders of every root whose files are indexed."""
        return [folder for root in self.index.roots.values() for folder in root.walk_unsealed()]

    def _within_roots(self, files: set[OpenFile]) -> set[OpenFile]:
        """Return those of the `files` that are in a saved folder."""
        found = set()
        for file in files:
            root = self.index.root_of(file.path)
            if root:
                found.add(file)
            # Before Linux 6.8, a mapping shows the inode of an overlay's layer, not the overlay's.
            if root and file.is_mapped and root.path in self.index.layers:
                with contextlib.suppress(OSError):
                    found.add(file._replace(inode=os.lstat(file.path).st_ino))
        return found

    def rest(self) -> None:
        """Give the watcher back to the host. Nothing may be unsaved, and no process may run."""
        if self.watcher:
            self.watcher.close()
            self.watcher = None
            self._is_resting = True

    def wake(self) -> None:
        """Open a watcher again after `rest`. Call this before anything can change a file."""
        if self._is_resting:
            self._is_resting = False
            self._next_watch_attempt = 0
            self.update_watcher()
            self._next_watch_attempt = 0

    def drain_events(self) -> None:
        """Read any queued inotify events. Call this often, as the kernel keeps only so many."""
        if self.watcher:
            self.watcher.drain()

    def is_clean(self, open_now: set[OpenFile]) -> bool:
        """Return True only if no file has changed since the last save or restore.

        `open_now` has the files that processes can write to, and is remembered for the next save.
        The check is quick, and answers False to every doubt.
        """
        self.drain_events()
        open_now = self._within_roots(open_now)
        self._open_since_save |= open_now
        has_closed_any = open_now != self._open_since_save
        if has_closed_any or any(file.is_mapped for file in open_now):
            return False
        try:
            if self.watcher:
                return not self.watcher.has_changes and all(map(self._has_same_stamp, open_now))
            return self._is_small and all(map(self._matches_disk, self._unsealed()))
        except OSError:
            return False

    def _matches_disk(self, folder: IndexedFolder) -> bool:
        """Return whether a folder of a small tree is on disk as the index has it, to the last byte.

        Raises `OSError` if something in the index is gone, or cannot be read.
        """
        if index.meta_of(os.lstat(folder.path)) != folder.meta or attributes.names_of(folder.path):
            return False
        entries = index.list_folder(folder.path)
        if len(entries) != len(folder.files) + len(folder.folders):
            return False
        for name, info in entries:
            path = folder.path + b"/" + name
            if inner := folder.folders.get(name):
                if inner.sealed and self.index.layers[folder.root].has_changed(path):
                    return False
                continue
            entry = folder.files.get(name, b"")
            if not entry.startswith(index.stamp(info)[: index.UNCHANGED_PREFIX]):
                return False
            has_content = stat.S_ISREG(info.st_mode) and info.st_size
            if has_content and not index.is_in_base(entry) and not _has_hash_of(entry, path):
                return False
        return True

    def _locate(self, file: OpenFile) -> tuple[IndexedFolder | None, bytes, bytes | None]:
        """Return an open file's folder, name and index entry, with None for what is not indexed."""
        parent, _, name = file.path.rpartition(b"/")
        folder = self.index.find_folder(parent)
        entry = folder.files.get(name) if folder else None
        return folder, name, entry

    def _has_same_stamp(self, file: OpenFile) -> bool:
        """Return whether an open file has been neither changed nor read since it was indexed."""
        _, _, entry = self._locate(file)
        return entry is not None and entry.startswith(index.stamp(os.lstat(file.path)))

    def save(
        self, out: filestream.RecordWriter, open_now: set[OpenFile], resend: list[bytes]
    ) -> None:
        """Write to `out` what has changed, and the files `resend`, and update the index.

        `open_now` has the files that processes can write to. No other process may be running.
        Raises `OSError` if a file cannot be read.
        """
        self.drain_events()
        open_now = self._within_roots(open_now)
        suspects = self._open_since_save | open_now | set(map(self._forget_content, resend))
        self._open_since_save = open_now
        may_have_linked = call_filter.take_link_doubt()
        watcher = self.watcher
        doubted = set(self.index.roots)
        touched: dict[IndexedFolder, dict[bytes, bool]] = {}
        stamp_prefix = 0
        if watcher and not watcher.has_lost_events:
            doubted = self._add_suspects_to_events(watcher, suspects)
            doubted.update(path for path, too_long in self.too_long.items() if too_long)
            doubted |= _roots_with_touched_seals(watcher)
            if may_have_linked:
                doubted |= watcher.unseen
            touched = watcher.touched
            stamp_prefix = index.UNCHANGED_PREFIX
        if watcher:
            watcher.clear()
        entries = EntrySaver(self.index, out, suspects, touched)
        with Saver(self.index, entries) as saver:
            for path, root in self.index.roots.items():
                if watcher and path not in doubted and saver.follow_events(root, touched, watcher):
                    continue
                if watcher:
                    watcher.forget_root(path)
                self.too_long[path] = saver.scan(root, stamp_prefix, watcher)
            self.update_watcher()
        if self.watcher and entries.has_changed_modes:
            self.watcher.drain(ignore_modes=True)

    def _forget_content(self, path: bytes) -> OpenFile:
        """Make the index forget a file's hash, and return it as a suspect, so that it is sent."""
        file = OpenFile(path, 0, is_mapped=True)
        root = self.index.root_of(path)
        if root and root.path in self.index.layers:
            # A folder that has moved away is found by the scan, which the missing entry calls for.
            with contextlib.suppress(OSError):
                self.index.layers[root.path].unseal_down_to(path)
            if self.watcher:
                self.watcher.has_lost_events = True
        folder, name, entry = self._locate(file)
        if not folder or not entry:
            return file
        folder.files[name] = entry[: index.STAMP_SIZE + filestream.META.size]
        return file._replace(inode=index.inode_of(entry))

    def save_skeleton(
        self, root: IndexedFolder, out: filestream.RecordWriter, skipped: set[bytes]
    ) -> None:
        """Index a root that is as its image made it, and list it to `out` with no file's content.

        The paths in `skipped` are left out, of this and of every later save.
        """
        self.index.skipped = skipped
        root.meta = b""  # This makes the scan write the root's own record too.
        entries = EntrySaver(self.index, out, suspects=set(), touched={}, is_skeleton=True)
        with Saver(self.index, entries) as saver:
            saver.scan(root, index.UNREAD_PREFIX, watcher=None)
            self.index.sockets.clear()
            self.update_watcher()

    def _add_suspects_to_events(self, watcher: Watcher, suspects: set[OpenFile]) -> set[bytes]:
        """Add each of `suspects` that is where the index has it to the watcher's touched names.

        Return the paths of the roots that need a scan, because they have a suspect that neither
        the index nor an event accounts for.
        """
        doubted = set()
        for file in suspects:
            folder, name, entry = self._locate(file)
            if folder and entry and index.inode_of(entry) == file.inode:
                watcher.touched.setdefault(folder, {}).setdefault(name, False)
                continue
            has_event = folder and name in watcher.touched.get(folder, ())
            root = self.index.root_of(file.path)
            if root and not has_event:
                doubted.add(root.path)
        return doubted

    def update_watcher(self) -> None:
        """Open a watcher if the tree is large, and close one that could not watch every folder.

        The index must be up to date, and every folder readable.
        """
        if not self.watcher and time.monotonic() >= self._next_watch_attempt:
            if not places.max_watches or self._is_small:
                return
            self._next_watch_attempt = time.monotonic() + _RETRY_SECONDS
            with contextlib.suppress(OSError):
                self.watcher = Watcher(self.index)
                for folder in self._unsealed():
                    self.watcher.watch(folder)
        if self.watcher and not self.watcher.is_complete:
            self.watcher.close()
            self.watcher = None
            self._next_watch_attempt = time.monotonic() + _RETRY_SECONDS


def _roots_with_touched_seals(watcher: Watcher) -> set[bytes]:
    """Return the paths of the roots in which an event has named a sealed folder."""
    return {
        folder.root
        for folder, names in watcher.touched.items()
        for name in names
        if name in folder.folders and folder.folders[name].sealed
    }


def _has_hash_of(entry: bytes, path: bytes) -> bool:
    """Return whether an index entry ends with the hash of what the small file at `path` holds."""
    fd = os.open(path, index.READ_FLAGS)
    try:
        content = os.read(fd, index.size_of(entry))
    finally:
        os.close(fd)
    return entry.endswith(index.sha256(content)[: index.HASH_PREFIX])
