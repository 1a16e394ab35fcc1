"""The life of an E2B sandbox, which is a named sandbox with a record and a timer.

It is running until its `ends_at`, and is then killed or paused. A paused one is parked, and stays
until it is resumed or killed, or until its `ends_at` if it has one.
"""

import contextlib
import math
import re
import secrets
import time
from collections.abc import Iterator

import pydantic

from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.leftovers import ProcessLeftovers
from fumehood.orchestrator.service.sandbox_service import SandboxService
from fumehood.sandbox.config.models import Model
from fumehood.sandbox.config.values import quoted
from fumehood.sandbox.contract.tenant_names import qualify
from fumehood.tools.result import Missing

# A sandbox's id is part of a host name, and is too long to be guessed.
SANDBOX_ID = re.compile(r"i[0-9a-f]{24}")
HOME = "/home/user"
USER = "user"
_MAX_REMEMBERED_TOKENS = 20
# A sandbox gets this long to start, in which its image may have to be pulled.
_MAKING_SECONDS = 2 * 3600


class E2bSandbox(Model):
    """What E2B's API knows of a sandbox. The times are Unix times."""

    id: str
    template: str
    # The client named the template so.
    alias: str
    metadata: dict[str, str] = pydantic.Field(default_factory=dict)
    # This is 0 while it is being made.
    started_at: float = 0
    ends_at: float | None = None
    is_paused: bool = False
    # It was last given this many seconds, and gets as many if traffic resumes it.
    timeout: float
    pauses_at_end: bool = False
    resumes_on_traffic: bool = False
    # Once it is paused, it is kept for this many seconds. With None, that is for ever.
    retention: int | None = None
    # If true, its ports answer whoever knows its id.
    has_public_ports: bool = True
    has_root: bool = False
    # With root, commands run as this user unless they name another.
    user: str = USER
    cwd: str = HOME
    # These are the ids of the tokens that have made it or connected to it, the latest first.
    tokens: list[str] = pydantic.Field(default_factory=list)

    @property
    def is_due(self) -> bool:
        """Return whether its time is over."""
        return self.ends_at is not None and self.ends_at <= time.time()

    def known_to(self, token_id: str) -> "E2bSandbox":
        """Return this record with a token as the latest that has connected."""
        tokens = list(dict.fromkeys([token_id, *self.tokens]))
        return self.replace(tokens=tokens[:_MAX_REMEMBERED_TOKENS])


def new_id() -> str:
    """Return a random id for a sandbox."""
    return f"i{secrets.token_hex(12)}"


def _stored(backend: Backend, sandbox_id: str) -> E2bSandbox | None:
    """Return a sandbox's record, even if its time is over, or None if there is none."""
    fields = backend.e2b.find("sandbox", sandbox_id)
    return E2bSandbox.parse(fields) if fields else None


def find(backend: Backend, sandbox_id: str) -> E2bSandbox | None:
    """Return a sandbox's record, or None if there is none. One whose time is over is ended."""
    sandbox = _stored(backend, sandbox_id)
    return end_if_due(backend, sandbox_id) if sandbox and sandbox.is_due else sandbox


def find_anywhere(backend: Backend, sandbox_id: str) -> E2bSandbox | None:
    """Return a sandbox's record as `find` does, whichever tenant has it."""
    tenant = backend.e2b.tenant_of_id(sandbox_id)
    return find(backend.for_tenant(tenant), sandbox_id) if tenant else None


def all_of(backend: Backend) -> list[E2bSandbox]:
    """Return the records of a tenant's sandboxes. Some may have been removed by their names."""
    stored = map(E2bSandbox.parse, backend.e2b.all("sandbox").values())
    current = (find(backend, each.id) if each.is_due else each for each in stored)
    return [sandbox for sandbox in current if sandbox]


def lock(backend: Backend, sandbox_id: str) -> contextlib.AbstractContextManager[object]:
    """Return the lock that is held while a sandbox's record is changed."""
    return backend.lock(f"e2b-{sandbox_id}", "waiting for another change of the sandbox")


