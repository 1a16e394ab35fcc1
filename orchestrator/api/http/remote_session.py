"""What the parts of a remote `Api` share: the session that a client keeps alive, and paging."""

import contextlib
import os
import threading
from typing import Any

from fumehood.orchestrator.api.http.connection_to_service import ServiceConnection, repeating
from fumehood.orchestrator.api.http.routes import MAX_PAGE, ROUTES
from fumehood.orchestrator.api.requests import PageRequest


class RemoteSession:
    """Keeps a client's unnamed sandboxes, and its reserved runs, while the client lives."""

    def __init__(self, connection: ServiceConnection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        # Closing a process's entry ends its heartbeat. A forked child has a session of its own.
        self._heartbeats_by_pid: dict[int, contextlib.ExitStack] = {}

    def keep_alive(self) -> None:
        """Have the service hear from this process regularly, from now until `end`."""
        with self._lock:
            if os.getpid() not in self._heartbeats_by_pid:
                seconds = self._connection.ask("session.renew").renew_seconds
                heartbeat = contextlib.ExitStack()
                heartbeat.enter_context(
                    repeating(lambda: self._connection.ask("session.renew"), seconds)
                )
                self._heartbeats_by_pid[os.getpid()] = heartbeat

    def end(self) -> None:
        """Have the service delete what this process has left. Raises `Failure`."""
        if heartbeat := self._heartbeats_by_pid.pop(os.getpid(), None):
            heartbeat.close()
            self._connection.ask("session.end")


def all_pages(connection: ServiceConnection, action: str, request: PageRequest) -> list[Any]:
    """Return the items of a list up to the request's limit, however many pages that takes."""
    cursor = ROUTES[action].cursor
    items: list[Any] = []
    while True:
        wanted = min(request.limit - len(items), MAX_PAGE) if request.limit else MAX_PAGE
        page = connection.ask(action, request=request.replace(limit=wanted))
        items += page
        if len(page) < wanted or len(items) == request.limit:
            return items
        last = page[-1]
        request = request.replace(
            after=last[cursor] if isinstance(last, dict) else vars(last)[cursor]
        )
