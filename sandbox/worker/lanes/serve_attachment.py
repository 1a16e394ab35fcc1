"""The worker's end of a visit: it carries bytes between a stream and the guest."""

import contextlib
import functools
import json
import queue
import threading
from collections.abc import Callable, Iterator

from fumehood.sandbox.config.options import MIB
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.connections import Connection
from fumehood.sandbox.container.session import FOR_EVER, Session
from fumehood.sandbox.contract import attachments
from fumehood.sandbox.contract.attachments import Ended, Visit, Welcome
from fumehood.sandbox.guest import messages, wire
from fumehood.sandbox.queue.streams import Stream, StreamBroken
from fumehood.sandbox.worker.lanes.workspace import Workspace

_GONE = (StreamBroken, Broken, OSError)


def serve(sandbox: Workspace, name: str, cancel: threading.Event, is_crowded: bool) -> None:
    """Until the visit ends. Setting `cancel` ends it, and kills what it started."""

    def check() -> None:
        if sandbox.is_given_up:
            raise StreamBroken("The lease is over.")

    with (
        contextlib.suppress(*_GONE),
        Stream(sandbox.services.db, name, "worker", check, is_first=False) as stream,
    ):
        visit: Visit = json.loads(stream.receive() or b"")
        session = sandbox.session
        if is_crowded:
            _welcome(
                stream, f"the sandbox has {attachments.MAX_VISITS} processes and connections open"
            )
        elif visit["op"] == "hold":
            sandbox.holds.add(name)
            _welcome(stream)
            stream.receive()
        elif not session:
            stream.send(json.dumps(Welcome(is_open=False, refusal="")).encode())
        elif visit["op"] == "dial":
            _dial(session, stream, visit["port"])
        elif visit["user"] is not None and not sandbox.policy.root:
            _welcome(stream, "only a sandbox with root can act as another user")
        else:
            with sandbox.visited():
                ended = _spawn(session, stream, visit, cancel)
            stream.send(attachments.ENDED + json.dumps(ended).encode())
        stream.end()


def _welcome(stream: Stream, refusal: str = "") -> None:
    stream.send(json.dumps(Welcome(is_open=True, refusal=refusal)).encode())


def _in_thread(*steps: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        with contextlib.suppress(*_GONE):
            for step in steps:
                step()

    (thread := threading.Thread(target=run, name="visit", daemon=True)).start()
    return thread


def _pass_in(stream: Stream, connection: Connection, sizes: queue.SimpleQueue[bytes]) -> None:
    for message in stream:
        if message.startswith(attachments.SIZE):
            sizes.put(message[1:5].ljust(4, b"\0"))
        else:
            with contextlib.suppress(ConnectionError):  # it wants no more, and may still answer
                connection.write(message[1:])
    connection.close()


def _pass_out(stream: Stream, connection: Connection, kind: int, over: threading.Event) -> None:
    """Once the program is `over`, only what is left in its pipe: a child may hold that for ever."""
    left = 2 * MIB
    while left > 0:
        was_over = over.is_set()
        try:
            if not (data := connection.read(0.2)):
                return
        except TimeoutError:
            if was_over:
                return
            continue
        stream.send(bytes([kind]) + data)
        left -= max(len(data), 4096) * was_over


@contextlib.contextmanager
def _connections(session: Session, stream: Stream, count: int) -> Iterator[list[Connection]]:
    made = [session.connections.inward() for _ in range(count)]

    def hang_up() -> None:
        for connection in made:
            session.connections.forget(connection)

    _in_thread(stream.wait_closed, hang_up)
    try:
        yield made
    finally:
        hang_up()


def _dial(session: Session, stream: Stream, port: int) -> None:
    with _connections(session, stream, 2) as (way_in, way_out):
        task = messages.Dial(op="dial", port=port, connections=[way_in.number, way_out.number])
        if session.run(task, FOR_EVER)["error"]:
            _welcome(stream, f"nothing in the sandbox listens on port {port}")
            return
        _welcome(stream)
        _in_thread(lambda: _pass_in(stream, way_in, queue.SimpleQueue()))
        _pass_out(stream, way_out, wire.STDOUT, threading.Event())


def _spawn(
    session: Session, stream: Stream, visit: attachments.Spawn, cancel: threading.Event
) -> Ended:
    sizes: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    over, started = threading.Event(), threading.Event()
    with _connections(session, stream, 2 if visit["terminal"] else 3) as (way_in, *ways_out):
        task = messages.Spawn(
            op="spawn",
            argv=visit["argv"],
            env=visit["env"],
            cwd=visit["cwd"],
            user=visit["user"],
            terminal=visit["terminal"],
            connections=[connection.number for connection in (way_in, *ways_out)],
        )
        _welcome(stream)
        _in_thread(stream.wait_closed, cancel.set)
        _in_thread(started.wait, lambda: _pass_in(stream, way_in, sizes))
        pumps = [
            _in_thread(functools.partial(_pass_out, stream, connection, kind, over))
            for connection, kind in zip(ways_out, (wire.STDOUT, wire.STDERR), strict=False)
        ]
        try:
            end = session.run(task, FOR_EVER, None, iter(sizes.get, b""), cancel, started=started)
            ended = Ended(exit_code=end["exit_code"], lost=end["error"][:300])
        except Broken as error:
            ended = Ended(exit_code=137, lost=f"its container ended, because {error}")
        finally:
            sizes.put(b"")
            over.set()
            started.set()
        for pump in pumps:
            pump.join()
    return ended
