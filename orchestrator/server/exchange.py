"""Runs a request's blocking work in a thread, and carries what that sends to the event loop."""

import asyncio
import concurrent.futures
import contextvars
import dataclasses
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
# A thread waits once this many of its pieces have yet to be sent.
_MAX_UNSENT = 8
_POLL_SECONDS = 0.2
# Threads are made only as they are needed. The limits on each tenant keep their number down.
_threads = concurrent.futures.ThreadPoolExecutor(100_000, "request")
# This gets the lines of progress of the work that runs in a context.
reporter: contextvars.ContextVar[Callable[[str], None]] = contextvars.ContextVar("reporter")


class ClientGone(Exception):
    """The client has hung up, or may no longer be served."""


@dataclasses.dataclass(frozen=True)
class Finished:
    """The value that an exchange's work has returned."""

    value: Any


def report(line: str) -> None:
    """Pass a line of progress to the client whose request the calling thread works for, if any."""
    reporter.get(lambda _: None)(line)


def in_worker_thread(work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    """Start blocking work in a thread, with the current context, and return its future."""
    context = contextvars.copy_context()
    return asyncio.get_running_loop().run_in_executor(_threads, context.run, work, *arguments)


class Exchange:
    """One request's work. The event loop calls `start`, `next` and `close`, and the work `send`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._arrived: asyncio.Queue[bytes | asyncio.Future[Any] | ClientGone] = asyncio.Queue()
        self._room = threading.Semaphore(_MAX_UNSENT)
        # This is set once nobody waits for the work any more.
        self.abandoned = threading.Event()
        # The work is to give up once this is set.
        self.stop = threading.Event()
        # If this is true, the work goes on when its client hangs up, since a retry may come.
        self.outlasts_client = False
        self.work: asyncio.Future[Any] | None = None

    def start(self, work: Callable[[], Any]) -> None:
        """Begin the work."""
        self.work = in_worker_thread(work)
        self.work.add_done_callback(self._note_end)

    def _note_end(self, work: asyncio.Future[Any]) -> None:
        """Pass the work's outcome to `next`."""
        work.exception()  # An error that nobody waits for any more needs no entry in the log.
        self._arrived.put_nowait(work)

    def offer(self, piece: bytes) -> bool:
        """Queue bytes for the client, after waiting for room. Return False if it has gone."""
        while not self.abandoned.is_set():
            if self._room.acquire(timeout=_POLL_SECONDS):
                self._loop.call_soon_threadsafe(self._arrived.put_nowait, piece)
                return True
        return False

    def send(self, piece: bytes) -> None:
        """Queue bytes for the client, after waiting for room. Raises `ClientGone`."""
        if not self.offer(piece):
            raise ClientGone

    def note_client_gone(self) -> None:
        """Have `next` raise `ClientGone`."""
        self._arrived.put_nowait(ClientGone())

    async def next(self, seconds: float | None) -> bytes | Finished | None:
        """Return the work's next piece or its end, or None if neither comes in so many seconds.

        Raises what the work raised, or `ClientGone`.
        """
        try:
            async with asyncio.timeout(seconds):
                item = await self._arrived.get()
        except TimeoutError:
            return None
        if isinstance(item, ClientGone):
            raise item
        if isinstance(item, bytes):
            self._room.release()
            return item
        return Finished(item.result())

    def close(self, must_stop: bool) -> None:
        """Stop waiting for the work, and stop that too if it `must_stop` or cannot go on alone."""
        self.abandoned.set()
        if must_stop or not self.outlasts_client:
            self.stop.set()
