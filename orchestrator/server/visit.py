"""One request, with who made it, and the ways to read its body and to answer it."""

import asyncio
import contextlib
import dataclasses
import json
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import IO, Any

import pydantic
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.types import Receive, Scope, Send

from fumehood.orchestrator.api.http.wire_errors import TooLarge
from fumehood.orchestrator.server.exchange import ClientGone, Exchange, Finished, in_worker_thread
from fumehood.orchestrator.server.shares import TenantShare
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.tokens import StoredToken
from fumehood.sandbox.config.values import MIB, show_size
from fumehood.sandbox.contract.tenant import Tenant
from fumehood.tools.result import InvalidInput, Result

# A body of JSON, and one that is a file, may have this many bytes.
MAX_JSON_BYTES = 48 * MIB
MAX_FILE_BYTES = 8192 * MIB
# A client that sends nothing of its body for this long is given up.
_BODY_SILENCE_SECONDS = 60
# Most work ends sooner than this, and is spared a task that watches for a hang-up.
_WATCH_AFTER_SECONDS = 0.05


def to_json(value: Any) -> bytes:
    """Return the JSON of a value, which may hold models and dataclasses."""
    return json.dumps(value, default=_as_fields).encode()


def _as_fields(value: Any) -> Any:
    """Return a model or a dataclass as a dict."""
    if isinstance(value, Result):
        return value.to_json()
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return vars(value)
    raise TypeError(f"{type(value).__name__} is not JSON")


def parse_object(body: bytes) -> dict[str, Any]:
    """Return the JSON object in a body, which may be empty. Raises `InvalidInput`."""
    try:
        # `int` raises `ValueError` for NaN and Infinity, which are not JSON.
        fields = json.loads(body, parse_constant=int) if body.strip() else {}
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"the body is not JSON: {str(error)[:200]}") from None
    if not isinstance(fields, dict):
        raise InvalidInput("the body must be a JSON object")
    return fields


class _CountedFile(tempfile.SpooledTemporaryFile[bytes]):
    """A temporary file, which is in memory while it is small, and counts for a tenant's share."""

    def __init__(self, share: TenantShare, holds: contextlib.ExitStack) -> None:
        """Count all that is written until `holds` is closed."""
        super().__init__(MIB)
        self._share = share
        self._holds = holds

    def write(self, data: Any) -> int:
        """Write some bytes. Raises `RateLimited` if the tenant has no room for them."""
        self._holds.enter_context(self._share.holding(len(data), is_in_memory=False))
        return super().write(data)


