"""Passes HTTP and WebSockets to a port in a sandbox, which a host name or a header addresses."""

import asyncio
import contextlib
import http.client
import re
import socket
import threading
from collections.abc import Iterable, Iterator
from typing import IO, Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from fumehood.orchestrator.api.requests import ConnectToPort
from fumehood.orchestrator.server.e2b import e2b_doors, lifetimes
from fumehood.orchestrator.server.e2b.e2b_doors import E2bJob, Inside, SandboxDoor
from fumehood.orchestrator.server.e2b.refusals import PortClosed
from fumehood.orchestrator.server.exchange import Finished
from fumehood.orchestrator.server.visit import Visit
from fumehood.orchestrator.service.backend.tokens import StoredToken
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract import attachments
from fumehood.sandbox.contract.pieces import PIECE_BYTES
from fumehood.tools.result import Failure, Json

_MAX_MESSAGE_BYTES = 8 * MIB
# These headers are about one connection, or are keys that the sandbox must not learn.
_NOT_PASSED_ON = re.compile(
    r"(?i)connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|x-access-token"
    r"|(proxy|sec-websocket|e2b)-.*"
)


def _passed_on(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return those of some headers that a proxy passes on."""
    return [(name, value) for name, value in headers if not _NOT_PASSED_ON.fullmatch(name)]


def _target_path(visit: Visit) -> str:
    """Return a request's path and query, as its client has spelled them."""
    scope = visit.connection.scope
    target: bytes = scope["raw_path"] + b"?" * bool(scope["query_string"]) + scope["query_string"]
    return target.decode("latin-1")


def _connect(job: E2bJob) -> socket.socket:
    """Return a socket that leads to a job's port, until its client has gone.

    The sandbox is one of E2B's, unless the job's door has named another in the field "sandbox".
    """
    port = e2b_doors.target_of(job.visit).port
    sandbox_id = job.fields.get("sandbox") or Inside(job).id
    try:
        attachment = job.service.sandboxes.attach(sandbox_id, ConnectToPort.parse({"port": port}))
    except Failure as failure:
        if failure.code != "tool_failed":
            raise
        # The SDKs look for the words "port is not open".
        raise PortClosed(f"The sandbox is running, but the port is not open: {failure}.") from None
    ours, theirs = socket.socketpair()

    def carry_in() -> None:
        """Pass on what is written to the socket."""
        with contextlib.suppress(Failure, OSError):
            while data := ours.recv(PIECE_BYTES):
                attachment.send(attachments.INPUT + data)

    def carry_out() -> None:
        """Pass on what the port sends, and then its end."""
        with contextlib.suppress(Failure, OSError):
            for message in attachment:
                ours.sendall(message[1:])
        with contextlib.suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)

    def hang_up_with_client() -> None:
        """End the connection once nobody waits for it."""
        job.exchange.abandoned.wait()
        attachment.close()
        with ours, contextlib.suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)

    for work in (carry_in, carry_out, hang_up_with_client):
        threading.Thread(target=work, daemon=True).start()
    return theirs


@contextlib.contextmanager
def _blaming_the_port() -> Iterator[None]:
    """Turn an error of a block's connection to a port into `PortClosed`."""
    try:
        yield
    except (http.client.HTTPException, WebSocketException, OSError, ValueError) as error:
        raise PortClosed(f"The server in the sandbox failed: {repr(error)[:200]}") from None


def pass_request(job: E2bJob) -> socket.socket | None:
    """Pass an HTTP request to its port, and send the reply. For a WebSocket, return the socket."""
    visit = job.visit
    if visit.connection.scope["type"] == "websocket":
        return _connect(job)
    body: IO[bytes] = job.fields["body"]
    size = body.seek(0, 2)
    body.seek(0)
    server = http.client.HTTPConnection("localhost", blocksize=PIECE_BYTES)
    server.sock = _connect(job)
    with contextlib.closing(server), _blaming_the_port():
        method = visit.connection.scope["method"]
        server.putrequest(method, _target_path(visit), skip_host=True, skip_accept_encoding=True)
        for name, value in _passed_on(visit.connection.headers.items()):
            server.putheader(name, value)
        if "Transfer-Encoding" in visit.connection.headers:
            server.putheader("Content-Length", str(size))
        server.putheader("Connection", "close")
        server.endheaders(body)
        with server.getresponse() as response:
            job.status = response.status
            job.fields["reply_headers"] = _passed_on(response.getheaders())
            job.exchange.send(b"")
            while piece := response.read1(PIECE_BYTES):
                job.exchange.send(piece)
    return None


