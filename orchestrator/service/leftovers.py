"""Tracks the sandboxes that end with the client that made them.

They are the temporary sandboxes, and those of runs that are reserved but have not started.
"""

import contextlib
import json
import os
from typing import NamedTuple, Protocol

from fumehood.orchestrator.api.requests import NewRun
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.contract.tenant_names import qualify
from fumehood.tools.result import Failure

# A session whose client has been silent for this long no longer holds up another's run.
_SILENT_RESERVER_SECONDS = 15


class Leftovers(Protocol):
    """The list of one client's sandboxes. Threads may share it."""

    def __contains__(self, sandbox: str) -> bool:
        """Return whether a sandbox is on the list."""

    def add(self, sandbox: str) -> None:
        """List a temporary sandbox for removal."""

    def reserve(self, run: str, request: NewRun, lock: contextlib.ExitStack) -> None:
        """List a run's sandbox with its request. `lock` is closed once it is no longer needed."""

    def reservation(self, run: str) -> NewRun | None:
        """Return the request with which this client has reserved a run, if it has."""

    def is_reserved_by_another(self, run: str) -> bool:
        """Return whether a client that has no lock on a run's id is about to start that run."""

    def forget(self, sandbox: str) -> None:
        """Take a sandbox off the list, because it has been removed or has become a run's."""

    def remove_all(self) -> None:
        """Remove every sandbox on the list."""


class _Entry(NamedTuple):
    """The process that listed a sandbox, and for a run its request and the lock on its id."""

    pid: int
    request: NewRun | None = None
    lock: contextlib.ExitStack | None = None


class ProcessLeftovers:
    """The `Leftovers` of a client in this process."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._entries: dict[str, _Entry] = {}

    def __contains__(self, sandbox: str) -> bool:
        return sandbox in self._entries

    def add(self, sandbox: str) -> None:
        """List a temporary sandbox for removal."""
        self._entries[sandbox] = _Entry(os.getpid())

    def reserve(self, run: str, request: NewRun, lock: contextlib.ExitStack) -> None:
        """List a run's sandbox with its request, and keep `lock` until it leaves the list."""
        self._entries[run] = _Entry(os.getpid(), request, lock)

    def reservation(self, run: str) -> NewRun | None:
        """Return the request with which this client has reserved a run, if it has."""
        entry = self._entries.get(run)
        return entry.request if entry else None

    def is_reserved_by_another(self, run: str) -> bool:
        """Return whether a client of the HTTP service is about to start a run."""
        return bool(_live_reserver(self._backend, run))

    def forget(self, sandbox: str) -> None:
        """Take a sandbox off the list, and release its lock."""
        entry = self._entries.pop(sandbox, None)
        if entry and entry.lock:
            entry.lock.close()

    def remove_all(self) -> None:
        """Remove the sandboxes that this process made. A forked child leaves its parent's."""
        with contextlib.suppress(Failure):
            for sandbox, entry in list(self._entries.items()):
                if entry.pid == os.getpid():
                    if not self._backend.runs.exists(sandbox):
                        self._backend.ledger.remove(sandbox)
                    self.forget(sandbox)


class SessionLeftovers:
    """The `Leftovers` of a client of the HTTP service, which every server finds in Redis."""

    def __init__(self, backend: Backend, session: str, timeout: float, request: str = "") -> None:
        """Serve the request whose key is `request`. The session lasts `timeout` silent seconds."""
        self._backend = backend
        self._sessions = backend.sessions
        self._session = session
        self._timeout = timeout
        self._request = request

    def __contains__(self, sandbox: str) -> bool:
        return self._sessions.find(self._session, sandbox) is not None

    def renew(self) -> None:
        """Record that the client is there, so that its sandboxes stay for another timeout."""
        self._sessions.note_heard(self._session)
        self._set_timer()

    def _set_timer(self) -> None:
        """Have some server call `remove_abandoned` once the timeout has passed."""
        stored_name = qualify(self._backend.tenant, self._session)
        self._backend.timers.set("session", stored_name, seconds=self._timeout)

    def add(self, sandbox: str) -> None:
        """List a temporary sandbox for removal."""
        self.renew()
        self._sessions.add(self._session, sandbox)

    def reserve(self, run: str, request: NewRun, lock: contextlib.ExitStack) -> None:
        """List a run's sandbox with its request. From here on, the session stands in for `lock`."""
        with lock:
            self.renew()
            stored = json.dumps(request.model_dump(exclude_unset=True))
            self._sessions.add(self._session, run, stored)
            if request.id:
                self._sessions.set_reserver(run, self._session, self._request)

    def reservation(self, run: str) -> NewRun | None:
        """Return the request with which this client has reserved a run, if it has."""
        stored = self._sessions.find(self._session, run)
        return NewRun.parse(json.loads(stored)) if stored else None

    def is_reserved_by_another(self, run: str) -> bool:
        """Return whether a run is about to be started, other than by a try of this very request."""
        reserver = _live_reserver(self._backend, run)
        return bool(reserver) and (not self._request or reserver["request"] != self._request)

    def forget(self, sandbox: str) -> None:
        """Take a sandbox off the list."""
        self._sessions.forget(self._session, sandbox)

    def remove_all(self) -> None:
        """Remove every sandbox on the list."""
        for sandbox in self._sessions.sandboxes(self._session):
            if not self._has_passed_to_another(sandbox):
                self._backend.ledger.remove(sandbox)
            self.forget(sandbox)

    def remove_abandoned(self) -> None:
        """Remove the sandboxes of a silent client, but leave those that are in use for later."""
        backend = self._backend
        for sandbox in self._sessions.sandboxes(self._session):
            record = backend.sandboxes.find(sandbox)
            if record and not record.ttl and not self._has_passed_to_another(sandbox):
                is_stale = record.idle_seconds > self._timeout
                if not is_stale or not backend.ledger.remove_unused([sandbox]):
                    self._set_timer()
                    continue
            self.forget(sandbox)

    def _has_passed_to_another(self, sandbox: str) -> bool:
        """Return whether a listed sandbox is now a run's, or another session's reservation."""
        reserver = self._sessions.reserver(sandbox).get("session", self._session)
        return reserver != self._session or self._backend.runs.exists(sandbox)


def _live_reserver(backend: Backend, run: str) -> dict[str, str]:
    """Return the "session" and the "request" of a client that is about to start a run, if any."""
    sessions = backend.sessions
    reserver = sessions.reserver(run)
    if not reserver or sessions.find(reserver["session"], run) is None:
        return {}
    is_there = sessions.silent_seconds(reserver["session"]) < _SILENT_RESERVER_SECONDS
    return reserver if is_there else {}
