"""Bulk bytes on their way between a caller and a worker, as numbered chunks in Redis."""

import base64
from collections.abc import Iterator
from typing import TypedDict

from fumehood.sandbox.protocol import CHUNK, Stdin
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Connection
from fumehood.tools.result import Failure

_INLINE = 64 * 1024  # fewer bytes than this travel inside the request or the result


class Sent(TypedDict):
    """How a result refers to its bytes."""

    blob: str
    chunks: int
    rest: str  # base64


class BlobWriter:
    """Sends bytes as they are written. They are kept for an hour more than `wait`."""

    def __init__(self, db: Connection, name: str, wait: float = 0) -> None:
        self._db, self._name, self._seconds = db, name, 3600 + int(wait)
        self._buffer, self._chunks = bytearray(), 0

    def write(self, data: bytes) -> int:
        """Raises `Outage`."""
        for start in range(0, len(data), CHUNK):
            self._buffer += data[start : start + CHUNK]
            if len(self._buffer) >= CHUNK:
                self._flush()
        return len(data)

    def _flush(self) -> None:
        key, chunk = keys.BLOB + self._name, bytes(self._buffer)
        self._db.each([("HSET", key, self._chunks, chunk), ("EXPIRE", key, self._seconds)])
        self._buffer.clear()
        self._chunks += 1

    def as_stdin(self, inline: bool = True) -> Stdin:
        """End the bytes, for a request."""
        if inline and not self._chunks and len(self._buffer) <= _INLINE:
            return base64.b64encode(self._buffer).decode() or 0
        if self._buffer:
            self._flush()
        return self._chunks

    def as_output(self) -> Sent:
        """End the bytes, for a result."""
        if len(self._buffer) > _INLINE:
            self._flush()
        rest = base64.b64encode(self._buffer).decode()
        return {"blob": self._name, "chunks": self._chunks, "rest": rest}


def read_stdin(db: Connection, call: str, stdin: Stdin) -> Iterator[bytes]:
    """A request's input. Raises `Failure` if it has expired."""
    return iter([base64.b64decode(stdin)]) if isinstance(stdin, str) else _chunks(db, call, stdin)


def read_output(db: Connection, sent: Sent) -> Iterator[bytes]:
    """A result's bytes, which can be read once. Raises `Failure` if they have expired."""
    try:
        yield from _chunks(db, sent["blob"], sent["chunks"])
        yield base64.b64decode(sent["rest"])
    finally:
        if sent["chunks"]:
            db("DEL", keys.BLOB + sent["blob"])


def _chunks(db: Connection, name: str, count: int) -> Iterator[bytes]:
    for index in range(count):
        if (chunk := db("HGET", keys.BLOB + name, index)) is None:
            raise Failure("The call's bytes are no longer in Redis.", "tool_failed")
        yield chunk
