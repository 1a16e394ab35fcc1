"""An orchestrator: drives queued runs, many at once, and those whose owner died."""

import contextlib
import importlib
import logging
import math
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable

from fumehood.orchestrator.runs import ending, lifecycle, run_metrics
from fumehood.orchestrator.runs.driver import Drivers
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.calls import RunLeaseLost
from fumehood.sandbox.config.settings import has_any_model_key, missing_key
from fumehood.sandbox.contract.tenant_names import DEFAULT_TENANT
from fumehood.sandbox.contract.worker_config import OrchestratorOptions
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line

_HEARTBEAT_SECONDS = 1
# A run may last for hours, so any tenant but the default one leaves some room for the others.
_MAX_SHARE_OF_A_TENANT = 0.75
# The gauge of queued runs counts no further than this.
_MAX_COUNTED_RUNS = 5000
# An orchestrator that is stopping waits this long for a Redis that is away.
_SHUTDOWN_RETRY_SECONDS = 5
log = logging.getLogger("fumehood")


def serve(
    backend: Backend,
    options: OrchestratorOptions,
    ready: Callable[[], None] = lambda: None,
) -> None:
    """Be an orchestrator until SIGTERM or SIGINT, and call `ready` once it takes runs.

    At the signal, its runs go back to the queue, and their calls go on meanwhile. Raises `Failure`
    if there is no model key.
    """
    if not has_any_model_key():
        raise Failure(missing_key("anthropic"))
    # The SDK is loaded now, so that no run waits for it.
    importlib.import_module("fumehood.orchestrator.runs.loop")
    orchestrator = _Orchestrator(backend, options.capacity)
    if options.metrics:
        orchestrator.serve_metrics(options.metrics)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: orchestrator.stopping.set())
    orchestrator.run(ready)


class _Orchestrator:
    """Takes queued runs and drives up to `capacity` of them at once, until `stopping` is set."""

    def __init__(self, backend: Backend, capacity: int) -> None:
        self._id = f"{socket.gethostname().partition('.')[0]}-{secrets.token_hex(3)}"
        self._backend = backend
        self._capacity = capacity
        self._drivers = Drivers(may_leave=True)
        self.stopping = threading.Event()

    def serve_metrics(self, address: str) -> None:
        """Serve Prometheus metrics at `address`, with gauges of the driven runs and the queues."""
        backend = Backend()
        backend.set_retry_timeout(1)  # A scrape must not wait out an outage.
        gauges = {
            "driven_runs": ("Driven here, without their children.", lambda: len(self._drivers)),
            "queued_runs": (
                "Waiting for an orchestrator.",
                lambda: sum(map(len, backend.runs.unowned(_MAX_COUNTED_RUNS).values())),
            ),
            "queued_sandboxes": (
                "Waiting for a worker.",
                lambda: backend.status()["waiting_sandboxes"],
            ),
        }
        run_metrics.serve(address, gauges)

    def run(self, ready: Callable[[], None]) -> None:
        """Register, call `ready`, and drive runs until `stopping` is set. Then hand them over."""
        backend = self._backend
        backend.runs.orchestrators(alive=self._id)
        backend.set_retry_timeout(float("inf"))
        log.info("orchestrator ready", extra={"orchestrator": self._id})
        ready()
        threading.Thread(target=self._poll, daemon=True).start()
        self.stopping.wait()
        backend.set_retry_timeout(_SHUTDOWN_RETRY_SECONDS)
        self._drivers.stop_all("handover")
        backend.runs.orchestrators(gone=self._id)
        backend.close()

    def _poll(self) -> None:
        """Send heartbeats, and take queued runs while there is room, until `stopping` is set."""
        runs = self._backend.runs
        last_heartbeat = 0.0
        while not self.stopping.wait(0.1):
            try:
                if time.monotonic() - last_heartbeat > _HEARTBEAT_SECONDS:
                    last_heartbeat = time.monotonic()
                    runs.orchestrators(alive=self._id)
                self._take_queued_runs()
            except Exception as error:
                log.warning("poll failed", extra={"error": repr(error)})
                self.stopping.wait(1)

    def _take_queued_runs(self) -> None:
        """Take runs while there is room, each of the tenant that has the fewest here."""
        room = self._capacity - len(self._drivers)
        queued = self._backend.runs.unowned(room) if room > 0 else {}
        while queued and len(self._drivers) < self._capacity:
            driven = self._drivers.count_by_tenant()
            tenant = min(queued, key=driven.__getitem__)
            has_its_share = driven[tenant] >= math.ceil(self._capacity * _MAX_SHARE_OF_A_TENANT)
            if queued[tenant] and (tenant == DEFAULT_TENANT or not has_its_share):
                self._take(self._backend.for_tenant(tenant), queued[tenant].pop(0))
            else:
                del queued[tenant]

    def _take(self, backend: Backend, run: str) -> None:
        """Claim a queued run and drive it, unless another process was first.

        A run that cannot be opened is ended as failed.
        """
        lease = backend.runs.claim(run, as_orchestrator=True)
        if not lease:
            return
        # The lease is lost if this process was frozen for longer than it lasts.
        with contextlib.suppress(RunLeaseLost):
            try:
                owned = lifecycle.reopen(backend, lease)
            except RunLeaseLost:
                raise
            except Exception as error:
                log.warning("run not opened", extra={"run": run, "error": repr(error)})
                reason = f"The run could not be opened: {one_line(str(error) or repr(error), 400)}"
                ending.end_unreadable(backend, lease, "failed", reason)
            else:
                self._drivers.start(owned)
