"""The worker's end of a call's stream, and the bytes that go over it or beside it."""

import base64
import contextlib
import threading
from collections.abc import Iterator

from fumehood.sandbox.container.session import Sink
from fumehood.sandbox.contract.protocol import INLINE, STDERR, STDOUT, Stdin
from fumehood.sandbox.queue.streams import Stream, StreamBroken
from fumehood.sandbox.worker.services import Services
from fumehood.tools.result import Failure, Json


class Caller:
    """Most calls need no stream, so it is opened on first use."""

    def __init__(self, services: Services, call: str, token: str, cancel: threading.Event) -> None:
        self._services, self._call, self._token, self._cancel = services, call, token, cancel
        self._stream: Stream | None = None

    @property
    def is_attached(self) -> bool:
        return self._stream is not None

    def stream(self) -> Stream:
        if not self._stream:
            name = f"{self._call}:{self._token}"
            self._stream = Stream(self._services.db, name, "worker", self.check)
            self._services.ledger.attach(self._call, token=self._token)
        return self._stream

    def check(self) -> None:
        if self._cancel.is_set():
            raise StreamBroken("The call was cancelled.", "cancelled")

    def input(self, stdin: Stdin) -> Iterator[bytes] | None:
        """It never ends early in silence, as half an input would be taken for the whole."""
        if stdin is not True:
            return iter([base64.b64decode(stdin)]) if stdin else None
        return self._streamed(self.stream())

    def _streamed(self, stream: Stream) -> Iterator[bytes]:
        try:
            yield from filter(None, stream)
        except StreamBroken:
            if not self._cancel.is_set():
                raise
            stream.wait_closed()  # the task is being killed, and needs no more
            raise

    def close(self) -> None:
        if self._stream:
            self._stream.close()


class Output:
    """A program's exact output. A little waits for the result, and more is streamed.

    If the caller goes away, the program runs on and its output is dropped.
    """

    def __init__(self, caller: Caller, is_watched: bool, limit: int | None) -> None:
        self._caller, self._is_watched, self._limit = caller, is_watched, limit
        self._held: list[tuple[int, bytes]] = []
        self._sizes = {STDOUT: 0, STDERR: 0}
        self._is_dropped = False

    def sink(self, kind: int) -> Sink:
        return lambda data: self._write(kind, data)

    def _write(self, kind: int, data: bytes) -> None:
        room = len(data) if self._limit is None else self._limit - self._sizes[kind]
        self._sizes[kind] += len(data)
        if data and room > 0 and not self._is_dropped:
            self._held.append((kind, data[:room]))
            if self._is_watched or self._caller.is_attached or sum(self._sizes.values()) > INLINE:
                with self._dropping():
                    while self._held:
                        kind, data = self._held.pop(0)
                        self._caller.stream().send(bytes([kind]) + data)

    @contextlib.contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except Failure:
            self._is_dropped, self._held = True, []

    def finish(self) -> Json:
        """What the result says of it."""
        if self._caller.is_attached and not self._is_dropped:
            with self._dropping():
                self._caller.stream().end()
        held = {
            name: base64.b64encode(b"".join(d for k, d in self._held if k == kind)).decode()
            for name, kind in (("stdout", STDOUT), ("stderr", STDERR))
        }
        is_cut = self._limit is not None and max(self._sizes.values()) > self._limit
        return {**held, "streamed": self._caller.is_attached, "cut": is_cut}
