"""What every request goes through: its token, its scope, its tenant's limits and the audit log."""

import abc
import asyncio
import contextlib
import logging
import time

from starlette.types import Receive, Send
from starlette.types import Scope as AsgiScope

from fumehood.orchestrator.api.accounts import Scope
from fumehood.orchestrator.api.http import wire_errors
from fumehood.orchestrator.api.http.wire_errors import RateLimited, ServerStopping, Unauthenticated
from fumehood.orchestrator.server.exchange import ClientGone, in_worker_thread
from fumehood.orchestrator.server.shares import TenantShare
from fumehood.orchestrator.server.visit import Visit
from fumehood.orchestrator.service.backend import tokens
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.tokens import StoredToken
from fumehood.sandbox.contract.tenant_names import DEFAULT_TENANT
from fumehood.tools.result import Failure

# Requests without a valid token share this rate.
_STRANGERS_RATE = 20
# Refusals that come in floods are recorded at most this often for each tenant.
_FLOOD_RECORD_SECONDS = 1
_REFUSING_STATUSES = (401, 403, 404, 413, 429)
log = logging.getLogger("fumehood")


class Door(abc.ABC):
    """One route, as the `Entrance` needs to know it. It is an ASGI application."""

    # People without a token may use such a route, so it has limits apart from the tenant's own.
    is_for_visitors = False

    def __init__(self, entrance: "Entrance", action: str, scope: Scope | None, is_recorded: bool):
        """Serve `action` to tokens that have `scope`. If it `is_recorded`, each use is audited."""
        self.entrance = entrance
        self.action = action
        self.scope = scope
        self.is_recorded = is_recorded

    async def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        await self.entrance.serve(self, Visit(scope, receive, send))

    async def wait_before_lookup(self, visit: Visit) -> None:
        """Wait for a turn if a request's token is costly to find. By default, none is."""
        return

    def secret_in(self, visit: Visit) -> str:
        """Return the token that a request shows, or "" if it shows none."""
        scheme, _, secret = visit.connection.headers.get("Authorization", "").partition(" ")
        return secret.strip() if scheme.lower() == "bearer" else ""

    def find_token_id(self, visit: Visit) -> str:
        """Return the id of the token that a request is made under. This may ask Redis."""
        return tokens.id_in(self.secret_in(visit))

    def is_proven(self, visit: Visit, token: StoredToken) -> bool:
        """Return whether a request proves that it is made under a token."""
        return token.is_for(self.secret_in(visit))

    def target_of(self, visit: Visit) -> str:
        """Return what a request is about, for the audit log."""
        return " ".join(map(str, visit.connection.path_params.values()))

    @abc.abstractmethod
    async def handle(self, visit: Visit) -> None:
        """Answer a request that has been let in. Raises `Failure`, or a file's `OSError`."""

    @abc.abstractmethod
    async def fail(self, visit: Visit, error: Failure | OSError) -> None:
        """Tell the client of an error, whether or not the reply has begun."""


def retry_headers(error: Failure | OSError) -> dict[str, str]:
    """Return the headers that tell a client when to try again, or how to show a token."""
    status = wire_errors.status_of(error)
    if status == 401:
        return {"www-authenticate": "Bearer"}
    return {"retry-after": "1"} if status in (429, 503) else {}


