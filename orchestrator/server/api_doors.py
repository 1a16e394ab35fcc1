"""Serves the routes of our own API: reads a request's fields, runs its handler, and replies."""

import asyncio
import concurrent.futures
import contextlib
import functools
import hashlib
from collections.abc import Callable
from typing import Any, get_origin
from urllib.parse import parse_qs

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.http import frames, wire_errors
from fumehood.orchestrator.api.http.routes import (
    BYTES,
    DEFAULT_PAGE,
    EVENT_STREAM,
    FRAMES,
    MAX_PAGE,
    ROUTES,
    check_names,
)
from fumehood.orchestrator.server import event_stream
from fumehood.orchestrator.server.entrance import Door, Entrance, retry_headers
from fumehood.orchestrator.server.exchange import ClientGone, Exchange, Finished, reporter
from fumehood.orchestrator.server.handlers import Job, handler_of
from fumehood.orchestrator.server.news_hub import NewsHub
from fumehood.orchestrator.server.visit import Visit, parse_object, to_json
from fumehood.orchestrator.service.leftovers import SessionLeftovers
from fumehood.orchestrator.service.service import Service
from fumehood.tools.result import Failure, InvalidInput

_MAX_RENEW_SECONDS = 5
_RENEWALS_IN_A_TIMEOUT = 4
# Clients make these requests all the time, and they change nothing that a person would ask about.
_UNRECORDED = ("session.renew", "files.save", "runs.check")
# This many messages of a WebSocket are read ahead of the handler.
_MAX_PREFETCHED_MESSAGES = 4


def _digest(*parts: str | bytes) -> str:
    """Return a short hash of some parts, which no other parts have."""
    whole = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else part.encode(errors="backslashreplace")
        whole.update(b"%d:%s" % (len(data), data))
    return whole.hexdigest()[:24]


