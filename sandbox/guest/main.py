"""PID 1: starts tasks, watches their deadlines, and says how each ended."""

from __future__ import annotations

import json
import os
import signal
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fumehood.sandbox.guest import event_loop, net, places, wire
from fumehood.sandbox.guest.confinement import identity, procs
from fumehood.sandbox.guest.confinement.limits import GvisorLimits, LimitCounts, Limits
from fumehood.sandbox.guest.snapshot.checkpointer import Checkpointer
from fumehood.sandbox.guest.tasks.child import ChildProcess
from fumehood.sandbox.guest.tasks.shell import Command, Shell
from fumehood.sandbox.guest.tasks.task import UNWATCHED_SECONDS, RunningTask

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import (
        Bash,
        ChildTask,
        DialTask,
        GuestTask,
        Hello,
        SpawnTask,
        TaskEnd,
    )

# Limits and deadlines are checked this often while a task runs.
_TICK_SECONDS = 0.05
# Limits are checked this often while only background processes run.
_BACKGROUND_TICK_SECONDS = 4 * _TICK_SECONDS
# A sandbox with nothing in the background has two processes: the guest and its shell.
_IDLE_PROCESSES = 2


class Guest:
    """The guest's main loop, which serves the channel until the worker hangs up."""

    def __init__(self, hello: Hello) -> None:
        """Set up the shell, checkpoints, proxy port and limits as the worker's `hello` asks."""
        self.shell = Shell(self.report_status_early)
        self.checkpointer = Checkpointer(self.shell, hello)
        self.relay = net.SocketRelay(hello["connections"])
        self.limits = GvisorLimits(hello) if hello["gvisor_user"] else Limits(hello)
        # Each running task is kept by its number, with the limits' counts from when it began.
        self.tasks: dict[int, tuple[RunningTask, LimitCounts]] = {}
        # These are the numbers of the tasks that are attachments, which run beside the calls.
        self.attachments: set[int] = set()
        self.has_background_processes = False
        # Frames that arrive during a restore, and are not its input, wait here.
        self._deferred_frames: list[tuple[int, int, bytes]] = []

    def serve(self) -> None:
        """Handle frames, enforce limits and finish tasks, until the process exits."""
        event_loop.readers[0] = self.receive_frame
        next_tick = 0.0
        while True:
            event_loop.run_once(self._longest_wait())
            now = time.monotonic()
            if now >= next_tick:
                next_tick = now + _TICK_SECONDS
                self.limits.enforce_memory()
                self.limits.enforce_disks()
                self.checkpointer.tracker.drain_events()
            for task, counts_at_start in list(self.tasks.values()):
                if now >= task.deadline:
                    task.stop("timeout")
                if task.done:
                    self._finish_task(task, counts_at_start)
                else:
                    task.tick()

    def _longest_wait(self) -> float | None:
        """Return how many seconds the main loop may sleep, or None if nothing needs a timer."""
        if any(task.has_unwatched_output for task, _ in self.tasks.values()):
            return UNWATCHED_SECONDS
        if self.tasks:
            return _TICK_SECONDS
        if self.has_background_processes:
            return _BACKGROUND_TICK_SECONDS
        return None

    def _finish_task(self, task: RunningTask, counts_at_start: LimitCounts) -> None:
        """Forget a task that is done, and tell the worker how it ended.

        Unless the task is an attachment, add the limits that it hit and the sandbox's status.
        """
        del self.tasks[task.number]
        if task.number in self.attachments:
            self.attachments.remove(task.number)
            event_loop.send_json(wire.END, task.number, task.ending)
            return
        self.relay.stop_listening(task.number)
        failed = task.ending["exit_code"] != 0
        task.ending["hit"] = self.limits.hit_since(counts_at_start, failed)
        self.send_end(task.number, task.ending)

    def receive_frame(self) -> None:
        """Read and handle one frame from the worker, and then any that a restore deferred."""
        self.handle_frame(*event_loop.receive())
        while self._deferred_frames:
            self.handle_frame(*self._deferred_frames.pop(0))

    def handle_frame(self, kind: int, number: int, payload: bytes) -> None:
        """Start a task, or pass the frame to the connection or task with that `number`.

        A frame for a task that has ended is dropped.
        """
        if kind == wire.START:
            self.start_task(number, json.loads(payload))
        elif kind >= wire.NET_OPEN:
            self.relay.handle_frame(kind, number, payload)
        elif number in self.tasks:
            task, _ = self.tasks[number]
            if kind == wire.CANCEL:
                task.stop("cancelled")
            else:
                task.feed(payload)

    def start_task(self, number: int, task: GuestTask) -> None:
        """Start a task from the worker. A save, restore, look or dial is finished here too."""
        if task["op"] == "save":
            if task["kill"]:
                procs.kill_all()
            running = self.other_processes()
            ending = self.checkpointer.save(number, task, running)
            self.send_end(number, ending, had_jobs=bool(running))
        elif task["op"] == "restore":
            is_alone = not self.has_background_processes
            ending = self.checkpointer.restore(task, self.restore_input(number), is_alone)
            self.send_end(number, ending, had_jobs=self.has_background_processes)
        elif task["op"] == "look":
            self.send_end(number, {})
        elif task["op"] == "spawn" or task["op"] == "dial":
            self.start_attachment(number, task)
        elif task["op"] != "hello":
            crowded = self.has_background_processes and self.limits.is_out_of_pids()
            if crowded:
                procs.kill_all()
            counts_at_start = self.limits.counts()
            started = self.launch(number, task)
            started.ending["crowded"] = crowded
            self.tasks[number] = (started, counts_at_start)

    def start_attachment(self, number: int, task: SpawnTask | DialTask) -> None:
        """Spawn a process beside the calls, or connect to a server in the sandbox.

        A dial ends at once, and so does a spawn that fails. A failure is the `error` of its end.
        """
        from fumehood.sandbox.guest.tasks import attached

        if task["op"] == "dial":
            event_loop.send_json(wire.END, number, attached.dial(task, self.relay))
            return
        try:
            process = attached.AttachedProcess(number, task, self.relay, self.shell.state)
        except OSError as error:
            ending = {"error": f"it could not start ({error.strerror})"}
            event_loop.send_json(wire.END, number, ending)
        else:
            self.tasks[number] = (process, self.limits.counts())
            self.attachments.add(number)
            self.has_background_processes = True

    def launch(self, number: int, task: Bash | ChildTask) -> RunningTask:
        """Start a command in the shell, or any other task in a child process, and return it."""
        if task["op"] == "bash":
            return Command(number, task, self.shell)
        if task["op"] == "program" and task.get("own_proxy"):
            port = self.relay.listen(number)
            task["env"] = dict.fromkeys(wire.PROXY_VARIABLES, f"http://127.0.0.1:{port}")
        cwd = self.shell.cwd if task["op"] == "file_tool" else places.workdir
        return ChildProcess(number, task, cwd)

    def other_processes(self) -> list[int]:
        """Return the pids of the live processes other than the guest and its shell."""
        if self.shell.pid and self.limits.pids_in_use() == _IDLE_PROCESSES:
            return []
        return procs.live_pids(excluding=self.shell.pid)

    def report_status_early(self, command: Command) -> None:
        """Add the sandbox's status to the ending of a command that has just run.

        This overlaps with bash printing its state, which takes about as long. Nothing is added
        if there are background processes, since they may still change the status.
        """
        status = self.status()
        if not status["background"]:
            command.ending.update(status)

    def status(self, had_jobs: bool | None = None) -> TaskEnd:
        """Return the fields of a task's end that describe the sandbox, such as `unsaved`.

        `had_jobs` is None except after a save or a restore, which leave nothing unsaved. Then it
        says whether background processes were running, as one may have written since, and ended.
        """
        overflowed = self.limits.enforce_disks()
        running = self.other_processes()
        shell_fds = self.shell.user_descriptors()
        volatile = self.checkpointer.volatile_kinds()
        if shell_fds:
            volatile.append("descriptors")
        if self.limits.system_growth and self.limits.system_growth.has_edited_engine_files:
            volatile.append("hosts")
        return {
            "overflowed": overflowed,
            "background": bool(running or had_jobs),
            "unsaved": had_jobs is None and not self.checkpointer.is_clean(running, shell_fds),
            "volatile": volatile,
            "too_long": self.checkpointer.too_long_paths(),
            "memory": self.limits.memory_usage.read(),
        }

    def send_end(self, number: int, ending: TaskEnd, had_jobs: bool | None = None) -> None:
        """Add the sandbox's status to a task's `ending`, and send that to the worker.

        `had_jobs` is None except after a save or a restore. Then it says whether background
        processes were running.
        """
        # A status from `report_status_early` stands, unless the shell has died since.
        if "background" not in ending or "new_shell" in ending:
            ending.update(self.status(had_jobs))
        if had_jobs is None and self.checkpointer.has_new_shell_state:
            ending["unsaved"] = True
        self.has_background_processes = ending["background"]
        event_loop.send_json(wire.END, number, ending)

    def restore_input(self, restore_number: int) -> Iterator[bytes]:
        """Yield a restore's input, read straight from the channel, and defer all other frames."""
        while True:
            kind, number, payload = event_loop.receive()
            if kind >= wire.NET_OPEN or number != restore_number:
                self._deferred_frames.append((kind, number, payload))
            elif payload:
                yield payload
            elif kind == wire.INPUT:
                return


