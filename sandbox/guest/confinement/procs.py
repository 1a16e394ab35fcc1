"""Starting, telling apart and killing the sandbox's processes.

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
from typing import NamedTuple

from fumehood.sandbox.guest.confinement import identity

# As a pid, 0 means the calling process to prlimit, and -1 means every other process to kill.
THIS_PROCESS = 0
_EVERY_PROCESS = -1

# A tag is a limit of this many KiB plus the task's number.
_TAG_BASE_KIB = 1 << 40
_TASK_NUMBER_LIMIT = 1 << 32
_PR_SET_DUMPABLE = 4
# A shell reports death by a signal as this exit code plus the signal's number.
_SIGNAL_EXIT_BASE = 128

# These are positions among the fields of /proc/PID/stat that follow the program's name.
_PARENT = 1
_MINOR_FAULTS = 7
_MAJOR_FAULTS = 9
_START_TICKS = 19

# The kernel records when a process started in coarse ticks, so a comparison allows this much.
_START_SLACK_SECONDS = 0.02
_KILL_WAIT_SECONDS = 1
_SCORE_TRIES = 100
_SCORE_PAUSE_SECONDS = 0.0001

_libc = ctypes.CDLL(None)
# Each child's pid maps to the function that is to be given its exit code.
_exit_callbacks: dict[int, Callable[[int], None]] = {}
# `reap` has found these threads stopped, and `holding` has yet to look after them.
stopped_traced_threads: set[int] = set()


class PlainProgram(NamedTuple):
    """A task's program that needs no other user and no terminal."""

    task_number: int
    argv: list[str]
    env: dict[str, str]
    cwd: str


def set_dumpable(dumpable: bool) -> None:
    """Allow or forbid other processes of this user to reach this one's memory and descriptors."""
    if _libc.prctl(_PR_SET_DUMPABLE, int(dumpable), 0, 0, 0):
        raise OSError("prctl(PR_SET_DUMPABLE) failed")


def release_free_memory() -> None:
    """Give freed memory back to the kernel, such as what compiling the guest has used.

    Only glibc keeps such memory, so with another C library this does nothing.
    """
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def spawn(fds: dict[int, int], body: Callable[[], int], on_exit: Callable[[int], None]) -> int:
    """Fork a child in a new session that runs `body` and exits with its result. Return the pid.

    `fds` maps each descriptor that the child is to have to one of the guest's, and the child has
    no others. `on_exit` is given the exit code when the child is reaped.
    """
    pid = os.fork()
    if pid:
        _exit_callbacks[pid] = on_exit
        return pid
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        if identity.is_under_gvisor() and not os.isatty(fds.get(0, -1)):
            # In a new session the group would count as orphaned. gVisor hangs up on such a group
            # whenever one member ends while another is stopped, as it may be for a save.
            os.setpgid(0, 0)
        else:
            os.setsid()
        _keep_only_descriptors(fds)
        identity.become_command_user()
        set_dumpable(True)
        _offer_to_oom_killer("self")
        os._exit(body())
    except BaseException as error:
        os.write(2, f"{type(error).__name__}: {error}\n".encode(errors="replace"))
    finally:
        os._exit(1)


def _offer_to_oom_killer(process: int | str) -> bool:
    """Have a process killed before the guest when memory runs out. Return whether that worked."""
    with contextlib.suppress(OSError):
        with open(f"/proc/{process}/oom_score_adj", "wb", buffering=0) as score:
            score.write(b"1000")
        return True
    return False


