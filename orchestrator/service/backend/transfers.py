"""Does the caller's side of requests that carry bytes. When a worker is lost, each starts over."""

import base64
import contextlib
import errno
import io
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, TypeVar

from fumehood.orchestrator.api.interface import Report
from fumehood.orchestrator.api.meter import Meter
from fumehood.orchestrator.service.backend.calls import Calls, Talk
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.pieces import PIECE_BYTES, in_pieces
from fumehood.sandbox.contract.protocol import STDERR, STDOUT, Call
from fumehood.sandbox.contract.records import Source
from fumehood.sandbox.queue.streams import Stream, StreamBroken
from fumehood.tools.result import Failure, Result

T = TypeVar("T")
# A piece of output is STDOUT or STDERR, and some of that stream's bytes.
Piece = tuple[int, bytes]

# `fill` waits this long for the sandbox to have a container.
_FILL_WAIT_SECONDS = 2.0
# This much of a pipe is kept in a temporary file, so that it can be sent again.
_MAX_KEPT_BYTES = 256 * MIB
_BROKEN_OFF = "The transfer broke off before its end."


class _ReplayableInput:
    """Reads a file from the same start for each attempt of a call, even if the file is a pipe."""

    def __init__(self, file: IO[bytes], cleanup: contextlib.ExitStack) -> None:
        """Start at the file's current position. `cleanup` deletes the copy of a pipe's bytes."""
        self._file = file
        self._lock = threading.Lock()
        self._start = file.tell() if file.seekable() else 0
        self._pipe_copy: IO[bytes] | None = None
        if not file.seekable():
            copy = tempfile.SpooledTemporaryFile(MIB)  # noqa: SIM115
            self._pipe_copy = cleanup.enter_context(copy)
        self._bytes_from_pipe = 0

    def chunks(self) -> Iterator[bytes]:
        """Yield the whole input from its start, in chunks that each fit into a message."""
        offset = 0
        while chunk := self._read(offset):
            offset += len(chunk)
            yield chunk

    def _read(self, offset: int) -> bytes:
        """Return the chunk at an offset of the input, or b"" at its end.

        Raises `Failure` if a pipe must be read again, and was too long to be kept.
        """
        with self._lock:  # The sender of an earlier attempt may still wait for the pipe.
            if self._pipe_copy is None:
                self._file.seek(self._start + offset)
                return self._file.read(PIECE_BYTES)
            if offset < self._bytes_from_pipe:
                if self._bytes_from_pipe > _MAX_KEPT_BYTES:
                    raise Failure("A worker was lost, and the input is too long to send again.")
                self._pipe_copy.seek(offset)
                return self._pipe_copy.read(PIECE_BYTES)
            read_available = getattr(self._file, "read1", self._file.read)
            chunk: bytes = read_available(PIECE_BYTES)
            self._bytes_from_pipe += len(chunk)
            if self._bytes_from_pipe <= _MAX_KEPT_BYTES:
                self._pipe_copy.seek(0, io.SEEK_END)
                self._pipe_copy.write(chunk)
            return chunk