class ApiDoor(Door):
    """One HTTP route of our own API."""

    def __init__(self, entrance: Entrance, hub: NewsHub, action: str, session_timeout: float):
        """Serve `action`. A silent client's session lasts `session_timeout` seconds."""
        self.route = ROUTES[action]
        is_a_look = self.route.method == "GET" and not self.route.gives
        super().__init__(
            entrance, action, self.route.scope, not (is_a_look or action in _UNRECORDED)
        )
        self._hub = hub
        self._session_timeout = session_timeout
        self._handler = handler_of(action)

    def target_of(self, visit: Visit) -> str:
        """Return the names in a request's path, followed by the file that it is about, if any."""
        return f"{super().target_of(visit)} {visit.connection.query_params.get('path', '')}".strip()

    def _takes_frames(self, visit: Visit) -> bool:
        """Return whether a request is to be answered in frames, if it takes a while."""
        return self.route.gives == FRAMES or FRAMES in visit.connection.headers.get("Accept", "")

    async def handle(self, visit: Visit) -> None:
        """Read a request, and send the reply of its handler."""
        body = b"" if self.route.has_query else await visit.body()
        job = self._make_job(visit, body)
        if self.route.gives == EVENT_STREAM:
            _, query = self._arguments(visit, body)
            await event_stream.send(visit, self._hub, job.service.runs, query)
            return
        if self.route.takes:
            job.content = await visit.body_as_file()
        elif self.route.gives == BYTES:
            job.content = visit.temporary_file()
        self._start(job, body)
        silence = frames.PING_SECONDS if job.has_frames else None
        media_type = FRAMES if job.has_frames else BYTES
        async for item in visit.pieces_of(job.exchange, silence):
            is_plain = not visit.has_begun and (job.has_frames or self.route.gives != BYTES)
            if isinstance(item, Finished) and is_plain:
                await visit.answer(item.value)
                return
            if not visit.has_begun:
                await visit.begin(media_type)
            if isinstance(item, Finished):
                last = frames.pack(frames.REPLY, item.value) if job.has_frames else b""
                await visit.write(last, is_last=True)
            else:
                await visit.write(frames.pack(frames.PING) if item is None else item)

    async def fail(self, visit: Visit, error: Failure | OSError) -> None:
        """Send an error as the reply, or as its last part if the reply has begun."""
        fields = wire_errors.encode(error)
        if not visit.has_begun:
            await visit.answer(to_json(fields), wire_errors.status_of(error), retry_headers(error))
        elif self.route.gives == EVENT_STREAM:
            await visit.write(event_stream.named_event("error", fields), is_last=True)
        elif self._takes_frames(visit):
            await visit.write(frames.pack(frames.ERROR, to_json(fields)), is_last=True)

    def _make_job(self, visit: Visit, body: bytes) -> Job:
        """Return the job for a request, with a service that acts for its token and its session."""
        headers = visit.connection.headers
        token = visit.token.info
        key_start = functools.partial(_digest, token.tenant, token.user)
        key = headers.get("Idempotency-Key", "")
        if key:
            scope = visit.connection.scope
            key = f"{key_start(key)}-{_digest(self.action, scope['path'], body)}"
        session_name = _digest(token.id, headers.get("Fumehood-Session", ""))
        session = SessionLeftovers(visit.backend, session_name, self._session_timeout, key)
        call_key = key if self.route.repeat == "call" else ""
        exchange = visit.exchange()
        exchange.outlasts_client = bool(call_key) and self.route.method != "WEBSOCKET"
        return Job(
            visit,
            Service(visit.backend, token.user, session, call_key=call_key),
            session,
            exchange,
            renew_seconds=min(_MAX_RENEW_SECONDS, self._session_timeout / _RENEWALS_IN_A_TIMEOUT),
            has_frames=self._takes_frames(visit),
            key_start=key_start,
            key=key,
        )

    def _start(self, job: Job, body: bytes) -> None:
        """Begin a job's work in a thread. Its value is the JSON of the reply."""

        def report(line: str) -> None:
            """Send a line of progress, unless the client has gone."""
            job.exchange.offer(frames.pack(frames.REPORT, to_json(line)))

        def work() -> bytes:
            """Check the request, and return its reply, which may be that of an earlier try."""
            if job.has_frames:
                reporter.set(report)
            carry_out = functools.partial(self._reply, job, self._arguments(job.visit, body))
            if job.key and self.route.repeat in ("kept", "once"):
                return self._once_for_key(job, carry_out)
            return carry_out()

        job.exchange.start(work)

    def _arguments(self, visit: Visit, body: bytes) -> list[Any]:
        """Return the names in a request's path, and then its fields if its route takes any."""
        arguments: list[Any] = list(visit.connection.path_params.values())
        check_names(arguments)
        if model := self.route.request:
            fields = _query_fields(visit, model) if self.route.has_query else parse_object(body)
            try:
                request = model.parse(fields)
            except RecursionError:
                raise InvalidInput("the body is nested too deep") from None
            arguments.append(request)
        return arguments

    def _reply(self, job: Job, arguments: list[Any]) -> bytes:
        """Run the route's handler, and return the JSON of its reply."""
        route = self.route
        if route.cursor:
            return to_json(self._page(job, arguments[0]))
        value = self._handler(job, *arguments)
        if route.field:
            return to_json({route.field: value})
        return to_json(value if route.reply else {})

    def _page(self, job: Job, request: requests.PageRequest) -> dict[str, Any]:
        """Return a page of a list, with the cursor of the next one if there is more."""
        limit = min(request.limit or DEFAULT_PAGE, MAX_PAGE)
        items = self._handler(job, request.replace(limit=limit + 1))
        cursor = None
        if len(items) > limit:
            last = items[limit - 1]
            cursor = (last if isinstance(last, dict) else vars(last))[self.route.cursor]
        return {"items": items[:limit], "next": cursor}

    def _once_for_key(self, job: Job, carry_out: Callable[[], bytes]) -> bytes:
        """Return the reply that a request's key has had, or else get one and keep it."""
        backend = job.visit.backend
        with backend.lock(f"request-{job.key}", "waiting for an earlier try of this request"):
            stored = backend.sessions.stored_reply(job.key)
            if stored:
                return stored
            job.is_retry = stored is not None
            if job.is_retry and self.route.repeat == "once":
                raise Failure(
                    "A server was lost in the middle of this request. Look at what was done, "
                    "before you send it with a new key.",
                    "outcome_unknown",
                )
            backend.sessions.store_reply(job.key, b"")
            try:
                reply = carry_out()
            except Failure as failure:
                if failure.code != "outcome_unknown":
                    backend.sessions.store_reply(job.key, None)
                raise
            backend.sessions.store_reply(job.key, reply)
            return reply


