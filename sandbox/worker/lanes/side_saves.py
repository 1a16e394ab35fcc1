"""Decides when to save what is written apart from the calls: by terminals, programs and jobs."""

import contextlib
import threading
import time
from collections.abc import Iterator

_INTERVAL_SECONDS = 2
# A job that never stops writing, such as a server with a log, is saved less and less often.
_MAX_INTERVAL_SECONDS = 60
# A caller who asks for a save waits this long for it to begin. A transfer allows none meanwhile.
_BEGIN_SECONDS = 5


class SideSaves:
    """The schedule of a workspace's saves between and during calls.

    The lease's thread makes the saves. The threads of attachments only ask for them.
    """

    def __init__(self) -> None:
        # This has a marker for each process that an attachment is running.
        self._attached_processes: set[object] = set()
        self._has_attached_process_ended = False
        self._interval = _INTERVAL_SECONDS
        self._looked_at = time.monotonic()
        # Each of these events is set when the next save begins.
        self._requests: list[threading.Event] = []
        self._save_in_progress = threading.Lock()

    @contextlib.contextmanager
    def tracking_attached_process(self) -> Iterator[None]:
        """Record that an attachment runs a process during the block, so that its work is saved."""
        marker = object()
        self._attached_processes.add(marker)
        try:
            yield
        finally:
            self._has_attached_process_ended = True
            self._attached_processes.remove(marker)

    @property
    def has_attached_work(self) -> bool:
        """Return whether an attachment runs a process, or has run one since the last save."""
        return bool(self._attached_processes) or self._has_attached_process_ended

    def is_due(self, has_background_processes: bool) -> bool:
        """Return whether it is time to look for something to save."""
        if self._has_attached_process_ended or self._requests:
            return True
        waited = time.monotonic() - self._looked_at
        if self._attached_processes:
            return waited > _INTERVAL_SECONDS
        return has_background_processes and waited > self._interval

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        """Mark a block that looks for changes and saves them. It answers all earlier requests."""
        with self._save_in_progress:
            self._has_attached_process_ended = False
            while self._requests:
                self._requests.pop().set()
            try:
                yield
            finally:
                self._looked_at = time.monotonic()

    def record_look(self, found_changes: bool) -> None:
        """Wait twice as long after a look that found changes, and briefly after any other."""
        slower = min(2 * self._interval, _MAX_INTERVAL_SECONDS)
        self._interval = slower if found_changes else _INTERVAL_SECONDS

    def record_call(self) -> None:
        """Start the wait anew, since a call's checkpoint has just saved everything."""
        self._interval = _INTERVAL_SECONDS
        self._looked_at = time.monotonic()

    def request_and_wait(self) -> None:
        """Ask for a save, and return once it is over, or if it has not begun in a few seconds."""
        begun = threading.Event()
        self._requests.append(begun)
        if begun.wait(_BEGIN_SECONDS):
            with self._save_in_progress:
                return
