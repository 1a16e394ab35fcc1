"""The worker's side of an upload: `StoreInput`, and `FillWorkspace`, which builds on it."""

import contextlib
import hashlib
import os
from collections.abc import Iterator

from fumehood.sandbox.checkpoints.builder import Allowance, Builder
from fumehood.sandbox.checkpoints.state import WORKSPACE, rooted
from fumehood.sandbox.checkpoints.tree import HASH_BYTES, Trees, folder_ref
from fumehood.sandbox.contract import filestream, protocol
from fumehood.sandbox.contract.filestream import BLOCK, Record
from fumehood.sandbox.contract.tenant_names import qualify, tenant_of
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.lanes.workspace import Workspace


def store_input(attempt: Attempt, trees: Trees, folder: str, onto: bytes) -> str:
    """Store the files that the caller streams from its `folder`, and return their tree's hex ref.

    The stream has changes to the tree `onto`, which as a rule is the empty one. Raises `Failure`
    if the upload is malformed or breaks off, or if the store fails.
    """
    with _upload_lock(attempt, folder):
        return _IncomingUpload(attempt, trees, onto).store_all().hex()


def fill_workspace(attempt: Attempt, request: protocol.FillWorkspace) -> None:
    """Store the files that the caller streams, and lay them over the workspace.

    An empty workspace gets the files as they arrive. If this raises `Failure` or `Broken`, the
    container's files are in doubt.
    """
    workspace = attempt.sandbox
    assert isinstance(workspace, Workspace)
    source = request.source
    trees = workspace.history.trees()
    upload = _IncomingUpload(attempt, trees)
    # Opening the stream tells the caller that the container is ready.
    attempt.caller.stream()
    with _upload_lock(attempt, source["folder"]) as has_waited:
        # Filling as the files arrive keeps the lock until the container is full. If uploads are
        # queuing for the lock, that would delay them all.
        if workspace.is_untouched and not has_waited:
            # The blocks are not cached, as the container needs that memory for the same bytes.
            with trees.blocks.uncached():
                workspace.fill_from_records(source, upload.records(), upload.finish)
            return
        tree = upload.store_all()
    workspace.change_files(lambda state, _: state.with_input(trees, source, tree))


@contextlib.contextmanager
def _upload_lock(attempt: Attempt, folder: str) -> Iterator[bool]:
    """Take the lock on uploads of the caller's `folder`, and yield whether that needed a wait.

    A `ValueError` in the block means that the upload is malformed, and is raised as a `Failure`.
    """
    tick = attempt.sandbox.progress_reporter("waiting for another copy of the same folder")
    has_waited = False

    def while_waiting() -> None:
        """Record and report that the lock is taken. Raises `StreamBroken` on cancellation."""
        nonlocal has_waited
        has_waited = True
        attempt.caller.check()
        tick()

    tenant = tenant_of(attempt.sandbox.name)
    lock_name = qualify(tenant, hashlib.sha256(os.fsencode(folder)).hexdigest())
    with attempt.facilities.catalog.locks.lock(lock_name, while_waiting):
        try:
            yield has_waited
        except ValueError as error:
            raise result_text.transfer_failure(error) from None


class _IncomingUpload:
    """Reads the files that a caller streams, and builds their tree in the store."""

    def __init__(self, attempt: Attempt, trees: Trees, onto: bytes = b"") -> None:
        self._attempt = attempt
        self._blocks = trees.blocks
        self._builder = Builder(trees, rooted(onto), Allowance(attempt.policy), {})
        self._reader = filestream.RecordReader()

    def store_all(self) -> bytes:
        """Receive and store the whole upload, and return the ref of its tree."""
        for _ in self.records(reads_unsent_blocks=False):
            pass
        return self.finish()

    def records(self, reads_unsent_blocks: bool = True) -> Iterator[Record]:
        """Receive the upload, and yield each of its records once that has been stored.

        A block's record has its hash in place of a path, and its plain data. The caller only names
        a block that is already stored. Its data is read from the store if `reads_unsent_blocks`,
        and is otherwise empty.
        """
        blocks = self._blocks
        builder = self._builder
        for message in self._attempt.caller.stream():
            payload = message[1:]
            if message.startswith(protocol.OFFER):
                self._answer_offer(payload)
                continue
            records = self._reader.feed(payload)
            unsent = [digest for meta, digest, data in records if not data and meta[0] == BLOCK]
            stored_data = blocks.read(unsent) if unsent and reads_unsent_blocks else {}
            for meta, path, data in records:
                if meta[0] != BLOCK:
                    builder.add(meta, path, data)
                    yield meta, path, data
                    continue
                if data:
                    digest, plain_data = blocks.put_frame(data)
                else:
                    digest = path
                    plain_data = stored_data.get(digest, b"")
                # All that is known of a block that was not read is that it has at least one byte.
                length = len(plain_data) or 1
                builder.add_stored(filestream.size_of(meta), digest, length)
                yield meta, digest, plain_data

    def _answer_offer(self, offer: bytes) -> None:
        """Send the caller a byte for each hash in `offer`: 1 if its block is wanted, or else 0."""
        digests = [offer[at : at + HASH_BYTES] for at in range(0, len(offer), HASH_BYTES)]
        wanted = set(self._blocks.claim(digests))
        self._attempt.caller.stream().send(bytes(digest in wanted for digest in digests))

    def finish(self) -> bytes:
        """Write the received tree to the store, keep it from gc, and return its ref.

        Call this once `records` has ended. Raises `ValueError` if the upload was cut off.
        """
        if self._reader.rest:
            raise ValueError("the last record is cut off")
        tree = folder_ref(self._builder.finish()[WORKSPACE])
        self._blocks.flush()
        self._attempt.facilities.catalog.stage(self._blocks.account, tree=tree.hex())
        return tree
