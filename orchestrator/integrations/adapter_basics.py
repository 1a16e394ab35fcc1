"""What the adapters for other people's harnesses share."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from fumehood.orchestrator.client.client import Client
from fumehood.orchestrator.client.sandbox import Sandbox
from fumehood.sandbox.contract.protocol import STDERR, STDOUT
from fumehood.tools.spec import MAX_TIMEOUT

T = TypeVar("T")


class TextOutcome(NamedTuple):
    """How a program ended, with its output as text."""

    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool
    # If true, the start of some output was dropped.
    is_cut: bool


@functools.cache
def shared_client() -> Client:
    """Return the one client that all sandboxes of this process use, which is made on first use."""
    return Client()


def start_sandbox(client: Client, name: str | None, keywords: Mapping[str, Any]) -> Sandbox:
    """Return a new sandbox whose container has started. One that fails to start is removed.

    So a policy that is refused raises `Failure` before any model is asked.
    """
    box = client.sandbox(name, **keywords)
    try:
        box.exec(["true"])
    except BaseException:
        box.remove()
        raise
    return box


def run_for_text(
    box: Sandbox, argv: Sequence[str], limit: int, timeout: float | None, **keywords: Any
) -> TextOutcome:
    """Run a program, and keep the last `limit` bytes of its stdout, and of its stderr.

    With no `timeout` it may take as long as any call may. The keywords are those of `Sandbox.exec`.
    """
    tails = {STDOUT: bytearray(), STDERR: bytearray()}
    sizes = dict.fromkeys(tails, 0)

    def keep_tail(stream: int, offset: int, data: bytes) -> None:
        """Add a piece of stdout or stderr to what is kept, and drop all but the last bytes."""
        tail = tails[stream]
        if offset == 0:  # The output starts over if the program is run again.
            tail.clear()
        tail.extend(data)
        del tail[:-limit]
        sizes[stream] = offset + len(data)

    seconds = min(timeout or MAX_TIMEOUT, MAX_TIMEOUT)
    done = box.exec(argv, timeout=seconds, on_output=keep_tail, capture=False, **keywords)
    stdout, stderr = (tail.decode(errors="replace") for tail in tails.values())
    return TextOutcome(done.exit_code, stdout, stderr, done.timed_out, max(sizes.values()) > limit)


async def to_its_end(work: Callable[[], T]) -> T:
    """Run `work` in a thread, and return its value.

    The work is not left half done when the task is cancelled, and never waits for a free thread.
    """
    import anyio.to_thread

    return await anyio.to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))
