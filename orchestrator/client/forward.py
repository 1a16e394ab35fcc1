"""A port of a sandbox on the caller's loopback. The container still has no network."""

import contextlib
import socket
import threading
from typing import Self

from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.contract import attachments
from fumehood.tools.result import Failure, InvalidInput

_CHUNK = 256 * 1024


class Forward:
    """From `Sandbox.forward`. It listens on 127.0.0.1 at `port` until it is closed.

    Each connection reaches the sandbox on whichever worker has it then. If none can be made, it is
    closed, and the client's `report` hears why.
    """

    def __init__(self, backend: Backend, sandbox: str, inner: int, local: int | None) -> None:
        self._backend, self._sandbox, self._inner = backend, sandbox, inner
        self._server = _listening(local, inner)
        self.port: int = self._server.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._closed, self._told = threading.Event(), ""
        self._clients: set[socket.socket] = set()
        self._room = threading.Semaphore(attachments.MAX_VISITS - 16)  # more wait their turn
        backend.visits.hold(sandbox, self._closed)
        self._accepting = threading.Thread(target=self._accept, name="forward", daemon=True)
        self._accepting.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop listening, and end every connection."""
        self._closed.set()
        self._accepting.join()
        for client in list(self._clients):
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._server:
            self._server.settimeout(0.1)
            while not self._closed.is_set():
                if not self._room.acquire(timeout=0.1):
                    continue
                try:
                    self._clients.add(client := self._server.accept()[0])
                except OSError:
                    self._room.release()
                else:
                    threading.Thread(target=self._carry, args=(client,), daemon=True).start()

    def _carry(self, client: socket.socket) -> None:
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            dial = attachments.Dial(op="dial", port=self._inner)
            stream, self._told = self._backend.visits.begin(self._sandbox, dial).stream, ""
        except (Failure, OSError) as failure:
            if self._told != str(failure):
                self._told = str(failure)
                self._backend.report(self._told)
        else:

            def upload() -> None:
                try:
                    while data := client.recv(_CHUNK):
                        stream.send(attachments.INPUT + data)
                    stream.end()
                except (OSError, Failure):
                    stream.close()

            threading.Thread(target=upload, daemon=True).start()
            with stream, contextlib.suppress(OSError, Failure):
                for message in stream:
                    client.sendall(memoryview(message)[1:])
        finally:
            self._clients.discard(client)
            with client, contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
            self._room.release()


def _listening(local: int | None, inner: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", inner if local is None else local), backlog=512)
    except OSError as error:
        if local is None:
            return _listening(0, inner)
        raise InvalidInput(f"cannot listen on port {local}: {error.strerror}") from None
