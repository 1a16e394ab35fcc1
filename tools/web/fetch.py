"""The `web_fetch` tool, and the bounded download that it shares with `web_search`.

Nothing here checks the network policy. The HTTP client that the caller passes in enforces it.
"""

import contextlib
import email.utils
import re
import ssl
import time
import zlib
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import httpx
import lxml.etree
import lxml.html
import w3lib.encoding

from fumehood.tools.decorator import TransientError
from fumehood.tools.result import Failure, InvalidInput, Result
from fumehood.tools.text import readable

# A response's body is read up to this many bytes, counted after decompression.
MAX_PAGE_BYTES = 5 * 1024 * 1024
_MAX_REDIRECTS = 10
_MAX_TITLE_CHARACTERS = 300
_MAX_URL_CHARACTERS = 500
# This many characters of a result's limit are kept free for the notes after the page's text.
_NOTES_CHARACTERS = 200
_HEADERS = {"User-Agent": "Mozilla/5.0 (compatible; fumehood)", "Accept-Encoding": "gzip"}
_TRANSIENT_STATUSES = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.INTERNAL_SERVER_ERROR,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)
# With this window size, zlib takes either a gzip or a zlib header.
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
# This pattern matches the media types that count as text. An empty one counts too.
_TEXT_TYPES = re.compile(r"text/|application/(.*[+-])?(json|xml|javascript|yaml|toml)|$")
# These elements, with all that is in them, are left out of a page's text.
_OMITTED_TAGS = ("script", "style", "template", "svg", "nav", "iframe", "title")
_BLOCK_TAGS = "p div section article header footer main aside ul ol table blockquote dl figure"
# Each pair is the plain text that stands for an element's start tag, and for its end tag.
_TEXT_FOR_TAGS = {
    **dict.fromkeys(_BLOCK_TAGS.split(), ("\n\n", "\n\n")),
    **{f"h{level}": (f"\n\n{'#' * level} ", "\n\n") for level in range(1, 7)},
    **dict.fromkeys(("br", "tr", "dt", "dd"), ("\n", "")),
    **dict.fromkeys(("td", "th"), ("", " | ")),
    "li": ("\n- ", ""),
    "pre": ("\n\n", "\n\n"),
}


@dataclass(frozen=True)
class Page:
    """An HTTP response, with its body decompressed and read up to MAX_PAGE_BYTES."""

    # This is the address that answered, after any redirects.
    url: httpx.URL
    status: int
    # This is the Content-Type in lower case and without parameters, or "" if there was none.
    media_type: str
    charset: str | None
    body: bytes
    is_truncated: bool

    def html(self) -> Any:
        """Parse the body as HTML, and return lxml's root element, which is empty if that fails."""
        parser = lxml.html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True)
        try:
            return lxml.html.document_fromstring(self.text().encode(errors="replace"), parser)
        except lxml.etree.ParserError:
            return lxml.html.Element("html")

    def text(self) -> str:
        """Return the body as text, in the encoding that a browser would choose for it."""
        _, text = w3lib.encoding.html_to_unicode(f"charset={self.charset or ''}", self.body)
        return text


class ServerBusy(TransientError):
    """A server answered with a status that may pass, such as 429 or 503.

    `retry_after` is the number of seconds for which it asked to be left alone, or 0.
    """

    def __init__(self, response: httpx.Response) -> None:
        """Make the message from the response's host, status and Retry-After header."""
        self.retry_after = _parse_retry_after(response.headers.get("Retry-After", "").strip())
        message = f"{response.url.host} answered HTTP {response.status_code}"
        if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            message += " (rate limit)"
        if self.retry_after >= 1:
            message += f", and asked to wait {self.retry_after:.0f} s"
        super().__init__(message)