@contextlib.contextmanager
def changing(backend: Backend, sandbox_id: str) -> Iterator[E2bSandbox]:
    """Yield a sandbox's record, under its lock. Raises `Missing` if there is no such sandbox."""
    get(backend, sandbox_id)
    with lock(backend, sandbox_id):
        sandbox = _stored(backend, sandbox_id)
        if not sandbox:
            raise _not_found(sandbox_id)
        yield sandbox


def get(backend: Backend, sandbox_id: str) -> E2bSandbox:
    """Return a sandbox's record. Raises `Missing` if it has been killed, or removed by its name."""
    sandbox = find(backend, sandbox_id)
    if sandbox and backend.sandboxes.find(sandbox_id):
        return sandbox
    raise _not_found(sandbox_id)


def _not_found(sandbox_id: str) -> Missing:
    """Return the error for a sandbox that does not exist."""
    return Missing(f"the sandbox {quoted(sandbox_id)} was not found")


def store(backend: Backend, sandbox: E2bSandbox) -> E2bSandbox:
    """Store a sandbox's record and set its timer, and return the record."""
    if sandbox.ends_at is not None:
        seconds = max(math.ceil(sandbox.ends_at - time.time()), 0)
        backend.timers.set("e2b", qualify(backend.tenant, sandbox.id), seconds=seconds)
    backend.e2b.store("sandbox", sandbox.id, sandbox.model_dump())
    return sandbox


def reserve(backend: Backend, sandbox: E2bSandbox) -> None:
    """Record a sandbox that is about to be made, so that it is killed if it never starts."""
    store(backend, sandbox.replace(ends_at=time.time() + _MAKING_SECONDS, pauses_at_end=False))


def run_for(
    backend: Backend, sandbox: E2bSandbox, seconds: float, may_shorten: bool = True
) -> E2bSandbox:
    """Have a sandbox run for so long from now, also if it was paused, and return its record."""
    # A client gets this time in microseconds, and may filter a list by it.
    now = round(time.time(), 6)
    started_at = now if sandbox.is_paused else sandbox.started_at or now
    ends_at = now + seconds
    if not (may_shorten or sandbox.is_paused):
        ends_at = max(ends_at, sandbox.ends_at or 0)
    backend.ledger.keep_awake(sandbox.id, until=ends_at)
    changes = {"is_paused": False, "started_at": started_at, "timeout": seconds}
    return store(backend, sandbox.replace(ends_at=ends_at, **changes))


def pause(backend: Backend, sandbox: E2bSandbox) -> E2bSandbox:
    """Save a sandbox's files and end its container, and return its record. Raises `Failure`."""
    ends_at = time.time() + sandbox.retention if sandbox.retention else None
    # The record comes first, so that no request starts a container again meanwhile.
    paused = store(backend, sandbox.replace(is_paused=True, ends_at=ends_at))
    try:
        backend.calls.cancel(backend.ledger.pending(sandbox.id))
        backend.sandboxes.park(sandbox.id).checked()
    except BaseException:
        store(backend, sandbox)
        raise
    backend.ledger.keep_awake(sandbox.id, until=0)
    return paused


def remove_named(backend: Backend, name: str) -> None:
    """Delete the named sandbox behind an E2B sandbox or a template. A missing one is fine."""
    SandboxService(backend, "", ProcessLeftovers(backend), call_key="").remove(name)


def kill(backend: Backend, sandbox_id: str) -> None:
    """Delete a sandbox with its files and its records."""
    remove_named(backend, sandbox_id)
    backend.e2b.withdraw_id(sandbox_id)
    backend.e2b.delete("contexts", sandbox_id)
    backend.e2b.delete("sandbox", sandbox_id)


def end_if_due(backend: Backend, sandbox_id: str) -> E2bSandbox | None:
    """Pause or kill a sandbox if its time is over. Return its record, if it still has one."""
    with lock(backend, sandbox_id):
        sandbox = _stored(backend, sandbox_id)
        if not sandbox:
            return None
        if not sandbox.is_due:
            return store(backend, sandbox)
        if sandbox.pauses_at_end and not sandbox.is_paused and backend.sandboxes.find(sandbox_id):
            return pause(backend, sandbox)
        kill(backend, sandbox_id)
        return None
