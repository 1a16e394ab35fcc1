import contextlib
import json
import sys
import threading

import pytest
import uvicorn
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from fumehood.orchestrator import Failure
from tests.support import mcp_server
from tests.support.fake_api import DONE, results, use
from tests.support.fleet import free_port, until
from tests.support.helpers import host, sh

SERVERS = {
    "mcpServers": {"t": mcp_server.entry() | {"env": {"WORD": "w"}, "disabledTools": ["spare"]}}
}


@pytest.fixture(scope="module")
def served(client):
    with client.sandbox(mcp=SERVERS) as box:
        yield box


def test_a_server_runs_in_the_sandbox_and_starts_again_after_a_restore(client):
    with client.sandbox(mcp=SERVERS) as box:
        assert box.tools.keys() & {"t__dotted_name", "t__odd", "t__spare"} == {"t__dotted_name"}
        assert [box.call("t__count", {}).content for _ in range(2)] == ["1 w", "2 w"]
        written = box.call("t__append", {"line": "one"})
        assert written.changes == [["added", "log"]]
        assert box.call("t__append", {}).error.code == "invalid_input"
        box.call("t__append", {"line": "two"})
        box.rewind(written.checkpoint)
        assert box.call("t__count", {}).content.startswith("1 w")
        box.park()
        assert box.call("t__count", {}).content.startswith("1 w")
        assert box.read_bytes("log") == b"one\n"


def test_images_and_structured_results_arrive_and_text_is_bounded(served):
    picture = served.call("t__picture", {}).content
    assert [block["type"] for block in picture] == ["text", "image"]
    assert (picture[1]["source"]["data"], "left out" in picture[0]["text"]) == (
        mcp_server.PNG,
        True,
    )
    structured = served.call("t__structured", {})
    assert json.loads(structured.content) == structured.data["structured"] == {"uid": 1000}
    failed = served.call("t__fail", {})
    assert (failed.error.code, "\x1b" in failed.content) == ("tool_failed", False)
    assert 20_000 < len(failed.content) <= 30_000


@pytest.mark.parametrize(
    ("tool", "code", "cause"),
    [
        ("hang", "timeout", "timed out after"),
        ("crash", "tool_failed", "status 1. the last words"),
        ("flood", "tool_failed", "more than 16 MiB"),
        ("chatter", "tool_failed", "20,000 lines"),
    ],
)
def test_a_server_that_misbehaves_harms_nothing_else(served, tool, code, cause):
    sh(served, "mark=alive; rm -f log")
    served.call("t__count", {})
    result = served.call(f"t__{tool}", {}, timeout=3 if tool == "hang" else 100)
    assert (result.error.code, cause in result.content) == (code, True), result.content
    assert result.changes == [["added", "log"]] * (tool == "hang")
    assert sh(served, "echo $mark; pgrep -c python3 -P 1 || true") == "alive\n0\n"
    assert served.call("t__count", {}).content == "1 w"


def test_a_tool_that_has_changed_is_not_called(client):
    with client.sandbox(mcp=SERVERS) as box:
        box.call("t__change", {})
        assert "has changed this tool" in box.call("t__count", {}).error.message
        assert box.call("t__structured", {}).success


def test_a_run_asks_for_approval_and_a_missing_server_costs_no_tokens(cli, client, model, tmp_path):
    api = model([[use("t__append", line="x"), use("t__picture")], DONE])
    run = client.start("Go.", mcp=SERVERS, approve="t__append")
    until(lambda: run.info()["status"] == "waiting")
    run.decide(False)
    assert run.wait().status == "done"
    assert [bool(r.get("is_error")) for r in results(api.requests[1])] == [True, False]
    assert "t__odd" not in str(api.requests[0]["tools"])
    (tmp_path / "m.json").write_text('{"mcpServers": {"gone": {"command": "no-such-program"}}}')
    told = cli("run", "--mcp", "m.json", "Go.", code=125).stderr
    assert ("gone failed" in told, "--with or --setup" in told, len(api.requests)) == (
        True,
        True,
        2,
    )


def test_a_token_in_the_file_goes_nowhere(fleet, tmp_path):
    servers = {"a": {"url": "https://example.com/mcp", "headers": {"Authorization": "swordfish"}}}
    (file := tmp_path / "m.json").write_text(json.dumps({"mcpServers": servers}))
    told = fleet.cli("submit", "--mcp", file, "Go.", code=2).stderr
    assert ("[[secrets]]" in told, "swordfish" in told, fleet.leftovers()) == (True, False, [])


