"""Keeps a container's files and a stored state in step, either way."""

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
from fumehood.sandbox.guest.messages import Restore, Save
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line

Tick = Callable[[], None]


class Mirror:
    """`state` is what the guest's index says. After a `Failure` or `Broken`, neither holds."""

    def __init__(
        self, session: Session, policy: Policy, trees: Callable[[], Trees], state: State
    ) -> None:
        self._session, self._policy, self._trees = session, policy, trees
        self.state = state
        self._known: dict[bytes, int] = {}  # the blocks that the guest may name without their data

    def take_in_system(self, tick: Tick) -> None:
        """Learn what a new root container's system holds, as the base of its changes."""
        empty = {SYSTEM: filestream.meta(filestream.FOLDER)}
        self.state = self.state._replace(roots=self.state.roots | empty)
        self._pull(Save(op="save", kill=False, again=[], skeleton=True), tick)

    def pull(self, tick: Tick, kill: bool = False) -> None:
        """Take in what has changed in the container. Its blocks are not yet flushed."""
        again: set[bytes] = set()
        for _ in range(3):
            task = Save(op="save", kill=kill, again=[os.fsdecode(path) for path in again])
            if not (named := self._pull(task, tick)):
                return
            # A temporary sandbox drops old checkpoints, and with them blocks that it once had.
            missing = self._trees().blocks.claim(named)
            if not (again := {path for digest in missing for path in named[digest]}):
                return
        raise Broken("it keeps naming blocks that are not stored")

    def _pull(self, task: Save, tick: Tick) -> dict[bytes, set[bytes]]:
        builder, roots = None, self.state.roots
        writable = {
            path: entry for path, entry in roots.items() if path != SYSTEM or self._policy.root
        }

        def take(chunk: bytes) -> None:
            nonlocal builder
            allowance = Allowance(self._policy, times=2)  # a path may be removed, then made
            builder = builder or Builder(self._trees(), writable, allowance, self._known)
            builder.feed(chunk)

        try:
            if problem := self._session.work(task, tick, sink=take)["error"]:
                why = one_line(problem, 300)
                raise Failure(f"The call's changes could not be saved: {why}.", "tool_failed")
            if not builder:
                return {}
            shell = self.state.shell if builder.shell is None else builder.shell
            self.state = self.state._replace(roots=roots | builder.finish(), shell=shell)
        except ValueError as error:
            raise Broken(f"it sent a checkpoint that is not valid ({error})") from None
        return builder.named

    def can_rewind_to(self, state: State) -> bool:
        """A hard link can be made only with all its other names, and an image's file not at all."""
        now = self.state
        if (state.layout, state.image, state.roots.keys()) != (
            now.layout,
            now.image,
            now.roots.keys(),
        ):
            return False
        if not self._policy.root and state.roots.get(SYSTEM) != now.roots.get(SYSTEM):
            return False
        differences = reading.between(self._trees(), self.state, state, Allowance(self._policy, 2))
        has_links = any(new and filestream.fields(new).link for _, _, new in differences)
        return not has_links and not self._session.latest["too_long"]

    def push(self, state: State, tick: Tick, afresh: bool = False) -> str:
        """Rewrite what differs. Returns why that failed, if the files do not fit."""
        trees, allowance = self._trees(), Allowance(self._policy, times=2)

        def records() -> Iterator[Record]:
            yield from reading.restoring(trees, self.state, state, allowance)
            if afresh or state.shell != self.state.shell:
                yield reading.shell_of(trees, state)

        problem = self.send(records(), tick, afresh)
        self.state = state
        return problem

    def send(self, records: Iterable[Record], tick: Tick, afresh: bool = False) -> str:
        """As `push`, for records whose outcome the caller will put into `state`."""

        def noted() -> Iterator[Record]:
            is_large = False
            for record in records:
                if record[0][0] == FILE:
                    is_large = filestream.size_of(record[0]) > BLOCK_SIZE
                elif is_large and record[0][0] == BLOCK:
                    self._known[record[1]] = len(record[2])
                yield record

        task = Restore(op="restore", afresh=afresh)
        try:
            with contextlib.closing(reading.ahead(filestream.encoded(noted()))) as chunks:
                problem = self._session.work(task, tick, pushed=chunks)["error"]
        except ValueError as error:
            problem = str(error)
        return one_line(problem, 300)
