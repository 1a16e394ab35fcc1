"""Lets asyncio code wait for blocking work, with no twin classes."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


async def in_thread(work: Callable[[threading.Event], T]) -> T:
    """Run `work` in its own thread. Its event is set if the waiting task is cancelled."""
    import asyncio

    # Not asyncio's shared pool, whose few threads would cap the number of calls at once.
    stop, pool = threading.Event(), concurrent.futures.ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(pool.submit(work, stop))
    finally:
        stop.set()
        pool.shutdown(wait=False)
