"""Forwards a port on the caller's loopback into a sandbox, whose container still has no network."""

import contextlib
import os
import socket
import threading
from typing import Self

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.interface import Api, Attachment, Report
from fumehood.sandbox.contract import attachments
from fumehood.sandbox.contract.pieces import PIECE_BYTES
from fumehood.tools.result import Failure, InvalidInput

# Further connections wait, so that some of the sandbox's attachments stay free for terminals.
_MAX_CONNECTIONS = attachments.MAX_ATTACHMENTS - 16
_LISTEN_BACKLOG = 512
# The thread that accepts connections checks this often whether the forward has been closed.
_POLL_SECONDS = 0.1


class Forward:
    """A sandbox's port, served on 127.0.0.1 at `port` until it is closed. See `Sandbox.forward`.

    Each connection reaches the sandbox on whichever worker holds it then. A connection that cannot
    reach the sandbox is closed, and the client's `report` is told why.
    """

    def __init__(
        self,
        api: Api,
        report: Report,
        sandbox: str,
        target: requests.ConnectToPort,
        local: int | None,
    ) -> None:
        """Listen for connections to the sandbox's port `target`, and keep the sandbox open.

        `local` is the port to listen on, where 0 means any. None means the number of the sandbox's
        port if that is free, and otherwise any. Raises `InvalidInput` if `local` cannot be used.
        """
        self._api = api
        self._report = report
        self._sandbox = sandbox
        self._target = target
        self._pid = os.getpid()
        self._server = _listen_on_loopback(local, target.port)
        self.port: int = self._server.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._closed = threading.Event()
        self._last_problem = ""
        self._connections: set[socket.socket] = set()
        self._free_slots = threading.Semaphore(_MAX_CONNECTIONS)
        self._kept_open = contextlib.ExitStack()
        self._kept_open.enter_context(api.sandboxes.keep_open(sandbox))
        self._accept_thread = threading.Thread(
            target=self._accept_connections, name="forward", daemon=True
        )
        self._accept_thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop listening, and end every connection. In a forked child, this does nothing."""
        if self._pid != os.getpid():
            return
        self._closed.set()
        self._accept_thread.join()
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._kept_open.close()

    def _accept_connections(self) -> None:
        """Accept local connections and serve each in a thread, until the forward is closed."""
        with self._server:
            self._server.settimeout(_POLL_SECONDS)
            while not self._closed.is_set():
                if not self._free_slots.acquire(timeout=_POLL_SECONDS):
                    continue
                try:
                    connection, _ = self._server.accept()
                except OSError:
                    self._free_slots.release()
                    continue
                self._connections.add(connection)
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        """Relay a local connection to the sandbox's port, and then close it and free its slot.

        If the port cannot be reached, report why, unless the last attempt failed in the same way.
        """
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            attachment = self._api.sandboxes.attach(self._sandbox, self._target)
            self._last_problem = ""
        except (Failure, OSError) as failure:
            if self._last_problem != str(failure):
                self._last_problem = str(failure)
                self._report(self._last_problem)
        else:
            threading.Thread(
                target=_copy_to_sandbox, args=(connection, attachment), daemon=True
            ).start()
            _copy_from_sandbox(connection, attachment)
        finally:
            self._connections.discard(connection)
            with connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            self._free_slots.release()


def _copy_to_sandbox(connection: socket.socket, attachment: Attachment) -> None:
    """Send all that a local connection receives to the sandbox, and then the end of the input.

    If either side breaks, close the attachment.
    """
    try:
        while data := connection.recv(PIECE_BYTES):
            attachment.send(attachments.INPUT + data)
        attachment.end()
    except (OSError, Failure):
        attachment.close()


def _copy_from_sandbox(connection: socket.socket, attachment: Attachment) -> None:
    """Write the sandbox's bytes to a local connection until either ends. Close the attachment."""
    with contextlib.closing(attachment), contextlib.suppress(OSError, Failure):
        for message in attachment:
            # The first byte of a message only says what kind of message it is.
            connection.sendall(memoryview(message)[1:])


def _listen_on_loopback(local_port: int | None, sandbox_port: int) -> socket.socket:
    """Return a socket that listens on 127.0.0.1 at `local_port`, where 0 means any free port.

    If `local_port` is None, use `sandbox_port` if that is free, and otherwise any. Raises
    `InvalidInput` if a `local_port` that was given cannot be used.
    """
    port = sandbox_port if local_port is None else local_port
    try:
        return socket.create_server(("127.0.0.1", port), backlog=_LISTEN_BACKLOG)
    except OSError as error:
        if local_port is None:
            return _listen_on_loopback(0, sandbox_port)
        raise InvalidInput(f"cannot listen on port {local_port}: {error.strerror}") from None
