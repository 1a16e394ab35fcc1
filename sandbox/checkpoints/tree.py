"""Stores folders as blocks.

A folder is named by the hash of its listing. So equal folders are stored once, and two trees are
compared without looking into what they share.

An entry is what a folder has under one name: a packed `filestream` meta, whose first byte is the
kind, and then a ref. A ref names the content. The ref of

    a folder     is the hash of its node, or b"" if the folder is empty
    a symlink    is the hash of its target
    a file       is the hash of its one block, or b"" if it has none, or else "L" and the hashes of
                 its block lists. A block list is a block of (offset, hash) rows.

A node is the block that lists a folder. A leaf node is "L" and the entries with their names. A
large folder's node is "S" and the refs of sixteen shards, between which the names are divided by
their CRC. Each shard is itself a node.
"""

import collections
import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator

from fumehood.sandbox.checkpoints.blocks import Blocks
from fumehood.sandbox.contract.filestream import BLOCK_SIZE, FOLDER, META

# A parsed node is either a leaf's entries, keyed by name, or the refs of a large folder's shards.
Node = dict[bytes, bytes] | list[bytes]
# A file's content is the offset and the hash of each of its blocks.
Content = list[tuple[int, bytes]]
# A difference is a path, its old entry and its new entry. None means that the path is absent.
Difference = tuple[bytes, bytes | None, bytes | None]

HASH_BYTES = 32
# A walk of a tree reads this many nodes from the store together.
NODES_PER_READ = 200

_MAX_LEAF_ENTRIES = 128
_ROWS_PER_BLOCK_LIST = 1024
# Each level of shards uses four bits of a name's 32-bit CRC, so there can be eight levels.
_SHARD_BITS = 4
_SHARD_COUNT = 16
_MAX_SHARD_DEPTH = 8

_LEAF_TAG = b"L"
_SHARDS_TAG = b"S"
_BLOCK_LISTS_TAG = b"L"
# In a leaf, each name and its entry come after their two lengths.
_LEAF_LENGTHS = struct.Struct(">BI")
_BLOCK_LIST_ROW = struct.Struct(">Q32s")

# Besides its entries, a cached node counts as this many more.
_CACHE_OVERHEAD_ENTRIES = 2


def ref_of(entry: bytes) -> bytes:
    """Return the ref that names an entry's content, which is all that follows the entry's meta."""
    return entry[META.size :]


def is_folder(entry: bytes | None) -> bool:
    """Return whether an entry is a folder's. None, for an absent path, is not."""
    return bool(entry and entry[0] == FOLDER)


def folder_ref(entry: bytes | None) -> bytes:
    """Return the ref in a folder's entry. Any other entry, or None, gives the empty folder's."""
    return entry[META.size :] if entry and entry[0] == FOLDER else b""


def block_list_hashes(ref: bytes) -> list[bytes]:
    """Return the hashes of the block lists in a file's ref, or [] if it names one block or none."""
    # A ref with block lists starts with a one-byte tag, so it is not a whole number of hashes.
    if len(ref) % HASH_BYTES == 0:
        return []
    starts = range(len(_BLOCK_LISTS_TAG), len(ref), HASH_BYTES)
    return [ref[start : start + HASH_BYTES] for start in starts]


class NodeCache:
    """The parsed nodes that a worker has used most recently. Safe to share between threads."""

    def __init__(self, entries: int = 80_000) -> None:
        """Make an empty cache, whose nodes may have about this many entries in all."""
        self._nodes: collections.OrderedDict[bytes, Node] = collections.OrderedDict()
        self._free_entries = entries
        self._lock = threading.Lock()

    def get(self, ref: bytes) -> Node | None:
        """Return the node with this ref and mark it as just used, or None if it is not cached."""
        with self._lock:
            node = self._nodes.get(ref)
            if node is not None:
                self._nodes.move_to_end(ref)
            return node

    def add(self, ref: bytes, node: Node) -> None:
        """Cache a node, and evict the least recently used ones until the cache fits its size."""
        with self._lock:
            if ref not in self._nodes:
                self._nodes[ref] = node
                self._free_entries -= len(node) + _CACHE_OVERHEAD_ENTRIES
            while self._free_entries < 0:
                _, evicted = self._nodes.popitem(last=False)
                self._free_entries += len(evicted) + _CACHE_OVERHEAD_ENTRIES


