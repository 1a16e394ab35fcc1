"""Calls that need no workspace. They run side by side, and leave nothing behind."""

import functools

from fumehood.sandbox.checkpoints.state import State
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.docker_connection import Container
from fumehood.sandbox.egress import proxy
from fumehood.sandbox.egress.gate import Gate
from fumehood.sandbox.worker.lanes import blueprint
from fumehood.sandbox.worker.lanes.blueprint import Blueprint
from fumehood.sandbox.worker.lanes.live_sandbox import LiveSandbox, Network, Saved
from fumehood.sandbox.worker.lanes.mirror import Mirror
from fumehood.sandbox.worker.lanes.news import Reader
from fumehood.tools.result import Failure, Result


class Stateless(LiveSandbox):
    """A lane without files or checkpoints, whose calls run side by side.

    Users' stateless tools share one container. `think` and the web tools never open it.
    """

    max_parallel_calls = 16

    def _blueprint(self) -> Blueprint:
        """Return the plan for a container with the workspace's image, but never with root.

        The container also has the changes that a set-up made to the workspace's system.
        """
        facilities = self.facilities
        policy = self.policy.replace(root=False, workdir=None)
        sandbox_name = self.name.partition("/")[0]
        record = facilities.ledger.record(sandbox_name)
        trees = functools.cache(self._open_store)
        state = State()
        if record and not self.policy.root:
            head = facilities.ledger.checkpoint(sandbox_name, number=record.head)
            if head and head.state:
                state = State.load(trees().blocks, head.state)
        if record and not state.image:
            state = state._replace(image=record.first_image)
        return blueprint.for_stored(self, policy, state, trees)

    def _open_store(self) -> Trees:
        """Return access to the store that has the workspace's checkpoints."""
        record = self.facilities.ledger.record(self.name.partition("/")[0])
        return self.facilities.trees(self.name, self.token, record.store if record else None)

    def _set_up_container(self, container: Container, plan: Blueprint) -> None:
        """Give a new container the workspace's variables, and have its shared proxy refuse all.

        A connection to that port belongs to no call, so no call's limits could apply to it.
        """
        container.session.serve = functools.partial(proxy.serve, Gate([], self.egress))
        if plan.state.session:
            empty = State.empty(plan.layout)
            mirror = Mirror(container.session, plan.policy, self._open_store, empty)
            try:
                mirror.push(empty._replace(session=plan.state.session), lambda: None)
            except Broken as error:
                raise Failure(f"The container ended as it started, because {error}.") from None

    def network(self) -> Network:
        """Return a new gate and a proxy port of its own for one call."""
        gate = Gate(self.policy.rules, self.egress)
        return Network(gate, functools.partial(proxy.serve, gate))

    def save(self, call: str, label: str) -> None:
        """Store nothing, since this lane keeps no files."""

    def checkpoint_after(self, saved: Saved | None) -> None:
        """Return None, since this lane has no checkpoints."""

    def commit(self, call: str | None, result: Result, saved: Saved | None) -> bool:
        """Write a call's result to the ledger, and return whether the ledger accepted it."""
        ledger = self.facilities.ledger
        return ledger.commit(self.name, token=self.token, call=call, result=result) == "committed"

    def commit_before_closing(self) -> None:
        """Do nothing, since this lane keeps no files."""

    def free_dropped_checkpoints(self) -> None:
        """Do nothing, since this lane has no checkpoints."""

    def roll_back(self) -> None:
        """Do nothing. There is nothing to undo, and other calls may be using the container."""

    def volatile_losses(self) -> list[str]:
        """Return no losses, since no call relies on what this lane's container has."""
        return []

    def take_news(self, reader: Reader, knows_of_lost_processes: bool) -> list[str]:
        """Return no notes, since this lane has nothing to lose between calls."""
        return []
