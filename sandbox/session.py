"""A conversation with one guest: tasks go in, and their frames come back to whoever asked."""

import itertools
import json
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, get_origin

from fumehood.sandbox.channel import Broken, Channel
from fumehood.sandbox.guest import wire
from fumehood.tools.result import Json

Sink = Callable[[bytes], None]
T = TypeVar("T", "Reply", "Saved")

GRACE_SECONDS = 3.0  # after the guest's own deadline
SAVE_SECONDS = 120.0


class Overdue(Broken):
    """The guest missed a deadline."""


@dataclass
class Saved:
    changed: bool = False
    changes: list[Any] = field(default_factory=list)
    used: int = 0
    error: str = ""


@dataclass
class Reply:
    exit_code: int = 0
    stopped: str = ""  # "timeout" or "cancelled"
    hit: list[Any] = field(default_factory=list)  # limits: "memory", "pids", "disk"
    head: str = ""
    tail: str = ""
    bytes: int = 0
    copy: str = ""
    new_shell: str = ""  # its state is that of "now", or of "before" the call
    state_lost: bool = False
    crowded: bool = False  # no pid was free, so every process was killed first
    background: bool = False
    memory: int = 0
    error: str = ""
    facts: dict[str, Any] = field(default_factory=dict)


_TYPES = {
    kind: {f.name: get_origin(f.type) or f.type for f in fields(kind)} for kind in (Reply, Saved)
}


def _parse(kind: type[T], payload: bytes) -> T:
    try:
        given = json.loads(payload)
        if all(type(value) is _TYPES[kind][name] for name, value in given.items()):
            return kind(**given)
    except (ValueError, KeyError, AttributeError, RecursionError):
        pass
    raise Broken("it sent a malformed frame")


class _Task:
    def __init__(self, sinks: Mapping[int, Sink]) -> None:
        self.sinks = sinks
        self.events: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        self.sink_error: Exception | None = None


class Session:
    """Sinks run on the reading thread. So a slow one holds the guest back, and nothing piles up."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.broken: Broken | None = None
        self.on_network: Callable[[int, int, bytes], None] | None = None
        self.on_end: Callable[[], None] | None = None
        self._tasks: dict[int, _Task] = {}
        self._numbers = itertools.count(1)
        self._sinking_since = math.inf
        threading.Thread(target=self._read, name="channel", daemon=True).start()

    def run(
        self,
        request: Json,
        sinks: Mapping[int, Sink] | None = None,
        stdin: Iterable[bytes] = (),
        cancel: threading.Event | None = None,
    ) -> tuple[Reply, Saved | None]:
        """Run a task. It is followed by a checkpoint if the request names a `level`.

        If this raises, the guest may be mid-task, so the session is over.
        """
        number, task = next(self._numbers), _Task(sinks or {})
        self._tasks[number] = task
        try:
            self.channel.send(wire.START, number, json.dumps(request).encode())
            return self._follow(number, task, request, iter(stdin), cancel)
        except BaseException as error:
            self.end(error if isinstance(error, Broken) else Broken("a call on it failed"))
            raise
        finally:
            del self._tasks[number]

    def _follow(
        self, number: int, task: _Task, request: Json, stdin: Any, cancel: threading.Event | None
    ) -> tuple[Reply, Saved | None]:
        deadline = time.monotonic() + request["timeout"] + GRACE_SECONDS
        reply = None
        while True:
            try:
                kind, payload = task.events.get(timeout=0.1)
            except queue.Empty:
                kind, payload = 0, b""
            if task.sink_error:
                raise task.sink_error
            if kind == wire.WANT:
                self.channel.send(wire.INPUT, number, next(stdin, b""))
            elif kind == wire.REPLY and reply is None:
                reply, deadline = _parse(Reply, payload), time.monotonic() + SAVE_SECONDS
                if request.get("level") is None:
                    return reply, None
            elif kind == wire.SAVED and reply:
                return reply, _parse(Saved, payload)
            elif kind:
                raise Broken("it sent a frame out of turn")
            elif self.broken:
                raise self.broken
            if (now := time.monotonic()) - self._sinking_since > 1:
                deadline = max(deadline, now + GRACE_SECONDS)  # we are late, not the guest
            if now > deadline:
                raise Overdue("it stopped answering")
            if cancel and cancel.is_set() and reply is None:
                self.channel.send(wire.CANCEL, number)
                cancel, deadline = None, min(deadline, time.monotonic() + GRACE_SECONDS)

    def _read(self) -> None:
        try:
            for frame in self.channel.frames():
                self._route(*frame)
        except Exception as error:
            self.end(error if isinstance(error, Broken) else Broken(f"of {error!r}"))
        finally:
            if self.on_end:
                self.on_end()
            self.channel.close()

    def _route(self, kind: int, number: int, payload: bytes) -> None:
        task = self._tasks.get(number)
        if wire.NET_OPEN <= kind <= wire.NET_CLOSE and self.on_network:
            self.on_network(kind, number, payload)
        elif task and kind in (wire.WANT, wire.REPLY, wire.SAVED) and task.events.qsize() < 3:
            task.events.put((kind, payload))
        elif task and kind in task.sinks:
            try:
                self._sinking_since = time.monotonic()
                if not task.sink_error:
                    task.sinks[kind](payload)
            except Exception as error:
                task.sink_error = error
            self._sinking_since = math.inf
        else:
            raise Broken("it sent a frame that nobody asked for")

    def end(self, reason: Broken) -> None:
        self.broken = self.broken or reason
        self.channel.hang_up()
        for task in list(self._tasks.values()):
            task.events.put((0, b""))
