"""What an image's first bytes say of it. It is plain Python 3.9, as the sandbox uses it too."""

from __future__ import annotations

import re
import struct

MAX_SIDE = 8000  # pixels
_TYPES = {
    rb"\x89PNG\r\n\x1a\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
}
_JPEG_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}


def media_type(data: bytes) -> str | None:
    return next((kind for magic, kind in _TYPES.items() if re.match(magic, data, re.DOTALL)), None)


def longest_side(data: bytes) -> int:
    """In pixels, or 0 if the image does not say."""
    try:
        return int(max(_size(data, media_type(data))))
    except (struct.error, IndexError):
        return 0


def _size(data: bytes, kind: str | None) -> tuple[int, ...]:
    if kind == "image/png":
        return struct.unpack_from(">II", data, 16)
    if kind == "image/gif":
        return struct.unpack_from("<HH", data, 6)
    if kind == "image/jpeg":
        at = 2
        while (marker := data[at + 1]) not in _JPEG_FRAMES:
            at += 1 if marker == 0xFF else 2 + struct.unpack_from(">H", data, at + 2)[0]
        return struct.unpack_from(">HH", data, at + 5)
    if data[12:16] == b"VP8X":
        return tuple(1 + int.from_bytes(data[at : at + 3], "little") for at in (24, 27))
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    return tuple(side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
