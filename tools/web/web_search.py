"""The `web_search` tool, on DuckDuckGo, Brave or a SearXNG server.

A page counts as "no results" only if it plainly says so. Any other page without results is a
failure, because it may be a block page.
"""

import json
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import httpx
import lxml.html

from fumehood.tools.decorator import TransientError
from fumehood.tools.result import Failure, Result
from fumehood.tools.text import one_line
from fumehood.tools.web import fetch

# A hit is one search result: its title, its URL and a snippet of its text.
Hit = tuple[str, str, str]

_DUCKDUCKGO_URL = "https://html.duckduckgo.com/html/"
_BRAVE_URL = "https://api.search.brave.com/res/v1/web/search"
_MAX_TITLE_CHARACTERS = 200
_MAX_URL_CHARACTERS = 2000
_MAX_SNIPPET_CHARACTERS = 500
_MAX_ERROR_CHARACTERS = 300
# Parsing a page that does not have the expected shape may raise any of these.
_PARSE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
    httpx.InvalidURL,
)


def search(
    client: httpx.Client, deadline: float, backend: str, query: str, max_results: int = 5
) -> Result:
    """Run the `web_search` tool: return the title, URL and snippet of the first hits for `query`.

    `backend` is "duckduckgo", "brave" or the URL of a SearXNG server. The worker adds Brave's key
    to the request. `deadline` is a time on `time.monotonic`'s clock. Raises TransientError if
    another try may succeed, and Failure if the service refuses or does not answer with results.
    """
    headers = {"Accept": "application/json"}
    form = None
    if backend == "duckduckgo":
        # This is the request that DuckDuckGo's own search form sends.
        url = httpx.URL(_DUCKDUCKGO_URL)
        headers = {"Referer": "https://html.duckduckgo.com/"}
        form = {"q": query, "b": ""}
        parse = _parse_duckduckgo
    elif backend == "brave":
        url = httpx.URL(_BRAVE_URL, params={"q": query, "count": int(max_results)})
        parse = _parse_brave
    else:
        address = backend.rstrip("/").removesuffix("/search") + "/search"
        url = httpx.URL(address, params={"q": query, "format": "json"})
        parse = _parse_searxng
    page = fetch.download(client, str(url), deadline, headers, form)
    try:
        hits = list(parse(page))[: int(max_results)]
        results = [_hit_fields(hit) for hit in hits]
    except _PARSE_ERRORS:
        why = "its answer is not a list of results; it may be a block page"
        raise _search_failure(page, why) from None
    entries = [
        f"{number}. {result['title']}\n   {result['url']}\n   {result['snippet']}"
        for number, result in enumerate(results, 1)
    ]
    return Result("\n".join(entries) or "No results.", {"results": results})


def _hit_fields(hit: Hit) -> dict[str, str]:
    """Return a hit's "title", "url" and "snippet", each as one short line that is safe to print."""
    title, url, snippet = hit
    return {
        "title": one_line(title, _MAX_TITLE_CHARACTERS),
        "url": one_line(url, _MAX_URL_CHARACTERS),
        "snippet": one_line(snippet, _MAX_SNIPPET_CHARACTERS),
    }


def _search_failure(page: fetch.Page, why: str) -> Failure:
    """Return the Failure for a search whose answer was `page`, with its host, status and `why`."""
    return Failure(
        f"The search at {page.url.host} failed (HTTP {page.status}): {why}.", "tool_failed"
    )


def _parse_duckduckgo(page: fetch.Page) -> Iterator[Hit]:
    """Yield the hits on DuckDuckGo's HTML page of results, without the advertisements.

    Raises TransientError for its rate limit or bot check, and ValueError for any other page that
    neither has results nor says that there are none.
    """
    document = page.html()
    bot_check = "//*[contains(@class, 'anomaly-modal')]"
    if page.status == HTTPStatus.ACCEPTED or document.xpath(bot_check):
        raise TransientError("DuckDuckGo answered with its rate limit or bot check")
    rows = [row for row in document.find_class("result") if row.find_class("result__a")]
    says_no_results = document.find_class("no-results") or document.find_class("result--no-result")
    if page.status != HTTPStatus.OK or not (rows or says_no_results):
        raise ValueError
    for row in rows:
        if "result--ad" not in row.classes:
            link = row.find_class("result__a")[0]
            target = httpx.URL(link.get("href"))
            # A link may go through DuckDuckGo's redirect, which has the real address in "uddg".
            redirected_to = target.params.get("uddg") if target.path == "/l/" else None
            snippet = " ".join(part.text_content() for part in row.find_class("result__snippet"))
            yield link.text_content(), redirected_to or str(target), snippet


def _parse_brave(page: fetch.Page) -> Iterator[Hit]:
    """Yield the hits in the JSON answer of Brave's search API.

    Raises Failure if the status is not 200, and one of _PARSE_ERRORS if the body is anything but
    the answer to a search.
    """
    if page.status != HTTPStatus.OK:
        raise _search_failure(page, "check BRAVE_API_KEY on the worker")
    answer = json.loads(page.body)
    if answer["type"] != "search":
        raise ValueError
    # Brave leaves out "web" if it found nothing.
    if web := answer.get("web"):
        for row in web["results"]:
            yield _strip_tags(row["title"]), row["url"], _strip_tags(row.get("description"))


def _strip_tags(markup: Any) -> str:
    """Return the plain text of a fragment of HTML, or "" if `markup` is None."""
    fragment = lxml.html.fragment_fromstring(markup or "", create_parent=True)
    return str(fragment.text_content())


def _parse_searxng(page: fetch.Page) -> Iterator[Hit]:
    """Yield the hits in the JSON answer of a SearXNG server.

    Raises Failure if the status is not 200, TransientError if there are no hits and some of the
    server's engines did not answer, and one of _PARSE_ERRORS if the body has another shape.
    """
    if page.status != HTTPStatus.OK:
        raise _search_failure(page, "check the URL, and that json is among its search.formats")
    answer = json.loads(page.body)
    rows = answer["results"]
    unresponsive = answer.get("unresponsive_engines")
    if unresponsive and not rows:
        engines = one_line(str(unresponsive), _MAX_ERROR_CHARACTERS)
        raise TransientError(f"SearXNG's engines did not answer: {engines}")
    for row in rows:
        yield row.get("title") or "", row["url"], row.get("content") or ""
