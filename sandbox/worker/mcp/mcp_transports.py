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

from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.connections import ChannelConnection
from fumehood.sandbox.container.session import FOR_EVER, Session
from fumehood.sandbox.egress.gate import Gate
from fumehood.sandbox.egress.transport import GuardedTransport
from fumehood.sandbox.guest.messages import SpawnTask
from fumehood.tools.result import Failure
from fumehood.tools.spec import McpServer
from fumehood.tools.text import one_line, readable

T = TypeVar("T")
_MAX_BYTES_PER_CALL = 16 * MIB
_MAX_LINES_PER_CALL = 20_000
# This much of the end of a server's stderr is kept, and this much of that is quoted in an error.
_KEPT_STDERR_BYTES = 2000
_QUOTED_STDERR_CHARACTERS = 600
_COMMAND_NOT_FOUND_STATUS = 127


async def _run_in_thread(work: Callable[[], T]) -> T:
    """Run the blocking function `work` in a new thread, and return its result or raise its error.

    The thread is left behind if the awaiting task is cancelled, and never delays Python's exit.
    """
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        """Call `work`, and put its result or its error in `outcome`."""
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="mcp", daemon=True).start()
    return await asyncio.wrap_future(outcome)


class ServerLink:
    """The base class of the ways to exchange bytes with an MCP server.

    A server's output is read only during a call, and only up to a limit, so a flood costs little.
    """

    def __init__(self) -> None:
        # Once the link is of no more use, this says why.
        self.fault: Failure | None = None
        # This is set during a call, and also after a fault, so that waiting readers can end.
        self._may_read = threading.Event()
        self._bytes_in_call = 0
        self._lines_in_call = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Let the server's output be read during the block, which is one call with fresh limits."""
        self._bytes_in_call = 0
        self._lines_in_call = 0
        self._may_read.set()
        try:
            yield
        finally:
            if not self.fault:
                self._may_read.clear()

    def _fail(self, why: str) -> None:
        """Record the clause `why` as the link's fault, unless it has one, and wake its readers."""
        self.fault = self.fault or Failure(why, "tool_failed")
        self._may_read.set()

    def _read_within_limits(self, read: Callable[[], bytes]) -> bytes:
        """Wait until a call is listening, and return the chunk of output that `read` gives.

        Returns b"" at the end of the output, or after a fault, such as a server that sent too much.
        """
        self._may_read.wait()
        data = read()
        self._bytes_in_call += len(data)
        self._lines_in_call += data.count(b"\n")
        if self._bytes_in_call > _MAX_BYTES_PER_CALL or self._lines_in_call > _MAX_LINES_PER_CALL:
            self._fail(f"it sent more than 16 MiB or {_MAX_LINES_PER_CALL:,} lines in one call")
        return b"" if self.fault else data

    def transport(self) -> Any:
        """Return an async context manager that gives the SDK's client its two message streams."""
        raise NotImplementedError

    def close(self) -> None:
        """Mark the link as stopped, so that nothing more is read from the server."""
        self._fail("it was stopped")

    def wait_for_end(self) -> None:
        """Wait a moment for the server to end, so that `fault` is known or `close` has finished.

        By default there is nothing to wait for.
        """


class ProcessLink(ServerLink):
    """A link to an MCP server that runs in the sandbox, over its stdin and stdout."""

    def __init__(self, session: Session, server: McpServer) -> None:
        """Start the server's process through the guest's `session`, and wait until that is sent."""
        super().__init__()
        self._session = session
        self._stderr_tail = b""
        self._stdin = session.connections.open_inward()
        self._stdout = session.connections.open_inward()
        self._stderr = session.connections.open_inward()
        self._started = threading.Event()
        self._cancel = threading.Event()
        self._thread = threading.Thread(
            target=self._run_server, args=(server,), name="mcp", daemon=True
        )
        self._thread.start()
        self._started.wait()

    def _run_server(self, server: McpServer) -> None:
        """Run the server's process until it ends, and record how it ended as the link's fault."""
        connections = (self._stdin, self._stdout, self._stderr)
        task = SpawnTask(
            op="spawn",
            argv=server["argv"],
            env=server["env"],
            cwd=server["cwd"],
            user=None,
            terminal=None,
            serves_tools=True,
            connections=[connection.number for connection in connections],
        )
        stderr_reader = threading.Thread(target=self._collect_stderr, name="mcp", daemon=True)
        stderr_reader.start()
        try:
            end = self._session.run(task, FOR_EVER, cancel=self._cancel, started=self._started)
            stderr_reader.join(timeout=0.3)
            self._fail(self._describe_exit(end["exit_code"]))
        except Broken:
            self._fail("its container ended")
        finally:
            self._started.set()
            for connection in connections:
                self._session.connections.forget(connection)

    def _describe_exit(self, exit_code: int) -> str:
        """Return a clause that gives the server's exit status and quotes the end of its stderr."""
        stderr = readable(self._stderr_tail.decode(errors="replace"))
        quote = one_line(stderr[-_QUOTED_STDERR_CHARACTERS:], _QUOTED_STDERR_CHARACTERS)
        clause = f"it ended with status {exit_code}. {quote}"
        if exit_code == _COMMAND_NOT_FOUND_STATUS:
            clause += ". Install that with --with or --setup"
        return clause.rstrip(". ")

    def _read_chunk(self, output: ChannelConnection) -> bytes:
        """Return the next chunk of the server's stdout or stderr, or b"" if none can come."""
        with contextlib.suppress(Broken):
            return self._read_within_limits(functools.partial(output.read, None))
        return b""

    def _collect_stderr(self) -> None:
        """Read the server's stderr until it ends, and keep the last part for an error message."""
        while data := self._read_chunk(self._stderr):
            self._stderr_tail = (self._stderr_tail + data)[-_KEPT_STDERR_BYTES:]

    @contextlib.asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        """Yield the SDK's streams of messages from and to the server, which go as lines of JSON."""
        to_client, incoming = anyio.create_memory_object_stream[SessionMessage](0)
        outgoing, from_client = anyio.create_memory_object_stream[SessionMessage](0)

        async def read_messages() -> None:
            """Pass each line of the server's stdout that is a JSON-RPC message to the client."""
            line = bytearray()
            async with to_client:
                while data := await _run_in_thread(lambda: self._read_chunk(self._stdout)):
                    *line_ends, unfinished = data.split(b"\n")
                    for line_end in line_ends:
                        # Other lines are skipped, since servers print banners too.
                        with contextlib.suppress(ValueError):
                            message = types.jsonrpc_message_adapter.validate_json(line + line_end)
                            await to_client.send(SessionMessage(message))
                        line.clear()
                    line += unfinished

        async def write_messages() -> None:
            """Write each of the client's messages to the server's stdin, as a line of JSON."""
            async for item in from_client:
                text = item.message.model_dump_json(by_alias=True, exclude_unset=True)
                await _run_in_thread(functools.partial(self._stdin.write, f"{text}\n".encode()))

        async with to_client, incoming, outgoing, from_client, anyio.create_task_group() as tasks:
            tasks.start_soon(read_messages)
            tasks.start_soon(write_messages)
            yield incoming, outgoing
            tasks.cancel_scope.cancel()

    def close(self) -> None:
        """Mark the link as stopped, and have the guest kill the server's process."""
        super().close()
        self._cancel.set()

    def wait_for_end(self) -> None:
        """Wait for the server's process to end: five seconds at most after `close`, or else one."""
        self._thread.join(timeout=5 if self._cancel.is_set() else 1)