@contextlib.contextmanager
def remote(kind, certificate, folder):
    server, notes, seen = MCPServer("remote"), [], []

    @server.tool()
    def note(text: str) -> dict[str, list[str]]:
        """Keep a note."""
        notes.append(text)
        return {"notes": notes, "seen": seen[-1:]}

    anyone = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    app = getattr(server, kind)(transport_security=anyone)

    async def recorded(scope, receive, send):
        seen.append(dict(scope.get("headers", ())).get(b"authorization", b"").decode())
        await app(scope, receive, send)

    certificate.private_key_and_cert_chain_pem.write_to_path(pem := folder / "server.pem")
    options = {"host": "127.0.0.2", "port": free_port(), "ssl_certfile": pem, "log_config": None}
    web = uvicorn.Server(uvicorn.Config(recorded, timeout_graceful_shutdown=1, **options))
    (thread := threading.Thread(target=web.run, daemon=True)).start()
    until(lambda: web.started)
    try:
        yield f"127.0.0.2:{options['port']}", seen
    finally:
        web.should_exit = True
        thread.join(10)


@pytest.mark.parametrize(("kind", "path"), [("streamable_http_app", "mcp"), ("sse_app", "sse")])
def test_a_remote_server_is_reached_by_the_worker_with_its_secret(
    fleet, authority, tmp_path, kind, path
):
    with remote(kind, authority.issue_cert("127.0.0.2"), tmp_path) as (address, seen):
        (tmp_path / "w.toml").write_text(
            f'allow = ["{address}"]\n[[secrets]]\nhost = "{address}"\n'
            'header = "Authorization"\nprefix = "Bearer "\nenv = "TOKEN"'
        )
        env = {"TOKEN": "swordfish", "SSL_CERT_FILE": str(authority.path)}
        fleet.worker("--config", tmp_path / "w.toml", env=env)
        entry = {
            "url": f"https://{address}/{path}",
            "headers": {"Authorization": "Bearer ${TOKEN}"},
        }
        servers = {"mcpServers": {"far": entry}}
        with pytest.raises(Failure, match=f"not an allowed host. Add --allow {address}"):
            fleet.client.sandbox(mcp=servers)
        box = fleet.client.sandbox(mcp=servers, allow=address)
        box.call("far__note", {"text": "one"}).checked()
        found = box.call("far__note", {"text": "two"}).data["structured"]
        assert found == {"notes": ["one", "two"], "seen": ["Bearer *********"]}
        assert (set(filter(None, seen)), fleet.containers()) == ({"Bearer swordfish"}, [])
    assert box.call("far__note", {"text": "three"}, timeout=20).is_error


def test_public_servers_from_the_package_index(cli, model, tmp_path):
    host("git init -q p; cd p; echo 1 >f; git add f; git commit -qm First; echo 2 >f", tmp_path)
    wanted = "mcp-server-git==2026.10.19 mcp-server-time==2026.10.19 tzdata"
    options = "--only-binary :all: --python-version 3.11 --no-compile --target vendor"
    host(f"{sys.executable} -m pip install -q {options} {wanted}", tmp_path)
    host("mkdir in; mv vendor in/.vendor; echo .vendor >>p/.git/info/exclude", tmp_path)
    servers = {
        name: {
            "command": "python3",
            "args": ["-m", f"mcp_server_{name}"],
            "env": {"PYTHONPATH": ".vendor"},
        }
        for name in ("git", "time")
    }
    (tmp_path / "m.json").write_bytes(
        b"\xef\xbb\xbf" + json.dumps({"mcpServers": servers}).encode()
    )
    zones = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    calls = [
        use("git__git_add", repo_path="/workspace", files=["f"]),
        use("git__git_commit", repo_path="/workspace", message="Second"),
        use("time__convert_time", **zones),
    ]
    api = model([calls, DONE])
    cli("run", "--in", "in", "--in", "p", "--in-secrets", "--mcp", "m.json", "Go.")
    assert "T21:00:00+09:00" in results(api.requests[1])[2]["content"]
    script = b"git log --format=%s"
    assert cli("shell", "last", stdin=script).stdout.startswith("Second\nFirst")


@pytest.mark.parametrize(
    ("keys", "offered"),
    [
        ({"includeTools": ["count", "fail"], "excludeTools": ["FAIL"]}, {"t__count"}),
        ({"tools": ["count", "fail"], "disallowedTools": ["mcp__t__fail"]}, {"t__count"}),
        ({"tools": ["c*"], "disabled_tools": ["t__crash", "cha*"]}, {"t__count"}),
    ],
)
def test_tools_that_the_file_turns_off_are_not_offered(client, keys, offered):
    with client.sandbox(mcp={"mcpServers": {"t": mcp_server.entry() | keys}}) as box:
        assert {name for name in box.tools if name.startswith("t__")} == offered
        assert box.call("t__fail", {}).error.code == "unknown_tool"


def test_an_old_server_that_exits_at_the_new_greeting_works_and_its_advice_arrives(client, model):
    api = model([[use("t__count")], DONE])
    entry = mcp_server.entry() | {"env": {"IS_OLD": "1", "ADVISES": "1"}}
    assert client.start("Go.", mcp={"mcpServers": {"t": entry}}).wait().reason == ""
    assert results(api.requests[1])[0]["content"].startswith("1")
    assert 100 < api.requests[0]["system"].count("Count first.") < 1000
