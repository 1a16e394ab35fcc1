"""web_fetch. The client that it is given enforces the network policy."""

import contextlib
import email.utils
import re
import ssl
import time
import zlib
from dataclasses import dataclass
from typing import Any

import httpx
import lxml.etree
import lxml.html
import w3lib.encoding

from fumehood.tools.decorator import TransientError
from fumehood.tools.result import Failure, InvalidInput, Result
from fumehood.tools.text import readable

MAX_PAGE = 5 * 1024 * 1024  # after decompression
_MAX_REDIRECTS = 10
_HEADERS = {"User-Agent": "Mozilla/5.0 (compatible; fumehood)", "Accept-Encoding": "gzip"}
_TEXT_TYPES = re.compile(r"text/|application/(.*[+-])?(json|xml|javascript|yaml|toml)|$")
_UNSEEN = ("script", "style", "template", "svg", "nav", "iframe", "title")
_BLOCKS = "p div section article header footer main aside ul ol table blockquote dl figure"
_MARKS = {
    **dict.fromkeys(_BLOCKS.split(), ("\n\n", "\n\n")),
    **{f"h{level}": (f"\n\n{'#' * level} ", "\n\n") for level in range(1, 7)},
    **dict.fromkeys(("br", "tr", "dt", "dd"), ("\n", "")),
    **dict.fromkeys(("td", "th"), ("", " | ")),
    "li": ("\n- ", ""),
    "pre": ("\n\n", "\n\n"),
}


@dataclass(frozen=True)
class Page:
    """A response, read up to the limit."""

    url: httpx.URL
    status: int
    media_type: str
    charset: str | None
    body: bytes
    cut: bool

    def html(self) -> Any:
        parser = lxml.html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True)
        try:
            return lxml.html.document_fromstring(self.text().encode(errors="replace"), parser)
        except lxml.etree.ParserError:
            return lxml.html.Element("html")

    def text(self) -> str:
        """As a browser decodes it."""
        return w3lib.encoding.html_to_unicode(f"charset={self.charset or ''}", self.body)[1]


class Busy(TransientError):
    """A server's refusal, with the seconds for which it asked to be left alone."""

    def __init__(self, response: httpx.Response) -> None:
        asked, self.pause = response.headers.get("Retry-After", "").strip(), 0.0
        with contextlib.suppress(ValueError, OverflowError):
            date = None if asked.isdigit() else email.utils.parsedate_to_datetime(asked)
            self.pause = max(date.timestamp() - time.time(), 0) if date else float(asked)
        limited = " (rate limit)" * (response.status_code == 429)
        wait = f", and asked to wait {self.pause:.0f} s" * (self.pause >= 1)
        super().__init__(f"{response.url.host} answered HTTP {response.status_code}{limited}{wait}")


def get(
    client: httpx.Client,
    url: str,
    deadline: float,
    headers: dict[str, str],
    form: dict[str, str] | None = None,
) -> Page:
    """With a `form`, that is posted. httpx would read each redirect's body without bound."""
    try:
        method = "POST" if form else "GET"
        request = client.build_request(method, url, headers=_HEADERS | headers, data=form)
        for _ in range(_MAX_REDIRECTS + 1):
            if request.url.scheme not in ("http", "https") or not request.url.host:
                raise InvalidInput(f"Cannot fetch {request.url}: it is not an http or https URL.")
            with contextlib.closing(client.send(request, stream=True)) as response:
                if response.status_code in (408, 429, 500, 502, 503, 504):
                    raise Busy(response)
                if not response.next_request:
                    return _read(response, deadline)
                request = response.next_request
    except (httpx.InvalidURL, UnicodeError) as error:
        raise InvalidInput(f"Cannot fetch {url}: {error}.") from None
    except (httpx.HTTPError, OSError, zlib.error) as error:
        problem = f"Could not fetch {url}: {error or type(error).__name__}"
        if _may_pass(error):
            raise TransientError(problem) from None
        raise Failure(problem, "tool_failed") from None
    raise Failure(f"{url} redirects more than {_MAX_REDIRECTS} times.", "tool_failed")


def _may_pass(error: BaseException) -> bool:
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    return cause is None and isinstance(error, httpx.TransportError)


def _read(response: httpx.Response, deadline: float) -> Page:
    encoding = response.headers.get("Content-Encoding", "identity").lower()
    inflater = None if encoding == "identity" else zlib.decompressobj(zlib.MAX_WBITS | 32)
    body = bytearray()
    for chunk in response.iter_raw():
        body += inflater.decompress(chunk, MAX_PAGE + 1 - len(body)) if inflater else chunk
        if len(body) > MAX_PAGE or (inflater and inflater.eof):
            break
        if time.monotonic() > deadline:
            raise Failure(f"{response.url.host} was too slow.", "timeout")
    media_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    cut = len(body) > MAX_PAGE
    return Page(
        response.url,
        response.status_code,
        media_type,
        response.charset_encoding,
        bytes(body[:MAX_PAGE]),
        cut,
    )


def fetch(client: httpx.Client, deadline: float, limit: int, url: str, offset: int = 0) -> Result:
    """At most `limit` characters of the page's text, from `offset` on."""
    page = get(client, url.strip(), deadline, {})
    if page.status >= 300:
        raise Failure(f"{page.url} answered HTTP {page.status}.", "tool_failed")
    if not _TEXT_TYPES.match(page.media_type):
        raise Failure(
            f"{page.url} is {page.media_type}, not text. Download it with bash.", "tool_failed"
        )
    title, text = "", page.text()
    if "html" in page.media_type:
        document = page.html()
        title = " ".join((document.findtext(".//title") or "").split())
        text = _prose(document, page.url)
    ending = "\n[The page is larger than 5 MiB; the rest was not read.]" * page.cut
    heading, text, offset = f"{title[:300]}\n{str(page.url)[:500]}", readable(text), int(offset)
    if offset > len(text):
        raise InvalidInput(f"The offset is past the page's {len(text):,} characters.")
    if (end := offset + limit - len(heading) - 200) < len(text):
        ending += f"\n[{len(text) - end:,} more characters. Go on with offset {end}.]"
    content = readable(f"{heading}\n\n{text[offset:end]}{ending}").strip()
    return Result(content, {"url": str(page.url), "title": readable(title), "status": page.status})


def _prose(document: Any, base: httpx.URL) -> str:
    lxml.etree.strip_elements(document, *_UNSEEN, with_tail=False)
    parts, verbatim = [], 0
    for event, element in lxml.etree.iterwalk(document, ("start", "end")):
        starts = event == "start"
        verbatim += (element.tag == "pre") * (1 if starts else -1)
        parts.append(_MARKS.get(element.tag, ("", ""))[not starts])
        target = element.get("href", "") if element.tag == "a" and not starts else ""
        if target and not target.startswith(("#", "javascript:", "data:")):
            with contextlib.suppress(httpx.InvalidURL, ValueError):
                parts.append(f" <{base.join(target)}>")
        text = (element.text if starts else element.tail) or ""
        parts.append(text if verbatim else re.sub(r"\s+", " ", text))
    lines = (line.rstrip() for line in "".join(parts).split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()