class HttpLink(ServerLink, httpx2.AsyncBaseTransport):
    """A link to a remote MCP server, under the sandbox's host rules and with the worker's secrets.

    It is also the HTTP transport of the SDK's client, which uses httpx2 where the gate uses httpx.
    """

    def __init__(self, gate: Gate, server: McpServer) -> None:
        super().__init__()
        self._guarded_transport = GuardedTransport(gate)
        self._server = server

    @contextlib.asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        """Yield the SDK's streams of messages from and to the server, by SSE or streamable HTTP."""

        def new_http_client(*_: Any, **__: Any) -> httpx2.AsyncClient:
            """Return an HTTP client that sends through this link, whatever the SDK asks for."""
            headers = {**self._server["headers"], "Accept-Encoding": "identity"}
            return httpx2.AsyncClient(
                transport=self, headers=headers, follow_redirects=True, trust_env=False
            )

        url = self._server["url"]
        async with (
            sse_client(url, httpx_client_factory=new_http_client)
            if self._server["sse"]
            else streamable_http_client(url, http_client=new_http_client())
        ) as streams:
            yield streams

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Send one of the SDK's HTTP requests through the gate, and return the streaming response.

        The link gets a fault if the server refuses access, compresses its reply, or cannot be
        reached. The last of these also raises `httpx2.ConnectError`.
        """
        wants_notifications = request.method == "GET" and "Last-Event-ID" not in request.headers
        if wants_notifications and not self._server["sse"]:
            # Nobody listens between calls, so the SDK is told that the server has no such stream.
            return httpx2.Response(405)
        gate_request = httpx.Request(
            request.method,
            str(request.url),
            headers=request.headers.raw,
            content=await request.aread(),
            extensions={"timeout": httpx.Timeout(3600, connect=10).as_dict()},
        )
        try:
            response = await _run_in_thread(
                lambda: self._guarded_transport.handle_request(gate_request)
            )
        except (Failure, OSError, httpx.HTTPError) as error:
            if isinstance(error, Failure) and not self.fault:
                self.fault = error
            self._fail(f"it cannot be reached ({one_line(str(error), 200)})")
            raise httpx2.ConnectError("not reached") from None
        if response.status_code in (401, 403):
            self._fail(
                f"it answered HTTP {response.status_code}. Bind its token to its host with "
                "[[secrets]] in the worker's file"
            )
        if response.headers.get("Content-Encoding", "identity") != "identity":
            self._fail("it compresses its replies, though it was asked not to")
        read_chunk = functools.partial(self._read_body_chunk, response.iter_raw())
        body = _AsyncResponseBody(read_chunk, response.close)
        return httpx2.Response(response.status_code, headers=response.headers.raw, stream=body)

    def _read_body_chunk(self, chunks: Iterator[bytes]) -> bytes:
        """Return the next of a response's `chunks` that has data, or b"" at the end or on a fault.

        Raises `httpx2.ReadError` if the connection fails.
        """
        try:
            return self._read_within_limits(lambda: next(filter(None, chunks), b""))
        except (Failure, OSError, httpx.HTTPError, httpx.StreamError) as error:
            raise httpx2.ReadError(one_line(str(error), 200)) from None

    def close(self) -> None:
        """Mark the link as stopped, and close its HTTP connections."""
        super().close()
        self._guarded_transport.close()


class _AsyncResponseBody(httpx2.AsyncByteStream):
    """The body of a blocking HTTP response, as the async stream that the SDK's client reads."""

    def __init__(self, read: Callable[[], bytes], close: Callable[[], None]) -> None:
        """Wrap `read`, which waits for a chunk and gives b"" at the end, and the body's `close`."""
        self._read = read
        self._close = close

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """Yield the body's chunks. Each is read in a thread, so the event loop never blocks."""
        while data := await _run_in_thread(self._read):
            yield data

    async def aclose(self) -> None:
        """Close the underlying response."""
        self._close()
