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
from fumehood.sandbox.queue.replies import Claim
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
_LISTED = 200  # changes in a result
log = logging.getLogger("fumehood")


class _Closable(Protocol):
    def close(self) -> None: ...


class Workspace(LiveSandbox):
    """Its calls run one at a time, and a checkpoint follows each that changes something."""

    parallel = 1

    def __init__(self, services: Services, claim: Claim, token: str) -> None:
        super().__init__(services, claim, token)
        self.history = History(services, claim, self.progress)
        self._mirror: Mirror | None = None
        self._step: Step | None = None  # that a request has made ready for the next commit
        by_default = [result_text.RESTART] * claim.record.had_processes
        self._losses = {r: claim.record.news.get(r, by_default) for r in _READERS}  # not yet told
        self._warned: list[str] = []  # of paths that are too long
        self._notes: list[str] = []  # for the next reader
        self._for_model = claim.record.news.get("model", [])
        self._visitors: set[object] = set()  # processes beside the calls
        self._was_visited, self._looked = False, 0.0
        self.servers: dict[str, _Closable] = {}  # of MCP, which end with the container
        self.holds: set[str] = set()  # the visits that only keep it from parking when idle

    @property
    def session(self) -> Session | None:
        """With the guest, if there is a container that works."""
        container = self._container
        return container.session if container and not container.session.broken else None

    @contextlib.contextmanager
    def visited(self) -> Iterator[None]:
        """For as long as a process runs that no call has started."""
        self._visitors.add(visitor := object())
        try:
            yield
        finally:
            self._was_visited = True
            self._visitors.remove(visitor)

    @property
    def has_processes(self) -> bool:
        return super().has_processes or (
            self.has_container and bool(self._visitors or self._was_visited)
        )

    @property
    def needs_a_look(self) -> bool:
        """No call may follow what a visitor does, so it is saved every two seconds."""
        return self._was_visited or (bool(self._visitors) and time.monotonic() - self._looked > 2)

    def look(self) -> None:
        """Commit what visitors have changed. Raises as `settle` does."""
        self._was_visited, self._looked = False, time.monotonic()
        if session := self.session:
            session.run(Look(op="look"), STALL_SECONDS)
            self._commit_unasked(lambda: self.save("", "a visit"))

    @functools.cached_property
    def _gate(self) -> Gate:
        return Gate(self.policy.rules, self.services.egress)

    def network(self) -> Network:
        return Network(self._gate)  # one for all calls, since a server outlives its call

    def _blueprint(self) -> Blueprint:
        history = self.history
        with self._discarding_on_failure():
            state = history.current()
            if not history.is_new:
                return blueprint.for_stored(self, self.policy, state, history.trees)
            plan = blueprint.for_new(self, history.trees)
        self._notes += plan.notes
        if plan.state.roots == State.empty(plan.layout).roots:
            history.assume(plan.state)
        return plan

    @contextlib.contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Failure:
            self.history.discard()
            raise

    def _fill(self, container: Container, plan: Blueprint) -> None:
        container.session.serve = functools.partial(proxy.serve, self._gate)
        empty, started = State.empty(plan.layout)._replace(image=plan.state.image), time.monotonic()
        if SYSTEM in plan.state.roots:  # without root, it is in the image
            empty = empty._replace(roots=empty.roots | {SYSTEM: plan.state.roots[SYSTEM]})
        mirror = Mirror(container.session, self.policy, self.history.trees, empty)
        if plan.state != empty or self.policy.root:
            with self._discarding_on_failure():
                self._restore(container, mirror, plan.state)
            seconds = round(time.monotonic() - started, 3)
            self.services.metrics.restore(seconds)
            log.info("restored", extra={"sandbox": self.name, "seconds": seconds})
        self._mirror = mirror

    def _restore(self, container: Container, mirror: Mirror, state: State) -> None:
        tick = self.progress("restoring the files")
        try:
            if self.policy.root:
                mirror.take_in_system(tick)
            problem = mirror.push(state._replace(roots=mirror.state.roots | state.roots), tick)
        except Broken as error:
            cause = self.services.engine.post_mortem(container, error)
            problem = f"the container ended because {cause}"
        if problem:
            raise Failure(
                f"The checkpoint could not be restored with disk {self.policy.show('disk')} and "
                f"memory {self.policy.show('memory')}: {problem}."
            )

    def save(self, call: str, label: str) -> Saved | None:
        if step := self._step:
            self._step = None
            return Saved(step, [])
        container, mirror = self._container, self._mirror
        if not container or not mirror:
            return None
        if which := container.session.latest["overflowed"]:
            raise result_text.overflow(which, self.policy)
        if container.session.latest["unsaved"]:
            mirror.pull(self.progress("saving the changes"))
        if mirror.state == (before := self.history.current()):
            return None
        faultpoints.reach("worker.before_store", f"{call} {label}")
        step = self.history.step_to(mirror.state, call, label)
        return Saved(step, self._changes(before, mirror.state))

    def _changes(self, old: State, new: State) -> list[list[str]]:
        found = self.history.trees().differences(
            b"",
            new.base if self.history.is_new and not new.inputs else old.workspace,
            new.workspace,
            lambda found: not found[0].endswith(b"/.git"),
        )
        listed = []
        for path, *entries in itertools.islice(found, 10 * _LISTED):
            was, now = (bool(entry and entry[0] != FOLDER) for entry in entries)
            if was or now:
                verb = "changed" if was and now else "deleted" if was else "added"
                listed.append([verb, encodable(os.fsdecode(path[1:]))[:500]])
        return sorted(listed, key=lambda change: change[1])[:_LISTED]

    def settle(self, kill: bool = False) -> None:
        """Commit what background jobs have written. With `kill`, they end first."""
        if not self.is_open:
            self.close()
        elif (mirror := self._mirror) and (kill or self.has_processes):
            if kill:
                self._note_losses()

            def save() -> Saved | None:
                mirror.pull(self.progress("saving the changes"), kill)
                return self.save("", protocol.Save.label)

            self._was_visited = False
            self._commit_unasked(save)

    def _commit_unasked(self, save: Callable[[], Saved | None]) -> None:
        try:
            saved = save()
        except (Failure, Broken):
            self._note_losses(result_text.LATE_WRITES)
            raise
        if saved and not self.commit(None, Result(""), saved):
            raise LeaseLost

    def rebase(self, call: str, request: protocol.Rebase) -> None:
        """Make the workspace what `diff` compares with."""
        self.settle()
        self.close()
        old = self.history.current()
        new = old._replace(base=old.workspace, shell=b"" if request.forgets_shell else old.shell)
        if new != old:
            self._step = self.history.step_to(new, call, request.label)

    def lay(self, with_input: Callable[[State, Trees], State]) -> None:
        """Put stored inputs into the open container."""
        self.settle()
        assert self._mirror
        state = with_input(self._mirror.state, self.history.trees())
        self._check_fit(self._mirror.push(state, self.progress(_COPYING)))

    @property
    def is_untouched(self) -> bool:
        """Whether the open container has no file in its workspace, and no process to lose."""
        return bool(self._mirror and not self._mirror.state.workspace and not self.has_processes)

    def fill(self, source: Source, records: Iterable[Record], tree: Callable[[], bytes]) -> None:
        """`lay`, while it `is_untouched`, of records whose tree is known only at their end."""
        mirror = self._mirror
        assert mirror
        workdir, skip = mirror.state.workdir, len(WORKSPACE)
        root = (mirror.state.roots[workdir], workdir, b"")
        moved = ((m, p if m[0] == BLOCK else workdir + p[skip:], data) for m, p, data in records)
        self._check_fit(mirror.send(itertools.chain([root], moved), self.progress(_COPYING)))
        mirror.state = mirror.state.with_input(self.history.trees(), source, tree())

    def _check_fit(self, problem: str) -> None:
        if problem:
            disk = self.policy.show("disk")
            raise Failure(f"The input does not fit, with disk {disk}: {problem}.", "tool_failed")

    def rewind(self, number: int) -> None:
        """Make a checkpoint the current one. In an open container, rewrite what differs."""
        self.settle(kill=True)
        step = self.history.step_back(number)
        if mirror := self._mirror:
            step = step._replace(state=(state := self.history.load(step.name)))
            tick = self.progress("rewinding the files")
            if (
                not number
                or not mirror.can_rewind_to(state)
                or mirror.push(state, tick, afresh=True)
            ):
                self.close()
        self._step = step

    def checkpoint_after(self, saved: Saved | None) -> int:
        return saved.step.move.head if saved else self.history.head

    def commit(self, call: str | None, result: Result, saved: Saved | None) -> bool:
        history, step = self.history, saved.step if saved else None
        lost = self.volatile()
        commit = functools.partial(
            self.services.ledger.commit,
            self.name,
            token=self.token,
            call=call,
            result=result,
            had_processes=self.has_processes,
            news={r: list(dict.fromkeys([*told, *lost])) for r, told in self._losses.items()}
            | {"model": self._for_model},
        )
        outcome = commit(after=(history.head, history.last), move=step.move if step else None)
        if outcome == "behind":
            log.warning("Redis went back", extra={"sandbox": self.name})
            step = history.for_older_redis(step)
            self._notes.append(result_text.REDIS_WENT_BACK)
            outcome = commit(move=step.move)
        if outcome != "committed":
            self.roll_back()
        elif step:
            history.advance(step)
        return outcome == "committed"

    def tidy(self) -> None:
        self.history.tidy()

    def roll_back(self) -> None:
        self._step = None
        self.close()
        self.history.discard()

    def close(self) -> None:
        self._note_losses()
        self._mirror = None
        while self.servers:
            self.servers.popitem()[1].close()
        super().close()

    def volatile(self) -> list[str]:
        container = self._container
        return result_text.losses(container.session.latest) if container else []

    def _note_losses(self, *more: str) -> None:
        lost = [*self.volatile(), *more]
        self._losses = {r: list(dict.fromkeys([*told, *lost])) for r, told in self._losses.items()}

    def tell_model(self, news: str) -> None:
        """With the next result of a tool, on whichever worker."""
        self._for_model = [*self._for_model[-1:], news]

    def take_news(self, reader: Reader, knows_of_processes: bool) -> list[str]:
        lost, self._losses[reader] = self._losses[reader], []
        lost = [loss for loss in lost if loss != result_text.RESTART or not knows_of_processes]
        news = [result_text.rebuilt(lost)] * bool(lost) + list(dict.fromkeys(self._notes))
        too_long = self._container.session.latest["too_long"][:3] if self._container else []
        news += (result_text.not_saved(path) for path in too_long if path not in self._warned)
        self._warned, self._notes = too_long, []
        if reader == "tool":
            news, self._for_model = news + self._for_model, []
        return news
