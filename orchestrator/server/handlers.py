"""What the server does for each route whose work is not simply a method of the service.

Every function here runs in a request's own thread.
"""

import base64
import binascii
import contextlib
import dataclasses
import functools
import io
import operator
import os
import threading
from collections.abc import Callable, Iterable
from typing import IO, Any

from fumehood.orchestrator.api import accounts, replies, requests
from fumehood.orchestrator.api.captured_output import CapturedOutput
from fumehood.orchestrator.api.http import bodies, frames
from fumehood.orchestrator.api.http.wire_errors import TooLarge
from fumehood.orchestrator.server.entrance import require_scope
from fumehood.orchestrator.server.exchange import ClientGone, Exchange
from fumehood.orchestrator.server.visit import Visit
from fumehood.orchestrator.service.leftovers import SessionLeftovers
from fumehood.orchestrator.service.service import Service
from fumehood.sandbox.config.values import MIB, quoted
from fumehood.sandbox.contract.pieces import PIECE_BYTES
from fumehood.tools.result import Failure, InvalidInput, Missing, Result

# A reply of JSON has at most this much of a program's stdout, and of its stderr.
_MAX_OUTPUT_IN_JSON = 16 * MIB


@dataclasses.dataclass
class Job:
    """A request whose fields have been read, and all that its handler may use."""

    visit: Visit
    service: Service
    session: SessionLeftovers
    exchange: Exchange
    # The client is to renew its session after this many seconds.
    renew_seconds: float
    # If true, the client takes a reply in frames.
    has_frames: bool
    # This turns an Idempotency-Key into the start of the key of its call.
    key_start: Callable[[str], str]
    # This stands for the request's own Idempotency-Key and its content. It is empty without one.
    key: str
    # This is the body of a request or a reply that is not JSON.
    content: IO[bytes] = dataclasses.field(default_factory=io.BytesIO)
    # On a WebSocket, this returns the client's next message, or None after its last.
    receive: Callable[[], bytes | None] = lambda: None
    # If true, an earlier try of the request lost its server.
    is_retry: bool = False

    def send(self, kind: int, payload: bytes = b"") -> None:
        """Send the client a frame. Raises `ClientGone`."""
        self.exchange.send(frames.pack(kind, payload))


HANDLERS: dict[str, Callable[..., Any]] = {}


def handler_of(action: str) -> Callable[..., Any]:
    """Return the function for an action. It takes a `Job`, the path's names, and the request."""
    method = operator.attrgetter(action)
    return HANDLERS.get(action) or (lambda job, *arguments: method(job.service)(*arguments))


