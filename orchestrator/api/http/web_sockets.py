"""The client's end of the routes on which bytes go both ways."""

import contextlib
import json
from collections.abc import Callable, Iterator

import httpx
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import connect

from fumehood.orchestrator.api.http import frames
from fumehood.orchestrator.api.http.connection_to_service import (
    SILENCE_SECONDS,
    Question,
    ServerLost,
    ServiceConnection,
)
from fumehood.orchestrator.api.http.frames import Frame
from fumehood.tools.result import Failure

_SOCKET_ERRORS = (WebSocketException, OSError)


class ServiceSocket:
    """A WebSocket to the service. One thread may send while another reads `frames`."""

    def __init__(self, connection: ServiceConnection, asked: Question) -> None:
        """Connect and send the request. Raises the server's refusal, or `ServerLost`."""
        url = "ws" + connection.url.removeprefix("http") + asked.target
        try:
            opening = connect(
                url,
                additional_headers=connection.headers(asked.key),
                ssl=httpx.create_ssl_context() if url.startswith("wss:") else None,
                compression=None,
                # Either end stops reading while its own reader is behind, and would miss a ping.
                ping_interval=None,
                close_timeout=0.5,
                max_size=None,
            )
            self._at_close = contextlib.ExitStack()
            self._socket = self._at_close.enter_context(opening)
        except InvalidStatus as refusal:
            response = refusal.response
            raise connection.error_in(response.status_code, bytes(response.body)) from None
        except _SOCKET_ERRORS as error:
            raise ServerLost(error, was_sent=False) from None
        self.frames = connection.heeded(self._all_frames())
        self._send_frame(frames.BEGIN, asked.body)

    def _all_frames(self) -> Iterator[Frame]:
        """Yield the server's frames up to the last. Raises `ServerLost`."""
        kind = frames.PING
        while kind not in (frames.REPLY, frames.ERROR):
            try:
                kind, payload = frames.unpack(self._socket.recv(SILENCE_SECONDS, decode=False))
            except _SOCKET_ERRORS as error:
                raise ServerLost(error) from None
            yield kind, payload

    def _send_frame(self, kind: int, payload: bytes = b"") -> None:
        """Send one frame. Raises `ServerLost`."""
        try:
            self._socket.send(frames.pack(kind, payload))
        except _SOCKET_ERRORS as error:
            raise ServerLost(error) from None

    def send(self, message: bytes) -> None:
        """Send a message, for the worker. Raises `ServerLost`."""
        self._send_frame(frames.DATA, message)

    def end(self) -> None:
        """Say that all messages have been sent. Raises `ServerLost`."""
        self._send_frame(frames.END)

    def receive(self) -> bytes | None:
        """Return the worker's next message, or None after its last. Raises as `frames` does."""
        kind, payload = next(self.frames, (frames.END, b""))
        return payload if kind == frames.DATA else None

    def close(self) -> None:
        """Hang up. Never raises."""
        with contextlib.suppress(*_SOCKET_ERRORS):
            self._at_close.close()


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    """Turn the loss of the server within a block into a `Failure`."""
    try:
        yield
    except ServerLost as lost:
        raise Failure(f"The connection to the service broke off: {lost}") from None


class SocketAttachment:
    """An `Attachment` whose stream a server relays. It ends with that server."""

    def __init__(self, socket: ServiceSocket, kill: Callable[[str], None]) -> None:
        """Wait until the attachment has begun. `kill` is given its name, to have it killed."""
        self._socket = socket
        self._kill = kill
        try:
            with _as_failure():
                self._name: str = json.loads(next(socket.frames)[1])
        except BaseException:
            socket.close()
            raise

    def __iter__(self) -> Iterator[bytes]:
        """Yield the sandbox's messages, until it has sent them all."""
        with _as_failure():
            yield from iter(self._socket.receive, None)

    def send(self, message: bytes) -> None:
        """Send a message to the sandbox. This waits while the other end is far behind."""
        with _as_failure():
            self._socket.send(message)

    def end(self) -> None:
        """Close the input of the program or the connection, once all of it has arrived."""
        with _as_failure():
            self._socket.end()

    def kill(self) -> None:
        """Kill all that the attachment started. That goes past any input which waits."""
        self._kill(self._name)

    def close(self) -> None:
        """Hang up, which ends the program or the connection. Never raises."""
        self._socket.close()
