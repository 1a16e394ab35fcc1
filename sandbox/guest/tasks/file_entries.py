"""Describes, lists, makes, moves and removes the entries of folders."""

from __future__ import annotations

import errno
import grp
import os
import pwd
import shutil
import stat
from collections.abc import Iterator
from typing import Any

# A list has at most this many entries.
_MAX_ENTRIES = 25_000


def describe(path: str) -> dict[str, Any]:
    """Return a `FileEntry` for a path. A link has the kind and the mode of what it leads to."""
    own = os.lstat(path)
    is_link = stat.S_ISLNK(own.st_mode)
    reached = os.stat(path) if is_link and os.path.exists(path) else own
    return {
        "path": path,
        "mode": reached.st_mode,
        "permissions": stat.filemode(own.st_mode),
        "size": own.st_size,
        "modified": own.st_mtime,
        "owner": _name_of(pwd.getpwuid, own.st_uid),
        "group": _name_of(grp.getgrgid, own.st_gid),
        "target": os.path.realpath(path) if is_link else None,
    }


def _name_of(look_up: Any, number: int) -> str:
    """Return the name that `look_up` finds for a user's or a group's number, or else the number."""
    try:
        return str(look_up(number)[0])
    except KeyError:
        return str(number)


def _entries_below(folder: str, depth: int) -> Iterator[dict[str, Any]]:
    """Yield the entries of a folder by name, each followed by its own, down to a depth."""
    for name in sorted(os.listdir(folder)):
        try:
            entry = describe(os.path.join(folder, name))
            yield entry
            if depth > 1 and stat.S_ISDIR(entry["mode"]) and not entry["target"]:
                yield from _entries_below(entry["path"], depth - 1)
        except (FileNotFoundError, PermissionError):  # It has just gone, or is another user's.
            continue


def manage(action: str, path: str, destination: str, depth: int) -> list[dict[str, Any]]:
    """Do what a `ManageFiles` request asks, and return the entries of its answer."""
    if action == "list":
        entries = []
        for entry in _entries_below(path, depth):
            entries.append(entry)
            if len(entries) > _MAX_ENTRIES:
                raise OSError(errno.E2BIG, f"There are over {_MAX_ENTRIES:,} entries", path)
        return entries
    if action == "remove":
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.unlink(path)
        return []
    if action == "make_folder":
        if os.path.lexists(path) and not os.path.isdir(path):
            raise OSError(errno.ENOTDIR, "Something other than a folder is there", path)
        os.makedirs(path)
    if action == "move":
        os.lstat(path)
        os.makedirs(os.path.dirname(destination), exist_ok=True)
        if os.path.isdir(destination):
            os.rename(path, destination)
        else:  # The saved folders are file systems of their own, and this copies between them.
            shutil.move(path, destination)
    return [describe(destination or path)]
