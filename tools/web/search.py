"""web_search. A page that does not plainly say "no results" is never taken to mean it."""

import json
from collections.abc import Iterator
from typing import Any

import httpx
import lxml.html

from fumehood.tools.decorator import TransientError
from fumehood.tools.result import Failure, Result
from fumehood.tools.text import one_line
from fumehood.tools.web import fetch

Hit = tuple[str, str, str]  # title, URL, snippet

DUCKDUCKGO = "https://html.duckduckgo.com/html/"
BRAVE = "https://api.search.brave.com/res/v1/web/search"


def search(
    client: httpx.Client, deadline: float, backend: str, query: str, max_results: int = 5
) -> Result:
    """`backend` is "duckduckgo", "brave" or the URL of a SearXNG. The worker adds Brave's key."""
    accept, form = {"Accept": "application/json"}, None
    if backend == "duckduckgo":  # as its own page sends it
        url, parse, form = httpx.URL(DUCKDUCKGO), _duckduckgo, {"q": query, "b": ""}
        accept = {"Referer": "https://html.duckduckgo.com/"}
    elif backend == "brave":
        url, parse = httpx.URL(BRAVE, params={"q": query, "count": int(max_results)}), _brave
    else:
        address = backend.rstrip("/").removesuffix("/search") + "/search"
        url, parse = httpx.URL(address, params={"q": query, "format": "json"}), _searxng
    page = fetch.get(client, str(url), deadline, accept, form)
    try:
        hits = list(parse(page))[: int(max_results)]
        results = [
            {
                "title": one_line(title, 200),
                "url": one_line(link, 2000),
                "snippet": one_line(text, 500),
            }
            for title, link, text in hits
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, httpx.InvalidURL):
        raise _refused(
            page, "its answer is not a list of results; it may be a block page"
        ) from None
    listed = (
        f"{n}. {r['title']}\n   {r['url']}\n   {r['snippet']}" for n, r in enumerate(results, 1)
    )
    return Result("\n".join(listed) or "No results.", {"results": results})


def _refused(page: fetch.Page, why: str) -> Failure:
    return Failure(
        f"The search at {page.url.host} failed (HTTP {page.status}): {why}.", "tool_failed"
    )


def _duckduckgo(page: fetch.Page) -> Iterator[Hit]:
    document = page.html()
    if page.status == 202 or document.xpath("//*[contains(@class, 'anomaly-modal')]"):
        raise TransientError("DuckDuckGo answered with its rate limit or bot check")
    rows = [row for row in document.find_class("result") if row.find_class("result__a")]
    empty = document.find_class("no-results") or document.find_class("result--no-result")
    if page.status != 200 or not (rows or empty):
        raise ValueError
    for row in rows:
        if "result--ad" not in row.classes:
            link = row.find_class("result__a")[0]
            target = httpx.URL(link.get("href"))
            wrapped = target.params.get("uddg") if target.path == "/l/" else None
            snippet = " ".join(part.text_content() for part in row.find_class("result__snippet"))
            yield link.text_content(), wrapped or str(target), snippet


def _brave(page: fetch.Page) -> Iterator[Hit]:
    if page.status != 200:
        raise _refused(page, "check BRAVE_API_KEY on the worker")
    answer = json.loads(page.body)
    if answer["type"] != "search":
        raise ValueError
    for row in (answer.get("web") or {"results": []})["results"]:  # absent if nothing was found
        yield _plain(row["title"]), row["url"], _plain(row.get("description"))


def _plain(markup: Any) -> str:
    return str(lxml.html.fragment_fromstring(markup or "", create_parent=True).text_content())


def _searxng(page: fetch.Page) -> Iterator[Hit]:
    if page.status != 200:
        raise _refused(page, "check the URL, and that json is among its search.formats")
    answer = json.loads(page.body)
    if not answer["results"] and (down := answer.get("unresponsive_engines")):
        raise TransientError(f"SearXNG's engines did not answer: {one_line(str(down), 300)}")
    for row in answer["results"]:
        yield row.get("title") or "", row["url"], row.get("content") or ""
