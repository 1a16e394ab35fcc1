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
from fumehood.sandbox.container.connections import IDLE_SECONDS, Connection
from fumehood.sandbox.contract.allowlist import as_address, normal_host
from fumehood.sandbox.egress import upstream
from fumehood.sandbox.egress.gate import Gate
from fumehood.sandbox.egress.transport import GuardedTransport
from fumehood.sandbox.guest import wire
from fumehood.tools.result import Failure

_MAX_HELLO = 64 * 1024
_HOP_BY_HOP = (
    b"connection keep-alive proxy-connection proxy-authorization te upgrade expect".split()
)
_PHRASES = {status.value: status.phrase for status in http.HTTPStatus}


def serve(gate: Gate, connection: Connection) -> None:
    peer = _Peer(connection)
    try:
        request = peer.next_event()
        if not isinstance(request, h11.Request):
            return
        if request.method == b"CONNECT":
            _tunnel(gate, peer, request)
        else:
            _forward(gate, peer, request)
    except Failure as refusal:
        peer.fail(403, "Blocked by the sandbox's network policy", str(refusal))
    except (h11.ProtocolError, httpx.InvalidURL, ValueError) as error:
        peer.fail(400, "Bad Request", f"The sandbox's proxy cannot read this request: {error}")
    except (httpx.HTTPError, OSError) as error:
        peer.fail(502, "Bad Gateway", f"The sandbox's proxy could not reach the host: {error}")


class _Peer:
    def __init__(self, connection: Connection) -> None:
        self.connection, self.http = connection, h11.Connection(h11.SERVER)

    def next_event(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(self.connection.read())
        return event

    def send(self, event: Any) -> None:
        self.connection.write(self.http.send(event) or b"")

    def fail(self, status: int, reason: str, text: str) -> None:
        body = f"{text}\n".encode(errors="replace")
        headers = [("Content-Length", str(len(body))), ("Connection", "close")]
        with contextlib.suppress(h11.ProtocolError):  # too late, if a reply has begun
            self.send(h11.Response(status_code=status, reason=reason, headers=headers))
            self.send(h11.Data(body))


def _end_to_end(headers: Any) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP]


def _forward(gate: Gate, peer: _Peer, request: h11.Request) -> None:
    url = httpx.URL(request.target.decode())
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("it needs a full http:// URL")

    class Upload(httpx.SyncByteStream):
        def __iter__(self) -> Iterator[bytes]:
            if peer.http.they_are_waiting_for_100_continue:
                peer.send(h11.InformationalResponse(status_code=100, headers=[]))
            while isinstance(event := peer.next_event(), h11.Data):
                gate.count(url.host, url.port or 80, len(event.data))
                yield bytes(event.data)

    headers = _end_to_end(request.headers.raw_items())
    outgoing = httpx.Request(request.method.decode(), url, headers=headers, stream=Upload())
    with GuardedTransport(gate) as transport:
        response = transport.handle_request(outgoing)
        headers = [*_end_to_end(response.headers.raw), (b"Connection", b"close")]
        status = response.status_code
        peer.send(
            h11.Response(status_code=status, reason=_PHRASES.get(status, ""), headers=headers)
        )
        for chunk in response.iter_raw():
            if chunk:
                peer.send(h11.Data(chunk))
        peer.send(h11.EndOfMessage())


def _tunnel(gate: Gate, peer: _Peer, request: h11.Request) -> None:
    host, _, digits = request.target.decode().rpartition(":")
    port = int(digits)
    via = gate.egress.upstream.url_for("https", host, port)
    addresses, host = gate.admit(host, port, is_proxied=bool(via)), normal_host(host)
    with upstream.tunnel(via, host, port) if via else _connect(addresses, port) as server:
        server.settimeout(IDLE_SECONDS)
        peer.next_event()
        peer.send(h11.Response(status_code=200, reason="Connection established", headers=[]))
        # A shared front end picks its site by this name, not by the address that was checked.
        hello, name = read_hello(peer.http.trailing_data[0], peer.connection)
        if name is None:
            gate.refuse(host, port, "a tunnel must carry TLS")
        if name.lower().removesuffix(".") != host and (name or not as_address(host)):
            gate.refuse(host, port, "the TLS server name does not match the host")

        def upload() -> None:
            data = hello
            try:
                while data:
                    gate.count(host, port, len(data))
                    server.sendall(data)
                    data = peer.connection.read(timeout=None)
                server.shutdown(socket.SHUT_RDWR if peer.connection.closed else socket.SHUT_WR)
            except (OSError, Broken, Failure):
                with contextlib.suppress(OSError):
                    server.shutdown(socket.SHUT_RDWR)

        threading.Thread(target=upload, daemon=True).start()
        while data := server.recv(wire.NET_CHUNK):
            gate.count(host, port, len(data))
            peer.connection.write(data)


def _connect(addresses: list[str], port: int) -> socket.socket:
    try:
        return socket.create_connection((addresses[0], port), timeout=10)
    except OSError:
        if len(addresses) == 1:
            raise
        return _connect(addresses[1:], port)


def read_hello(start: bytes, connection: Connection) -> tuple[bytes, str | None]:
    """A client's first bytes and their server name: empty if none, None if this is not TLS."""
    names: list[str] = []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _, name, __: names.append(name or "")
    incoming = ssl.MemoryBIO()
    parser = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    hello, data = b"", start or connection.read(30)
    while data and len(hello) < _MAX_HELLO:
        hello += data
        incoming.write(data)
        try:
            parser.do_handshake()
        except ssl.SSLWantReadError:
            if not names:
                data = connection.read(30)
                continue
        except ssl.SSLError:
            pass  # OpenSSL has no certificate to go on with, but it has read the name
        break
    return hello, names[0] if names else None
