"""An orchestrator's Prometheus metrics. They record nothing before `serve`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from fumehood.sandbox.telemetry import metrics_server
from fumehood.tools.result import Failure

_BUCKETS = (0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)
_meters: dict[str, Any] = {}


def serve(address: str, gauges: Mapping[str, tuple[str, Callable[[], float]]]) -> None:
    """`gauges` has each one's help and its reading, by name. Raises `Failure`."""
    import prometheus_client as prometheus

    for name, (text, read) in gauges.items():
        prometheus.Gauge(f"fumehood_{name}", text).set_function(_or_unknown(read))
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


def _or_unknown(read: Callable[[], float]) -> Callable[[], float]:
    def reading() -> float:
        try:
            return read()
        except Failure:  # Redis is away, and the other metrics still count
            return math.nan

    return reading


def spent(model: str, usage: Mapping[str, int], cost: float | None) -> None:
    if _meters:
        _meters["cost"].labels(model).inc(cost or 0)
        for kind, count in usage.items():
            _meters["tokens"].labels(model, kind.removesuffix("_tokens")).inc(count)


def answered(model: str, seconds: float) -> None:
    if _meters:
        _meters["seconds"].labels(model).observe(seconds)
