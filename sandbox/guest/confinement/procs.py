"""Starting, telling apart, stopping and killing the sandbox's processes.

Each task's processes inherit a tag: a soft RLIMIT_RSS, which Linux does not enforce. Unlike a
process group or a variable, it survives setsid, a double fork and `env -i`.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import re
import resource
import signal
import time
from collections.abc import Callable, Iterator

from fumehood.sandbox.guest.confinement import identity

_TAG_BASE = 1 << 40  # in KiB
_PR_SET_DUMPABLE = 4
_libc = ctypes.CDLL(None)

on_exit: dict[int, Callable[[int], None]] = {}


def set_dumpable(dumpable: bool) -> None:
    """Others of its user cannot reach the memory or descriptors of an undumpable process."""
    if _libc.prctl(_PR_SET_DUMPABLE, int(dumpable), 0, 0, 0):
        raise OSError("prctl(PR_SET_DUMPABLE) failed")


def give_back_memory() -> None:
    """What compiling the guest has used. Only glibc keeps that."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def spawn(fds: dict[int, int], body: Callable[[], int], ended: Callable[[int], None]) -> int:
    """Run `body` in a child whose descriptors are exactly `fds` (wanted number: ours)."""
    pid = os.fork()
    if pid:
        on_exit[pid] = ended
        return pid
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.setsid()
        ours = [int(name) for name in os.listdir("/proc/self/fd")]
        spare = max(*ours, *fds) + 1
        for offset, fd in enumerate(fds.values()):
            os.dup2(fd, spare + offset)
        for offset, wanted in enumerate(fds):
            os.dup2(spare + offset, wanted)
        for fd in {*ours, *range(spare, spare + len(fds))} - fds.keys():
            os.closerange(fd, fd + 1)
        identity.join_commands()
        set_dumpable(True)
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")  # when memory runs out, anything is killed before the guest
        os._exit(body())
    except BaseException as error:
        os.write(2, f"{type(error).__name__}: {error}\n".encode(errors="replace"))
    finally:
        os._exit(1)


def reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            if callback := on_exit.pop(ended[0], None):
                callback(code if code >= 0 else 128 - code)


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]


def proc_file(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _state(pid: int) -> bytes:
    return proc_file(pid, "stat").rpartition(b") ")[2][:1]


def alive(but: int | None) -> list[int]:
    return [pid for pid in pids() if pid != but and _state(pid) not in (b"Z", b"")]


def tag(pid: int, task: int) -> str:
    """Returns a command by which a bash tags itself, if the guest may not do it."""
    try:
        resource.prlimit(pid, resource.RLIMIT_RSS, (_TAG_BASE + task << 10, resource.RLIM_INFINITY))
    except (OSError, ValueError):  # untagged, it dies with the next timeout
        return f"\\builtin ulimit -Sm {_TAG_BASE + task}\n"
    return ""


def _owner(pid: int) -> int:
    """The task in a process's tag, or 0. Another user's limits can be read only from /proc."""
    found = re.search(rb"Max resident set +(\d+)", proc_file(pid, "limits"))
    owner = (int(found[1]) >> 10) - _TAG_BASE if found else 0
    return owner if 0 < owner < 1 << 32 else 0


def _belongs_to_another(pid: int, task: int, since: float) -> bool:
    """`su` and its like drop the tag. Such a family is told by when its eldest started."""
    started = math.inf
    while pid > 1 and not (owner := _owner(pid)):
        if len(fields := proc_file(pid, "stat").rpartition(b") ")[2].split()) < 20:
            return False
        pid, started = int(fields[1]), int(fields[19]) / os.sysconf("SC_CLK_TCK")
    return started < since - 0.02 or (pid > 1 and owner != task)


def kill(pid: int, number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def kill_task(task: int | None, since: float = 0) -> None:
    """Kill all that a task started, or with None everything, and wait for the pids to be free.

    `since` is when the task began, by CLOCK_BOOTTIME.
    """
    with stopped(pids()):  # or a fork bomb outruns the list
        doomed = {
            pid for pid in pids() if task is None or not _belongs_to_another(pid, task, since)
        }
        for pid in doomed:
            kill(pid)
    deadline = time.monotonic() + 1
    while doomed.intersection(pids()) and time.monotonic() < deadline:
        time.sleep(0.001)
        reap()


@contextlib.contextmanager
def stopped(running: list[int]) -> Iterator[None]:
    """Hold every process still, if `running` names any. Those stopped before stay stopped."""
    if not running:
        yield
        return
    stats = {pid: proc_file(pid, "stat").rpartition(b") ")[2].split() for pid in running}
    stats = {pid: fields for pid, fields in stats.items() if len(fields) > 19}
    resting = [pid for pid, fields in stats.items() if fields[0] == b"T"]
    # A shell on a terminal must not see its job stand still, or it would take that for Ctrl-Z.
    watchers = {int(fields[1]) for fields in stats.values() if fields[4] != b"0"} & stats.keys()
    eldest_first = sorted(watchers, key=lambda pid: (int(stats[pid][19]), pid))
    for pid in eldest_first:
        _stop(pid, [pid])
    _stop(-1, running)
    try:
        yield
    finally:
        for pid in (*set(pids()).difference(watchers), *reversed(eldest_first)):
            if pid not in resting:
                kill(pid, signal.SIGCONT)


def _stop(target: int, awaited: list[int]) -> None:
    kill(target, signal.SIGSTOP)
    deadline = time.monotonic() + 0.2
    while any(_state(pid) in (b"R", b"D") for pid in awaited) and time.monotonic() < deadline:
        time.sleep(0.0005)
