"""Tries a repeatable tool again after a failure that may pass.

Only the type `TransientError` marks such a failure. The text of an error never does.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from fumehood.tools.decorator import TransientError
from fumehood.tools.result import Failure

T = TypeVar("T")
# These are the pauses before the second try and before the third.
_PAUSE_SECONDS = (0.5, 1.5)


def with_retries(
    try_once: Callable[[], T], repeatable: bool, deadline: float, cancel: threading.Event
) -> T:
    """Return the result of `try_once`, which is tried up to three times if it is `repeatable`.

    Only a TransientError leads to another try, after a pause that is at least as long as a server
    asked for. The error is raised as a Failure when no try is left, when the pause would reach
    `deadline` (a `time.monotonic` time), or when `cancel` is set. Other exceptions pass through.
    """
    pauses = list(_PAUSE_SECONDS) if repeatable else []
    tries = 0
    while True:
        tries += 1
        try:
            return try_once()
        except TransientError as error:
            # The web tools' ServerBusy has the seconds from the server's Retry-After header.
            retry_after = getattr(error, "retry_after", 0)
            # When no try is left, an endless pause fails the check against the deadline.
            pause = max(pauses.pop(0), retry_after) if pauses else math.inf
            if time.monotonic() + pause >= deadline or cancel.wait(pause):
                note = f" (tried {tries} times)" if tries > 1 else ""
                raise Failure(f"{error}{note}", "tool_failed") from None
