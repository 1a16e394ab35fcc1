"""The file tools. They run inside the sandbox, on the standard library of Python 3.9.

Each returns the fields of its answer, or raises OSError or ValueError with a message for the model.
"""

from __future__ import annotations

import base64
import contextlib
import errno
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

MAX_IMAGE = 5 * 1024 * 1024 * 3 // 4  # the API takes 5 MiB of base64
MAX_EDIT = 64 * 1024 * 1024
MAX_LINE = 2000
MAX_MATCHES = 500
_IMAGES = {
    rb"\x89PNG\r\n\x1a\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
}


def open_regular(path: str, flags: int) -> int:
    """Open a regular file. A FIFO would block and a device would never end."""
    fd = os.open(os.path.expanduser(path), flags | os.O_NONBLOCK, 0o666)
    mode = os.fstat(fd).st_mode
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, "Is a directory", path)
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)
    return fd


def store(path: str, size: int, chunks: Iterable[bytes]) -> None:
    """Write in place, to keep links and modes, but only once the space is certain."""
    path = os.path.expanduser(path)
    is_new = not os.path.lexists(path)
    with contextlib.suppress(FileExistsError):  # opening the file gives the better error
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(open_regular(path, os.O_WRONLY | os.O_CREAT), "wb") as file:
        try:
            if size:
                os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if is_new:
                os.unlink(path)
            raise OSError(error.errno, error.strerror, path) from None
        file.writelines(chunks)
        file.truncate()


def read(file_path: str, limit: int, view_range: list[int] | None = None) -> dict[str, Any]:
    with open(open_regular(file_path, os.O_RDONLY), "rb") as file:
        start = file.read(8192)
        size = os.fstat(file.fileno()).st_size
        file.seek(0)
        for magic, media_type in _IMAGES.items():
            if re.match(magic, start, re.DOTALL):
                if size > MAX_IMAGE:
                    raise ValueError(
                        f"{file_path} has {size:,} bytes, and the limit for an image is "
                        f"{MAX_IMAGE:,}. Scale it down first."
                    )
                _check_image(file_path, data := file.read(), media_type)
                image = base64.b64encode(data).decode()
                return {"text": f"{file_path} ({media_type}, {size:,} bytes)", "image": image}
        if b"\0" in start:
            raise ValueError(f"{file_path} is binary ({size:,} bytes). Inspect it with bash.")
        first, last = view_range or (1, 0)
        return {"text": _numbered(file, max(int(first), 1), int(last), limit)}


def _check_image(path: str, data: bytes, media_type: str) -> None:
    """The usual reasons for the API to refuse one."""
    if {"image/png": b"IEND", "image/jpeg": b"\xff\xd9"}.get(media_type, b"") not in data:
        raise ValueError(f"{path} is an image that ends early.")
    if media_type == "image/png" and max(data[16:20], data[20:24]) > (8000).to_bytes(4, "big"):
        raise ValueError(f"{path} is over 8,000 pixels wide or high. Scale it down first.")


def _numbered(file: BinaryIO, first: int, last: int, limit: int) -> str:
    if 0 < last < first:
        raise ValueError(f"view_range ends at line {last}, before its start at line {first}.")
    shown: list[str] = []
    number = 0
    for number, line in enumerate(_lines(file), 1):
        if 0 < last < number:
            break
        if number >= first:
            text = f"{number:6}\t{_shortened(line)}"
            limit -= len(text) + 1
            if limit < 0 and shown:
                left = os.fstat(file.fileno()).st_size - file.tell() + len(line)
                shown.append(
                    f"[{left:,} more bytes left out. Go on with view_range [{number}, {last}].]"
                )
                break
            shown.append(text)
    if number and not shown:
        raise ValueError(f"view_range starts at line {first}, but the file has {number} lines.")
    return "\n".join(shown) or "(empty file)"


def _lines(file: Any) -> Iterator[bytes]:
    """The start of each line, without holding a huge one in memory."""
    while line := file.readline(MAX_LINE * 8):
        rest = line
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(1 << 20)
        yield line


