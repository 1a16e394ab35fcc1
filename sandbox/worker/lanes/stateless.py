"""Calls that need no workspace. They run side by side, and leave nothing behind."""

import functools
from dataclasses import replace

from fumehood.sandbox.checkpoints.state import State
from fumehood.sandbox.container.engine import Container
from fumehood.sandbox.egress import proxy
from fumehood.sandbox.egress.gate import Gate
from fumehood.sandbox.worker.lanes import blueprint
from fumehood.sandbox.worker.lanes.blueprint import Blueprint
from fumehood.sandbox.worker.lanes.live_sandbox import LiveSandbox, Network, Reader, Saved
from fumehood.tools.result import Result


class Stateless(LiveSandbox):
    """Users' stateless tools share one container. `think` and the web tools never open it."""

    parallel = 16

    def _blueprint(self) -> Blueprint:
        """It has the workspace's image, and what a set-up made of the system, but never root."""
        services, policy = self.services, replace(self.policy, root=False, workdir=None)
        name, state = self.name.partition("/")[0], State()
        record = services.ledger.record(name)
        trees = functools.cache(
            lambda: services.trees(self.name, self.token, record.store if record else None)
        )
        if (
            record
            and not self.policy.root
            and (found := services.ledger.checkpoint(name, number=record.head))
        ):
            state = State.load(trees().blocks, found.state) if found.state else state
        return blueprint.for_stored(self, policy, state, trees)

    def _fill(self, container: Container, plan: Blueprint) -> None:
        # A connection to the shared port belongs to no call, so no call's limits could hold it.
        container.session.serve = functools.partial(proxy.serve, Gate([], self.services.egress))

    def network(self) -> Network:
        gate = Gate(self.policy.rules, self.services.egress)
        return Network(gate, functools.partial(proxy.serve, gate))

    def save(self, call: str, label: str) -> None:
        return None

    def checkpoint_after(self, saved: Saved | None) -> None:
        return None

    def commit(self, call: str | None, result: Result, saved: Saved | None) -> bool:
        ledger = self.services.ledger
        return ledger.commit(self.name, token=self.token, call=call, result=result) == "committed"

    def settle(self) -> None:
        """There is never a checkpoint."""

    def tidy(self) -> None:
        """Nor anything to free."""

    def roll_back(self) -> None:
        """There is nothing to undo, and other calls may be using the container."""

    def volatile(self) -> list[str]:
        return []

    def take_news(self, reader: Reader, knows_of_processes: bool) -> list[str]:
        return []
