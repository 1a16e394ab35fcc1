"""Folders as blocks. A folder is named by the hash of its listing, so equal ones are stored once,
and two trees are compared without looking into what they share.

An entry is a `filestream` meta and then a ref. The ref of

    a folder     is the hash of its node, or empty if it is
    a link       is the hash of its target
    a file       is the hash of its one block, or empty, or "L" and the hashes of some lists of
                 (offset, hash)

A node is "L" and its entries with their names, or for a large folder "S" and the refs of sixteen
shards, between which the names are divided by their CRC.
"""

import collections
import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator

from fumehood.sandbox.checkpoints.blocks import Blocks
from fumehood.sandbox.contract.filestream import FOLDER, META

Node = dict[bytes, bytes] | list[bytes]
Content = list[tuple[int, bytes]]  # offsets and hashes
Difference = tuple[bytes, bytes | None, bytes | None]  # a path, and its old and new entry

_LEAF, _LIST, _SHARDS, _MAX_DEPTH = 128, 1024, 16, 8
_NAMED, _LISTED = struct.Struct(">BI"), struct.Struct(">Q32s")
_AT_ONCE = 200  # nodes that are read together


def ref_of(entry: bytes) -> bytes:
    return entry[META.size :]


def folder_ref(entry: bytes | None) -> bytes:
    """The ref of a folder. Anything else counts as an empty one."""
    return entry[META.size :] if entry and entry[0] == FOLDER else b""


def lists_of(ref: bytes) -> list[bytes]:
    """The hashes of a file's lists, or none if its ref is a block's own hash."""
    return [ref[at : at + 32] for at in range(1, len(ref), 32)] if len(ref) % 32 else []


class NodeCache:
    """The nodes that a worker has used lately, with so many entries in all."""

    def __init__(self, entries: int = 80_000) -> None:
        self._nodes: collections.OrderedDict[bytes, Node] = collections.OrderedDict()
        self._room, self._lock = entries, threading.Lock()

    def get(self, ref: bytes) -> Node | None:
        with self._lock:
            if (node := self._nodes.get(ref)) is not None:
                self._nodes.move_to_end(ref)
            return node

    def add(self, ref: bytes, node: Node) -> None:
        with self._lock:
            if ref not in self._nodes:
                self._nodes[ref] = node
                self._room -= len(node) + 2
            while self._room < 0:
                self._room += len(self._nodes.popitem(last=False)[1]) + 2


