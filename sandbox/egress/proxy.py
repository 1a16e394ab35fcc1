"""Serves one proxy connection of a sandbox: a plain HTTP request, or a tunnel for TLS."""

import contextlib
import http
import socket
import ssl
import threading
from collections.abc import Iterator
from typing import Any

import h11
import httpx

from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.connections import IDLE_SECONDS, ChannelConnection
from fumehood.sandbox.contract.allowlist import as_address, normal_host
from fumehood.sandbox.egress import upstream
from fumehood.sandbox.egress.gate import Gate
from fumehood.sandbox.egress.transport import GuardedTransport
from fumehood.sandbox.guest import wire
from fumehood.tools.result import Failure

_MAX_CLIENT_HELLO_BYTES = 64 * 1024
_CLIENT_HELLO_TIMEOUT_SECONDS = 30
_CONNECT_TIMEOUT_SECONDS = 10
# These headers concern only one hop of a request, so a proxy does not pass them on.
_HOP_BY_HOP_HEADERS = (
    b"connection keep-alive proxy-connection proxy-authorization te upgrade expect".split()
)
_STATUS_PHRASES = {status.value: status.phrase for status in http.HTTPStatus}


def serve(gate: Gate, connection: ChannelConnection) -> None:
    """Act as an HTTP proxy for the one request that a sandbox sends on `connection`.

    The sandbox gets 403 if `gate` refuses the request, 400 if the request cannot be read, and 502
    if its host cannot be reached.
    """
    client = _ProxyClient(connection)
    try:
        request = client.next_event()
        if not isinstance(request, h11.Request):
            return
        if request.method == b"CONNECT":
            _tunnel_tls(gate, client, request)
        else:
            _forward_http(gate, client, request)
    except Failure as refusal:
        client.send_error(403, "Blocked by the sandbox's network policy", str(refusal))
    except (h11.ProtocolError, httpx.InvalidURL, ValueError) as error:
        text = f"The sandbox's proxy cannot read this request: {error}"
        client.send_error(400, "Bad Request", text)
    except (httpx.HTTPError, OSError) as error:
        text = f"The sandbox's proxy could not reach the host: {error}"
        client.send_error(502, "Bad Gateway", text)


class _ProxyClient:
    """Speaks HTTP/1.1, as the server, with the program in the sandbox that opened a connection."""

    def __init__(self, connection: ChannelConnection) -> None:
        self.connection = connection
        self.http = h11.Connection(h11.SERVER)

    def next_event(self) -> Any:
        """Wait for the next part of the client's request, and return it as an h11 event."""
        while True:
            event = self.http.next_event()
            if event is not h11.NEED_DATA:
                return event
            self.http.receive_data(self.connection.read())

    def send(self, event: Any) -> None:
        """Send the client one part of the response, given as an h11 event."""
        self.connection.write(self.http.send(event) or b"")

    def send_error(self, status: int, reason: str, text: str) -> None:
        """Send an error response whose body is `text`, or nothing if a response has begun."""
        body = f"{text}\n".encode(errors="replace")
        headers = [("Content-Length", str(len(body))), ("Connection", "close")]
        with contextlib.suppress(h11.ProtocolError):
            self.send(h11.Response(status_code=status, reason=reason, headers=headers))
            self.send(h11.Data(body))


class _ForwardedBody(httpx.SyncByteStream):
    """The body of a sandbox's request to `url`, which is read from the sandbox as it is sent on."""

    def __init__(self, gate: Gate, client: _ProxyClient, url: httpx.URL) -> None:
        self._gate = gate
        self._client = client
        self._url = url

    def __iter__(self) -> Iterator[bytes]:
        """Yield the body's chunks, and count them against the gate's limit on bytes.

        A client that waits for "100 Continue" is sent that first.
        """
        if self._client.http.they_are_waiting_for_100_continue:
            self._client.send(h11.InformationalResponse(status_code=100, headers=[]))
        while True:
            event = self._client.next_event()
            if not isinstance(event, h11.Data):
                return
            self._gate.count(self._url.host, self._url.port or 80, len(event.data))
            yield bytes(event.data)


