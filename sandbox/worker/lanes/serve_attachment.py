"""The worker's end of an attachment: it carries bytes between a caller's stream and the guest."""

import base64
import contextlib
import functools
import json
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.connections import ChannelConnection
from fumehood.sandbox.container.session import FOR_EVER, Session
from fumehood.sandbox.contract import attachments
from fumehood.sandbox.contract.attachments import (
    AcceptModelRequest,
    DialPort,
    Ended,
    JoinTerminal,
    KeepOpen,
    Opening,
    SaveNow,
    SpawnProgram,
    UseProcess,
    Welcome,
)
from fumehood.sandbox.contract.processes import ProcessNews
from fumehood.sandbox.guest import messages, wire
from fumehood.sandbox.queue.streams import Stream, StreamBroken
from fumehood.sandbox.worker.lanes.workspace import Workspace
from fumehood.tools.result import NeedsRoot

# Each of these means that the caller or the container has gone away.
_DISCONNECTED = (StreamBroken, Broken, OSError)
# After a program has ended, at most this much more of its output is passed on. Each read counts as
# at least the second size, so that a child which writes a trickle cannot keep the attachment open.
_MAX_LEFTOVER_BYTES = 2 * MIB
_MIN_COUNTED_READ_BYTES = 4096
_OUTPUT_POLL_SECONDS = 0.2
# A shell gives this exit status to a process that SIGKILL ended.
_KILLED_STATUS = 137
_MAX_ERROR_CHARACTERS = 300


def serve(sandbox: Workspace, name: str, cancel: threading.Event, is_over_limit: bool) -> None:
    """Serve the attachment whose stream is called `name`, and return when it ends.

    Setting `cancel` ends it, and kills what it started. With `is_over_limit`, it is refused because
    the sandbox has too many attachments.
    """

    def check_lease() -> None:
        """Raise `StreamBroken` if the worker no longer holds the sandbox's lease."""
        if sandbox.is_lease_over:
            raise StreamBroken("The lease is over.")

    with (
        contextlib.suppress(*_DISCONNECTED),
        Stream(sandbox.facilities.db, name, "worker", check_lease, is_first=False) as stream,
    ):
        request = Opening.parse(json.loads(stream.receive() or b"")).request
        session = sandbox.session
        if is_over_limit:
            _send_welcome(
                stream,
                f"the sandbox has {attachments.MAX_ATTACHMENTS} processes and connections open",
            )
        elif isinstance(request, KeepOpen):
            sandbox.keep_open_attachments.add(name)
            _send_welcome(stream)
            # This waits until the caller ends the stream.
            stream.receive()
        elif isinstance(request, SaveNow):
            _send_welcome(stream)
            sandbox.side_saves.request_and_wait()
        elif not session or sandbox.awaits_services:
            stream.send(json.dumps(Welcome(is_open=False).model_dump()).encode())
        elif isinstance(request, DialPort):
            _forward_connection(session, stream, request.port, cancel)
        elif isinstance(request, AcceptModelRequest):
            _accept_model_request(session, stream, cancel)
        elif isinstance(request, JoinTerminal):
            _join_terminal(session, stream, request, cancel)
        elif isinstance(request, UseProcess):
            _send_welcome(stream)
            _use_kept_process(session, stream, request, cancel, stream.send)
        elif refusal := _refusal_of(sandbox, request):
            _send_welcome(stream, refusal)
        else:
            with sandbox.side_saves.tracking_attached_process():
                ended = _run_program(session, stream, request, cancel)
            stream.send(attachments.ENDED + json.dumps(ended.model_dump()).encode())
        stream.end()


def _refusal_of(sandbox: Workspace, program: SpawnProgram) -> str:
    """Return why a sandbox's policy does not allow a program, or "" if it does."""
    try:
        sandbox.policy.check_may_act_as(program.user)
    except NeedsRoot as error:
        return str(error)
    return ""


def _send_welcome(stream: Stream, refusal: str = "") -> None:
    """Tell the caller that its attachment has begun, or give the `refusal` that says why not."""
    stream.send(json.dumps(Welcome(is_open=True, refusal=refusal).model_dump()).encode())


def _start_thread(*steps: Callable[[], object]) -> threading.Thread:
    """Start and return a thread that calls `steps` in order, and ends quietly on a disconnect."""

    def run_steps() -> None:
        """Call each step in turn, and stop if the caller or the container has gone away."""
        with contextlib.suppress(*_DISCONNECTED):
            for step in steps:
                step()

    thread = threading.Thread(target=run_steps, name="attachment", daemon=True)
    thread.start()
    return thread