def _parse_retry_after(header: str) -> float:
    """Return the seconds to wait that a Retry-After header gives, as a number or as a date.

    An empty or invalid header, or a date in the past, gives 0.
    """
    try:
        if header.isdigit():
            return float(header)
        date = email.utils.parsedate_to_datetime(header)
        return max(date.timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return 0.0


def download(
    client: httpx.Client,
    url: str,
    deadline: float,
    headers: dict[str, str],
    form: dict[str, str] | None = None,
) -> Page:
    """GET `url`, or POST `form` to it, and return the page at the end of any redirects.

    Redirects are followed here, because httpx would read the body of each without bound.
    `deadline` is a time on `time.monotonic`'s clock.

    Raises InvalidInput for a URL that is malformed or not http(s), TransientError for a network
    error or an HTTP status that may pass, and Failure if the download fails in another way. Any
    other status, such as 404, is returned in the page.
    """
    try:
        method = "POST" if form else "GET"
        request = client.build_request(method, url, headers=_HEADERS | headers, data=form)
        for _ in range(_MAX_REDIRECTS + 1):
            if request.url.scheme not in ("http", "https") or not request.url.host:
                raise InvalidInput(f"Cannot fetch {request.url}: it is not an http or https URL.")
            with contextlib.closing(client.send(request, stream=True)) as response:
                if response.status_code in _TRANSIENT_STATUSES:
                    raise ServerBusy(response)
                if not response.next_request:
                    return _read_page(response, deadline)
                request = response.next_request
    except (httpx.InvalidURL, UnicodeError) as error:
        raise InvalidInput(f"Cannot fetch {url}: {error}.") from None
    except (httpx.HTTPError, OSError, zlib.error) as error:
        problem = f"Could not fetch {url}: {str(error) or type(error).__name__}"
        if _is_transient(error):
            raise TransientError(problem) from None
        raise Failure(problem, "tool_failed") from None
    raise Failure(f"{url} redirects more than {_MAX_REDIRECTS} times.", "tool_failed")


def _is_transient(error: BaseException) -> bool:
    """Return whether `error` is worth another try: a network error, but not a bad certificate."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return False
        cause = cause.__cause__ or cause.__context__
    return isinstance(error, httpx.TransportError)


def _read_page(response: httpx.Response, deadline: float) -> Page:
    """Read and decompress a streamed response up to MAX_PAGE_BYTES, and return it as a Page.

    Raises Failure if the body is still arriving at `deadline`, a `time.monotonic` time.
    """
    encoding = response.headers.get("Content-Encoding", "identity").lower()
    decompressor = None if encoding == "identity" else zlib.decompressobj(_GZIP_OR_ZLIB)
    body = bytearray()
    for chunk in response.iter_raw():
        if decompressor:
            # One byte past the limit is enough to show that the page is too large.
            room = MAX_PAGE_BYTES + 1 - len(body)
            body += decompressor.decompress(chunk, room)
        else:
            body += chunk
        if len(body) > MAX_PAGE_BYTES or (decompressor and decompressor.eof):
            break
        if time.monotonic() > deadline:
            raise Failure(f"{response.url.host} was too slow.", "timeout")
    media_type, _, _ = response.headers.get("Content-Type", "").partition(";")
    return Page(
        url=response.url,
        status=response.status_code,
        media_type=media_type.strip().lower(),
        charset=response.charset_encoding,
        body=bytes(body[:MAX_PAGE_BYTES]),
        is_truncated=len(body) > MAX_PAGE_BYTES,
    )


def fetch(client: httpx.Client, deadline: float, limit: int, url: str, offset: int = 0) -> Result:
    """Run the `web_fetch` tool: return a page's title, its URL, and its text from `offset` on.

    The result has at most `limit` characters, and says at which offset to go on if there is more.
    `deadline` is a time on `time.monotonic`'s clock. Raises InvalidInput for a bad URL or offset,
    TransientError if another try may succeed, and Failure if the page cannot be had or is not text.
    """
    page = download(client, url.strip(), deadline, headers={})
    if page.status >= HTTPStatus.MULTIPLE_CHOICES:
        raise Failure(f"{page.url} answered HTTP {page.status}.", "tool_failed")
    if not _TEXT_TYPES.match(page.media_type):
        raise Failure(
            f"{page.url} is {page.media_type}, not text. Download it with bash.", "tool_failed"
        )
    title, text = _title_and_text(page)
    text = readable(text)
    offset = int(offset)
    if offset > len(text):
        raise InvalidInput(f"The offset is past the page's {len(text):,} characters.")

    heading = f"{title[:_MAX_TITLE_CHARACTERS]}\n{str(page.url)[:_MAX_URL_CHARACTERS]}"
    end = offset + limit - len(heading) - _NOTES_CHARACTERS
    notes = ""
    if page.is_truncated:
        notes += "\n[The page is larger than 5 MiB; the rest was not read.]"
    if end < len(text):
        notes += f"\n[{len(text) - end:,} more characters. Go on with offset {end}.]"
    content = readable(f"{heading}\n\n{text[offset:end]}{notes}").strip()
    return Result(content, {"url": str(page.url), "title": readable(title), "status": page.status})


def _title_and_text(page: Page) -> tuple[str, str]:
    """Return a page's title, or "" if it has none, and its body, with HTML made into plain text."""
    if "html" not in page.media_type:
        return "", page.text()
    document = page.html()
    title = document.findtext(".//title") or ""
    return " ".join(title.split()), _html_to_text(document, page.url)


def _html_to_text(document: Any, base_url: httpx.URL) -> str:
    """Return an lxml document as plain text, with its headings and lists marked as in Markdown.

    Each link is followed by its address, resolved against `base_url`. White space is collapsed,
    except in `<pre>`. Scripts, styles, navigation and the like are removed from `document` itself.
    """
    lxml.etree.strip_elements(document, *_OMITTED_TAGS, with_tail=False)
    parts = []
    pre_depth = 0
    for event, element in lxml.etree.iterwalk(document, ("start", "end")):
        tag = element.tag
        opening, closing = _TEXT_FOR_TAGS.get(tag, ("", ""))
        if event == "start":
            if tag == "pre":
                pre_depth += 1
            parts.append(opening)
            text = element.text or ""
        else:
            if tag == "pre":
                pre_depth -= 1
            parts.append(closing)
            if tag == "a":
                parts.append(_link_suffix(element.get("href", ""), base_url))
            text = element.tail or ""
        parts.append(text if pre_depth else re.sub(r"\s+", " ", text))
    lines = (line.rstrip() for line in "".join(parts).split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()


def _link_suffix(href: str, base_url: httpx.URL) -> str:
    """Return " <URL>" to follow a link's text, or "" if `href` does not lead to another page."""
    if not href or href.startswith(("#", "javascript:", "data:")):
        return ""
    try:
        return f" <{base_url.join(href)}>"
    except (httpx.InvalidURL, ValueError):
        return ""
