"""The two forms of a compressed block, which is called a frame. Packs hold both.

A worker makes zstd frames. A caller makes LZ4 ones, which are a sixth larger but quicker to make
and to check: the block's length in four bytes, then LZ4's block format. No such length looks like
the start of a zstd frame.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import lz4.block
import zstandard

from fumehood.sandbox.contract.filestream import BLOCK_SIZE

quick: Callable[[bytes], bytes] = lz4.block.compress


def from_quick(frame: bytes) -> bytes:
    """Raises `ValueError` unless it is a whole block."""
    with contextlib.suppress(lz4.block.LZ4BlockError, ValueError):
        if 0 < int.from_bytes(frame[:4], "little") <= BLOCK_SIZE:
            block: bytes = lz4.block.decompress(frame)
            return block
    raise ValueError("a block is damaged")


def small() -> Callable[[bytes], bytes]:
    """A function that makes zstd frames, for one thread at a time."""
    return zstandard.ZstdCompressor(level=-1).compress


def expanded(frames: Iterable[bytes]) -> Iterator[bytes]:
    """The block of each frame of either form, or nothing for one that is damaged."""
    from_small = zstandard.ZstdDecompressor().decompress
    for frame in frames:
        block = b""
        with contextlib.suppress(ValueError, zstandard.ZstdError, MemoryError):
            block = (from_small if frame.startswith(zstandard.FRAME_HEADER) else from_quick)(frame)
        yield block
