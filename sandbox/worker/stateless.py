"""Calls that need no workspace. They run side by side, and leave nothing behind."""

import functools

from fumehood.sandbox.container.engine import Container
from fumehood.sandbox.egress import proxy
from fumehood.sandbox.egress.gate import Gate
from fumehood.sandbox.worker.live import LiveSandbox, Network, Saved


class Stateless(LiveSandbox):
    """Users' stateless tools share one container. `think` and the web tools never open it."""

    parallel = 16
    owes_news = False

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

    def committed(self, saved: Saved) -> None:
        """There is never a checkpoint."""

    def roll_back(self) -> None:
        """There is nothing to undo, and other calls may be using the container."""

    def take_news(self) -> list[str]:
        return []
