"""The file tools. They run inside the sandbox, on the standard library of Python 3.9.

Each returns the fields of its answer, or raises OSError or ValueError with a message for the model.
"""

from __future__ import annotations

import base64
import codecs
import contextlib
import errno
import io
import json
import os
import re
import stat
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from fumehood.tools.in_sandbox import images

MAX_IMAGE = 5 * 1024 * 1024 * 3 // 4  # the API takes 5 MiB of base64
MAX_EDIT = 64 * 1024 * 1024
MAX_LINE = 2000
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_NOT_UTF8 = (
    "\n[This file is not UTF-8, so some bytes are shown as \ufffd. To see them, use iconv with its "
    "encoding.]"
)


def open_regular(path: str, flags: int) -> int:
    """Open a regular file. A FIFO would block and a device would never end."""
    try:
        fd = os.open(os.path.expanduser(path), flags | os.O_NONBLOCK, 0o666)
    except FileNotFoundError:
        raise missing(path, f"No such file or directory: {path}") from None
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


def missing(path: str, message: str) -> OSError:
    """With the real name, if one differs only in ways that cannot be seen, or in case."""

    def folded(name: str) -> str:
        name = unicodedata.normalize("NFKC", name).casefold().replace("\u2019", "'")
        return "".join(" " if c.isspace() else c for c in name if unicodedata.category(c) != "Cf")

    found = "/" * os.path.isabs(full := os.path.expanduser(path))
    with contextlib.suppress(OSError, StopIteration):
        for part in filter(None, full.split("/")):
            if not os.path.lexists(os.path.join(found, part)):
                part = next(n for n in os.listdir(found or ".") if folded(n) == folded(part))
            found = os.path.join(found, part)
        if found != full.rstrip("/"):
            message = f"{message.rstrip('.')}. Did you mean {found}? In JSON: {json.dumps(found)}"
    return FileNotFoundError(errno.ENOENT, message)


def _encoding(start: bytes) -> tuple[bytes, str]:
    """A file's byte order mark, and the encoding that it names. Nothing else is guessed."""
    return next((pair for pair in _MARKS.items() if start.startswith(pair[0])), (b"", "utf-8"))


def read(file_path: str, limit: int, view_range: list[int] | None = None) -> dict[str, Any]:
    with open(open_regular(file_path, os.O_RDONLY), "rb") as file:
        start, size = file.read(8192), os.fstat(file.fileno()).st_size
        mark, encoding = _encoding(start)
        file.seek(len(mark))
        if media_type := images.media_type(start):
            return _image(file_path, file, size, media_type)
        if encoding == "utf-8" and b"\0" in start:
            raise ValueError(f"{file_path} is binary ({size:,} bytes). Inspect it with bash.")
        first, last = view_range or (1, 0)
        errors = "surrogateescape" if encoding == "utf-8" else "replace"
        lines = lines_of(io.TextIOWrapper(file, encoding, errors, newline="\n"), MAX_LINE + 2)
        text = _numbered(lines, max(int(first), 1), int(last), limit - len(_NOT_UTF8))
    shown, count = re.subn("[\udc80-\udcff]", "\ufffd", text)
    return {"text": shown + _NOT_UTF8 * bool(count)}


def start_of(path: str, characters: int) -> str:
    """Of a text file, however it was saved."""
    with open(open_regular(path, os.O_RDONLY), "rb") as file:
        mark, encoding = _encoding(file.read(4))
        file.seek(len(mark))
        return io.TextIOWrapper(file, encoding, "replace").read(characters)


def _image(path: str, file: BinaryIO, size: int, media_type: str) -> dict[str, Any]:
    """Refuses one for the usual reasons that the API would."""
    if size > MAX_IMAGE:
        raise ValueError(
            f"{path} has {size:,} bytes, and the limit for an image is {MAX_IMAGE:,}. "
            "Scale it down first."
        )
    data = file.read()
    if {"image/png": b"IEND", "image/jpeg": b"\xff\xd9"}.get(media_type, b"") not in data:
        raise ValueError(f"{path} is an image that ends early.")
    if images.longest_side(data) > images.MAX_SIDE:
        raise ValueError(f"{path} is over 8,000 pixels wide or high. Scale it down first.")
    text = f"{path} ({media_type}, {size:,} bytes)"
    return {"text": text, "image": base64.b64encode(data).decode()}


def _numbered(lines: Iterable[str], first: int, last: int, limit: int) -> str:
    if 0 < last < first:
        raise ValueError(f"view_range ends at line {last}, before its start at line {first}.")
    shown: list[str] = []
    number = 0
    for number, line in enumerate(lines, 1):
        if 0 < last < number:
            break
        if number >= first:
            text = f"{number:6}\t{shortened(line)}"
            limit -= len(text) + 1
            if limit < 0 and shown:
                shown.append(f"[More is left out. Go on with view_range [{number}, {last}].]")
                break
            shown.append(text)
    if number and not shown:
        raise ValueError(f"view_range starts at line {first}, but the file has {number} lines.")
    return "\n".join(shown) or "(empty file)"