class PortDoor(SandboxDoor):
    """Any request to a port. Without a key, it is made under the sandbox's latest token."""

    is_for_visitors = True

    def secret_in(self, visit: Visit) -> str:
        """Return the key for ports that a request shows."""
        return visit.connection.headers.get("E2B-Traffic-Access-Token", "")

    def find_token_id(self, visit: Visit) -> str:
        """Return the id of the token that a request's key is from, or that its public port has."""
        if self.secret_in(visit):
            return super().find_token_id(visit)
        backend = self.entrance.backend
        sandbox = lifetimes.find_anywhere(backend, e2b_doors.target_of(visit).sandbox)
        candidates = sandbox.tokens if sandbox and sandbox.has_public_ports else []
        valid = backend.tokens.still_valid(candidates)
        visit.connection.scope["e2b_host"] = next(filter(valid.__contains__, candidates), "")
        return str(visit.connection.scope["e2b_host"])

    def is_proven(self, visit: Visit, token: StoredToken) -> bool:
        """Return whether a request has a token's key for ports, or needs none."""
        key = e2b_doors.traffic_key(token, e2b_doors.target_of(visit).sandbox)
        is_public = visit.connection.scope.get("e2b_host") == token.info.id
        return is_public or e2b_doors.is_same(self.secret_in(visit), key)

    async def read_fields(self, visit: Visit) -> Json:
        """Return the "body" of an HTTP request, as a temporary file."""
        is_http = visit.connection.scope["type"] == "http"
        return {"body": await visit.body_as_file()} if is_http else {}

    async def handle(self, visit: Visit) -> None:
        """Send the port's reply as it comes, or carry a WebSocket's messages both ways."""
        job = await self.start(visit)
        async for item in visit.pieces_of(job.exchange, None):
            if isinstance(item, Finished) and item.value:
                with item.value:
                    await _carry_messages(visit, item.value)
                return
            if not visit.has_begun:
                pairs = job.fields["reply_headers"]
                headers = [(name.encode("latin-1"), text.encode("latin-1")) for name, text in pairs]
                await visit.begin_exactly(job.status, headers)
            await visit.write(item if isinstance(item, bytes) else b"", isinstance(item, Finished))


async def _carry_messages(visit: Visit, port: socket.socket) -> None:
    """Open the same WebSocket to a port, and carry messages until either end hangs up."""
    headers = visit.connection.headers
    own = ("host", "user-agent")
    with _blaming_the_port():
        server = await connect(
            f"ws://{headers.get('Host', 'localhost')}{_target_path(visit)}",
            sock=port,
            subprotocols=visit.connection.scope["subprotocols"] or None,
            additional_headers=[pair for pair in _passed_on(headers.items()) if pair[0] not in own],
            compression=None,
            ping_interval=None,
            max_size=_MAX_MESSAGE_BYTES,
        )
    await visit.receive()
    await visit.send({"type": "websocket.accept", "subprotocol": server.subprotocol})
    visit.has_begun = True
    inward = asyncio.ensure_future(_carry_inward(visit, server))
    try:
        with contextlib.suppress(WebSocketException, OSError, RuntimeError):
            async for message in server:
                kind = "text" if isinstance(message, str) else "bytes"
                await visit.send({"type": "websocket.send", kind: message})
            await visit.send({"type": "websocket.close"})
    finally:
        inward.cancel()
        server.transport.abort()


async def _carry_inward(visit: Visit, server: ClientConnection) -> None:
    """Pass each of the client's messages to the port, and then hang up."""
    with contextlib.suppress(WebSocketException):
        while (message := await visit.receive())["type"] == "websocket.receive":
            content: Any = message.get("text")
            await server.send(message["bytes"] if content is None else content)
        await server.close()