def _handles(*actions: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that makes a function the handler of some actions."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        """Add the function to `HANDLERS`, and return it."""
        HANDLERS.update(dict.fromkeys(actions, function))
        return function

    return register


@_handles("sandboxes.call_tool")
def _call_tool(job: Job, name: str, request: bodies.WatchedToolCall) -> Result:
    """Run a tool, and send samples of its output to a client that watches."""
    if request.approved:
        require_scope(job.visit, "approve")

    def show(stream: int, offset: int, data: bytes) -> None:
        """Send a sample, unless the client has gone."""
        job.exchange.offer(frames.pack_output(stream, offset, data))

    on_output = show if request.live and job.has_frames else None
    return job.service.sandboxes.run_tool(name, request, on_output, job.exchange.stop)


@_handles("sandboxes.exec")
def _exec(job: Job, name: str, request: bodies.ProgramWithInput) -> bodies.ProgramEnd:
    """Run a program whose input is in the request."""
    try:
        stdin = base64.b64decode(request.stdin) if request.base64 else request.stdin.encode()
    except (binascii.Error, ValueError) as error:
        raise InvalidInput(f"stdin cannot be decoded: {error}") from None
    return _run_program(job, name, request, stdin)


class _ReceivedInput(io.RawIOBase):
    """The messages of a WebSocket, as a file that cannot seek."""

    def __init__(self, receive: Callable[[], bytes | None]) -> None:
        self._messages = filter(None, iter(receive, None))
        self._current = io.BytesIO()

    def read(self, size: int = -1) -> bytes:
        """Return up to `size` bytes of one message, or b"" after the last."""
        if not (data := self._current.read(size)):
            self._current = io.BytesIO(next(self._messages, b""))
            data = self._current.read(size)
        return data


@_handles("sandboxes.exec_piped")
def _exec_piped(job: Job, name: str, request: bodies.ProgramWithInput) -> bodies.ProgramEnd:
    """Run a program whose input the client streams."""
    stdin: Any = _ReceivedInput(job.receive)
    return _run_program(job, name, request, stdin)


def _run_program(
    job: Job, name: str, request: bodies.ProgramWithInput, stdin: bytes | IO[bytes]
) -> bodies.ProgramEnd:
    """Run a program, and send its output in frames if the client takes those."""
    captured = CapturedOutput(request.capture and not job.has_frames, None)

    def pass_on(stream: int, offset: int, data: bytes) -> None:
        """Send some output, or else keep it for the reply."""
        if job.has_frames:
            job.exchange.offer(frames.pack_output(stream, offset, data))
        elif request.capture and offset + len(data) > _MAX_OUTPUT_IN_JSON:
            raise TooLarge("The output is over the limit of 16 MiB. Write it to a file.")
        captured.add(stream, offset, data)

    is_live = request.live and job.has_frames
    sandboxes = job.service.sandboxes
    ending = sandboxes.run_program(name, request, stdin, pass_on, job.exchange.stop, is_live)
    fields = vars(captured.complete(ending)).copy()
    for stream in ("stdout", "stderr"):
        data = base64.b64encode(fields[stream]) if request.base64 else fields[stream]
        fields[stream] = data.decode(errors="replace")
    return bodies.ProgramEnd(**fields)


@_handles("sandboxes.cancel")
def _cancel(job: Job, name: str, request: bodies.CancelCall) -> int:
    """Kill the call that was started with a key."""
    return job.service.sandboxes.cancel_keyed(name, job.key_start(request.key))


@_handles("sandboxes.find")
def _find_sandbox(job: Job, name: str) -> replies.SandboxInfo:
    """Describe a sandbox. Raises `Missing` if there is none."""
    if found := job.service.sandboxes.find(name):
        return found
    raise Missing(f"there is no sandbox {quoted(name)}")


@_handles("sandboxes.park")
def _park(job: Job, name: str, request: bodies.ParkSandbox) -> list[str]:
    """Take a last checkpoint, and end the container."""
    return job.service.sandboxes.park(name, request.unless_attached)


@_handles("sandboxes.load_tools")
def _load_tools(job: Job, name: str, request: bodies.LoadTools) -> object:
    """Have a sandbox describe a choice of tools."""
    return job.service.sandboxes.load_tools(name, request.choice)


@_handles("sandboxes.set_up")
def _set_up(job: Job, request: requests.SetUp) -> str:
    """Run the stale steps of a set-up, for as long as the client waits."""
    return job.service.sandboxes.set_up(request, job.exchange.stop)


@_handles("sandboxes.take_setup")
def _take_setup(job: Job, name: str, request: bodies.TakeSetupFrom) -> list[str]:
    """Give a sandbox a newer set-up's result."""
    return job.service.sandboxes.take_setup(name, request.source)


@_handles("sandboxes.write_file")
def _write_file(job: Job, name: str, file: requests.SandboxFile) -> None:
    """Write the request's body to a file."""
    job.service.sandboxes.write_file(name, file, small_or_file(job.content))


def small_or_file(file: IO[bytes]) -> bytes | IO[bytes]:
    """Return a file's bytes if they are few enough to travel in a call, or else the file."""
    start = file.read(PIECE_BYTES)
    file.seek(0)
    return start if len(start) < PIECE_BYTES else file


def chunks_of(file: IO[bytes]) -> Iterable[bytes]:
    """Return the content of a seekable file from its start, in pieces."""
    file.seek(0)
    return iter(functools.partial(file.read, PIECE_BYTES), b"")


@_handles("sandboxes.read_file")
def _read_file(job: Job, name: str, file: requests.SandboxFile) -> None:
    """Send a file's bytes, once they have all arrived here, so that none is sent twice."""
    job.service.sandboxes.read_file_into(name, file, job.content)
    if job.has_frames:
        _send_stream(job, chunks_of(job.content))
    else:
        for chunk in chunks_of(job.content):
            job.exchange.send(chunk)


def _send_stream(job: Job, pieces: Iterable[bytes]) -> list[bool]:
    """Send one attempt's bytes in frames. Return a list that is empty if there were none."""
    job.send(frames.BEGIN)
    has_bytes = False
    for piece in pieces:
        has_bytes |= bool(piece)
        job.send(frames.DATA, piece)
    job.send(frames.END)
    return [True] if has_bytes else []


def _relay(job: Job, stream: Any) -> None:
    """Carry messages both ways between the client and a worker, until the worker's last."""

    def to_worker() -> None:
        """Pass on the client's messages and their end. Hang up once the client has."""
        with contextlib.suppress(Failure, ClientGone):
            for message in iter(job.receive, None):
                stream.send(message)
            stream.end()

    def hang_up_with_client() -> None:
        """Close the stream once nobody waits for it."""
        job.exchange.abandoned.wait()
        stream.close()

    for work in (to_worker, hang_up_with_client):
        threading.Thread(target=work, daemon=True).start()
    for message in stream:
        job.send(frames.DATA, message)


@_handles("sandboxes.attach")
def _attach(job: Job, name: str, request: bodies.Attach) -> None:
    """Start a program or connect to a port, send the attachment's name, and relay its stream."""
    with job.service.sandboxes.attach(name, request.to) as attachment:
        job.send(frames.BEGIN, b'"%s"' % attachment.name.encode())
        _relay(job, attachment)


@_handles("sandboxes.keep_open")
def _keep_open(job: Job, name: str) -> None:
    """Keep a sandbox open until the client hangs up."""
    _find_sandbox(job, name)
    with job.service.sandboxes.keep_open(name):
        job.send(frames.BEGIN)
        job.exchange.abandoned.wait()


@_handles("files.upload")
def _upload(job: Job, name: str, request: requests.Upload) -> str | None:
    """Relay an upload to a worker. If that worker is lost, the client is made to start over."""
    has_begun = False

    def talk(stream: Any) -> None:
        """Tell the client to begin, pass on its messages, and pass back the worker's answers."""
        nonlocal has_begun
        if has_begun or job.exchange.abandoned.is_set():
            raise ClientGone
        has_begun = True
        job.send(frames.BEGIN)
        _relay(job, stream)

    return job.service.files.upload_by(name, request, talk)


@_handles("files.list_changes")
def _list_changes(job: Job, name: str, request: bodies.ListChangedFiles) -> bodies.ChangedFiles:
    """List how a workspace differs from what went in."""
    changes, sources = job.service.files.list_changes(name, request.view, _paths(request.folders))
    return bodies.ChangedFiles(changes=changes, sources=sources)


def _paths(names: list[str]) -> list[bytes]:
    """Return paths as bytes. Raises `InvalidInput` for text that stands for no bytes."""
    try:
        return list(map(os.fsencode, names))
    except UnicodeError:
        raise InvalidInput("a path holds a lone surrogate, which is not text") from None


@_handles("files.read")
def _read(job: Job, name: str, request: bodies.ReadStoredFiles) -> object:
    """Send stored files as a file stream, and return the inputs' sources."""
    send = functools.partial(_send_stream, job)
    paths = _paths(request.paths)
    return job.service.files.read(name, request.view, paths, send, request.with_content)[1]


@_handles("files.export")
def _export(job: Job, name: str, request: bodies.ExportPath) -> object:
    """Send a path and all below it as a file stream, and return the inputs' sources."""
    _paths([request.path])
    send = functools.partial(_send_stream, job)
    return job.service.files.export(name, request.checkpoint, request.path, send)[1]


@_handles("files.applied")
def _applied(job: Job, name: str, request: bodies.AppliedTarget) -> object:
    """Return the record of what a target has been given."""
    return job.service.files.applied(name, request.target)


@_handles("files.set_applied")
def _set_applied(job: Job, name: str, request: bodies.AppliedRecord) -> None:
    """Replace the record of what a target has been given."""
    job.service.files.set_applied(name, request.target, request.record)


@_handles("runs.create")
def _create_run(job: Job, request: requests.NewRun) -> replies.Started:
    """Start a run, or take up the one that has its id if that was cut short."""
    runs = job.service.runs
    if run := runs.reserve(request):
        return runs.start(run, requests.RunInputs())
    again = requests.ResumeRun(only_if_cut_short=True, expected_task=request.task)
    return runs.resume(request.id or "", again.replace(driving=request.driving))


@_handles("runs.start")
def _start_run(job: Job, run: str, request: requests.RunInputs) -> replies.Started:
    """Start a reserved run. If a lost server had begun to, see to it that the run goes on."""
    runs = job.service.runs
    if not (job.is_retry and runs.find(run)):
        return runs.start(run, request)
    runs.resume(run, requests.ResumeRun(only_if_cut_short=True))
    return replies.Started(run, first_new_event=1)


@_handles("runs.find")
def _find_run(job: Job, run: str) -> replies.RunInfo:
    """Describe a run. Raises `Missing` if there is none."""
    if found := job.service.runs.find(run):
        return found
    raise Missing(f"there is no run {quoted(run)}")


@_handles("runs.describe")
def _describe_run(job: Job, run: str, request: bodies.TurnQuery) -> replies.RunDetails:
    """Say what a run's journal adds up to."""
    return job.service.runs.describe(run, request.turn)


@_handles("remove_unused")
def _remove_unused(job: Job, request: requests.RemovalFilter) -> replies.Removed:
    """Delete what matches a filter. Only an administrator's may match what others have made."""
    if request.all_users:
        require_scope(job.visit, "admin")
    return job.service.remove_unused(request)


@_handles("accounts.add_token")
def _add_token(job: Job, request: accounts.NewToken) -> accounts.MadeToken:
    """Make a token, and record in its tenant's audit log whose it is."""
    made = job.service.accounts.add_token(request)
    maker = job.visit.token.info
    job.visit.backend.for_tenant(made.tenant).audit.add(
        user=maker.user,
        token=maker.id,
        action="accounts.token_made",
        target=f"{made.id} for {made.user}: {','.join(made.scopes)}",
    )
    return made


@_handles("identity")
def _identity(job: Job) -> bodies.Identity:
    """Say whose the token is."""
    info = job.visit.token.info
    return bodies.Identity(user=info.user, tenant=info.tenant, scopes=info.scopes)


@_handles("session.renew")
def _renew_session(job: Job) -> bodies.SessionTerms:
    """Record that the client is there, and say when it is to be heard from next."""
    job.session.renew()
    return bodies.SessionTerms(renew_seconds=job.renew_seconds)


HANDLERS |= {
    "session.end": lambda job: job.session.remove_all(),
    "runs.cancel": lambda job, run: job.service.runs.stop(run, "cancel"),
    "runs.interrupt": lambda job, run: job.service.runs.stop(run, "interrupt"),
    "memory_notes": lambda job, request: job.service.memory_notes(request.name),
    "clear_memory": lambda job, request: job.service.clear_memory(request.name),
    "status": lambda job, request: job.service.status(request.examine_redis),
}
