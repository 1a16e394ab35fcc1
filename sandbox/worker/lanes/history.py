"""A held sandbox's checkpoints: which is the current one, and which are kept."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

from fumehood.sandbox.checkpoints import version1
from fumehood.sandbox.checkpoints.blocks import Damaged, recover
from fumehood.sandbox.checkpoints.gc import Collector, Needed
from fumehood.sandbox.checkpoints.state import State
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.config.options import MIB
from fumehood.sandbox.contract import records
from fumehood.sandbox.contract.records import Checkpoint
from fumehood.sandbox.queue.replies import Claim, Move
from fumehood.sandbox.worker.services import Services
from fumehood.tools.result import Failure, InvalidInput

# How much history a temporary sandbox keeps, and how much it drops before that is freed.
_KEPT, _KEPT_BYTES = 32, 256 * MIB
_DROPPED, _DROPPED_BYTES = 256, 64 * MIB
_CONVERTING = "converting the checkpoints to the current format"


class Step(NamedTuple):
    """A move to a state that is in the store. It counts once it is committed."""

    move: Move
    name: str  # of the state
    state: State | None = None  # if it is at hand


class History:
    """Methods raise `Failure` if the store does, and `LeaseLost`."""

    def __init__(
        self, services: Services, claim: Claim, progress: Callable[[str], Callable[[], None]]
    ) -> None:
        self._services, self._ledger, self._progress = services, services.ledger, progress
        self._record, self._token = claim.record, claim.record.token or ""
        self.head, self.last = claim.record.head, claim.record.last
        self._name, self._version, self._store = (
            claim.state,
            claim.record.version,
            claim.record.store,
        )
        self._state: State | None = None
        self._trees: Trees | None = None
        self._dropped = self._dropped_bytes = self._needed = 0

    def trees(self) -> Trees:
        self._trees = self._trees or self._services.trees(
            self._record.name, self._token, self._store
        )
        return self._trees

    def current(self) -> State:
        if self._state is None:
            if self._version < records.VERSION:
                self._convert()
            self._state = self.load(self._name)
        return self._state

    @property
    def is_new(self) -> bool:
        """Whether no checkpoint says what it holds."""
        return not self.head

    def assume(self, state: State) -> None:
        """Take a new sandbox's empty state as the current one, which spares storing it."""
        self._state = state

    def load(self, name: str) -> State:
        if name == version1.LOST:
            raise Damaged("the object of this checkpoint is missing or damaged")
        return State.load(self.trees().blocks, name) if name else State()

    def _convert(self) -> None:
        """The old objects are left for gc, since forks may share them."""
        sandbox, converted = self._record.name, []
        if stored := self._ledger.checkpoints_v1(sandbox):
            inputs, tick = self._ledger.inputs_v1(sandbox), self._progress(_CONVERTING)
            converted = version1.convert(self._services.store, self.trees(), stored, inputs, tick)
        name = next((c.state for c in converted if c.number == self.head), self._name)
        self.load(name)  # if this one is damaged, all stays as it is, for when the store is mended
        store = self.trees().blocks.account.store if converted else None
        self._ledger.migrate(sandbox, token=self._token, checkpoints=converted, store=store)
        self._name, self._version = name, records.VERSION

    def step_to(self, state: State, call: str, label: str) -> Step:
        """Store a new checkpoint."""
        blocks = self.trees().blocks
        name = state.save(blocks)
        size = blocks.flush()
        checkpoint = Checkpoint(self.last + 1, name, size, call, label, time.time())
        move = Move(checkpoint.number, checkpoint.number, checkpoint, self._to_drop(size))
        return Step(move, name, state)

    def step_back(self, number: int) -> Step:
        """Raises `InvalidInput` if that checkpoint is not kept."""
        found = self._ledger.checkpoint(self._record.name, number=number)
        if number and not found:
            raise InvalidInput(f"there is no checkpoint {number}")
        return Step(Move(number, self.last), found.state if found else "")

    @functools.cached_property
    def _sizes(self) -> collections.OrderedDict[int, int]:
        kept = self._ledger.checkpoints(self._record.name)
        return collections.OrderedDict((number, c.size) for number, c in kept.items())

    def _to_drop(self, size: int) -> list[int]:
        if self._record.kind != "temporary":
            return []
        for count, (number, own) in enumerate(reversed(self._sizes.items()), 2):
            if count > _KEPT or (size > _KEPT_BYTES and count > 2):
                return [older for older in self._sizes if older <= number]
            size += own
        return []

    def advance(self, step: Step) -> None:
        """Hear that a step was committed."""
        move = step.move
        self.head, self.last, self._name, self._state = move.head, move.last, step.name, step.state
        if move.checkpoint and self._record.kind == "temporary":
            self._dropped += len(move.drops)
            self._dropped_bytes += sum(self._sizes.pop(number) for number in move.drops)
            self._sizes[move.head] = move.checkpoint.size
        if move.checkpoint:
            self._store = self.trees().blocks.account.store

    def discard(self) -> None:
        """Forget all that is not committed."""
        if trees := self._trees:
            self._trees = None
            trees.blocks.discard()
            self._services.store_ids.doubt()

    def for_older_redis(self, step: Step | None) -> Step:
        """The same step, for a Redis that has forgotten some of the checkpoints before it."""
        step = step or Step(Move(self.head, self.last), self._name, self._state)
        services, trees, sandbox = self._services, self.trees(), self._record.name
        recover(services.store, services.catalog, trees.blocks.account.store)
        if (record := self._ledger.record(sandbox)) and record.version < self._version:
            self._convert()
        needed = Needed(trees, self._progress("listing the sandbox's blocks again"))
        needed.add_checkpoint(step.name)
        if trees.blocks.claim(needed.blocks):
            raise Damaged("a block is missing")
        move = step.move
        if (
            move.head
            and not move.checkpoint
            and not self._ledger.checkpoint(sandbox, number=move.head)
        ):
            found = Checkpoint(move.head, step.name, 0, "", "Redis was restored", time.time())
            move = move._replace(checkpoint=found)
        return step._replace(move=move)

    def tidy(self) -> None:
        """Free what dropped checkpoints held, once that is worth a walk of those that are left."""
        if (
            self._dropped > max(_DROPPED, self._needed // 50)
            or self._dropped_bytes > _DROPPED_BYTES
        ):
            self._dropped = self._dropped_bytes = 0
            services = self._services
            with contextlib.suppress(Failure):  # the next save reports a store that fails
                collector = Collector(self._ledger, services.catalog, services.store, self.trees())
                self._needed = collector.trim(self._record.name)
