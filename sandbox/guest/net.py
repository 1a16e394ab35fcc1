"""The proxy port on the sandbox's own loopback. It only carries bytes; the worker decides."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import socket
import stat

from fumehood.sandbox.guest import event_loop, wire

# This stands for a task's number where the proxy port is the one that all tasks share.
_SHARED_PORT = 0


class RelayedDescriptor:
    """A socket, pipe or terminal whose bytes cross the channel, one chunk at a time each way."""

    def __init__(self, fd: int, number: int, is_read: bool) -> None:
        """Relay `fd` as the connection `number`. Unless `is_read`, it is only written to."""
        os.set_blocking(fd, False)
        self.fd = fd
        self.number = number
        self._is_read = is_read
        self.unwritten = memoryview(b"")
        if is_read:
            event_loop.readers[fd] = self.read

    def read(self) -> None:
        """Send the worker one chunk from the descriptor, and stop reading until it acknowledges."""
        try:
            event_loop.send(wire.NET_DATA, self.number, os.read(self.fd, wire.NET_CHUNK))
        except BlockingIOError:
            return
        except OSError:  # This is also how a terminal says that it has closed.
            event_loop.send(wire.NET_CLOSE, self.number)
        del event_loop.readers[self.fd]

    def write(self) -> None:
        """Write what fits of the worker's chunk, and acknowledge the chunk once all is written."""
        try:
            written = os.write(self.fd, self.unwritten)
            self.unwritten = self.unwritten[written:]
            if self.unwritten:
                return
            event_loop.send(wire.NET_ACK, self.number)
        except BlockingIOError:
            return
        except OSError:
            event_loop.send(wire.NET_CLOSE, self.number)
        del event_loop.writers[self.fd]

    def close(self) -> None:
        """Close the descriptor, so that the process at its other end sees the end of the data."""
        # A socket that is only written has a second descriptor, so closing would tell nobody.
        if not self._is_read and stat.S_ISSOCK(os.fstat(self.fd).st_mode):
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self.fd)) as copy:
                copy.shutdown(socket.SHUT_WR)
        event_loop.close(self.fd)


class SocketRelay:
    """Relays proxy connections, and the descriptors of attachments, to and from the worker."""

    def __init__(self, limit: int) -> None:
        """Listen on the shared proxy port, for at most `limit` connections at once.

        A connection counts until the worker closes it. Past the limit, new ones wait.
        """
        self._limit = limit
        self._connections: dict[int, RelayedDescriptor] = {}
        self._numbers = itertools.count(1)
        # The listening sockets are kept by the number of their task.
        self._servers: dict[int, socket.socket] = {}
        self.listen(_SHARED_PORT, wire.PROXY_PORT)

    def listen(self, task_number: int, port: int = 0) -> int:
        """Open a proxy port for a task, and return the port. A `port` of 0 means any free one."""
        server = socket.create_server(("127.0.0.1", port), backlog=1024)
        server.setblocking(False)
        self._servers[task_number] = server
        self._pause_or_resume_accepting()
        return int(server.getsockname()[1])

    def open_model_port(self) -> None:
        """Listen on the model port, unless that is so already. Raises `OSError` if it is taken."""
        if wire.MODEL_LISTENER not in self._servers:
            self.listen(wire.MODEL_LISTENER, wire.MODEL_PORT)

    def stop_listening(self, task_number: int) -> None:
        """Close a task's own proxy port, if it has one."""
        if task_number in self._servers:
            server = self._servers.pop(task_number)
            event_loop.close(server.detach())

    def _pause_or_resume_accepting(self) -> None:
        """Have the event loop accept proxy connections only while they are below the limit."""
        outward = [number for number in self._connections if number < wire.INWARD]
        for task_number, server in self._servers.items():
            if len(outward) < self._limit:
                event_loop.readers[server.fileno()] = functools.partial(self._accept, task_number)
            else:
                event_loop.readers.pop(server.fileno(), None)

    def _accept(self, task_number: int) -> None:
        """Accept one connection on a task's proxy port, and announce it to the worker."""
        with contextlib.suppress(ConnectionError):
            client, _ = self._servers[task_number].accept()
            number = next(self._numbers)
            event_loop.send(wire.NET_OPEN, number, task_number.to_bytes(4, "big"))
            self.adopt(number, client.detach(), is_read=True)
        self._pause_or_resume_accepting()

    def adopt(self, number: int, fd: int, is_read: bool) -> None:
        """Relay the bytes of `fd`, until the worker closes the connection `number`.

        Unless `is_read`, the descriptor is only written to.
        """
        self._connections[number] = RelayedDescriptor(fd, number, is_read)

    def handle_frame(self, kind: int, number: int, payload: bytes) -> None:
        """Act on the worker's NET_ACK, NET_DATA or NET_CLOSE, if its connection is still open."""
        connection = self._connections.get(number)
        if connection is None:
            return
        if kind == wire.NET_ACK:
            event_loop.readers[connection.fd] = connection.read
        elif kind == wire.NET_DATA:
            connection.unwritten = memoryview(payload)
            event_loop.writers[connection.fd] = connection.write
        else:
            self._connections.pop(number).close()
            self._pause_or_resume_accepting()
