"""The caller's side of requests that carry bytes. When a worker is lost, each starts over."""

import base64
import contextlib
import functools
import io
import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, TypeVar

from fumehood.orchestrator.service.backend.call_watch import Report
from fumehood.orchestrator.service.backend.calls import Calls
from fumehood.sandbox.config.options import MIB, show_size
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.filestream import Record
from fumehood.sandbox.contract.protocol import STDERR, STDOUT, Call, Changed
from fumehood.sandbox.contract.records import Source
from fumehood.sandbox.queue.streams import Stream, StreamBroken
from fumehood.tools.result import Failure, Result

T = TypeVar("T")
Piece = tuple[int, bytes]  # STDOUT or STDERR, and some of its bytes
Records = Callable[[], Iterable[Record]]  # gives them anew for each attempt

_FILL_PATIENCE = 2.0  # seconds
_MESSAGE = 256 * 1024
_KEPT_INPUT = 256 * MIB  # of a pipe, in a temporary file, to send it again
_BROKEN = "The transfer broke off before its end."


class Meter:
    """Reports a long transfer's progress, less and less often."""

    def __init__(self, report: Report, doing: str) -> None:
        self._report, self._doing, self._done = report, doing, 0
        self._began = time.monotonic()
        self._due = self._began + 1

    def add(self, size: int) -> None:
        """Count bytes."""
        self._done += size
        if (now := time.monotonic()) > self._due:
            self._due = now + min(now - self._began, 10)
            self._report(f"{self._doing}: {show_size(self._done)}")


class _Input:
    """A file that can be read again from the start, even if it is a pipe."""

    def __init__(self, file: IO[bytes], cleanup: contextlib.ExitStack) -> None:
        self._file, self._lock = file, threading.Lock()
        self._start = file.tell() if file.seekable() else 0
        self._kept: IO[bytes] | None = None
        if not file.seekable():
            self._kept = cleanup.enter_context(tempfile.SpooledTemporaryFile(MIB))  # noqa: SIM115
        self._taken = 0  # from a pipe

    def chunks(self) -> Iterator[bytes]:
        offset = 0
        while chunk := self._read(offset):
            offset += len(chunk)
            yield chunk

    def _read(self, offset: int) -> bytes:
        with self._lock:  # the sender of an earlier attempt may still wait for the pipe
            if self._kept is None:
                self._file.seek(self._start + offset)
                return self._file.read(_MESSAGE)
            if offset < self._taken:
                if self._taken > _KEPT_INPUT:
                    raise Failure("A worker was lost, and the input is too long to send again.")
                self._kept.seek(offset)
                return self._kept.read(_MESSAGE)
            chunk: bytes = getattr(self._file, "read1", self._file.read)(_MESSAGE)
            self._taken += len(chunk)
            if self._taken <= _KEPT_INPUT:
                self._kept.seek(0, io.SEEK_END)
                self._kept.write(chunk)
            return chunk


