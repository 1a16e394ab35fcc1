"""One try of a call: all that an operation may use."""

import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fumehood.sandbox.config.options import MIB
from fumehood.sandbox.container.engine import Container
from fumehood.sandbox.container.session import Sink
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.protocol import Request
from fumehood.sandbox.guest.messages import GuestTask, TaskEnd
from fumehood.sandbox.worker.caller_stream import Caller
from fumehood.sandbox.worker.lanes.live_sandbox import LiveSandbox, Network
from fumehood.sandbox.worker.services import Services

_LIVE_BYTES = 4 * MIB


@dataclass(slots=True)
class Attempt:
    """It keeps to one container, since a new one would not hold its earlier steps' work."""

    id: str
    request: Request
    sandbox: LiveSandbox
    network: Network
    container: Container | None
    cancel: threading.Event
    caller: Caller
    began: float = field(default_factory=time.monotonic)

    @property
    def policy(self) -> Policy:
        return self.sandbox.policy

    @property
    def services(self) -> Services:
        return self.sandbox.services

    @property
    def deadline(self) -> float:
        return self.began + self.request.timeout

    def run(
        self,
        task: GuestTask,
        sinks: Mapping[int, Sink] | None = None,
        stdin: Iterable[bytes] | None = None,
    ) -> TaskEnd:
        """Run a task in the guest, within the call's deadline. Raises `Broken`."""
        assert self.container, "the request's traits say that it needs no container"
        seconds = max(self.deadline - time.monotonic(), 0.001)
        session = self.container.session
        return session.run(task, seconds, sinks, stdin, self.cancel, self.network.own_port)

    def live_output(self, stream: int) -> Sink:
        """A sink that shows a command's samples to a caller who watches."""
        offset = 0

        def show(data: bytes) -> None:
            nonlocal offset
            if self.request.live and data and offset < _LIVE_BYTES:
                self.services.ledger.show(
                    self.id, token=self.sandbox.token, stream=stream, offset=offset, data=data
                )
            offset += len(data)

        return show
