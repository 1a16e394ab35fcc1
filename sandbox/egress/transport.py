"""Makes HTTP requests from the worker on a sandbox's behalf.

Each request must pass the sandbox's gate. The worker's secrets for the host are added to the
request, and are hidden in the response, so that the sandbox never sees them.
"""

import functools
import ssl
from collections.abc import Iterable, Iterator

import httpx

from fumehood.sandbox.contract.allowlist import normal_host
from fumehood.sandbox.contract.worker_config import Secret
from fumehood.sandbox.egress.gate import Gate

_DEFAULT_TIMEOUT = httpx.Timeout(120, connect=10).as_dict()
_HTTP_PORT = 80
_HTTPS_PORT = 443


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """Return the shared TLS context that verifies servers. It honours SSL_CERT_FILE."""
    return httpx.create_ssl_context()


def redacted(chunks: Iterable[bytes], secrets: list[bytes]) -> Iterator[bytes]:
    """Yield the bytes of `chunks` with each secret replaced by as many asterisks.

    A secret that spans chunks is found too, so the chunks may come out cut at other places.
    """
    pending = b""
    for chunk in chunks:
        pending += chunk
        for secret in secrets:
            pending = pending.replace(secret, b"*" * len(secret))
        # Keep back only what could start a secret, so that a streamed reply keeps flowing.
        ready = len(pending) - _partial_secret_length(pending, secrets)
        yield pending[:ready]
        pending = pending[ready:]
    yield pending


def _partial_secret_length(data: bytes, secrets: list[bytes]) -> int:
    """Return the length of the longest unfinished secret that `data` ends with, or 0 if none."""
    longest = 0
    for secret in secrets:
        for length in range(1, len(secret)):
            if data.endswith(secret[:length]):
                longest = max(longest, length)
    return longest


def _add_secrets(headers: httpx.Headers, secrets: list[Secret]) -> None:
    """Put each secret into a request's `headers`, and ask for a whole, uncompressed response.

    An echo of a secret must come back whole and plain, or it could not be hidden.
    """
    headers["Accept-Encoding"] = "identity"
    headers.pop("Range", None)
    headers.update({secret.header: secret.prefix + secret.value for secret in secrets})


class _RedactedBody(httpx.SyncByteStream):
    """A response body that yields redacted `chunks` in place of the server's own `response`."""

    def __init__(self, chunks: Iterable[bytes], response: httpx.Response) -> None:
        self._chunks = chunks
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._chunks)

    def close(self) -> None:
        """Close the server's response, from which the chunks are read."""
        self._response.close()


