"""An orchestrator's Prometheus metrics. They record nothing before `serve`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from fumehood.sandbox.telemetry import metrics_server
from fumehood.tools.result import Failure

_BUCKETS = (0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)
_meters: dict[str, Any] = {}


def serve(address: str, gauges: Mapping[str, tuple[str, Callable[[], float]]]) -> None:
    """Begin to record metrics, and serve them at `address`.

    `gauges` has each gauge's help text and the function that reads it, by the gauge's name. Raises
    `Failure` if the address cannot be used.
    """
    import prometheus_client as prometheus

    for name, (text, read) in gauges.items():
        prometheus.Gauge(f"fumehood_{name}", text).set_function(_nan_on_failure(read))
    _meters.update(
        tokens=prometheus.Counter("fumehood_model_tokens", "By kind.", ("model", "kind")),
        cost=prometheus.Counter("fumehood_model_dollars", "Where the price is known.", ("model",)),
        seconds=prometheus.Histogram(
            "fumehood_model_seconds",
            "To a whole reply, with retries.",
            ("model",),
            buckets=_BUCKETS,
        ),
    )
    metrics_server.listen(address)


def _nan_on_failure(read: Callable[[], float]) -> Callable[[], float]:
    """Wrap a function that reads a gauge, so that it gives NaN where it would raise `Failure`."""

    def reading() -> float:
        """Return the gauge's value, or NaN if that cannot be read."""
        try:
            return read()
        except Failure:  # Redis is away, and the other metrics still count.
            return math.nan

    return reading


def record_usage(model: str, usage: Mapping[str, int], cost: float | None) -> None:
    """Count the tokens and the dollars of one request to a model, if metrics are served."""
    if _meters:
        _meters["cost"].labels(model).inc(cost or 0)
        for kind, count in usage.items():
            _meters["tokens"].labels(model, kind.removesuffix("_tokens")).inc(count)


def record_reply_time(model: str, seconds: float) -> None:
    """Record how long a model took to give a whole reply, if metrics are served."""
    if _meters:
        _meters["seconds"].labels(model).observe(seconds)
