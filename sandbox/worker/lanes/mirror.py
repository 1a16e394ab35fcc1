"""Keeps a container's files and a stored state in step, in either direction."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator

from fumehood.sandbox.checkpoints import reading
from fumehood.sandbox.checkpoints.builder import Allowance, Builder
from fumehood.sandbox.checkpoints.state import SYSTEM, State
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.session import Session
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK, BLOCK_SIZE, FILE, Record
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.guest import wire
from fumehood.sandbox.guest.messages import AdoptIndex, DescribeIndex, Restore, SaveTask
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line

# Such a function is called again and again during a long save or restore, to report progress.
Tick = Callable[[], None]

_MAX_SAVE_TRIES = 3
_MAX_ERROR_CHARACTERS = 300
_MAX_DESCRIPTION_BYTES = 512 * 1024 * 1024


def describe_index(session: Session, roots: list[str], tick: Tick) -> bytes:
    """Return a guest's description of the saved folders `roots`, or with none, of its system.

    Raises `Failure` if the guest cannot give one, and `Broken` if it fails.
    """
    description = bytearray()

    def collect(chunk: bytes) -> None:
        """Add a chunk to the description. Raises `Broken` if that has passed its limit."""
        description.extend(chunk)
        if len(description) > _MAX_DESCRIPTION_BYTES:
            raise Broken("it sent an index without end")

    end = session.save_or_restore(DescribeIndex(op="describe_index", roots=roots), tick, collect)
    if end["error"]:
        why = one_line(end["error"], _MAX_ERROR_CHARACTERS)
        raise Failure(f"The files could not be listed: {why}.")
    return bytes(description)


def adopt_index(session: Session, uppers: list[str], description: bytes, tick: Tick) -> str:
    """Give a guest what `describe_index` has returned. Return why it refused that, or "".

    `uppers` has the places of the upper layers of a base's folders. Raises `Broken`.
    """
    chunks = (description[at : at + wire.CHUNK] for at in range(0, len(description), wire.CHUNK))
    task = AdoptIndex(op="adopt_index", uppers=uppers)
    end = session.save_or_restore(task, tick, input_chunks=chunks)
    return one_line(end["error"], _MAX_ERROR_CHARACTERS)


class Mirror:
    """Saves a container's changed files into a `State`, and writes a `State` into the container.

    The attribute `state` matches the guest's own index of its files. After a method has raised
    `Failure` or `Broken`, neither can be trusted.
    """

    def __init__(
        self, session: Session, policy: Policy, trees: Callable[[], Trees], state: State
    ) -> None:
        """Mirror the container of `session`, whose files are now those of `state`.

        `trees` returns the sandbox's current access to its stored trees and blocks.
        """
        self._session = session
        self._policy = policy
        self._trees = trees
        self.state = state
        # The guest may name these blocks without sending their data. Each digest maps to a length.
        self._known_blocks: dict[bytes, int] = {}

    def index_system(self, tick: Tick) -> None:
        """Add to `state` a listing of a new root container's system files, without their content.

        Later changes to the system are saved against that listing. `tick` reports progress.
        """
        empty_system = {SYSTEM: filestream.meta(filestream.FOLDER)}
        self.state = self.state._replace(roots=self.state.roots | empty_system)
        self._run_save(SaveTask(op="save", kill=False, again=[], skeleton=True), tick)

    def pull(self, tick: Tick, kill: bool = False, resend: Iterable[bytes] = ()) -> None:
        """Update `state` with what has changed in the container. New blocks are not yet flushed.

        With `kill`, the guest first ends every process. It sends the files at the paths `resend`
        whether or not they have changed. `tick` reports progress. Raises `Failure` if the guest
        cannot save the changes, and `Broken` if it fails or breaks the protocol.
        """
        paths_to_resend = set(resend)
        for _ in range(_MAX_SAVE_TRIES):
            task = SaveTask(
                op="save", kill=kill, again=[os.fsdecode(path) for path in paths_to_resend]
            )
            paths_by_digest = self._run_save(task, tick)
            if not paths_by_digest:
                return
            # A temporary sandbox drops old checkpoints, and with them blocks that it once had.
            # The guest must send the files that use such blocks again, in full.
            missing = self._trees().blocks.claim(paths_by_digest)
            paths_to_resend = {path for digest in missing for path in paths_by_digest[digest]}
            if not paths_to_resend:
                return
        raise Broken("it keeps naming blocks that are not stored")

    def _run_save(self, task: SaveTask, tick: Tick) -> dict[bytes, set[bytes]]:
        """Run one save in the guest, and apply the changes that it sends to `state`.

        Returns the digest of each block that the guest named without its data, with the paths of
        the files that use it. Raises `Failure` if the guest reports an error, and `Broken` if the
        guest fails or sends something invalid.
        """
        builder: Builder | None = None
        roots = self.state.roots
        writable_roots = {
            path: entry for path, entry in roots.items() if path != SYSTEM or self._policy.root
        }

        def feed_builder(chunk: bytes) -> None:
            """Pass a chunk of the guest's file stream to the builder, which the first one makes."""
            nonlocal builder
            if builder is None:
                builder = Builder(
                    self._trees(), writable_roots, self._new_allowance(), self._known_blocks
                )
            builder.feed(chunk)

        try:
            end = self._session.save_or_restore(task, tick, sink=feed_builder)
            if end["error"]:
                why = one_line(end["error"], _MAX_ERROR_CHARACTERS)
                raise Failure(f"The call's changes could not be saved: {why}.", "tool_failed")
            if builder is None:
                return {}
            self.state = self.state._replace(
                roots=roots | builder.finish(),
                shell=builder.states.get(filestream.SHELL, self.state.shell),
                session=builder.states.get(filestream.SESSION, self.state.session),
            )
        except ValueError as error:
            raise Broken(f"it sent a checkpoint that is not valid ({error})") from None
        return builder.blocks_without_data

    def _new_allowance(self) -> Allowance:
        """Return the limit on the bytes and files of one set of changes.

        It is twice what the sandbox can store, since each path may be removed and then made again.
        """
        return Allowance(self._policy, times=2)

    def can_rewind_to(self, state: State) -> bool:
        """Return whether `push` can bring this container to `state`, so no new one is needed.

        It cannot if the layout, the image or the saved folders differ, if the system differs and
        is read-only, or if the container has paths that are too long to save. Nor can it rewrite
        a hard link, which can be made only with all its other names, or a file of the image.
        """
        current = self.state
        if state.layout != current.layout or state.image != current.image:
            return False
        if state.roots.keys() != current.roots.keys():
            return False
        if not self._policy.root and state.roots.get(SYSTEM) != current.roots.get(SYSTEM):
            return False
        differences = reading.state_differences(
            self._trees(), current, state, self._new_allowance()
        )
        # A file whose content is the image's also has a link id, `filestream.FROM_IMAGE`.
        has_links = any(new and filestream.fields(new).link for _, _, new in differences)
        return not has_links and not self._session.last_task_end["too_long"]

    def push(self, state: State, tick: Tick, afresh: bool = False) -> str:
        """Bring the container's files and shell to `state`, by rewriting only what differs.

        With `afresh`, the guest also drops all that no checkpoint has, as a new container would.
        `tick` reports progress. Returns "" on success, or else why the restore failed, such as
        that the files do not fit. Raises `Broken` if the guest fails.
        """
        trees = self._trees()
        allowance = self._new_allowance()

        def changed_records() -> Iterator[Record]:
            """Yield the records that change the container's files and shell to those of `state`."""
            yield from reading.restore_records(trees, self.state, state, allowance)
            has_new_session = afresh or state.session != self.state.session
            if has_new_session:
                yield reading.state_record(trees, filestream.SESSION, state.session)
            # Only a new shell gets the variables of a new session.
            if has_new_session or state.shell != self.state.shell:
                yield reading.state_record(trees, filestream.SHELL, state.shell)

        problem = self.send(changed_records(), tick, afresh)
        self.state = state
        return problem

    def send(self, records: Iterable[Record], tick: Tick, afresh: bool = False) -> str:
        """Have the guest apply `records` to its files. The caller must then update `state`.

        With `afresh`, the guest also drops all that no checkpoint has, as a new container would.
        `tick` reports progress. Returns "" on success, or else why the restore failed, such as
        that the files do not fit. Raises `Broken` if the guest fails.
        """
        task = Restore(op="restore", afresh=afresh)
        try:
            encoded = filestream.encoded(self._noting_known_blocks(records))
            with contextlib.closing(reading.read_ahead(encoded)) as chunks:
                problem = self._session.save_or_restore(task, tick, input_chunks=chunks)["error"]
        except ValueError as error:
            problem = str(error)
        return one_line(problem, _MAX_ERROR_CHARACTERS)

    def _noting_known_blocks(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yield `records` unchanged, and remember the blocks of each file that has more than one.

        In a later save, the guest may name those blocks without sending their data.
        """
        is_in_large_file = False
        for record in records:
            # In a block's record, the digest takes the place of the path.
            meta, digest, data = record
            kind = meta[0]
            if kind == FILE:
                is_in_large_file = filestream.size_of(meta) > BLOCK_SIZE
            elif is_in_large_file and kind == BLOCK:
                self._known_blocks[digest] = len(data)
            yield record
