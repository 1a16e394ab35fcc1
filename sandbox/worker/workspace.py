"""A sandbox's files and shell. The container is only a cache of the last checkpoint."""

import functools
import logging
import time

from fumehood.sandbox import faultpoints
from fumehood.sandbox.checkpoints.chain import Chain, Delta
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.engine import Container
from fumehood.sandbox.egress import proxy
from fumehood.sandbox.egress.gate import Gate
from fumehood.sandbox.guest import wire
from fumehood.sandbox.guest.messages import Restore, Save
from fumehood.sandbox.queue.ledger import Claim
from fumehood.sandbox.records import Checkpoint
from fumehood.sandbox.worker import wording
from fumehood.sandbox.worker.live import LiveSandbox, Network, Saved
from fumehood.sandbox.worker.services import Services
from fumehood.tools.result import Failure
from fumehood.tools.text import encodable, one_line

_SAVE_SECONDS, _RESTORE_SECONDS = 120, 600
log = logging.getLogger("fumehood")


class Workspace(LiveSandbox):
    """Its calls run one at a time, and a checkpoint follows each that changes something."""

    parallel = 1

    def __init__(self, services: Services, claim: Claim, token: str) -> None:
        super().__init__(services, claim, token)
        self._claim, self._store, self._head = claim, claim.record.store, claim.record.head
        self._lost_processes = claim.record.had_processes

    @functools.cached_property
    def _chain(self) -> Chain:
        checkpoints = [Checkpoint(**fields) for fields in self._claim.chain]
        return Chain(self.services.store, checkpoints, self.record.last)

    @functools.cached_property
    def _gate(self) -> Gate:
        return Gate(self.policy.rules, self.services.egress)

    def _fill(self, container: Container) -> None:
        container.session.serve = functools.partial(proxy.serve, self._gate)
        if not self._chain.checkpoints:
            return
        started, task = time.monotonic(), Restore(op="restore", depth=len(self._chain.checkpoints))
        try:
            with self.services.store_ids.using(self._store):
                end = container.session.run(task, _RESTORE_SECONDS, stdin=self._chain.read())
            problem = end["error"]
        except Broken as error:
            cause = self.services.engine.post_mortem(container, error)
            problem = f"the container ended because {cause}"
        if problem:
            raise Failure(
                f"The checkpoint could not be restored with disk {self.policy.show('disk')} and "
                f"memory {self.policy.show('memory')}: {one_line(problem, 300)}."
            )
        seconds = time.monotonic() - started
        self.services.metrics.restore(seconds)
        log.info("restored", extra={"sandbox": self.name, "seconds": round(seconds, 3)})

    def network(self) -> Network:
        return Network(self._gate)  # one for all calls, since a server outlives its call

    def save(self, call: str, label: str) -> Saved | None:
        container = self._container
        if not container or not container.session.latest["unsaved"]:
            return None
        # Twice the mounts leaves room for names and extent headers.
        delta = Delta(self._chain.next_level(), 2 * sum(self.policy.mounts.values()))
        task = Save(op="save", level=delta.level)
        end = container.session.run(task, _SAVE_SECONDS, {wire.DELTA: delta.write})
        if end["error"]:
            why = one_line(end["error"], 300)
            raise Failure(f"The call's changes could not be saved: {why}.", "tool_failed")
        self._chain.used = end["used"]
        if not delta.size:
            return None
        faultpoints.reach("worker.before_store", f"{call} {label}")
        with self.services.store_ids.using(self._store) as store:
            checkpoint = self._chain.store(delta, self.token, call, label)
        replaces = self._chain.replaced_by(checkpoint) if self.record.kind == "temporary" else []
        changes = [[encodable(p)[:500] for p in c] for c in end["changes"][:200] if len(c) == 2]
        return Saved(checkpoint, store, replaces, changes)

    def checkpoint_after(self, saved: Saved | None) -> int:
        return saved.checkpoint.number if saved else self._head

    def committed(self, saved: Saved) -> None:
        self._chain.advance(saved.checkpoint)
        self._store, self._head = saved.store, saved.checkpoint.number

    def roll_back(self) -> None:
        self.close()

    def close(self) -> None:
        self._lost_processes |= self.has_processes
        super().close()

    def take_news(self) -> list[str]:
        lost, self._lost_processes = self._lost_processes, False
        return [wording.LOST_PROCESSES] * lost

    @property
    def owes_news(self) -> bool:
        return self._lost_processes or self.has_processes
