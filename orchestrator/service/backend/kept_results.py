"""Keeps the results of calls that have a key for a while, so that a retry runs nothing again."""

import collections
import json
import time
from typing import NamedTuple

from fumehood.orchestrator.service.backend.sessions import KEY_SECONDS
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.queue.caller_ledger import CallerLedger
from fumehood.tools.result import Result

# Past this many bytes of one tenant's results, the oldest give way to `_NO_LONGER_KEPT`.
_MAX_BYTES = 32 * MIB
# A result of no more than this many bytes is not worth replacing.
_SMALL_BYTES = 1024
_BATCH_SIZE = 1000
_NO_LONGER_KEPT = Result.failed(
    "outcome_unknown", "This call has run already, and its result is no longer kept."
)


class _Kept(NamedTuple):
    """A call whose result was read at a time of the monotonic clock."""

    sandbox: str
    call: str
    read_at: float


class KeptResults:
    """The results that this process has read and left in Redis. Were it to die, they last a day.

    Any thread may call `add`, but only one `trim`.
    """

    def __init__(self, ledger: CallerLedger) -> None:
        self._ledger = ledger
        self._kept: collections.deque[_Kept] = collections.deque()
        # Each call with a large result is here, with that result's size.
        self._large: collections.deque[tuple[_Kept, int]] = collections.deque()

    def add(self, sandbox: str, call: str, result: Result | None) -> None:
        """Note that a call's result has been read, or has been given up on."""
        kept = _Kept(sandbox, call, time.monotonic())
        self._kept.append(kept)
        size = len(json.dumps([result.content, result.data])) if result else 0
        if size > _SMALL_BYTES:
            self._large.append((kept, size))

    def trim(self) -> None:
        """Delete the results whose time is over, and replace those for which there is no room."""
        long_ago = time.monotonic() - KEY_SECONDS
        while self._large and self._large[0][0].read_at < long_ago:
            self._large.popleft()
        total = sum(size for _, size in self._large.copy())
        while total > _MAX_BYTES:
            oldest, size = self._large.popleft()
            total -= size
            self._ledger.replace_result(oldest.call, result=_NO_LONGER_KEPT)
        expired = []
        while self._kept and self._kept[0].read_at < long_ago:
            expired.append(self._kept.popleft()[:2])
        for start in range(0, len(expired), _BATCH_SIZE):
            self._ledger.forget(expired[start : start + _BATCH_SIZE])
