import gzip
import shlex
import threading
import time

import pytest

from tests.support.helpers import host, sh, wheel
from tests.support.websites import Site, page

SECRET = "s3cret-value"


@pytest.fixture
def bystander():
    with Site({"/": page("never")}, host="127.0.0.3") as site:
        yield site
    assert site.connections == 0


def trust(box, authority):
    box.write_bytes("/tmp/ca.pem", authority.path.read_bytes())
    sh(box, "export CURL_CA_BUNDLE=/tmp/ca.pem GIT_SSL_CAINFO=/tmp/ca.pem")


def test_pip_installs_a_wheel_from_an_allowed_index(client, bystander, tmp_path):
    wheel(tmp_path / "simple/greeter", "greeter", "print('hello')")
    with Site(folder=tmp_path) as index, client.sandbox(allow=index.address) as box:
        install = "pip install -q --retries 0 --trusted-host {0} -i http://{0}/simple greeter"
        sh(box, install.format(bystander.address), "exit_status")
        sh(box, install.format(index.address))
        assert sh(box, "python3 -m greeter") == "hello\n"


def test_git_clones_over_https(client, authority, bystander, tmp_path):
    host(
        "git init -q r; cd r; head -c 5M /dev/urandom >f; git add f; git commit -qm one; git update-server-info",
        tmp_path,
    )
    with (
        Site(folder=tmp_path, certificate=authority.issue_cert("127.0.0.2")) as server,
        client.sandbox(allow=server.address) as box,
    ):
        trust(box, authority)
        sh(box, f"git clone -q {server.url}/r/.git r")
        assert box.read_bytes("r/f") == (tmp_path / "r/f").read_bytes()
        assert "policy blocked" in sh(
            box, f"git clone https://{bystander.address}/r x", "exit_status"
        )


def test_a_refusal_tells_the_model_why_and_the_user_which_flag(cli, bystander):
    done = cli("call", "bash", "--input", f'{{"command": "curl -sf {bystander.url}"}}', code=1)
    assert f"policy blocked {bystander.address}" in done.stdout
    assert f"--allow {bystander.address}" in done.stderr


def test_each_attempt_is_recorded_and_a_redirect_is_checked_again(client, bystander):
    with (
        Site({"/": page("", status=302, Location=bystander.url)}) as site,
        client.sandbox(allow=site.address) as box,
    ):
        network = box.call("bash", {"command": f"curl -sL {site.url} {site.url}"}).network
        assert [(a["host"], a["allowed"], a["count"]) for a in network] == [
            ("127.0.0.2", True, 2),
            ("127.0.0.3", False, 2),
        ]
        assert box.call("bash", {"command": "true"}).network == []
        assert sh(box, f"ls /sys/class/net; curl -s --noproxy '*' {site.url}; echo $?") == "lo\n7\n"


def test_an_allowed_name_that_resolves_to_loopback_is_refused(client):
    with (
        Site(host="127.0.0.1") as site,
        client.sandbox(allow=f"localhost:{site.server_port}") as box,
    ):
        assert "private or reserved" in sh(
            box, f"curl -s --noproxy '' http://localhost:{site.server_port}"
        )
    assert site.connections == 0


def test_a_tunnel_carries_only_tls_to_its_own_host(client, authority):
    with (
        Site({"/": page("reached")}, certificate=authority.issue_cert("127.0.0.2")) as site,
        client.sandbox(allow=site.address) as box,
    ):
        fronted = f"curl -sk --connect-to ::{site.address} https://other.example.com"
        assert "server name does not match" in sh(box, fronted, "exit_status")
        assert "must carry TLS" in sh(box, f"curl -sp http://{site.address}", "exit_status")
        assert site.seen == []
        assert sh(box, f"curl -sk {site.url}") == "reached"


def test_uploads_pass_and_bytes_and_connections_are_capped(fleet, tmp_path):

    (tmp_path / "w.toml").write_text('max_bytes = "8m"\nmax_connections = 2')
    slots, crowded = threading.Semaphore(2), []

    def slow(_):
        if not slots.acquire(blocking=False):
            crowded.append(True)
        time.sleep(0.1)
        slots.release()
        return page("x")

    routes = {
        "/echo": lambda request: page(request.body),
        "/big": page(bytes(20 << 20)),
        "/slow": slow,
    }
    with Site(routes) as site:
        fleet.worker("--config", tmp_path / "w.toml", "--allow", site.address)
        box = fleet.client.sandbox(allow=site.address)
        sh(box, f"head -c 3M /dev/urandom >f; curl -s --data-binary @f {site.url}/echo | cmp - f")
        count, note = sh(box, f"curl -s {site.url}/big | wc -c").split("\n", 1)
        assert (int(count) <= 8 << 20, "moved its 8m" in note) == (True, True)
        assert sh(box, f"for i in {{1..8}}; do curl -s {site.url}/slow & done; wait") == "x" * 8
    assert not crowded


