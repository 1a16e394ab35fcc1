"""What the cgroup (v1 or v2) and the mounts say about the sandbox's limits."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, NamedTuple

from fumehood.sandbox.guest import places
from fumehood.sandbox.guest.confinement import procs, system
from fumehood.sandbox.guest.confinement.system_growth import SystemGrowth

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import Hello

# A cgroup whose peak memory passed this share of its limit is taken to have been full.
_FULL_MEMORY_SHARE = 0.97
# A disk is taken to be full when at most one block in this many is free.
_FULL_DISK_DIVISOR = 1024
# A new task needs this many free pids.
_MIN_FREE_PIDS = 3


class CgroupFigure:
    """One number in a cgroup file, which is kept open so that reading it is quick."""

    def __init__(self, *sources: tuple[str, str]) -> None:
        """Use the first of `sources` that can be opened, as cgroup v2 and v1 have different files.

        Each is a path, absolute or below /sys/fs/cgroup, and the word that precedes the number
        there. The word is "" if the file starts with the number.
        """
        self.fd = -1
        self.label = b""
        for path, label in sources:
            with contextlib.suppress(OSError):
                self.fd = os.open(os.path.join("/sys/fs/cgroup", path), os.O_RDONLY)
                self.label = label.encode()
                break

    def read(self) -> int:
        """Return the number as it is now, or 0 where the container runtime does not show it."""
        words = os.pread(self.fd, 8192, 0).split() if self.fd >= 0 else []
        if not self.label:
            return int(words[0]) if words else 0
        if self.label not in words:
            return 0
        return int(words[words.index(self.label) + 1])


class LimitCounts(NamedTuple):
    """How often the sandbox has run into its limits so far. These counts only rise."""

    # The kernel has killed this many processes for lack of memory.
    kernel_kills: int
    # The guest has killed this many processes for using too much memory.
    guest_kills: int
    refused_forks: int


class Limits:
    """Enforces the limits that the kernel does not, and notices which ones a task ran into."""

    def __init__(self, hello: Hello) -> None:
        """Take the limits from the worker's `hello`, and open the cgroup's files."""
        system_disk = hello["system_disk"]
        self.system_growth = SystemGrowth(system_disk) if system_disk else None
        self._memory_limit = hello["memory"]
        self._pids_limit = hello["pids"]
        self._engine_reserve = hello["reserve"]
        self._overflowed_disk = ""
        self._guest_kills = 0
        self._counts_at_last_report = LimitCounts(0, 0, 0)
        self._kernel_kills = CgroupFigure(
            ("memory.events", "oom_kill"), ("memory/memory.oom_control", "oom_kill")
        )
        self._times_out_of_memory = CgroupFigure(("memory.events", "oom"))
        self._peak_memory = CgroupFigure(("memory/memory.max_usage_in_bytes", ""))
        self._cgroup_memory_limit = CgroupFigure(("memory/memory.limit_in_bytes", ""))
        self._anonymous_memory = CgroupFigure(
            ("memory.stat", "anon"), ("memory/memory.stat", "rss")
        )
        self._refused_forks = CgroupFigure(("pids.events", "max"), ("pids/pids.events", "max"))
        self._current_pids = CgroupFigure(("pids.current", ""), ("pids/pids.current", ""))
        self.memory_usage = CgroupFigure(
            ("memory.current", ""), ("memory/memory.usage_in_bytes", "")
        )

    @property
    def is_memory_hidden(self) -> bool:
        """Return whether the engine hides the figure that enforcing the memory limit needs."""
        return self._anonymous_memory.fd < 0

    def pids_in_use(self) -> int:
        """Return the number of processes and threads in the sandbox, the guest included."""
        return self._current_pids.read()

    def enforce_disks(self, thorough: bool = False) -> str:
        """Return which disk has been filled too far: "engine", "system", or "" for neither.

        The first time that one has, kill every process. The answer stays the same from then on.
        A `thorough` check also looks through the processes for deleted files that they keep open.
        """
        if not self._overflowed_disk:
            if self._engine_reserve and system.engine_free_bytes() < self._engine_reserve:
                self._overflowed_disk = "engine"
            elif self.system_growth and self.system_growth.has_passed_limit(thorough):
                self._overflowed_disk = "system"
            if self._overflowed_disk:
                procs.kill_all()
        return self._overflowed_disk

    def counts(self) -> LimitCounts:
        """Return how many processes have been killed for memory, and forks refused, so far."""
        return LimitCounts(self._kernel_kills.read(), self._guest_kills, self._refused_forks.read())

    def hit_since(self, at_start: LimitCounts, failed: bool) -> list[str]:
        """Return the names of the limits that a task hit, given the counts from when it began.

        A kill for memory before that, which no task has reported, gets the prefix "earlier_".
        A full disk is reported only if the task `failed`.
        """
        now = self.counts()
        hit = []
        if earlier_cause := self._memory_kill_cause(self._counts_at_last_report, at_start):
            hit.append(f"earlier_{earlier_cause}")
        if cause := self._memory_kill_cause(at_start, now):
            hit.append(cause)
        if now.refused_forks > at_start.refused_forks:
            hit.append("pids")
        self._counts_at_last_report = now
        if failed:
            hit += ["disk" for folder in places.saved_folders if _is_disk_full(folder)]
        return hit

    def _memory_kill_cause(self, before: LimitCounts, after: LimitCounts) -> str:
        """Return why a process was killed between two counts, or "" if none was.

        The cause is "memory" for the sandbox's limit, or "engine_memory" if the engine ran out.
        """
        if after.guest_kills > before.guest_kills:
            return "memory"
        if after.kernel_kills <= before.kernel_kills:
            return ""
        # The kernel counts a kill in the same way when it is the whole engine that ran out.
        if self._times_out_of_memory.read():
            return "memory"
        was_full = self._peak_memory.read() > self._cgroup_memory_limit.read() * _FULL_MEMORY_SHARE
        return "memory" if was_full else "engine_memory"

    def is_out_of_pids(self) -> bool:
        """Return whether too few pids are free to start another task."""
        return self.pids_in_use() > self._pids_limit - _MIN_FREE_PIDS

    def _process_memory(self) -> int:
        """Return the bytes of memory that the sandbox's processes use, not counting files."""
        return self._anonymous_memory.read()

    def enforce_memory(self) -> None:
        """Kill the largest process if the commands use more memory than the policy allows.

        The cgroup's limit includes room for files. This keeps processes from taking that too.
        """
        used = self._process_memory()
        if used <= self._memory_limit or used - _guest_memory() <= self._memory_limit:
            return
        if pids := procs.all_pids():
            procs.kill(max(pids, key=_resident_pages))
            self._guest_kills += 1


