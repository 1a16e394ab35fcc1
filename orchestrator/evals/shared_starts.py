"""Lets a batch's tasks that have the same inputs and policy start from one prepared sandbox."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING

from fumehood.orchestrator.client.run_plan import RunPlan
from fumehood.tools.result import Failure, InvalidInput

if TYPE_CHECKING:
    from fumehood.orchestrator.client.client import Client


@dataclasses.dataclass
class _Group:
    """The tasks that start with the same files."""

    # This many of them have yet to start.
    unstarted: int
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    # Closing this removes the prepared sandbox.
    removal: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    has_been_tried: bool = False
    sandbox: str | None = None


def _start_of(plan: RunPlan) -> Hashable:
    """Return all that decides which files a run starts with."""
    return plan.agent.policy.model_dump_json(), plan.inputs


class SharedStarts:
    """Prepares a group's sandbox for its first task, and removes it once its last has started."""

    def __init__(self, client: Client, plans: Iterable[RunPlan]) -> None:
        self._client = client
        worth_sharing = (plan for plan in plans if plan.inputs.paths or plan.agent.policy.setup)
        counts = collections.Counter(map(_start_of, worth_sharing))
        self._groups = {start: _Group(count) for start, count in counts.items() if count > 1}

    def has_prepared(self, plan: RunPlan) -> bool:
        """Return whether a plan's inputs have been read already, for its group's sandbox."""
        group = self._groups.get(_start_of(plan))
        return bool(group and group.sandbox)

    @contextlib.contextmanager
    def applied_to(self, plan: RunPlan) -> Iterator[RunPlan]:
        """Yield `plan`, with its group's sandbox if it has one. Launch it within the block."""
        group = self._groups.get(_start_of(plan))
        if not group:
            yield plan
            return
        with group.lock:
            if not group.has_been_tried:
                group.has_been_tried = True
                # Each task then meets the error by itself, and gets it as its result.
                with contextlib.suppress(Failure, InvalidInput):
                    group.sandbox = group.removal.enter_context(self._client.prepared(plan))
        try:
            yield dataclasses.replace(plan, prepared_in=group.sandbox)
        finally:
            with group.lock:
                group.unstarted -= 1
                if not group.unstarted:
                    group.removal.close()

    def close(self) -> None:
        """Remove the sandboxes whose tasks have not all started."""
        for group in self._groups.values():
            group.removal.close()
