"""The tasks that start kept processes, and use them. Each ANSWER frame is a `ProcessNews`."""

from __future__ import annotations

import base64
import math
import signal
import time
from typing import TYPE_CHECKING, Any

from fumehood.sandbox.guest import event_loop, wire
from fumehood.sandbox.guest.confinement import procs
from fumehood.sandbox.guest.tasks.kept_process import KeptProcess
from fumehood.sandbox.guest.tasks.task import RunningTask

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import StartKept, UseKept

# A start is answered with at most about this many bytes of output.
_MAX_FIRST_BYTES = 32 * 1024
# The output is held for this long after a start, for whoever then follows it.
_HOLD_SECONDS = 30
# A process that has ended can be followed for this long, if it is among so many of the latest.
_ENDED_SECONDS = 60
_MAX_ENDED = 64
_MAX_UNWRITTEN_BYTES = 32 << 20


class KeptProcesses:
    """The kept processes of a sandbox."""

    def __init__(self) -> None:
        self.by_pid: dict[int, KeptProcess] = {}
        # The output of each of these processes is held for its starter until a monotonic time.
        self._held_until: dict[KeptProcess, float] = {}

    def find(self, pid: int, tag: str) -> KeptProcess | None:
        """Return the process with a pid, or else the one that is running with a tag, if any."""
        if pid or not tag:
            return self.by_pid.get(pid)
        return next((each for each in self.running() if each.tag == tag), None)

    def running(self) -> list[KeptProcess]:
        """Return the processes that have not ended, the oldest first."""
        return [process for process in self.by_pid.values() if process.exit_code is None]

    def hold(self, process: KeptProcess, offset: int, seconds: float) -> None:
        """Keep a process's output from an offset on for its starter, for so long."""
        process.followers[self] = offset
        self._held_until[process] = time.monotonic() + seconds

    def release(self, process: KeptProcess) -> None:
        """Stop keeping a process's output for its starter."""
        process.followers.pop(self, None)
        self._held_until.pop(process, None)

    def tick(self) -> None:
        """End the holds and the processes whose time is over, and forget those long ended."""
        now = time.monotonic()
        for process, until in list(self._held_until.items()):
            if now > until:
                self.release(process)
        latest_first = sorted(self.by_pid.values(), key=lambda process: -process.ended_at)
        ended = 0
        for process in latest_first:
            process.tick()
            ended += process.exit_code is not None
            if ended > _MAX_ENDED or now > process.ended_at + _ENDED_SECONDS:
                del self.by_pid[process.pid]


class _KeptTask(RunningTask):
    """A task that is about a kept process."""

    def __init__(self, number: int, task: StartKept | UseKept, kept: KeptProcesses) -> None:
        super().__init__(number, task)
        self._kept = kept

    def _answer(self, news: dict[str, Any]) -> None:
        """Send the task's last answer, and end it."""
        event_loop.send_json(wire.ANSWER, self.number, news)
        self.end(0)


class KeptStart(_KeptTask):
    """A call's task, which starts a process and waits a moment for it to end."""

    def __init__(self, number: int, task: StartKept, kept: KeptProcesses) -> None:
        """Start the process, unless one with its tag is running."""
        super().__init__(number, task, kept)
        self._waits_until = time.monotonic() + task["wait"]
        if existing := kept.find(0, task["tag"]):
            self._answer({"pid": existing.pid, "refusal": "exists"})
            return
        try:
            self._process = KeptProcess(number, task)
        except OSError as error:
            self._answer({"refusal": "failed", "problem": f"it could not start ({error.strerror})"})
            return
        kept.by_pid[self._process.pid] = self._process
        kept.hold(self._process, 0, math.inf)
        is_last = not (task["keeps_input"] or task["terminal"])
        self._process.write(base64.b64decode(task["input"]), is_last)

    def tick(self) -> None:
        """Answer once the process has ended, or has had its moment."""
        process = self._process
        if time.monotonic() < self._waits_until and process.exit_code is None:
            return
        news = process.news(0, _MAX_FIRST_BYTES)
        if news["exit_code"] is None:
            self._kept.hold(process, news["offset"], _HOLD_SECONDS)
        else:
            self._kept.release(process)
            del self._kept.by_pid[process.pid]
        self._answer(news)

    def stop(self, reason: str) -> None:
        """Kill the process, whose pid its starter will never hear."""
        if not self.done:
            self._kept.release(self._process)
        super().stop(reason)


class KeptUse(_KeptTask):
    """A task beside the calls, which acts on a process or follows it, or else lists them all.

    A follower sends its next answer only once it has been given an input, of any content.
    """

    def __init__(self, number: int, task: UseKept, kept: KeptProcesses) -> None:
        """Do what the task asks at once."""
        super().__init__(number, task, kept)
        self._task = task
        self._may_send = True
        self._has_sent = False
        procs.reap()
        if task["lists"]:
            rows = [(each.pid, each.tag, each.description) for each in kept.running()]
            self._answer({"running": rows})
            return
        process = kept.find(task["pid"], task["tag"])
        if not process or (process.exit_code is not None and not task["follows"]):
            self._answer({"refusal": "missing"})
        elif problem := _problem_with(task, process):
            self._answer({"pid": process.pid, "refusal": "failed", "problem": problem})
        else:
            self._process = process
            self._act()

    def _act(self) -> None:
        """Begin to follow the process, and give it the task's input, size and signal."""
        task, process = self._task, self._process
        if task["follows"] and task["offset"] is None:
            process.followers[self] = process.end_offset
        elif task["follows"]:
            process.followers[self] = min(task["offset"] or 0, process.end_offset)
        if task["offset"] is not None or task["input"]:
            self._kept.release(process)
        if task["input"] or task["closes_input"]:
            process.write(base64.b64decode(task["input"]), task["closes_input"])
        if size := task["terminal"]:
            process.resize(*size)
        if task["signal"]:
            process.send_signal(task["signal"])

    def feed(self, data: bytes) -> None:
        """Take note that the worker has passed the last answer on."""
        self._may_send = True

    def tick(self) -> None:
        """Send a follower's next answer, or answer any other task once its act has had effect."""
        process = self._process
        is_running = process.exit_code is None
        if not self._task["follows"]:
            awaits_input = self._task["input"] and process.unwritten
            if not (awaits_input or (self._task["signal"] == signal.SIGKILL and is_running)):
                self._answer({"pid": process.pid})
            return
        offset = process.followers[self]
        has_news = offset < process.end_offset or not is_running or not self._has_sent
        if not (self._may_send and has_news):
            return
        news = process.news(offset, wire.NET_CHUNK)
        process.followers[self] = news["offset"]
        process.tick()
        self._may_send = False
        self._has_sent = True
        if news["exit_code"] is None:
            event_loop.send_json(wire.ANSWER, self.number, news)
            event_loop.send(wire.WANT, self.number)
        else:
            del process.followers[self]
            self._answer(news)

    def stop(self, reason: str) -> None:
        """End the task, and leave the process running."""
        if not self.done:
            self._process.followers.pop(self, None)
            self.end(0)


def _problem_with(task: UseKept, process: KeptProcess) -> str:
    """Return why a task cannot be done to a process, or "" if it can."""
    if task["input"] and not process.takes_input:
        return "its input is closed; start it with stdin enabled"
    if task["input"] and len(process.unwritten) > _MAX_UNWRITTEN_BYTES:
        return "it has not read the input that it was sent before"
    if task["closes_input"] and process.has_terminal:
        return "a terminal cannot be closed; send Ctrl-D instead"
    if task["terminal"] and not (process.has_terminal and process.takes_input):
        return "it has no terminal"
    return ""
