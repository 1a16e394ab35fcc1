"""Turns stored trees into streams of records: for a guest to restore, or a caller to export."""

import queue
import threading
from collections.abc import Generator, Iterable, Iterator

from fumehood.sandbox.checkpoints.builder import Allowance
from fumehood.sandbox.checkpoints.state import State
from fumehood.sandbox.checkpoints.tree import Difference, Trees, folder_ref, lists_of, ref_of
from fumehood.sandbox.config.options import MIB
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK_SIZE, FILE, FOLDER, META, SYMLINK, Record

_REMOVE, _SHELL = filestream.meta(filestream.REMOVE), filestream.meta(filestream.SHELL)
_WINDOW = 50_000  # files that are put in stored order together
_READ_BYTES, _READ_BLOCKS = 4 * MIB, 2000


def between(trees: Trees, old: State, new: State, allowance: Allowance) -> Iterator[Difference]:
    """What must change for one state's files to become the other's. A parent comes first."""
    for root, entry in new.roots.items():
        if (before := old.roots[root]) != entry:
            yield root, before, entry
        refs = (folder_ref(before), folder_ref(entry))
        for difference in trees.differences(root, *refs, lambda found: _is_folder(found[2])):
            allowance.spend(0, 1)
            yield difference


def _is_folder(entry: bytes | None) -> bool:
    return bool(entry and entry[0] == FOLDER)


def restoring(trees: Trees, old: State, new: State, allowance: Allowance) -> Iterator[Record]:
    """The records that turn a guest's files from one state into the other."""
    files: list[tuple[bytes, bytes]] = []
    links: set[int] = set()
    for path, before, after in between(trees, old, new, allowance):
        # Removals go ahead of the files, or a nearly full disk would overflow.
        if before and not (_is_folder(before) and _is_folder(after)):
            yield _REMOVE, path, b""
        if after and after[0] == FOLDER:
            yield after[: META.size], path, b""
        elif after and filestream.fields(after).link == filestream.FROM_IMAGE:
            raise ValueError("its image is not the one that it was saved with")
        elif after:
            files.append((path, after))
        if len(files) == _WINDOW:
            yield from with_content(trees, files, allowance, links)
            files = []
    yield from with_content(trees, files, allowance, links)


def shell_of(trees: Trees, state: State) -> Record:
    return _SHELL, b"", trees.blocks.read([state.shell])[state.shell] if state.shell else b""


def with_content(
    trees: Trees, files: list[tuple[bytes, bytes]], allowance: Allowance, links: set[int] | None
) -> Iterator[Record]:
    """Paths and their entries as records, in the order in which they are stored.

    With `links`, a file with several names has its blocks sent only after the first of them.
    """
    firsts = [ref_of(entry)[-32:] for _, entry in files]
    batch: list[Record] = []  # with a hash in place of any data
    size = 0
    for at in trees.blocks.in_stored_order(firsts):
        path, entry = files[at]
        kind, _, _, _, _, length, link = META.unpack_from(entry)
        ref, meta = ref_of(entry), entry[: META.size]
        batch.append((meta, path, ref if kind == SYMLINK else b""))
        is_repeat = links is not None and link in links
        if link and links is not None:
            links.add(link)
        for offset, digest in trees.content(ref) if kind == FILE and not is_repeat else ():
            batch.append((filestream.block_meta(offset), digest, digest))
            size += BLOCK_SIZE if lists_of(ref) else min(length, BLOCK_SIZE)
            if size >= _READ_BYTES:
                yield from _filled(trees, batch, allowance)
                batch, size = [], 0
        if len(batch) >= _READ_BLOCKS:
            yield from _filled(trees, batch, allowance)
            batch, size = [], 0
    yield from _filled(trees, batch, allowance)


def _filled(trees: Trees, batch: list[Record], allowance: Allowance) -> list[Record]:
    blocks = trees.blocks.read(digest for _, _, digest in batch if digest)
    filled = [(meta, path, digest and blocks[digest]) for meta, path, digest in batch]
    allowance.spend(sum(len(data) for _, _, data in filled))
    return filled


def ahead(chunks: Iterable[bytes]) -> Generator[bytes, None, None]:
    """The same chunks, made by another thread while the caller is busy with the last."""
    ready: queue.Queue[bytes | BaseException | None] = queue.Queue(8)
    wanted = threading.Event()

    def make() -> None:
        try:
            for chunk in chunks:
                ready.put(chunk)
                if not wanted.is_set():
                    break
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    wanted.set()
    threading.Thread(target=make, name="read-ahead", daemon=True).start()
    item: bytes | BaseException | None = b""
    try:
        while isinstance(item := ready.get(), bytes):
            yield item
        if item:
            raise item
    finally:
        wanted.clear()
        while isinstance(item, bytes):  # the maker must be done with the blocks before we go on
            item = ready.get()
