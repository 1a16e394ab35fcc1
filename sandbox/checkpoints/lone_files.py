"""Stores a stream of bytes as a tree with one file, which gc keeps for as long as it is staged."""

from collections.abc import Iterable, Iterator

from fumehood.sandbox.checkpoints.tree import Content, Trees, ref_of
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK_SIZE

_NAME = b"data"
_BLOCKS_PER_READ = 16


def put(trees: Trees, chunks: Iterable[bytes]) -> bytes:
    """Write `chunks` to the store as one file, and return the ref of its tree. Raises `Failure`."""
    content: Content = []
    unstored = bytearray()
    for chunk in chunks:
        unstored += chunk
        while len(unstored) >= BLOCK_SIZE:
            block = bytes(unstored[:BLOCK_SIZE])
            content.append((len(content) * BLOCK_SIZE, trees.blocks.put(block)))
            del unstored[:BLOCK_SIZE]
    size = len(content) * BLOCK_SIZE + len(unstored)
    if unstored:
        content.append((len(content) * BLOCK_SIZE, trees.blocks.put(bytes(unstored))))
    entry = filestream.meta(filestream.FILE, size=size) + trees.put_content(content)
    tree = trees.update_folder(b"", {_NAME: entry})
    trees.blocks.flush()
    return tree


def read(trees: Trees, tree: bytes) -> Iterator[bytes]:
    """Yield the bytes that `put` has stored as `tree`. Raises `Failure`."""
    digests = [digest for _, digest in trees.content(ref_of(trees.listing(tree)[_NAME]))]
    for start in range(0, len(digests), _BLOCKS_PER_READ):
        wanted = digests[start : start + _BLOCKS_PER_READ]
        blocks = trees.blocks.read(wanted)
        yield from (blocks[digest] for digest in wanted)
