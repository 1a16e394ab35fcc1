"""Finds what changed since the last checkpoint, and packs it as a delta."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from fumehood.sandbox.guest import delta, procs, wire

_UNSAVED = f"{wire.HOME}/.cache"
_MAX_PATH = 4000
_CLOCK_TICK_NS = 20_000_000
_MAX_LISTED = 200
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "symlink", stat.S_IFIFO: "fifo"}

# What is known of a path: [stamp, atime, the level of the delta that holds it, checksum].
_STAMP, _ATIME, _LEVEL, _CHECKSUM = range(4)


def _stamp(info: os.stat_result) -> int:
    if stat.S_ISDIR(info.st_mode):  # not its ctime, which unlocking it for a scan changes
        return hash((info.st_mode, info.st_mtime_ns))
    return hash((info.st_ctime_ns, info.st_mtime_ns, info.st_ino, info.st_size, info.st_mode))


class Tracker:
    """A level is a delta's place in the chain. Packing from an earlier one merges the rest."""

    def __init__(self) -> None:
        self._known: dict[str, list[int]] = {}
        self._gone: dict[str, int] = {}
        self._doubted: set[str] = set()  # their times may not show a change
        self._shell: list[str] = []
        self._depth = 0

    def adopt(self, unpacked: delta.Unpacker | None, depth: int, shell: list[str]) -> None:
        """Take the files as they are now for the state after `depth` deltas."""
        self._known, self._depth, self._shell = {}, depth, shell
        known = unpacked.known if unpacked else {}
        with contextlib.ExitStack() as relock:
            for path, info in _walk(relock):
                self._remember(path, info, *known.get(path, (0, 0)))
        self._gone = unpacked.gone if unpacked else {}

    def is_clean(self, shell: list[str]) -> bool:
        """True only if nothing has changed. A large tree is left to the scan of `save`."""
        if self._doubted or shell != self._shell or len(self._known) > 200:
            return False
        count = 0
        with contextlib.suppress(OSError), contextlib.ExitStack() as relock:
            for path, info in _walk(relock):
                known, count = self._known.get(path), count + 1
                was_read = (
                    known and stat.S_ISREG(info.st_mode) and known[_ATIME] != info.st_atime_ns
                )
                if not known or known[_STAMP] != _stamp(info) or was_read:
                    return False
            return count == len(self._known)
        return False

    def save(
        self, level: int, shell: list[str], running: list[int], emit: Callable[[bytes], None]
    ) -> list[list[str]]:
        """Emit a delta to follow the first `level` ones, unless nothing changed. Lists it."""
        with contextlib.ExitStack() as relock:
            mapped = _mapped_files(running)
            changed, gone = self._scan(relock, mapped)
            if not (changed or gone or shell != self._shell):
                self._doubted |= mapped
                return []
            listed = self._listed(changed, gone)
            for path in gone:
                del self._known[path]
                self._gone[path] = level
            self._pack(level, shell, changed, emit)
            self._doubted |= mapped
        return listed

    def _scan(self, relock: contextlib.ExitStack, mapped: set[str]) -> tuple[set[str], list[str]]:
        doubted, self._doubted = self._doubted | mapped, set()
        changed, seen, rewritten = set(), [], set()
        linked: dict[str, tuple[int, int]] = {}
        for path, info in _walk(relock):
            seen.append(path)
            known = self._known.get(path)
            if known is None or known[_STAMP] != _stamp(info):
                changed.add(path)
                rewritten.add((info.st_dev, info.st_ino))  # its other names go with it
            elif stat.S_ISREG(info.st_mode):
                inode = (info.st_dev, info.st_ino)
                if info.st_nlink > 1:
                    linked[path] = inode
                # A write through mmap shows only as an access, so a file that was read is compared.
                if known[_ATIME] != info.st_atime_ns or path in doubted:
                    if _read(path, None) != known[_CHECKSUM]:
                        changed.add(path)
                        rewritten.add(inode)
                    self._remember(path, os.lstat(path), known[_LEVEL], known[_CHECKSUM])
        changed.update(path for path, inode in linked.items() if inode in rewritten)
        if len(seen) - len(changed.difference(self._known)) == len(self._known):
            return changed, []
        return changed, list(self._known.keys() - seen)

    def _listed(self, changed: set[str], gone: list[str]) -> list[list[str]]:
        inside = wire.WORKSPACE + "/"
        listed = []
        for path in sorted([*changed, *gone], key=lambda path: ("/.git/" in path, path)):
            is_folder = os.path.isdir(path) and not os.path.islink(path)
            if path.startswith(inside) and not is_folder:
                verb = (
                    "added"
                    if path not in self._known
                    else "changed"
                    if path in changed
                    else "deleted"
                )
                listed.append([verb, path[len(inside) :]])
                if len(listed) == _MAX_LISTED:
                    break
        return listed

    def _pack(
        self, level: int, shell: list[str], changed: set[str], emit: Callable[[bytes], None]
    ) -> None:
        gone = [path for path, at in self._gone.items() if at >= level]
        if level < self._depth:
            changed.update(path for path, known in self._known.items() if known[_LEVEL] >= level)
        self._gone.update(dict.fromkeys(gone, level))
        for path in self._gone.keys() & changed if level else list(self._gone):
            del self._gone[path]
        entries = list(_entries(sorted(changed)))
        gone = [path for path in gone if path in self._gone]
        header = {"version": delta.VERSION, "shell": shell, "gone": gone, "entries": entries}
        text = json.dumps(header).encode()
        emit(delta.LENGTH.pack(len(text)) + text)
        for path, kind, _, _, detail in entries:
            checksum = self._known[detail][_CHECKSUM] if kind == "hardlink" else 0
            if kind == "file":
                checksum = _read(path, emit)
            self._remember(path, os.lstat(path), level, checksum)
        self._shell, self._depth = shell, level + 1

    def _remember(self, path: str, info: os.stat_result, level: int, checksum: int) -> None:
        mode = _locked.get(path)
        stamp = _stamp(info) if mode is None else hash((mode, info.st_mtime_ns))
        self._known[path] = [stamp, info.st_atime_ns, level, checksum]
        # The file clock is coarse: a second write within its tick would leave the same times.
        if time.time_ns() - max(info.st_ctime_ns, info.st_atime_ns) < _CLOCK_TICK_NS:
            self._doubted.add(path)