class Trees:
    """Reads and writes the stored folders and files of one sandbox.

    Methods raise `Failure` if the store fails, and `Damaged` if a block is missing or corrupt.
    """

    def __init__(self, blocks: Blocks, cache: NodeCache) -> None:
        """Keep nodes in the sandbox's `blocks`. The `cache` may be shared with other sandboxes."""
        self.blocks = blocks
        self._cache = cache

    def nodes(self, refs: Iterable[bytes]) -> dict[bytes, Node]:
        """Return the parsed node of each ref, keyed by ref. The ref b"" gives an empty leaf.

        The nodes that are not cached are read together, and cached, so this also serves to
        prefetch. Callers must not change a node.
        """
        found: dict[bytes, Node] = {}
        uncached = set()
        for ref in refs:
            node = self._cache.get(ref) if ref else {}
            if node is None:
                uncached.add(ref)
            else:
                found[ref] = node
        if uncached:
            for ref, data in self.blocks.read(uncached).items():
                found[ref] = _parse_node(data)
                self._cache.add(ref, found[ref])
        return found

    def node(self, ref: bytes) -> Node:
        """Return the parsed node with this ref: a leaf's entries by name, or its shards' refs."""
        return self.nodes([ref])[ref]

    def lookup(self, ref: bytes, name: bytes) -> bytes | None:
        """Return the entry of `name` in the folder `ref`, or None if it has no such name."""
        node = self.node(ref)
        depth = 0
        while isinstance(node, list):
            node = self.node(node[_shard_index(name, depth)])
            depth += 1
        return node.get(name)

    def find(self, ref: bytes, path: bytes) -> bytes | None:
        """Return the entry at a path relative to the folder `ref`, or None if nothing is there.

        Symlinks are not followed.
        """
        entry = None
        for name in path.split(b"/"):
            entry = self.lookup(ref, name)
            if not entry:
                break
            ref = folder_ref(entry)
        return entry

    def listing(self, ref: bytes) -> dict[bytes, bytes]:
        """Return all the entries of the folder `ref`, keyed by name. Callers must not change it."""
        node = self.node(ref)
        if isinstance(node, dict):
            return node
        self.nodes(node)  # This prefetches all the shards in one read.
        entries: dict[bytes, bytes] = {}
        for shard in node:
            entries.update(self.listing(shard))
        return entries

    def _changed_names(self, old: bytes, new: bytes) -> Iterator[Difference]:
        """Yield the name, old entry and new entry of what differs directly in two folders' refs."""
        old_node = self.node(old)
        new_node = self.node(new)
        if isinstance(old_node, list) and isinstance(new_node, list):
            shard_pairs = zip(old_node, new_node, strict=True)
            differing = [(one, other) for one, other in shard_pairs if one != other]
            self.nodes(ref for pair in differing for ref in pair)  # This prefetches them.
            for old_shard, new_shard in differing:
                yield from self._changed_names(old_shard, new_shard)
            return
        old_entries = self.listing(old)
        new_entries = self.listing(new)
        for name, new_entry in new_entries.items():
            old_entry = old_entries.get(name)
            if old_entry != new_entry:
                yield name, old_entry, new_entry
        for name in old_entries.keys() - new_entries.keys():
            yield name, old_entries[name], None

    def differences(
        self, path: bytes, old: bytes, new: bytes, enter: Callable[[Difference], bool]
    ) -> Iterator[Difference]:
        """Yield the path, old entry and new entry of all that differs below two folders.

        `old` and `new` are the folders' refs, and each yielded path starts with `path` and a slash.
        A parent comes before its content. A subfolder whose content differs is walked only if
        `enter` returns true for the subfolder's own difference.
        """
        if old == new:
            return
        waiting = collections.deque([(path, old, new)])
        while waiting:
            batch = [waiting.popleft() for _ in range(min(len(waiting), NODES_PER_READ))]
            self.nodes(ref for _, *refs in batch for ref in refs)  # This prefetches them.
            for folder, old_ref, new_ref in batch:
                for name, before, after in self._changed_names(old_ref, new_ref):
                    inner_path = folder + b"/" + name
                    difference = (inner_path, before, after)
                    yield difference
                    inner_old = folder_ref(before)
                    inner_new = folder_ref(after)
                    if inner_old != inner_new and enter(difference):
                        waiting.append((inner_path, inner_old, inner_new))

    def update_folder(
        self, ref: bytes, changes: dict[bytes, bytes | None], depth: int = 0
    ) -> bytes:
        """Store a copy of the folder `ref` with some changes, and return the copy's ref.

        `changes` has the new entry of each name, or None to remove the name. A leaf that grows too
        large is split into shards. `depth` is the number of levels of shards above `ref`.
        """
        node = self.node(ref)
        if isinstance(node, list):
            shards = self._update_shards(node, changes, depth)
            if shards == node:
                return ref
        else:
            entries = {name: entry for name, entry in (node | changes).items() if entry}
            if entries == node:
                return ref
            if len(entries) <= _MAX_LEAF_ENTRIES or depth == _MAX_SHARD_DEPTH:
                return self._put_node(dict(sorted(entries.items())))
            shards = self._update_shards([b""] * _SHARD_COUNT, dict(entries), depth)
        return self._put_node(shards) if any(shards) else b""

    def _update_shards(
        self, shards: list[bytes], changes: dict[bytes, bytes | None], depth: int
    ) -> list[bytes]:
        """Apply each change to the shard of its name, and return the new refs of all the shards.

        `depth` is the number of levels of shards above the node that lists `shards`.
        """
        by_shard: dict[int, dict[bytes, bytes | None]] = collections.defaultdict(dict)
        for name, entry in changes.items():
            by_shard[_shard_index(name, depth)][name] = entry
        self.nodes(shards[index] for index in by_shard)  # This prefetches them.
        updated = list(shards)
        for index in sorted(by_shard):
            updated[index] = self.update_folder(shards[index], by_shard[index], depth + 1)
        return updated

    def _put_node(self, node: Node) -> bytes:
        """Put a node as a block, cache it, and return its ref. An empty node has the empty ref."""
        if not node:
            return b""
        ref = self.blocks.put(_encode_node(node))
        self._cache.add(ref, node)
        return ref

    def store_cached_nodes(self, refs: Iterable[bytes]) -> None:
        """Put once more those of the nodes with these refs that are in the cache."""
        for ref in refs:
            if node := self._cache.get(ref):
                self._put_node(node)

    def put_content(self, content: Content) -> bytes:
        """Return the ref of a file with these blocks, and put its block lists if it needs any."""
        if not content:
            return b""
        first_offset, first_hash = content[0]
        if len(content) == 1 and first_offset == 0:
            return first_hash
        list_hashes = []
        for start in range(0, len(content), _ROWS_PER_BLOCK_LIST):
            rows = content[start : start + _ROWS_PER_BLOCK_LIST]
            block_list = b"".join(_BLOCK_LIST_ROW.pack(offset, digest) for offset, digest in rows)
            list_hashes.append(self.blocks.put(block_list))
        return _BLOCK_LISTS_TAG + b"".join(list_hashes)

    def put_bytes(self, data: bytes) -> bytes:
        """Put `data` as the content of a file, and return that file's ref."""
        offsets = range(0, len(data), BLOCK_SIZE)
        return self.put_content(
            [(at, self.blocks.put(data[at : at + BLOCK_SIZE])) for at in offsets]
        )

    def read_bytes(self, ref: bytes) -> bytes:
        """Return the whole content of the file with this ref, without any holes that it has."""
        digests = [digest for _, digest in self.content(ref)]
        blocks = self.blocks.read(digests)
        return b"".join(blocks[digest] for digest in digests)

    def content(self, ref: bytes) -> Content:
        """Return the offset and the hash of each block of the file with this ref, in order."""
        list_hashes = block_list_hashes(ref)
        if not list_hashes:
            return [(0, ref)] if ref else []
        block_lists = self.blocks.read(list_hashes)
        content: Content = []
        for digest in list_hashes:
            content.extend(_BLOCK_LIST_ROW.iter_unpack(block_lists[digest]))
        return content


