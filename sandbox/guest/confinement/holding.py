"""Holds every process still during a save, in a way that programs do not notice.

A signal would be noticed: `su` and `script` stop themselves when their child stops, and a
full-screen program redraws after SIGCONT. So the guest attaches to each thread as a debugger does,
which tells neither the thread nor its parent. Only a process that cannot be traced gets SIGSTOP and
SIGCONT. Its parent is held first and released last, and so never sees it stand still.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterator

from fumehood.sandbox.guest.confinement import identity, procs, ptrace, system
from fumehood.sandbox.guest.confinement.cut_writes import CutWrite

# A thread that is busy in the kernel is waited for this long. It runs no code of its own meanwhile.
_STOP_WAIT_SECONDS = 0.2
_ENDED_STATES = (b"", b"Z", b"X")
# A thread in one of these states has ended, or is stopped by a signal or a debugger.
_STILL_STATES = (*_ENDED_STATES, b"T", b"t")
_RUNNING_STATES = (b"R", b"D")

# These threads are still traced after their release: they had not stopped yet, or finish a write.
_stragglers: set[int] = set()
_cut_writes: dict[int, CutWrite] = {}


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
        self._seen_threads: set[int] = set()
        self._traced_threads: list[int] = []
        self._signalled_processes: list[int] = []

    def take_all(self) -> None:
        """Make every thread stand still, and also those that are started in the meantime."""
        while found := self._unseen_threads():
            self._seen_threads.update(thread for _, thread in found)
            untraceable = set()
            for pid, thread in found:
                if procs.state_letter(thread) in _STILL_STATES:
                    continue
                if _interrupt(pid, thread):
                    self._traced_threads.append(thread)
                elif procs.state_letter(thread) not in _STILL_STATES:
                    untraceable.add(pid)
            _wait_until_still([thread for pid, thread in found if pid not in untraceable])
            for pid in sorted(untraceable, key=procs.birth_order):
                _send_signal(pid, signal.SIGSTOP)
                self._signalled_processes.append(pid)
                _wait_until_still(procs.threads_of(pid))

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
        for pid in reversed(self._signalled_processes):
            _send_signal(pid, signal.SIGCONT)
            _wait_until_continued(pid)
        _stragglers.update(self._traced_threads)
        release_stragglers()


def _send_signal(pid: int, number: signal.Signals) -> None:
    """Send a signal to a process, or under gVisor to its whole group at once.

    gVisor hangs up on a daemon's group if one member ends while another is stopped.
    """
    with contextlib.suppress(ProcessLookupError):
        procs.kill(-os.getpgid(pid) if identity.is_under_gvisor() else pid, number)


def _interrupt(pid: int, thread: int) -> bool:
    """Attach to a thread of the process `pid` and ask it to stop. Return whether that worked."""
    if ptrace.interrupt(thread):  # It is a straggler.
        return True
    # Another thread may have taken over a straggler's id, by starting a new program.
    _forget(thread)
    with system.as_owner_of(pid):
        is_attached = ptrace.attach(thread)
    return is_attached and ptrace.interrupt(thread)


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
    """Let each traced thread that has stopped go on.

    A thread can be released only once it has stopped, which the guest hears of by SIGCHLD.
    """
    # A traced thread that starts a new program stops under another id than it had.
    _stragglers.update(procs.stopped_traced_threads)
    procs.stopped_traced_threads.clear()
    for thread in list(_stragglers):
        if stop := ptrace.stop_of(thread):
            _release(thread, stop)
        elif procs.state_letter(thread) in _ENDED_STATES:
            # A thread that has ended cannot be detached. `procs.reap` passes it on to its parent.
            _forget(thread)


def _release(thread: int, stop: ptrace.TraceStop) -> None:
    """Let a stopped thread go on. One whose write was cut short stays traced until that is done."""
    cut_write = _cut_writes.get(thread) or CutWrite.find(thread)
    if cut_write and cut_write.goes_on_after(stop):
        _cut_writes[thread] = cut_write
        ptrace.run_to_system_call(thread, stop)
    else:
        ptrace.detach(thread, stop)
        _forget(thread)


def _forget(thread: int) -> None:
    """Take note that a thread is traced no more."""
    _stragglers.discard(thread)
    _cut_writes.pop(thread, None)
