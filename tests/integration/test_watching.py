"""An orchestrator's metrics, and spans that go on into workers."""

import re
import urllib.request

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.fake_api import DONE, bash, use
from tests.support.fleet import free_port
from tests.support.websites import Site


def test_metrics_count_and_a_run_is_one_trace(fleet, model, tmp_path):
    api = model([[use("agent_helper", task="Help.")], [bash("echo swordfish; false")], DONE, DONE])
    (helper := tmp_path / "helper.toml").touch()
    with Site({"/v1/traces": (200, {}, b"")}) as collector:
        env, port = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}, free_port()
        servers = [
            fleet.worker(env=env),
            fleet.serve("orchestrator", "--metrics", port, env=env | api.env),
        ]
        outcome = fleet.client.submit("Say swordfish.", subagents=helper).wait()
        page = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        for server in servers:
            fleet.drain(server)

    def total(name):
        return sum(map(float, re.findall(rf"(?m)^fumehood_{name}(?:{{.*}})? (\S+)$", page)))

    assert (total("model_tokens_total"), total("model_seconds_count")) == (outcome.tokens, 4)
    assert round(total("model_dollars_total") - outcome.cost, 9) == 0
    assert all(f"fumehood_queued_{what} 0.0" in page for what in ("runs", "sandboxes"))
    spans = {
        span.span_id: span
        for request in collector.seen
        for resource in ExportTraceServiceRequest.FromString(request.body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    }
    span, line = next(span for span in spans.values() if span.name == "call bash"), []
    assert span.status.code == span.status.STATUS_CODE_ERROR
    while span:
        line, span = [span.name, *line], spans.get(span.parent_span_id)
    assert line == ["run", "turn", "run", "turn", "call bash"]
    assert not any(b"swordfish" in request.body for request in collector.seen)
