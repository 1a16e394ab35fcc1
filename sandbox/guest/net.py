"""The proxy port on the sandbox's own loopback. It only carries bytes; the worker decides."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import socket

from fumehood.sandbox.guest import loop, wire


class Connection:
    """One chunk is in flight each way."""

    def __init__(self, fd: int, number: int, task: int) -> None:
        os.set_blocking(fd, False)
        self.fd, self.number = fd, number
        self.unwritten = memoryview(b"")
        loop.send(wire.NET_OPEN, number, task.to_bytes(4, "big"))
        loop.readers[fd] = self.read

    def read(self) -> None:
        try:
            loop.send(wire.NET_DATA, self.number, os.read(self.fd, wire.NET_CHUNK))
        except ConnectionError:
            loop.send(wire.NET_CLOSE, self.number)
        del loop.readers[self.fd]

    def write(self) -> None:
        try:
            self.unwritten = self.unwritten[os.write(self.fd, self.unwritten) :]
            if self.unwritten:
                return
            loop.send(wire.NET_ACK, self.number)
        except ConnectionError:
            loop.send(wire.NET_CLOSE, self.number)
        del loop.writers[self.fd]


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
            loop.close(self._servers.pop(task).detach())

    def _accept_while_there_is_room(self) -> None:
        for task, server in self._servers.items():
            if len(self._connections) < self._limit:
                loop.readers[server.fileno()] = functools.partial(self._accept, task)
            else:
                loop.readers.pop(server.fileno(), None)

    def _accept(self, task: int) -> None:
        with contextlib.suppress(ConnectionError):
            fd, number = self._servers[task].accept()[0].detach(), next(self._numbers)
            self._connections[number] = Connection(fd, number, task)
        self._accept_while_there_is_room()

    def handle(self, kind: int, number: int, payload: bytes) -> None:
        connection = self._connections.get(number)
        if connection is None:
            return
        if kind == wire.NET_ACK:
            loop.readers[connection.fd] = connection.read
        elif kind == wire.NET_DATA:
            connection.unwritten = memoryview(payload)
            loop.writers[connection.fd] = connection.write
        else:
            loop.close(self._connections.pop(number).fd)
            self._accept_while_there_is_room()
