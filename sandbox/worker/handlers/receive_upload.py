"""The worker's side of an upload: `StoreInput`, and `FillWorkspace`, which builds on it."""

import collections
import contextlib
import hashlib
import os
from collections.abc import Iterator

from fumehood.sandbox.checkpoints.builder import Allowance, Builder
from fumehood.sandbox.checkpoints.state import WORKSPACE, rooted
from fumehood.sandbox.checkpoints.tree import Trees, folder_ref
from fumehood.sandbox.contract import filestream, protocol
from fumehood.sandbox.contract.filestream import BLOCK, Record
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.lanes.workspace import Workspace


def store(attempt: Attempt, trees: Trees, folder: str) -> str:
    """Returns the name of the tree. Raises `Failure`."""
    with _turn(attempt, folder):
        return _Upload(attempt, trees).store().hex()


def fill(attempt: Attempt, request: protocol.FillWorkspace) -> None:
    """After a `Failure` or `Broken`, the files are in doubt."""
    workspace, source = attempt.sandbox, request.source
    assert isinstance(workspace, Workspace)
    upload = _Upload(attempt, trees := workspace.history.trees())
    attempt.caller.stream()  # which tells the caller that the container is ready
    with _turn(attempt, source["folder"]) as has_waited:
        # With others in line, a turn that lasts until the container is full would hold them up.
        if workspace.is_untouched and not has_waited:
            with trees.blocks.uncached():  # the container needs that memory for the same bytes
                workspace.fill(source, upload.records(), upload.finish)
            return
        tree = upload.store()
    workspace.lay(lambda state, _: state.with_input(trees, source, tree))


@contextlib.contextmanager
def _turn(attempt: Attempt, folder: str) -> Iterator[bool]:
    """Gives whether another upload of the folder was under way."""
    tick = attempt.sandbox.progress("waiting for another copy of the same folder")
    has_waited = False

    def waiting() -> None:
        nonlocal has_waited
        has_waited = True
        attempt.caller.check()
        tick()

    with attempt.services.catalog.turn(hashlib.sha256(os.fsencode(folder)).hexdigest(), waiting):
        try:
            yield has_waited
        except ValueError as error:
            raise result_text.malformed_transfer(error) from None


class _Upload:
    def __init__(self, attempt: Attempt, trees: Trees) -> None:
        self._attempt, self._blocks = attempt, trees.blocks
        self._builder = Builder(trees, rooted(b""), Allowance(attempt.policy), {})
        self._reader = filestream.Reader()

    def store(self) -> bytes:
        collections.deque(self.records(reads_store=False), maxlen=0)
        return self.finish()

    def records(self, reads_store: bool = True) -> Iterator[Record]:
        """Stores each record, then passes it on. A block has its hash, and its plain data."""
        blocks, builder = self._blocks, self._builder
        for message in (stream := self._attempt.caller.stream()):
            if message.startswith(protocol.OFFER):
                digests = [message[at : at + 32] for at in range(1, len(message), 32)]
                wanted = set(blocks.claim(digests))
                stream.send(bytes(digest in wanted for digest in digests))
                continue
            records = self._reader.feed(message[1:])
            unsent = [path for meta, path, data in records if not data and meta[0] == BLOCK]
            found = blocks.read(unsent) if unsent and reads_store else {}
            for meta, path, data in records:
                if meta[0] == BLOCK:
                    path, data = blocks.put_frame(data) if data else (path, found.get(path, b""))
                    length = len(data) or 1  # all that is known of one that was not read
                    builder.add_stored(filestream.size_of(meta), path, length)
                else:
                    builder.add(meta, path, data)
                yield meta, path, data

    def finish(self) -> bytes:
        if self._reader.rest:
            raise ValueError("the last record is cut off")
        tree = folder_ref(self._builder.finish()[WORKSPACE])
        self._blocks.flush()
        self._attempt.services.catalog.stage(self._blocks.account, tree=tree.hex())
        return tree
