"""Reads an image's type and size from its header.

This is plain Python 3.9, because it runs in the sandbox as well as outside it.
"""

from __future__ import annotations

import re
import struct

# The Messages API refuses an image that is more pixels wide or high than this.
MAX_SIDE = 8000
# One result has at most this many images.
MAX_PER_RESULT = 8
# Each key is a pattern for the bytes that a file of that type starts with.
_MEDIA_TYPE_BY_SIGNATURE = {
    rb"\x89PNG\r\n\x1a\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
}
# These markers open a JPEG's "start of frame" segment, which gives the size. The three that are
# taken out of the range mark other segments.
_JPEG_FRAME_MARKERS = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_JPEG_FILL_BYTE = 0xFF
# A simple WebP file, lossy or lossless, gives each side in 14 bits.
_WEBP_SIDE_BITS = 14
_WEBP_SIDE_MASK = (1 << _WEBP_SIDE_BITS) - 1


def media_type(data: bytes) -> str | None:
    """Return the media type of the PNG, JPEG, GIF or WebP that `data` starts, or else None."""
    for signature, image_type in _MEDIA_TYPE_BY_SIGNATURE.items():
        if re.match(signature, data, re.DOTALL):
            return image_type
    return None


def longest_side(data: bytes) -> int:
    """Return the larger of an image's width and height in pixels, or 0 if `data` does not say."""
    try:
        return int(max(_sides(data, media_type(data))))
    except (struct.error, IndexError):
        return 0


def _sides(data: bytes, image_type: str | None) -> tuple[int, ...]:
    """Return an image's two sides in pixels, in the order in which its format gives them.

    `image_type` is the media type. Anything but PNG, GIF and JPEG is read as WebP. Raises
    struct.error or IndexError if the header ends early.
    """
    if image_type == "image/png":
        return struct.unpack_from(">II", data, offset=16)
    if image_type == "image/gif":
        return struct.unpack_from("<HH", data, offset=6)
    if image_type == "image/jpeg":
        return _jpeg_sides(data)
    return _webp_sides(data)


def _jpeg_sides(data: bytes) -> tuple[int, ...]:
    """Return a JPEG's height and width, by skipping segments up to the "start of frame"."""
    # The first segment follows the two bytes that start the file. Each segment has a marker of two
    # bytes, and then its length, which does not count the marker.
    position = 2
    while True:
        marker = data[position + 1]
        if marker in _JPEG_FRAME_MARKERS:
            # The sides follow the marker, the length and one byte for the precision.
            return struct.unpack_from(">HH", data, position + 5)
        if marker == _JPEG_FILL_BYTE:
            position += 1
        else:
            (length,) = struct.unpack_from(">H", data, position + 2)
            position += 2 + length


def _webp_sides(data: bytes) -> tuple[int, int]:
    """Return a WebP image's width and height, from an extended, a lossless or a lossy header."""
    chunk_type = data[12:16]
    if chunk_type == b"VP8X":
        # The extended format stores each side less one, in three bytes.
        width = 1 + int.from_bytes(data[24:27], "little")
        height = 1 + int.from_bytes(data[27:30], "little")
        return width, height
    if chunk_type == b"VP8L":
        # The lossless format packs both sides, each less one, into one number.
        (bits,) = struct.unpack_from("<I", data, offset=21)
        width = 1 + (bits & _WEBP_SIDE_MASK)
        height = 1 + ((bits >> _WEBP_SIDE_BITS) & _WEBP_SIDE_MASK)
        return width, height
    width, height = struct.unpack_from("<HH", data, offset=26)
    return width & _WEBP_SIDE_MASK, height & _WEBP_SIDE_MASK
