"""Changes a tree by paths, and then writes only the nodes that differ."""

from __future__ import annotations

import time

from fumehood.sandbox.checkpoints.tree import Trees, folder_ref
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import FOLDER, MAX_PATH, META

Roots = dict[bytes, bytes]  # the entry of each folder that is saved, by its absolute path


def locate(roots: Roots, path: bytes) -> tuple[bytes, bytes]:
    """The root that holds a path, and the rest of it. Raises `ValueError` for any odd path."""
    for root in roots:
        if path == root:
            return root, b""
        if path.startswith(root + b"/"):
            rest = path[len(root) + 1 :]
            if len(path) <= MAX_PATH and all(map(_is_name, rest.split(b"/"))):
                return root, rest
    raise ValueError("a path is not a plain one in a folder that is saved")


def find(trees: Trees, roots: Roots, path: bytes) -> bytes | None:
    """The entry of an absolute path. Raises as `locate` does."""
    root, rest = locate(roots, path)
    return trees.find(folder_ref(roots[root]), rest) if rest else roots[root]


def _is_name(name: bytes) -> bool:
    return name not in (b"", b".", b"..") and len(name) <= 255 and 0 not in name


class _Open:
    """A folder with changes that are not yet written."""

    __slots__ = ("changes", "meta", "ref")

    def __init__(self, entry: bytes) -> None:
        self.meta, self.ref = entry[: META.size], folder_ref(entry)
        self.changes: dict[bytes, bytes | _Open | None] = {}


class Editor:
    """Methods raise `ValueError` for a path that is odd, or whose parent is not a folder."""

    def __init__(self, trees: Trees, roots: Roots) -> None:
        self._trees, self._roots = trees, roots
        self._open = {path: _Open(entry) for path, entry in roots.items()}
        self._last: tuple[bytes, _Open] | None = None  # changes come folder by folder

    def _parent(self, path: bytes, longest: int = MAX_PATH) -> tuple[_Open, bytes]:
        parent, _, name = path.rpartition(b"/")
        if not _is_name(name) or len(path) > longest:
            raise ValueError("a path is not a plain one")
        if not self._last or self._last[0] != parent:
            root, rest = locate(self._roots, parent)
            folder = self._open[root]
            for step in rest.split(b"/") if rest else ():
                if not (inner := self._subfolder(folder, step)):
                    raise ValueError("a path's parent is not a folder")
                folder = inner
            self._last = (parent, folder)
        return self._last[1], name

    def _current(self, folder: _Open, name: bytes) -> bytes | _Open | None:
        return (
            folder.changes[name] if name in folder.changes else self._trees.lookup(folder.ref, name)
        )

    def _subfolder(self, folder: _Open, name: bytes) -> _Open | None:
        found = self._current(folder, name)
        if isinstance(found, bytes) and found[0] == FOLDER:
            found = folder.changes[name] = _Open(found)
        return found if isinstance(found, _Open) else None

    def file(self, path: bytes) -> bytes | None:
        """The entry that is there now, unless it is a folder's."""
        found = self._current(*self._parent(path))
        return found if isinstance(found, bytes) and found[0] != FOLDER else None

    def put(self, path: bytes, entry: bytes | None) -> None:
        """Replace whatever is there. None removes it."""
        # A moved folder can take a path past the limit, and then that is removed.
        folder, name = self._parent(path, MAX_PATH if entry else MAX_PATH + 256)
        folder.changes[name] = entry

    def put_folder(self, path: bytes, meta: bytes | None) -> None:
        """Make a folder, or give one that exists another meta. None keeps what it has."""
        if folder := self._open.get(path) or self._subfolder(*self._parent(path)):
            folder.meta = meta or folder.meta
        else:
            self.put(path, meta or filestream.meta(FOLDER, 0o755, time.time_ns()))

    def graft(self, path: bytes, source: bytes) -> None:
        """Put the folder there that was at `source` when this editor began."""
        if not (entry := find(self._trees, self._roots, source)) or entry[0] != FOLDER:
            raise ValueError("a folder was moved from where there was none")
        self.put(path, entry)

    def finish(self) -> Roots:
        folders = list(self._open.values())
        for folder in folders:
            folders += (inner for inner in folder.changes.values() if isinstance(inner, _Open))
        for folder in reversed(folders):  # no recursion, as folders nest 2,000 deep
            changes = {
                name: inner.meta + inner.ref if isinstance(inner, _Open) else inner
                for name, inner in folder.changes.items()
            }
            folder.ref = self._trees.updated(folder.ref, changes) if changes else folder.ref
            folder.changes = {}
        return {path: root.meta + root.ref for path, root in self._open.items()}
