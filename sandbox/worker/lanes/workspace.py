"""A sandbox's files and shell. The container is only a cache of the last checkpoint."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from fumehood.sandbox.checkpoints import damage
from fumehood.sandbox.checkpoints.blocks import Corrupt
from fumehood.sandbox.checkpoints.state import WORKSPACE, State
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.docker_connection import Container
from fumehood.sandbox.container.session import STALL_SECONDS, Session
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.filestream import BLOCK, Record
from fumehood.sandbox.contract.records import Source
from fumehood.sandbox.egress import proxy
from fumehood.sandbox.egress.gate import Gate
from fumehood.sandbox.guest.messages import Look, ServiceDefinition
from fumehood.sandbox.queue.ledger import LeaseLost
from fumehood.sandbox.queue.ledger_replies import Claim
from fumehood.sandbox.telemetry import faultpoints
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.facilities import Facilities
from fumehood.sandbox.worker.lanes import blueprint, filling
from fumehood.sandbox.worker.lanes.blueprint import Blueprint
from fumehood.sandbox.worker.lanes.history import History, Step
from fumehood.sandbox.worker.lanes.listed_changes import changed_files
from fumehood.sandbox.worker.lanes.live_sandbox import LiveSandbox, Network, Saved
from fumehood.sandbox.worker.lanes.mirror import Mirror
from fumehood.sandbox.worker.lanes.news import Reader, UntoldNews
from fumehood.sandbox.worker.lanes.service_starter import ServiceStarter
from fumehood.sandbox.worker.lanes.side_saves import SideSaves
from fumehood.tools.result import Failure, Json, Result

_COPYING = "copying the input in"
_SAVING = "saving the changes"
log = logging.getLogger("fumehood")


class _Closable(Protocol):
    """Something that must be closed with the container, such as a session with an MCP server."""

    def close(self) -> None:
        """Stop the object's work, and release its connections."""


