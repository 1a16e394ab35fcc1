"""The worker's end of a call's stream, and the input and output that pass to and from the caller.

A few bytes travel inside the request or the result. More than that go over the stream.
"""

import base64
import contextlib
import threading
from collections.abc import Iterator

from fumehood.sandbox.container.session import Sink
from fumehood.sandbox.contract.protocol import INLINE, STDERR, STDOUT, Stdin
from fumehood.sandbox.queue.streams import Stream, StreamBroken
from fumehood.sandbox.worker.facilities import Facilities
from fumehood.tools.result import Failure, Json


class Caller:
    """The worker's link to the process that made a call.

    Most calls need no stream, so the stream is opened on first use.
    """

    def __init__(
        self, facilities: Facilities, call: str, token: str, cancel: threading.Event
    ) -> None:
        """Link to the caller of the call whose id is `call`, under the lease's `token`.

        `cancel` is the event that is set when the call is cancelled.
        """
        self._facilities = facilities
        self._call = call
        self._token = token
        self._cancel = cancel
        self._stream: Stream | None = None

    @property
    def has_stream(self) -> bool:
        """Return whether the stream to the caller has been opened."""
        return self._stream is not None

    def stream(self) -> Stream:
        """Return the stream to the caller. The first use opens it, and tells the caller to join."""
        if not self._stream:
            name = f"{self._call}:{self._token}"
            self._stream = Stream(self._facilities.db, name, "worker", self.check)
            self._facilities.ledger.announce_stream(self._call, token=self._token)
        return self._stream

    def check(self) -> None:
        """Raise `StreamBroken` if the call has been cancelled."""
        if self._cancel.is_set():
            raise StreamBroken("The call was cancelled.", "cancelled")

    def input(self, stdin: Stdin) -> Iterator[bytes] | None:
        """Return the chunks of a request's input, or None if it has none.

        `stdin` is the input as base64, or True if the caller streams it. If the stream breaks off,
        the iterator raises `StreamBroken`, since half an input would be taken for the whole.
        """
        if stdin is True:
            return self._streamed_input(self.stream())
        if not stdin:
            return None
        return iter([base64.b64decode(stdin)])

    def _streamed_input(self, stream: Stream) -> Iterator[bytes]:
        """Yield the stream's messages that are not empty. Raises `StreamBroken` if it breaks off.

        If the call was cancelled, the error is put off until the stream has closed.
        """
        try:
            yield from filter(None, stream)
        except StreamBroken:
            if self._cancel.is_set():
                # The task is being killed, and needs no more input.
                stream.wait_closed()
            raise

    def close(self) -> None:
        """Hang up the stream to the caller, if one was opened."""
        if self._stream:
            self._stream.close()


class ProgramOutput:
    """Delivers a program's exact stdout and stderr to the caller.

    A small output is buffered for the call's result, and a larger one is streamed. If the caller
    goes away, the program runs on and its output is dropped.
    """

    def __init__(self, caller: Caller, is_watched: bool, limit: int | None) -> None:
        """Deliver at most `limit` bytes each of stdout and stderr, or all of them for None.

        If the output `is_watched`, it is streamed from its first byte.
        """
        self._caller = caller
        self._is_watched = is_watched
        self._limit = limit
        # Each chunk that has not been streamed waits here, after its kind: STDOUT or STDERR.
        self._buffered: list[tuple[int, bytes]] = []
        # These counts include the bytes past the limit.
        self._bytes_written = {STDOUT: 0, STDERR: 0}
        self._is_dropped = False

    def sink(self, kind: int) -> Sink:
        """Return the function that takes the program's output of one `kind`: STDOUT or STDERR."""
        return lambda data: self._write(kind, data)

    def _write(self, kind: int, data: bytes) -> None:
        """Buffer or stream a chunk of STDOUT or STDERR, leaving out any part past the limit."""
        room = len(data) if self._limit is None else self._limit - self._bytes_written[kind]
        self._bytes_written[kind] += len(data)
        if not data or room <= 0 or self._is_dropped:
            return
        self._buffered.append((kind, data[:room]))
        is_too_large_for_result = sum(self._bytes_written.values()) > INLINE
        if self._is_watched or self._caller.has_stream or is_too_large_for_result:
            self._stream_buffered()

    def _stream_buffered(self) -> None:
        """Send the caller every buffered chunk, each after one byte that gives its kind."""
        with self._dropping_output_on_failure():
            while self._buffered:
                kind, data = self._buffered.pop(0)
                self._caller.stream().send(bytes([kind]) + data)

    @contextlib.contextmanager
    def _dropping_output_on_failure(self) -> Iterator[None]:
        """Swallow a `Failure` of the stream in the block, and drop all output from then on."""
        try:
            yield
        except Failure:
            self._is_dropped = True
            self._buffered = []

    def _buffered_as_base64(self, kind: int) -> str:
        """Return all the buffered output of one `kind`, STDOUT or STDERR, as base64."""
        chunks = [data for chunk_kind, data in self._buffered if chunk_kind == kind]
        return base64.b64encode(b"".join(chunks)).decode()

    def finish(self) -> Json:
        """End the stream, if there is one, and return the output's fields for the call's result.

        "stdout" and "stderr" have what was not streamed, as base64. "streamed" says whether the
        stream was opened, and "cut" whether either output passed the limit.
        """
        if self._caller.has_stream and not self._is_dropped:
            with self._dropping_output_on_failure():
                self._caller.stream().end()
        is_cut = self._limit is not None and max(self._bytes_written.values()) > self._limit
        return {
            "stdout": self._buffered_as_base64(STDOUT),
            "stderr": self._buffered_as_base64(STDERR),
            "streamed": self._caller.has_stream,
            "cut": is_cut,
        }
