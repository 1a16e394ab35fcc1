"""A conversation with one guest: tasks go in, and their frames come back to whoever asked."""

import contextlib
import itertools
import json
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast, get_origin, get_type_hints

from fumehood.sandbox.container.channel import Broken, Channel, Exited
from fumehood.sandbox.container.connections import Connections, Serve
from fumehood.sandbox.guest import wire
from fumehood.sandbox.guest.messages import GuestTask, MakeDisks, Restore, Save, TaskEnd

Sink = Callable[[bytes], None]

FOR_EVER = 10 * 365 * 86400.0  # the timeout of a task that has none
GRACE_SECONDS = 3.0  # after the guest's own deadline
STALL_SECONDS = 60.0  # of a save or a restore, without a sign of progress
_LONGEST_WORK_SECONDS = 6 * 3600  # after which such signs are no longer believed
_ZEROS = {name: (get_origin(kind) or kind)() for name, kind in get_type_hints(TaskEnd).items()}


class Overdue(Broken):
    """The guest missed a deadline."""


def parse_end(payload: bytes) -> TaskEnd:
    """A task's end, with every key present. Raises `Broken` for anything else."""
    try:
        given = json.loads(payload)
        for name, value in given.items():
            if type(value) is not type(_ZEROS[name]):
                break
            if value and type(value) is list and set(map(type, value)) != {str}:
                break
        else:
            return cast(TaskEnd, _ZEROS | given)
    except (ValueError, KeyError, AttributeError, RecursionError):
        pass
    raise Broken("it sent a malformed frame")


class _Listener:
    def __init__(self, sinks: Mapping[int, Sink], serve: Serve | None) -> None:
        self.sinks, self.serve = sinks, serve
        self.ends: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()  # None only wakes
        self.wants: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False once the task is over
        self.error: Exception | None = None  # of a sink, or of the input
        self.is_visit = False  # then its end says nothing of the guest's state


