"""A sandbox's files and shell. The container is only a cache of the last checkpoint."""

import contextlib
import functools
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from fumehood.sandbox.checkpoints.state import SYSTEM, WORKSPACE, State
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.engine import Container
from fumehood.sandbox.container.session import STALL_SECONDS, Session
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.filestream import BLOCK, FOLDER, Record
from fumehood.sandbox.contract.records import Source
from fumehood.sandbox.egress import proxy
from fumehood.sandbox.egress.gate import Gate
from fumehood.sandbox.guest.messages import Look
from fumehood.sandbox.queue.ledger import LeaseLost
from fumehood.sandbox.queue.ledger_replies import Claim
from fumehood.sandbox.telemetry import faultpoints
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.lanes import blueprint
from fumehood.sandbox.worker.lanes.blueprint import Blueprint
from fumehood.sandbox.worker.lanes.history import History, Step
from fumehood.sandbox.worker.lanes.live_sandbox import LiveSandbox, Network, Reader, Saved
from fumehood.sandbox.worker.lanes.mirror import Mirror
from fumehood.sandbox.worker.services import Services
from fumehood.tools.result import Failure, Result
from fumehood.tools.text import encodable

_READERS: tuple[Reader, ...] = ("tool", "exec")
_COPYING = "copying the input in"
_SAVING = "saving the changes"
# A result lists at most this many changed files, which are taken from the first differences.
_MAX_LISTED_CHANGES = 200
_MAX_EXAMINED_DIFFERENCES = 10 * _MAX_LISTED_CHANGES
_MAX_LISTED_PATH_CHARACTERS = 500
_ATTACHMENT_SAVE_SECONDS = 2
log = logging.getLogger("fumehood")


class _Closable(Protocol):
    """Something that must be closed with the container, such as a session with an MCP server."""

    def close(self) -> None:
        """Stop the object's work, and release its connections."""


def _without_repeats(texts: Iterable[str]) -> list[str]:
    """Return `texts` in their order, with only the first of any that are equal."""
    return list(dict.fromkeys(texts))


