"""How the worker's MCP client reaches a server: through the guest, or through the gate."""

import asyncio
import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

import anyio
import httpx
import httpx2
from mcp import types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from fumehood.sandbox.config.options import MIB
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.connections import Connection
from fumehood.sandbox.container.session import FOR_EVER, Session
from fumehood.sandbox.egress.gate import Gate
from fumehood.sandbox.egress.transport import GuardedTransport
from fumehood.sandbox.guest.messages import Spawn
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line, readable

T = TypeVar("T")
_MAX_BYTES, _MAX_LINES = 16 * MIB, 20_000  # in one call


async def _in_thread(work: Callable[[], T]) -> T:
    """One that is left behind if the task is cancelled, and that never holds up the exit."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="mcp", daemon=True).start()
    return await asyncio.wrap_future(outcome)


class Link:
    """A server is listened to only during a call, and only so far. So a flood costs little."""

    def __init__(self) -> None:
        self.fault: Failure | None = None  # why it is of no more use
        self._is_heard, self._bytes, self._lines = threading.Event(), 0, 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        self._bytes = self._lines = 0
        self._is_heard.set()
        try:
            yield
        finally:
            if not self.fault:
                self._is_heard.clear()

    def _fail(self, why: str) -> None:
        self.fault = self.fault or Failure(why, "tool_failed")
        self._is_heard.set()

    def _take(self, read: Callable[[], bytes]) -> bytes:
        """Nothing at the end, or once the server has sent too much."""
        self._is_heard.wait()
        data = read()
        self._bytes, self._lines = self._bytes + len(data), self._lines + data.count(b"\n")
        if self._bytes > _MAX_BYTES or self._lines > _MAX_LINES:
            self._fail(f"it sent more than 16 MiB or {_MAX_LINES:,} lines in one call")
        return b"" if self.fault else data

    def transport(self) -> Any:
        """For the SDK's client."""
        raise NotImplementedError

    def close(self) -> None:
        self._fail("it was stopped")

    def await_end(self) -> None:
        """Give `fault` a moment to be known, or what `close` began to be done."""


class Process(Link):
    """A server in the sandbox, on its stdin and stdout."""

    def __init__(self, session: Session, server: Json) -> None:
        super().__init__()
        self._session, self._said = session, b""
        self._ways = [session.connections.inward() for _ in range(3)]
        self._started, self._cancel = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, args=(server,), name="mcp", daemon=True)
        self._thread.start()
        self._started.wait()

    def _run(self, server: Json) -> None:
        numbers = [way.number for way in self._ways]
        task = Spawn(
            op="spawn",
            argv=server["argv"],
            env=server["env"],
            cwd=server["cwd"],
            user=None,
            terminal=None,
            connections=numbers,
        )
        (errors := threading.Thread(target=self._hear_errors, name="mcp", daemon=True)).start()
        try:
            end = self._session.run(task, FOR_EVER, cancel=self._cancel, started=self._started)
            errors.join(0.3)
            said = one_line(readable(self._said.decode(errors="replace"))[-600:], 600)
            hint = ". Install that with --with or --setup" * (end["exit_code"] == 127)
            self._fail(f"it ended with status {end['exit_code']}. {said}{hint}".rstrip(". "))
        except Broken:
            self._fail("its container ended")
        finally:
            self._started.set()
            for way in self._ways:
                self._session.connections.forget(way)

    def _read(self, way: Connection) -> bytes:
        with contextlib.suppress(Broken):
            return self._take(functools.partial(way.read, None))
        return b""

    def _hear_errors(self) -> None:
        while data := self._read(self._ways[2]):
            self._said = (self._said + data)[-2000:]

    @contextlib.asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        heard, incoming = anyio.create_memory_object_stream[SessionMessage](0)
        outgoing, to_say = anyio.create_memory_object_stream[SessionMessage](0)

        async def listen() -> None:
            line = bytearray()
            async with heard:
                while data := await _in_thread(lambda: self._read(self._ways[1])):
                    *ends, rest = data.split(b"\n")
                    for end in ends:
                        with contextlib.suppress(ValueError):  # servers print banners too
                            message = types.jsonrpc_message_adapter.validate_json(line + end)
                            await heard.send(SessionMessage(message))
                        line.clear()
                    line += rest

        async def speak() -> None:
            async for item in to_say:
                text = item.message.model_dump_json(by_alias=True, exclude_unset=True)
                await _in_thread(functools.partial(self._ways[0].write, f"{text}\n".encode()))

        async with heard, incoming, outgoing, to_say, anyio.create_task_group() as tasks:
            tasks.start_soon(listen)
            tasks.start_soon(speak)
            yield incoming, outgoing
            tasks.cancel_scope.cancel()

    def close(self) -> None:
        super().close()
        self._cancel.set()

    def await_end(self) -> None:
        self._thread.join(5 if self._cancel.is_set() else 1)


class Remote(Link, httpx2.AsyncBaseTransport):
    """A server over HTTP, under the sandbox's rules for hosts and with the worker's secrets."""

    def __init__(self, gate: Gate, server: Json) -> None:
        super().__init__()
        self._guarded, self._server = GuardedTransport(gate), server

    @contextlib.asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        def client(*_: Any, **__: Any) -> httpx2.AsyncClient:
            headers = {**self._server["headers"], "Accept-Encoding": "identity"}
            return httpx2.AsyncClient(
                transport=self, headers=headers, follow_redirects=True, trust_env=False
            )

        url = self._server["url"]
        async with (
            sse_client(url, httpx_client_factory=client)
            if self._server["sse"]
            else streamable_http_client(url, http_client=client())
        ) as streams:
            yield streams

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        wants_news = request.method == "GET" and "Last-Event-ID" not in request.headers
        if wants_news and not self._server["sse"]:  # nobody listens between calls
            return httpx2.Response(405)
        plain = httpx.Request(
            request.method,
            str(request.url),
            headers=request.headers.raw,
            content=await request.aread(),
            extensions={"timeout": httpx.Timeout(3600, connect=10).as_dict()},
        )
        try:
            response = await _in_thread(lambda: self._guarded.handle_request(plain))
        except (Failure, OSError, httpx.HTTPError) as error:
            self.fault = self.fault or (error if isinstance(error, Failure) else None)
            self._fail(f"it cannot be reached ({one_line(str(error), 200)})")
            raise httpx2.ConnectError("not reached") from None
        if response.status_code in (401, 403):
            self._fail(
                f"it answered HTTP {response.status_code}. Bind its token to its host with "
                "[[secrets]] in the worker's file"
            )
        if response.headers.get("Content-Encoding", "identity") != "identity":
            self._fail("it compresses its replies, though it was asked not to")
        body = _Body(functools.partial(self._next, response.iter_raw()), response.close)
        return httpx2.Response(response.status_code, headers=response.headers.raw, stream=body)

    def _next(self, chunks: Iterator[bytes]) -> bytes:
        try:
            return self._take(lambda: next(filter(None, chunks), b""))
        except (Failure, OSError, httpx.HTTPError, httpx.StreamError) as error:
            raise httpx2.ReadError(one_line(str(error), 200)) from None

    def close(self) -> None:
        super().close()
        self._guarded.close()


class _Body(httpx2.AsyncByteStream):
    def __init__(self, read: Callable[[], bytes], close: Callable[[], None]) -> None:
        self._read, self._close = read, close

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await _in_thread(self._read):
            yield data

    async def aclose(self) -> None:
        self._close()