class Workspace(LiveSandbox):
    """The lane that has a sandbox's files and shell.

    Its calls run one at a time, and a checkpoint follows each that changes something.
    """

    max_parallel_calls = 1

    def __init__(self, facilities: Facilities, claim: Claim, token: str) -> None:
        """Continue from the checkpoint and the untold news in `claim`, under the lease `token`."""
        super().__init__(facilities, claim, token)
        record = claim.record
        self.history = History(facilities, claim, self.progress_reporter)
        self._mirror: Mirror | None = None
        # This is Docker's description of the image of the container that was opened last.
        self.image: Json = {}
        # A sandbox with no checkpoint keeps to this image. The next commit stores a new one.
        self._first_image = record.first_image
        self._is_first_image_stored = True
        # A rewind or a rebase leaves its step here, for the commit of its call.
        self._prepared_step: Step | None = None
        self.news = UntoldNews(record)
        self.side_saves = SideSaves()
        # After a save in the middle of the running call, this is the state from before that call.
        self._state_before_call: State | None = None
        self._service_starter: ServiceStarter | None = None
        # If this is true, starting the services has ended a container, and is not tried again.
        self._skips_services = False
        # If the current checkpoint has corrupt blocks, this is its state without their files.
        self._salvaged_state: State | None = None
        # The key of each session is its server's settings. They all end with the container.
        self.mcp_sessions: dict[str, _Closable] = {}
        # These name the attachments that only keep the sandbox from parking when it is idle.
        self.keep_open_attachments: set[str] = set()

    @property
    def session(self) -> Session | None:
        """Return the session with the guest, or None if there is no container that works."""
        container = self._container
        return container.session if container and not container.session.broken else None

    @property
    def has_processes(self) -> bool:
        """Return whether the container may have processes, of a call or of an attachment."""
        return super().has_processes or (self.has_container and self.side_saves.has_attached_work)

    def open(self) -> Container:
        """Return the container, as for any lane. A corrupt block costs only the files it is in."""
        try:
            return super().open()
        except Corrupt:
            if self.history.is_new:
                raise
        tick = self.progress_reporter("looking for damaged files")
        with self._discarding_on_failure():
            salvaged = damage.salvage(self.history.trees(), self.history.current_state(), tick)
        self._salvaged_state = salvaged.state
        try:
            container = super().open()
        finally:
            self._salvaged_state = None
        if salvaged.lost:
            self.news.record_losses([result_text.damage_loss(salvaged.lost, salvaged.reverted)])
        return container

    @property
    def declared_services(self) -> dict[str, ServiceDefinition]:
        """Return the services that the policy declares for the open container, by name."""
        assert self._service_starter
        return self._service_starter.declared

    @property
    def awaits_services(self) -> bool:
        """Return whether the container has services that have yet to be started."""
        starter = self._service_starter
        if not starter or self._skips_services:
            return False
        return starter.are_wanted and not starter.have_started

    def open_with_services(self, cancel: threading.Event, only_declared: bool) -> Container:
        """Return the container as `open` does, once its services are ready or have failed.

        Services that end the container itself are given up, so that they cannot block the sandbox.
        """
        container = self.open()
        if self._skips_services or not self._service_starter:
            return container
        tick = self.progress_reporter("starting the services")
        try:
            notes = self._service_starter.start_missing(cancel, tick, only_declared)
            self.news.tell_next_reader(*notes)
            if not container.session.last_task_end["overflowed"]:
                return container
            cause = "they filled the disk"
        except Broken as error:
            cause = self.drop_broken_container(container, error).cause
        self.roll_back()
        self._skips_services = True
        self.news.tell_next_reader(result_text.services_given_up_note(cause))
        return self.open()

    def save_between_calls(self) -> None:
        """Commit what has been written since the last call, if it is time to look for that.

        Raises `Failure`, `Broken` or `LeaseLost`.
        """
        self._save_other_work("")

    def give_watches_back(self) -> None:
        """Have the guest close its inotify instance if that is needed, and no process runs."""
        session = self.session
        if session and not self.has_processes:
            session.give_watches_back()

    def save_beside_call(self, call: str) -> None:
        """Commit what others have written while `call` runs, if it is time to look for that.

        The checkpoint then has a part of the call's work too, so there is none while the others
        are idle. Raises `Failure`, `Broken` or `LeaseLost`.
        """
        self._save_other_work(call)

    def _save_other_work(self, running_call: str) -> None:
        """Look for changes if that is due, and commit them. `running_call` may be empty."""
        if not self.side_saves.is_due(super().has_processes):
            return
        is_attached = self.side_saves.has_attached_work
        with self.side_saves.looking():
            session = self.session
            if not session:
                return
            end = session.run(Look(op="look"), STALL_SECONDS)
            has_changes = end["unsaved"] and (end["others_were_busy"] or not running_call)
            self.side_saves.record_look(has_changes)
            if has_changes or not running_call:
                label = "an attachment" if is_attached else protocol.BACKGROUND_LABEL
                self._commit_without_call(lambda: self._store_changes(running_call, label))

    def has_saved_part_of(self, call: str) -> bool:
        """Return whether the current checkpoint was taken in the middle of `call`."""
        current = self.facilities.ledger.checkpoint(self.name, number=self.history.head)
        return current is not None and current.call == call

    @functools.cached_property
    def _gate(self) -> Gate:
        """Return the gate that applies the sandbox's network rules to all of its connections."""
        return Gate(self.policy.rules, self.egress)

    def network(self) -> Network:
        """Return the one gate that all calls share, since a server may outlive its call."""
        return Network(self._gate)

    def _blueprint(self) -> Blueprint:
        """Return the plan for a container with the current checkpoint, or a new sandbox's files.

        For a new sandbox, this also remembers the image, and keeps the notes about it for a reader.
        """
        history = self.history
        with self._discarding_on_failure():
            state = self._salvaged_state or history.current_state()
            if not history.is_new:
                return self._on_base(blueprint.for_stored(self, self.policy, state, history.trees))
            plan = blueprint.for_new(self, self._first_image, history.trees)
        if plan.state.image != self._first_image:
            self._is_first_image_stored = False
        self._first_image = plan.state.image
        self.news.tell_next_reader(*plan.notes)
        if plan.state.roots == State.empty(plan.layout).roots:
            history.assume_empty_state(plan.state)
        return plan

    def _on_base(self, plan: Blueprint) -> Blueprint:
        """Return `plan` with a shared base for its large folders, if it can have one.

        A new base is worth making only for a sandbox that is a fork, or that has some.
        """
        if self.needs_own_files:
            return plan
        base = self.facilities.bases.choose(
            self.name,
            plan.policy,
            plan.image,
            plan.state,
            self.history.trees,
            may_make=bool(self.record.family),
            tick=self.progress_reporter("restoring the files"),
        )
        return plan._replace(base=base)

    @contextlib.contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        """Discard the history's uncommitted blocks if the block raises `Failure`, and re-raise."""
        try:
            yield
        except Failure:
            self.history.discard()
            raise

    def _set_up_container(self, container: Container, plan: Blueprint) -> None:
        """Connect a new container to the sandbox's gate, and restore the state of `plan` in it."""
        container.session.serve = functools.partial(proxy.serve, self._gate)
        with self._discarding_on_failure():
            self._mirror, notes = filling.fill(self, container, plan, self.history.trees)
        self.news.tell_next_reader(*notes)
        self.image = plan.image
        self._service_starter = ServiceStarter(container.session, self.policy, plan.image)

    def save(self, call: str, label: str) -> Saved | None:
        """Store what `call` changed as a checkpoint named `label`, which is not yet committed.

        After a rewind or a rebase, this returns the step that it prepared. Returns None if nothing
        has changed. Raises `Failure` or `Broken` if the changes cannot be stored.
        """
        self.side_saves.record_call()
        if step := self._prepared_step:
            self._prepared_step = None
            return Saved(step, [])
        step = self._store_changes(call, label)
        before = self._state_before_call
        if not self._mirror or not (step or before):
            return None
        old = before or self._state_to_compare_with()
        return Saved(step, changed_files(self.history.trees(), old, self._mirror.state))

    def _store_changes(self, call: str, label: str) -> Step | None:
        """Store the container's changes as a checkpoint, and return the step to it, if any."""
        container = self._container
        mirror = self._mirror
        if not container or not mirror:
            return None
        session = container.session
        if session.last_task_end["unsaved"] and not session.last_task_end["overflowed"]:
            mirror.pull(self.progress_reporter(_SAVING))
        # The save itself may be the first to find that the system has grown too large.
        if overflowed := session.last_task_end["overflowed"]:
            raise result_text.overflow_failure(overflowed, self.policy)
        if mirror.state == self.history.current_state():
            return None
        faultpoints.reach("worker.before_store", f"{call} {label}")
        return self.history.store_checkpoint(mirror.state, call, label)

    def _state_to_compare_with(self) -> State:
        """Return the current checkpoint's state, which for a new sandbox has its image's files."""
        state = self.history.current_state()
        if self.history.is_new and self._mirror and not self._mirror.state.inputs:
            return state.with_workspace(self._mirror.state.base)
        return state

    def commit_background_writes(self, kill: bool = False) -> None:
        """Commit what background jobs have written. With `kill`, the jobs are ended first.

        A container that has broken is just dropped. Raises `Failure`, `Broken` or `LeaseLost`.
        """
        if not self.is_open:
            self.close()
            return
        mirror = self._mirror
        if not mirror or not (kill or self.has_processes):
            return
        if kill:
            self._record_losses()

        def pull_and_store() -> Step | None:
            """Store the container's changes as a checkpoint. Returns None if there are none."""
            mirror.pull(self.progress_reporter(_SAVING), kill)
            return self._store_changes("", protocol.BACKGROUND_LABEL)

        with self.side_saves.looking():
            self._commit_without_call(pull_and_store)

    def commit_before_closing(self) -> None:
        """Stop the services, and commit all that the next container will need.

        Raises `Failure`, `Broken` or `LeaseLost`.
        """
        had_processes = self.has_processes
        if self._service_starter and self.is_open:
            self._service_starter.stop_all()
        if had_processes and not self.has_processes:
            self._commit_without_call(lambda: self._store_changes("", protocol.BACKGROUND_LABEL))
        self.commit_background_writes()
        self._store_corrupt_blocks_anew()

    def _store_corrupt_blocks_anew(self) -> None:
        """Have the container send each of its files again that needs a block known to be bad."""
        mirror = self._mirror
        if not mirror or self.history.is_new:
            return
        trees = self.history.trees()
        corrupt = trees.blocks.known_damage()
        if paths := corrupt and damage.paths_in_state(trees, mirror.state, corrupt):
            trees.store_cached_nodes(corrupt)
            mirror.pull(self.progress_reporter(_SAVING), resend=paths)
            trees.blocks.flush()
            self._commit_without_call(lambda: self._store_changes("", protocol.BACKGROUND_LABEL))

    def _commit_without_call(self, store: Callable[[], Step | None]) -> None:
        """Commit the checkpoint that `store` stores, if it stores one, without answering a call.

        If `store` raises `Failure` or `Broken`, readers will be told that the writes were lost, and
        the error is passed on. Raises `LeaseLost` if the ledger refuses the commit.
        """
        try:
            step = store()
        except (Failure, Broken):
            self._record_losses(result_text.LATE_WRITES_LOST)
            raise
        if not step:
            return
        is_mid_call = step.move.checkpoint and step.move.checkpoint.call
        if is_mid_call and not self._state_before_call:
            self._state_before_call = self._state_to_compare_with()
        if not self.commit(None, Result(""), Saved(step, [])):
            raise LeaseLost

    @property
    def live_state(self) -> State:
        """Return the state of the open container, as of its last save or restore."""
        assert self._mirror
        return self._mirror.state

    def replace_state(self, call: str, label: str, change: Callable[[State, Trees], State]) -> None:
        """End the container, and go on from the state that `change` makes of its last one.

        That state counts once `call` is committed, as a checkpoint named `label`.
        """
        if self.is_open:
            self._commit_without_call(lambda: self._store_changes("", label))
        self.commit_before_closing()
        self.close()
        old = self.history.current_state()
        new = change(old, self.history.trees())
        if new != old:
            self._prepared_step = self.history.store_checkpoint(new, call, label)

    def change_files(self, change: Callable[[State, Trees], State]) -> None:
        """Bring the open container to the state that `change` makes of its current one.

        This is how stored inputs go in. What background jobs have written is committed first.
        Raises `Failure` if the files do not fit.
        """
        self.commit_background_writes()
        assert self._mirror
        state = change(self._mirror.state, self.history.trees())
        self._check_input_fitted(self._mirror.push(state, self.progress_reporter(_COPYING)))

    @property
    def is_untouched(self) -> bool:
        """Return whether the container is open, with an empty workspace and no process to lose."""
        return bool(self._mirror and not self._mirror.state.workspace and not self.has_processes)

    def fill_from_records(
        self, source: Source, records: Iterable[Record], finish_tree: Callable[[], bytes]
    ) -> None:
        """Write an upload's `records` as they arrive into a workspace that `is_untouched`.

        Afterwards `finish_tree` returns the ref of their tree, which becomes the input from
        `source`. Raises `Failure` if the files do not fit.
        """
        mirror = self._mirror
        assert mirror
        workdir = mirror.state.workdir

        def records_in_workdir() -> Iterator[Record]:
            """Yield the workspace's own folder, then the upload's records with paths below it."""
            yield mirror.state.roots[workdir], workdir, b""
            prefix_length = len(WORKSPACE)
            for meta, path, data in records:
                # A block's record has a hash in place of a path.
                if meta[0] != BLOCK:
                    path = workdir + path[prefix_length:]
                yield meta, path, data

        problem = mirror.send(records_in_workdir(), self.progress_reporter(_COPYING))
        self._check_input_fitted(problem)
        mirror.state = mirror.state.with_input(self.history.trees(), source, finish_tree())

    def _check_input_fitted(self, problem: str) -> None:
        """Raise a `Failure` that the input does not fit, if copying it in gave a `problem`."""
        if problem:
            disk = self.policy.show("disk")
            raise Failure(f"The input does not fit, with disk {disk}: {problem}.", "tool_failed")

    def rewind(self, number: int) -> None:
        """Go back to checkpoint `number`, which becomes current once the call is committed.

        Background jobs are killed first, and their writes committed. An open container has what
        differs rewritten, or is dropped if that cannot be done. Raises `InvalidInput` if that
        checkpoint is not kept.
        """
        self.commit_background_writes(kill=True)
        self._skips_services = False
        if self._service_starter:
            self._service_starter.have_started = False
        step = self.history.step_back_to(number)
        if mirror := self._mirror:
            state = self.history.load_state(step.state_name)
            step = step._replace(state=state)
            tick = self.progress_reporter("rewinding the files")
            if number and mirror.can_rewind_to(state):
                problem = mirror.push(state, tick, afresh=True)
                if problem:
                    self.close()
            else:
                self.close()
        self._prepared_step = step

    def checkpoint_after(self, saved: Saved | None) -> int:
        """Return the number of the checkpoint in `saved`, or of the current one if that is None."""
        return saved.step.move.head if saved and saved.step else self.history.head

    def commit(self, call: str | None, result: Result, saved: Saved | None) -> bool:
        """Write a call's result and its checkpoint to the ledger together, and return True.

        If the ledger refuses, roll back and return False. If `call` is None, no call is answered.
        A Redis that was restored from a backup is brought up to date.
        """
        history = self.history
        step = saved.step if saved else None
        # If this worker is lost, so is the container, and the next worker must tell the readers.
        losses = self.volatile_losses()
        if call:
            self._state_before_call = None
        elif self._state_before_call:
            losses.append(result_text.CALL_CUT_OFF)
        commit_to_ledger = functools.partial(
            self.facilities.ledger.commit,
            self.name,
            token=self.token,
            call=call,
            result=result,
            had_processes=self.has_processes,
            idle_seconds=self.unused_seconds,
            news=self.news.to_store(losses),
            first_image=None if self._is_first_image_stored else self._first_image,
        )
        move = step.move if step else None
        outcome = commit_to_ledger(after=(history.head, history.last), move=move)
        if outcome == "behind":
            log.warning("Redis went back", extra={"sandbox": self.name})
            step = history.repair_after_redis_restore(step)
            self.news.tell_next_reader(result_text.REDIS_WENT_BACK)
            outcome = commit_to_ledger(move=step.move)
        if outcome != "committed":
            self.roll_back()
            return False
        self._is_first_image_stored = True
        if step:
            history.advance(step)
        return True

    def free_dropped_checkpoints(self) -> None:
        """Free the storage of checkpoints that are no longer kept, once enough have built up."""
        self.history.free_dropped_checkpoints()

    def roll_back(self) -> None:
        """Go back to the last checkpoint, by dropping the container and all that is uncommitted."""
        self._prepared_step = None
        self._state_before_call = None
        self.close()
        self.history.discard()

    def close(self) -> None:
        """Destroy the container, end the MCP sessions, and record for readers what that loses."""
        self._record_losses()
        self._mirror = None
        self._service_starter = None
        while self.mcp_sessions:
            _, mcp_session = self.mcp_sessions.popitem()
            mcp_session.close()
        super().close()

    def volatile_losses(self) -> list[str]:
        """Return a clause for each thing that would be lost if the container were replaced now."""
        container = self._container
        return result_text.volatile_losses(container.session.last_task_end) if container else []

    def _record_losses(self, *other_losses: str) -> None:
        """Note for every reader the loss of all that only the container has, and `other_losses`."""
        self.news.record_losses([*self.volatile_losses(), *other_losses])

    def take_news(self, reader: Reader, knows_of_lost_processes: bool) -> list[str]:
        """Return the notes that `reader` has yet to get, and count them as told.

        They tell of losses, of paths too long to save, and of other events between calls. With
        `knows_of_lost_processes`, the loss of background processes is left out.
        """
        container = self._container
        long_paths = container.session.last_task_end["too_long"] if container else []
        return self.news.take(reader, knows_of_lost_processes, long_paths)