def _query_fields(visit: Visit, model: type[requests.ApiRequest]) -> dict[str, Any]:
    """Return the fields in a request's query string. One that `model` has as a tuple is a list."""
    query = visit.connection.scope["query_string"].decode("latin-1")
    fields: dict[str, Any] = {}
    for name, values in parse_qs(query, keep_blank_values=True, errors="surrogateescape").items():
        field = model.model_fields.get(name)
        fields[name] = values if field and get_origin(field.annotation) is tuple else values[-1]
    return fields


class SocketDoor(ApiDoor):
    """One WebSocket route of our own API. The client's first frame has the request."""

    def _takes_frames(self, visit: Visit) -> bool:
        """Return True, since a WebSocket carries nothing but frames."""
        return True

    async def handle(self, visit: Visit) -> None:
        """Accept the connection, and carry frames between the client and the route's handler."""
        await visit.receive()
        await visit.send({"type": "websocket.accept"})
        visit.has_begun = True
        _, body = await _next_frame(visit)
        job = self._make_job(visit, body)
        inbox: asyncio.Queue[bytes | None] = asyncio.Queue(_MAX_PREFETCHED_MESSAGES)
        reading = asyncio.ensure_future(_read_messages(visit, job.exchange, inbox))
        job.receive = functools.partial(_take, inbox, asyncio.get_running_loop(), job.exchange)
        self._start(job, body)
        try:
            async for item in visit.pieces_of(job.exchange, frames.PING_SECONDS):
                if isinstance(item, Finished):
                    await _send_last(visit, frames.pack(frames.REPLY, item.value))
                else:
                    await _send_frame(visit, item or frames.pack(frames.PING))
        finally:
            reading.cancel()

    async def fail(self, visit: Visit, error: Failure | OSError) -> None:
        """Refuse the connection, or else send the error as its last frame."""
        if visit.has_begun:
            await _send_last(visit, frames.pack(frames.ERROR, to_json(wire_errors.encode(error))))
        else:
            await super().fail(visit, error)


async def _send_frame(visit: Visit, frame: bytes) -> None:
    """Send a frame on a WebSocket. Raises `ClientGone`."""
    try:
        await visit.send({"type": "websocket.send", "bytes": frame})
    except (OSError, RuntimeError):
        raise ClientGone from None


async def _send_last(visit: Visit, frame: bytes) -> None:
    """Send a WebSocket's last frame, and close it."""
    visit.has_ended = True
    await _send_frame(visit, frame)
    with contextlib.suppress(OSError, RuntimeError):
        await visit.send({"type": "websocket.close"})


async def _next_frame(visit: Visit) -> frames.Frame:
    """Return the client's next frame. Raises `ClientGone`, also for a message that is no frame."""
    message = await visit.receive()
    if not message.get("bytes"):
        raise ClientGone
    return frames.unpack(message["bytes"])


async def _read_messages(
    visit: Visit, exchange: Exchange, inbox: asyncio.Queue[bytes | None]
) -> None:
    """Put each of the client's messages into `inbox`, and None for their end, until it hangs up."""
    with contextlib.suppress(ClientGone):
        while True:
            kind, payload = await _next_frame(visit)
            await inbox.put(payload if kind == frames.DATA else None)
    exchange.note_client_gone()


def _take(
    inbox: asyncio.Queue[bytes | None], loop: asyncio.AbstractEventLoop, exchange: Exchange
) -> bytes | None:
    """Wait in a thread for the next item of `inbox`, and return it. Raises `ClientGone`."""
    taking = asyncio.run_coroutine_threadsafe(inbox.get(), loop)
    while not concurrent.futures.wait([taking], timeout=0.2).done:
        if exchange.abandoned.is_set():
            taking.cancel()
            raise ClientGone
    return taking.result()
