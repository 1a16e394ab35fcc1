"""Lets asyncio code wait for blocking work."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


async def in_thread(work: Callable[[threading.Event], T]) -> T:
    """Run `work` in a thread of its own, and return its value or raise its exception.

    `work` gets an event that is set if the waiting task is cancelled, so that it can stop early.
    """
    stop = threading.Event()
    # The few threads of asyncio's shared pool would cap the number of calls at once.
    pool = concurrent.futures.ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(pool.submit(work, stop))
    finally:
        stop.set()
        pool.shutdown(wait=False)
