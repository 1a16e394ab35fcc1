"""What a server does beside answering: it acts on the timers that are due, and trims results."""

import asyncio
import collections
import logging
import time
from collections.abc import Awaitable, Callable

from fumehood.orchestrator.server import webhooks
from fumehood.orchestrator.server.e2b import lifetimes, template_builds
from fumehood.orchestrator.server.exchange import in_worker_thread
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.timers import DueTimer
from fumehood.orchestrator.service.leftovers import SessionLeftovers
from fumehood.sandbox.contract.tenant_names import own_name, tenant_of

_PAUSE_SECONDS = 0.5
# A webhook is tried again after as long as it has failed so far, within these bounds.
_MIN_RETRY_SECONDS = 2
_MAX_RETRY_SECONDS = 3600
_GIVE_UP_SECONDS = 86400
# One tenant may have this many timers in hand at once. Its others come due again.
_MAX_AT_ONCE = 200
log = logging.getLogger("fumehood")


async def repeat(chore: Callable[[], Awaitable[None]]) -> None:
    """Do a chore again and again until this task is cancelled. A failure is only logged."""
    while True:
        try:
            await chore()
        except Exception as error:
            log.warning("chore failed", extra={"chore": chore.__name__, "error": repr(error)})
        await asyncio.sleep(_PAUSE_SECONDS)


class Chores:
    """One server's share of the work that any server may do."""

    def __init__(self, backend: Backend, session_timeout: float) -> None:
        self._backend = backend
        self._session_timeout = session_timeout
        self._in_hand: dict[str, set[asyncio.Future[None]]] = collections.defaultdict(set)

    async def trim_results(self) -> None:
        """Delete the kept results whose time is over."""
        for backend in self._backend.tenants_in_use():
            await in_worker_thread(backend.calls.kept_results.trim)

    async def start_due_timers(self) -> None:
        """Take the timers that are due, and act on each in a thread of its own."""
        for timer in await in_worker_thread(self._backend.timers.take_due):
            in_hand = self._in_hand[tenant_of(timer.words[1])]
            if len(in_hand) < _MAX_AT_ONCE:
                acting = in_worker_thread(self._act_on, timer)
                in_hand.add(acting)
                acting.add_done_callback(in_hand.discard)

    def _act_on(self, timer: DueTimer) -> None:
        """Do what a timer says, and finish it. If that fails, the timer comes due again."""
        kind, stored_name, *details = timer.words
        backend = self._backend.for_tenant(tenant_of(stored_name))
        name = own_name(stored_name)
        try:
            if kind == "session":
                SessionLeftovers(backend, name, self._session_timeout).remove_abandoned()
            elif kind == "webhook":
                self._retry_if_failed(timer, webhooks.deliver(backend, name, *details))
            elif kind == "e2b":
                lifetimes.end_if_due(backend, name)
            elif kind == "e2b-build":
                template_builds.forget_build(backend, name)
            else:  # A server of a later release has set this timer.
                return
            backend.timers.finish(timer)
        except Exception as error:
            log.warning("timer failed", extra={"timer": timer.words[:2], "error": repr(error)})

    def _retry_if_failed(self, timer: DueTimer, problem: str) -> None:
        """Set a webhook's timer anew if there was a `problem`, unless that has lasted a day."""
        age = time.time() - float(timer.words[-1]) / 1000
        if problem:
            log.warning("webhook failed", extra={"run": timer.words[1], "error": problem})
        if problem and age < _GIVE_UP_SECONDS:
            seconds = min(max(age, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)
            self._backend.timers.set(*timer.words, seconds=seconds)
