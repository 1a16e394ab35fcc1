"""The frames in which a reply comes bit by bit: a byte for the kind, four for a length, a payload.

A WebSocket carries one frame in each message, in both directions.
"""

import struct
from collections.abc import Iterable, Iterator

HEADER = struct.Struct(">BI")
# PING only shows that the server is there. REPORT is a line of progress. OUTPUT is a program's.
# BEGIN starts one attempt's DATA, and END follows the last of that. The last frame of a reply is
# REPLY or ERROR, with the JSON that a reply without frames would have.
PING, REPORT, OUTPUT, BEGIN, DATA, END, REPLY, ERROR = range(8)
# The payload of OUTPUT starts with the number of the stream, and the offset there.
_PLACE = struct.Struct(">BQ")
# A server sends something at least this often.
PING_SECONDS = 10

Frame = tuple[int, bytes]


def pack(kind: int, payload: bytes = b"") -> bytes:
    """Return the bytes of one frame."""
    return HEADER.pack(kind, len(payload)) + payload


def unpack(message: bytes) -> Frame:
    """Return the kind and the payload of a message that is one whole frame."""
    return message[0], message[HEADER.size :]


def pack_output(stream: int, offset: int, data: bytes) -> bytes:
    """Return the frame for some of a program's output."""
    return pack(OUTPUT, _PLACE.pack(stream, offset) + data)


def unpack_output(payload: bytes) -> tuple[int, int, bytes]:
    """Return the stream, the offset and the bytes in the payload of an OUTPUT frame."""
    stream, offset = _PLACE.unpack_from(payload)
    return stream, offset, payload[_PLACE.size :]


class FrameSplitter:
    """Finds the frames in bytes that arrive in pieces of any size."""

    def __init__(self) -> None:
        # These bytes are the start of a frame that is not whole yet.
        self.rest = bytearray()

    def feed(self, piece: bytes) -> Iterator[Frame]:
        """Take more bytes, and yield each frame that they complete."""
        self.rest += piece
        while len(self.rest) >= HEADER.size:
            kind, length = HEADER.unpack_from(self.rest)
            end = HEADER.size + length
            if len(self.rest) < end:
                return
            payload = bytes(self.rest[HEADER.size : end])
            del self.rest[:end]
            yield kind, payload


def split(pieces: Iterable[bytes]) -> Iterator[Frame]:
    """Yield the frames in a stream of bytes. One that is cut off at the end is left out."""
    splitter = FrameSplitter()
    for piece in pieces:
        yield from splitter.feed(piece)
