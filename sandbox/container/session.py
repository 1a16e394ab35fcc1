"""A conversation with one guest: tasks go in, and their frames come back to whoever asked.

Each task has a number, which all its frames carry. One thread reads the channel, and hands every
frame to the listener of its task. The thread that started a task waits for the task's END frame.
"""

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
from fumehood.sandbox.container.waiting_connections import WaitingConnections
from fumehood.sandbox.container.watch_budget import WatchBudget
from fumehood.sandbox.guest import wire
from fumehood.sandbox.guest.messages import GuestTask, Look, MakeDisks, TaskEnd, TaskOnIndex

# A sink is called with the payload of each of a task's frames of one kind, such as its stdout.
Sink = Callable[[bytes], None]

# A task that should never time out gets this timeout, which is ten years in seconds.
FOR_EVER = 10 * 365 * 86400.0
# The worker waits this much longer than the guest's own deadline for a task.
GRACE_SECONDS = 3.0
# A save or a restore fails after this long without a sign of progress.
STALL_SECONDS = 60.0
# Once a save or a restore has taken this long, the guest's pulses no longer count as progress.
_MAX_PULSING_SECONDS = 6 * 3600
# If a sink has been busy for this long, a delay is the worker's fault and not the guest's.
_SLOW_SINK_SECONDS = 1
_POLL_SECONDS = 0.1
# A guest that has more requests for input unanswered than this has broken the protocol.
_MAX_INPUT_REQUESTS = 2
# Each key of `TaskEnd` maps to the zero of its type, such as 0, "" or [].
_END_DEFAULTS = {
    name: (get_origin(annotation) or annotation)()
    for name, annotation in get_type_hints(TaskEnd).items()
}


class Overdue(Broken):
    """The guest missed a deadline."""


def _is_valid_end_field(name: str, value: Any) -> bool:
    """Return whether `TaskEnd` has the key `name`, with exactly the type of `value`.

    A list must have only strings in it.
    """
    if name not in _END_DEFAULTS or type(value) is not type(_END_DEFAULTS[name]):
        return False
    return type(value) is not list or all(type(item) is str for item in value)


def parse_end(payload: bytes) -> TaskEnd:
    """Parse the JSON of an END frame, and give each missing key the zero of its type.

    Raises `Broken` unless the payload is a JSON object with only the keys and types of `TaskEnd`.
    """
    try:
        given = json.loads(payload)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict) or not all(map(_is_valid_end_field, given, given.values())):
        raise Broken("it sent a malformed frame")
    return cast(TaskEnd, _END_DEFAULTS | given)


class _TaskListener:
    """Where the reading thread delivers the frames of one running task."""

    def __init__(
        self, sinks: Mapping[int, Sink], serve: Serve | None, is_attachment: bool = False
    ) -> None:
        """Listen with `sinks`, which are keyed by the kind of frame that each one takes.

        `serve` takes the connections to the task's own proxy port, if it has one. A task that
        `is_attachment` runs beside the calls, so its end says nothing of the guest's state.
        """
        self.sinks = sinks
        self.serve = serve
        self.is_attachment = is_attachment
        # This gets the END frame's payload, or a None that only wakes the waiting thread.
        self.ends: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        # This gets True whenever the guest asks for input, and False once the task is over.
        self.input_requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        # An error that a sink or the task's input raised is kept here for the waiting thread.
        self.error: Exception | None = None


