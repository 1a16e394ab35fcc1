"""Bytes in and out of the sandbox.

A `Transfer` task names one of the public functions. It runs in a child, on that child's stdin and
stdout, and returns the task's answer.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
import sys
from typing import Any

from fumehood.sandbox.contract import filestream
from fumehood.sandbox.guest import places, wire
from fumehood.sandbox.guest.project import carry_commits, instructions
from fumehood.sandbox.guest.snapshot import index
from fumehood.sandbox.guest.tasks import file_entries
from fumehood.tools.in_sandbox import files

# The system prompt says which of these programs are installed.
_PROGRAMS = (
    "python3 pip pytest git curl rg jq make patch gcc g++ node npm go cargo java tar zip tmux"
)


def _open_standard_stream(fd: int, mode: str) -> Any:
    """Return a file object for stdin or stdout that leaves `fd` open when it is closed."""
    return open(fd, mode, closefd=False)


def write_bytes(path: str, size: int) -> dict[str, Any]:
    """Copy stdin, which has `size` bytes, to the file at `path`. Return an empty answer."""
    with _open_standard_stream(0, "rb") as source:
        chunks = iter(lambda: source.read(wire.CHUNK), b"")
        files.store(path, size, chunks)
    return {}


def read_bytes(path: str, limit: int) -> dict[str, Any]:
    """Copy the file at `path` to stdout, and return an empty answer.

    Raises `OSError` unless it is a regular file of at most `limit` bytes.
    """
    fd = files.open_regular(path, os.O_RDONLY)
    with open(fd, "rb") as file, _open_standard_stream(1, "wb") as out:
        if os.fstat(fd).st_size > limit:
            raise OSError(errno.EFBIG, f"File is larger than the limit of {limit:,} bytes", path)
        shutil.copyfileobj(file, out, wire.CHUNK)
    return {}


def read_tree(path: str, limit: int) -> dict[str, Any]:
    """Write `path` and all below it to stdout as a `filestream`, and return an empty answer.

    Names are relative to `path`, and `.git` is left out. Raises `ValueError` if the files have
    more than `limit` bytes.
    """
    top = os.fsencode(path)
    names = [b""]
    with _open_standard_stream(1, "wb") as stream:
        out = filestream.RecordWriter(stream.write)
        for name in names:  # The list grows as folders are found.
            full_path = os.path.join(top, name) if name else top
            info = os.lstat(full_path)
            if stat.S_IFMT(info.st_mode) not in index.RECORD_KINDS:
                continue
            limit -= info.st_size
            if limit < 0:
                raise ValueError("the files are larger than the sandbox's disks")
            target = os.readlink(full_path) if stat.S_ISLNK(info.st_mode) else b""
            out.add(index.meta_of(info), name, target)
            if stat.S_ISDIR(info.st_mode):
                children = os.listdir(full_path)
                names += (os.path.join(name, child) for child in children if child != b".git")
            elif stat.S_ISREG(info.st_mode):
                with open(full_path, "rb") as file:
                    for offset, data in filestream.blocks_of(file.fileno(), info):
                        out.add(filestream.block_meta(offset), b"", data)
        out.flush()
    return {}


def manage_files(action: str, path: str, destination: str, depth: int) -> dict[str, Any]:
    """Do what a `ManageFiles` request asks, and answer with the `entries` that it is about."""
    return {"entries": file_entries.manage(action, path, destination, depth)}


def list_reads() -> dict[str, Any]:
    """Write to stdout the workspace's paths that were used since the last restore.

    Each has "r" before it if it was read or listed, or else "w", and a NUL after it.
    """
    top = os.fsencode(places.workdir)
    waiting = [(b"", os.lstat(top))]
    with _open_standard_stream(1, "wb") as out:
        while waiting:
            name, info = waiting.pop()
            was_changed = info.st_ctime_ns > places.restored_at_ns
            # A restore gives a file its mtime as its time of access, which may lie in the future.
            has_own_atime = was_changed or info.st_atime_ns != info.st_mtime_ns
            if has_own_atime and info.st_atime_ns > places.restored_at_ns:
                out.write(b"r%s\0" % name)
            elif was_changed:
                out.write(b"w%s\0" % name)
            if stat.S_ISDIR(info.st_mode) and len(top + name) < filestream.MAX_PATH:
                for child, child_info in index.list_folder(os.path.join(top, name)):
                    waiting.append((os.path.join(name, child), child_info))
    return {}


def bring_commits() -> dict[str, Any]:
    """Have the sandbox's git take the user's new commits, and answer with a `note` on that."""
    return {"note": carry_commits.take_incoming()}


def survey() -> dict[str, Any]:
    """Return what the system prompt says about the sandbox.

    `text` lists the installed programs, and `workdir` is the workspace. `instructions` has the
    path and the text of each AGENTS.md, or CLAUDE.md in its place, the topmost first.
    """
    return {
        "text": _installed_programs(),
        "workdir": places.workdir,
        "instructions": instructions.find_all(places.workdir),
    }


def _installed_programs() -> str:
    """Return a phrase for the system prompt that lists the common programs that are installed."""
    text = ", ".join(name for name in _PROGRAMS.split() if shutil.which(name))
    is_images_python = not sys.executable.startswith(wire.RUNTIME)
    if is_images_python:
        version = sys.version.split()[0]
        text = text.replace("python3", f"python3 ({version})")
    return text or "no common development tools"
