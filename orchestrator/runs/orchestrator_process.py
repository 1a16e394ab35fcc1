"""An orchestrator: drives queued runs, many at once, and those whose owner died."""

import contextlib
import logging
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable

from fumehood.orchestrator.model.messages_api import Model
from fumehood.orchestrator.runs import lifecycle, run_metrics
from fumehood.orchestrator.runs.driver import CAPACITY, Driver, Drivers, stop_all
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.calls import Deposed
from fumehood.sandbox.config.settings import NO_KEY, has_model_key
from fumehood.tools.result import Failure

log = logging.getLogger("fumehood")


def serve(
    backend: Backend,
    capacity: int = CAPACITY.default,
    ready: Callable[[], None] = lambda: None,
    metrics_address: str | None = None,
) -> None:
    """Be an orchestrator until SIGTERM or SIGINT. Raises `Failure` if there is no model key.

    Runs then go back to the queue, and their calls go on meanwhile.
    """
    if not has_model_key():
        raise Failure(NO_KEY)
    orchestrator = _Orchestrator(backend, capacity)
    if metrics_address:
        orchestrator.serve_metrics(metrics_address)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: orchestrator.stopping.set())
    orchestrator.run(ready)


class _Orchestrator:
    def __init__(self, backend: Backend, capacity: int) -> None:
        self._id = f"{socket.gethostname().partition('.')[0]}-{secrets.token_hex(3)}"
        self._backend, self._capacity, self._model = backend, capacity, Model()
        self._drivers = Drivers()
        self.stopping = threading.Event()

    def serve_metrics(self, address: str) -> None:
        backend = Backend()
        backend.be_patient(1)  # a scrape must not wait out an outage
        gauges = {
            "driven_runs": ("Driven here, without their children.", lambda: len(self._drivers)),
            "queued_runs": (
                "Waiting for an orchestrator.",
                lambda: len(backend.runs.unowned(5000)),
            ),
            "queued_sandboxes": (
                "Waiting for a worker.",
                lambda: backend.status()["waiting_sandboxes"],
            ),
        }
        run_metrics.serve(address, gauges)

    def run(self, ready: Callable[[], None]) -> None:
        backend = self._backend
        backend.runs.orchestrators(alive=self._id)
        backend.be_patient(float("inf"))
        log.info("orchestrator ready", extra={"orchestrator": self._id})
        ready()
        threading.Thread(target=self._poll, daemon=True).start()
        self.stopping.wait()
        backend.be_patient(5)
        stop_all(self._drivers, "handover")
        backend.runs.orchestrators(gone=self._id)
        backend.close()

    def _poll(self) -> None:
        runs, beaten = self._backend.runs, 0.0
        while not self.stopping.wait(0.1):
            try:
                if time.monotonic() - beaten > 1:
                    beaten = time.monotonic()
                    runs.orchestrators(alive=self._id)
                room = self._capacity - len(self._drivers)
                for run in runs.unowned(room) if room > 0 else ():
                    self._take(run)
            except Exception as error:
                log.warning("poll failed", extra={"error": repr(error)})
                self.stopping.wait(1)

    def _take(self, run: str) -> None:
        if lease := self._backend.runs.claim(run, as_orchestrator=True):
            with contextlib.suppress(Deposed):  # this process was frozen for longer than the lease
                owned = lifecycle.reopen(self._backend, lease)
                Driver(owned, self._drivers, self._model, may_leave=True)
