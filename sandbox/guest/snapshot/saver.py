"""One save: walks the folders that may have changed, and keeps the index in step with them."""

from __future__ import annotations

import collections
import os
import stat
from typing import TYPE_CHECKING

from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import GRAFT, MAX_PATH
from fumehood.sandbox.guest.confinement import system
from fumehood.sandbox.guest.snapshot import index
from fumehood.sandbox.guest.snapshot.entry_saver import EntrySaver
from fumehood.sandbox.guest.snapshot.index import TYPE_BITS, UNCHANGED_PREFIX, Index, IndexedFolder

if TYPE_CHECKING:
    from fumehood.sandbox.guest.snapshot.watcher import Watcher

_GRAFT_META = filestream.meta(GRAFT)
# A folder's owner needs these permissions to list it.
_LISTABLE = stat.S_IRUSR | stat.S_IXUSR
_MAX_NAME_BYTES = 255
# Below a folder whose path has at most this many bytes, every path of a base can be saved.
_MAX_SEALED_PATH = MAX_PATH - 2 * (_MAX_NAME_BYTES + 2)


class Saver:
    """One save, as a context manager. Its methods raise `OSError` if a file cannot be read.

    A folder that had to be made readable stays so until the block is left.
    """

    def __init__(self, file_index: Index, entries: EntrySaver) -> None:
        """Prepare to find what differs from `file_index`, and to have `entries` write it out."""
        self._index = file_index
        self._entries = entries
        # These are the paths and the former modes of the folders that were made readable.
        self._modes_to_restore: list[tuple[bytes, int]] = []
        # Following events has met something that only a scan can settle.
        self._needs_scan = False

    def __enter__(self) -> Saver:
        return self

    def __exit__(self, *_: object) -> None:
        """Give each folder that was made readable its own mode back."""
        for path, mode in reversed(self._modes_to_restore):
            os.chmod(path, mode)

    def follow_events(
        self, root: IndexedFolder, touched: dict[IndexedFolder, dict[bytes, bool]], watcher: Watcher
    ) -> bool:
        """Save the changes in `root` by looking only at the `touched` names, and in new folders.

        Return False if that does not tell all, so that a scan must follow. That is so if a touched
        file has several names, if a path is too long, or if a socket has moved with its folder.
        """
        names_to_check = self._names_on_the_way(root, touched)
        if not names_to_check:
            return True
        self._needs_scan = False
        movable = {
            folder.folders[name]
            for folder, names in names_to_check.items()
            for name in names
            if name in folder.folders
        }
        moved = []
        # Each folder waits with its status, and with whether it is new and so must be listed.
        waiting = collections.deque([(root, os.lstat(root.path), False)])
        while waiting:
            folder, folder_info, is_new = waiting.popleft()
            self._enter(folder, folder_info)
            if is_new:
                watcher.watch(folder)
                entries = index.list_folder(folder.path)
            else:
                entries = self._stat_names(folder, names_to_check.get(folder, set()))
            for name, info in entries:
                path = folder.path + b"/" + name
                if path in self._index.skipped:
                    continue
                if len(path) > MAX_PATH:
                    self._needs_scan = True
                    self._remove(folder, name)
                elif _is_folder(info):
                    self._make_listable(path, info)
                    known = watcher.identify(path)
                    has_moved = known is not folder.folders.get(name)
                    if has_moved and (known not in movable or root.path == system.ROOT):
                        known = None
                    if known and has_moved:
                        self._check_sockets_below(known)
                        moved.append(known)
                    waiting.append((self._place(folder, name, info, known), info, not known))
                else:
                    self._check_names_of(folder, name, info)
                    self._entries.save_if_changed(folder, name, info, UNCHANGED_PREFIX)
        for folder in moved:
            self._rename_folders_below(folder)
        return not self._needs_scan

    def _names_on_the_way(
        self, root: IndexedFolder, touched: dict[IndexedFolder, dict[bytes, bool]]
    ) -> dict[IndexedFolder, set[bytes]]:
        """Return, by folder of `root`, the touched names and those that lead to touched folders.

        The folders are as the index has them, so one that has moved is still in its old place.
        """
        found: dict[IndexedFolder, set[bytes]] = collections.defaultdict(set)
        for folder, names in touched.items():
            if folder.root != root.path or self._index.find_folder(folder.path) is not folder:
                continue
            found[folder].update(names)
            above = root
            for name in folder.path[len(root.path) :].split(b"/")[1:]:
                found[above].add(name)
                above = above.folders[name]
        return found

    def _stat_names(
        self, folder: IndexedFolder, names: set[bytes]
    ) -> list[tuple[bytes, os.stat_result]]:
        """Return each of some names in a folder with its status, and remove those that are gone."""
        present = []
        fd = os.open(folder.path, index.READ_FLAGS | os.O_DIRECTORY)
        try:
            for name in names:
                try:
                    present.append((name, os.lstat(name, dir_fd=fd)))
                except FileNotFoundError:
                    self._index.sockets.discard(folder.path + b"/" + name)
                    self._remove(folder, name)
        finally:
            os.close(fd)
        return present

    def _check_names_of(
        self, folder: IndexedFolder, name: bytes, info: os.stat_result | None
    ) -> None:
        """Ask for a scan if what is or was at `name` has other names, or has sockets below it."""
        entry = folder.files.get(name)
        if (info and info.st_nlink > 1) or (entry and index.has_other_names(entry)):
            self._needs_scan = True
        elif name in folder.folders:
            self._check_sockets_below(folder.folders[name])

    def _check_sockets_below(self, folder: IndexedFolder) -> None:
        """Ask for a scan if a folder that has moved or gone had a socket in it."""
        if any(path.startswith(folder.path + b"/") for path in self._index.sockets):
            self._needs_scan = True

    def _remove(self, folder: IndexedFolder, name: bytes) -> None:
        """Record that whatever the index has as `name` in `folder` is gone."""
        self._check_names_of(folder, name, None)
        self._entries.record_removal(folder, name)

    def _rename_folders_below(self, moved: IndexedFolder) -> None:
        """Give the folders below a moved one their new paths. Ask for a scan if one is long."""
        for folder in moved.walk():
            if len(folder.path) + 1 + _MAX_NAME_BYTES > MAX_PATH:
                self._needs_scan = True
            for name, subfolder in folder.folders.items():
                subfolder.path = folder.path + b"/" + name

    def scan(self, root: IndexedFolder, stamp_prefix: int, watcher: Watcher | None) -> list[bytes]:
        """Save the changes in `root` by looking at every entry. Return the paths too long to save.

        A file is read unless the first `stamp_prefix` bytes of its stamp are as in the index.
        With 0 every file is read, except in the system, whose disk gives any write a new time.
        Each folder is added to `watcher`, if there is one. A sealed folder is not entered, unless
        it has changed.
        """
        is_system = root.path == system.ROOT
        if is_system and not stamp_prefix:
            stamp_prefix = index.UNREAD_PREFIX
        skipped = self._index.skipped if is_system else None
        unseen_by_inode = {folder.inode: folder for folder in root.walk()}
        del unseen_by_inode[root.inode]
        sockets = self._index.sockets
        sockets -= {path for path in sockets if path.startswith(root.path + b"/")}
        too_long = []
        layer = self._index.layers.get(root.path)
        waiting = collections.deque([(root, os.lstat(root.path))])
        while waiting:
            folder, folder_info = waiting.popleft()
            may_stay_sealed = folder.sealed and len(folder.path) <= _MAX_SEALED_PATH
            if layer and may_stay_sealed and not layer.has_changed(folder.path):
                if any(inner.path != folder.path + b"/" + n for n, inner in folder.folders.items()):
                    self._rename_folders_below(folder)
                continue
            self._enter(folder, folder_info)
            if layer and folder.sealed:
                layer.unseal(folder)
            if watcher:
                watcher.watch(folder)
            names = set()
            max_name_length = MAX_PATH - len(folder.path) - 1
            for name, info in index.list_folder(folder.path):
                if skipped and folder.path + b"/" + name in skipped:
                    continue
                if len(name) > max_name_length:
                    too_long.append(folder.path + b"/" + name)
                    continue
                names.add(name)
                if not _is_folder(info):
                    self._entries.save_if_changed(folder, name, info, stamp_prefix)
                    continue
                # A moved folder of the system is read again, as the image's files have no blocks.
                known = unseen_by_inode.pop(info.st_ino, None)
                if is_system:
                    known = folder.folders.get(name)
                waiting.append((self._place(folder, name, info, known), info))
            for name in (folder.files.keys() | folder.folders.keys()) - names:
                self._entries.record_removal(folder, name)
        return too_long

    def _place(
        self, parent: IndexedFolder, name: bytes, info: os.stat_result, known: IndexedFolder | None
    ) -> IndexedFolder:
        """Make the folder `known`, or for None a new one, the index's `name` in `parent`.

        A folder that has moved is written as a GRAFT, so its files need not be read again.
        """
        path = parent.path + b"/" + name
        folder = known or IndexedFolder(path, parent.root, info.st_ino)
        if parent.folders.get(name) is not folder:
            self._remove(parent, name)
            self._index.sockets.discard(path)
            if known:
                self._entries.out.add(_GRAFT_META, path, known.path)
            parent.folders[name] = folder
        folder.path = path
        return folder

    def _enter(self, folder: IndexedFolder, info: os.stat_result) -> None:
        """Save a folder's own record if it has changed, and make sure that it can be listed."""
        self._entries.save_folder(folder, info)
        self._make_listable(folder.path, info)

    def _make_listable(self, path: bytes, info: os.stat_result) -> None:
        """Let the owner list the folder at `path` until the save ends, if its mode forbids that."""
        if info.st_mode & _LISTABLE != _LISTABLE:
            self._entries.add_permissions(path, info, stat.S_IRWXU)
            self._modes_to_restore.append((path, stat.S_IMODE(info.st_mode)))


def _is_folder(info: os.stat_result) -> bool:
    """Return whether `info` is the status of a folder."""
    return info.st_mode & TYPE_BITS == stat.S_IFDIR