class Entrance:
    """Lets requests in for one server. Only the event loop calls its public methods."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._strangers = TenantShare(_STRANGERS_RATE)
        # Each tenant has one share for its members, and one for its visitors.
        self._shares: dict[tuple[str, bool], TenantShare] = {}
        # Each token that has been seen is here by its id, to slow a flood down before Redis does.
        self._known_tokens: dict[str, StoredToken] = {}
        # A request is here until its work ends. While it is being answered, it has a time limit.
        self._open_by_token: dict[str, dict[Visit, asyncio.Timeout | None]] = {}
        self._flood_recorded_at: dict[str, float] = {}

    async def serve(self, door: Door, visit: Visit) -> None:
        """Let a request in and have its door answer it, or else have its door tell why not."""
        is_revoked = False
        try:
            await self._admit(door, visit)
            is_revoked = not await self._handle_while_valid(door, visit)
            if is_revoked:
                raise Unauthenticated("The token has been revoked, or has expired.")
        except ClientGone:
            pass
        except asyncio.CancelledError:  # Nothing but the server's end cancels a request.
            message = "The server has stopped. Send the request again, with the same key."
            await self._fail(door, visit, ServerStopping(message, "outcome_unknown"))
        except (Failure, OSError) as error:
            await self._record_refusal(door, visit, error)
            await self._fail(door, visit, error)
        except Exception:
            log.exception("request failed", extra={"action": door.action})
            await self._fail(door, visit, Failure("The server failed. Its log has the cause."))
        finally:
            self._clean_up(visit, must_stop=is_revoked)

    async def _fail(self, door: Door, visit: Visit, error: Failure | OSError) -> None:
        """Have a door tell its client of an error, if that client can still hear of it."""
        if not visit.has_ended:
            with contextlib.suppress(ClientGone, OSError):
                await door.fail(visit, error)

    def _clean_up(self, visit: Visit, must_stop: bool) -> None:
        """Stop a request's work, and free what it holds once that work has ended."""
        for exchange in visit.exchanges:
            exchange.close(must_stop)
        unfinished = [each.work for each in visit.exchanges if each.work and not each.work.done()]
        if unfinished:
            ended = asyncio.gather(*unfinished, return_exceptions=True)
            ended.add_done_callback(lambda _: visit.cleanup.close())
        else:
            visit.cleanup.close()

    async def _admit(self, door: Door, visit: Visit) -> None:
        """Wait for the tenant's turn, and fill in who made a request. Raises `Failure`."""
        known = self._known_tokens.get(tokens.id_in(door.secret_in(visit)))
        if known and not door.is_proven(visit, known):
            known = None
        if not known:
            await door.wait_before_lookup(visit)
            try:
                known = await in_worker_thread(self._authenticate, door, visit, None)
            except Unauthenticated:
                await self._strangers.wait_for_turn()
                raise
            self._known_tokens[known.info.id] = known
            for is_for_visitors in (False, True):
                share = TenantShare(visit.tenant.max_rate)
                self._shares.setdefault((known.info.tenant, is_for_visitors), share)
        visit.token = known
        visit.share = self._shares[known.info.tenant, door.is_for_visitors]
        visit.cleanup.enter_context(visit.share.open_request())
        await visit.share.wait_for_turn()
        try:
            await in_worker_thread(self._authorise, door, visit)
        except Unauthenticated:
            self._known_tokens.pop(known.info.id, None)
            raise
        visit.share.rate = visit.tenant.max_rate

    def _authenticate(self, door: Door, visit: Visit, known: StoredToken | None) -> StoredToken:
        """Return a request's token as Redis has it now. Raises `Unauthenticated`."""
        if not known:
            token_id = door.find_token_id(visit)
            known = self.backend.tokens.find(token_id) if token_id else None
            if not known or not door.is_proven(visit, known):
                raise Unauthenticated("The token is missing or wrong, or has been revoked.")
        visit.token = known
        token, visit.tenant = self.backend.tokens.find_with_tenant(known.info.id, known.info.tenant)
        if not token:
            raise Unauthenticated("The token has been revoked.")
        if token.has_expired:
            raise Unauthenticated("The token has expired.")
        return token

    def _authorise(self, door: Door, visit: Visit) -> None:
        """Check that a request's token is valid and has the scope, and record the request."""
        token = self._authenticate(door, visit, visit.token)
        visit.backend = self.backend.for_tenant(token.info.tenant)
        if door.scope:
            require_scope(visit, door.scope)
        if door.is_recorded:
            self._record(door, visit)

    def _record(self, door: Door, visit: Visit, refused: str = "") -> None:
        """Add a request to its tenant's audit log. A stranger's goes into the operator's."""
        info = visit.token.info if hasattr(visit, "token") else None
        client = visit.connection.client
        self.backend.for_tenant(info.tenant if info else DEFAULT_TENANT).audit.add(
            user=info.user if info else "",
            token=info.id if info else "",
            address=client.host if client else "",
            action=door.action,
            target=door.target_of(visit),
            refused=refused,
        )

    async def _record_refusal(self, door: Door, visit: Visit, error: Failure | OSError) -> None:
        """Record a request that was refused. Of a flood, only one in each second is recorded."""
        status = wire_errors.status_of(error)
        if isinstance(error, OSError) or status not in _REFUSING_STATUSES:
            return
        if status == 404 and not door.is_recorded:  # Clients ask whether a name is free.
            return
        tenant = visit.token.info.tenant if hasattr(visit, "token") else ""
        if isinstance(error, RateLimited):
            now = time.monotonic()
            if now < self._flood_recorded_at.get(tenant, -1) + _FLOOD_RECORD_SECONDS:
                return
            self._flood_recorded_at[tenant] = now
        with contextlib.suppress(Failure):
            await in_worker_thread(self._record, door, visit, str(error))

    async def _handle_while_valid(self, door: Door, visit: Visit) -> bool:
        """Have a door answer a request. Return False if its token ended first."""
        limit = asyncio.timeout(None)
        of_token = self._open_by_token.setdefault(visit.token.info.id, {})
        try:
            async with limit:
                of_token[visit] = limit
                visit.cleanup.callback(of_token.pop, visit)
                await door.handle(visit)
        except TimeoutError:
            if not limit.expired():
                raise
            return False
        finally:
            of_token[visit] = None
        return True

    async def end_requests_of_ended_tokens(self) -> None:
        """End each open request whose token has been revoked, or has expired."""
        self._open_by_token = {key: each for key, each in self._open_by_token.items() if each}
        in_use = list(self._open_by_token)
        valid = await in_worker_thread(self.backend.tokens.still_valid, in_use)
        for token_id in set(in_use) - valid:
            for visit, limit in self._open_by_token[token_id].items():
                if not limit:  # Its client has hung up, and its work goes on for a retry.
                    for exchange in visit.exchanges:
                        exchange.close(must_stop=True)
                elif not limit.expired():
                    limit.reschedule(0)


def require_scope(visit: Visit, scope: Scope) -> None:
    """Raise a `denied` failure unless a request's token has a scope."""
    if scope not in visit.token.info.scopes:
        raise Failure(f"This needs a token with the scope '{scope}'.", "denied")
