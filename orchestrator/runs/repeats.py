"""Notices a model that keeps making the same call, and keeps getting the same result."""

import collections
import dataclasses
import json
import re
from typing import Any

from fumehood.orchestrator.api.events import CallResult

# After a call has given the same result so many times, the model is warned. After as many more, the
# run fails.
_MAX_REPEATS = 4
# A call that sleeps is polling, which may rightly fail many times.
_SLEEPS = re.compile(r"\bsleep\b")


@dataclasses.dataclass
class RepeatCounter:
    """Counts the calls that have given the same result since the run last got anywhere."""

    # One call has given the same result this many times, and no other has more often.
    most: int = 0
    # That result is a failure.
    is_of_a_failure: bool = False
    # The model was warned when `most` had this value.
    _warned_at: int = 0
    _counts: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    _seen_successes: set[int] = dataclasses.field(default_factory=set)

    @property
    def needs_warning(self) -> bool:
        """Return whether the model has repeated a call too often, and has not been told so."""
        return self.most >= _MAX_REPEATS and not self._warned_at

    @property
    def has_ignored_warning(self) -> bool:
        """Return whether the model has repeated a call too often since it was warned."""
        return bool(self._warned_at) and self.most >= self._warned_at + _MAX_REPEATS

    def note_warning(self) -> None:
        """Take note that the model has just been warned."""
        self._warned_at = self.most

    def forget(self) -> None:
        """Start the count afresh, because the run has got somewhere."""
        self._counts.clear()
        self.most = 0
        self._warned_at = 0

    def count(self, tool: str, input: Any, result: CallResult, has_changed_files: bool) -> None:
        """Count a call that gave the same result as before. Polling with `sleep` does not count.

        A success resets the counts if it changed a file, waited, or showed something new.
        """
        asked = json.dumps(input).replace("\\n", " ")
        key = hash((tool, asked, str(result["content"])))
        is_polling = bool(_SLEEPS.search(asked))
        if not result["error"]:
            if is_polling or has_changed_files or key not in self._seen_successes:
                self.forget()
            self._seen_successes.add(key)
        if is_polling:
            return
        self._counts[key] += 1
        if self._counts[key] > self.most:
            self.most = self._counts[key]
            self.is_of_a_failure = bool(result["error"])