def _shard_index(name: bytes, depth: int) -> int:
    """Return which shard has `name`, in a node that has `depth` levels of shards above it."""
    return (zlib.crc32(name) >> (_SHARD_BITS * depth)) % _SHARD_COUNT


def _encode_node(node: Node) -> bytes:
    """Return the bytes in which a node is stored."""
    if isinstance(node, list):
        return _SHARDS_TAG + b"".join(bytes([len(ref)]) + ref for ref in node)
    rows = (
        _LEAF_LENGTHS.pack(len(name), len(entry)) + name + entry for name, entry in node.items()
    )
    return _LEAF_TAG + b"".join(rows)


def _parse_node(data: bytes) -> Node:
    """Parse a node's stored bytes into a leaf's entries by name, or the refs of its shards."""
    position = 1  # The first byte is the tag.
    if data.startswith(_SHARDS_TAG):
        shards = []
        while position < len(data):
            ref_length = data[position]
            ref_start = position + 1
            position = ref_start + ref_length
            shards.append(data[ref_start:position])
        return shards
    entries = {}
    while position < len(data):
        name_length, entry_length = _LEAF_LENGTHS.unpack_from(data, position)
        name_start = position + _LEAF_LENGTHS.size
        entry_start = name_start + name_length
        position = entry_start + entry_length
        entries[data[name_start:entry_start]] = data[entry_start:position]
    return entries
