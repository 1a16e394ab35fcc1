import json
import time

import httpx
import pytest

from fumehood.tools import Failure, TransientError
from fumehood.tools.web import web_search


def ask(backend, status, body):
    """The hosted services' addresses are fixed, so their parsers get a transport with no socket."""
    transport = httpx.MockTransport(
        lambda _: httpx.Response(status, stream=httpx.ByteStream(body.encode()))
    )
    return web_search.search(
        httpx.Client(transport=transport), time.monotonic() + 5, backend, "query"
    )


HIT = {"title": "One & two", "url": "https://example.com/?a=1", "snippet": "The first hit"}


def test_duckduckgo():
    row = """<div class="result results_links {}"><h2><a class="result__a"
        href="//duckduckgo.com/l/?uddg=https%3A%2F%2Fexample.com%2F%3Fa%3D1&amp;rut=0">One &amp; two</a></h2>
        <a class="result__snippet">The <b>first</b> hit</a></div>"""
    assert ask("duckduckgo", 200, row.format("result--ad") + row.format("web-result")).data[
        "results"
    ] == [HIT]
    assert ask("duckduckgo", 200, '<div class="no-results">None</div>').content == "No results."


def test_brave():
    row = {
        "title": "One &amp; two",
        "url": HIT["url"],
        "description": "The <strong>first</strong> hit",
    }
    assert ask("brave", 200, json.dumps({"type": "search", "web": {"results": [row]}})).data[
        "results"
    ] == [HIT]
    assert ask("brave", 200, '{"type": "search"}').content == "No results."


@pytest.mark.parametrize("backend", ["duckduckgo", "brave", "https://search.example.com"])
@pytest.mark.parametrize(
    ("status", "body"),
    [
        (429, ""),
        (202, "<p>wait</p>"),
        (403, "no"),
        (200, ""),
        (200, "<div class='anomaly-modal__title'>"),
        (200, "{}"),
        (200, '{"results": [], "unresponsive_engines": [["x", "CAPTCHA"]]}'),
    ],
)
def test_a_rate_limit_or_a_block_page_is_never_no_results(backend, status, body):
    with pytest.raises((Failure, TransientError)):
        ask(backend, status, body)


def test_duckduckgo_gets_a_form_as_from_its_own_page():
    def answer(request):
        assert (request.method, request.content) == ("POST", b"q=a+b&b=")
        return httpx.Response(200, stream=httpx.ByteStream(b'<p class="no-results">'))

    client = httpx.Client(transport=httpx.MockTransport(answer))
    assert web_search.search(client, time.monotonic() + 5, "duckduckgo", "a b").success
