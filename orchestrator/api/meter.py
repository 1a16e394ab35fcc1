"""Reports how a long transfer is getting on."""

import time

from fumehood.orchestrator.api.interface import Report
from fumehood.sandbox.config.values import show_size

_FIRST_REPORT_SECONDS = 1
_MAX_SECONDS_BETWEEN_REPORTS = 10


class Meter:
    """Reports a long transfer's progress, less and less often."""

    def __init__(self, report: Report, doing: str) -> None:
        """Start the clock. Each line for `report` starts with `doing`, such as "copying in src"."""
        self._report = report
        self._doing = doing
        self._bytes_done = 0
        self._began = time.monotonic()
        self._next_report_at = self._began + _FIRST_REPORT_SECONDS

    def add(self, size: int) -> None:
        """Count `size` more bytes as transferred, and report the total if a report is due."""
        self._bytes_done += size
        now = time.monotonic()
        if now > self._next_report_at:
            self._next_report_at = now + min(now - self._began, _MAX_SECONDS_BETWEEN_REPORTS)
            self._report(f"{self._doing}: {show_size(self._bytes_done)}")
