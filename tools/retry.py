"""Tries a repeatable tool again. Only a `TransientError` counts as worth it, never some text."""

import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from fumehood.tools.decorator import TransientError
from fumehood.tools.result import Failure

T = TypeVar("T")
_PAUSES = (0.5, 1.5)


def with_retries(
    attempt: Callable[[], T], repeatable: bool, deadline: float, cancel: threading.Event
) -> T:
    pauses = list(_PAUSES) if repeatable else []
    tries = 0
    while True:
        tries += 1
        try:
            return attempt()
        except TransientError as error:
            asked = getattr(error, "pause", 0)  # by a server's Retry-After
            pause = max(pauses.pop(0), asked) if pauses else math.inf
            if time.monotonic() + pause >= deadline or cancel.wait(pause):
                tried = f" (tried {tries} times)" if tries > 1 else ""
                raise Failure(f"{error}{tried}", "tool_failed") from None