def _forward_input(
    stream: Stream, connection: ChannelConnection, terminal_sizes: queue.SimpleQueue[bytes]
) -> None:
    """Copy the caller's input from `stream` to the guest's `connection`, and close it at the end.

    A message that resizes the terminal goes to `terminal_sizes` instead, as rows and columns.
    """
    for message in stream:
        if message.startswith(attachments.SIZE):
            terminal_sizes.put(_size_in(message))
        else:
            # A program that wants no more input may still answer.
            with contextlib.suppress(ConnectionError):
                connection.write(message[1:])
    connection.close()


def _forward_output(
    stream: Stream, connection: ChannelConnection, kind: int, program_ended: threading.Event
) -> None:
    """Copy output from the guest's `connection` to the caller, as the `kind` STDOUT or STDERR.

    Once `program_ended` is set, only what is left in the pipe is copied, since a child of the
    program may keep the pipe open for ever.
    """
    leftover_room = _MAX_LEFTOVER_BYTES
    while leftover_room > 0:
        had_ended = program_ended.is_set()
        try:
            data = connection.read(_OUTPUT_POLL_SECONDS)
        except TimeoutError:
            if had_ended:
                return
            continue
        if not data:
            return
        stream.send(bytes([kind]) + data)
        if had_ended:
            leftover_room -= max(len(data), _MIN_COUNTED_READ_BYTES)


@contextlib.contextmanager
def _guest_connections(
    session: Session, stream: Stream, count: int
) -> Iterator[list[ChannelConnection]]:
    """Yield `count` new connections to the guest, which end with the block or with `stream`."""
    connections = [session.connections.open_inward() for _ in range(count)]

    def hang_up() -> None:
        """End all of the attachment's connections to the guest."""
        for connection in connections:
            session.connections.forget(connection)

    _start_thread(stream.wait_closed, hang_up)
    try:
        yield connections
    finally:
        hang_up()


def _forward_connection(
    session: Session, stream: Stream, port: int, cancel: threading.Event
) -> None:
    """Connect to a port in the sandbox, and carry bytes between it and the caller until it closes.

    The caller gets a refusal if nothing listens there, or the server never accepts.
    """
    with _guest_connections(session, stream, 2) as (to_port, from_port):
        numbers = [to_port.number, from_port.number]
        task = messages.DialTask(op="dial", port=port, connections=numbers)
        _start_thread(stream.wait_closed, cancel.set)
        error = session.run(task, FOR_EVER, cancel=cancel)["error"]
        if error == "busy":
            _send_welcome(stream, f"the server on port {port} is too busy to accept a connection")
            return
        if error:
            _send_welcome(stream, f"nothing in the sandbox listens on port {port}")
            return
        _send_welcome(stream)
        _start_thread(lambda: _forward_input(stream, to_port, queue.SimpleQueue()))
        _forward_output(stream, from_port, wire.STDOUT, threading.Event())


def _accept_model_request(session: Session, stream: Stream, cancel: threading.Event) -> None:
    """Wait for a connection to the model port, and carry bytes between it and the caller."""
    _send_welcome(stream)
    _start_thread(stream.wait_closed, cancel.set)
    waiting = session.model_connections
    if not waiting.wait_for_one(lambda: cancel.is_set() or bool(session.broken)):
        return
    stream.send(attachments.CONNECTION_WAITS)
    stream.receive()
    with waiting.accepted() as connection:
        if connection:
            _start_thread(stream.wait_closed, connection.mark_closed)
            _start_thread(lambda: _forward_input(stream, connection, queue.SimpleQueue()))
            _forward_output(stream, connection, wire.STDOUT, threading.Event())


