"""Bytes and archives in and out of the sandbox. Each runs in a child, on its stdin and stdout."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import shutil
import stat
import sys
import tarfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from fumehood.sandbox.guest import wire
from fumehood.tools.in_sandbox import files

_PROGRAMS = "python3 pip pytest git curl rg jq make patch gcc g++ node npm go cargo java tar zip"


def _stream(fd: int, mode: str) -> Any:
    return open(fd, mode, closefd=False)


def write_bytes(path: str, size: int) -> dict[str, Any]:
    with _stream(0, "rb") as source:
        files.store(path, size, iter(lambda: source.read(wire.CHUNK), b""))
    return {}


def read_bytes(path: str, limit: int) -> dict[str, Any]:
    with open(files.open_regular(path, os.O_RDONLY), "rb") as file, _stream(1, "wb") as out:
        if os.fstat(file.fileno()).st_size > limit:
            raise OSError(errno.EFBIG, f"File is larger than the limit of {limit:,} bytes", path)
        shutil.copyfileobj(file, out, wire.CHUNK)
    return {}


def unpack() -> dict[str, Any]:
    """Copy the user's own archive into the workspace."""
    with tarfile.open(fileobj=_stream(0, "rb"), mode="r|", bufsize=1 << 16) as archive:
        archive.extraction_filter = lambda member, _: member
        for member in archive:
            if os.path.islink(member.name) or os.path.isfile(member.name):
                os.unlink(member.name)
            archive.extract(member)
    return {}


def _tree(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """A path and all below it, without git's own folders, which never leave a sandbox."""
    paths = [path]
    while paths:
        path = paths.pop()
        info = os.lstat(path)
        yield path, info
        if stat.S_ISDIR(info.st_mode):
            names = sorted(os.listdir(path), reverse=True)
            paths += [os.path.join(path, name) for name in names if name != ".git"]


def pack(root: str, limit: int) -> dict[str, Any]:
    """Write an archive of the paths named on stdin, relative to `root`, and all below them."""
    os.chdir(root)
    found = [item for path in json.load(_stream(0, "rb")) for item in _tree(path)]
    if sum(info.st_size for _, info in found) > limit:
        raise ValueError(f"the files are larger than the limit of {limit:,} bytes")
    with _stream(1, "wb") as out, tarfile.open(fileobj=out, mode="w|", bufsize=1 << 16) as archive:
        for path, _ in found:
            archive.inodes.clear()  # type: ignore[attr-defined]  # hard links leave as copies
            archive.add(path, recursive=False)
    return {}


def _digest(file: BinaryIO) -> str:
    digest = hashlib.sha256()
    while data := file.read(wire.CHUNK):
        digest.update(data)
    return digest.hexdigest()


def manifest(limit: int) -> dict[str, Any]:
    """Write {path: [git's mode, SHA-256]} for the workspace. Huge or locked files have none."""
    listing = {}
    for path, info in _tree("."):
        if stat.S_ISLNK(info.st_mode):
            listing[path[2:]] = [
                "120000",
                hashlib.sha256(os.readlink(os.fsencode(path))).hexdigest(),
            ]
        elif stat.S_ISREG(info.st_mode):
            listing[path[2:]] = ["100755" if info.st_mode & 0o100 else "100644", ""]
            with contextlib.suppress(PermissionError), open(path, "rb") as file:
                listing[path[2:]][1] = _digest(file) if info.st_size <= limit else ""
    with _stream(1, "w") as out:
        json.dump(listing, out)
    return {}


def survey() -> dict[str, Any]:
    """What the system prompt says is installed."""
    found = [name for name in _PROGRAMS.split() if shutil.which(name)]
    return {"text": ", ".join(found).replace("python3", f"python3 ({sys.version.split()[0]})")}
