"""Implements `SandboxApi` by requests to a service."""

import base64
import concurrent.futures
import contextlib
import functools
import io
import threading
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any, cast

from fumehood.orchestrator.agents.toolbox import Toolbox, ToolChoice
from fumehood.orchestrator.api import replies, requests
from fumehood.orchestrator.api.captured_output import CapturedOutput
from fumehood.orchestrator.api.http import bodies, frames
from fumehood.orchestrator.api.http.connection_to_service import (
    Question,
    ServerLost,
    ServiceConnection,
    last_payload,
    question,
    repeating,
    value_of,
)
from fumehood.orchestrator.api.http.frames import Frame
from fumehood.orchestrator.api.http.remote_session import RemoteSession, all_pages
from fumehood.orchestrator.api.interface import Attachment, OnOutput
from fumehood.orchestrator.api.meter import Meter
from fumehood.sandbox.contract.pieces import PIECE_BYTES
from fumehood.sandbox.contract.protocol import INLINE
from fumehood.sandbox.contract.records import Checkpoint
from fumehood.tools.result import Failure, Missing, Result

if TYPE_CHECKING:
    from fumehood.orchestrator.api.http.web_sockets import ServiceSocket

# A `stop` is looked at this often.
_STOP_POLL_SECONDS = 0.1


def open_socket(connection: ServiceConnection, asked: Question) -> "ServiceSocket":
    """Open the WebSocket for a request. The library is loaded only now, as most need none."""
    from fumehood.orchestrator.api.http.web_sockets import ServiceSocket

    return ServiceSocket(connection, asked)