def _join_terminal(
    session: Session, stream: Stream, request: JoinTerminal, cancel: threading.Event
) -> None:
    """Carry keys and output between the caller and the agent's terminal, until either ends."""
    ended = Ended(exit_code=_KILLED_STATUS)

    def act(**fields: Any) -> ProcessNews:
        """Do something to the agent's process, and return the guest's answer."""
        answers: list[bytes] = []
        task = UseProcess(tag=attachments.AGENT_TAG, **fields).model_dump()
        session.run(
            cast(messages.UseKept, task), FOR_EVER, {wire.ANSWER: answers.append}, None, cancel
        )
        return _news_in(answers[0] if answers else b"{}")

    def forward_keys() -> None:
        """Pass each of the caller's messages to the terminal."""
        for message in stream:
            if message.startswith(attachments.SIZE):
                act(terminal=attachments.ROWS_AND_COLUMNS.unpack(_size_in(message)))
            else:
                act(input=base64.b64encode(message[1:]).decode())

    def pass_output(answer: bytes) -> None:
        """Send the caller the output in one of the guest's answers, and keep any exit code."""
        news = _news_in(answer)
        for _, data in news.decoded_output():
            stream.send(bytes([wire.STDOUT]) + data)
        if news.exit_code is not None:
            ended.exit_code = news.exit_code

    found = act(terminal=request.terminal)
    if found.refusal:
        _send_welcome(stream, attachments.NO_AGENT)
        return
    _send_welcome(stream)
    _start_thread(forward_keys)
    following = UseProcess(pid=found.pid, follows=True, offset=0)
    _use_kept_process(session, stream, following, cancel, pass_output)
    stream.send(attachments.ENDED + json.dumps(ended.model_dump()).encode())


def _news_in(answer: bytes) -> ProcessNews:
    """Return what a guest has answered about a kept process. Raises `Broken` if it is malformed."""
    try:
        return ProcessNews.model_validate_json(answer)
    except ValueError:
        raise Broken("it sent a malformed answer") from None


def _size_in(message: bytes) -> bytes:
    """Return the packed rows and columns in a caller's message, cut or filled to their length."""
    size_bytes = attachments.ROWS_AND_COLUMNS.size
    return message[1:][:size_bytes].ljust(size_bytes, b"\0")


def _use_kept_process(
    session: Session,
    stream: Stream,
    request: UseProcess,
    cancel: threading.Event,
    pass_on: Callable[[bytes], None],
) -> None:
    """Pass a request about a kept process to the guest, and each of its answers to `pass_on`.

    The guest is asked for the next answer only once the last has been sent.
    """
    # A guest that sends more than it was asked for fills this, which ends its session.
    answers: queue.Queue[bytes] = queue.Queue(2)
    is_sending = threading.Lock()

    def pass_on_answer() -> None:
        """Send the caller the answer that waits, if one does."""
        with is_sending, contextlib.suppress(queue.Empty, *_DISCONNECTED):
            pass_on(answers.get_nowait())

    def go_aheads() -> Iterator[bytes]:
        """Each time that the guest asks, pass on its answer, and yield an input to say so."""
        while True:
            pass_on_answer()
            yield b"go"

    _start_thread(stream.wait_closed, cancel.set)
    task = cast(messages.UseKept, request.model_dump())
    sinks = {wire.ANSWER: answers.put_nowait}
    with contextlib.suppress(queue.Full):
        session.run(task, FOR_EVER, sinks, go_aheads() if request.follows else None, cancel)
        pass_on_answer()


def _run_program(
    session: Session, stream: Stream, program: SpawnProgram, cancel: threading.Event
) -> Ended:
    """Run a program in the sandbox with its input and output on `stream`, and return how it ended.

    The program is killed if `cancel` is set, or if the caller hangs up.
    """
    terminal_sizes: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    program_started = threading.Event()
    program_ended = threading.Event()
    # A terminal carries stdout and stderr together.
    output_kinds = [wire.STDOUT] if program.terminal else [wire.STDOUT, wire.STDERR]
    with _guest_connections(session, stream, 1 + len(output_kinds)) as connections:
        stdin, *outputs = connections
        task = messages.SpawnTask(
            op="spawn",
            argv=program.argv,
            env=program.env,
            cwd=program.cwd,
            user=program.user,
            terminal=program.terminal,
            connections=[connection.number for connection in connections],
        )
        _send_welcome(stream)
        _start_thread(stream.wait_closed, cancel.set)
        _start_thread(program_started.wait, lambda: _forward_input(stream, stdin, terminal_sizes))
        output_threads = [
            _start_thread(functools.partial(_forward_output, stream, output, kind, program_ended))
            for output, kind in zip(outputs, output_kinds, strict=True)
        ]
        # The task's own input carries the terminal's new sizes, until b"" ends it.
        resizes = iter(terminal_sizes.get, b"")
        try:
            end = session.run(task, FOR_EVER, stdin=resizes, cancel=cancel, started=program_started)
            ended = Ended(exit_code=end["exit_code"], lost=end["error"][:_MAX_ERROR_CHARACTERS])
        except Broken as error:
            ended = Ended(exit_code=_KILLED_STATUS, lost=f"its container ended, because {error}")
        finally:
            terminal_sizes.put(b"")
            program_ended.set()
            program_started.set()
        for thread in output_threads:
            thread.join()
    return ended
