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
from fumehood.sandbox.guest.confinement.limits import Events, GvisorLimits, Limits
from fumehood.sandbox.guest.snapshot.checkpointer import Keeper
from fumehood.sandbox.guest.tasks.child import Child
from fumehood.sandbox.guest.tasks.shell import Command, Shell
from fumehood.sandbox.guest.tasks.task import QUIET_SECONDS, RunningTask

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import (
        Bash,
        ChildTask,
        Dial,
        GuestTask,
        Hello,
        Spawn,
        TaskEnd,
    )

_TICK = 0.05


class Guest:
    """Serves the channel until the worker hangs up."""

    def __init__(self, hello: Hello) -> None:
        self.shell = Shell(self.look_early)
        self.keeper = Keeper(self.shell, hello)
        self.proxy = net.Proxy(hello["connections"])
        self.limits = (GvisorLimits if hello["gvisor_user"] else Limits)(hello)
        self.tasks: dict[int, tuple[RunningTask, Events]] = {}
        self.spawned: set[int] = set()  # those of the tasks that are beside the line of calls
        self.background = False
        self._put_off: list[tuple[int, int, bytes]] = []  # frames that came during a restore

    def serve(self) -> None:
        event_loop.readers[0] = self.take_frame
        next_tick = 0.0
        while True:
            pause = _TICK if self.tasks else 4 * _TICK if self.background else None
            is_quiet = any(task.is_quiet for task, _ in self.tasks.values())
            event_loop.turn(QUIET_SECONDS if is_quiet else pause)
            now = time.monotonic()
            if now >= next_tick:
                next_tick = now + _TICK
                self.limits.hold_memory()
                self.limits.hold_disks()
                self.keeper.tracker.listen()
            for task, events in list(self.tasks.values()):
                if now >= task.deadline:
                    task.stop("timeout")
                if task.done and task.number in self.spawned:
                    del self.tasks[task.number]
                    self.spawned.remove(task.number)
                    event_loop.send_json(wire.END, task.number, task.ending)
                elif task.done:
                    del self.tasks[task.number]
                    self.proxy.stop_listening(task.number)
                    failed = task.ending["exit_code"] != 0
                    task.ending["hit"] = self.limits.hit_since(events, failed)
                    self.conclude(task.number, task.ending)
                else:
                    task.tick()

    def take_frame(self) -> None:
        self.handle(*event_loop.receive())
        while self._put_off:
            self.handle(*self._put_off.pop(0))

    def handle(self, kind: int, number: int, payload: bytes) -> None:
        if kind == wire.START:
            self.start(number, json.loads(payload))
        elif kind >= wire.NET_OPEN:
            self.proxy.handle(kind, number, payload)
        elif number in self.tasks:
            task = self.tasks[number][0]
            if kind == wire.CANCEL:
                task.stop("cancelled")
            else:
                task.feed(payload)

    def start(self, number: int, task: GuestTask) -> None:
        if task["op"] == "save":
            if task["kill"]:
                procs.kill_task(None)
            running = self.running()
            self.conclude(number, self.keeper.save(number, task, running), bool(running))
        elif task["op"] == "restore":
            ending = self.keeper.restore(
                task, self.pushed_input(number), is_alone=not self.background
            )
            self.conclude(number, ending, self.background)
        elif task["op"] == "look":
            self.conclude(number, {})
        elif task["op"] == "spawn" or task["op"] == "dial":
            self.visit(number, task)
        elif task["op"] != "hello":
            crowded = self.background and self.limits.out_of_pids()
            if crowded:
                procs.kill_task(None)
            events = self.limits.events()
            self.tasks[number] = (self.launch(number, task), events)
            self.tasks[number][0].ending["crowded"] = crowded

    def visit(self, number: int, task: Spawn | Dial) -> None:
        from fumehood.sandbox.guest.tasks import attached

        if task["op"] == "dial":
            event_loop.send_json(wire.END, number, attached.dial(task, self.proxy))
            return
        try:
            process = attached.Spawned(number, task, self.proxy, self.shell.state)
        except OSError as error:
            event_loop.send_json(
                wire.END, number, {"error": f"it could not start ({error.strerror})"}
            )
        else:
            self.tasks[number], self.background = (process, self.limits.events()), True
            self.spawned.add(number)

    def launch(self, number: int, task: Bash | ChildTask) -> RunningTask:
        if task["op"] == "bash":
            return Command(number, task, self.shell)
        if task["op"] == "program" and task.get("own_proxy"):
            proxy = f"http://127.0.0.1:{self.proxy.listen(number)}"
            task["env"] = dict.fromkeys(wire.PROXY_VARIABLES, proxy)
        return Child(number, task, self.shell.cwd if task["op"] == "file_tool" else places.workdir)

    def running(self) -> list[int]:
        alone = self.shell.pid and self.limits.tasks() == 2  # the guest and its shell
        return [] if alone else procs.alive(but=self.shell.pid)

    def look_early(self, command: Command) -> None:
        """Look at the files while bash prints its state, which takes about as long."""
        if not (found := self.look())["background"]:
            command.ending.update(found)

    def look(self, had_jobs: bool | None = None) -> TaskEnd:
        """`had_jobs` is given after a save or a restore. One may have written since, and ended."""
        overflowed = self.limits.hold_disks()
        running, descriptors = self.running(), self.shell.descriptors()
        volatile = self.keeper.volatile() + ["descriptors"] * bool(descriptors)
        if self.limits.growth and self.limits.growth.has_edited_engine_files:
            volatile.append("hosts")
        return {
            "overflowed": overflowed,
            "background": bool(running or had_jobs),
            "unsaved": had_jobs is None and not self.keeper.is_clean(running, descriptors),
            "volatile": volatile,
            "too_long": self.keeper.too_long(),
            "memory": self.limits.usage.read(),
        }

    def conclude(self, number: int, ending: TaskEnd, had_jobs: bool | None = None) -> None:
        if "background" not in ending or "new_shell" in ending:
            ending.update(self.look(had_jobs))
        ending["unsaved"] |= had_jobs is None and self.keeper.has_new_shell_state
        self.background = ending["background"]
        event_loop.send_json(wire.END, number, ending)

    def pushed_input(self, restore: int) -> Iterator[bytes]:
        while True:
            kind, number, payload = event_loop.receive()
            if kind >= wire.NET_OPEN or number != restore:
                self._put_off.append((kind, number, payload))
            elif payload:
                yield payload
            elif kind == wire.INPUT:
                return