class RemoteSandboxes:
    """Opens, uses and removes sandboxes through a service, as `SandboxApi` describes."""

    def __init__(self, connection: ServiceConnection, session: RemoteSession) -> None:
        self._connection = connection
        self._ask = connection.ask
        self._session = session

    def open(self, request: requests.OpenSandbox) -> replies.OpenedSandbox:
        """Make a sandbox, or give an existing one the request's options."""
        if not request.name:
            self._session.keep_alive()
        return cast(replies.OpenedSandbox, self._ask("sandboxes.open", request=request))

    def set_up(self, request: requests.SetUp) -> str:
        """Return a temporary sandbox with a set-up's result. Only the stale steps are run."""
        return str(self._ask("sandboxes.set_up", request=request))

    def take_setup(self, name: str, source: str) -> list[str]:
        """Give a sandbox the newer set-up of `source`. Return the paths that keep its own work."""
        request = bodies.TakeSetupFrom(source=source)
        return list(self._ask("sandboxes.take_setup", name, request=request))

    def find(self, name: str) -> replies.SandboxInfo | None:
        """Return a sandbox of any kind, or None if there is none of that name."""
        with contextlib.suppress(Missing):
            return cast(replies.SandboxInfo, self._ask("sandboxes.find", name))
        return None

    def list_named(self, request: requests.SandboxQuery) -> list[replies.SandboxInfo]:
        """Return the sandboxes that users have named, by name."""
        return all_pages(self._connection, "sandboxes.list_named", request)

    def fork(self, name: str, request: requests.ForkSandbox) -> str:
        """Make a copy that shares the sandbox's stored data, and return its name."""
        if not request.name:
            self._session.keep_alive()
        return str(self._ask("sandboxes.fork", name, request=request))

    def fork_many(self, name: str, request: requests.ForkMany) -> list[str]:
        """Make several temporary copies of one checkpoint, and return their names."""
        self._session.keep_alive()
        return list(self._ask("sandboxes.fork_many", name, request=request))

    def warm(self, name: str, request: requests.WarmContainers) -> None:
        """Return once so many containers are ready for the sandbox's forks, or for ones like it."""
        self._ask("sandboxes.warm", name, request=request)

    def image(self, name: str) -> replies.ImageInfo:
        """Describe the image that a sandbox runs on."""
        return cast(replies.ImageInfo, self._ask("sandboxes.image", name))

    def checkpoints(self, name: str) -> list[Checkpoint]:
        """Return the checkpoints that a sandbox keeps, oldest first."""
        return list(self._ask("sandboxes.checkpoints", name))

    def rewind(self, name: str, request: requests.RewindSandbox) -> None:
        """Take a sandbox back to a checkpoint."""
        self._ask("sandboxes.rewind", name, request=request)

    def park(
        self, name: str, unless_attached: bool = False, stop: threading.Event | None = None
    ) -> list[str]:
        """Take a last checkpoint and end the container. Return notes on what the next will lack."""
        request = bodies.ParkSandbox(unless_attached=unless_attached)
        park = functools.partial(self._ask, "sandboxes.park", name, request=request)
        if not stop:
            return list(park())
        pool = concurrent.futures.ThreadPoolExecutor(1)
        parking = pool.submit(park)
        pool.shutdown(wait=False)
        while not concurrent.futures.wait([parking], _STOP_POLL_SECONDS).done:
            if stop.is_set():
                return []
        return list(parking.result())

    def remove(self, name: str) -> None:
        """Delete a sandbox and its files. A missing one is fine, and a run's is refused."""
        self._ask("sandboxes.remove", name)

    def load_tools(self, name: str, choice: ToolChoice) -> Toolbox:
        """Have a sandbox describe the tools in a user's files and MCP servers."""
        request = bodies.LoadTools(choice=choice)
        return cast(Toolbox, self._ask("sandboxes.load_tools", name, request=request))

    @contextlib.contextmanager
    def _stoppable(
        self, name: str, asked: Question, stop: threading.Event | None
    ) -> Iterator[None]:
        """Kill the call that a block waits for once `stop` is set, or if the block is cut short."""

        def cancel() -> None:
            """Have a server kill the call, if that has got as far as the queue."""
            self._ask("sandboxes.cancel", name, request=bodies.CancelCall(key=asked.key))

        def cancel_if_stopped() -> None:
            """Have the call killed if `stop` has been set."""
            if stop and stop.is_set():
                cancel()

        with contextlib.ExitStack() as watching:
            if stop:
                watching.enter_context(repeating(cancel_if_stopped, _STOP_POLL_SECONDS))
            try:
                yield
            except Failure:
                raise
            except BaseException:
                with contextlib.suppress(Failure):
                    cancel()
                raise

    def call_tool(
        self,
        name: str,
        request: requests.ToolCall,
        on_output: OnOutput | None = None,
        stop: threading.Event | None = None,
    ) -> Result:
        """Run a tool. Every outcome is a result, never an exception. Setting `stop` kills it."""
        shown_bytes = 0

        def show(frame: Frame) -> None:
            """Pass a sample of output on, unless a server that was lost has sent it already."""
            nonlocal shown_bytes
            stream, offset, data = frames.unpack_output(frame[1])
            if on_output and offset >= shown_bytes:
                shown_bytes = offset + len(data)
                on_output(stream, offset, data)

        try:
            # This refuses an input that is not JSON, in the words that a server would use.
            request.toolbox.request(request.tool, request.input)
            given = {field: getattr(request, field) for field in request.model_fields_set}
            watched = bodies.WatchedToolCall.model_construct(**given, live=bool(on_output))
            asked = question("sandboxes.call_tool", name, request=watched)
            with self._stoppable(name, asked, stop):
                return cast(Result, self._connection.answer(asked, show))
        except Failure as failure:
            return failure.result()

    def exec(
        self,
        name: str,
        request: requests.RunProgram,
        stdin: bytes | IO[bytes] = b"",
        on_output: OnOutput | None = None,
        stop: threading.Event | None = None,
    ) -> replies.Completed:
        """Run a program to its end, with exact bytes in and out. Setting `stop` kills it."""
        output = CapturedOutput(request.capture, on_output)
        is_short = isinstance(stdin, bytes) and len(stdin) <= INLINE
        short_input = stdin if isinstance(stdin, bytes) and is_short else b""
        program = bodies.ProgramWithInput(
            **request.model_dump(exclude_unset=True),
            stdin=base64.b64encode(short_input).decode(),
            base64=True,
            live=bool(on_output),
        )
        asked = question(
            "sandboxes.exec" if is_short else "sandboxes.exec_piped", name, request=program
        )
        # A second server can pick up a call only if none of its bytes went by way of the first.
        has_streamed = bool(on_output) or not is_short

        def take_output(frame: Frame) -> None:
            """Pass the output in a frame to the caller."""
            nonlocal has_streamed
            has_streamed = True
            output.add(*frames.unpack_output(frame[1]))

        def attempt() -> Any:
            """Send the request once, and return how the program ended."""
            try:
                if is_short:
                    with self._connection.frames_of(asked) as reply:
                        return value_of(asked.route, last_payload(reply, take_output))
                source = io.BytesIO(stdin) if isinstance(stdin, bytes) else stdin
                return self._exec_piped(asked, source, take_output)
            except ServerLost as lost:
                if not (has_streamed and lost.was_sent):
                    raise
                with contextlib.suppress(Failure):
                    self._ask("sandboxes.cancel", name, request=bodies.CancelCall(key=asked.key))
                message = f"The server was lost while the program ran, so it was stopped. ({lost})"
                raise Failure(message, "outcome_unknown") from None

        with self._stoppable(name, asked, stop):
            end: bodies.ProgramEnd = self._connection.retrying(attempt, is_in_doubt_if_sent=True)
        return output.complete(
            replies.Completed(
                end.exit_code, b"", b"", end.timed_out, end.error, end.network, end.notes
            )
        )

    def _exec_piped(
        self, asked: Question, stdin: IO[bytes], on_frame: Callable[[Frame], None]
    ) -> Any:
        """Run a program while a thread sends its input, and return how it ended."""
        errors: list[Exception] = []

        def send_input() -> None:
            """Send the whole input. If it cannot be read, keep the error and hang up."""
            read_available = getattr(stdin, "read1", stdin.read)
            try:
                while chunk := read_available(PIECE_BYTES):
                    socket.send(chunk)
                socket.end()
            except ServerLost:
                pass  # The program may end without reading all of its input.
            except Exception as error:
                errors.append(error)
                socket.close()

        with contextlib.closing(open_socket(self._connection, asked)) as socket:
            threading.Thread(target=send_input, daemon=True).start()
            try:
                return value_of(asked.route, last_payload(socket.frames, on_frame))
            except ServerLost:
                if errors:
                    raise errors[0] from None
                raise

    def write_file(self, name: str, file: requests.SandboxFile, data: bytes | IO[bytes]) -> None:
        """Write a file, and make its folders. Also raises `OSError`. `data` must be seekable."""
        asked = question("sandboxes.write_file", name, request=file)
        source = io.BytesIO(data) if isinstance(data, bytes) else data
        start = source.tell()

        def chunks() -> Iterator[bytes]:
            """Yield the file's content from its start, and report the progress."""
            meter = Meter(self._connection.report, f"sending {file.path}")
            source.seek(start)
            while chunk := source.read(PIECE_BYTES):
                yield chunk
                meter.add(len(chunk))

        def attempt() -> None:
            """Send the file once, and wait for the reply."""
            with self._connection.frames_of(asked, chunks()) as reply:
                last_payload(reply, lambda _: None)

        self._connection.retrying(attempt)

    def read_file(self, name: str, file: requests.SandboxFile) -> bytes:
        """Return the content of a regular file. Also raises `OSError`."""
        content = io.BytesIO()

        def take(frame: Frame) -> None:
            """Add a frame's bytes to the content, which starts anew with each attempt."""
            kind, payload = frame
            if kind == frames.BEGIN:
                content.seek(0)
                content.truncate()
            content.write(payload)

        self._connection.answer(question("sandboxes.read_file", name, request=file), take)
        return content.getvalue()

    def attach(self, name: str, request: requests.AttachTarget) -> Attachment:
        """Start a program or open a connection, beside the line of calls."""
        from fumehood.orchestrator.api.http.web_sockets import SocketAttachment

        asked = question("sandboxes.attach", name, request=bodies.Attach(to=request))
        socket = self._connection.retrying(lambda: open_socket(self._connection, asked))
        kill = functools.partial(self._ask, "sandboxes.kill_attachment", name)
        return SocketAttachment(socket, kill)

    @contextlib.contextmanager
    def keep_open(self, name: str) -> Iterator[None]:
        """Mark a sandbox as in use for a block, and keep it from being parked when it is idle."""
        asked = question("sandboxes.keep_open", name)
        has_begun = threading.Event()
        is_over = threading.Event()
        sockets: list[ServiceSocket] = []

        def hold() -> None:
            """Keep a connection to some server, until the block is over."""
            while not is_over.is_set():
                with contextlib.suppress(Failure, ServerLost):
                    sockets[:] = [open_socket(self._connection, asked)]
                    with contextlib.closing(sockets[0]) as socket:
                        while not is_over.is_set():
                            next(socket.frames)
                            has_begun.set()
                has_begun.set()
                is_over.wait(1)

        thread = threading.Thread(target=hold, name="keep-open", daemon=True)
        thread.start()
        has_begun.wait()
        try:
            yield
        finally:
            is_over.set()
            if thread.is_alive():  # In a forked child it is not, and the parent's mark stays.
                for socket in sockets:
                    socket.close()