class Session:
    """Runs tasks in one guest, several at a time if need be, over the guest's channel.

    Sinks run on the reading thread. So a slow sink slows the guest down, and nothing piles up.
    """

    def __init__(self, channel: Channel, max_connections: int) -> None:
        """Start reading `channel`. The guest may have `max_connections` open to the proxy."""
        self.channel = channel
        # This says why the session ended, and is None while it works.
        self.broken: Broken | None = None
        # The end of the last task, other than an attachment, tells the guest's state.
        self.last_task_end = parse_end(b"{}")
        # This serves the connections to the proxy port that all tasks share.
        self.serve: Serve | None = None
        self.model_connections = WaitingConnections()
        # The guest takes its inotify watches from this budget. Without one, it gets none.
        self.watch_budget: WatchBudget | None = None
        self._has_rested = False
        self.connections = Connections(channel, self._server_for, max_connections)
        self._listeners: dict[int, _TaskListener] = {}
        self._task_numbers = itertools.count(1)
        # This is the monotonic time at which the running sink was called, or infinity if none runs.
        self._sink_busy_since = math.inf
        # The guest's pulses are ignored after this monotonic time.
        self._trust_pulses_until = 0.0
        threading.Thread(target=self._read_frames, name="channel", daemon=True).start()

    def run(
        self,
        task: GuestTask | MakeDisks,
        timeout: float,
        sinks: Mapping[int, Sink] | None = None,
        stdin: Iterable[bytes] | None = None,
        cancel: threading.Event | None = None,
        serve: Serve | None = None,
        started: threading.Event | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> TaskEnd:
        """Run a task in the guest, which stops it after `timeout` seconds, and return how it ended.

        `sinks` take the task's output, by the kind of frame. `stdin` is read as the guest asks for
        it. Setting `cancel` stops the task. With `serve`, the task gets a proxy port of its own,
        whose connections `serve` takes. `started` is set once the task is on its way, ahead of
        whatever is sent after it. `meanwhile` is called ten times a second, and may run a save.

        Raises `Overdue` if the guest does not answer in time, `Broken` if it fails otherwise, and
        whatever a sink or `stdin` raises. The guest may then be mid-task, so the session is over.
        """
        message = {**task, "timeout": timeout, "stdin": stdin is not None, "own_proxy": bool(serve)}
        is_attachment = task["op"] in ("spawn", "dial", "use_kept")
        listener = _TaskListener(sinks or {}, serve, is_attachment)
        with self._running_task(message, listener, may_open_watcher=self._has_rested) as number:
            deadline = time.monotonic() + timeout + GRACE_SECONDS
            if started:
                started.set()
            if stdin is not None:
                arguments = (number, listener, iter(stdin))
                threading.Thread(target=self._feed_input, args=arguments, daemon=True).start()
            while True:
                if end := self._poll_for_end(listener):
                    return end
                polled_at = time.monotonic()
                if meanwhile:
                    meanwhile()
                now = time.monotonic()
                # The guest does not count the time of a save against a task either.
                deadline += now - polled_at
                if now - self._sink_busy_since > _SLOW_SINK_SECONDS:
                    # The worker is the one that is late, so the guest gets more time.
                    deadline = max(deadline, now + GRACE_SECONDS)
                # An attachment is never overdue, since a save may be keeping the guest busy.
                if now > deadline and not listener.is_attachment:
                    raise Overdue("it stopped answering")
                if cancel and cancel.is_set():
                    self.channel.send(wire.CANCEL, number)
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                    # Forget the event, so that the task is cancelled only once.
                    cancel = None

    def save_or_restore(
        self,
        task: TaskOnIndex,
        progress: Callable[[], None],
        sink: Sink | None = None,
        input_chunks: Iterable[bytes] | None = None,
    ) -> TaskEnd:
        """Run a save or a restore for as long as the guest makes progress, and return how it ended.

        `sink` takes the file stream that a save sends, and `input_chunks` is the file stream that a
        restore reads. `progress` is called again and again meanwhile.

        Raises `Broken` if the guest stalls or fails, and whatever a callback or `input_chunks`
        raises. The guest may then be mid-task, so the session is over.
        """
        listener = _TaskListener({wire.FILES: sink} if sink else {}, serve=None)
        self._trust_pulses_until = time.monotonic() + _MAX_PULSING_SECONDS
        with self._running_task({**task}, listener, may_open_watcher=True) as number:
            if input_chunks is not None:
                # An empty chunk marks the end of the input.
                for chunk in itertools.chain(input_chunks, [b""]):
                    if not listener.ends.empty():
                        # The task has already failed, and wants no more.
                        break
                    self.channel.send(wire.INPUT, number, chunk)
                    progress()
            last_progress = time.monotonic()
            while True:
                if end := self._poll_for_end(listener):
                    self._trust_pulses_until = 0
                    return end
                now = time.monotonic()
                is_sink_busy = now > self._sink_busy_since
                last_progress = now if is_sink_busy else max(last_progress, self.channel.last_pulse)
                if now - last_progress > STALL_SECONDS:
                    raise Broken(f"its checkpoint made no progress for {STALL_SECONDS:g} s")
                progress()

    def give_watches_back(self) -> None:
        """Have an idle guest close its inotify instance if the budget is tight. Raises `Broken`."""
        if self.watch_budget and self.watch_budget.is_tight and self.last_task_end["watches"]:
            self._has_rested = not self.run(Look(op="look", rests=True), STALL_SECONDS)["watches"]

    @contextlib.contextmanager
    def _running_task(
        self, task: dict[str, Any], listener: _TaskListener, may_open_watcher: bool
    ) -> Iterator[int]:
        """Send a task to the guest, and route its frames to `listener` during the `with` block.

        Gives the task's number. Any exception in the block ends the session, and is raised again.
        """
        number = next(self._task_numbers)
        self._listeners[number] = listener
        self._has_rested = False
        if self.watch_budget:
            task["watches"] = self.watch_budget.allow(self, may_open_watcher)
        try:
            self.channel.send(wire.START, number, json.dumps(task).encode())
            yield number
        except BaseException as error:
            self.end(error if isinstance(error, Broken) else Broken("a call on it failed"))
            raise
        finally:
            del self._listeners[number]
            listener.input_requests.put(False)

    def _poll_for_end(self, listener: _TaskListener) -> TaskEnd | None:
        """Wait up to a tenth of a second for the listener's task to end, and return how it ended.

        Returns None if the task still runs. The end is kept in `last_task_end`, unless it is an
        attachment's. Raises what the task's sinks or input raised, or `Broken`.
        """
        try:
            payload = listener.ends.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            payload = None
        if listener.error:
            raise listener.error
        if payload is not None:
            end = parse_end(payload)
            if not listener.is_attachment:
                self.last_task_end = end
                if self.watch_budget:
                    self.watch_budget.record(self, end["watches"])
            return end
        if self.broken:
            raise self.broken
        return None

    def _feed_input(self, number: int, listener: _TaskListener, stdin: Iterator[bytes]) -> None:
        """Send task `number` a chunk of `stdin` each time that it asks, until the task is over.

        This runs in a thread of its own, since a program may end while its input is still awaited.
        An error of `stdin` is left in `listener.error`.
        """
        try:
            while listener.input_requests.get():
                chunk = next(stdin, b"")
                if number in self._listeners:
                    self.channel.send(wire.INPUT, number, chunk)
        except Exited:
            # The reading thread also notices the exit, and reports it.
            pass
        except Exception as error:
            listener.error = error

    def _server_for(self, task_number: int) -> Serve | None:
        """Return the function that serves connections to a task's proxy port.

        That is the task's own if it has one, or else the session's shared one, which may be None.
        """
        if task_number == wire.MODEL_LISTENER:
            return self.model_connections.hold
        listener = self._listeners.get(task_number)
        if listener and listener.serve:
            return listener.serve
        return self.serve

    def _read_frames(self) -> None:
        """Route every frame from the guest until the channel fails, and then end the session."""
        try:
            for frame in self.channel.frames():
                self._route_frame(*frame)
        except Exception as error:
            # A `Broken` message is a clause that is shown after the word "because".
            self.end(error if isinstance(error, Broken) else Broken(f"of {error!r}"))
        finally:
            self.connections.mark_all_closed()
            self.channel.close()

    def _route_frame(self, kind: int, number: int, payload: bytes) -> None:
        """Deliver a frame to the task or connection with this `number`, or note a pulse's time.

        Raises `Broken` for a frame that the guest had no reason to send.
        """
        listener = self._listeners.get(number)
        if wire.NET_OPEN <= kind <= wire.NET_CLOSE:
            self.connections.handle_frame(kind, number, payload)
        elif kind == wire.PULSE:
            now = time.monotonic()
            if now < self._trust_pulses_until:
                self.channel.last_pulse = now
        elif listener and kind == wire.END and listener.ends.empty():
            listener.ends.put(payload)
        elif (
            listener and kind == wire.WANT and listener.input_requests.qsize() < _MAX_INPUT_REQUESTS
        ):
            listener.input_requests.put(True)
        elif listener and kind in listener.sinks:
            try:
                self._sink_busy_since = time.monotonic()
                if not listener.error:
                    listener.sinks[kind](payload)
            except Exception as error:
                listener.error = error
            self._sink_busy_since = math.inf
        else:
            raise Broken("it sent a frame that nobody asked for")

    def end(self, reason: Broken) -> None:
        """End the session by hanging up, which ends the guest. Running tasks raise `reason`.

        If the session has ended before, its first reason is kept.
        """
        self.broken = self.broken or reason
        self.channel.hang_up()
        if self.watch_budget:
            self.watch_budget.record(self, 0)
        for listener in list(self._listeners.values()):
            listener.ends.put(None)