def _facts(guest: Guest) -> dict[str, Any]:
    """What the worker needs to judge whether the lockdown took hold."""
    with open("/proc/self/status") as status, open("/proc/meminfo") as memory:
        rows = dict(line.split(":", 1) for line in (*status, *memory))
    facts = {name: rows.get(name, "").strip() for name in ("CapBnd", "Seccomp", "SwapTotal")}
    own = {"uid": os.geteuid(), "pid": os.getpid(), "bash": bool(places.bash())}
    sizes = {path: (space := os.statvfs(path)).f_blocks * space.f_frsize for path in places.saved}
    return {**facts, **own, "blind": guest.limits.is_blind, "sizes": sizes}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 gets no signal that it has no handler for
    wakeup, wakeup_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup_end, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)

    def reap() -> None:
        os.read(wakeup, 4096)
        procs.reap()

    event_loop.readers[wakeup] = reap
    _, number, payload = event_loop.receive()
    if (hello := json.loads(payload))["gvisor_user"]:
        identity.stand_apart(hello["gvisor_user"], hello["pids"])
    procs.set_dumpable(False)
    places.configure(hello)
    facts = _facts(guest := Guest(hello))
    if facts["bash"]:
        guest.shell.start()
    event_loop.send_json(wire.END, number, {"facts": facts})
    procs.give_back_memory()
    guest.serve()
