"""Turns a stream of `filestream` records into changes to a stored tree.

The stream may come from a hostile guest, so every path, size and count in it is checked.
"""

from fumehood.sandbox.checkpoints.editor import Editor, Roots
from fumehood.sandbox.checkpoints.tree import Content, Trees
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK, BLOCK_SIZE, META
from fumehood.sandbox.contract.policy import Policy

_MAX_MODE = 0o7777
_MAX_FILE_SIZE = 2**63 - 1
_MAX_SYMLINK_BYTES = 4095
# A block takes at least one page of the sandbox's disk.
_PAGE_BYTES = 4096
# A further name of a hard-linked file takes no room. Each of its blocks is charged only this many
# bytes, plus the bytes that were sent for it divided by this divisor.
_EXTRA_NAME_BLOCK_BYTES = 64
_EXTRA_NAME_DIVISOR = 64


class Allowance:
    """A budget of bytes and entries: the most that an honest sandbox's files can add up to.

    Shared subtrees let a small tree stand for any number of files, so code that reads a tree
    spends from a budget too.
    """

    def __init__(self, policy: Policy, times: int = 1) -> None:
        """Allow what the disks of a sandbox with `policy` can hold, multiplied by `times`."""
        self._bytes_left = times * policy.room
        self._entries_left = times * policy.max_files

    def spend(self, size: int, entries: int = 0) -> None:
        """Take `size` bytes and some entries from the budget. Raises `ValueError` past its end."""
        self._bytes_left -= size
        self._entries_left -= entries
        if self._bytes_left < 0 or self._entries_left < 0:
            raise ValueError("the files are more than the sandbox's disks can hold")


