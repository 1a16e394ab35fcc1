"""Follows a run: its journal from the start, and then its new and live events until it rests."""

import time
from collections.abc import Callable, Iterator

from fumehood.orchestrator.api.events import Event, LiveEvent
from fumehood.orchestrator.api.replies import ACTIVE, RunInfo
from fumehood.orchestrator.runs import lifecycle
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.run_lease import News

# News can be lost in an outage, so the run's record is read at least this often.
_CHECK_SECONDS = 1.0
_NEWS_WAIT_SECONDS = 0.2


class Follower:
    """Reads one run's events as they happen, for one client."""

    def __init__(
        self, backend: Backend, run: str, is_driven_here: Callable[[], bool], start: int
    ) -> None:
        """Read from the index `start` on. `is_driven_here` says if this process has the loop."""
        self._backend = backend
        self._run = run
        self._is_driven_here = is_driven_here
        self._ownerless_since: float | None = None
        self._has_asked_for_orchestrator = False
        self.channel = backend.runs.channel_of(run)
        # This many events of the journal have been read.
        self.seen = start
        self.is_over = False
        # This is None whenever the run's record should be read at once.
        self._checked_at: float | None = None

    @property
    def may_wait(self) -> bool:
        """Return whether there is nothing more to read until some news comes."""
        return self._checked_at is not None

    def events(self, stop: Callable[[], bool]) -> Iterator[Event | LiveEvent]:
        """Yield every event in order, until the run is at rest or `stop` returns true."""
        with self._backend.runs.news(self._run) as next_news:
            while not self.is_over and not stop():
                yield from self.read(next_news(_NEWS_WAIT_SECONDS if self.may_wait else 0))

    def read(self, news: News | None) -> list[Event | LiveEvent]:
        """Return the events up to some news, or with None all that the journal has by now."""
        is_due = not self._checked_at or time.monotonic() - self._checked_at > _CHECK_SECONDS
        if news is None or (is_due and "event" not in news):
            self._checked_at = time.monotonic()
            info = lifecycle.require(self._backend, self._run)
            self.is_over = self._is_at_rest(info)
            if news is None or self.is_over:
                news = News(after=info["events"])
        events: list[Event | LiveEvent] = []
        events += self._backend.runs.events(self._run, self.seen, news["after"])
        self.seen += len(events)
        if any(event["type"] == "end" for event in events):
            self._checked_at = None
        if "event" in news and news["after"] == self.seen:
            events.append(news["event"])
        return events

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
