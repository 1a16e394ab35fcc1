"""The size of the pieces in which bytes travel between a caller, a server and a worker."""

from collections.abc import Iterator

# A piece is large enough to be quick, and far below the limit on a WebSocket's message.
PIECE_BYTES = 256 * 1024


def in_pieces(data: bytes) -> Iterator[bytes]:
    """Yield `data` in order, in pieces of at most `PIECE_BYTES`."""
    for start in range(0, len(data), PIECE_BYTES):
        yield data[start : start + PIECE_BYTES]