class Workspace(LiveSandbox):
    """The lane that has a sandbox's files and shell.

    Its calls run one at a time, and a checkpoint follows each that changes something.
    """

    max_parallel_calls = 1

    def __init__(self, services: Services, claim: Claim, token: str) -> None:
        """Continue from the checkpoint and the untold news in `claim`, under the lease `token`."""
        super().__init__(services, claim, token)
        record = claim.record
        self.history = History(services, claim, self.progress_reporter)
        self._mirror: Mirror | None = None
        # A sandbox with no checkpoint keeps to this image. The next commit stores a new one.
        self._first_image = record.first_image
        self._is_first_image_stored = True
        # A rewind or a rebase leaves its step here, for the commit of its call.
        self._prepared_step: Step | None = None
        # For each reader, these clauses name what was lost with earlier containers.
        default_losses = [result_text.PROCESSES_LOST] if record.had_processes else []
        self._untold_losses: dict[str, list[str]] = {
            reader: record.news.get(reader, default_losses) for reader in _READERS
        }
        # A reader has been told that these paths are too long for a checkpoint.
        self._reported_long_paths: list[str] = []
        self._notes_for_next_reader: list[str] = []
        self._notes_for_model = record.news.get("model", [])
        # This has a marker for each process that an attachment is running beside the calls.
        self._attached_processes: set[object] = set()
        # If this is true, such a process has ended, and what it wrote has not been saved since.
        self._has_attached_process_ended = False
        self._attachments_saved_at = 0.0
        # The key of each session is its server's settings. They all end with the container.
        self.mcp_sessions: dict[str, _Closable] = {}
        # These name the attachments that only keep the sandbox from parking when it is idle.
        self.keep_open_attachments: set[str] = set()

    @property
    def session(self) -> Session | None:
        """Return the session with the guest, or None if there is no container that works."""
        container = self._container
        return container.session if container and not container.session.broken else None

    @contextlib.contextmanager
    def tracking_attached_process(self) -> Iterator[None]:
        """Record that an attachment runs a process during the block, so that its work is saved."""
        marker = object()
        self._attached_processes.add(marker)
        try:
            yield
        finally:
            self._has_attached_process_ended = True
            self._attached_processes.remove(marker)

    @property
    def has_processes(self) -> bool:
        """Return whether the container may have processes, of a call or of an attachment."""
        if super().has_processes:
            return True
        return self.has_container and bool(
            self._attached_processes or self._has_attached_process_ended
        )

    @property
    def is_attachment_save_due(self) -> bool:
        """Return whether it is time to save what attachments' processes have written.

        No call may follow to save that, so it is saved every two seconds, and when a process ends.
        """
        if self._has_attached_process_ended:
            return True
        if not self._attached_processes:
            return False
        return time.monotonic() - self._attachments_saved_at > _ATTACHMENT_SAVE_SECONDS

    def commit_attachment_writes(self) -> None:
        """Commit what attachments have written. Raises `Failure`, `Broken` or `LeaseLost`."""
        self._has_attached_process_ended = False
        self._attachments_saved_at = time.monotonic()
        if session := self.session:
            session.run(Look(op="look"), STALL_SECONDS)
            self._commit_without_call(lambda: self.save("", "an attachment"))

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
            state = history.current_state()
            if not history.is_new:
                return blueprint.for_stored(self, self.policy, state, history.trees)
            plan = blueprint.for_new(self, self._first_image, history.trees)
        if plan.state.image != self._first_image:
            self._is_first_image_stored = False
        self._first_image = plan.state.image
        self._notes_for_next_reader += plan.notes
        if plan.state.roots == State.empty(plan.layout).roots:
            history.assume_empty_state(plan.state)
        return plan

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
        initial = State.empty(plan.layout)._replace(image=plan.state.image)
        started = time.monotonic()
        if SYSTEM in plan.state.roots:
            # Without root, the stored system is already in the container's image.
            initial = initial._replace(roots=initial.roots | {SYSTEM: plan.state.roots[SYSTEM]})
        mirror = Mirror(container.session, self.policy, self.history.trees, initial)
        if plan.state != initial or self.policy.root:
            with self._discarding_on_failure():
                self._restore(container, mirror, plan.state)
            seconds = round(time.monotonic() - started, 3)
            self.services.metrics.record_restore(seconds)
            log.info("restored", extra={"sandbox": self.name, "seconds": seconds})
        self._mirror = mirror

    def _restore(self, container: Container, mirror: Mirror, state: State) -> None:
        """Write the files and shell of `state` into a new container, through its `mirror`.

        Raises `Failure` if they do not fit, or if the container ends meanwhile.
        """
        tick = self.progress_reporter("restoring the files")
        try:
            if self.policy.root:
                mirror.index_system(tick)
            problem = mirror.push(state._replace(roots=mirror.state.roots | state.roots), tick)
        except Broken as error:
            cause = self.services.engine.post_mortem(container, error).cause
            problem = f"the container ended because {cause}"
        if problem:
            raise Failure(
                f"The checkpoint could not be restored with disk {self.policy.show('disk')} and "
                f"memory {self.policy.show('memory')}: {problem}."
            )

    def save(self, call: str, label: str) -> Saved | None:
        """Store what `call` changed as a checkpoint named `label`, which is not yet committed.

        After a rewind or a rebase, this returns the step that it prepared. Returns None if nothing
        has changed. Raises `Failure` or `Broken` if the changes cannot be stored.
        """
        if step := self._prepared_step:
            self._prepared_step = None
            return Saved(step, [])
        container = self._container
        mirror = self._mirror
        if not container or not mirror:
            return None
        if overflowed := container.session.last_task_end["overflowed"]:
            raise result_text.overflow_failure(overflowed, self.policy)
        if container.session.last_task_end["unsaved"]:
            mirror.pull(self.progress_reporter(_SAVING))
        before = self.history.current_state()
        if mirror.state == before:
            return None
        faultpoints.reach("worker.before_store", f"{call} {label}")
        step = self.history.store_checkpoint(mirror.state, call, label)
        return Saved(step, self._changed_files(before, mirror.state))

    def _changed_files(self, old: State, new: State) -> list[list[str]]:
        """Return up to 200 files that differ between two states' workspaces, sorted by path.

        Each is a pair of "added", "changed" or "deleted", and a path. Nothing in .git is listed.
        """
        # The files that a new sandbox got from its image are not changes.
        old_tree = new.base if self.history.is_new and not new.inputs else old.workspace
        differences = self.history.trees().differences(
            b"", old_tree, new.workspace, lambda found: not found[0].endswith(b"/.git")
        )
        changes = []
        for path, old_entry, new_entry in itertools.islice(differences, _MAX_EXAMINED_DIFFERENCES):
            was_file = old_entry and old_entry[0] != FOLDER
            is_file = new_entry and new_entry[0] != FOLDER
            if was_file and is_file:
                verb = "changed"
            elif was_file:
                verb = "deleted"
            elif is_file:
                verb = "added"
            else:
                continue
            shown_path = encodable(os.fsdecode(path[1:]))[:_MAX_LISTED_PATH_CHARACTERS]
            changes.append([verb, shown_path])
        return sorted(changes, key=lambda change: change[1])[:_MAX_LISTED_CHANGES]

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

        def pull_and_save() -> Saved | None:
            """Store the container's changes as a checkpoint. Returns None if there are none."""
            mirror.pull(self.progress_reporter(_SAVING), kill)
            return self.save("", protocol.BACKGROUND_LABEL)

        self._has_attached_process_ended = False
        self._commit_without_call(pull_and_save)

    def _commit_without_call(self, save: Callable[[], Saved | None]) -> None:
        """Commit the checkpoint that `save` stores, if it stores one, without answering a call.

        If `save` raises `Failure` or `Broken`, readers will be told that the writes were lost, and
        the error is passed on. Raises `LeaseLost` if the ledger refuses the commit.
        """
        try:
            saved = save()
        except (Failure, Broken):
            self._record_losses(result_text.LATE_WRITES_LOST)
            raise
        if saved and not self.commit(None, Result(""), saved):
            raise LeaseLost

    def rebase(self, call: str, request: protocol.Rebase) -> None:
        """End the container, and make the current files the base that `diff` compares with.

        The change counts once `call` is committed.
        """
        self.commit_background_writes()
        self.close()
        old = self.history.current_state()
        new = old._replace(base=old.workspace, shell=b"" if request.forgets_shell else old.shell)
        if new != old:
            self._prepared_step = self.history.store_checkpoint(new, call, request.label)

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
        return saved.step.move.head if saved else self.history.head

    def commit(self, call: str | None, result: Result, saved: Saved | None) -> bool:
        """Write a call's result and its checkpoint to the ledger together, and return True.

        If the ledger refuses, roll back and return False. If `call` is None, no call is answered.
        A Redis that was restored from a backup is brought up to date.
        """
        history = self.history
        step = saved.step if saved else None
        # If this worker is lost, so is the container, and the next worker must tell the readers.
        news = {**self._untold_losses_with(self.volatile_losses()), "model": self._notes_for_model}
        commit_to_ledger = functools.partial(
            self.services.ledger.commit,
            self.name,
            token=self.token,
            call=call,
            result=result,
            had_processes=self.has_processes,
            news=news,
            first_image=None if self._is_first_image_stored else self._first_image,
        )
        move = step.move if step else None
        outcome = commit_to_ledger(after=(history.head, history.last), move=move)
        if outcome == "behind":
            log.warning("Redis went back", extra={"sandbox": self.name})
            step = history.repair_after_redis_restore(step)
            self._notes_for_next_reader.append(result_text.REDIS_WENT_BACK)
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
        self.close()
        self.history.discard()

    def close(self) -> None:
        """Destroy the container, end the MCP sessions, and record for readers what that loses."""
        self._record_losses()
        self._mirror = None
        while self.mcp_sessions:
            _, mcp_session = self.mcp_sessions.popitem()
            mcp_session.close()
        super().close()

    def volatile_losses(self) -> list[str]:
        """Return a clause for each thing that would be lost if the container were replaced now."""
        container = self._container
        return result_text.volatile_losses(container.session.last_task_end) if container else []

    def _untold_losses_with(self, losses: list[str]) -> dict[str, list[str]]:
        """Return, for each reader, the losses that it has not been told of, and then `losses`."""
        return {
            reader: _without_repeats([*untold, *losses])
            for reader, untold in self._untold_losses.items()
        }

    def _record_losses(self, *other_losses: str) -> None:
        """Note for every reader the loss of all that only the container has, and `other_losses`."""
        self._untold_losses = self._untold_losses_with([*self.volatile_losses(), *other_losses])

    def tell_model(self, note: str) -> None:
        """Queue a note for the next tool's result, on whichever worker. The last two are kept."""
        self._notes_for_model = [*self._notes_for_model[-1:], note]

    def take_news(self, reader: Reader, knows_of_lost_processes: bool) -> list[str]:
        """Return the notes that `reader` has yet to get, and count them as told.

        They tell of losses, of paths too long to save, and of other events between calls. With
        `knows_of_lost_processes`, the loss of background processes is left out.
        """
        losses = self._untold_losses[reader]
        self._untold_losses[reader] = []
        if knows_of_lost_processes:
            losses = [loss for loss in losses if loss != result_text.PROCESSES_LOST]
        news = [result_text.restore_note(losses)] if losses else []
        news += _without_repeats(self._notes_for_next_reader)
        self._notes_for_next_reader = []
        news += self._take_long_path_notes()
        if reader == "tool":
            news += self._notes_for_model
            self._notes_for_model = []
        return news

    def _take_long_path_notes(self) -> list[str]:
        """Return notes on the paths that are too long to save, except those reported last time."""
        container = self._container
        long_paths = container.session.last_task_end["too_long"] if container else []
        named = long_paths[: result_text.MAX_LONG_PATHS_NAMED]
        new_paths = [path for path in named if path not in self._reported_long_paths]
        self._reported_long_paths = named
        return [result_text.long_path_note(path) for path in new_paths]
