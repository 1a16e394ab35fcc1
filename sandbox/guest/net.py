"""The proxy port on the sandbox's own loopback. It only carries bytes; the worker decides."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import socket
import stat

from fumehood.sandbox.guest import event_loop, wire


class Connection:
    """One chunk is in flight each way."""

    def __init__(self, fd: int, number: int, is_read: bool) -> None:
        os.set_blocking(fd, False)
        self.fd, self.number, self._is_read = fd, number, is_read
        self.unwritten = memoryview(b"")
        if is_read:
            event_loop.readers[fd] = self.read

    def read(self) -> None:
        try:
            event_loop.send(wire.NET_DATA, self.number, os.read(self.fd, wire.NET_CHUNK))
        except BlockingIOError:
            return
        except OSError:  # also how a terminal says that it has closed
            event_loop.send(wire.NET_CLOSE, self.number)
        del event_loop.readers[self.fd]

    def write(self) -> None:
        try:
            self.unwritten = self.unwritten[os.write(self.fd, self.unwritten) :]
            if self.unwritten:
                return
            event_loop.send(wire.NET_ACK, self.number)
        except BlockingIOError:
            return
        except OSError:
            event_loop.send(wire.NET_CLOSE, self.number)
        del event_loop.writers[self.fd]

    def close(self) -> None:
        # A socket that is only written has a second descriptor, so closing would tell nobody.
        if not self._is_read and stat.S_ISSOCK(os.fstat(self.fd).st_mode):
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self.fd)) as copy:
                copy.shutdown(socket.SHUT_WR)
        event_loop.close(self.fd)


class Proxy:
    """A connection counts until the worker closes it. Past the limit, new ones wait."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._connections: dict[int, Connection] = {}
        self._numbers = itertools.count(1)
        self._servers: dict[int, socket.socket] = {}  # by task; 0 is the port that all share
        self.listen(0, wire.PROXY_PORT)

    def listen(self, task: int, port: int = 0) -> int:
        server = self._servers[task] = socket.create_server(("127.0.0.1", port), backlog=1024)
        server.setblocking(False)
        self._accept_while_there_is_room()
        return int(server.getsockname()[1])

    def stop_listening(self, task: int) -> None:
        if task in self._servers:
            event_loop.close(self._servers.pop(task).detach())

    def _accept_while_there_is_room(self) -> None:
        for task, server in self._servers.items():
            if sum(number < wire.INWARD for number in self._connections) < self._limit:
                event_loop.readers[server.fileno()] = functools.partial(self._accept, task)
            else:
                event_loop.readers.pop(server.fileno(), None)

    def _accept(self, task: int) -> None:
        with contextlib.suppress(ConnectionError):
            fd, number = self._servers[task].accept()[0].detach(), next(self._numbers)
            event_loop.send(wire.NET_OPEN, number, task.to_bytes(4, "big"))
            self.adopt(number, fd, is_read=True)
        self._accept_while_there_is_room()

    def adopt(self, number: int, fd: int, is_read: bool) -> None:
        """Carry a descriptor's bytes, until the worker closes the connection of that number."""
        self._connections[number] = Connection(fd, number, is_read)

    def handle(self, kind: int, number: int, payload: bytes) -> None:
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
            self._accept_while_there_is_room()
