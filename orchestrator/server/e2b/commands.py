"""E2B's commands and terminals: the service process.Process, over kept processes."""

import base64
import binascii
import contextlib
import functools
from collections.abc import Iterator
from typing import Annotated, Literal

import pydantic

from fumehood.orchestrator.api.http import frames
from fumehood.orchestrator.api.http.wire_errors import TooLarge
from fumehood.orchestrator.api.requests import TerminalSize
from fumehood.orchestrator.server.e2b import e2b_doors
from fumehood.orchestrator.server.e2b.e2b_doors import E2bBody, E2bJob, Inside, stream_message
from fumehood.orchestrator.server.e2b.refusals import TimedOut, WrongState
from fumehood.orchestrator.server.visit import MAX_FILE_BYTES, MAX_JSON_BYTES, Visit, parse_object
from fumehood.sandbox.config.models import parsed_by
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.attachments import UseProcess
from fumehood.sandbox.contract.processes import ProcessNews
from fumehood.sandbox.contract.variables import parse_variables
from fumehood.tools.result import Failure, InvalidInput, Json, Missing

KEEP_ALIVE: Json = {"event": {"keepalive": {}}}
_SIGNALS = {"SIGNAL_SIGKILL": 9, "SIGNAL_SIGTERM": 15}
# A user's tag gets this start, so that it can never name a kernel or a watcher.
_USERS_TAG = "command "
_EXIT_KILLED = 137
_INPUT_BYTES = MIB


class _Config(E2bBody):
    """A program to start."""

    cmd: Annotated[str, pydantic.StringConstraints(min_length=1)]
    args: list[str] = pydantic.Field(default_factory=list)
    envs: Annotated[dict[str, str], parsed_by(parse_variables)] = pydantic.Field(
        default_factory=dict
    )
    cwd: str | None = None


class _Terminal(E2bBody):
    """A terminal, whose size has "rows" and "cols"."""

    size: dict[str, int] = pydantic.Field(default_factory=dict)

    @property
    def rows_and_columns(self) -> tuple[int, int]:
        """Return the terminal's size. Raises `InvalidInput` if that is out of bounds."""
        given = {"rows": self.size.get("rows", 24), "columns": self.size.get("cols", 80)}
        size = TerminalSize.parse(given)
        return size.rows, size.columns


class _Start(E2bBody):
    """A request to start a program."""

    process: _Config
    pty: _Terminal | None = None
    tag: str = ""
    stdin: bool = True


class _Selector(E2bBody):
    """The pid or the tag of a process."""

    pid: int = 0
    tag: str = ""


class _AboutProcess(E2bBody):
    """A request that names a process, with what is to be done to it."""

    process: _Selector = pydantic.Field(default_factory=_Selector)
    pty: _Terminal | None = None
    input: dict[Literal["stdin", "pty"], str] = pydantic.Field(default_factory=dict)
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM"] = "SIGNAL_SIGKILL"

    def use(self) -> UseProcess:
        """Return a request that finds the process, and does nothing to it."""
        return UseProcess(pid=self.process.pid, tag=_USERS_TAG + self.process.tag)


def inside_of(job: E2bJob) -> Inside:
    """Return the inside of a job's sandbox, for the user in its Basic authorization, if any."""
    scheme, _, credentials = job.visit.connection.headers.get("Authorization", "").partition(" ")
    user = _from_base64(credentials).partition(b":")[0] if scheme.lower() == "basic" else b""
    return Inside(job, user.decode(errors="replace"))


def _from_base64(text: str) -> bytes:
    """Return the bytes in either alphabet of base64. Raises `InvalidInput`."""
    try:
        return base64.urlsafe_b64decode(text + "==")
    except (binascii.Error, ValueError):
        raise InvalidInput("some bytes are not in base64") from None


def _events_of(news: ProcessNews) -> bytes:
    """Return the frames for a process's output, and for its end if it has ended."""
    if news.has_gap:
        raise Failure("Some output was dropped before it could be followed.", "tool_failed")
    events: list[Json] = [{"data": {stream: text}} for stream, text in news.output]
    if news.exit_code == _EXIT_KILLED:
        status = "signal: killed"
        events.append({"end": {"exitCode": -1, "status": status, "error": status}})
    elif news.exit_code is not None:
        status = f"exit status {news.exit_code}"
        end = {"exitCode": news.exit_code, "exited": True, "status": status}
        events.append({"end": end | {"error": status} if news.exit_code else end})
    return b"".join(stream_message({"event": event}) for event in events)


def _started(pid: int) -> bytes:
    """Return the frame that begins a process's stream."""
    return stream_message({"event": {"start": {"pid": pid}}})