def _lockdown_facts(guest: Guest) -> dict[str, Any]:
    """Return what the worker needs to judge whether the container is really locked down."""
    with open("/proc/self/status") as status, open("/proc/meminfo") as memory:
        rows = dict(line.split(":", 1) for line in (*status, *memory))
    from_proc = {name: rows.get(name, "").strip() for name in ("CapBnd", "Seccomp", "SwapTotal")}
    return {
        **from_proc,
        "uid": os.geteuid(),
        "pid": os.getpid(),
        "bash": bool(places.bash_argv()),
        "blind": guest.limits.is_memory_hidden,
        "sizes": {path: _disk_size(path) for path in places.saved_folders},
    }


def _disk_size(path: str) -> int:
    """Return the size in bytes of the file system that `path` is on."""
    space = os.statvfs(path)
    return space.f_blocks * space.f_frsize


def _set_up_signals() -> None:
    """Make the guest deaf to SIGINT, and have the event loop reap children after each SIGCHLD."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 gets no signal that it has no handler for.
    wakeup_reader, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)

    def on_signal() -> None:
        """Empty the wakeup pipe, and reap the children that have exited."""
        os.read(wakeup_reader, 4096)
        procs.reap()

    event_loop.readers[wakeup_reader] = on_signal


def main() -> None:
    """Answer the worker's hello with the facts of the lockdown, and then serve its tasks."""
    _set_up_signals()
    _, number, payload = event_loop.receive()
    hello = json.loads(payload)
    if hello["gvisor_user"]:
        identity.separate_from_commands(hello["gvisor_user"], hello["pids"])
    procs.set_dumpable(False)
    places.configure(hello)
    guest = Guest(hello)
    facts = _lockdown_facts(guest)
    if facts["bash"]:
        guest.shell.start()
    event_loop.send_json(wire.END, number, {"facts": facts})
    procs.release_free_memory()
    guest.serve()
