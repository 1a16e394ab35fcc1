"""HTTP from the worker on a sandbox's behalf: through the gate, with secrets added and hidden."""

import functools
import ssl
from collections.abc import Iterable, Iterator

import httpx

from fumehood.sandbox.contract.allowlist import normal_host
from fumehood.sandbox.egress.gate import Gate

_TIMEOUT = httpx.Timeout(120, connect=10).as_dict()


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()  # honours SSL_CERT_FILE


def redacted(chunks: Iterable[bytes], secrets: list[bytes]) -> Iterator[bytes]:
    """The same bytes with each secret starred out, also where it spans chunks."""
    held = b""
    for chunk in chunks:
        held += chunk
        for secret in secrets:
            held = held.replace(secret, b"*" * len(secret))
        # Hold back only what could start a secret, so that a streamed reply keeps flowing.
        starts = (n for s in secrets for n in range(1, len(s)) if held.endswith(s[:n]))
        ready = len(held) - max(starts, default=0)
        yield held[:ready]
        held = held[ready:]
    yield held


class _Body(httpx.SyncByteStream):
    def __init__(self, chunks: Iterable[bytes], response: httpx.Response) -> None:
        self._chunks, self._response = chunks, response

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._chunks)

    def close(self) -> None:
        self._response.close()


class GuardedTransport(httpx.BaseTransport):
    """Sees one request at a time, so a redirect is checked anew and gets only its own secrets."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._inner: dict[str | None, httpx.HTTPTransport] = {}  # by the worker's own proxy

    def _transport(self, via: str | None) -> httpx.HTTPTransport:
        # No keep-alive: the pool knows only addresses, and would reuse one name's TLS for another.
        if via not in self._inner:
            limits = httpx.Limits(max_keepalive_connections=0)
            self._inner[via] = httpx.HTTPTransport(verify=_tls(), limits=limits, proxy=via)
        return self._inner[via]

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        url, headers = request.url, request.headers.copy()
        host, port = (
            url.raw_host.decode("latin-1"),
            url.port or (443 if url.scheme == "https" else 80),
        )
        secure_port = 443 if port == 80 else port
        try:
            host = normal_host(host)
        except ValueError:
            self._gate.refuse(host, port, "it is not a valid host name")
        secrets = [
            secret for secret in self._gate.egress.secrets if secret.rule.matches(host, port)
        ]
        via = self._gate.egress.upstream.url_for("https" if secrets else url.scheme, host, port)
        addresses = self._gate.admit(host, port, secure_port if secrets else None, bool(via))
        headers["Host"] = url.netloc.decode()
        if secrets:
            url = url.copy_with(scheme="https", port=secure_port)
            # An echo of the secret must come back whole and plain, or it could not be hidden.
            headers["Accept-Encoding"] = "identity"
            headers.pop("Range", None)
            headers.update({secret.header: secret.prefix + secret.value for secret in secrets})
        extensions = {"timeout": _TIMEOUT, **request.extensions, "sni_hostname": host}
        response = self._send(request, url, headers, extensions, [host] if via else addresses, via)
        hidden = [secret.value.encode() for secret in secrets]
        if hidden and response.headers.get("Content-Encoding", "identity") != "identity":
            response.close()
            self._gate.refuse(host, port, "its reply is compressed, so a secret could hide in it")

        def counted() -> Iterator[bytes]:
            for chunk in response.iter_raw():
                self._gate.count(host, port, len(chunk))
                yield chunk

        def clean(text: bytes) -> bytes:
            return b"".join(redacted([text], hidden))

        return httpx.Response(
            response.status_code,
            headers=[(clean(name), clean(value)) for name, value in response.headers.raw],
            stream=_Body(redacted(counted(), hidden), response),
        )

    def _send(
        self,
        request: httpx.Request,
        url: httpx.URL,
        headers: httpx.Headers,
        extensions: dict[str, object],
        addresses: list[str],
        via: str | None,
    ) -> httpx.Response:
        try:
            pinned = httpx.Request(
                request.method,
                url.copy_with(host=addresses[0]),
                headers=headers,
                stream=request.stream,
                extensions=extensions,
            )
            return self._transport(via).handle_request(pinned)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            if len(addresses) == 1:
                raise
            return self._send(request, url, headers, extensions, addresses[1:], via)
        except httpx.ProtocolError:
            # Its message quotes the offending line, which may hold a secret.
            raise httpx.RemoteProtocolError("the server did not answer in valid HTTP") from None

    def close(self) -> None:
        for transport in self._inner.values():
            transport.close()