class Transfers:
    """The `transfers` of a `Backend`. Methods raise as `Calls.call` does."""

    def __init__(self, calls: Calls, report: Report) -> None:
        self._calls, self._report = calls, report

    def pipe(
        self,
        sandbox: str,
        request: protocol.Exec | protocol.ReadFile | protocol.ReadTree,
        take: Callable[[Iterable[Piece]], T],
        stdin: bytes | IO[bytes] = b"",
        stop: threading.Event | None = None,
    ) -> tuple[Result, T | None]:
        """A request's result, and what `take` made of its output if it got as far as having any."""
        taken: list[T] = []
        errors: list[BaseException] = []

        def send(stream: Stream, source: _Input) -> None:
            try:
                for chunk in source.chunks():
                    stream.send(chunk)
                stream.end()
            except StreamBroken:
                pass  # the program may end without reading it all
            except Exception as error:
                errors.append(error)
                stream.close()

        def talk(stream: Stream) -> None:
            taken.clear()
            if source:
                threading.Thread(target=send, args=(stream, source), daemon=True).start()
            taken.append(take((message[0], message[1:]) for message in stream))

        with contextlib.ExitStack() as cleanup:
            source = (
                _attach(request, stdin, cleanup) if isinstance(request, protocol.Exec) else None
            )
            result = self._calls.call(sandbox, Call(request), stop=stop, talk=talk)
            if errors and result.error:
                raise errors[0]
        if not result.data or "streamed" not in result.data:
            return result, None
        if not result.data["streamed"]:
            held = ((STDOUT, result.data["stdout"]), (STDERR, result.data["stderr"]))
            return result, take((kind, base64.b64decode(text)) for kind, text in held if text)
        if not taken:
            if result.error and result.error.code == "cancelled":
                result.checked()
            raise Failure(
                f"The call ran, but not all of its output arrived. {_BROKEN}", "outcome_unknown"
            )
        return result, taken[0]

    def write_file(
        self, sandbox: str, path: str, data: bytes | IO[bytes], user: str | None
    ) -> Result:
        """A file object must be seekable."""
        if isinstance(data, bytes):
            size = len(data)
        else:
            start = data.tell()
            size = data.seek(0, io.SEEK_END) - data.seek(start)
        request = protocol.WriteFile(
            path=path, size=size, user=user, timeout=protocol.TRANSFER_SECONDS
        )

        def talk(stream: Stream) -> None:
            meter = Meter(self._report, f"copying in {path}")
            for chunk in source.chunks() if source else ():
                stream.send(chunk)
                meter.add(len(chunk))
            stream.end()

        with contextlib.ExitStack() as cleanup:
            source = _attach(request, data, cleanup)
            return self._calls.call(sandbox, Call(request), talk=talk)

    def store_input(self, sandbox: str, folder: str, records: Records) -> str:
        """Store files, sending only the blocks that the store lacks. Returns their tree."""
        call, talk = Call(protocol.StoreInput(folder=folder)), functools.partial(_upload, records)
        return str(self._calls.call(sandbox, call, talk=talk).checked().data)

    def fill(self, sandbox: str, source: Source, records: Records) -> bool:
        """Store files and put them into the workspace, in one step.

        False, with nothing changed, if the sandbox has no container soon or loses it. Then it is
        for `store_input` and `LayInput` to wait for room or an image, or to say what is wrong.
        """
        timer = threading.Timer(_FILL_PATIENCE, (stop := threading.Event()).set)

        def talk(stream: Stream) -> None:
            timer.cancel()
            _upload(records, stream)

        timer.start()
        try:
            call = Call(protocol.FillWorkspace(source=source))
            result = self._calls.call(sandbox, call, stop=stop, talk=talk)
        finally:
            timer.cancel()
        if result.error and result.error.code == "tool_failed":  # the files themselves are at fault
            result.checked()
        return not result.error

    def list_changes(
        self, sandbox: str, state: str, folders: Sequence[bytes]
    ) -> tuple[list[Changed], Any]:
        """The rows and the sources that `ListChanges` gives."""

        def take(messages: Iterable[bytes]) -> list[Changed]:
            return [Changed(*row) for message in messages for row in json.loads(message)]

        data, rows = self.ask(sandbox, protocol.ListChanges(state=state), folders, take)
        return rows, data

    def ask(
        self,
        sandbox: str,
        request: protocol.ListChanges | protocol.ReadFiles | protocol.ExportFiles,
        paths: Sequence[bytes],
        take: Callable[[Iterable[bytes]], T],
    ) -> tuple[Any, T]:
        """Stream paths to a worker. Returns its data, and what `take` made of what it streamed."""
        taken: list[T] = []

        def talk(stream: Stream) -> None:
            taken.clear()
            question = b"\0".join(paths)
            for start in range(0, len(question), _MESSAGE):
                stream.send(question[start : start + _MESSAGE])
            stream.end()
            taken.append(take(stream))

        data = self._calls.call(sandbox, Call(request), talk=talk).checked().data
        if not taken:
            raise Failure(_BROKEN)
        return data, taken[0]


def _upload(records: Records, stream: Stream) -> None:
    from fumehood.orchestrator.service.backend import send_upload

    send_upload.send(stream, records())


def _attach(
    request: protocol.Exec | protocol.WriteFile,
    data: bytes | IO[bytes],
    cleanup: contextlib.ExitStack,
) -> _Input | None:
    """Put a short input into the request. Any other is returned, to be streamed."""
    if isinstance(data, bytes) and len(data) <= protocol.INLINE:
        request.stdin = base64.b64encode(data).decode()
        return None
    request.stdin = True
    return _Input(io.BytesIO(data) if isinstance(data, bytes) else data, cleanup)