class Session:
    """Sinks run on the reading thread. So a slow one holds the guest back, and nothing piles up."""

    def __init__(self, channel: Channel, max_connections: int) -> None:
        self.channel = channel
        self.broken: Broken | None = None
        self.latest = parse_end(b"{}")  # the end of the last task, which tells the guest's state
        self.serve: Serve | None = None  # for connections to the shared proxy port
        self.connections = Connections(channel, self._server_for, max_connections)
        self._listeners: dict[int, _Listener] = {}
        self._numbers = itertools.count(1)
        self._sinking_since, self._pulses_until = math.inf, 0.0
        threading.Thread(target=self._read, name="channel", daemon=True).start()

    def run(
        self,
        task: GuestTask | MakeDisks,
        timeout: float,
        sinks: Mapping[int, Sink] | None = None,
        stdin: Iterable[bytes] | None = None,
        cancel: threading.Event | None = None,
        serve: Serve | None = None,
        started: threading.Event | None = None,
    ) -> TaskEnd:
        """Run a task to its end. `serve` takes the connections to a port of its own.

        `started` is set once the task is on its way, ahead of whatever is sent after it.

        If this raises, the guest may be mid-task, so the session is over.
        """
        message = {**task, "timeout": timeout, "stdin": stdin is not None, "own_proxy": bool(serve)}
        with self._started(message, _Listener(sinks or {}, serve)) as (number, listener):
            deadline = time.monotonic() + timeout + GRACE_SECONDS
            listener.is_visit = task["op"] in ("spawn", "dial")
            if started:
                started.set()
            if stdin is not None:
                feeding = (number, listener, iter(stdin))
                threading.Thread(target=self._feed, args=feeding, daemon=True).start()
            while not (end := self._end_of(listener)):
                if (now := time.monotonic()) - self._sinking_since > 1:
                    deadline = max(deadline, now + GRACE_SECONDS)  # we are late, not the guest
                if now > deadline and not listener.is_visit:  # a save may keep the guest busy
                    raise Overdue("it stopped answering")
                if cancel and cancel.is_set():
                    self.channel.send(wire.CANCEL, number)
                    cancel, deadline = None, min(deadline, time.monotonic() + GRACE_SECONDS)
            return end

    def work(
        self,
        task: Save | Restore,
        progress: Callable[[], None],
        sink: Sink | None = None,
        pushed: Iterable[bytes] | None = None,
    ) -> TaskEnd:
        """As `run`, for a save or a restore. It may take as long as the guest is getting on."""
        listener = _Listener({wire.FILES: sink} if sink else {}, None)
        self._pulses_until = time.monotonic() + _LONGEST_WORK_SECONDS
        with self._started({**task}, listener) as (number, _):
            for chunk in () if pushed is None else itertools.chain(pushed, [b""]):
                if listener.ends.empty():  # or it has failed, and wants no more
                    self.channel.send(wire.INPUT, number, chunk)
                    progress()
                else:
                    break
            alive = time.monotonic()
            while not (end := self._end_of(listener)):
                now = time.monotonic()
                alive = now if now > self._sinking_since else max(alive, self.channel.pulsed)
                if now - alive > STALL_SECONDS:
                    raise Broken(f"its checkpoint made no progress for {STALL_SECONDS:g} s")
                progress()
            self._pulses_until = 0
            return end

    @contextlib.contextmanager
    def _started(
        self, task: dict[str, Any], listener: _Listener
    ) -> Iterator[tuple[int, _Listener]]:
        self._listeners[number := next(self._numbers)] = listener
        try:
            self.channel.send(wire.START, number, json.dumps(task).encode())
            yield number, listener
        except BaseException as error:
            self.end(error if isinstance(error, Broken) else Broken("a call on it failed"))
            raise
        finally:
            del self._listeners[number]
            listener.wants.put(False)

    def _end_of(self, listener: _Listener) -> TaskEnd | None:
        """Waits a tenth of a second at most."""
        try:
            payload = listener.ends.get(timeout=0.1)
        except queue.Empty:
            payload = None
        if listener.error:
            raise listener.error
        if payload is not None:
            end = parse_end(payload)
            self.latest = self.latest if listener.is_visit else end
            return end
        if self.broken:
            raise self.broken
        return None

    def _feed(self, number: int, listener: _Listener, stdin: Iterator[bytes]) -> None:
        """In a thread of its own, since a program may end while its input is still awaited."""
        try:
            while listener.wants.get():
                chunk = next(stdin, b"")
                if number in self._listeners:
                    self.channel.send(wire.INPUT, number, chunk)
        except Exited:
            pass  # the reading thread hears why
        except Exception as error:
            listener.error = error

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
            self.connections.abandon()
            self.channel.close()

    def _route(self, kind: int, number: int, payload: bytes) -> None:
        listener = self._listeners.get(number)
        if wire.NET_OPEN <= kind <= wire.NET_CLOSE:
            self.connections.handle(kind, number, payload)
        elif kind == wire.PULSE:
            if (now := time.monotonic()) < self._pulses_until:
                self.channel.pulsed = now
        elif listener and kind == wire.END and listener.ends.empty():
            listener.ends.put(payload)
        elif listener and kind == wire.WANT and listener.wants.qsize() < 2:
            listener.wants.put(True)
        elif listener and kind in listener.sinks:
            try:
                self._sinking_since = time.monotonic()
                if not listener.error:
                    listener.sinks[kind](payload)
            except Exception as error:
                listener.error = error
            self._sinking_since = math.inf
        else:
            raise Broken("it sent a frame that nobody asked for")

    def end(self, reason: Broken) -> None:
        """Hang up, which ends the guest. The first reason counts."""
        self.broken = self.broken or reason
        self.channel.hang_up()
        for listener in list(self._listeners.values()):
            listener.ends.put(None)
