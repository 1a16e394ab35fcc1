"""Implements `RunApi` by requests to a service, whose orchestrators drive every run."""

import contextlib
import json
import os
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Literal, cast

import httpx

from fumehood.orchestrator.api import replies, requests
from fumehood.orchestrator.api.events import CheckResult, Event, LiveEvent
from fumehood.orchestrator.api.http import bodies
from fumehood.orchestrator.api.http.connection_to_service import (
    ServiceConnection,
    question,
)
from fumehood.orchestrator.api.http.remote_session import RemoteSession, all_pages
from fumehood.tools.result import Failure, Missing

_STOP_POLL_SECONDS = 0.2
# The thread that reads a run's events gets this far ahead of their user.
_MAX_UNREAD_EVENTS = 1000


class RemoteRuns:
    """Starts, reads, steers and removes runs through a service, as `RunApi` describes.

    A run that was not started with `detach` is this client's own, and is interrupted with it.
    """

    def __init__(self, connection: ServiceConnection, session: RemoteSession) -> None:
        self._connection = connection
        self._ask = connection.ask
        self._session = session
        # Each of the client's own runs is here, with the process that started it.
        self._own_runs: dict[str, int] = {}
        self._detached_reservations: set[str] = set()

    def check(self, request: requests.NewRun) -> bool:
        """Raise if a run could not start. Return whether it would go on without this client."""
        self._ask("runs.check", request=request)
        return request.driving.detach

    def reserve(self, request: requests.NewRun) -> str | None:
        """Make a new run's sandbox, to upload inputs to. Return the id, or None if it exists."""
        self._session.keep_alive()
        run: str | None = self._ask("runs.reserve", request=request)
        if run and request.driving.detach:
            self._detached_reservations.add(run)
        return run

    def start(self, run: str, request: requests.RunInputs) -> replies.Started:
        """Begin a run that `reserve` has made, with the inputs that were uploaded for it."""
        is_detached = run in self._detached_reservations
        self._detached_reservations.discard(run)
        return self._noted(self._ask("runs.start", run, request=request), is_detached)

    def resume(self, run: str, request: requests.ResumeRun) -> replies.Started:
        """Go on with a run. One that is going on stays whoever's it was."""
        before = self.find(run)
        was_going_on = bool(before and before["status"] in replies.ACTIVE)
        started = self._ask("runs.resume", run, request=request)
        return self._noted(started, request.driving.detach or was_going_on)

    def fork(self, run: str, request: requests.ForkRun) -> replies.Started:
        """Start a new run from the conversation and the files after one of a run's turns."""
        return self._noted(self._ask("runs.fork", run, request=request), request.driving.detach)

    def _noted(self, started: replies.Started, is_detached: bool) -> replies.Started:
        """Count a run that has just started as this client's own, unless it `is_detached`."""
        if not is_detached:
            self._own_runs[started.id] = os.getpid()
        return started

    def find(self, run: str) -> replies.RunInfo | None:
        """Return a run's row in `fumehood ps`, or None if there is no run of that id."""
        with contextlib.suppress(Missing):
            info: replies.RunInfo = self._ask("runs.find", run)
            if info["status"] not in replies.ACTIVE:
                self._own_runs.pop(run, None)
            return info
        return None

    def query(self, request: requests.RunQuery) -> list[replies.RunInfo]:
        """Return the rows of runs, the newest first."""
        return all_pages(self._connection, "runs.query", request)

    def describe(self, run: str, turn: int | None = None) -> replies.RunDetails:
        """Return what a run's journal adds up to, now or after one of its turns."""
        request = bodies.TurnQuery.parse({"turn": turn})
        return cast(replies.RunDetails, self._ask("runs.describe", run, request=request))

    def transcript(self, run: str) -> replies.Transcript:
        """Return a run's conversation as plain messages."""
        return cast(replies.Transcript, self._ask("runs.transcript", run))

    def grade(self, run: str, request: requests.GradeRun) -> CheckResult:
        """Run the check of a run that is at rest again, and return its result."""
        return cast(CheckResult, self._ask("runs.grade", run, request=request))

    def events(
        self, run: str, follow: bool, stop: Callable[[], bool] = lambda: False
    ) -> Iterator[Event | LiveEvent]:
        """Yield a run's journal. With `follow`, go on until the run ends or `stop` returns true."""
        # A thread reads, so that `stop` can be asked while the run is silent. None marks the end.
        arrived: queue.Queue[Event | LiveEvent | Exception | None] = queue.Queue(_MAX_UNREAD_EVENTS)
        is_abandoned = threading.Event()

        def deliver(item: Event | LiveEvent | Exception | None) -> None:
            """Put an item into the queue once that has room, unless nobody reads it any more."""
            while not is_abandoned.is_set():
                with contextlib.suppress(queue.Full):
                    arrived.put(item, timeout=_STOP_POLL_SECONDS)
                    return

        def read() -> None:
            """Deliver each event, and then the end or the error."""
            try:
                self._read_events(run, follow, deliver, is_abandoned)
                deliver(None)
            except Exception as error:
                deliver(error)

        threading.Thread(target=read, name="events", daemon=True).start()
        try:
            while not (follow and stop()):
                try:
                    item = arrived.get(timeout=_STOP_POLL_SECONDS)
                except queue.Empty:
                    continue
                if isinstance(item, Exception):
                    raise item
                if item is None:
                    return
                yield item
        finally:
            is_abandoned.set()

    def _read_events(
        self,
        run: str,
        follow: bool,
        deliver: Callable[[Event | LiveEvent], None],
        is_abandoned: threading.Event,
    ) -> None:
        """Pass each event of a run to `deliver`, and go on at another server if one is lost."""
        seen = 0

        def read_from_one_server() -> bool:
            """Read the events after those seen. Return False if a server that worked was lost."""
            nonlocal seen
            query = bodies.EventsQuery(start=seen, follow=follow)
            with self._connection.sent(question("runs.events", run, request=query)) as response:
                kind = "message"
                with contextlib.suppress(httpx.TransportError):
                    for line in _whole_lines(response.iter_bytes()):
                        field, _, value = line.partition(b": ")
                        if is_abandoned.is_set() or (field, kind) == (b"data", "done"):
                            return True
                        if field != b"data":
                            kind = value.decode() if field == b"event" else "message"
                        elif kind == "error":
                            raise self._connection.error_in(200, value)
                        elif kind == "report":
                            self._connection.report(json.loads(value))
                        else:
                            event = json.loads(value)
                            seen += "live" not in event
                            deliver(event)
            return False

        while not self._connection.retrying(read_from_one_server):
            is_abandoned.wait(_STOP_POLL_SECONDS)

    def send(self, run: str, request: requests.NewMessage) -> bool:
        """Leave a message for an active run. Return False, and leave none, for any other run."""
        return bool(self._ask("runs.send", run, request=request))

    def undo(self, run: str) -> str:
        """Take back the last message, with all that followed it. Return that message."""
        return str(self._ask("runs.undo", run))

    def redo(self, run: str) -> str:
        """Take back the last undo. Return the message that it had taken back."""
        return str(self._ask("runs.redo", run))

    def add_note(self, run: str, request: requests.NewMessage) -> None:
        """Leave text that the model gets with its next results or message. It prompts no turn."""
        self._ask("runs.add_note", run, request=request)

    def allow(self, run: str, request: requests.AllowHosts) -> None:
        """Let a run that is at rest reach more hosts, and leave its model a note of that."""
        self._ask("runs.allow", run, request=request)

    def decide(self, run: str, request: requests.Decide) -> replies.DecidedCall:
        """Approve or deny the call that waits. The first answer counts."""
        return cast(replies.DecidedCall, self._ask("runs.decide", run, request=request))

    def stop(self, run: str, how: Literal["interrupt", "cancel"]) -> None:
        """End a run and its calls, and wait for that. Only one's own run can be interrupted."""
        if how == "cancel" or self._own_runs.get(run) == os.getpid():
            self._ask(f"runs.{how}", run)
            self._own_runs.pop(run, None)

    def interrupt_own(self) -> None:
        """Interrupt each of this process's own runs that is still going on. Never raises."""
        for run in list(self._own_runs):
            with contextlib.suppress(Failure):
                self.stop(run, "interrupt")

    def remove(self, run: str) -> None:
        """Delete a run, its sandbox and its children. One that is active is cancelled first."""
        self._ask("runs.remove", run)
        self._own_runs.pop(run, None)


def _whole_lines(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Yield each line of a stream of bytes. One that is cut off at the end is left out."""
    unfinished: list[bytes] = []
    for piece in pieces:
        *ends, start = piece.split(b"\n")
        for end in ends:
            yield b"".join([*unfinished, end])
            unfinished.clear()
        unfinished.append(start)
