"""Names the moments at which a crash test can stop a process. They do nothing unless armed."""

from collections.abc import Callable
from typing import Literal

Name = Literal[
    "worker.after_disks",
    "worker.before_execute",
    "worker.before_store",
    "worker.before_commit",
    "worker.after_commit",
    "run.before_event",
    "run.after_event",
    "run.after_enqueue",
    "run.after_fork",
]
_armed: dict[Name, Callable[[str], None]] = {}


def arm(name: Name, action: Callable[[str], None]) -> None:
    """Have this process call `action` with the detail, each time it reaches a fault point."""
    _armed[name] = action


def reach(name: Name, detail: str) -> None:
    """Run the action that a test has armed for a fault point, if there is one.

    The action is given `detail`, which is a call's id and label, or an event's type.
    """
    if action := _armed.get(name):
        action(detail)
