"""A worker's Prometheus metrics, which cost nothing until they are turned on."""

from collections.abc import Callable
from typing import Any

from fumehood.sandbox.telemetry import metrics_server

# These are the upper bounds of every histogram's buckets, in seconds.
_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)
# Each histogram has a name, a help text and the names of its labels.
_HISTOGRAMS = (
    ("queue_wait", "From a call's submission to its start.", ()),
    ("call", "From a call's start to its commit.", ("tool",)),
    ("restore", "Unpacking a checkpoint in a new container.", ()),
)


class Metrics:
    """A worker's Prometheus metrics. Nothing is recorded before `serve` has been called."""

    def __init__(self) -> None:
        self._meters: dict[str, Any] = {}

    def serve(self, address: str, count_live_sandboxes: Callable[[], float]) -> None:
        """Start recording metrics, and serve them over HTTP in the background.

        `address` is HOST:PORT, or a PORT alone, which listens on loopback only.
        """
        import prometheus_client as prometheus

        meters: dict[str, Any] = {}
        for name, help_text, labels in _HISTOGRAMS:
            meters[name] = prometheus.Histogram(
                f"fumehood_{name}_seconds", help_text, labels, buckets=_BUCKETS
            )
        meters["results"] = prometheus.Counter("fumehood_results", "By error code.", ("code",))
        live_sandboxes = prometheus.Gauge("fumehood_live_sandboxes", "Held by this worker.")
        live_sandboxes.set_function(count_live_sandboxes)
        metrics_server.listen(address)
        self._meters = meters

    def record_call(self, tool: str, code: str, waited: float, seconds: float) -> None:
        """Record a finished call of `tool`, which queued for `waited` seconds and took `seconds`.

        `code` is the result's error code, or "ok".
        """
        if self._meters:
            self._meters["queue_wait"].observe(waited)
            self._meters["call"].labels(tool).observe(seconds)
            self._meters["results"].labels(code).inc()

    def record_restore(self, seconds: float) -> None:
        """Record how many `seconds` it took to restore a checkpoint into a new container."""
        if self._meters:
            self._meters["restore"].observe(seconds)
