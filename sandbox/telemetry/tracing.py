"""OpenTelemetry spans. They hold ids, names and counts, and nothing that was said or written.

Tracing is on if the program has set up OpenTelemetry's SDK, or if the `otel` extra is installed and
an OTLP endpoint is set. Otherwise OpenTelemetry is not even imported.
"""

import contextlib
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_EXPORTER_MODULE = "opentelemetry.exporter.otlp.proto.http"
_setup_lock = threading.Lock()


@functools.cache
def _set_up_exporter() -> None:
    """Send spans to the OTLP endpoint, unless the program has set a tracer provider of its own.

    Only the first call does anything.
    """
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
def _can_export() -> bool:
    """Return whether an OTLP endpoint is set in the environment, and its exporter is installed."""
    if not any(os.environ.get(variable) for variable in _ENDPOINT_VARIABLES):
        return False
    try:
        return importlib.util.find_spec(_EXPORTER_MODULE) is not None
    except ModuleNotFoundError:
        return False


def is_on() -> bool:
    """Return whether tracing is on. If the environment asks for it, first set up the exporter."""
    if _can_export():
        with _setup_lock:
            _set_up_exporter()
    return "opentelemetry.sdk.trace" in sys.modules


def _propagator() -> Any:
    """Return OpenTelemetry's reader and writer of W3C `traceparent` headers."""
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()


def current_traceparent() -> str:
    """Return the W3C `traceparent` of this thread's span, or "" with no span or no tracing."""
    carrier: dict[str, str] = {}
    if is_on():
        _propagator().inject(carrier)
    return carrier.get("traceparent", "")


@contextlib.contextmanager
def span(name: str, parent: str = "") -> Iterator[dict[str, Any]]:
    """Record the body of the `with` as a span called `name`, if tracing is on.

    `parent` is the `traceparent` of the parent span. If it is empty, this thread's span is the
    parent. The body gets a dict, and what it puts there becomes the span's attributes, except for
    values that are None. A value for "error.type" marks the span as failed.
    """
    attributes: dict[str, Any] = {}
    if not is_on():
        yield attributes
        return
    from opentelemetry import trace

    parent_context = _propagator().extract({"traceparent": parent}) if parent else None
    with trace.get_tracer("fumehood").start_as_current_span(
        name,
        parent_context,
        record_exception=False,
        set_status_on_exception=False,
    ) as active_span:
        try:
            yield attributes
        finally:
            given = {key: value for key, value in attributes.items() if value is not None}
            active_span.set_attributes(given)
            if attributes.get("error.type"):
                active_span.set_status(trace.StatusCode.ERROR)
