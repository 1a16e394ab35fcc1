"""A worker that can reach the network only through a proxy."""

import contextlib
import re
import select
import socket
import socketserver
import threading

import pytest

from tests.support.helpers import sh
from tests.support.websites import Site, page


class Proxy(socketserver.ThreadingTCPServer):
    """It sends every name to the loopback site that has the port."""

    daemon_threads = True

    def finish_request(self, client, _):
        self.seen.append(head := client.recv(65536).decode())
        with socket.create_connection(("127.0.0.2", int(re.search(r":(\d+)", head)[1]))) as site:
            if head.startswith("CONNECT"):
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                site.sendall(re.sub(r"http://[^/]*", "", head, count=1).encode())
            with contextlib.suppress(OSError):
                while data := (source := select.select([client, site], [], [])[0][0]).recv(65536):
                    (site if source is client else client).sendall(data)


@pytest.fixture
def proxy():
    with Proxy(("127.0.0.1", 0), None) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_allowed_hosts_are_reached_through_it_under_the_same_rules(fleet, proxy, authority):
    no_dns = "import socket; real = socket.getaddrinfo\nsocket.getaddrinfo = lambda host, *a, **k: real('' if host.endswith('.com') else host, *a, **k)"
    (fleet.folder / "sitecustomize.py").write_text(no_dns)
    url, name = f"http://me:p%40ss@127.0.0.1:{proxy.server_address[1]}", "www.example.com"
    env = {"PYTHONPATH": str(fleet.folder), "SSL_CERT_FILE": str(authority.path)}
    routes = {"/": page("reached\n")}
    with Site(routes) as plain, Site(routes, certificate=authority.issue_cert(name)) as secure:
        hosts = [f"{name}:{plain.server_port}", f"{name}:{secure.server_port}", plain.address]
        fleet.worker("--allow", ",".join(hosts), env=env | {"https_proxy": url, "http_proxy": url})
        box = fleet.client.sandbox(allow=hosts, web=True)
        assert sh(box, f"curl -sk http://{hosts[0]} https://{hosts[1]}") == "reached\n" * 2
        assert "reached" in box.call("web_fetch", {"url": f"https://{hosts[1]}"}).text
        assert sh(box, f"curl -s {plain.url}") == "reached\n"  # NO_PROXY has its address
        assert "policy blocked" in sh(
            box, f"curl https://other.example.com:{secure.server_port}", "exit_status"
        )
    assert [head.split()[1] for head in proxy.seen] == [f"http://{hosts[0]}/", hosts[1], hosts[1]]
    assert all("Basic bWU6cEBzcw==" in head for head in proxy.seen)
    assert not any(request.headers["Proxy-Authorization"] for request in secure.seen)