_locked: dict[str, int] = {}  # the real modes of the folders that a scan has opened


def _relock(folder: str) -> None:
    os.chmod(folder, stat.S_IMODE(_locked.pop(folder)))


def _walk(relock: contextlib.ExitStack) -> Iterator[tuple[str, os.stat_result]]:
    folders = [(root, os.lstat(root)) for root in delta.ROOTS]
    yield from folders
    while folders:
        folder, info = folders.pop()
        if len(os.fsencode(folder)) > _MAX_PATH - 256:
            raise OSError(errno.ENAMETOOLONG, f"a path is longer than {_MAX_PATH - 256} bytes")
        if info.st_mode & 0o500 != 0o500:
            os.chmod(folder, 0o700)
            _locked[folder] = info.st_mode
            relock.callback(_relock, folder)
        prefix = folder + "/"
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for entry in os.scandir(fd):
                path, info = prefix + entry.name, entry.stat(follow_symlinks=False)
                kind = info.st_mode & 0o170000
                if kind == stat.S_IFDIR:
                    if path == _UNSAVED:
                        continue
                    folders.append((path, info))
                if kind in _KINDS:
                    yield path, info
        finally:
            os.close(fd)


def _entries(paths: list[str]) -> Iterator[list[Any]]:
    first_names: dict[tuple[int, int], str] = {}
    for path in paths:
        info = os.lstat(path)
        kind = _KINDS[stat.S_IFMT(info.st_mode)]
        detail: Any = os.readlink(path) if kind == "symlink" else None
        if kind == "file":
            first = (
                first_names.setdefault((info.st_dev, info.st_ino), path)
                if info.st_nlink > 1
                else path
            )
            kind, detail = ("file", info.st_size) if first == path else ("hardlink", first)
        yield [path, kind, stat.S_IMODE(_locked.get(path, info.st_mode)), info.st_mtime_ns, detail]


def _read(path: str, emit: Callable[[bytes], None] | None) -> int:
    """The checksum of a file, whose content is emitted on the way."""
    flags = os.O_RDONLY | os.O_NOATIME | os.O_NONBLOCK
    try:
        fd = os.open(path, flags)
    except PermissionError:
        mode = stat.S_IMODE(os.lstat(path).st_mode)
        os.chmod(path, 0o400)
        fd = os.open(path, flags)
        os.chmod(path, mode)
    checksum = 0
    try:
        for offset, data in delta.extents(fd):
            checksum = zlib.crc32(data, checksum)
            if emit:
                emit(delta.EXTENT.pack(offset, len(data)) + data)
    finally:
        os.close(fd)
    if emit:
        emit(delta.EXTENT.pack(0, 0))
    return checksum


def _mapped_files(running: list[int]) -> set[str]:
    """Files in a shared mapping, which can change at any time without a trace."""
    rows = (
        line.split(None, 5) for pid in running for line in procs.proc_file(pid, "maps").split(b"\n")
    )
    return {os.fsdecode(row[5]) for row in rows if len(row) == 6 and row[1].endswith(b"s")}
