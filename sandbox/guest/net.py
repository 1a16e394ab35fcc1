"""The proxy port on the sandbox's own loopback. It only carries bytes; the worker decides."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket

from fumehood.sandbox.guest import loop, wire


class Connection:
    def __init__(self, fd: int, number: int) -> None:
        os.set_blocking(fd, False)
        self.fd, self.number = fd, number
        self.unwritten = memoryview(b"")
        loop.send(wire.NET_OPEN, number)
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
        self._server = socket.create_server(("127.0.0.1", wire.PROXY_PORT), backlog=1024)
        self._server.setblocking(False)
        loop.readers[self._server.fileno()] = self._accept

    def _accept(self) -> None:
        with contextlib.suppress(ConnectionError):
            number = next(self._numbers)
            self._connections[number] = Connection(self._server.accept()[0].detach(), number)
        if len(self._connections) >= self._limit:
            del loop.readers[self._server.fileno()]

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
            loop.readers[self._server.fileno()] = self._accept