class GuardedTransport(httpx.BaseTransport):
    """An httpx transport that checks each request with a sandbox's gate, and handles its secrets.

    It sees one request at a time, so a redirect is checked anew and gets only its own secrets.
    """

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        # These are keyed by the URL of the worker's own proxy, or None for direct connections.
        self._transports: dict[str | None, httpx.HTTPTransport] = {}

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        """Send `request` if the gate admits its host, and return the response with secrets hidden.

        A request to a host that has secrets gets them as headers, and always goes over HTTPS.
        Raises `Failure` if the gate refuses, and `OSError` or httpx's errors if the host fails.
        """
        url = request.url
        headers = request.headers.copy()
        host, port = self._host_and_port(url)
        secrets = [
            secret for secret in self._gate.egress.secrets if secret.rule.matches(host, port)
        ]
        secure_port = _HTTPS_PORT if port == _HTTP_PORT else port
        scheme = "https" if secrets else url.scheme
        upstream_url = self._gate.egress.upstream.url_for(scheme, host, port)
        connect_port = secure_port if secrets else None
        addresses = self._gate.admit(host, port, connect_port, is_proxied=bool(upstream_url))
        if upstream_url:
            # The worker's own proxy wants the name, and resolves it for itself.
            addresses = [host]

        headers["Host"] = url.netloc.decode()
        if secrets:
            url = url.copy_with(scheme="https", port=secure_port)
            _add_secrets(headers, secrets)
        extensions = {"timeout": _DEFAULT_TIMEOUT, **request.extensions, "sni_hostname": host}
        extensions["trace"] = self._before_sending
        response = self._send_to_any(request, url, headers, extensions, addresses, upstream_url)
        return self._guard_response(response, host, port, secrets)

    def _before_sending(self, step: str, _details: object) -> None:
        """Ask the gate again as a request is about to go out, since connecting may take long."""
        if step.endswith("send_request_headers.started"):
            self._gate.egress.before_traffic()

    def _host_and_port(self, url: httpx.URL) -> tuple[str, int]:
        """Return the URL's normalised host, and its port or else its scheme's default port.

        Has the gate refuse an invalid host name, which raises `Failure`.
        """
        host = url.raw_host.decode("latin-1")
        default_port = _HTTPS_PORT if url.scheme == "https" else _HTTP_PORT
        port = url.port or default_port
        try:
            return normal_host(host), port
        except ValueError:
            self._gate.refuse(host, port, "it is not a valid host name")

    def _guard_response(
        self, response: httpx.Response, host: str, port: int, secrets: list[Secret]
    ) -> httpx.Response:
        """Return a copy of the response from `host`, with `secrets` hidden in its headers and body.

        The body counts against the gate's limit on bytes as it is read. Raises `Failure` if there
        are secrets and the body is compressed.
        """
        values = [secret.value.encode() for secret in secrets]
        if values and response.headers.get("Content-Encoding", "identity") != "identity":
            response.close()
            self._gate.refuse(host, port, "its reply is compressed, so a secret could hide in it")

        def counted_chunks() -> Iterator[bytes]:
            """Yield the response's raw body. Raises `Failure` past the gate's limit on bytes."""
            for chunk in response.iter_raw():
                self._gate.count(host, port, len(chunk))
                yield chunk

        def redact(text: bytes) -> bytes:
            """Return a header's name or value with each secret replaced by asterisks."""
            return b"".join(redacted([text], values))

        return httpx.Response(
            response.status_code,
            headers=[(redact(name), redact(value)) for name, value in response.headers.raw],
            stream=_RedactedBody(redacted(counted_chunks(), values), response),
        )

    def _send_to_any(
        self,
        request: httpx.Request,
        url: httpx.URL,
        headers: httpx.Headers,
        extensions: dict[str, object],
        addresses: list[str],
        upstream_url: str | None,
    ) -> httpx.Response:
        """Send a request to the first of `addresses` that accepts, and return the raw response.

        Only the method and the body come from `request`. Each address takes the place of the host
        in `url`, so that the name is not resolved again. `upstream_url` is the worker's own proxy,
        or None to connect directly. Raises httpx's errors.
        """
        try:
            pinned = httpx.Request(
                request.method,
                url.copy_with(host=addresses[0]),
                headers=headers,
                stream=request.stream,
                extensions=extensions,
            )
            return self._transport_for(upstream_url).handle_request(pinned)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            if len(addresses) == 1:
                raise
            return self._send_to_any(request, url, headers, extensions, addresses[1:], upstream_url)
        except httpx.ProtocolError:
            # The original error quotes the offending line, which may contain a secret.
            raise httpx.RemoteProtocolError("the server did not answer in valid HTTP") from None

    def _transport_for(self, upstream_url: str | None) -> httpx.HTTPTransport:
        """Return the cached transport that uses the proxy at `upstream_url`, or none for None."""
        if upstream_url not in self._transports:
            # Keep-alive is off, as the pool knows only addresses, and would reuse one name's TLS
            # connection for another name.
            limits = httpx.Limits(max_keepalive_connections=0)
            self._transports[upstream_url] = httpx.HTTPTransport(
                verify=_tls_context(), limits=limits, proxy=upstream_url
            )
        return self._transports[upstream_url]

    def close(self) -> None:
        """Close every connection that this transport has open."""
        for transport in self._transports.values():
            transport.close()