def test_a_secret_reaches_its_host_and_nothing_else(fleet, authority, tmp_path):
    def echo(request):
        return page(
            request.headers["Authorization"], "text/plain", Echo=request.headers["Authorization"]
        )

    with Site({"/": page("elsewhere")}, host="127.0.0.3") as other:
        routes = {
            "/echo": echo,
            "/away": page("", status=302, Location=other.url),
            "/zipped": page(gzip.compress(SECRET.encode()), **{"Content-Encoding": "gzip"}),
        }
        with Site(routes, certificate=authority.issue_cert("127.0.0.2")) as api:
            (tmp_path / "w.toml").write_text(
                f'allow = ["{api.address}", "{other.address}"]\n[[secrets]]\nhost = "{api.address}"\n'
                'header = "Authorization"\nprefix = "Bearer "\nenv = "TOKEN"'
            )
            env = {"TOKEN": SECRET, "SSL_CERT_FILE": str(authority.path)}
            fleet.worker("--config", tmp_path / "w.toml", env=env)
            box, url = (
                fleet.client.sandbox(allow=[api.address, other.address], web=True),
                f"http://{api.address}",
            )
            seen = sh(
                box,
                f"curl -si {url}/echo | tee saved; curl -sL {url}/away; curl -s --compressed {url}/zipped; env",
            )
            seen += "".join(
                box.call("web_fetch", {"url": url + path}).content for path in ("/echo", "/away")
            )
            fronted = shlex.quote(f"Host: {other.address}")
            sh(box, f"curl -s -H {fronted} {url}/echo")
    assert {(r.headers["Authorization"], r.headers["Host"]) for r in api.seen} == {
        (f"Bearer {SECRET}", api.address)
    }
    assert [request.headers["Authorization"] for request in other.seen] == [None, None]
    assert (SECRET in seen, seen.count("Bearer ************")) == (False, 3)
    assert [
        p for p in fleet.folder.rglob("*") if p.is_file() and SECRET.encode() in p.read_bytes()
    ] == []


DOWNLOADER = """
import time, urllib.request
from fumehood.tools import tool

@tool(stateless=True)
def download(url: str, linger: float) -> int:
    "Count a page's bytes."
    size = len(urllib.request.urlopen(url).read())
    time.sleep(linger)
    return size
"""


def test_stateless_calls_at_once_each_have_their_own_record_and_byte_count(
    fleet, background, tmp_path
):
    (tmp_path / "tools.py").write_text(DOWNLOADER)
    together = threading.Barrier(2, timeout=30)
    routes = {"/": lambda _: page(bytes(3 << 20), Met=str(together.wait()))}
    with Site(routes) as one, Site(routes, host="127.0.0.3") as two:
        hosts = f"{one.address},{two.address}"
        fleet.worker("--allow", hosts, "--max-bytes", "4m")
        box = fleet.client.sandbox(allow=hosts, tools=tmp_path / "tools.py")
        calls = [
            background(box.call, "download", {"url": site.url, "linger": linger})
            for site, linger in ((one, 0), (two, 1))
        ]
        found = [(c.result().data, [a["host"] for a in c.result().network]) for c in calls]
    assert found == [(3 << 20, ["127.0.0.2"]), (3 << 20, ["127.0.0.3"])]


def test_a_set_up_gets_no_private_host_and_no_secret_unless_it_is_allowed(
    fleet, authority, tmp_path
):
    with Site({"/": page("private")}, certificate=authority.issue_cert("127.0.0.2")) as api:
        (tmp_path / "w.toml").write_text(
            f'root = true\nallow = ["*", "{api.address}"]\n'
            f'[[secrets]]\nhost = "{api.address}"\nheader = "Authorization"\nenv = "TOKEN"'
        )
        env = {"TOKEN": SECRET, "SSL_CERT_FILE": str(authority.path)}
        fleet.worker("--config", tmp_path / "w.toml", env=env)
        setup = f"curl -s http://{api.address}/ >got; true"
        with fleet.client.sandbox(setup=setup) as box:
            assert (b"policy blocked" in box.read_bytes("got"), api.connections) == (True, 0)
        with fleet.client.sandbox(setup=setup, setup_allow=api.address) as box:
            assert box.read_bytes("got") == b"private"
    assert [request.headers["Authorization"] for request in api.seen] == [SECRET]
