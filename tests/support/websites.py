"""Loopback web servers for the egress tests."""

import contextlib
import ssl
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class _Handler(SimpleHTTPRequestHandler):
    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.folder)

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self)
        route = self.server.routes.get(self.path.partition("?")[0])
        if route is None:
            return super().do_GET() if self.server.folder else self.send_error(404)
        status, headers, body = route(self) if callable(route) else route
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.writelines([body] if isinstance(body, bytes) else body)
        return None

    do_POST = do_GET

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    """`routes` maps a path to (status, headers, body), or to a function of the request."""

    request_queue_size = 128

    def __init__(self, routes=None, folder=None, host="127.0.0.2", certificate=None):
        super().__init__((host, 0), _Handler)
        self.routes, self.folder = routes or {}, folder and str(folder)
        self.seen, self.connections = [], 0
        self.address = f"{host}:{self.server_port}"
        self.url = f"{'https' if certificate else 'http'}://{self.address}"
        self._tls = certificate and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if certificate:
            certificate.configure_cert(self._tls)

    def finish_request(self, request, address):
        self.connections += 1
        with contextlib.suppress(OSError):
            if not self._tls:
                return super().finish_request(request, address)
            with self._tls.wrap_socket(request, server_side=True) as secured:
                super().finish_request(secured, address)
                secured.unwrap()
        return None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def page(body, kind="text/html", status=200, **headers):
    return (
        status,
        {"Content-Type": kind, **headers},
        body.encode() if isinstance(body, str) else body,
    )