class Builder:
    """Checks `filestream` records, and applies them to the trees of a sandbox's saved folders.

    Every block that arrives is hashed here. Methods raise `ValueError` for whatever an honest
    writer would not send.
    """

    def __init__(
        self, trees: Trees, roots: Roots, allowance: Allowance, known: dict[bytes, int]
    ) -> None:
        """Start from the folders in `roots`, and charge all that is added to `allowance`.

        `known` has the length, by hash, of each block of a large file that this very sandbox has
        had, and the builder adds to it. A record may name a block without its data only if the
        block is in `known`. Otherwise a guest could read another sandbox's files by guessing.
        """
        self._trees = trees
        self._editor = Editor(trees, roots)
        self._allowance = allowance
        self._known_blocks = known
        self._reader = filestream.RecordReader()
        self._seen_link_ids: set[int] = set()

        # These describe the current file, whose blocks are arriving. With none, the meta is None.
        self._file_meta: bytes | None = None
        self._file_path = b""
        self._file_content: Content = []
        self._file_size = 0
        self._last_block_end = 0
        self._is_first_name = True

        # This has the hash of a SHELL or a SESSION record's data by its kind, or b"" for no data.
        self.states: dict[int, bytes] = {}
        # For each block that came as a hash without data, the paths of the files that use it.
        self.blocks_without_data: dict[bytes, set[bytes]] = {}

    def feed(self, chunk: bytes) -> None:
        """Apply each record that this chunk of the stream completes. Chunks may be cut anywhere."""
        for record in self._reader.feed(chunk):
            self.add(*record)

    def add(self, meta: bytes, path: bytes, data: bytes) -> None:
        """Check one `filestream` record, and apply it. Raises `ValueError` if it is not valid."""
        kind, mode, _, _, _, size, link_id = META.unpack(meta)
        if kind == BLOCK:
            self._add_block(offset=size, digest=path, data=data)
            return
        self._end_file()
        self._allowance.spend(len(data), 1)
        if mode > _MAX_MODE or size > _MAX_FILE_SIZE:
            raise ValueError("a mode or a size is out of range")
        if kind == filestream.FILE:
            self._begin_file(meta, path, size, link_id)
        elif kind == filestream.FOLDER:
            self._editor.put_folder(path, meta)
        elif kind == filestream.SYMLINK and _is_valid_symlink(data, size):
            self._editor.put(path, meta + self._trees.blocks.put(data))
        elif kind == filestream.FIFO:
            self._editor.put(path, meta)
        elif kind == filestream.REMOVE:
            self._editor.put(path, None)
        elif kind == filestream.GRAFT:
            self._editor.graft(path, data)
        elif kind in (filestream.SHELL, filestream.SESSION):
            self.states[kind] = self._trees.blocks.put(data) if data else b""
        else:
            raise ValueError("a record is of no known kind")

    def copy(self, path: bytes, source: bytes) -> None:
        """Copy the file at `source` to `path`. If no file is at `source`, remove `path` instead."""
        self._end_file()
        self._editor.put(path, self._editor.file_entry(source))

    def add_stored(self, offset: int, digest: bytes, length: int) -> None:
        """Append to the current file a block that the caller has already put or claimed."""
        self._admit_block(offset, length, sent_bytes=0)
        self._file_content.append((offset, digest))

    def _begin_file(self, meta: bytes, path: bytes, size: int, link_id: int) -> None:
        """Make this the current file, to which the BLOCK records that follow belong.

        `link_id` is shared by all names of a hard-linked file, and is 0 for any other file.
        """
        self._file_meta = meta
        self._file_path = path
        self._file_content = []
        self._file_size = size
        self._last_block_end = 0
        self._is_first_name = not link_id or link_id not in self._seen_link_ids
        self._seen_link_ids.add(link_id)

    def _add_block(self, offset: int, digest: bytes, data: bytes) -> None:
        """Append a BLOCK record's block to the current file.

        If `data` came, it is stored and hashed here, and `digest` is ignored. Otherwise `digest`
        must name a block that this sandbox has had, or `ValueError` is raised.
        """
        length = len(data) or self._known_blocks.get(digest, 0)
        if not length:
            raise ValueError("it named a block that its sandbox does not have")
        self._admit_block(offset, length, len(data))
        if data:
            digest = self._trees.blocks.put(data)
            if self._file_size > BLOCK_SIZE:
                self._known_blocks[digest] = length
        else:
            self.blocks_without_data.setdefault(digest, set()).add(self._file_path)
        self._file_content.append((offset, digest))

    def _admit_block(self, offset: int, length: int, sent_bytes: int) -> None:
        """Check that a block fits next in the current file, and charge it to the allowance.

        `sent_bytes` is how much data came in the block's record. Raises `ValueError` if there is
        no current file, the block is out of place, or the allowance is used up.
        """
        if self._file_meta is None:
            raise ValueError("a block belongs to no file")
        end = offset + length
        if offset < self._last_block_end or end > self._file_size or length > BLOCK_SIZE:
            raise ValueError("a block is out of place")
        if self._is_first_name:
            self._allowance.spend(max(length, _PAGE_BYTES))
        else:
            self._allowance.spend(_EXTRA_NAME_BLOCK_BYTES + sent_bytes // _EXTRA_NAME_DIVISOR)
        self._last_block_end = end

    def _end_file(self) -> None:
        """Put the current file, if there is one, into the tree with the blocks that it has got."""
        meta = self._file_meta
        if meta is not None:
            self._file_meta = None
            self._editor.put(self._file_path, meta + self._trees.put_content(self._file_content))

    def finish(self) -> Roots:
        """End the stream, and return the saved folders' new entries. No block is flushed yet.

        Raises `ValueError` if the stream ends in the middle of a record.
        """
        if self._reader.rest:
            raise ValueError("the last record is cut off")
        self._end_file()
        return self._editor.finish()


def _is_valid_symlink(target: bytes, size: int) -> bool:
    """Return whether Linux would accept a symlink's target, and it has the declared size."""
    return len(target) == size and 0 < size <= _MAX_SYMLINK_BYTES and b"\0" not in target
