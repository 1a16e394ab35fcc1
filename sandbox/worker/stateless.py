"""Calls that need no workspace. They run side by side, and leave nothing behind."""

import functools

from fumehood.sandbox.container.engine import Container
from fumehood.sandbox.egress import proxy
from fumehood.sandbox.egress.gate import Gate
from fumehood.sandbox.worker.live import LiveSandbox, Network, Reader, Saved
from fumehood.tools.result import Result


class Stateless(LiveSandbox):
    """Users' stateless tools share one container. `think` and the web tools never open it."""

    parallel = 16

    def _fill(self, container: Container) -> None:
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
