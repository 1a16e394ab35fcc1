"""One try of a call, with everything that a request's handler may use."""

import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.container.docker_connection import Container
from fumehood.sandbox.container.session import Sink
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.protocol import Request
from fumehood.sandbox.guest.messages import GuestTask, TaskEnd
from fumehood.sandbox.worker.caller_stream import Caller
from fumehood.sandbox.worker.facilities import Facilities
from fumehood.sandbox.worker.lanes.live_sandbox import LiveSandbox, Network

# A caller who watches is shown no more of a command's output after this many bytes.
_MAX_LIVE_BYTES = 4 * MIB
# A task that starts after the call's deadline gets this long.
_MIN_TASK_SECONDS = 0.001


@dataclass(slots=True)
class Attempt:
    """One try of a call on this worker.

    It keeps to one container, since a new one would lack the work of its earlier steps.
    """

    call_id: str
    request: Request
    sandbox: LiveSandbox
    network: Network
    # This is None if the request needs no container.
    container: Container | None
    # This is set when the call is cancelled.
    cancel: threading.Event
    caller: Caller
    began: float = field(default_factory=time.monotonic)

    @property
    def policy(self) -> Policy:
        """Return the policy that the worker granted to the call's sandbox."""
        return self.sandbox.policy

    @property
    def facilities(self) -> Facilities:
        """Return the worker's shared connections and settings."""
        return self.sandbox.facilities

    @property
    def deadline(self) -> float:
        """Return the `time.monotonic()` at which the call times out."""
        return self.began + self.request.timeout

    def run(
        self,
        task: GuestTask,
        sinks: Mapping[int, Sink] | None = None,
        stdin: Iterable[bytes] | None = None,
    ) -> TaskEnd:
        """Run a task in the guest, within the call's deadline, and return how the task ended.

        `sinks` take its output, by the kind of frame. Raises `Broken` if the container is lost.
        """
        assert self.container, "the request's traits say that it needs no container"
        seconds = max(self.deadline - time.monotonic(), _MIN_TASK_SECONDS)
        session = self.container.session
        # A file tool or a transfer must not be saved halfway.
        may_be_saved_halfway = task["op"] in ("bash", "python", "program", "services")
        return session.run(
            task,
            seconds,
            sinks,
            stdin,
            self.cancel,
            self.network.serve_own_port,
            meanwhile=self.save_other_work if may_be_saved_halfway else None,
        )

    def save_other_work(self) -> None:
        """Commit what terminals and background jobs have written, if that is due. Call it often."""
        self.sandbox.save_beside_call(self.call_id)

    def live_output_sink(self, stream: int) -> Sink:
        """Return a sink that shows a command's output to the caller as it comes, if it watches.

        `stream` says which output it is, such as `wire.STDOUT`.
        """
        offset = 0

        def show(data: bytes) -> None:
            """Pass a chunk of output to a caller who watches, unless 4 MiB have gone before it."""
            nonlocal offset
            if self.request.live and data and offset < _MAX_LIVE_BYTES:
                self.facilities.ledger.publish_output(
                    self.call_id, token=self.sandbox.token, stream=stream, offset=offset, data=data
                )
            offset += len(data)

        return show
