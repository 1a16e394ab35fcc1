"""Remembers what a worker has read of each image, so that the next sandbox need not read it."""

import collections
import threading
from collections.abc import Hashable
from typing import NamedTuple

from fumehood.sandbox.checkpoints.blocks import Blocks
from fumehood.sandbox.checkpoints.editor import Roots
from fumehood.sandbox.config.values import MIB

_MAX_BYTES = 128 * MIB
# A listing with more bytes of blocks than this is not kept.
MAX_LISTING_BYTES = 32 * MIB


class ImageListing(NamedTuple):
    """Some folders of an image, as stored trees."""

    roots: Roots
    # The trees are made of these blocks. A sandbox that takes the trees must put the blocks too.
    blocks: list[bytes]
    # For the system, this is a guest's description of its index.
    description: bytes = b""

    def put_into(self, blocks: Blocks) -> Roots:
        """Queue the listing's blocks to be stored for a sandbox, and return the listing's roots."""
        for block in self.blocks:
            blocks.put(block)
        return self.roots

    @property
    def size(self) -> int:
        """Return how many bytes of the worker's memory the listing takes."""
        return sum(map(len, self.blocks)) + len(self.description)


class ImageListings:
    """The listings that were most recently used. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listings: collections.OrderedDict[Hashable, ImageListing] = collections.OrderedDict()

    def get(self, key: Hashable) -> ImageListing | None:
        """Return the listing that was kept under a key, or None."""
        with self._lock:
            if key in self._listings:
                self._listings.move_to_end(key)
            return self._listings.get(key)

    def keep(self, key: Hashable, listing: ImageListing) -> None:
        """Keep a listing under a key, and forget the stalest while there are too many bytes."""
        with self._lock:
            self._listings[key] = listing
            while sum(each.size for each in self._listings.values()) > _MAX_BYTES:
                self._listings.popitem(last=False)
