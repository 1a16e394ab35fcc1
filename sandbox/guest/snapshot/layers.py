"""Tracks a saved folder that is an overlay on a shared base, without indexing the base.

The overlay keeps all that the sandbox has changed in its upper layer, which the guest can read.
Before anything in a folder changes, the kernel copies that folder up, and every folder above it.
So a folder that the upper layer lacks is still the base's, with all that is below it.

The index has such a folder as *sealed*: it lists the subfolders, but no files, and nothing watches
it. A folder is unsealed once it appears in the upper layer, and is then tracked like any other.

Invariants:

1. After a save or a restore, a folder of the index is sealed exactly if the upper layer lacks it.
2. A folder with a hard-linked file is never sealed, since that file can change by another name.
"""

from __future__ import annotations

import os
import stat

from fumehood.sandbox.guest.confinement.system_growth import bytes_on_disk
from fumehood.sandbox.guest.snapshot import index
from fumehood.sandbox.guest.snapshot.index import Index, IndexedFolder

# A row is a folder's path, inode and meta, the bytes and the number of the entries directly in it,
# and whether one of those has several names.
FolderRow = tuple[bytes, int, bytes, int, int, bool]

# Without these, a folder could not be renamed, hard links would break, or inodes would change.
_NEEDED_OPTIONS = ("redirect_dir", "index", "xino")
_MODULE_DEFAULTS = "/sys/module/overlay/parameters"


class Layer:
    """The overlay of one root. Methods raise `OSError` if a file cannot be reached."""

    def __init__(self, file_index: Index, rows: list[FolderRow], upper: bytes) -> None:
        """Enter the base's folders in the index. `rows` has them, the root first and parents first.

        The upper layer is mounted at `upper`, and is still empty.
        """
        self._index = file_index
        self._upper = upper
        root_path, *_ = rows[0]
        self.root = file_index.roots[root_path]
        self._base_bytes = sum(size for _, _, _, size, _, _ in rows)
        self._base_entries = sum(count for _, _, _, _, count, _ in rows)
        self._check_mount(rows[0])
        # The overlay adds one number to every inode of the base.
        offset = os.lstat(rows[1][0]).st_ino - rows[1][1] if len(rows) > 1 else 0
        folders = {root_path: self.root}
        for path, inode, meta, size, count, _ in rows[1:]:
            parent, _, name = path.rpartition(b"/")
            folder = IndexedFolder(path, root_path, inode + offset)
            folder.meta = meta
            folder.sealed = (size, count)
            folders[path] = folder
            folders[parent].folders[name] = folder
        self.unseal(self.root)
        for path, *_, has_links in rows:
            if has_links:
                self.unseal_down_to(path)

    def _check_mount(self, root_row: FolderRow) -> None:
        """Raise `OSError` unless the root shows the base, and its overlay behaves as a copy."""
        path, _, _, _, count, _ = root_row
        if len(os.listdir(path)) != count:
            raise OSError("its base is gone")
        device = os.lstat(path).st_dev
        numbers = f" {os.major(device)}:{os.minor(device)} "
        with open("/proc/self/mountinfo", errors="replace") as mounts:
            line = next((line for line in mounts if numbers in line), "- -")
        shown = dict(option.partition("=")[::2] for option in line.split()[-1].split(","))
        for name in _NEEDED_OPTIONS:
            # The kernel shows only the options that differ from its defaults.
            is_on = shown[name] == "on" if name in shown else _is_on_by_default(name)
            if not is_on:
                raise OSError(f"the kernel gives its overlay no {name}")

    def upper_path(self, path: bytes) -> bytes:
        """Return where the upper layer has, or would have, what is at `path` in the root."""
        return self._upper + path[len(self.root.path) :]

    def has_changed(self, path: bytes) -> bool:
        """Return whether what is at `path` has been copied up, replaced or removed."""
        try:
            os.lstat(self.upper_path(path))
        except FileNotFoundError:
            return False
        return True

    def unseal(self, folder: IndexedFolder) -> None:
        """Index the files that a folder has in the base, and copy the folder up if need be.

        A name that has changed gets an entry that matches nothing, so the next scan sends it.
        """
        if not self.has_changed(folder.path):
            info = os.lstat(folder.path)
            os.utime(folder.path, ns=(info.st_atime_ns, info.st_mtime_ns))
        # The upper layer is listed last, so that it shows all that a job has changed meanwhile.
        entries = index.list_folder(folder.path)
        changed = set(os.listdir(self.upper_path(folder.path)))
        for name in changed - folder.folders.keys():
            folder.files[name] = index.UNKNOWN_ENTRY
        for name, info in entries:
            if name not in changed and not stat.S_ISDIR(info.st_mode):
                meta = index.meta_of(info, self._index.link_id_of(info))
                share = index.BASE_BYTES.pack(bytes_on_disk(info) // info.st_nlink)
                folder.files[name] = index.stamp(info) + meta + share
        folder.sealed = None

    def unseal_down_to(self, path: bytes) -> None:
        """Unseal each folder that the index has on the way from the root to `path`."""
        folder = self.root
        for name in path[len(folder.path) :].split(b"/")[1:]:
            if name not in folder.folders:
                return
            folder = folder.folders[name]
            if folder.sealed:
                self.unseal(folder)

    def is_over_quota(self) -> bool:
        """Return whether a copy of the root would not fit its quota. The index must be up to date.

        The kernel holds only the upper layer to that quota.
        """
        space = os.statvfs(self.root.path)
        free_bytes = space.f_bfree * space.f_frsize
        if self._base_bytes <= free_bytes and self._base_entries <= space.f_ffree:
            return False
        base_bytes = 0
        entries = 1
        for folder in self.root.walk():
            size, count = folder.sealed or (0, len(folder.files) + len(folder.folders))
            base_bytes += size + sum(map(index.bytes_in_base, folder.files.values()))
            entries += count
        return base_bytes > free_bytes or entries > space.f_files


def _is_on_by_default(option: str) -> bool:
    """Return whether the kernel turns an option of overlays on by itself."""
    path = f"{_MODULE_DEFAULTS}/{option}"
    if not os.path.exists(path):
        return False
    with open(path) as file:
        return file.read().startswith("Y")