def _shortened(line: bytes) -> str:
    text = line.decode("utf-8-sig", "replace").rstrip("\r\n")
    if len(text) <= MAX_LINE:
        return text
    return f"{text[:MAX_LINE]} [line cut at {MAX_LINE:,} characters; use bash for the rest]"


def write(file_path: str, content: str, limit: int) -> dict[str, Any]:
    data = content.encode()
    store(file_path, len(data), [data])
    return {"text": f"Wrote {len(data):,} bytes to {file_path}."}


def edit(
    file_path: str, old_string: str, new_string: str, limit: int, replace_all: bool = False
) -> dict[str, Any]:
    with open(open_regular(file_path, os.O_RDONLY), "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_EDIT:
            raise ValueError(f"{file_path} is over the edit limit of 64 MiB. Use sed.")
        data = file.read()
    old, new = old_string.encode(), new_string.encode()
    # `read` shows no carriage returns, so the model cannot be expected to send them.
    if b"\r\n" in data and (old not in data or data.count(b"\r\n") == data.count(b"\n")):
        old, new = (re.sub(rb"\r?\n", b"\r\n", text) for text in (old, new))
    count = data.count(old)
    if not count:
        raise ValueError(f"old_string was not found in {file_path}. Read it and copy the text.")
    if not replace_all and data.find(old) != data.rfind(old):
        raise ValueError(
            f"old_string occurs {max(count, 2)} times in {file_path}. Add surrounding text to "
            "pick one, or set replace_all."
        )
    data = data.replace(old, new)
    store(file_path, len(data), [data])
    return {"text": f"Replaced {count} occurrence{'s' * (count > 1)} in {file_path}."}


def glob(pattern: str, limit: int, path: str = ".") -> dict[str, Any]:
    root = Path(path).expanduser()
    if not root.is_dir():
        raise ValueError(f"{path} is not a folder.")
    found: set[Path] = set()
    for choice in _without_braces(os.path.expanduser(pattern)):
        base = Path("/") if choice.startswith("/") else root
        choice += "/*" if choice.endswith("**") else ""
        matches = base.glob(choice.lstrip("/") or "*")
        found.update(
            p for p in matches if ".git" in choice or ".git" not in p.relative_to(base).parts
        )
    paths = sorted(found, key=lambda p: (-p.lstat().st_mtime_ns, p))
    lines = [str(p) for p in paths[:MAX_MATCHES]]
    if len(paths) > MAX_MATCHES:
        lines.append(f"[{len(paths) - MAX_MATCHES:,} older matches left out]")
    return {"text": "\n".join(lines) or "No matches."}


def _without_braces(pattern: str) -> list[str]:
    braces = re.search(r"\{([^{}]*,[^{}]*)\}", pattern)
    if not braces:
        return [pattern]
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    return [p for part in braces[1].split(",") for p in _without_braces(before + part + after)]


def _on_path(name: str) -> list[str] | None:
    return [name] if shutil.which(name) else None


find_searcher = _on_path  # the guest knows of more


def grep(pattern: str, limit: int, path: str = ".") -> dict[str, Any]:
    path = os.path.expanduser(path)
    if not os.path.isdir(path):
        os.close(open_regular(path, os.O_RDONLY))
    if rg := find_searcher("rg"):
        command = [*rg, "-nH", "--no-heading", "--hidden", "--glob=!.git", "--no-messages"]
    else:
        command = [*(find_searcher("grep") or ["grep"]), "-rnHIEs"]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*command, "-e", pattern, "--", path], stdout=pipe, stderr=pipe
    ) as search:
        lines: list[str] = []
        for line in _lines(search.stdout):
            lines.append(_shortened(line).removeprefix("./"))
            limit -= len(lines[-1]) + 1
            if limit < 0 or len(lines) > MAX_MATCHES:
                lines[-1] = "[more matches left out; narrow the pattern or the path]"
                search.kill()
                break
        complaint = search.communicate()[1].decode(errors="replace").strip()
    if complaint and not lines:
        raise ValueError(complaint)
    return {"text": "\n".join(lines) or "No matches."}
