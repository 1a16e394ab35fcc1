"""Changes a stored tree by paths, and then writes only the nodes that differ.

tree.py says what an entry, a ref and a node are.
"""

from __future__ import annotations

import time

from fumehood.sandbox.checkpoints.tree import Trees, folder_ref
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import FOLDER, MAX_PATH, META

# The entry of each folder that a checkpoint saves, keyed by the folder's absolute path.
Roots = dict[bytes, bytes]

_MAX_NAME_BYTES = 255
# Moving a folder can take a path past MAX_PATH, by a slash and a name. That path is then removed.
_MAX_REMOVED_PATH = MAX_PATH + 1 + _MAX_NAME_BYTES


def locate(roots: Roots, path: bytes) -> tuple[bytes, bytes]:
    """Split an absolute path into the root that contains it, and the path relative to that root.

    The relative path of a root itself is b"". Raises `ValueError` if the path is in no root, is too
    long, or has a part that is not a plain name, such as "..".
    """
    for root in roots:
        if path == root:
            return root, b""
        if path.startswith(root + b"/"):
            relative = path[len(root) + 1 :]
            if len(path) <= MAX_PATH and all(map(_is_plain_name, relative.split(b"/"))):
                return root, relative
    raise ValueError("a path is not a plain one in a folder that is saved")


def find(trees: Trees, roots: Roots, path: bytes) -> bytes | None:
    """Return the entry at an absolute path, or None if nothing is there.

    Raises `ValueError` unless the path is a plain one inside one of `roots`.
    """
    root, relative = locate(roots, path)
    if not relative:
        return roots[root]
    return trees.find(folder_ref(roots[root]), relative)


def _is_plain_name(name: bytes) -> bool:
    """Return whether one part of a path is a plain file name.

    A name is not plain if it is empty, "." or "..", is over 255 bytes, or contains a NUL.
    """
    return name not in (b"", b".", b"..") and len(name) <= _MAX_NAME_BYTES and 0 not in name


class _EditedFolder:
    """A stored folder, with changes that are not yet written."""

    __slots__ = ("changes", "meta", "ref")

    def __init__(self, entry: bytes) -> None:
        """Start from the folder's stored entry, with no changes."""
        self.meta = entry[: META.size]
        self.ref = folder_ref(entry)
        # Each changed name has a new entry, a subfolder that is being edited, or None if removed.
        self.changes: dict[bytes, bytes | _EditedFolder | None] = {}


class Editor:
    """Collects changes to the trees of some roots, by absolute path, until `finish` writes them.

    Methods raise `ValueError` for a path that is not a plain one inside a root, or whose parent is
    not a folder.
    """

    def __init__(self, trees: Trees, roots: Roots) -> None:
        """Start from the folders in `roots`. That dict itself is never changed."""
        self._trees = trees
        self._roots = roots
        self._edited_roots = {path: _EditedFolder(entry) for path, entry in roots.items()}
        # Changes come folder by folder, so the last parent that was opened is remembered.
        self._last_parent_path = b""
        self._last_parent: _EditedFolder | None = None

    def _open_parent(self, path: bytes, max_length: int = MAX_PATH) -> tuple[_EditedFolder, bytes]:
        """Return the folder that contains `path`, ready for changes, and the path's last name."""
        parent_path, _, name = path.rpartition(b"/")
        if not _is_plain_name(name) or len(path) > max_length:
            raise ValueError("a path is not a plain one")
        if self._last_parent is None or self._last_parent_path != parent_path:
            self._last_parent = self._open_folder(parent_path)
            self._last_parent_path = parent_path
        return self._last_parent, name

    def _open_folder(self, path: bytes) -> _EditedFolder:
        """Return the folder at an absolute path, ready for changes, or raise `ValueError`."""
        root, relative = locate(self._roots, path)
        folder = self._edited_roots[root]
        if not relative:
            return folder
        for name in relative.split(b"/"):
            subfolder = self._open_subfolder(folder, name)
            if not subfolder:
                raise ValueError("a path's parent is not a folder")
            folder = subfolder
        return folder

    def _lookup(self, folder: _EditedFolder, name: bytes) -> bytes | _EditedFolder | None:
        """Return what `name` is in `folder` now: an entry, an edited subfolder, or None."""
        if name in folder.changes:
            return folder.changes[name]
        return self._trees.lookup(folder.ref, name)

    def _open_subfolder(self, folder: _EditedFolder, name: bytes) -> _EditedFolder | None:
        """Return the subfolder `name` of `folder`, ready for changes, or None if there is none."""
        found = self._lookup(folder, name)
        if isinstance(found, bytes) and found[0] == FOLDER:
            found = _EditedFolder(found)
            folder.changes[name] = found
        return found if isinstance(found, _EditedFolder) else None

    def file_entry(self, path: bytes) -> bytes | None:
        """Return the entry at `path` after the changes so far, or None for a folder or nothing."""
        folder, name = self._open_parent(path)
        found = self._lookup(folder, name)
        return found if isinstance(found, bytes) and found[0] != FOLDER else None

    def put(self, path: bytes, entry: bytes | None) -> None:
        """Replace whatever is at `path` with `entry`, or remove it if `entry` is None."""
        folder, name = self._open_parent(path, MAX_PATH if entry else _MAX_REMOVED_PATH)
        folder.changes[name] = entry

    def put_folder(self, path: bytes, meta: bytes | None) -> None:
        """Make an empty folder at `path`, or set the meta of the folder that is there.

        If `meta` is None, an existing folder keeps its meta, and a new one gets mode 755.
        """
        folder = self._edited_roots.get(path)
        if not folder:
            parent, name = self._open_parent(path)
            folder = self._open_subfolder(parent, name)
        if folder:
            folder.meta = meta or folder.meta
        else:
            self.put(path, meta or filestream.meta(FOLDER, 0o755, time.time_ns()))

    def graft(self, path: bytes, source: bytes) -> None:
        """Put at `path` the whole folder that was at `source` before this editor's changes.

        Raises `ValueError` if no folder was at `source`.
        """
        entry = find(self._trees, self._roots, source)
        if not entry or entry[0] != FOLDER:
            raise ValueError("a folder was moved from where there was none")
        self.put(path, entry)

    def finish(self) -> Roots:
        """Put the nodes of the changed folders, and return the new entry of each root."""
        # Folders can nest 2,000 deep, which is too deep for recursion. So this list grows as it is
        # walked, parents first, and is then written backwards, so that children come first.
        folders = list(self._edited_roots.values())
        for folder in folders:
            for change in folder.changes.values():
                if isinstance(change, _EditedFolder):
                    folders.append(change)
        for folder in reversed(folders):
            self._write_folder(folder)
        return {path: root.meta + root.ref for path, root in self._edited_roots.items()}

    def _write_folder(self, folder: _EditedFolder) -> None:
        """Store a folder's changes and update its ref. Its subfolders must be written already."""
        entries: dict[bytes, bytes | None] = {}
        for name, change in folder.changes.items():
            if isinstance(change, _EditedFolder):
                entries[name] = change.meta + change.ref
            else:
                entries[name] = change
        if entries:
            folder.ref = self._trees.update_folder(folder.ref, entries)
        folder.changes = {}
