import gzip
import itertools
import json
import re
import threading
import time

import pytest

from fumehood.orchestrator import InvalidInput
from tests.support.fake_api import DONE, results, use
from tests.support.websites import Site, page


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        yield site


@pytest.fixture(scope="module")
def box(client, site):
    with client.sandbox(web=True, allow=site.address, search=site.url) as box:
        yield box


@pytest.fixture
def fetch(box, site):
    def fetch(route, timeout=None):
        site.routes["/page"], site.seen[:] = route, []
        return box.call("web_fetch", {"url": f"{site.url}/page"}, timeout)

    return fetch


def test_a_page_becomes_readable_text(fetch, site):
    html = (
        "<title>An error page?</title><style>p{}</style><nav>menu</nav><h1>Caf\xe9</h1><script>x()</script>"
        "<p>One &amp;\n two <a href='/next'>more</a><ul><li>a<li>b</ul><pre>if x:\n    y</pre>"
    )
    result = fetch(page(html.encode("latin-1"), "text/html; charset=ISO-8859-1"))
    body = f"# Café\n\nOne & two more <{site.url}/next>\n\n- a\n- b\n\nif x:\n    y"
    assert (result.success, result.content) == (True, f"An error page?\n{site.url}/page\n\n{body}")
    assert len(site.seen) == 1


@pytest.mark.parametrize(
    "kind",
    ["text/plain; charset=nonsense", "text/plain; charset=hex", "text/html", "application/json"],
)
def test_an_odd_charset_falls_back_to_utf_8(fetch, kind):
    assert fetch(page("é", kind)).content.endswith("é")


def test_size_is_bounded_after_decompression(fetch):
    bomb = gzip.compress(b"a " * (100 << 20), 1)
    for route in (
        page(bomb, "text/plain", **{"Content-Encoding": "gzip"}),
        (200, {}, itertools.repeat(b"a " * 50_000, 2000)),
    ):
        content = fetch(route).content
        assert len(content) <= 30_000
        assert "larger than 5 MiB" in content


def test_time_is_bounded(fetch):
    drip = (time.sleep(0.1) or b"x" for _ in range(100))
    assert fetch((200, {}, drip), 1).error.code == "timeout"


def test_only_transient_failures_are_retried_and_three_times_at_most(fetch, site):
    answers = iter([page("", status=503), page("", status=429), page("third")])
    assert fetch(lambda _: next(answers)).content.endswith("third")
    for route, tries, hint in (
        (page("", status=503), 3, "503"),
        (page("", status=404), 1, "404"),
        (page(b"%PDF", "application/pdf"), 1, "not text"),
        (page("", status=302, Location="/page"), 11, "redirects"),
    ):
        assert (hint in fetch(route).error.message, len(site.seen)) == (True, tries)


def test_the_policy_holds_for_every_hop(fetch, box):
    with Site(host="127.0.0.3") as other:
        result = fetch(page("", status=301, Location=other.url))
    assert (result.error.code, other.connections) == ("denied", 0)
    assert [attempt["allowed"] for attempt in result.network] == [True, False]
    assert fetch(page("", status=301, Location="file:///etc/passwd")).is_error
    for url in ("file:///etc/passwd", "example.com", "http://", "http://x:port"):
        assert box.call("web_fetch", {"url": url}).error.code == "invalid_input"


def test_fetches_of_a_turn_run_at_once(client, model, site):
    together = threading.Barrier(5, timeout=8)
    site.routes["/meet"] = lambda _: page(str(together.wait()))
    api = model([[use("web_fetch", url=f"{site.url}/meet") for _ in range(5)], DONE])
    client.start("Go.", web=True, allow=site.address).wait()
    assert sorted(result["content"][-1] for result in results(api.requests[1])) == list("01234")


def test_the_web_tools_need_an_allowed_host(client, model):
    model([])
    with pytest.raises(InvalidInput, match="--allow"):
        client.start("Go.", web=True)


def test_searxng(box, site):
    rows = [
        {"title": f"T{n}", "url": f"https://example.com/{n}", "content": "An\nerror"}
        for n in range(9)
    ]
    site.routes["/search"] = page(json.dumps({"results": rows}), "application/json")
    found = box.call("web_search", {"query": "a&b", "max_results": 2}).data["results"]
    assert found == [
        {"title": f"T{n}", "url": f"https://example.com/{n}", "snippet": "An error"} for n in (0, 1)
    ]
    assert site.seen[-1].path == "/search?q=a%26b&format=json"


@pytest.mark.parametrize(
    ("body", "kind", "wanted"),
    [
        ("“quoted” – €".encode("cp1252"), "text/html; charset=iso-8859-1", "“quoted” – €"),  # noqa: RUF001
        ("<meta charset=shift_jis><p>①<p>末尾".encode("cp932"), "text/html", "①\n\n末尾"),
        ("é".encode("utf-16"), "text/plain; charset=utf-8", "é"),
    ],
)
def test_a_page_is_decoded_as_a_browser_would(fetch, body, kind, wanted):
    assert fetch(page(body, kind)).content.endswith(wanted)


def test_a_long_page_can_be_paged(box, site):
    site.routes["/long"] = page(
        "".join(f"<h2>Section {n}</h2><p>{'word ' * 200}" for n in range(100))
    )
    offset, text = 0, ""
    while offset is not None:
        part = box.call("web_fetch", {"url": f"{site.url}/long", "offset": offset}).text
        more = re.search(r"\n\[.*offset (\d+)\.\]$", part)
        text, offset = (
            text + part[: more and more.start()].partition("\n\n")[2],
            more and int(more[1]),
        )
    assert re.findall(r"Section (\d+)", text) == list(map(str, range(100)))


def test_retry_after_is_obeyed(fetch, site):
    times = []

    def answer(_):
        times.append(time.monotonic())
        return page("now") if times[1:] else page("", status=429, **{"Retry-After": "2"})

    assert fetch(answer).success and times[1] - times[0] >= 2
    assert "wait 900 s" in fetch(page("", status=503, **{"Retry-After": "900"})).error.message
    assert len(site.seen) == 1
