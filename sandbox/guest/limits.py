"""What the cgroup (v1 or v2) and the mounts say about the sandbox's limits."""

from __future__ import annotations

import contextlib
import os

from fumehood.sandbox.guest import places, procs, system


class Counter:
    """One figure of a cgroup file. Zero where the runtime shows none."""

    def __init__(self, *places: tuple[str, str]) -> None:
        self.fd, self.label = -1, b""
        for path, label in places:
            with contextlib.suppress(OSError):
                self.fd, self.label = os.open(f"/sys/fs/cgroup/{path}", os.O_RDONLY), label.encode()
                break

    def read(self) -> int:
        words = os.pread(self.fd, 8192, 0).split() if self.fd >= 0 else []
        if not self.label:
            return int(words[0]) if words else 0
        return int(words[words.index(self.label) + 1]) if self.label in words else 0


class Limits:
    """Notices which limits a task ran into."""

    def __init__(self, memory: int, pids: int, system_disk: int) -> None:
        self.growth = system.Growth(system_disk) if system_disk else None
        self._memory, self._pids = memory, pids
        self._killed = 0
        self._oom_kills = Counter(
            ("memory.events", "oom_kill"), ("memory/memory.oom_control", "oom_kill")
        )
        self._anonymous = Counter(("memory.stat", "anon"), ("memory/memory.stat", "rss"))
        self._refused_forks = Counter(("pids.events", "max"), ("pids/pids.events", "max"))
        self.tasks = Counter(("pids.current", ""), ("pids/pids.current", ""))
        self.usage = Counter(("memory.current", ""), ("memory/memory.usage_in_bytes", ""))

    @property
    def is_blind(self) -> bool:
        """Whether the engine hides the figure by which `hold_memory` works."""
        return self._anonymous.fd < 0

    def hold_system(self) -> bool:
        """Whether a writable system has grown too far. Then every process is killed, once."""
        if self.growth and self.growth.check():
            procs.kill_task(None)
        return bool(self.growth and self.growth.is_over)

    def events(self) -> tuple[int, int]:
        return self._oom_kills.read() + self._killed, self._refused_forks.read()

    def hit_since(self, before: tuple[int, int], failed: bool) -> list[str]:
        hit = [
            name for name, old, new in zip(("memory", "pids"), before, self.events()) if new > old
        ]
        if failed:
            for mount in places.saved:
                space = os.statvfs(mount)
                if not space.f_bavail or not space.f_favail:
                    hit.append("disk")
        return hit

    def out_of_pids(self) -> bool:
        return self.tasks.read() > self._pids - 3

    def hold_memory(self) -> None:
        """The cgroup's limit includes room for files. This keeps processes from taking that too."""
        used = self._anonymous.read()
        if used > self._memory and used - _own_memory() > self._memory:
            sizes = {pid: procs.proc_file(pid, "statm").split()[1:2] for pid in procs.pids()}
            if sizes:
                procs.kill(max(sizes, key=lambda pid: int(sizes[pid][0]) if sizes[pid] else 0))
                self._killed += 1


def _own_memory() -> int:
    """The guest's index grows with the files, and is no command's doing."""
    _, resident, shared, *_ = map(int, procs.proc_file(1, "statm").split() or (0, 0, 0))
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
