"""What S3's refusals become. The server here only refuses, for so many requests."""

import http.server
import threading
import time

import pytest

from fumehood.orchestrator import Failure
from fumehood.sandbox.checkpoints.store import BucketStore

REFUSAL = """<?xml version="1.0" encoding="UTF-8"?>
<Error><Code>{}</Code><Message>In its own words.</Message><Token-0>a-secret</Token-0></Error>"""


@pytest.fixture
def refusing(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.asked.append(time.monotonic())
            status, code = server.answers.pop(0) if server.answers else (200, "")
            body = REFUSAL.format(code).encode() * bool(code)
            self.send_response(status)
            self.send_header("ETag", "x")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.answers = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        yield server
        server.shutdown()


def test_the_cause_is_named_without_the_token(refusing):
    refusing.answers = [(400, "ExpiredToken")]
    with pytest.raises(OSError, match=r"^ExpiredToken: In its own words\.$"):
        BucketStore("s3://bucket/prefix").put("name", b"data")


def test_a_busy_service_is_given_time(refusing):
    refusing.answers = [(503, "SlowDown")] * 2
    BucketStore("s3://bucket/prefix").put("name", b"data")
    first, _, last = refusing.asked
    assert last - first >= 1


def test_a_profile_is_refused_by_name(refusing, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(Failure, match="does not read AWS_PROFILE"):
        BucketStore("s3://bucket/prefix")
