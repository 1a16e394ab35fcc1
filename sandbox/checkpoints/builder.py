"""Turns a stream of records into changes to a tree. The stream is hostile."""

from fumehood.sandbox.checkpoints.editor import Editor, Roots
from fumehood.sandbox.checkpoints.tree import Content, Trees
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK, BLOCK_SIZE, META
from fumehood.sandbox.contract.policy import Policy


class Allowance:
    """What an honest sandbox's files can add up to. `spend` raises `ValueError` past that.

    Shared subtrees let a small tree stand for any number of files, so readers count too.
    """

    def __init__(self, policy: Policy, times: int = 1) -> None:
        self._bytes, self._entries = times * policy.room, times * policy.max_files

    def spend(self, size: int, entries: int = 0) -> None:
        self._bytes -= size
        self._entries -= entries
        if self._bytes < 0 or self._entries < 0:
            raise ValueError("the files are more than the sandbox's disks can hold")


class Builder:
    """Methods raise `ValueError` for whatever an honest writer would not send.

    Every block that arrives is hashed here. One may be named by its hash alone only if it is in
    `known`, with its length, which holds the large files' blocks that this very sandbox has had.
    Otherwise a guest could read another's files by guessing.
    """

    def __init__(
        self, trees: Trees, roots: Roots, allowance: Allowance, known: dict[bytes, int]
    ) -> None:
        self._trees, self._editor = trees, Editor(trees, roots)
        self._allowance, self._known = allowance, known
        self._reader = filestream.Reader()
        self._file: tuple[bytes, bytes, Content] | None = None  # its meta, path and blocks so far
        self._size = self._end = 0
        self._counts = True  # another name of the same file takes no more room
        self._links: set[int] = set()
        self.shell: bytes | None = None  # the hash of a new state
        self.named: dict[bytes, set[bytes]] = {}  # blocks that came without data, and their paths

    def feed(self, chunk: bytes) -> None:
        for record in self._reader.feed(chunk):
            self.add(*record)

    def add(self, meta: bytes, path: bytes, data: bytes) -> None:
        kind, mode, _, _, _, size, link = META.unpack(meta)
        if kind == BLOCK:
            self._add_block(size, path, data)
            return
        self._end_file()
        self._allowance.spend(len(data), 1)
        if mode > 0o7777 or size >= 2**63:
            raise ValueError("a mode or a size is out of range")
        if kind == filestream.FILE:
            self._file, self._size, self._end = (meta, path, []), size, 0
            self._counts = not link or link not in self._links
            self._links.add(link)
        elif kind == filestream.FOLDER:
            self._editor.put_folder(path, meta)
        elif kind == filestream.SYMLINK and 0 < len(data) == size < 4096 and 0 not in data:
            self._editor.put(path, meta + self._trees.blocks.put(data))
        elif kind == filestream.FIFO:
            self._editor.put(path, meta)
        elif kind == filestream.REMOVE:
            self._editor.put(path, None)
        elif kind == filestream.GRAFT:
            self._editor.graft(path, data)
        elif kind == filestream.SHELL:
            self.shell = self._trees.blocks.put(data) if data else b""
        else:
            raise ValueError("a record is of no known kind")

    def copy(self, path: bytes, source: bytes) -> None:
        """Put a file that was added before in another place too."""
        self._end_file()
        self._editor.put(path, self._editor.file(source))

    def add_stored(self, offset: int, digest: bytes, length: int) -> None:
        """The file's next block, which has been put or claimed already."""
        self._make_room(offset, length, 0).append((offset, digest))

    def _add_block(self, offset: int, digest: bytes, data: bytes) -> None:
        if not (length := len(data) or self._known.get(digest, 0)):
            raise ValueError("it named a block that its sandbox does not have")
        content = self._make_room(offset, length, len(data))
        if data:
            digest = self._trees.blocks.put(data)
            if self._size > BLOCK_SIZE:
                self._known[digest] = length
        elif self._file:
            self.named.setdefault(digest, set()).add(self._file[1])
        content.append((offset, digest))

    def _make_room(self, offset: int, length: int, sent: int) -> Content:
        if not self._file:
            raise ValueError("a block belongs to no file")
        if offset < self._end or offset + length > self._size or length > BLOCK_SIZE:
            raise ValueError("a block is out of place")
        # A block takes at least a page. Another name of a file is let off most of that.
        self._allowance.spend(max(length, 4096) if self._counts else 64 + sent // 64)
        self._end = offset + length
        return self._file[2]

    def _end_file(self) -> None:
        if self._file:
            (meta, path, content), self._file = self._file, None
            self._editor.put(path, meta + self._trees.content_ref(content))

    def finish(self) -> Roots:
        if self._reader.rest:
            raise ValueError("the last record is cut off")
        self._end_file()
        return self._editor.finish()
