"""A conversation with one guest: tasks go in, and their frames come back to whoever asked."""

import itertools
import json
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast, get_args, get_origin, get_type_hints

from fumehood.sandbox.container.channel import Broken, Channel
from fumehood.sandbox.container.connections import Connections, Serve
from fumehood.sandbox.guest import wire
from fumehood.sandbox.guest.messages import GuestTask, TaskEnd

Sink = Callable[[bytes], None]

GRACE_SECONDS = 3.0  # after the guest's own deadline
_END_TYPES = get_type_hints(TaskEnd)


class Overdue(Broken):
    """The guest missed a deadline."""


def _has_type(value: Any, kind: Any) -> bool:
    origin = get_origin(kind) or kind
    if type(value) is not origin:
        return False
    return origin is not list or all(_has_type(item, get_args(kind)[0]) for item in value)


def parse_end(payload: bytes) -> TaskEnd:
    """A task's end, with every key present. Raises `Broken` for anything else."""
    try:
        given = json.loads(payload)
        if all(_has_type(value, _END_TYPES[name]) for name, value in given.items()):
            return cast(TaskEnd, _ZEROS | given)
    except (ValueError, KeyError, AttributeError, RecursionError):
        pass
    raise Broken("it sent a malformed frame")


_ZEROS = {name: (get_origin(kind) or kind)() for name, kind in _END_TYPES.items()}


class _Listener:
    def __init__(self, sinks: Mapping[int, Sink], serve: Serve | None) -> None:
        self.sinks, self.serve = sinks, serve
        self.events: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        self.sink_error: Exception | None = None


class Session:
    """Sinks run on the reading thread. So a slow one holds the guest back, and nothing piles up."""

    def __init__(self, channel: Channel, max_connections: int) -> None:
        self.channel = channel
        self.broken: Broken | None = None
        self.latest = parse_end(b"{}")  # the end of the last task, which tells the guest's state
        self.serve: Serve | None = None  # for connections to the shared proxy port
        self._connections = Connections(channel, self._server_for, max_connections)
        self._listeners: dict[int, _Listener] = {}
        self._numbers = itertools.count(1)
        self._sinking_since = math.inf
        threading.Thread(target=self._read, name="channel", daemon=True).start()

    def run(
        self,
        task: GuestTask,
        timeout: float,
        sinks: Mapping[int, Sink] | None = None,
        stdin: Iterable[bytes] | None = None,
        cancel: threading.Event | None = None,
        serve: Serve | None = None,
    ) -> TaskEnd:
        """Run a task to its end. `serve` takes the connections to a port of its own.

        If this raises, the guest may be mid-task, so the session is over.
        """
        number, listener = next(self._numbers), _Listener(sinks or {}, serve)
        self._listeners[number] = listener
        message = {**task, "timeout": timeout, "stdin": stdin is not None, "own_proxy": bool(serve)}
        try:
            self.channel.send(wire.START, number, json.dumps(message).encode())
            end = self.latest = self._follow(number, listener, timeout, iter(stdin or ()), cancel)
            return end
        except BaseException as error:
            self.end(error if isinstance(error, Broken) else Broken("a call on it failed"))
            raise
        finally:
            del self._listeners[number]

    def _follow(
        self,
        number: int,
        listener: _Listener,
        timeout: float,
        stdin: Iterator[bytes],
        cancel: threading.Event | None,
    ) -> TaskEnd:
        deadline = time.monotonic() + timeout + GRACE_SECONDS
        while True:
            try:
                kind, payload = listener.events.get(timeout=0.1)
            except queue.Empty:
                kind, payload = 0, b""
            if listener.sink_error:
                raise listener.sink_error
            if kind == wire.END:
                return parse_end(payload)
            if kind == wire.WANT:
                self.channel.send(wire.INPUT, number, next(stdin, b""))
            elif self.broken:
                raise self.broken
            if (now := time.monotonic()) - self._sinking_since > 1:
                deadline = max(deadline, now + GRACE_SECONDS)  # we are late, not the guest
            if now > deadline:
                raise Overdue("it stopped answering")
            if cancel and cancel.is_set():
                self.channel.send(wire.CANCEL, number)
                cancel, deadline = None, min(deadline, time.monotonic() + GRACE_SECONDS)

    def _server_for(self, task: int) -> Serve | None:
        listener = self._listeners.get(task)
        return (listener and listener.serve) or self.serve

    def _read(self) -> None:
        try:
            for frame in self.channel.frames():
                self._route(*frame)
        except Exception as error:
            self.end(error if isinstance(error, Broken) else Broken(f"of {error!r}"))
        finally:
            self._connections.abandon()
            self.channel.close()

    def _route(self, kind: int, number: int, payload: bytes) -> None:
        listener = self._listeners.get(number)
        if wire.NET_OPEN <= kind <= wire.NET_CLOSE:
            self._connections.handle(kind, number, payload)
        elif listener and kind in (wire.WANT, wire.END) and listener.events.qsize() < 3:
            listener.events.put((kind, payload))
        elif listener and kind in listener.sinks:
            try:
                self._sinking_since = time.monotonic()
                if not listener.sink_error:
                    listener.sinks[kind](payload)
            except Exception as error:
                listener.sink_error = error
            self._sinking_since = math.inf
        else:
            raise Broken("it sent a frame that nobody asked for")

    def end(self, reason: Broken) -> None:
        """Hang up, which ends the guest. The first reason counts."""
        self.broken = self.broken or reason
        self.channel.hang_up()
        for listener in list(self._listeners.values()):
            listener.events.put((0, b""))