def spawn_without_fork(
    fds: dict[int, int], program: PlainProgram, on_exit: Callable[[int], None]
) -> int | None:
    """Start a program as `spawn` would, but without the milliseconds that copying the guest takes.

    Return its pid, or None if that is not possible and `spawn` must be used.
    """
    if identity.is_under_gvisor() or not os.path.isabs(program.argv[0]):
        return None
    # The child inherits the guest's folder and its tag, so the guest takes both for a moment.
    own_limit, own_folder = resource.getrlimit(resource.RLIMIT_RSS), os.open(".", os.O_PATH)
    try:
        os.chdir(program.cwd)
        if tag_with_task(THIS_PROCESS, program.task_number):
            return None
        pid = os.posix_spawn(
            program.argv[0],
            program.argv,
            program.env,
            file_actions=[(os.POSIX_SPAWN_DUP2, fd, wanted) for wanted, fd in fds.items()],
            setsid=True,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
    except (OSError, ValueError, NotImplementedError):
        return None
    finally:
        resource.setrlimit(resource.RLIMIT_RSS, own_limit)
        os.fchdir(own_folder)
        os.close(own_folder)
    _exit_callbacks[pid] = on_exit
    for _ in range(_SCORE_TRIES):  # Its files in /proc are closed to us until its exec is over.
        if _offer_to_oom_killer(pid) or not is_alive(pid):
            break
        time.sleep(_SCORE_PAUSE_SECONDS)
    return pid


def _keep_only_descriptors(fds: dict[int, int]) -> None:
    """Move each descriptor among the values of `fds` to its key, and close all the others."""
    inherited = [int(name) for name in os.listdir("/proc/self/fd")]
    # Each goes by way of an unused number, so that none is overwritten before it has been moved.
    first_spare = max(*inherited, *fds) + 1
    spares = range(first_spare, first_spare + len(fds))
    for fd, spare in zip(fds.values(), spares):
        os.dup2(fd, spare)
    for spare, wanted in zip(spares, fds):
        os.dup2(spare, wanted)
    for fd in {*inherited, *spares} - fds.keys():
        os.closerange(fd, fd + 1)  # Unlike os.close, this accepts one that is already closed.


def reap() -> None:
    """Collect every child that has exited, and call the `on_exit` that it was spawned with."""
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            if os.WIFSTOPPED(status):
                stopped_traced_threads.add(pid)
                continue
            exit_code = os.waitstatus_to_exitcode(status)
            if exit_code < 0:
                exit_code = _SIGNAL_EXIT_BASE + abs(exit_code)
            if callback := _exit_callbacks.pop(pid, None):
                callback(exit_code)


def all_pids() -> list[int]:
    """Return the pid of every process but the guest, zombies included."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]


def read_proc_file(pid: int, name: str) -> bytes:
    """Return the content of /proc/`pid`/`name`, or b"" if it cannot be read."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _stat_fields(pid: int) -> list[bytes]:
    """Return the fields of /proc/`pid`/stat after the program's name, or [] if it is gone."""
    fields = read_proc_file(pid, "stat").rpartition(b") ")[2].split()
    return fields if len(fields) > _START_TICKS else []


def state_letter(pid: int) -> bytes:
    """Return the letter of a process's or a thread's state, such as b"R", or b"" if it is gone."""
    return read_proc_file(pid, "stat").rpartition(b") ")[2][:1]


def is_alive(pid: int) -> bool:
    """Return whether a process exists, and has a thread that has not ended."""
    state = state_letter(pid)
    return len(threads_of(pid)) > 1 if state == b"Z" else bool(state)


def live_pids(excluding: int | None) -> list[int]:
    """Return the pid of every process but the guest, zombies and the pid `excluding`."""
    return [pid for pid in all_pids() if pid != excluding and is_alive(pid)]


def threads_of(pid: int) -> list[int]:
    """Return the ids of a process's threads, or none if it is gone."""
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def started_at(pid: int) -> float:
    """Return when a process started, by CLOCK_BOOTTIME, or infinity if it is gone."""
    fields = _stat_fields(pid)
    return int(fields[_START_TICKS]) / os.sysconf("SC_CLK_TCK") if fields else math.inf


def birth_order(pid: int) -> tuple[float, int]:
    """Return a key that sorts a process before its children."""
    return started_at(pid), pid


def page_faults(pid: int) -> int:
    """Return how often a process has touched a page that it had not mapped yet."""
    fields = _stat_fields(pid)
    return int(fields[_MINOR_FAULTS]) + int(fields[_MAJOR_FAULTS]) if fields else 0


def tag_with_task(pid: int, task_number: int) -> str:
    """Mark a process, and those that it starts from now on, as belonging to a task.

    Return "" if that worked, or else a command by which a bash can tag itself. A process that
    stays untagged dies with the next timeout.
    """
    tag_kib = _TAG_BASE_KIB + task_number
    try:
        resource.prlimit(pid, resource.RLIMIT_RSS, (tag_kib * 1024, resource.RLIM_INFINITY))
    except (OSError, ValueError):
        return f"\\builtin ulimit -Sm {tag_kib}\n"
    return ""


def tagged_task(pid: int) -> int:
    """Return the number of the task that a process is tagged with, or 0 if it has no tag."""
    # Another user's limits can be read only from /proc.
    found = re.search(rb"Max resident set +(\d+)", read_proc_file(pid, "limits"))
    if not found:
        return 0
    task_number = int(found[1]) // 1024 - _TAG_BASE_KIB
    return task_number if 0 < task_number < _TASK_NUMBER_LIMIT else 0


def belongs_to_another_task(pid: int, task_number: int, task_started_at: float) -> bool:
    """Return whether a process came from a task other than the one given, and so is to be spared.

    `su` and its like drop the tag. An untagged process is another's if its nearest tagged
    ancestor is, or if its eldest untagged ancestor is older than the task, by CLOCK_BOOTTIME.
    """
    eldest_started_at = math.inf
    while pid > 1:
        if owner := tagged_task(pid):
            if owner != task_number:
                return True
            break
        fields = _stat_fields(pid)
        if not fields:
            return False
        eldest_started_at = int(fields[_START_TICKS]) / os.sysconf("SC_CLK_TCK")
        pid = int(fields[_PARENT])
    return eldest_started_at < task_started_at - _START_SLACK_SECONDS


def ancestry(pid: int) -> Iterator[int]:
    """Yield a pid, then its parent's, and so on, up to but without the guest."""
    while pid > 1 and (fields := _stat_fields(pid)):
        yield pid
        pid = int(fields[_PARENT])


def kill(pid: int, signal_number: int = signal.SIGKILL) -> None:
    """Send a signal to a process, unless the process is gone or may not be signalled."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal_number)


def kill_all() -> None:
    """Kill every process but the guest, and wait up to a second for their pids to be free."""
    kill(_EVERY_PROCESS)
    kill_all_except(lambda pid: False)


def kill_task(task_number: int, task_started_at: float) -> None:
    """Kill every process that a task started, and wait up to a second for their pids to be free.

    `task_started_at` is when the task began, by CLOCK_BOOTTIME.
    """
    kill_all_except(lambda pid: belongs_to_another_task(pid, task_number, task_started_at))


def kill_all_except(is_spared: Callable[[int], bool]) -> None:
    """Kill every process but the guest and the pids that `is_spared`, and wait for them to go."""
    doomed: set[int] = set()
    # The doomed stand still until no new one turns up, or a fork bomb would outrun the list.
    while found := [pid for pid in all_pids() if pid not in doomed and not is_spared(pid)]:
        for pid in found:
            kill(pid, signal.SIGSTOP)
        doomed.update(found)
    # gVisor hangs up on a whole group, the spared included, if its leader ends while a member
    # counts as stopped. A killed process counts so until it gets SIGCONT.
    for pid in sorted(doomed, key=birth_order, reverse=True):
        kill(pid)
        kill(pid, signal.SIGCONT)
    deadline = time.monotonic() + _KILL_WAIT_SECONDS
    while doomed.intersection(all_pids()) and time.monotonic() < deadline:
        time.sleep(0.001)
        reap()
