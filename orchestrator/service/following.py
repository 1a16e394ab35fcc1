"""Follows a run: its journal from the start, and then its new and live events until it rests."""

import time
from collections.abc import Callable, Iterator

from fumehood.orchestrator.api.events import Event, LiveEvent
from fumehood.orchestrator.api.replies import ACTIVE, RunInfo
from fumehood.orchestrator.runs import lifecycle
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.journal import News

# News can be lost in an outage, so the run's record is read at least this often.
_CHECK_SECONDS = 1.0
_NEWS_WAIT_SECONDS = 0.2


class Follower:
    """Reads one run's events as they happen, for one client."""

    def __init__(self, backend: Backend, run: str, is_driven_here: Callable[[], bool]) -> None:
        """Take `is_driven_here`, which returns whether this process runs the run's loop."""
        self._backend = backend
        self._run = run
        self._is_driven_here = is_driven_here
        self._ownerless_since: float | None = None
        self._has_asked_for_orchestrator = False

    def events(self, stop: Callable[[], bool]) -> Iterator[Event | LiveEvent]:
        """Yield every event in order, until the run is at rest or `stop` returns true."""
        journal = self._backend.runs
        seen = 0
        # This is None whenever the record should be read at once.
        checked_at: float | None = None
        with journal.news(self._run) as next_news:
            while not stop():
                news = next_news(_NEWS_WAIT_SECONDS if checked_at else 0)
                is_over = False
                is_due = not checked_at or time.monotonic() - checked_at > _CHECK_SECONDS
                if news is None or (is_due and "event" not in news):
                    checked_at = time.monotonic()
                    info = lifecycle.require(self._backend, self._run)
                    is_over = self._is_at_rest(info)
                    if news is None or is_over:
                        news = News(after=info["events"])
                for event in journal.events(self._run, seen, news["after"]):
                    seen += 1
                    if event["type"] == "end":
                        checked_at = None
                    yield event
                if is_over:
                    return
                if "event" in news and news["after"] == seen:
                    yield news["event"]

    def _is_at_rest(self, info: RunInfo) -> bool:
        """Return whether a run will have no more events. Wake an orchestrator for a queued run."""
        now = time.monotonic()
        if info["owned"]:
            self._ownerless_since = None
        elif not self._ownerless_since:
            self._ownerless_since = now
        ownerless_seconds = now - (self._ownerless_since or now)
        if info["status"] == "queued" and ownerless_seconds > 1:
            self._wake_orchestrator()
        if info["status"] == "crashed":
            # After an outage of Redis, the owner may be about to renew its lease.
            has_had_time = ownerless_seconds > self._backend.ledger.lease_seconds() / 2
            return has_had_time and not self._is_driven_here()
        return info["status"] not in ACTIVE

    def _wake_orchestrator(self) -> None:
        """Start the local orchestrator, or say once that the fleet has none."""
        if not lifecycle.wake_orchestrator(self._backend) and not self._has_asked_for_orchestrator:
            self._has_asked_for_orchestrator = True
            self._backend.report(
                "waiting: no orchestrator is running; start `fumehood orchestrator`"
            )
