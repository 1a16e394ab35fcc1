"""The tools `read`, `write` and `edit`. They run in the sandbox, on Python 3.9's standard library.

The guest calls a tool's function with the tool's input and `limit`, which is the most characters
that the answer's text should have. The function returns the fields of its answer, or raises OSError
or ValueError with a message for the model.

Bytes that are not valid UTF-8 are decoded with "surrogateescape". Each becomes a lone surrogate,
which encodes back to the same byte, so an edit leaves such bytes as they were.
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

from fumehood.tools.in_sandbox import image_files, notebooks

# The Messages API takes 5 MiB of base64 for an image. Base64 turns 3 bytes into 4 characters.
MAX_IMAGE_BYTES = 5 * 1024 * 1024 * 3 // 4
MAX_EDIT_BYTES = 64 * 1024 * 1024
MAX_LINE_CHARACTERS = 2000
_MAX_NOTEBOOK_BYTES = 128 * 1024 * 1024

# `read` looks at this many bytes to tell whether a file is an image, binary or text.
_SNIFF_BYTES = 8192
# The rest of a line that is too long is read and dropped in pieces of this size.
_SKIP_SIZE = 1024 * 1024
_LONGEST_BOM_BYTES = 4
# UTF-32's little-endian byte order mark (BOM) starts with UTF-16's, so it has to be tried first.
_ENCODING_BY_BOM = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# An image of one of these types is incomplete unless it contains its end marker.
_IMAGE_END_MARKERS = {"image/png": b"IEND", "image/jpeg": b"\xff\xd9"}
# This pattern matches what "surrogateescape" makes of a byte that it cannot decode.
_UNDECODABLE_BYTE = "[\udc80-\udcff]"
# This pattern matches a CRLF or an LF, and never the second half of a CRLF.
_ANY_LINE_ENDING = r"(?:\r\n|(?<!\r)\n)"
_NOT_UTF8_NOTE = (
    "\n[This file is not UTF-8, so some bytes are shown as \ufffd. To see them, use iconv with its "
    "encoding.]"
)


def open_regular(path: str, flags: int) -> int:
    """Open the regular file at `path` with the `os.open` flags, and return its descriptor.

    A leading `~` is expanded. Raises OSError if the path is missing or is not a regular file,
    because a FIFO would block and a device would never end.
    """
    try:
        fd = os.open(os.path.expanduser(path), flags | os.O_NONBLOCK, 0o666)
    except FileNotFoundError:
        raise not_found_error(path, f"No such file or directory: {path}") from None
    mode = os.fstat(fd).st_mode
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, "Is a directory", path)
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)
    return fd


def store(path: str, size: int, chunks: Iterable[bytes]) -> None:
    """Write `chunks`, `size` bytes in all, to the file at `path`, creating any missing folders.

    The file is written in place, to keep its links and mode. The space is reserved first, so a
    full disk raises OSError before any of the old content is overwritten.
    """
    path = os.path.expanduser(path)
    is_new = not os.path.lexists(path)
    # If a file stands where a folder should be, the open below gives the better error.
    with contextlib.suppress(FileExistsError):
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


def not_found_error(path: str, message: str) -> OSError:
    """Return a FileNotFoundError with `message`, for the caller to raise about `path`.

    If a path exists that differs only in case, or in ways that cannot be seen, the error goes on
    to suggest that path.
    """
    if lookalike := _find_lookalike_path(os.path.expanduser(path)):
        suggestion = f"Did you mean {lookalike}? In JSON: {json.dumps(lookalike)}"
        message = f"{message.rstrip('.')}. {suggestion}"
    return FileNotFoundError(errno.ENOENT, message)


def _find_lookalike_path(path: str) -> str | None:
    """Return an existing path that looks like `path` but is spelled differently, or else None."""
    found = "/" if os.path.isabs(path) else ""
    try:
        for name in filter(None, path.split("/")):
            if not os.path.lexists(os.path.join(found, name)):
                wanted = _fold_name(name)
                entries = os.listdir(found or ".")
                name = next(entry for entry in entries if _fold_name(entry) == wanted)
            found = os.path.join(found, name)
    except (OSError, StopIteration):
        return None
    return None if found == path.rstrip("/") else found


def _fold_name(name: str) -> str:
    """Return a form of a file name that is equal for all names that look alike.

    It ignores case, Unicode composition, curly apostrophes, the kind of space, and invisible
    formatting characters such as the zero-width space.
    """
    name = unicodedata.normalize("NFKC", name).casefold().replace("\u2019", "'")
    visible = (character for character in name if unicodedata.category(character) != "Cf")
    return "".join(" " if character.isspace() else character for character in visible)


def _detect_encoding(start: bytes) -> tuple[bytes, str]:
    """Return the byte order mark in a file's first bytes, and the encoding that the mark names.

    Without a mark the result is `(b"", "utf-8")`, as no other encoding is ever guessed.
    """
    for bom, encoding in _ENCODING_BY_BOM.items():
        if start.startswith(bom):
            return bom, encoding
    return b"", "utf-8"


def read(file_path: str, limit: int, view_range: list[int] | None = None) -> dict[str, Any]:
    """Run the `read` tool: return a file's numbered lines as "text", within `limit` characters.

    `view_range` is the first and the last line to show, counted from 1. A last line of 0 or less
    means the end of the file. For an image, "text" is a caption and "images" has the file in
    base64. For a notebook, the range counts cells, and "images" has their pictures.
    Raises ValueError for another binary file, an unusable image or an impossible range, and
    OSError if the file cannot be opened.
    """
    with open(open_regular(file_path, os.O_RDONLY), "rb") as file:
        start = file.read(_SNIFF_BYTES)
        size = os.fstat(file.fileno()).st_size
        bom, encoding = _detect_encoding(start)
        file.seek(len(bom))
        if media_type := image_files.media_type(start):
            return _read_image(file_path, file, size, media_type)
        if encoding == "utf-8" and b"\0" in start:
            raise ValueError(f"{file_path} is binary ({size:,} bytes). Inspect it with bash.")
        first, last = view_range or (1, 0)
        if file_path.lower().endswith(".ipynb") and size <= _MAX_NOTEBOOK_BYTES:
            if cells := _notebook_cells(file):
                return _read_cells(cells, max(int(first), 1), int(last), limit)
            file.seek(len(bom))
        errors = "surrogateescape" if encoding == "utf-8" else "replace"
        decoded = io.TextIOWrapper(file, encoding, errors, newline="\n")
        lines = read_lines(decoded, MAX_LINE_CHARACTERS + len("\r\n"))
        text = _number_lines(lines, max(int(first), 1), int(last), limit - len(_NOT_UTF8_NOTE))
    text, replaced_count = re.subn(_UNDECODABLE_BYTE, "\ufffd", text)
    if replaced_count:
        text += _NOT_UTF8_NOTE
    return {"text": text}


def _notebook_cells(file: BinaryIO) -> list[notebooks.Cell]:
    """Return the cells of an open notebook, or none if it is broken and must be read as text."""
    try:
        return list(notebooks.cells_of(json.load(file)))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []


def _read_cells(cells: list[notebooks.Cell], first: int, last: int, limit: int) -> dict[str, Any]:
    """Return the answer of `read` for a notebook's cells from `first` to `last`, counted from 1.

    It ends early, with a note that says how to go on, once the text or the pictures fill a result.
    Raises ValueError if the range has no cell.
    """
    chosen = cells[first - 1 : last if last > 0 else None]
    if not chosen:
        raise ValueError(f"view_range counts a notebook's cells, and this one has {len(cells)}.")
    text = f"[A notebook of {len(cells)} cells, which view_range counts. On disk it is JSON.]\n"
    images: list[str] = []
    for number, cell in enumerate(chosen, first):
        pictures = [picture for picture in cell.pictures if _is_usable_picture(picture)]
        is_full = len(text + cell.text) > limit or not _fit_in_result(images + pictures)
        if is_full and number > first:
            text += f"[More cells follow. Go on with view_range [{number}, 0].]"
            break
        while not _fit_in_result(images + pictures):
            pictures.pop()
        text += cell.text
        if len(pictures) < len(cell.pictures):
            text += f"[Only {len(pictures)} of this cell's pictures can be shown.]\n"
        images += pictures
    return {"text": text, "images": images}


def _fit_in_result(pictures: list[str]) -> bool:
    """Return whether one result can carry all these pictures, which are in base64."""
    size = sum(map(len, pictures)) * 3 // 4
    return len(pictures) <= image_files.MAX_PER_RESULT and size <= MAX_IMAGE_BYTES


def _is_usable_picture(encoded: str) -> bool:
    """Return whether a picture in base64 is one that the Messages API would take."""
    try:
        data = base64.b64decode(encoded, validate=True)
        media_type = image_files.media_type(data)
        return bool(media_type and _read_image("", io.BytesIO(data), len(data), media_type))
    except ValueError:
        return False


def read_text_start(path: str, characters: int) -> str:
    """Return the first `characters` characters of a text file.

    The file is decoded as its byte order mark says, or else as UTF-8. Bytes that cannot be decoded
    become U+FFFD, and every line ending becomes an LF.
    """
    with open(open_regular(path, os.O_RDONLY), "rb") as file:
        bom, encoding = _detect_encoding(file.read(_LONGEST_BOM_BYTES))
        file.seek(len(bom))
        return io.TextIOWrapper(file, encoding, "replace").read(characters)


def _read_image(path: str, file: BinaryIO, size: int, media_type: str) -> dict[str, Any]:
    """Return the answer of `read` for an open image: a caption as "text", and base64 in "images".

    Raises ValueError for the usual reasons that the Messages API would refuse the image: it has
    too many bytes, it ends early, or it is too wide or high.
    """
    if size > MAX_IMAGE_BYTES:
        raise ValueError(
            f"{path} has {size:,} bytes, and the limit for an image is {MAX_IMAGE_BYTES:,}. "
            "Scale it down first."
        )
    data = file.read()
    end_marker = _IMAGE_END_MARKERS.get(media_type)
    if end_marker and end_marker not in data:
        raise ValueError(f"{path} is an image that ends early.")
    if image_files.longest_side(data) > image_files.MAX_SIDE:
        raise ValueError(f"{path} is over 8,000 pixels wide or high. Scale it down first.")
    caption = f"{path} ({media_type}, {size:,} bytes)"
    return {"text": caption, "images": [base64.b64encode(data).decode()]}


def _number_lines(lines: Iterable[str], first: int, last: int, limit: int) -> str:
    """Return the lines from `first` to `last` as one text, each after its line number.

    Lines are counted from 1, and a `last` of 0 or less means the end. At least one line is shown.
    Where `limit` characters would be passed, the text ends with a note that says how to go on.
    Raises ValueError if the range ends before it starts, or starts after the final line.
    """
    if 0 < last < first:
        raise ValueError(f"view_range ends at line {last}, before its start at line {first}.")
    shown: list[str] = []
    room = limit
    number = 0
    for number, line in enumerate(lines, 1):
        if 0 < last < number:
            break
        if number >= first:
            text = f"{number:6}\t{shorten_line(line)}"
            room -= len(text) + 1
            if room < 0 and shown:
                shown.append(f"[More is left out. Go on with view_range [{number}, {last}].]")
                break
            shown.append(text)
    if number and not shown:
        raise ValueError(f"view_range starts at line {first}, but the file has {number} lines.")
    return "\n".join(shown) or "(empty file)"


def read_lines(file: Any, max_length: int) -> Iterator[Any]:
    """Yield each line of an open text or binary file, cut to `max_length` characters or bytes.

    The rest of a longer line is skipped in pieces, so a huge line is never in memory as a whole.
    """
    while line := file.readline(max_length):
        piece = line
        while piece and piece[-1:] not in ("\n", b"\n"):
            piece = file.readline(_SKIP_SIZE)
        yield line


def shorten_line(line: str) -> str:
    """Return `line` without its ending. If it is too long to show, cut it and add a note."""
    text = line.rstrip("\r\n")
    if len(text) <= MAX_LINE_CHARACTERS:
        return text
    note = f"[line cut at {MAX_LINE_CHARACTERS:,} characters; use bash for the rest]"
    return f"{text[:MAX_LINE_CHARACTERS]} {note}"


def _load_text(path: str) -> tuple[bytes, str, str]:
    """Read a whole file, and return its byte order mark (or b""), its encoding and its text.

    Bytes that are not UTF-8 are kept in the text, as lone surrogates. Raises ValueError if the
    file is too large to edit.
    """
    with open(open_regular(path, os.O_RDONLY), "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_EDIT_BYTES:
            raise ValueError(f"{path} is over the edit limit of 64 MiB. Use sed.")
        data = file.read()
    bom, encoding = _detect_encoding(data)
    return bom, encoding, data[len(bom) :].decode(encoding, "surrogateescape")


def _has_undecodable_bytes(text: str) -> bool:
    """Return whether `text`, decoded with "surrogateescape", had bytes that are not UTF-8."""
    return bool(re.search(_UNDECODABLE_BYTE, text))


def _not_utf8_error(path: str, why: str) -> ValueError:
    """Return the error that refuses to change a file that is not UTF-8. `why` names the risk."""
    return ValueError(
        f"{path} is not UTF-8, and {why}. Nothing was changed. Use bash, with iconv or Python, "
        "and name its encoding."
    )


def write(file_path: str, content: str, limit: int) -> dict[str, Any]:
    """Run the `write` tool: create or overwrite a file, and return a confirmation as "text".

    An existing file keeps its byte order mark, its encoding and its CRLF line endings, because
    `read` shows none of them to the model. Raises ValueError if `content` would put U+FFFD in the
    place of bytes that are not UTF-8. `limit` is unused, but every file tool is given one.
    """
    try:
        bom, encoding, old_text = _load_text(file_path)
    except (OSError, ValueError):
        bom = b""
        encoding = "utf-8"
        old_text = ""
    if "\ufffd" in content and _has_undecodable_bytes(old_text):
        raise _not_utf8_error(file_path, "what read showed as \ufffd would be lost")
    if "\r" not in content and _is_crlf_text(old_text):
        content = content.replace("\n", "\r\n")
    if bom:
        content = content.removeprefix("\ufeff")
    data = bom + content.encode(encoding)
    store(file_path, len(data), [data])
    return {"text": f"Wrote {len(data):,} bytes to {file_path}."}


def _is_crlf_text(text: str) -> bool:
    """Return whether most lines of `text` end in CRLF, and no NUL shows it to be binary."""
    return 2 * text.count("\r\n") > text.count("\n") and "\0" not in text


def edit(
    file_path: str, old_string: str, new_string: str, limit: int, replace_all: bool = False
) -> dict[str, Any]:
    """Run the `edit` tool: replace `old_string` in a file, and return a confirmation as "text".

    `read` shows no carriage returns, so the model cannot be expected to send them. Unless
    `old_string` has one, its line endings match both LF and CRLF, and `new_string` is given the
    file's own endings. `limit` is unused, but every file tool is given one.

    Raises ValueError if `old_string` is not found, if it occurs more than once without
    `replace_all`, or if the edit could damage a file that is not UTF-8.
    """
    bom, encoding, text = _load_text(file_path)
    is_unknown_encoding = _has_undecodable_bytes(text)
    if is_unknown_encoding and not (old_string + new_string).isascii():
        raise _not_utf8_error(file_path, "text other than ASCII would give it two encodings")

    has_exact_endings = "\r" in old_string
    if has_exact_endings:
        pattern = re.compile(re.escape(old_string))
    else:
        escaped_lines = map(re.escape, old_string.split("\n"))
        pattern = re.compile(_ANY_LINE_ENDING.join(escaped_lines))
    matches = list(pattern.finditer(text))
    if not matches:
        raise ValueError(f"old_string was not found in {file_path}. Read it and copy the text.")
    if not replace_all and _occurs_again(matches[0]):
        # `matches` leaves out overlapping occurrences, so it may have only one.
        count = max(len(matches), 2)
        raise ValueError(
            f"old_string occurs {count} times in {file_path}. Add surrounding text to "
            "pick one, or set replace_all."
        )
    if is_unknown_encoding and _may_begin_inside_character(old_string, matches):
        raise _not_utf8_error(file_path, "the match may begin inside a character")

    def replacement(match: re.Match[str]) -> str:
        """Return the text that takes the place of one occurrence of `old_string`."""
        return new_string if has_exact_endings else _fit_line_endings(new_string, match)

    text = pattern.sub(replacement, text)
    data = bom + text.encode(encoding, "surrogateescape")
    store(file_path, len(data), [data])
    noun = "occurrences" if len(matches) > 1 else "occurrence"
    return {"text": f"Replaced {len(matches)} {noun} in {file_path}."}


def _occurs_again(match: re.Match[str]) -> bool:
    """Return whether the pattern of `match` also matches later in the text, even overlapping it."""
    step = 2 if match[0].startswith("\r\n") else 1
    return bool(match.re.search(match.string, match.start() + step))


def _may_begin_inside_character(old_string: str, matches: list[re.Match[str]]) -> bool:
    """Return whether a match of `old_string` may start on the second byte of a two-byte character.

    In Shift-JIS and similar encodings, a second byte can look like any ASCII character from "@" on.
    So a match is suspect if it starts with such a character, right after a byte that is not ASCII.
    """
    if old_string[0] < "@":
        return False
    preceding = (match.string[match.start() - 1] for match in matches if match.start() > 0)
    return not all(character.isascii() for character in preceding)


def _fit_line_endings(new_string: str, match: re.Match[str]) -> str:
    """Return `new_string` with the line endings of the text that it replaces, which is `match`.

    Its lines take the endings within the match, in order. Any further lines take the ending of the
    line in which the match ends. A CRLF that `new_string` has already is kept.
    """
    if "\n" not in new_string:
        return new_string
    matched_endings = iter(re.findall(r"\r?\n", match[0]))
    further_ending = _line_ending_at(match.string, match.end() - 1)

    def fitted_ending(given: re.Match[str]) -> str:
        """Return the ending for the next line: CRLF if the new or the old text has one there."""
        old_ending = next(matched_endings, further_ending)
        return "\r\n" if given[0] == "\r\n" else old_ending

    return re.sub(r"\r?\n", fitted_ending, new_string)


def _line_ending_at(text: str, position: int) -> str:
    """Return the ending, CRLF or LF, of the line of `text` that contains `position`.

    A final line without an ending counts as ending like the line before it, or in LF if it is the
    only line.
    """
    newline = text.find("\n", position)
    if newline < 0:
        newline = text.rfind("\n")
    return "\r\n" if newline > 0 and text[newline - 1] == "\r" else "\n"
