"""Holds every process still during a save, in a way that programs do not notice.

A signal would be noticed: `su` and `script` stop themselves when their child stops, and a
full-screen program redraws after SIGCONT. So the guest attaches to each thread as a debugger does,
which tells neither the thread nor its parent. Only a process that cannot be traced gets SIGSTOP and
SIGCONT. Its parent is held first and released last, and so never sees it stand still.

Either way of stopping a thread cuts short a write to a full pipe, and some programs, such as
Python without buffers, then drop the rest. So a thread that sleeps in such a write is left asleep,
and the output of one that is running is given more room.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import signal
import time
from collections.abc import Iterator

from fumehood.sandbox.guest.confinement import identity, procs, system

_PTRACE_DETACH = 17
_PTRACE_SEIZE = 0x4206
_PTRACE_INTERRUPT = 0x4207
# With this flag, waitid reports threads as well as processes.
_WAIT_FOR_ALL = 0x40000000
# A thread that is busy in the kernel is waited for this long. It runs no code of its own meanwhile.
_STOP_WAIT_SECONDS = 0.2
_SET_PIPE_SIZE = 1031
_GET_PIPE_SIZE = 1032
# This is the most that Linux lets a pipe hold by default.
_WIDE_PIPE_BYTES = 1 << 20
# A thread in one of these states is gone, has ended, or is stopped by a signal or a debugger.
_STILL_STATES = (b"", b"Z", b"X", b"T", b"t")
_RUNNING_STATES = (b"R", b"D")

_libc = ctypes.CDLL(None)
_libc.ptrace.argtypes = (ctypes.c_long,) * 4
# These threads are still traced, since they had not stopped by the time of their release.
_stragglers: set[int] = set()


@contextlib.contextmanager
def all_held() -> Iterator[None]:
    """Hold every process but the guest still for the length of a block."""
    hold = _Hold()
    try:
        hold.take_all()
        yield
    finally:
        hold.release_all()
        procs.reap()


class _Hold:
    """The threads and processes that one save keeps still."""

    def __init__(self) -> None:
        self._widened_pipes = contextlib.ExitStack()
        self._seen_threads: set[int] = set()
        self._traced_threads: list[int] = []
        self._signalled_processes: list[int] = []

    def take_all(self) -> None:
        """Make every thread stand still, and also those that are started in the meantime."""
        while found := self._unseen_threads():
            self._seen_threads.update(thread for _, thread in found)
            writers = self._take(found)
            # A reader may have woken one of these before it was held itself.
            self._take(writers)

    def _take(self, threads: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Make threads stand still, each given with its pid. Return those that wait to write."""
        untraceable = set()
        writers = []
        for pid, thread in threads:
            if procs.state_letter(thread) in _STILL_STATES:
                continue
            # This names the kernel's function that a thread sleeps in. It is 0 for one that runs,
            # or has only just begun to sleep.
            sleeps_in = procs.read_proc_file(thread, "wchan")
            if sleeps_in.endswith(b"pipe_write"):  # It stays so while the pipe's readers are held.
                writers.append((pid, thread))
                continue
            if sleeps_in == b"0":
                self._widen_output_pipes(pid)
            if _interrupt(pid, thread):
                self._traced_threads.append(thread)
            elif procs.state_letter(thread) not in _STILL_STATES:
                untraceable.add(pid)
        _wait_until_still([thread for pid, thread in threads if pid not in untraceable])
        for pid in sorted(untraceable, key=procs.birth_order):
            _send_signal(pid, signal.SIGSTOP)
            self._signalled_processes.append(pid)
            _wait_until_still(procs.threads_of(pid))
        return writers

    def _widen_output_pipes(self, pid: int) -> None:
        """Give a process's stdout and stderr room to finish a write, until the release."""
        for path in (f"/proc/{pid}/fd/1", f"/proc/{pid}/fd/2"):
            with contextlib.suppress(OSError):
                if os.readlink(path).startswith("pipe:"):
                    pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
                    self._widened_pipes.callback(os.close, pipe)
                    size = fcntl.fcntl(pipe, _GET_PIPE_SIZE)
                    if size < _WIDE_PIPE_BYTES:
                        fcntl.fcntl(pipe, _SET_PIPE_SIZE, _WIDE_PIPE_BYTES)
                        self._widened_pipes.callback(_narrow, pipe, size)

    def _unseen_threads(self) -> list[tuple[int, int]]:
        """Return the pid and the thread id of each thread that has not been dealt with yet."""
        return [
            (pid, thread)
            for pid in procs.all_pids()
            for thread in procs.threads_of(pid)
            if thread not in self._seen_threads
        ]

    def release_all(self) -> None:
        """Let everything go on: first the signalled processes, youngest first, then the rest."""
        self._widened_pipes.close()
        for pid in reversed(self._signalled_processes):
            _send_signal(pid, signal.SIGCONT)
            _wait_until_continued(pid)
        _stragglers.update(self._traced_threads)
        release_stragglers()


def _narrow(pipe: int, size: int) -> None:
    """Give a pipe its earlier size, unless it holds more. Pipes share a quota on the whole host."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(pipe, _SET_PIPE_SIZE, size)


def _send_signal(pid: int, number: signal.Signals) -> None:
    """Send a signal to a process, or under gVisor to its whole group at once.

    gVisor hangs up on a daemon's group if one member ends while another is stopped.
    """
    with contextlib.suppress(ProcessLookupError):
        procs.kill(-os.getpgid(pid) if identity.is_under_gvisor() else pid, number)


def _interrupt(pid: int, thread: int) -> bool:
    """Attach to a thread of the process `pid` and ask it to stop. Return whether that worked."""
    if identity.is_under_gvisor():  # Its `waitid` cannot tell our stop from a signal's.
        return False
    if thread not in _stragglers:
        with system.as_owner_of(pid):
            if _libc.ptrace(_PTRACE_SEIZE, thread, 0, 0):
                return False
    _libc.ptrace(_PTRACE_INTERRUPT, thread, 0, 0)
    return True


def _wait_until_still(threads: list[int]) -> None:
    """Wait briefly until none of the threads is running."""
    deadline = time.monotonic() + _STOP_WAIT_SECONDS
    for thread in threads:
        while procs.state_letter(thread) in _RUNNING_STATES and time.monotonic() < deadline:
            time.sleep(0.0001)


def _wait_until_continued(pid: int) -> None:
    """Wait briefly until a process that was sent SIGCONT no longer counts as stopped."""
    deadline = time.monotonic() + _STOP_WAIT_SECONDS
    while procs.state_letter(pid) == b"T" and time.monotonic() < deadline:
        time.sleep(0.0001)


def release_stragglers() -> None:
    """Detach from each traced thread that has stopped or ended. Call this before `procs.reap`.

    A thread can be released only once it has stopped, which the guest hears of by SIGCHLD.
    """
    for thread in list(_stragglers):
        events = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT | _WAIT_FOR_ALL
        try:
            event = os.waitid(os.P_PID, thread, events)
        except ChildProcessError:
            _stragglers.remove(thread)
            continue
        if event:
            # A thread that has ended cannot be detached. `procs.reap` passes it on to its parent.
            _libc.ptrace(_PTRACE_DETACH, thread, 0, _intercepted_signal(event.si_status))
            _stragglers.remove(thread)


def _intercepted_signal(status: int) -> int:
    """Return the signal that a traced thread was about to get when it stopped, or 0 for none."""
    is_our_stop = bool(status >> 8)
    return 0 if is_our_stop else status
