"""What the cgroup (v1 or v2) and the mounts say about the sandbox's limits."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, NamedTuple

from fumehood.sandbox.guest import places
from fumehood.sandbox.guest.confinement import procs, system

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import Hello


class Counter:
    """One figure of a cgroup file. Zero where the runtime shows none."""

    def __init__(self, *places: tuple[str, str]) -> None:
        self.fd, self.label = -1, b""
        for path, label in places:
            with contextlib.suppress(OSError):
                self.fd = os.open(os.path.join("/sys/fs/cgroup", path), os.O_RDONLY)
                self.label = label.encode()
                break

    def read(self) -> int:
        words = os.pread(self.fd, 8192, 0).split() if self.fd >= 0 else []
        if not self.label:
            return int(words[0]) if words else 0
        return int(words[words.index(self.label) + 1]) if self.label in words else 0


class Events(NamedTuple):
    """Counts that only rise."""

    kernel_kills: int
    own_kills: int
    refused_forks: int


class Limits:
    """Holds the limits that the kernel does not, and notices which ones a task ran into."""

    def __init__(self, hello: Hello) -> None:
        self.growth = system.Growth(hello["system_disk"]) if hello["system_disk"] else None
        self._memory, self._pids, self._reserve = hello["memory"], hello["pids"], hello["reserve"]
        self._overflowed = ""
        self._killed = 0
        self._oom_kills = Counter(
            ("memory.events", "oom_kill"), ("memory/memory.oom_control", "oom_kill")
        )
        self._own_ooms = Counter(("memory.events", "oom"))
        self._peak = Counter(("memory/memory.max_usage_in_bytes", ""))
        self._ceiling = Counter(("memory/memory.limit_in_bytes", ""))
        self._anonymous = Counter(("memory.stat", "anon"), ("memory/memory.stat", "rss"))
        self._refused_forks = Counter(("pids.events", "max"), ("pids/pids.events", "max"))
        self._tasks = Counter(("pids.current", ""), ("pids/pids.current", ""))
        self.usage = Counter(("memory.current", ""), ("memory/memory.usage_in_bytes", ""))
        self._told = Events(0, 0, 0)

    @property
    def is_blind(self) -> bool:
        """Whether the engine hides the figure by which `hold_memory` works."""
        return self._anonymous.fd < 0

    def tasks(self) -> int:
        """Processes and threads, the guest included."""
        return self._tasks.read()

    def hold_disks(self) -> str:
        """Which disk has been filled too far, if any. Then every process is killed, once."""
        if not self._overflowed:
            if self._reserve and system.engine_space() < self._reserve:
                self._overflowed = "engine"
            elif self.growth and self.growth.check():
                self._overflowed = "system"
            if self._overflowed:
                procs.kill_task(None)
        return self._overflowed

    def events(self) -> Events:
        return Events(self._oom_kills.read(), self._killed, self._refused_forks.read())

    def hit_since(self, before: Events, failed: bool) -> list[str]:
        """By a task that began then. A kill that no earlier task has told of counts too."""
        now = self.events()
        hit = [f"earlier_{kind}" for kind in self._lack_of_memory(self._told, before)]
        hit += self._lack_of_memory(before, now)
        hit += ["pids"] * (now.refused_forks > before.refused_forks)
        self._told = now
        for mount in places.saved if failed else ():
            space = os.statvfs(mount)
            if space.f_bavail <= space.f_blocks >> 10 or (space.f_files and not space.f_favail):
                hit.append("disk")
        return hit

    def _lack_of_memory(self, before: Events, after: Events) -> list[str]:
        if after.own_kills > before.own_kills:
            return ["memory"]
        if after.kernel_kills <= before.kernel_kills:
            return []
        # The kernel counts a kill in the same way when it is the whole engine that ran out.
        was_full = self._own_ooms.read() or self._peak.read() > self._ceiling.read() * 0.97
        return ["memory" if was_full else "engine_memory"]

    def out_of_pids(self) -> bool:
        return self.tasks() > self._pids - 3

    def _used(self) -> int:
        return self._anonymous.read()

    def hold_memory(self) -> None:
        """The cgroup's limit includes room for files. This keeps processes from taking that too."""
        used = self._used()
        if used > self._memory and used - _own_memory() > self._memory:
            sizes = {pid: procs.proc_file(pid, "statm").split()[1:2] for pid in procs.pids()}
            if sizes:
                procs.kill(max(sizes, key=lambda pid: int(sizes[pid][0]) if sizes[pid] else 0))
                self._killed += 1


class GvisorLimits(Limits):
    """gVisor hides the cgroup, but its /proc shows the sandbox alone."""

    def __init__(self, hello: Hello) -> None:
        super().__init__(hello)
        self._anonymous = Counter(("/proc/meminfo", "AnonPages:"))
        self._files = Counter(("/proc/meminfo", "Shmem:"))
        self._crowded = 0

    def tasks(self) -> int:
        return 1 + len(procs.pids())

    def _used(self) -> int:
        self._crowded += self.out_of_pids()
        return (self._anonymous.read() - self._files.read()) * 1024

    def events(self) -> Events:
        return Events(0, self._killed, self._crowded)


def _own_memory() -> int:
    """The guest's index grows with the files, and is no command's doing."""
    _, resident, shared, *_ = map(int, procs.proc_file(1, "statm").split() or (0, 0, 0))
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