def _end_to_end_headers(headers: Any) -> list[tuple[bytes, bytes]]:
    """Return the (name, value) pairs of `headers` that a proxy passes on: all but hop-by-hop."""
    return [(name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP_HEADERS]


def _forward_http(gate: Gate, client: _ProxyClient, request: h11.Request) -> None:
    """Make a plain HTTP request on the client's behalf, and stream the response back to it.

    Raises `ValueError` if the request has no full URL, and `Failure` if `gate` refuses it.
    """
    url = httpx.URL(request.target.decode())
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("it needs a full http:// URL")
    outgoing = httpx.Request(
        request.method.decode(),
        url,
        headers=_end_to_end_headers(request.headers.raw_items()),
        stream=_ForwardedBody(gate, client, url),
    )
    with GuardedTransport(gate) as transport:
        response = transport.handle_request(outgoing)
        headers = [*_end_to_end_headers(response.headers.raw), (b"Connection", b"close")]
        reason = _STATUS_PHRASES.get(response.status_code, "")
        client.send(h11.Response(status_code=response.status_code, reason=reason, headers=headers))
        for chunk in response.iter_raw():
            if chunk:
                client.send(h11.Data(chunk))
        client.send(h11.EndOfMessage())


def _tunnel_tls(gate: Gate, client: _ProxyClient, request: h11.Request) -> None:
    """Answer a CONNECT request by relaying bytes between the client and the host, until they end.

    Raises `Failure` if `gate` refuses the host, if the client does not start TLS for that very
    host, or if too many bytes move. Raises `OSError` if the host cannot be reached.
    """
    host, _, port_digits = request.target.decode().rpartition(":")
    port = int(port_digits)
    upstream_url = gate.egress.upstream.url_for("https", host, port)
    addresses = gate.admit(host, port, is_proxied=bool(upstream_url))
    host = normal_host(host)
    if upstream_url:
        server = upstream.tunnel(upstream_url, host, port)
    else:
        server = _connect_to_any(addresses, port)
    with server:
        server.settimeout(IDLE_SECONDS)
        # Take the end of the request, which h11 needs before it can switch protocols.
        client.next_event()
        client.send(h11.Response(status_code=200, reason="Connection established", headers=[]))
        already_read, _ = client.http.trailing_data
        hello, server_name = _read_client_hello(already_read, client.connection)
        _check_server_name(gate, host, port, server_name)

        def relay_to_server() -> None:
            """Send the server the ClientHello and all that follows it, then shut the socket down.

            If the client has only stopped sending, the server can still finish its reply.
            """
            data = hello
            try:
                while data:
                    gate.count(host, port, len(data))
                    server.sendall(data)
                    data = client.connection.read(timeout=None)
                server.shutdown(socket.SHUT_RDWR if client.connection.closed else socket.SHUT_WR)
            except (OSError, Broken, Failure):
                with contextlib.suppress(OSError):
                    server.shutdown(socket.SHUT_RDWR)

        threading.Thread(target=relay_to_server, daemon=True).start()
        while data := server.recv(wire.NET_CHUNK):
            gate.count(host, port, len(data))
            client.connection.write(data)


def _check_server_name(gate: Gate, host: str, port: int, server_name: str | None) -> None:
    """Have `gate` refuse a tunnel, by raising `Failure`, unless its TLS `server_name` is `host`.

    A shared front end picks its site by that name, not by the address that the gate checked.
    None means that the client did not speak TLS. "" means that it gave no name, which is allowed
    only if `host` is an IP address.
    """
    if server_name is None:
        gate.refuse(host, port, "a tunnel must carry TLS")
    if not server_name and as_address(host):
        return
    if server_name.lower().removesuffix(".") != host:
        gate.refuse(host, port, "the TLS server name does not match the host")


def _connect_to_any(addresses: list[str], port: int) -> socket.socket:
    """Return a socket to the first of `addresses` that accepts, or raise the last `OSError`."""
    try:
        return socket.create_connection((addresses[0], port), timeout=_CONNECT_TIMEOUT_SECONDS)
    except OSError:
        if len(addresses) == 1:
            raise
        return _connect_to_any(addresses[1:], port)


def _read_client_hello(
    already_read: bytes, connection: ChannelConnection
) -> tuple[bytes, str | None]:
    """Read the TLS ClientHello that starts with `already_read` and goes on in `connection`.

    Returns all the bytes read, which the server still needs, and the server name in them. The name
    is "" if the hello has none, and None if the bytes are not TLS.
    """
    names: list[str] = []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _socket, name, _context: names.append(name or "")
    incoming = ssl.MemoryBIO()
    parser = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    hello = b""
    data = already_read or connection.read(_CLIENT_HELLO_TIMEOUT_SECONDS)
    while data and len(hello) < _MAX_CLIENT_HELLO_BYTES:
        hello += data
        incoming.write(data)
        try:
            parser.do_handshake()
        except ssl.SSLWantReadError:
            if not names:
                data = connection.read(_CLIENT_HELLO_TIMEOUT_SECONDS)
                continue
        except ssl.SSLError:
            # OpenSSL has no certificate to go on with, but by now it has read any server name.
            pass
        break
    server_name = names[0] if names else None
    return hello, server_name
