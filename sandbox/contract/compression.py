"""Compresses and decompresses blocks. A compressed block is called a frame.

There are two forms of frame, and packs hold both. A worker makes zstd frames. A caller makes LZ4
ones, which are a sixth larger but quicker to make and to check: the block's length in four bytes,
then LZ4's block format. No such length looks like the start of a zstd frame.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import lz4.block
import zstandard

from fumehood.sandbox.contract.filestream import BLOCK_SIZE

_LZ4_LENGTH_BYTES = 4
_ZSTD_LEVEL = -1

# This function compresses a block into an LZ4 frame.
compress_lz4: Callable[[bytes], bytes] = lz4.block.compress


def decompress_lz4(frame: bytes) -> bytes:
    """Decompress an LZ4 frame, and return its block.

    Raises `ValueError` unless the frame holds one whole block, of 1 to `BLOCK_SIZE` bytes.
    """
    block_length = int.from_bytes(frame[:_LZ4_LENGTH_BYTES], "little")
    if 0 < block_length <= BLOCK_SIZE:
        with contextlib.suppress(lz4.block.LZ4BlockError, ValueError):
            block: bytes = lz4.block.decompress(frame)
            return block
    raise ValueError("a block is damaged")


def zstd_compressor() -> Callable[[bytes], bytes]:
    """Return a function that compresses a block into a zstd frame, for one thread at a time."""
    return zstandard.ZstdCompressor(level=_ZSTD_LEVEL).compress


def decompress_frames(frames: Iterable[bytes]) -> Iterator[bytes]:
    """Decompress each zstd or LZ4 frame, and yield its block. A damaged frame gives empty bytes."""
    decompress_zstd = zstandard.ZstdDecompressor().decompress
    for frame in frames:
        try:
            if frame.startswith(zstandard.FRAME_HEADER):
                block = decompress_zstd(frame)
            else:
                block = decompress_lz4(frame)
        except (ValueError, zstandard.ZstdError, MemoryError):
            block = b""
        yield block