class Transfers:
    """Makes the calls that stream bytes to or from a worker. They raise as `Calls.call` does."""

    def __init__(self, calls: Calls, report: Report) -> None:
        self._calls = calls
        self._report = report

    def pipe(
        self,
        sandbox: str,
        request: protocol.Exec | protocol.ReadFile | protocol.ReadTree,
        reader: Callable[[Iterable[Piece]], T],
        stdin: bytes | IO[bytes] = b"",
        stop: threading.Event | None = None,
        key: str = "",
    ) -> tuple[Result, T | None]:
        """Run a request, with `stdin` as a program's input, and pass its output to `reader`.

        Return the call's result and the value of `reader`, which is None if the call did not get as
        far as having output. `reader` is run anew for each attempt. Setting `stop` kills the call.
        Requests that have the same `key` run only once.
        """
        values: list[T] = []
        errors: list[BaseException] = []

        def send(stream: Stream, source: _ReplayableInput) -> None:
            """Send the program's whole input. If that fails, keep the error and hang up."""
            try:
                for chunk in source.chunks():
                    stream.send(chunk)
                stream.end()
            except StreamBroken:
                pass  # The program may end without reading all of its input.
            except Exception as error:
                errors.append(error)
                stream.close()

        def talk(stream: Stream) -> None:
            """Pass one attempt's output to `reader`, while a thread sends the input."""
            values.clear()
            if source:
                threading.Thread(target=send, args=(stream, source), daemon=True).start()
            values.append(reader((message[0], message[1:]) for message in stream))

        with contextlib.ExitStack() as cleanup:
            source = None
            if isinstance(request, protocol.Exec):
                source = _inline_or_stream(request, stdin, cleanup)
            result = self._calls.call(sandbox, Call.with_key(request, key), stop=stop, talk=talk)
            if errors and result.error:
                raise errors[0]
        if not result.data or "streamed" not in result.data:
            return result, None
        if not result.data["streamed"]:
            return result, reader(_inline_output(result))
        if not values:
            if result.error and result.error.code == "cancelled":
                result.checked()
            raise Failure(
                f"The call ran, but not all of its output arrived. {_BROKEN_OFF}", "outcome_unknown"
            )
        return result, values[0]

    def write_file(
        self, sandbox: str, path: str, data: bytes | IO[bytes], user: str | None
    ) -> Result:
        """Write `data` to a file in a sandbox as `user`, and return the call's result.

        A file object must be seekable, and is sent from its current position.
        """
        if isinstance(data, bytes):
            size = len(data)
        else:
            start = data.tell()
            size = data.seek(0, io.SEEK_END) - start
            data.seek(start)
        request = protocol.WriteFile(
            path=path, size=size, user=user, timeout=protocol.TRANSFER_SECONDS
        )

        def talk(stream: Stream) -> None:
            """Send the file's content to one attempt, and report the progress."""
            meter = Meter(self._report, f"copying in {path}")
            for chunk in source.chunks() if source else ():
                stream.send(chunk)
                meter.add(len(chunk))
            stream.end()

        with contextlib.ExitStack() as cleanup:
            source = _inline_or_stream(request, data, cleanup)
            return self._calls.call(sandbox, Call(request), talk=talk)

    def store_input(self, sandbox: str, folder: str, talk: Talk, onto: str = "") -> str:
        """Store the files that `talk` uploads, and return their tree's ref.

        If `onto` names a state, the records are changes to its workspace.
        """
        call = Call(protocol.StoreInput(folder=folder, onto=onto))
        return str(self._calls.call(sandbox, call, talk=talk).checked().data)

    def fill(self, sandbox: str, source: Source, upload: Talk) -> bool:
        """Store files and put them into the workspace, in one step. Return whether that worked.

        Return False, with nothing changed, if the sandbox has no container soon or loses it. Then
        it is for `store_input` and `LayInput` to wait for room or an image, or to say what is
        wrong. Raises `Failure` if the files themselves are at fault.
        """
        stop = threading.Event()
        timer = threading.Timer(_FILL_WAIT_SECONDS, stop.set)

        def talk(stream: Stream) -> None:
            """Upload the files to one attempt, with no time limit now that it has begun."""
            timer.cancel()
            upload(stream)

        timer.start()
        try:
            call = Call(protocol.FillWorkspace(source=source))
            result = self._calls.call(sandbox, call, stop=stop, talk=talk)
        finally:
            timer.cancel()
        if result.error and result.error.code == "tool_failed":
            result.checked()
        return not result.error

    def read_store(
        self,
        sandbox: str,
        request: protocol.ListChanges | protocol.ReadFiles | protocol.ExportFiles,
        paths: Sequence[bytes],
        reader: Callable[[Iterable[bytes]], T],
    ) -> tuple[T, list[Source]]:
        """Ask a worker about some paths of stored files, and pass its answer to `reader`.

        Return the value of `reader`, and where the sandbox's inputs came from. Raises `Failure` if
        the call fails or the answer breaks off.
        """
        values: list[T] = []

        def talk(stream: Stream) -> None:
            """Send the paths to one attempt, and pass its answer to `reader`."""
            values.clear()
            question = b"\0".join(paths)
            for piece in in_pieces(question):
                stream.send(piece)
            stream.end()
            values.append(reader(stream))

        sources = self._calls.call(sandbox, Call(request), talk=talk).checked().data
        if not values:
            raise Failure(_BROKEN_OFF)
        return values[0], sources


def _inline_output(result: Result) -> Iterator[Piece]:
    """Yield the stdout and the stderr that were short enough to come inside a call's result."""
    for kind, field in ((STDOUT, "stdout"), (STDERR, "stderr")):
        if text := result.data[field]:
            yield kind, base64.b64decode(text)


def _inline_or_stream(
    request: protocol.Exec | protocol.WriteFile,
    data: bytes | IO[bytes],
    cleanup: contextlib.ExitStack,
) -> _ReplayableInput | None:
    """Put short bytes into a request and return None, or else return the input to be streamed.

    In the second case the request is marked as having a streamed input.
    """
    if isinstance(data, bytes) and len(data) <= protocol.INLINE:
        request.stdin = base64.b64encode(data).decode()
        return None
    request.stdin = True
    return _ReplayableInput(io.BytesIO(data) if isinstance(data, bytes) else data, cleanup)


def raise_file_error(result: Result) -> None:
    """Raise the `OSError` that a file met in the sandbox, or a `Failure` for any other error."""
    if result.error and result.data:
        raise OSError(getattr(errno, result.data["errno"], errno.EIO), result.error.message)
    result.checked()
