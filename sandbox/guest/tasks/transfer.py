"""Bytes in and out of the sandbox. Each runs in a child, on its stdin and stdout."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import sys
from typing import Any

from fumehood.sandbox.contract import filestream
from fumehood.sandbox.guest import places, wire
from fumehood.sandbox.guest.snapshot import index
from fumehood.tools.in_sandbox import files

_PROGRAMS = (
    "python3 pip pytest git curl rg jq make patch gcc g++ node npm go cargo java tar zip tmux"
)
_MAX_INSTRUCTIONS = 40_000  # characters; the model is given fewer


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


def read_tree(path: str, limit: int) -> dict[str, Any]:
    """Write a path and all below it as records, named from there. Git's folders stay behind."""
    top, waiting = os.fsencode(path), [b""]
    with _stream(1, "wb") as stream:
        out = filestream.Writer(stream.write)
        for name in waiting:
            full = os.path.join(top, name) if name else top
            info = os.lstat(full)
            if stat.S_IFMT(info.st_mode) not in index.KINDS:
                continue
            limit -= info.st_size
            if limit < 0:
                raise ValueError("the files are larger than the sandbox's disks")
            target = os.readlink(full) if stat.S_ISLNK(info.st_mode) else b""
            out.add(index.meta_of(info), name, target)
            if stat.S_ISDIR(info.st_mode):
                waiting += (os.path.join(name, n) for n in os.listdir(full) if n != b".git")
            elif stat.S_ISREG(info.st_mode):
                with open(full, "rb") as file:
                    for offset, data in filestream.blocks_of(file.fileno(), info):
                        out.add(filestream.block_meta(offset), b"", data)
        out.flush()
    return {}


def survey() -> dict[str, Any]:
    """What the system prompt says is installed, and the project's instructions."""
    found = [name for name in _PROGRAMS.split() if shutil.which(name)]
    version = "" if sys.executable.startswith(wire.RUNTIME) else f" ({sys.version.split()[0]})"
    text = ", ".join(found).replace("python3", f"python3{version}")
    answer = {"text": text or "no common development tools", "workdir": places.workdir}
    for wanted in ("agents.md", "claude.md"):
        for name in sorted(name for name in os.listdir(places.workdir) if name.lower() == wanted):
            with contextlib.suppress(OSError, ValueError):
                if instructions := files.start_of(name, _MAX_INSTRUCTIONS + 1).strip():
                    return {**answer, "instructions": [name, instructions]}
    return answer
