"""OpenTelemetry spans. They hold ids, names and counts, and nothing that was said or written.

Tracing is on if the program has set up OpenTelemetry's SDK, or if the `otel` extra is installed and
an OTLP endpoint is set. Otherwise none of it is even imported.
"""

import contextlib
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_setting_up = threading.Lock()


@functools.cache
def _export() -> None:
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or "fumehood"}
        provider = TracerProvider(resource=Resource.create(service))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)


@functools.cache
def _is_asked_for() -> bool:
    with contextlib.suppress(ModuleNotFoundError):
        exporter = "opentelemetry.exporter.otlp.proto.http"
        return any(map(os.environ.get, _ENDPOINTS)) and bool(importlib.util.find_spec(exporter))
    return False


def is_on() -> bool:
    """Whether spans are made."""
    if _is_asked_for():
        with _setting_up:
            _export()
    return "opentelemetry.sdk.trace" in sys.modules


def _propagator() -> Any:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()


def current() -> str:
    """The `traceparent` of this thread's span, or nothing."""
    carrier: dict[str, str] = {}
    if is_on():
        _propagator().inject(carrier)
    return carrier.get("traceparent", "")


@contextlib.contextmanager
def span(name: str, parent: str = "") -> Iterator[dict[str, Any]]:
    """Below `parent`, or else this thread's span. What the block puts in the dict is recorded.

    A value for "error.type" marks the span as failed.
    """
    facts: dict[str, Any] = {}
    if not is_on():
        yield facts
        return
    from opentelemetry import trace

    with trace.get_tracer("fumehood").start_as_current_span(
        name,
        _propagator().extract({"traceparent": parent}) if parent else None,
        record_exception=False,
        set_status_on_exception=False,
    ) as started:
        try:
            yield facts
        finally:
            started.set_attributes({k: v for k, v in facts.items() if v is not None})
            if facts.get("error.type"):
                started.set_status(trace.StatusCode.ERROR)