def lines_of(file: Any, longest: int) -> Iterator[Any]:
    """The start of each line, as text or bytes, without holding a huge one in memory."""
    while line := file.readline(longest):
        rest = line
        while rest and rest[-1:] not in ("\n", b"\n"):
            rest = file.readline(1 << 20)
        yield line


def shortened(line: str) -> str:
    text = line.rstrip("\r\n")
    if len(text) <= MAX_LINE:
        return text
    return f"{text[:MAX_LINE]} [line cut at {MAX_LINE:,} characters; use bash for the rest]"


def _load(path: str) -> tuple[bytes, str, str]:
    """A file's mark, encoding and text. Bytes that are not UTF-8 are kept, as lone surrogates."""
    with open(open_regular(path, os.O_RDONLY), "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_EDIT:
            raise ValueError(f"{path} is over the edit limit of 64 MiB. Use sed.")
        data = file.read()
    mark, encoding = _encoding(data)
    return mark, encoding, data[len(mark) :].decode(encoding, "surrogateescape")


def _is_foreign(text: str) -> bool:
    return bool(re.search("[\udc80-\udcff]", text))


def _not_utf8(path: str, why: str) -> ValueError:
    return ValueError(
        f"{path} is not UTF-8, and {why}. Nothing was changed. Use bash, with iconv or Python, "
        "and name its encoding."
    )


def write(file_path: str, content: str, limit: int) -> dict[str, Any]:
    """`read` shows neither a byte order mark nor carriage returns, so a file keeps its own."""
    mark, encoding, old = b"", "utf-8", ""
    with contextlib.suppress(OSError, ValueError):
        mark, encoding, old = _load(file_path)
    if "\ufffd" in content and _is_foreign(old):
        raise _not_utf8(file_path, "what read showed as \ufffd would be lost")
    if "\r" not in content and 2 * old.count("\r\n") > old.count("\n") and "\0" not in old:
        content = content.replace("\n", "\r\n")
    data = mark + (content.removeprefix("\ufeff") if mark else content).encode(encoding)
    store(file_path, len(data), [data])
    return {"text": f"Wrote {len(data):,} bytes to {file_path}."}


def edit(
    file_path: str, old_string: str, new_string: str, limit: int, replace_all: bool = False
) -> dict[str, Any]:
    mark, encoding, text = _load(file_path)
    if (is_foreign := _is_foreign(text)) and not (old_string + new_string).isascii():
        raise _not_utf8(file_path, "text other than ASCII would give it two encodings")
    # `read` shows no carriage returns, so the model cannot be expected to send them.
    pattern = re.compile(r"(?:\r\n|(?<!\r)\n)".join(map(re.escape, old_string.split("\n"))))
    if is_exact := "\r" in old_string:
        pattern = re.compile(re.escape(old_string))
    if not (found := list(pattern.finditer(text))):
        raise ValueError(f"old_string was not found in {file_path}. Read it and copy the text.")
    after = found[0].start() + 1 + found[0][0].startswith("\r\n")
    if not replace_all and pattern.search(text, after):
        raise ValueError(
            f"old_string occurs {max(len(found), 2)} times in {file_path}. Add surrounding text to "
            "pick one, or set replace_all."
        )
    # In Shift-JIS and its like, the second byte of a character can look like ASCII from @ on.
    before = "".join(text[max(match.start() - 1, 0) : match.start()] for match in found)
    if is_foreign and old_string[0] >= "@" and not before.isascii():
        raise _not_utf8(file_path, "the match may begin inside a character")
    text = pattern.sub(lambda match: new_string if is_exact else _fitted(new_string, match), text)
    data = mark + text.encode(encoding, "surrogateescape")
    store(file_path, len(data), [data])
    return {"text": f"Replaced {len(found)} occurrence{'s' * (len(found) > 1)} in {file_path}."}


def _fitted(new: str, match: re.Match[str]) -> str:
    """With the line endings that the match had, and further lines like the one that it ends in."""
    if "\n" not in new:
        return new
    text, endings = match.string, re.findall(r"\r?\n", match[0])
    near = text.find("\n", match.end() - 1)
    near = near if near >= 0 else text.rfind("\n")
    usual, own = "\r\n" if near > 0 and text[near - 1] == "\r" else "\n", iter(endings)
    return re.sub(r"\r?\n", lambda end: max(end[0], next(own, usual), key=len), new)
