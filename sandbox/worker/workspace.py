"""A sandbox's files and shell. The container is only a cache of the last checkpoint."""

import functools
import itertools
import logging
import os
import time

from fumehood.sandbox import faultpoints, protocol
from fumehood.sandbox.checkpoints.state import State
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.engine import Container
from fumehood.sandbox.egress import proxy
from fumehood.sandbox.egress.gate import Gate
from fumehood.sandbox.filestream import FOLDER
from fumehood.sandbox.queue.ledger import Claim, LeaseLost
from fumehood.sandbox.records import Source
from fumehood.sandbox.worker import wording
from fumehood.sandbox.worker.history import History, Step
from fumehood.sandbox.worker.live import LiveSandbox, Network, Reader, Saved
from fumehood.sandbox.worker.mirror import Mirror
from fumehood.sandbox.worker.services import Services
from fumehood.tools.result import Failure, Result
from fumehood.tools.text import encodable

_READERS: tuple[Reader, ...] = ("tool", "exec")
_LISTED = 200  # changes in a result
log = logging.getLogger("fumehood")


class Workspace(LiveSandbox):
    """Its calls run one at a time, and a checkpoint follows each that changes something."""

    parallel = 1

    def __init__(self, services: Services, claim: Claim, token: str) -> None:
        super().__init__(services, claim, token)
        self.history = History(services, claim, self.progress)
        self._mirror: Mirror | None = None
        self._rewound: Step | None = None
        by_default = [wording.RESTART] * claim.record.had_processes
        self._losses = {r: claim.record.news.get(r, by_default) for r in _READERS}  # not yet told
        self._warned: list[str] = []  # of paths that are too long
        self._was_behind = False

    @functools.cached_property
    def _gate(self) -> Gate:
        return Gate(self.policy.rules, self.services.egress)

    def network(self) -> Network:
        return Network(self._gate)  # one for all calls, since a server outlives its call

    def _fill(self, container: Container) -> None:
        container.session.serve = functools.partial(proxy.serve, self._gate)
        mirror, started = (
            Mirror(container.session, self.policy, self.history.trees),
            time.monotonic(),
        )
        try:
            if (state := self.history.current()) != mirror.state:
                self._restore(container, mirror, state)
                seconds = round(time.monotonic() - started, 3)
                self.services.metrics.restore(seconds)
                log.info("restored", extra={"sandbox": self.name, "seconds": seconds})
        except Failure:
            self.history.discard()
            raise
        self._mirror = mirror

    def _restore(self, container: Container, mirror: Mirror, state: State) -> None:
        try:
            problem = mirror.push(state, self.progress("restoring the files"))
        except Broken as error:
            problem = (
                f"the container ended because {self.services.engine.post_mortem(container, error)}"
            )
        if problem:
            raise Failure(
                f"The checkpoint could not be restored with disk {self.policy.show('disk')} and "
                f"memory {self.policy.show('memory')}: {problem}."
            )

    def save(self, call: str, label: str) -> Saved | None:
        if step := self._rewound:
            self._rewound = None
            return Saved(step, [])
        container, mirror = self._container, self._mirror
        if not container or not mirror:
            return None
        if container.session.latest["unsaved"]:
            mirror.pull(self.progress("saving the changes"))
        if mirror.state == (before := self.history.current()):
            return None
        faultpoints.reach("worker.before_store", f"{call} {label}")
        step = self.history.step_to(mirror.state, call, label)
        return Saved(step, self._changes(before, mirror.state))

    def _changes(self, old: State, new: State) -> list[list[str]]:
        found = self.history.trees().differences(
            b"", old.workspace, new.workspace, lambda found: not found[0].endswith(b"/.git")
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
        elif self._mirror and (kill or self.has_processes):
            if kill:
                self._note_losses()
            try:
                self._mirror.pull(self.progress("saving the changes"), kill)
                saved = self.save("", protocol.Save.label)
            except (Failure, Broken):
                self._note_losses(wording.LATE_WRITES)
                raise
            if saved and not self.commit(None, Result(""), saved):
                raise LeaseLost

    def lay(self, source: Source, tree: bytes) -> None:
        """Put a stored input over the files of the open container."""
        self.settle()
        assert self._mirror
        state = self._mirror.state.with_input(self.history.trees(), source, tree)
        if problem := self._mirror.push(state, self.progress("copying the input in")):
            disk = self.policy.show("disk")
            raise Failure(f"The input does not fit, with disk {disk}: {problem}.", "tool_failed")

    def rewind(self, number: int) -> None:
        """Make a checkpoint the current one. In an open container, rewrite what differs."""
        self.settle(kill=True)
        step = self.history.step_back(number)
        if mirror := self._mirror:
            step = step._replace(state=(state := self.history.load(step.name)))
            tick = self.progress("rewinding the files")
            if not mirror.can_rewind_to(state) or mirror.push(state, tick, afresh=True):
                self.close()
        self._rewound = step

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
            news={r: list(dict.fromkeys([*told, *lost])) for r, told in self._losses.items()},
        )
        outcome = commit(after=(history.head, history.last), move=step.move if step else None)
        if outcome == "behind":
            log.warning("Redis went back", extra={"sandbox": self.name})
            step, self._was_behind = history.for_older_redis(step), True
            outcome = commit(move=step.move)
        if outcome != "committed":
            self.roll_back()
        elif step:
            history.advance(step)
        return outcome == "committed"

    def tidy(self) -> None:
        self.history.tidy()

    def roll_back(self) -> None:
        self._rewound = None
        self.close()
        self.history.discard()

    def close(self) -> None:
        self._note_losses()
        self._mirror = None
        super().close()

    def volatile(self) -> list[str]:
        container = self._container
        return wording.losses(container.session.latest) if container else []

    def _note_losses(self, *more: str) -> None:
        lost = [*self.volatile(), *more]
        self._losses = {r: list(dict.fromkeys([*told, *lost])) for r, told in self._losses.items()}

    def take_news(self, reader: Reader, knows_of_processes: bool) -> list[str]:
        lost, self._losses[reader] = self._losses[reader], []
        lost = [loss for loss in lost if loss != wording.RESTART or not knows_of_processes]
        news = [wording.rebuilt(lost)] * bool(lost) + [wording.REDIS_WENT_BACK] * self._was_behind
        too_long = self._container.session.latest["too_long"][:3] if self._container else []
        news += (wording.not_saved(path) for path in too_long if path not in self._warned)
        self._warned, self._was_behind = too_long, False
        return news