class Visit:
    """A request that is being served. The entrance fills in who made it."""

    token: StoredToken
    tenant: Tenant
    # This knows only the things of the token's tenant.
    backend: Backend
    share: TenantShare

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.connection = HTTPConnection(scope)
        self.receive = receive
        self.send = send
        # Once the reply has begun, an error can only follow in its body.
        self.has_begun = False
        self.has_ended = False
        self.exchanges: list[Exchange] = []
        # What is entered here lasts until the request has been answered and its work has ended.
        self.cleanup = contextlib.ExitStack()

    async def body_pieces(self, limit: int, is_in_memory: bool) -> AsyncGenerator[bytes, None]:
        """Yield the pieces of the body. Raises `TooLarge` past `limit` bytes, and `ClientGone`."""
        refusal = TooLarge(f"the body is over the limit of {show_size(limit)}")
        declared = self.connection.headers.get("Content-Length", "")
        if declared.isdigit() and int(declared) > limit:
            raise refusal
        pieces = Request(self.connection.scope, self.receive).stream()
        total = 0
        while True:
            try:
                async with asyncio.timeout(_BODY_SILENCE_SECONDS):
                    piece = await anext(pieces, None)
            except (ClientDisconnect, TimeoutError):
                raise ClientGone from None
            if piece is None:
                return
            total += len(piece)
            if total > limit:
                raise refusal
            self.cleanup.enter_context(self.share.holding(len(piece), is_in_memory))
            yield piece

    async def body(self) -> bytes:
        """Return the whole body, which is to be JSON."""
        return b"".join([piece async for piece in self.body_pieces(MAX_JSON_BYTES, True)])

    def temporary_file(self) -> IO[bytes]:
        """Return an empty file, which counts for the tenant's share, and ends with the request."""
        holds = self.cleanup.enter_context(contextlib.ExitStack())
        return self.cleanup.enter_context(_CountedFile(self.share, holds))

    async def body_as_file(self) -> IO[bytes]:
        """Return a temporary file that has the whole body, and is ready to be read."""
        file = self.cleanup.enter_context(tempfile.SpooledTemporaryFile(MIB))  # noqa: SIM115
        async for piece in self.body_pieces(MAX_FILE_BYTES, False):
            if file.tell() < MIB:
                file.write(piece)
            else:
                await in_worker_thread(file.write, piece)
        file.seek(0)
        return file

    async def begin(
        self, media_type: str, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        """Send the reply's status and headers. A browser is told never to run or keep the body."""
        all_headers = {
            "content-type": media_type,
            "cache-control": "no-store",
            "x-content-type-options": "nosniff",
            # With this header, nginx passes a stream on as it comes.
            "x-accel-buffering": "no",
            **(headers or {}),
        }
        await self.begin_exactly(status, [(k.encode(), v.encode()) for k, v in all_headers.items()])

    async def begin_exactly(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        """Send the reply's status, with these headers and no others. A WebSocket is refused so."""
        self.has_begun = True
        await self._send_part("start", status=status, headers=headers)

    async def write(self, piece: bytes, is_last: bool = False) -> None:
        """Send more of the reply's body."""
        self.has_ended = is_last
        await self._send_part("body", body=piece, more_body=not is_last)

    async def _send_part(self, part: str, **fields: Any) -> None:
        """Send the start or some body of a reply, in the form that ASGI has for the connection."""
        prefix = "websocket." if self.connection.scope["type"] == "websocket" else ""
        await self.send({"type": f"{prefix}http.response.{part}", **fields})

    async def answer(
        self, body: bytes, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        """Send a whole reply, whose `body` is JSON."""
        length = {} if status == 204 else {"content-length": str(len(body))}
        await self.begin("application/json", status, {**length, **(headers or {})})
        await self.write(body, is_last=True)

    def exchange(self) -> Exchange:
        """Return a new exchange, which the entrance closes at the end of the request."""
        self.exchanges.append(Exchange())
        return self.exchanges[-1]

    def on_hang_up(self, callback: Callable[[], object]) -> None:
        """Have a function called if the client hangs up. The body must have been read."""

        async def watch() -> None:
            """Wait until the client has hung up, and then call the function."""
            while (await self.receive())["type"] != "http.disconnect":
                pass
            callback()

        self.cleanup.callback(asyncio.ensure_future(watch()).cancel)

    async def pieces_of(
        self, exchange: Exchange, silence: float | None
    ) -> AsyncIterator[bytes | Finished | None]:
        """Yield an exchange's pieces and then its end, and None after each so many silent seconds.

        Raises what its work raised, or `ClientGone` if the client hangs up.
        """
        item = await exchange.next(_WATCH_AFTER_SECONDS)
        is_watched = self.connection.scope["type"] == "websocket"
        if item is not None:
            yield item
        while not isinstance(item, Finished):
            if not is_watched:
                is_watched = True
                self.on_hang_up(exchange.note_client_gone)
            item = await exchange.next(silence)
            yield item

    async def result_of(self, work: Callable[[], Any]) -> Any:
        """Run blocking work that sends nothing, and return its value."""
        exchange = self.exchange()
        exchange.start(work)
        item = await exchange.next(None)
        assert isinstance(item, Finished)
        return item.value
