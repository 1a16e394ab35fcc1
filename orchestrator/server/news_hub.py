"""Hears the news of all runs on one connection, so that a follower needs no thread of its own."""

import asyncio
import collections
import contextlib
import json
import threading
from collections.abc import Iterator

from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.run_lease import News

# A follower that is this far behind misses live events. It still gets all that are journaled.
_MAX_UNREAD = 256
_POLL_SECONDS = 0.5


class NewsHub:
    """Passes each run's news to its followers on one server."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._followers: dict[bytes, set[asyncio.Queue[News | None]]] = collections.defaultdict(set)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """For a block, have a thread pass the news on to the running event loop."""
        loop = asyncio.get_running_loop()
        subscription = self._backend.news_of_all_runs()
        is_over = threading.Event()

        def listen() -> None:
            """Pass on each message that some follower waits for, until the block is over."""
            with contextlib.closing(subscription), contextlib.suppress(RuntimeError):
                while not is_over.is_set():
                    received = subscription.next_with_channel(_POLL_SECONDS)
                    if received and received[0] in self._followers:
                        loop.call_soon_threadsafe(self._deliver, *received)

        threading.Thread(target=listen, name="news", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def _deliver(self, channel: bytes, message: bytes) -> None:
        """Give some news to each follower of its run."""
        news = json.loads(message)
        for inbox in self._followers.get(channel, ()):
            if inbox.qsize() < _MAX_UNREAD:
                inbox.put_nowait(news)
            elif inbox.qsize() == _MAX_UNREAD:
                inbox.put_nowait(None)

    @contextlib.contextmanager
    def following(self, channel: str) -> Iterator[asyncio.Queue[News | None]]:
        """Yield a queue that gets a channel's news. None in it means that some was left out."""
        inbox: asyncio.Queue[News | None] = asyncio.Queue()
        key = channel.encode()
        self._followers[key].add(inbox)
        try:
            yield inbox
        finally:
            self._followers[key].remove(inbox)
            if not self._followers[key]:
                del self._followers[key]