def _send_until_end(inside: Inside, answers: Iterator[ProcessNews]) -> bytes:
    """Send a process's output. Return the frames of its end, once its files have been saved."""
    for news in answers:
        if news.exit_code is not None:
            break
        inside.job.exchange.send(_events_of(news))
    inside.job.visit.backend.sandboxes.save(inside.id)
    if news.timed_out:
        raise TimedOut
    return _events_of(news)


def start(job: E2bJob) -> bytes:
    """Start a program, and stream its output. It is killed once the client's timeout is over."""
    inside = inside_of(job)
    asked = _Start.parse(job.fields)
    config = asked.process
    argv = [config.cmd, *config.args]
    if any("\0" in argument for argument in argv):
        raise InvalidInput("a command cannot hold a NUL character")
    request = protocol.StartProcess(
        argv=argv,
        env=config.envs,
        cwd=inside.path(config.cwd or ""),
        user=inside.user,
        terminal=asked.pty.rows_and_columns if asked.pty else None,
        keeps_input=asked.stdin,
        tag=_USERS_TAG + asked.tag if asked.tag else "",
        description={"config": config.model_dump(exclude_none=True)},
        lifetime=e2b_doors.timeout_of(job.visit),
        label=f"run {' '.join(argv[-1:] if '-c' in argv else argv)[:60]}",
    )
    first = inside.processes.start(request, job.stop)
    if first.refusal:
        raise WrongState(f"the process {first.pid} has that tag already")
    opening = _started(first.pid) + _events_of(first)
    if first.exit_code is not None:
        return opening
    rest = UseProcess(pid=first.pid, follows=True, offset=first.offset)
    with inside.processes.using(rest, job.stop) as answers:
        job.exchange.send(opening)
        return _send_until_end(inside, answers)


def connect(job: E2bJob) -> bytes:
    """Stream what a running program prints from now on."""
    inside = inside_of(job)
    request = _AboutProcess.parse(job.fields).use().replace(follows=True)
    with inside.processes.using(request, job.stop) as answers:
        first = next(answers)
        if first.exit_code is not None:
            raise Missing("there is no such process")
        job.exchange.send(_started(first.pid) + _events_of(first))
        return _send_until_end(inside, answers)


def list_running(job: E2bJob) -> Json:
    """List the commands and terminals that are running."""
    running = inside_of(job).processes.ask(UseProcess(lists=True), job.stop).running
    processes = []
    for pid, tag, description in running:
        if "config" in description:
            named = {"tag": tag.removeprefix(_USERS_TAG)} if tag else {}
            processes.append({"pid": pid, "config": description["config"], **named})
    return {"processes": processes}


def _act(job: E2bJob, asked: _AboutProcess, **changes: object) -> Json:
    """Do something to the process that a request names, and return an empty reply."""
    inside_of(job).processes.ask(asked.use().replace(**changes), job.stop)
    return {}


def resize(job: E2bJob) -> Json:
    """Give a terminal another size."""
    asked = _AboutProcess.parse(job.fields)
    return _act(job, asked, terminal=asked.pty.rows_and_columns if asked.pty else None)


def send_input(job: E2bJob) -> Json:
    """Write to a program's input, and return once it has taken that."""
    asked = _AboutProcess.parse(job.fields)
    data = b"".join(map(_from_base64, asked.input.values()))
    for offset in range(0, len(data) or 1, _INPUT_BYTES):
        _act(job, asked, input=base64.b64encode(data[offset : offset + _INPUT_BYTES]).decode())
    return {}


def send_signal(job: E2bJob) -> Json:
    """Send a signal to a program and to those in its group."""
    asked = _AboutProcess.parse(job.fields)
    return _act(job, asked, signal=_SIGNALS[asked.signal])


def close_stdin(job: E2bJob) -> Json:
    """Close a program's input."""
    return _act(job, _AboutProcess.parse(job.fields), closes_input=True)


class InputStreamDoor(e2b_doors.StreamDoor):
    """The method StreamInput, whose request is a stream that names a process and then has input."""

    async def handle(self, visit: Visit) -> None:
        """Pass each message's input to the process as it arrives."""
        splitter = frames.FrameSplitter()
        exchange = visit.exchange()
        selector: Json = {}
        async for piece in visit.body_pieces(MAX_FILE_BYTES, is_in_memory=False):
            if len(splitter.rest) > MAX_JSON_BYTES:
                raise TooLarge("a message is over the limit of 48 MiB")
            for _, payload in splitter.feed(piece):
                message = parse_object(payload)
                with contextlib.suppress(TypeError):
                    selector |= message.get("start", {})
                if "keepalive" not in message and isinstance(data := message.get("data", {}), dict):
                    job = E2bJob(visit, exchange, selector | data)
                    await visit.result_of(functools.partial(self.carry_out, job))
        await self.end_stream(visit, {}, stream_message({}))
