"""Tracks a live sandbox's checkpoints: which is the current one, and which are kept."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

from fumehood.sandbox.checkpoints import version1
from fumehood.sandbox.checkpoints.blocks import Damaged, repair_catalog
from fumehood.sandbox.checkpoints.gc import Collector, NeededBlocks
from fumehood.sandbox.checkpoints.state import State
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract import records
from fumehood.sandbox.contract.records import Checkpoint
from fumehood.sandbox.queue.ledger_replies import Claim, Move
from fumehood.sandbox.worker.facilities import Facilities
from fumehood.tools.result import Failure, InvalidInput

# A temporary sandbox keeps at most this many checkpoints, and about this many bytes of them.
_MAX_KEPT_CHECKPOINTS = 32
_MAX_KEPT_BYTES = 256 * MIB
# It keeps this many checkpoints however large they are.
_MIN_KEPT_CHECKPOINTS = 2
# The storage of dropped checkpoints is freed once there are more of them, or of their bytes.
_FREE_AFTER_CHECKPOINTS = 256
_FREE_AFTER_BYTES = 64 * MIB
# Freeing walks every block that is still needed, so a large sandbox waits for at least one dropped
# checkpoint for each so many blocks.
_WALKED_BLOCKS_PER_DROP = 50
_CONVERTING = "converting the checkpoints to the current format"


class Step(NamedTuple):
    """A move to a state that is in the store. It counts once it is committed."""

    move: Move
    state_name: str
    # This is None if the state has not been loaded.
    state: State | None = None


class History:
    """The worker's view of one sandbox's checkpoints, and the maker of steps between them.

    Its methods raise `Failure` if the store fails, and `LeaseLost` if the lease is over.
    """

    def __init__(
        self,
        facilities: Facilities,
        claim: Claim,
        progress_reporter: Callable[[str], Callable[[], None]],
    ) -> None:
        """Start from the checkpoint that `claim` found.

        `progress_reporter` takes a description of long work, and returns a function to call at
        each step of that work.
        """
        self._facilities = facilities
        self._ledger = facilities.ledger
        self._progress_reporter = progress_reporter
        self._record = claim.record
        self._token = claim.record.token or ""
        # These are the current checkpoint's number, and the highest that any checkpoint has had.
        self.head = claim.record.head
        self.last = claim.record.last
        self._state_name = claim.state
        self._format_version = claim.record.version
        self._store_id = claim.record.store
        self._state: State | None = None
        self._trees: Trees | None = None
        # These count the checkpoints that were dropped since storage was last freed.
        self._dropped_count = 0
        self._dropped_bytes = 0
        # The sandbox needed this many blocks when storage was last freed.
        self._needed_blocks = 0

    def trees(self) -> Trees:
        """Return the sandbox's access to the store, which is the same until `discard` is called."""
        if not self._trees:
            self._trees = self._facilities.trees(self._record.name, self._token, self._store_id)
        return self._trees

    def current_state(self) -> State:
        """Return the current checkpoint's state. A history in an old format is converted first."""
        if self._state is None:
            if self._format_version < records.VERSION:
                self._convert_old_checkpoints()
            self._state = self.load_state(self._state_name)
        return self._state

    @property
    def is_new(self) -> bool:
        """Return whether the sandbox is at its start, where no checkpoint describes its files."""
        return not self.head

    def assume_empty_state(self, state: State) -> None:
        """Take a new sandbox's empty state as the current one, which spares storing it."""
        self._state = state

    def load_state(self, name: str) -> State:
        """Return the stored state with this name, or a blank state for "".

        Raises `Damaged` if the state was lost from the store.
        """
        if name == version1.LOST:
            raise Damaged("the object of this checkpoint is missing or damaged")
        return State.load(self.trees().blocks, name) if name else State()

    def _convert_old_checkpoints(self) -> None:
        """Rewrite the sandbox's version 1 checkpoints in the current format, and record them.

        The old objects are left for gc, since forks may share them.
        """
        sandbox = self._record.name
        converted = []
        if stored := self._ledger.checkpoints_v1(sandbox):
            inputs = self._ledger.inputs_v1(sandbox)
            tick = self._progress_reporter(_CONVERTING)
            trees = self.trees()
            converted = version1.convert(trees.blocks.store, trees, stored, inputs, tick)
        head_states = (each.state for each in converted if each.number == self.head)
        state_name = next(head_states, self._state_name)
        # If the current state is damaged, this raises, and the old history stays as it is for
        # when the store is mended.
        self.load_state(state_name)
        store_id = self.trees().blocks.account.store if converted else None
        self._ledger.migrate(sandbox, token=self._token, checkpoints=converted, store=store_id)
        self._state_name = state_name
        self._format_version = records.VERSION

    def store_checkpoint(self, state: State, call: str, label: str) -> Step:
        """Store `state` as a new checkpoint of `call`, and return the step that moves to it."""
        blocks = self.trees().blocks
        state_name = state.save(blocks)
        size = blocks.flush()
        checkpoint = Checkpoint(self.last + 1, state_name, size, call, label, time.time())
        drops = self._checkpoints_to_drop(size)
        move = Move(checkpoint.number, checkpoint.number, checkpoint, drops)
        return Step(move, state_name, state)

    def step_back_to(self, number: int) -> Step:
        """Return the step that makes an existing checkpoint current. Number 0 is the very start.

        Raises `InvalidInput` if that checkpoint is not kept.
        """
        found = self._ledger.checkpoint(self._record.name, number=number)
        if number and not found:
            raise InvalidInput(f"there is no checkpoint {number}")
        return Step(Move(number, self.last), found.state if found else "")

    @functools.cached_property
    def _checkpoint_sizes(self) -> collections.OrderedDict[int, int]:
        """Return each kept checkpoint's bytes by number, oldest first. `advance` updates them."""
        kept = self._ledger.checkpoints(self._record.name)
        return collections.OrderedDict((number, each.size) for number, each in kept.items())

    def _checkpoints_to_drop(self, new_size: int) -> list[int]:
        """Return the numbers of the old checkpoints to drop for a new one of `new_size` bytes.

        Only a temporary sandbox drops any.
        """
        if self._record.kind != "temporary":
            return []
        # The count goes back from the newest checkpoint, and starts with the one being added.
        kept_count = 1
        kept_bytes = new_size
        for number, size in reversed(self._checkpoint_sizes.items()):
            is_too_large = kept_bytes > _MAX_KEPT_BYTES and kept_count >= _MIN_KEPT_CHECKPOINTS
            if kept_count >= _MAX_KEPT_CHECKPOINTS or is_too_large:
                return [older for older in self._checkpoint_sizes if older <= number]
            kept_count += 1
            kept_bytes += size
        return []

    def advance(self, step: Step) -> None:
        """Make the checkpoint of `step` the current one here, once the ledger has committed it."""
        move = step.move
        self.head = move.head
        self.last = move.last
        self._state_name = step.state_name
        self._state = step.state
        if not move.checkpoint:
            return
        if self._record.kind == "temporary":
            self._dropped_count += len(move.drops)
            self._dropped_bytes += sum(self._checkpoint_sizes.pop(number) for number in move.drops)
            self._checkpoint_sizes[move.head] = move.checkpoint.size
        self._store_id = self.trees().blocks.account.store

    def discard(self) -> None:
        """Forget the blocks that are not committed, and open the store afresh on its next use."""
        if trees := self._trees:
            self._trees = None
            trees.blocks.discard()
            self._facilities.store_of(self._record.name).ids.forget()

    def repair_after_redis_restore(self, step: Step | None) -> Step:
        """Return `step` in a form that a Redis which has forgotten recent checkpoints can commit.

        None stands for a step to the current checkpoint. The catalog is repaired, and told again
        which blocks the step needs. Raises `Damaged` if one of them is missing.
        """
        step = step or Step(Move(self.head, self.last), self._state_name, self._state)
        trees = self.trees()
        sandbox = self._record.name
        repair_catalog(trees.blocks.store, self._facilities.catalog, trees.blocks.account.store)
        record = self._ledger.record(sandbox)
        if record and record.version < self._format_version:
            self._convert_old_checkpoints()
        needed = NeededBlocks(trees, self._progress_reporter("listing the sandbox's blocks again"))
        needed.add_checkpoint(step.state_name)
        if trees.blocks.claim(needed.blocks):
            raise Damaged("a block is missing")
        move = step.move
        is_to_existing_checkpoint = move.head and not move.checkpoint
        if is_to_existing_checkpoint and not self._ledger.checkpoint(sandbox, number=move.head):
            label = "Redis was restored"
            forgotten = Checkpoint(move.head, step.state_name, 0, "", label, time.time())
            move = move._replace(checkpoint=forgotten)
        return step._replace(move=move)

    def free_dropped_checkpoints(self) -> None:
        """Free the blocks of dropped checkpoints, once that is worth a walk of the kept ones."""
        enough_drops = max(_FREE_AFTER_CHECKPOINTS, self._needed_blocks // _WALKED_BLOCKS_PER_DROP)
        if self._dropped_count <= enough_drops and self._dropped_bytes <= _FREE_AFTER_BYTES:
            return
        self._dropped_count = 0
        self._dropped_bytes = 0
        facilities = self._facilities
        # A store that fails is reported by the next save.
        with contextlib.suppress(Failure):
            collector = Collector(self._ledger, facilities.catalog, self.trees())
            self._needed_blocks = collector.trim(self._record.name)
