"""PID 1: starts tasks, watches their deadlines, and answers with a reply and a checkpoint."""

from __future__ import annotations

import json
import os
import signal
import time
from typing import Any

from fumehood.sandbox.guest import delta, loop, net, procs, wire
from fumehood.sandbox.guest.child import Child
from fumehood.sandbox.guest.limits import Limits
from fumehood.sandbox.guest.shell import Command, Shell, find_program
from fumehood.sandbox.guest.task import Task
from fumehood.sandbox.guest.tracker import Tracker

_TICK = 0.05


class Guest:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.shell = Shell()
        self.tracker = Tracker()
        self.proxy = net.Proxy(settings["connections"])
        self.limits = Limits(settings["memory"], settings["pids"])
        self.tasks: dict[int, tuple[Task, tuple[int, int]]] = {}
        self.background = False
        self.tracker.adopt(None, 0, [self.shell.cwd, self.shell.definitions])

    def serve(self) -> None:
        loop.readers[0] = self.take_frame
        next_tick = 0.0
        while True:
            loop.turn(_TICK if self.tasks else 4 * _TICK if self.background else None)
            now = time.monotonic()
            if now >= next_tick:
                next_tick = now + _TICK
                self.limits.hold_memory()
            for task, events in list(self.tasks.values()):
                if now >= task.deadline:
                    task.stop("timeout")
                if task.done:
                    del self.tasks[task.number]
                    task.reply["hit"] = self.limits.hit_since(events, task.reply["exit_code"] != 0)
                    self.conclude(task.number, task.request, task.reply)
                else:
                    task.tick()

    def take_frame(self) -> None:
        kind, number, payload = loop.receive()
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

    def start(self, number: int, request: dict[str, Any]) -> None:
        if request["op"] == "save":
            self.conclude(number, request, {})
        elif request["op"] == "restore":
            self.conclude(number, request, self.restore(number, request["depth"]))
        else:
            crowded = self.background and self.limits.out_of_pids()
            if crowded:
                procs.kill_task(None)
            events = self.limits.events()
            task: Task
            if request["op"] == "bash":
                task = Command(number, request, self.shell)
            else:
                is_tool = request["op"].startswith("files.")
                task = Child(number, request, self.shell.cwd if is_tool else wire.WORKSPACE)
            task.reply["crowded"] = crowded
            self.tasks[number] = (task, events)

    def conclude(self, number: int, request: dict[str, Any], reply: dict[str, Any]) -> None:
        alone = self.shell.pid and self.limits.tasks.read() == 2  # the guest and its shell
        running = [] if alone else procs.alive(but=self.shell.pid)
        self.background = bool(running)
        reply.update(background=self.background, memory=self.limits.usage.read())
        loop.send_json(wire.REPLY, number, reply)
        if request.get("level") is None:
            return

        def emit(data: bytes) -> None:
            for start in range(0, len(data), wire.CHUNK):
                loop.send(wire.DELTA, number, data[start : start + wire.CHUNK])

        space = [os.statvfs(root) for root in delta.ROOTS]
        used = sum(
            (s.f_blocks - s.f_bfree) * s.f_frsize + (s.f_files - s.f_ffree) * 200 for s in space
        )
        if used > wire.CHUNK:
            loop.flush()  # the call's deadline must not count a long scan
        try:
            with procs.stopped(running):
                state = [self.shell.cwd, self.shell.definitions]
                saved = self.tracker.save(request["level"], state, running, emit)
        except OSError as error:
            saved = {"error": str(error)}
        loop.send_json(wire.SAVED, number, {**saved, "used": used})

    def restore(self, number: int, depth: int) -> dict[str, Any]:
        buffer = bytearray()

        def read(size: int) -> bytes:
            while len(buffer) < size:
                loop.send(wire.WANT, number)
                loop.flush()
                data = loop.receive()[2]
                if not data:
                    raise ValueError("it ends early")
                buffer.extend(data)
            data = bytes(buffer[:size])
            del buffer[:size]
            return data

        unpacker = delta.Unpacker(read)
        try:
            for level in range(depth):
                unpacker.unpack(level)
            unpacker.finish()
        except (OSError, ValueError) as error:
            return {"error": str(error)}
        self.shell.reset(*unpacker.shell)
        self.tracker.adopt(unpacker, depth, unpacker.shell)
        return {}


def _facts() -> dict[str, Any]:
    """What the worker needs to judge whether the lockdown took hold."""
    with open("/proc/self/status") as status, open("/proc/meminfo") as memory:
        rows = dict(line.split(":", 1) for line in (*status, *memory))
    facts = {name: rows.get(name, "").strip() for name in ("CapBnd", "Seccomp", "SwapTotal")}
    return {**facts, "uid": os.getuid(), "pid": os.getpid(), "bash": bool(find_program("bash"))}


def main() -> None:
    procs.set_dumpable(False)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 gets no signal that it has no handler for
    wakeup, wakeup_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup_end, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)

    def reap() -> None:
        os.read(wakeup, 4096)
        procs.reap()

    loop.readers[wakeup] = reap
    _, number, payload = loop.receive()
    os.environ["PATH"] = f"{wire.HOME}/.local/bin:{os.environ.get('PATH', os.defpath)}"
    guest, facts = Guest(json.loads(payload)), _facts()
    if facts["bash"]:
        guest.shell.start()
    loop.send_json(wire.REPLY, number, {"facts": facts})
    guest.serve()