class Trees:
    """Reads and writes nodes for one sandbox. Methods raise what `Blocks` does."""

    def __init__(self, blocks: Blocks, cache: NodeCache) -> None:
        self.blocks, self._cache = blocks, cache

    def nodes(self, refs: Iterable[bytes]) -> dict[bytes, Node]:
        cached = {ref: self._cache.get(ref) if ref else {} for ref in refs}
        found = {ref: node for ref, node in cached.items() if node is not None}
        if len(found) < len(cached):
            for ref, data in self.blocks.read(cached.keys() - found.keys()).items():
                self._cache.add(ref, found.setdefault(ref, _parse(data)))
        return found

    def node(self, ref: bytes) -> Node:
        return self.nodes([ref])[ref]

    def lookup(self, ref: bytes, name: bytes) -> bytes | None:
        """The entry of a name in a folder."""
        depth = 0
        while isinstance(node := self.node(ref), list):
            ref, depth = node[_shard(name, depth)], depth + 1
        return node.get(name)

    def find(self, ref: bytes, path: bytes) -> bytes | None:
        """The entry of a relative path. Links are not followed."""
        entry = None
        for name in path.split(b"/"):
            if not (entry := self.lookup(ref, name)):
                break
            ref = folder_ref(entry)
        return entry

    def listing(self, ref: bytes) -> dict[bytes, bytes]:
        """All the entries of one folder."""
        if isinstance(node := self.node(ref), dict):
            return node
        self.nodes(node)
        return {name: entry for shard in node for name, entry in self.listing(shard).items()}

    def _changed(self, old: bytes, new: bytes) -> Iterator[Difference]:
        before, after = self.node(old), self.node(new)
        if isinstance(before, list) and isinstance(after, list):
            pairs = [pair for pair in zip(before, after, strict=True) if pair[0] != pair[1]]
            self.nodes(ref for pair in pairs for ref in pair)
            for pair in pairs:
                yield from self._changed(*pair)
            return
        before, after = self.listing(old), self.listing(new)
        for name, entry in after.items():
            if (was := before.get(name)) != entry:
                yield name, was, entry
        for name in before.keys() - after.keys():
            yield name, before[name], None

    def differences(
        self, path: bytes, old: bytes, new: bytes, enter: Callable[[Difference], bool]
    ) -> Iterator[Difference]:
        """What differs below two folders at `path`, parents first. `enter` picks the subfolders."""
        waiting = collections.deque([(path, old, new)] * (old != new))
        while waiting:
            batch = [waiting.popleft() for _ in range(min(len(waiting), _AT_ONCE))]
            self.nodes(ref for _, *refs in batch for ref in refs)
            for folder, old, new in batch:
                for name, before, after in self._changed(old, new):
                    yield (difference := (folder + b"/" + name, before, after))
                    refs = (folder_ref(before), folder_ref(after))
                    if refs[0] != refs[1] and enter(difference):
                        waiting.append((difference[0], *refs))

    def updated(self, ref: bytes, changes: dict[bytes, bytes | None], depth: int = 0) -> bytes:
        """A folder with some entries set, and those with None removed."""
        if isinstance(node := self.node(ref), dict):
            entries = {name: entry for name, entry in (node | changes).items() if entry}
            if entries == node:
                return ref
            if len(entries) <= _LEAF or depth == _MAX_DEPTH:
                return self._put(dict(sorted(entries.items())))
            node, changes = [b""] * _SHARDS, dict(entries)
        groups: dict[int, dict[bytes, bytes | None]] = collections.defaultdict(dict)
        for name, entry in changes.items():
            groups[_shard(name, depth)][name] = entry
        self.nodes(node[index] for index in groups)
        shards = [
            self.updated(shard, groups[index], depth + 1) if index in groups else shard
            for index, shard in enumerate(node)
        ]
        return ref if shards == node else self._put(shards if any(shards) else {})

    def _put(self, node: Node) -> bytes:
        if not node:
            return b""
        if isinstance(node, list):
            data = b"S" + b"".join(bytes([len(ref)]) + ref for ref in node)
        else:
            data = b"L" + b"".join(_NAMED.pack(len(n), len(e)) + n + e for n, e in node.items())
        self._cache.add(ref := self.blocks.put(data), node)
        return ref

    def content_ref(self, content: Content) -> bytes:
        """The ref of a file with these blocks."""
        if not content or (len(content) == 1 and content[0][0] == 0):
            return content[0][1] if content else b""
        lists = (content[at : at + _LIST] for at in range(0, len(content), _LIST))
        packed = (b"".join(_LISTED.pack(*block) for block in blocks) for blocks in lists)
        return b"L" + b"".join(map(self.blocks.put, packed))

    def content(self, ref: bytes) -> Content:
        """The blocks of a file."""
        if not (lists := lists_of(ref)):
            return [(0, ref)] if ref else []
        found = self.blocks.read(lists)
        return [block for digest in lists for block in _LISTED.iter_unpack(found[digest])]


def _shard(name: bytes, depth: int) -> int:
    return zlib.crc32(name) >> 4 * depth & 15


def _parse(data: bytes) -> Node:
    at = 1
    if data[:1] == b"S":
        shards = []
        while at < len(data):
            shards.append(data[at + 1 : at + 1 + data[at]])
            at += 1 + data[at]
        return shards
    entries = {}
    while at < len(data):
        name_length, length = _NAMED.unpack_from(data, at)
        middle = at + _NAMED.size + name_length
        entries[data[at + _NAMED.size : middle]] = data[middle : middle + length]
        at = middle + length
    return entries
