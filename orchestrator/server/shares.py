"""Limits what one tenant may take of one server: requests a second, open requests, and bytes."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterator

from fumehood.orchestrator.api.http.wire_errors import RateLimited
from fumehood.sandbox.config.values import MIB

# A tenant that has been quiet may send this many seconds' worth of requests at once.
_BURST_SECONDS = 10
# A request waits this long at most for its turn. One that is refused waits as long for that, so
# that a client which ignores the refusal still cannot keep the server busy.
_MAX_WAIT_SECONDS = 1
MAX_OPEN_REQUESTS = 2048
# The bodies of a tenant's open requests may have this many bytes in memory, and in files.
_MAX_BODY_BYTES = {True: 256 * MIB, False: 16384 * MIB}


class TenantShare:
    """What one tenant has in use. Only the event loop calls its methods, other than `holding`."""

    def __init__(self, rate: float) -> None:
        """Allow `rate` requests a second."""
        self.rate = rate
        # At the allowed rate, the requests so far would have lasted until this monotonic time.
        self._busy_until = 0.0
        self._open_requests = 0
        self._body_bytes = {True: 0, False: 0}
        self._is_counting = threading.Lock()

    async def wait_for_turn(self) -> None:
        """Wait until the tenant's rate allows a request, or raise `RateLimited`."""
        now = time.monotonic()
        start = max(self._busy_until, now)
        wait = start - now - _BURST_SECONDS
        if wait > _MAX_WAIT_SECONDS:
            await asyncio.sleep(_MAX_WAIT_SECONDS)
            raise RateLimited(f"The tenant may send {self.rate:g} requests a second. Slow down.")
        self._busy_until = start + 1 / self.rate
        if wait > 0:
            await asyncio.sleep(wait)

    @contextlib.contextmanager
    def open_request(self) -> Iterator[None]:
        """Count a request as open for a block. Raises `RateLimited` if too many are."""
        if self._open_requests >= MAX_OPEN_REQUESTS:
            raise RateLimited(f"The tenant has {MAX_OPEN_REQUESTS:,} requests open. Try later.")
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1

    @contextlib.contextmanager
    def holding(self, size: int, is_in_memory: bool) -> Iterator[None]:
        """Count some bytes of a body for a block. Raises `RateLimited` if there is no room."""
        with self._is_counting:
            if self._body_bytes[is_in_memory] + size > _MAX_BODY_BYTES[is_in_memory]:
                raise RateLimited("The tenant is moving too much at once. Try later.")
            self._body_bytes[is_in_memory] += size
        try:
            yield
        finally:
            with self._is_counting:
                self._body_bytes[is_in_memory] -= size
