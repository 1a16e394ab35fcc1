"""PID 1: starts tasks, watches their deadlines, and says how each ended."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fumehood.sandbox.guest import event_loop, net, places, wire
from fumehood.sandbox.guest.bystanders import Bystanders, io_counts
from fumehood.sandbox.guest.confinement import call_filter, holding, identity, procs
from fumehood.sandbox.guest.confinement.limits import GvisorLimits, LimitCounts, Limits
from fumehood.sandbox.guest.session_record import SessionRecord
from fumehood.sandbox.guest.snapshot.checkpointer import Checkpointer
from fumehood.sandbox.guest.tasks.child import ChildProcess
from fumehood.sandbox.guest.tasks.shell import Command, Shell
from fumehood.sandbox.guest.tasks.task import UNWATCHED_SECONDS, RunningTask

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import (
        CallTask,
        DialTask,
        GuestTask,
        Hello,
        Restore,
        SaveTask,
        SpawnTask,
        StartKept,
        TaskEnd,
        TaskInSteps,
        UseKept,
    )
    from fumehood.sandbox.guest.tasks.interpreter import Interpreter
    from fumehood.sandbox.guest.tasks.kept_tasks import KeptProcesses
    from fumehood.sandbox.guest.tasks.supervisor import Supervisor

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
        self.record = SessionRecord()
        self.checkpointer = Checkpointer(self.shell, self.record, hello)
        # Most sandboxes need none of these, so each is made, and compiled, on first use.
        self.supervisor: Supervisor | None = None
        self.interpreter: Interpreter | None = None
        self.kept_processes: KeptProcesses | None = None
        self.bystanders = Bystanders(counts_io=not hello["gvisor_user"])
        self.relay = net.SocketRelay(hello["connections"])
        self.limits = GvisorLimits(hello) if hello["gvisor_user"] else Limits(hello)
        # Each running task is kept by its number, with the limits' counts from when it began.
        self.tasks: dict[int, tuple[RunningTask, LimitCounts]] = {}
        # These are the numbers of the tasks that are attachments, which run beside the calls.
        self.attachments: set[int] = set()
        # These are the numbers of the attachments that are MCP servers.
        self.tool_servers: set[int] = set()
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
                if self.kept_processes:
                    self.kept_processes.tick()
            for task, counts_at_start in list(self.tasks.values()):
                if now >= task.deadline:
                    task.stop("timeout")
                if not task.done:
                    task.tick()
                if task.done:
                    self._finish_task(task, counts_at_start)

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
            if task.number not in self.tool_servers:
                self.bystanders.note_attachment()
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
        """Start a task from the worker. A save, a restore or a look is finished here too."""
        tracker = self.checkpointer.tracker
        places.max_watches = task.get("watches", 0)
        tracker.wake()
        if task["op"] == "save":
            self.save(number, task)
        elif task["op"] == "restore":
            self.restore(number, task)
        elif task["op"] == "describe_index":
            self.send_end(number, self.checkpointer.describe_index(number, task), had_jobs=False)
            procs.release_free_memory()
        elif task["op"] == "adopt_index":
            ending = self.checkpointer.adopt_index(task, self.restore_input(number))
            self.send_end(number, ending, had_jobs=False)
        elif task["op"] == "look" and task.get("rests"):
            status = self.status()
            if not (self.tasks or status["background"] or status["unsaved"]):
                tracker.rest()
                status["watches"] = 0
            self.send_end(number, status)
        elif task["op"] == "look":
            counts = self.count_bystanders_work(self.other_processes())
            self.send_end(number, {"others_were_busy": self.bystanders.were_busy(counts)})
        elif task["op"] == "spawn" or task["op"] == "dial":
            self.start_attachment(number, task)
        elif task["op"] == "use_kept":
            self.tasks[number] = (self.launch_kept(number, task), self.limits.counts())
            self.attachments.add(number)
        elif task["op"] != "hello":
            crowded = self.has_background_processes and self.limits.is_out_of_pids()
            if crowded:
                procs.kill_all()
            if self.supervisor and (crowded or (task["op"] == "bash" and task["restart"])):
                self.supervisor.forget_runs()
            counts_at_start = self.limits.counts()
            started = self.launch(number, task)
            started.ending["crowded"] = crowded
            self.tasks[number] = (started, counts_at_start)

    def save(self, number: int, task: SaveTask) -> None:
        """Send what has changed, and end the task. The time that takes counts against no call."""
        began = time.monotonic()
        if task["kill"]:
            procs.kill_all()
            if self.supervisor:
                self.supervisor.forget_runs()
        running = self.other_processes()
        # The counts are taken first, as the processes go on the moment that the save is over.
        self.bystanders.mark_saved(self.count_bystanders_work(running))
        ending = self.checkpointer.save(number, task, running)
        if growth := self.limits.system_growth:
            growth.count_saved(self.checkpointer.tracker.index.take_moved_system_bytes())
        for waiting, _ in self.tasks.values():
            waiting.deadline += time.monotonic() - began
        self.send_end(number, ending, had_jobs=bool(running))

    def restore(self, number: int, task: Restore) -> None:
        """Make the changes that the task's input describes, and end the task."""
        is_alone = not self.has_background_processes
        ending = self.checkpointer.restore(task, self.restore_input(number), is_alone)
        if growth := self.limits.system_growth:
            growth.count_restored(self.checkpointer.tracker.index.take_moved_system_bytes())
        if self.supervisor and task["afresh"]:
            self.supervisor.forget_runs()
        elif self.supervisor:
            self.supervisor.forget_failures()
        if self.interpreter and task["afresh"]:  # The worker tells of what a restore has cost.
            self.interpreter.has_untold_end = False
        self.send_end(number, ending, had_jobs=self.has_background_processes)

    def is_calls(self, pid: int) -> bool:
        """Return whether a process is the shell, an MCP server's, or that of a running call."""
        interpreter = self.interpreter
        if interpreter and interpreter.cell and procs.tagged_task(pid) == interpreter.task_number:
            return True
        if self.tool_servers and procs.tagged_task(pid) in self.tool_servers:
            return True
        calls = (task for task, _ in self.tasks.values() if task.number not in self.attachments)
        return pid == self.shell.pid or any(
            not procs.belongs_to_another_task(pid, call.number, call.started_at) for call in calls
        )

    def jobs_among(self, pids: list[int]) -> list[int]:
        """Return those of the pids that are neither a service's nor the Python interpreter."""
        owners = [owner for owner in (self.supervisor, self.interpreter) if owner]
        return [pid for pid in pids if not any(owner.owns(pid) for owner in owners)]

    def count_bystanders_work(self, pids: list[int]) -> dict[int, bytes]:
        """Return the counts of reads and writes of those pids that are no service's or call's."""
        return {pid: io_counts(pid) for pid in self.jobs_among(pids) if not self.is_calls(pid)}

    def start_attachment(self, number: int, task: SpawnTask | DialTask) -> None:
        """Spawn a process beside the calls, or begin to connect to a server in the sandbox.

        A spawn that fails ends at once. A failure is the `error` of the task's end.
        """
        from fumehood.sandbox.guest.tasks import attached

        if task["op"] == "dial":
            self.tasks[number] = (attached.Dial(number, task, self.relay), self.limits.counts())
            self.attachments.add(number)
            return
        if task.get("serves_tools"):
            self.tool_servers.add(number)
        else:
            self.bystanders.note_attachment()
        try:
            process = attached.AttachedProcess(number, task, self.relay, self.shell.state)
        except OSError as error:
            ending = {"error": f"it could not start ({error.strerror})"}
            event_loop.send_json(wire.END, number, ending)
        else:
            self.tasks[number] = (process, self.limits.counts())
            self.attachments.add(number)
            self.has_background_processes = True

    def launch(self, number: int, task: CallTask) -> RunningTask:
        """Start a command, a cell of Python, a task of steps or a child process, and return it."""
        if task["op"] == "login" or task["op"] == "keep_exports" or task["op"] == "services":
            return self.launch_steps(number, task)
        if task["op"] == "bash":
            return Command(number, task, self.shell)
        if task["op"] == "start_kept":
            return self.launch_kept(number, task)
        if task["op"] == "python":
            from fumehood.sandbox.guest.tasks import interpreter

            self.interpreter = self.interpreter or interpreter.Interpreter(self.shell)
            return interpreter.RunningCell(number, task, self.interpreter)
        if task["op"] == "program" and task.get("own_proxy"):
            port = self.relay.listen(number)
            task["env"] = dict.fromkeys(wire.PROXY_VARIABLES, f"http://127.0.0.1:{port}")
        cwd = self.shell.cwd if task["op"] == "file_tool" else places.workdir
        return ChildProcess(number, task, cwd)

    def launch_kept(self, number: int, task: StartKept | UseKept) -> RunningTask:
        """Begin a task that starts a kept process, or uses one, and return it."""
        from fumehood.sandbox.guest.tasks import kept_tasks

        self.kept_processes = self.kept_processes or kept_tasks.KeptProcesses()
        if task["op"] == "start_kept":
            if task["opens_model_port"]:
                with contextlib.suppress(OSError):  # The program will say that it finds no model.
                    self.relay.open_model_port()
            return kept_tasks.KeptStart(number, task, self.kept_processes)
        return kept_tasks.KeptUse(number, task, self.kept_processes)

    def launch_steps(self, number: int, task: TaskInSteps) -> RunningTask:
        """Begin to take the image's or the shell's variables, or to deal with the services."""
        from fumehood.sandbox.guest.tasks import login, stepped, supervisor

        if task["op"] == "login":
            self.shell.reset()  # The next command then gets a shell with that environment.
            steps = functools.partial(login.take_environment, self.record, task["home"])
        elif task["op"] == "keep_exports":
            steps = functools.partial(login.keep_exports, self.record, self.shell.export_script)
        else:
            self.supervisor = self.supervisor or supervisor.Supervisor(self.record, self.shell)
            steps = functools.partial(self.supervisor.carry_out, task)
        return stepped.SteppedTask(number, task, steps)

    def other_processes(self, counts_busy_shell: bool = True) -> list[int]:
        """Return the pids of the live processes, other than the guest and its shell.

        A shell that is in the middle of a command is among them, if it `counts_busy_shell`.
        """
        shell = self.shell.idle_pid if counts_busy_shell else self.shell.pid
        if shell and self.limits.pids_in_use() == _IDLE_PROCESSES:
            return []
        return procs.live_pids(excluding=shell)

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
        running = self.other_processes(counts_busy_shell=False)
        shell_fds = self.shell.user_descriptors()
        overflowed = self.limits.enforce_disks(thorough=bool(running or shell_fds))
        # The counts come before the check, so that a write between the two is not overlooked.
        counts = self.count_bystanders_work(running)
        is_unsaved = had_jobs is None and not self.checkpointer.is_clean(running, shell_fds)
        if had_jobs is None and not is_unsaved:
            self.bystanders.mark_saved(counts)
        made_again = self.supervisor.volatile_paths() if self.supervisor else set()
        volatile = self.checkpointer.volatile_kinds(made_again)
        if shell_fds:
            volatile.append("descriptors")
        if self.shell.has_unsaved_settings():
            volatile.append("settings")
        if self.limits.system_growth and self.limits.system_growth.has_edited_engine_files:
            volatile.append("hosts")
        if self.interpreter and (self.interpreter.pid or self.interpreter.has_untold_end):
            volatile.append("variables")
        watcher = self.checkpointer.tracker.watcher
        return {
            "watches": watcher.watch_count if watcher else 0,
            "overflowed": overflowed,
            "background": bool(running or had_jobs),
            "has_jobs": bool(self.jobs_among(running)),
            "has_services": any(self.record.services.values()),
            "unsaved": is_unsaved,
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
        if had_jobs is None and self.checkpointer.has_new_state:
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
        "routes": [line for line in _read_lines("/proc/net/route")[1:] if line.split()[0] != "lo"],
        "inotify": [
            *_read_lines("/proc/sys/fs/inotify/max_user_instances"),
            *_read_lines("/proc/sys/fs/inotify/max_user_watches"),
        ],
    }


def _read_lines(path: str) -> list[str]:
    """Return the lines of a text file, or none if it cannot be read."""
    try:
        with open(path, errors="replace") as file:
            return file.read().splitlines()
    except OSError:
        return []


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
        holding.release_stragglers()

    event_loop.readers[wakeup_reader] = on_signal


def main() -> None:
    """Answer the worker's hello with the facts of the lockdown, and then serve its tasks."""
    _set_up_signals()
    _, number, payload = event_loop.receive()
    hello = json.loads(payload)
    if hello["gvisor_user"]:
        identity.separate_from_commands(hello["gvisor_user"], hello["gvisor_groups"], hello["pids"])
    procs.set_dumpable(False)
    places.configure(hello)
    guest = Guest(hello)
    facts = _lockdown_facts(guest)
    if hello["wants_bytecode"]:
        importer: Any = sys.meta_path[0]
        facts["bytecode"] = importer.bytecode()
    call_filter.install()  # This comes after the facts, which must show the engine's own filter.
    if facts["bash"]:
        guest.shell.start()
    event_loop.send_json(wire.END, number, {"facts": facts})
    procs.release_free_memory()
    guest.serve()
