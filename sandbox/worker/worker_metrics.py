"""Prometheus metrics that cost nothing until they are turned on."""

from collections.abc import Callable
from typing import Any

from fumehood.sandbox.telemetry import metrics_server

_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)


class Metrics:
    """A worker's meters. They record nothing before `serve`."""

    def __init__(self) -> None:
        self._meters: dict[str, Any] = {}

    def serve(self, address: str, live: Callable[[], float]) -> None:
        """Listen on PORT, which is loopback only, or on HOST:PORT."""
        import prometheus_client as prometheus

        meters: dict[str, Any] = {
            name: prometheus.Histogram(f"fumehood_{name}_seconds", text, labels, buckets=_BUCKETS)
            for name, text, labels in (
                ("queue_wait", "From a call's submission to its start.", ()),
                ("call", "From a call's start to its commit.", ("tool",)),
                ("restore", "Unpacking a checkpoint in a new container.", ()),
            )
        }
        meters["results"] = prometheus.Counter("fumehood_results", "By error code.", ("code",))
        prometheus.Gauge("fumehood_live_sandboxes", "Held by this worker.").set_function(live)
        metrics_server.listen(address)
        self._meters = meters

    def call(self, tool: str, code: str, waited: float, seconds: float) -> None:
        if self._meters:
            self._meters["queue_wait"].observe(waited)
            self._meters["call"].labels(tool).observe(seconds)
            self._meters["results"].labels(code).inc()

    def restore(self, seconds: float) -> None:
        if self._meters:
            self._meters["restore"].observe(seconds)
