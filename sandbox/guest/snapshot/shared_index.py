"""Passes an index from one guest to others, so that they need not make their own.

The worker keeps a description as opaque bytes. It takes one only from a container that has run no
command, and gives it only to containers with the same files.
"""

from __future__ import annotations

import marshal
import os
import stat

from fumehood.sandbox.guest.confinement import system
from fumehood.sandbox.guest.confinement.system_growth import bytes_on_disk
from fumehood.sandbox.guest.snapshot import index
from fumehood.sandbox.guest.snapshot.index import Index, IndexedFolder
from fumehood.sandbox.guest.snapshot.layers import FolderRow, Layer

# Every Python that a guest runs on reads this version of marshal's format.
_MARSHAL_VERSION = 4
# About this many of the system's files are compared with a description of them.
_SAMPLED_FILES = 50
# The engine makes some files of these folders anew for each container.
_ENGINES_FOLDERS = (system.ROOT, system.ROOT + b"/etc")


def describe_base(file_index: Index, roots: list[bytes]) -> bytes:
    """Return the folders of `roots`, for guests that will have overlays on them."""
    tables = [list(map(_row_of, file_index.roots[root].walk())) for root in roots]
    return marshal.dumps(tables, _MARSHAL_VERSION)


def _row_of(folder: IndexedFolder) -> FolderRow:
    """Return what an overlay's guest must know of a folder. Raises `OSError`."""
    entries = [info for _, info in index.list_folder(folder.path)]
    files = [info for info in entries if not stat.S_ISDIR(info.st_mode)]
    size = sum(bytes_on_disk(info) // info.st_nlink for info in files)
    has_links = any(info.st_nlink > 1 for info in files)
    return folder.path, folder.inode, folder.meta, size, len(entries), has_links


def adopt_base(file_index: Index, description: bytes, uppers: list[bytes]) -> None:
    """Track overlays on the described roots, whose upper layers are at `uppers`, in that order.

    Raises `OSError` if the mounts do not show those roots, or would not behave as copies.
    """
    for number, rows in enumerate(marshal.loads(description)):
        layer = Layer(file_index, rows, uppers[number])
        file_index.layers[layer.root.path] = layer


def describe_system(file_index: Index) -> bytes:
    """Return the index of the untouched system, for other containers of the same image."""
    folders = file_index.roots[system.ROOT].walk()
    rows = [(folder.path, folder.inode, folder.meta, folder.files) for folder in folders]
    return marshal.dumps(rows, _MARSHAL_VERSION)


def adopt_system(file_index: Index, description: bytes) -> None:
    """Take the described index as that of this container's system.

    Raises `OSError`, and changes nothing, if the engine gives each container other inodes.
    """
    rows = marshal.loads(description)
    for path, _, _, files in rows[:: len(rows) // _SAMPLED_FILES + 1]:
        if files and path not in _ENGINES_FOLDERS:
            name, entry = next(iter(files.items()))
            stamp = index.stamp(os.lstat(path + b"/" + name))
            if not entry.startswith(stamp[: index.UNCHANGED_PREFIX]):
                raise OSError("its files are not those of the image's other containers")
    folders = {system.ROOT: file_index.roots[system.ROOT]}
    for path, inode, meta, files in rows:
        if path != system.ROOT:
            parent, _, name = path.rpartition(b"/")
            folders[path] = IndexedFolder(path, system.ROOT, inode)
            folders[parent].folders[name] = folders[path]
        folders[path].meta = meta
        folders[path].files = files
    file_index.skipped = system.foreign_paths()