class GvisorLimits(Limits):
    """The limits under gVisor, which hides the cgroup, but whose /proc shows the sandbox alone."""

    def __init__(self, hello: Hello) -> None:
        """Take the limits from the worker's `hello`, and measure memory by /proc/meminfo."""
        super().__init__(hello)
        self._anonymous_memory = CgroupFigure(("/proc/meminfo", "AnonPages:"))
        self._file_memory = CgroupFigure(("/proc/meminfo", "Shmem:"))
        self._times_out_of_pids = 0

    def pids_in_use(self) -> int:
        """Return the number of processes in the sandbox, the guest included."""
        return 1 + len(procs.all_pids())

    def _process_memory(self) -> int:
        """Return the bytes of memory that the sandbox's processes use, not counting files.

        As this runs at every tick, it also notes whether pids have run out, which gVisor hides.
        """
        if self.is_out_of_pids():
            self._times_out_of_pids += 1
        kibibytes = self._anonymous_memory.read() - self._file_memory.read()
        return kibibytes * 1024

    def counts(self) -> LimitCounts:
        """Return the guest's own counts, where each tick with no pid free is a refused fork."""
        return LimitCounts(0, self._guest_kills, self._times_out_of_pids)


def _is_disk_full(path: str) -> bool:
    """Return whether the file system of `path` has almost no blocks left, or no inodes."""
    space = os.statvfs(path)
    lacks_blocks = space.f_bavail <= space.f_blocks // _FULL_DISK_DIVISOR
    lacks_inodes = space.f_files > 0 and space.f_favail == 0
    return lacks_blocks or lacks_inodes


def _resident_pages(pid: int) -> int:
    """Return how many pages of a process are in memory, or 0 if the process is gone."""
    fields = procs.read_proc_file(pid, "statm").split()
    return int(fields[1]) if len(fields) > 1 else 0


def _guest_memory() -> int:
    """Return the bytes that the guest itself uses, which do not count against the commands.

    The guest's index grows with the number of files.
    """
    fields = procs.read_proc_file(1, "statm").split()
    if not fields:
        return 0
    _, resident, shared, *_ = map(int, fields)
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
