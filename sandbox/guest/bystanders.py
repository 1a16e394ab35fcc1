"""Tells whether anything but the running call and the services may have written a file.

Those others are terminals, spawned processes and the background jobs of earlier calls. Their work
is saved while a call runs. Such a save also holds a part of the call's own work, after which the
call cannot be run again from the state before it. So it is not made while they are all idle.
"""

from __future__ import annotations

from fumehood.sandbox.guest.confinement import procs, system


class Bystanders:
    """Remembers how much each such process had read and written when nothing was left to save."""

    def __init__(self, counts_io: bool) -> None:
        """Start with no processes. Unless the kernel `counts_io`, any process counts as busy."""
        self._counts_io = counts_io
        self._counts: dict[int, bytes] = {}
        # An attachment has started or ended, and may have come and gone between two looks.
        self._has_attachment_changed = False

    def note_attachment(self) -> None:
        """Take note that a spawned process has started or ended, or a person has reached a port."""
        self._has_attachment_changed = True

    def mark_saved(self, counts: dict[int, bytes]) -> None:
        """Take note that all is saved, up to when the processes had these `io_counts`, by pid."""
        self._counts = counts
        self._has_attachment_changed = False

    def were_busy(self, counts: dict[int, bytes]) -> bool:
        """Return whether a process has started, ended, read or written, given today's counts."""
        if self._has_attachment_changed or counts != self._counts:
            return True
        return bool(counts) and not self._counts_io


def io_counts(pid: int) -> bytes:
    """Return a process's counts of reads and writes, which include its ended children's.

    For a process that hides those, its count of page faults stands in.
    """
    with system.as_owner_of(pid):
        return procs.read_proc_file(pid, "io") or b"%d" % procs.page_faults(pid)
