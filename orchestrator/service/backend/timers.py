"""Keeps what a server must do later, so that any server can do it."""

from pathlib import Path
from typing import NamedTuple

from fumehood.sandbox.queue.connection import Database
from fumehood.sandbox.queue.scripts import Script

# A timer that a server has taken comes due again after this long, in case that server has died.
_LEASE_SECONDS = 30
# The local stack counts a server as running for this long after it last looked for timers.
_SERVING_SECONDS = 5


class DueTimer(NamedTuple):
    """A timer that a server has taken."""

    # The first word says what kind of timer it is.
    words: list[str]
    # It comes due again at this time of Redis's clock.
    again: int


class Timers:
    """Sets, takes and ends the timers of all tenants."""

    def __init__(self, db: Database) -> None:
        self._op = Script(db, Path(__file__).with_name("timers.lua"))

    def set(self, *words: str, seconds: float) -> None:
        """Have the timer with these words come due in so many seconds."""
        self._op("set", timer=" ".join(words), delay=round(seconds * 1000))

    def take_due(self) -> list[DueTimer]:
        """Return some timers that are due. Each must be finished, or it comes due again."""
        due, again = self._op("take", lease=_LEASE_SECONDS * 1000, serving=_SERVING_SECONDS * 1000)
        return [DueTimer(timer.decode().split(" "), again) for timer in due]

    def finish(self, timer: DueTimer) -> None:
        """Delete a timer, unless it has been set anew since it was taken."""
        self._op("finish", timer=" ".join(timer.words), again=timer.again)
