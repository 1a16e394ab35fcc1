"""The HTTP service as an API by itself: tokens, errors, keys, pages, events and limits."""

import concurrent.futures
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import websockets.sync.client
from websockets.exceptions import InvalidStatus

from fumehood.orchestrator import Client, Failure
from fumehood.orchestrator.api.http import frames
from fumehood.orchestrator.api.http.routes import ROUTES
from tests.support.balancer import Balancer
from tests.support.fleet import FUMEHOOD, free_port, fumehood, until
from tests.support.helpers import sh
from tests.support.served import ALL_SCOPES

SECRET = "a-secret-of-the-owner"


def send(served, action, token, names, fields=None):
    """Return the status and the text of the reply to one route."""
    route = ROUTES[action]
    path = route.path.format(**names)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    if route.method != "WEBSOCKET":
        given = {"params": fields} if route.has_query else {"json": fields or {}}
        reply = httpx.request(route.method, served.url + path, headers=headers, **given, timeout=60)
        return reply.status_code, reply.text
    try:
        url = f"ws://127.0.0.1:{served.port}{path}"
        with websockets.sync.client.connect(url, additional_headers=headers) as socket:
            socket.send(frames.pack(frames.BEGIN, json.dumps(fields or {}).encode()))
            socket.send(frames.pack(frames.END))
            kind, payload = frames.unpack(socket.recv(60))
            return (400 if kind == frames.ERROR else 200), payload.decode()
    except InvalidStatus as refusal:
        return refusal.response.status_code, refusal.response.body.decode()


@pytest.fixture(scope="module")
def owned(served, tmp_path_factory):
    """A tenant's things, and for each route a request that is right but for who sends it."""
    owner = served.member(user="owner")
    folder = tmp_path_factory.mktemp("owned")
    (folder / "f").write_text(SECRET)
    box = owner.client.sandbox("private", inputs=[folder], labels={"note": SECRET})
    sh(box, "cp f g")
    run = owner.client.submit(f"$ echo {SECRET}", id="private-run", approve="bash")
    until(lambda: run.info()["status"] == "waiting")
    backend = served.fleet.backend.for_tenant(owner.tenant)
    head = box.info().checkpoint
    state = backend.sandboxes.state_of("private", head)
    view, policy = {"checkpoint": head}, {"setup": ["true"]}
    source = {"folder": "", "is_whole": True, "path": str(folder)}
    stored = {"tree": state, "source": source}
    fields = {
        "sandboxes.call_tool": {"tool": "bash", "input": {"command": "cat f"}},
        "sandboxes.exec": {"argv": ["cat", "f"]},
        "sandboxes.exec_piped": {"argv": ["cat", "f"]},
        "sandboxes.cancel": {"key": "k"},
        "sandboxes.open": {"first_content": {"start_from": "private"}},
        "sandboxes.fork_many": {"count": 1},
        "sandboxes.warm": {"count": 1},
        "sandboxes.rewind": {"checkpoint": 0},
        "sandboxes.write_file": {"path": "f"},
        "sandboxes.read_file": {"path": "f"},
        "sandboxes.attach": {"to": {"argv": ["cat", "f"]}},
        "sandboxes.set_up": {"policy": policy, "sandbox": "private", "inputs": []},
        "sandboxes.take_setup": {"source": "private"},
        "files.upload": {"folder": "x"},
        "files.add_inputs": {"inputs": [stored]},
        "files.sync": {"input": stored, "checkpoint": head, "merged": ""}
        | {"paths": [], "marked": [], "spared": []},
        "files.take": {"checkpoint": head, "paths": ["f"], "tree": "", "marked": []},
        "files.list_changes": {"view": view},
        "files.read": {"view": view, "paths": ["nf"]},
        "files.export": {"checkpoint": head, "path": "f"},
        "files.applied": {"target": "t"},
        "files.set_applied": {"target": "t", "record": {}},
        "runs.create": {"task": "$ cat f", "first_content": {"start_from": "private"}},
        "runs.check": {"task": "Go."},
        "runs.reserve": {"task": "Go.", "first_content": {"start_from": "private"}},
        "runs.send": {"message": "Stop."},
        "runs.add_note": {"message": "Stop."},
        "runs.allow": {"hosts": []},
        "runs.decide": {"approved": True},
        "resolve": {"name": "private-run", "folder": "/"},
        "remove_unused": {"of": "sandboxes", "all_users": True},
        "memory_notes": {"name": "m"},
        "clear_memory": {"name": "m"},
        "accounts.add_token": {"user": "thief", "tenant": owner.tenant},
        "accounts.set_tenant": {"settings": {"root": True}},
        "accounts.audit": {"tenant": owner.tenant},
    }
    names = {"sandbox": "private", "run": "private-run", "attachment": "a"}
    names |= {"token": owner.id, "tenant": owner.tenant}

    def look():
        info = box.info()
        return info.checkpoint, info.worker, run.info()["events"], box.read_bytes("f")

    before = look()
    yield owner, names, fields, state
    assert look() == before


def test_every_route_needs_a_live_token_with_its_scope(served, owned):
    owner, names, fields, _ = owned
    revoked = served.member(owner.tenant, scopes=ALL_SCOPES)
    assert revoked.http.get("/v1/me").json()["tenant"] == owner.tenant
    served.accounts.revoke_token(revoked.id)
    expired = served.member(owner.tenant, scopes=ALL_SCOPES, expires=0.001)
    forged = owner.token[:-8] + "0" * 8
    lacking = {
        "read": served.member(owner.tenant, scopes="admin"),
        "use": served.member(owner.tenant, scopes=["read", "approve", "admin"]),
        "approve": served.member(owner.tenant, scopes=["use", "admin"]),
        "admin": owner,
    }
    assert len(ROUTES) > 60
    for action, route in ROUTES.items():
        for token in (None, revoked.token, expired.token, forged):
            status, body = send(served, action, token, names, fields.get(action))
            assert (status, json.loads(body)["error"]["code"]) == (401, "denied"), action
        if route.scope:
            status, body = send(
                served, action, lacking[route.scope].token, names, fields.get(action)
            )
            assert (status, f"scope '{route.scope}'" in body) == (403, True), action


def test_no_route_reaches_another_tenants_names_ids_or_hashes(served, owned):
    owner, names, fields, state = owned
    other = served.member(scopes=ALL_SCOPES, root=True)
    # These succeed, but only on what the caller's own tenant has under the name, which is nothing.
    harmless = {"cancel", "remove", "park", "checkpoints", "kill_attachment", "applied", "send"}
    harmless |= {"set_applied", "interrupt", "load_tools"}
    qualified = {key: f"{owner.tenant}~{name}" for key, name in names.items()}
    for action, route in ROUTES.items():
        for tried in (names, qualified):
            status, body = send(served, action, other.token, tried, fields.get(action))
            assert SECRET not in body and owner.id + '",' not in body, action
            names_theirs = route.parameters or "private" in str(fields.get(action))
            if names_theirs and action.split(".")[-1] not in harmless:
                assert status >= 400 or '"error"' in body, (action, body)
                assert "the body" not in body and "Field required" not in body, (action, body)
    other.client.sandbox("private")
    for fields in ({"checkpoint": 0, "tree": state}, {"checkpoint": 1}):
        request = {"view": fields, "paths": ["nf"]}
        status, body = send(served, "files.read", other.token, names, request)
        assert (status, SECRET in body) == (400, False)
    assert [token.tenant for token in other.client.accounts.tokens()] == [other.tenant]
    assert [tenant.name for tenant in other.client.accounts.tenants()] == [other.tenant]
    assert owner.tenant not in json.dumps(other.client.status())


def test_only_who_may_approve_can_mark_a_call_as_approved(served):
    member = served.member(scopes="use")
    box = member.client.sandbox(approve="bash")
    assert "scope 'approve'" in box.call("bash", {"command": "true"}, approved=True).error.message


def test_a_token_is_stored_only_as_a_hash(served):
    member = served.member()
    member.client.runs()
    written = b"".join(path.read_bytes() for path in served.fleet.folder.glob("appendonlydir/*"))
    assert member.id.encode() in written
    assert member.token[-20:].encode() not in written


def events_of(reply):
    """Yield the id and the data of each journaled event of a stream."""
    last_id = None
    for line in reply.iter_lines():
        if line.startswith("id: "):
            last_id = int(line[4:])
        elif line.startswith("data: ") and last_id:
            yield last_id, json.loads(line[6:])
            last_id = None


def test_revoking_a_token_ends_its_streams_and_calls(served, background):
    member = served.member()
    colleague = served.member(member.tenant, user="ben")
    run = member.client.submit("$ true", approve="bash")
    box = member.client.sandbox("box")
    process = box.spawn(["sleep", "601"])
    abandoned = member.client.sandbox("abandoned")
    with pytest.raises(httpx.ReadTimeout):
        path, key = "/v1/sandboxes/abandoned/exec", {"Idempotency-Key": "k"}
        member.http.post(path, json={"argv": ["sleep", "603"]}, headers=key, timeout=1)
    waiting = [
        background(lambda: list(run.events())),
        background(process.stdout.read),
        background(lambda: box.call("bash", {"command": "touch begun; sleep 602"}).checked()),
    ]
    served.fleet.await_call()
    time.sleep(1)
    served.accounts.revoke_token(member.id)
    assert not concurrent.futures.wait(waiting, 10).not_done
    assert "revoked" in str(waiting[0].exception())
    assert "revoked" in str(waiting[2].exception())
    for name in (box.name, abandoned.name):
        same = colleague.client.find_sandbox(name)
        until(lambda same=same: same.exec(["pgrep", "sleep"]).exit_code == 1)


def test_a_request_with_the_same_key_is_carried_out_once(served):
    http = served.member().http
    key = {"Idempotency-Key": "one"}
    made = [http.post("/v1/sandboxes", json={}, headers=key).json()["name"] for _ in range(2)]
    assert made[0] == made[1]
    call = {"tool": "bash", "input": {"command": "sleep 0.5; echo x >>f; wc -l <f"}}
    path = f"/v1/sandboxes/{made[0]}/calls"
    with pytest.raises(httpx.ReadTimeout):
        http.post(path, json=call, headers=key, timeout=0.2)
    counts = [http.post(path, json=call, headers=each).json()["data"] for each in (key, key, {})]
    assert [each["output"] for each in counts] == ["1\n", "1\n", "2\n"]
    runs = {http.post("/v1/runs", json={"task": "Go."}, headers=key).json()["id"] for _ in range(2)}
    assert len(runs) == len(http.get("/v1/runs").json()["items"]) == 1


def test_lists_come_in_pages_and_events_resume(served):
    member = served.member()
    for number in range(5):
        member.client.sandbox(f"box{number}")
    names, query = [], {"limit": 2}
    while query.get("after", True):
        page = member.http.get("/v1/sandboxes", params=query).json()
        names.append([item["name"] for item in page["items"]])
        query["after"] = page["next"]
    assert names == [["box0", "box1"], ["box2", "box3"], ["box4"]]
    run = member.http.post("/v1/runs", json={"task": "$ echo 1\n$ echo 2"}).json()["id"]
    with member.http.stream("GET", f"/v1/runs/{run}/events") as reply:
        whole = list(events_of(reply))
    assert [number for number, _ in whole] == list(range(1, len(whole) + 1))
    with member.http.stream(
        "GET", f"/v1/runs/{run}/events", headers={"Last-Event-ID": "3"}
    ) as rest:
        assert list(events_of(rest)) == whole[3:] != []


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "/v1/sandboxes", b"{", 400, "not JSON"),
        ("POST", "/v1/sandboxes", b"[]", 400, "JSON object"),
        ("POST", "/v1/sandboxes", b"[" * 100_000, 400, "not JSON"),
        ("POST", "/v1/sandboxes", b'{"novel": 1}', 400, "novel"),
        ("POST", "/v1/sandboxes", b'{"policy": {"memroy": "1g"}}', 400, "memroy"),
        ("POST", "/v1/sandboxes", b'{"policy": {"memory": NaN}}', 400, "not JSON"),
        ("POST", "/v1/sandboxes", b" " * (49 << 20), 413, "48"),
        ("GET", "/v1/runs?limit=x", b"", 400, "limit"),
        ("GET", "/v1/runs/none", b"", 404, "no run"),
        ("GET", "/v1/nothing", b"", 404, "no such route"),
        ("PUT", "/v1/runs", b"", 405, "no such route"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_every_error_has_one_shape(served, method, path, body, status, cause):
    reply = served.member("errors").http.request(method, path, content=body)
    assert (reply.status_code, reply.json()["success"]) == (status, False)
    assert cause in reply.json()["error"]["message"]


def test_a_flood_is_slowed_and_told_when_to_come_back(served):
    flooder, other = served.member(max_rate=0.5), served.member()
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(flooder.http.get, ["/v1/me"] * 12))
    refused = [reply for reply in replies if reply.status_code == 429]
    assert 2 <= len(refused) <= 7
    assert refused[0].headers["Retry-After"] == "1"
    assert other.http.get("/v1/me").status_code == 200
    assert "Slow down" in served.accounts.audit(tenant=flooder.tenant)[0].refused


def test_the_sandboxes_of_a_client_that_vanishes_are_removed(served):
    port = free_port()
    server = served.start_server(port, "--session-timeout", "1")
    served.server.send_signal(
        signal.SIGSTOP
    )  # Any server would take the timer, with its own timeout.
    try:
        member = served.member()
        code = "import os; from fumehood.orchestrator import *; print(Client().sandbox().name)"
        env = member.env | {"FUMEHOOD_URL": f"http://127.0.0.1:{port}"}
        program = [sys.executable, "-uc", f"{code}; os._exit(0)"]
        with Client(env["FUMEHOOD_URL"], token=member.token) as living:
            kept = living.sandbox().name
            lost = subprocess.check_output(program, env=env, text=True).strip()
            until(lambda: not living.sandbox_info(lost))
            assert living.sandbox_info(kept)
    finally:
        served.server.send_signal(signal.SIGCONT)
        server.kill()


def test_a_call_goes_on_at_another_server_after_sigterm(served, background):
    port = free_port()
    stopping = served.start_server(port)
    member = served.member()
    with (
        Balancer([port, *[served.port] * 99]) as address,
        Client(address.url, token=member.token) as client,
    ):
        box = client.sandbox("box")
        call = background(sh, box, "echo once >>f; sleep 7; cat f")
        until(lambda: served.fleet.backend.for_tenant(member.tenant).ledger.is_busy("box"))
        stopping.terminate()
        assert call.result() == "once\n"
    stopping.wait(20)


def test_ctrl_c_after_a_message_leaves_a_colleagues_run_going(served):
    ana = served.member()
    run = ana.client.submit("$ sleep 600", id="job")
    until(lambda: run.info()["owned"])
    env = served.member(ana.tenant, user="ben").env
    ben = served.fleet.spawn([FUMEHOOD, "continue", "job", "More."], env)
    until(lambda: "next results" in ben.log.read_text())
    time.sleep(0.5)
    ben.send_signal(signal.SIGINT)
    assert (ben.wait(30), run.info()["status"]) == (130, "running")
    run.cancel()


def test_tls(served, authority, tmp_path):
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    port, pem = free_port(), tmp_path / "pem"
    server = served.start_server(port, "--tls-cert", pem, "--tls-key", pem)
    env = served.member().env | {"FUMEHOOD_URL": f"https://127.0.0.1:{port}"}
    assert "CERTIFICATE_VERIFY_FAILED" in fumehood("ps", env=env, code=None).stderr
    env["SSL_CERT_FILE"] = str(authority.path)
    assert fumehood("exec", "cat", env=env, stdin=b"x" * 99_999).stdout == "x" * 99_999
    server.kill()


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"FUMEHOOD_TOKEN": ""}, "set FUMEHOOD_TOKEN"),
        ({"FUMEHOOD_TOKEN": "wrong"}, "token is missing or wrong"),
        ({"FUMEHOOD_URL": "example.com"}, "must be like https://"),
    ],
)
def test_a_wrong_setting_is_named(served, env, cause):
    assert cause in fumehood("ps", env=served.member("errors").env | env, code=None).stderr


def test_the_manuals_examples_run_on_the_local_stack(engine, model, tmp_path):
    from tests.integration.test_docs import blocks
    from tests.support.served import obey

    model(obey)
    env = os.environ | {"FUMEHOOD_HOME": str(tmp_path / "home")}
    serve = [FUMEHOOD, "serve", "--port", "0"]
    with subprocess.Popen(serve, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+", url)
            script = ""
            for page in ("docs/serving.md", "docs/e2b.md"):
                for language, code in blocks(page):
                    if language == "python":
                        script += f"{sys.executable} - <<'END'\n{code}END\n"
                    elif code.startswith("fumehood tenant"):  # This is the operator's terminal.
                        script += f"(unset FUMEHOOD_URL FUMEHOOD_TOKEN\n{code})\n"
                    elif language == "sh":
                        script += code.replace("http://127.0.0.1:8710", url)
            done = subprocess.run(
                ["bash", "-exo", "pipefail", "-c", script],
                env=env,
                cwd=tmp_path,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stderr
            assert '"success": false' not in done.stdout
            assert "event: done" in done.stdout
        finally:
            server.terminate()
            fumehood("down", env=env)


@pytest.mark.timeout(600)
def test_schemathesis_finds_no_server_error(served, tmp_path):
    # This tenant can name no image or host, so nothing that is generated leaves this machine.
    member = served.member(scopes=ALL_SCOPES, max_sandboxes=60, max_rate=10_000, max_spending=1)
    member.client.sandbox("box")
    member.client.submit("Go.", id="job").wait()
    (tmp_path / "schemathesis.toml").write_text(
        '[parameters]\n"path.sandbox" = "box"\n"path.run" = "job"\n'
    )
    arguments = [
        *(f"{served.url}/openapi.json", "--header", f"Authorization: Bearer {member.token}"),
        *("--checks", "not_a_server_error,response_schema_conformance", "--phases", "fuzzing"),
        *("--max-examples", os.environ.get("TEST_FUZZ_EXAMPLES", "8"), "--seed", "1"),
        *("--suppress-health-check", "all", "--request-timeout", "60"),
        *("--exclude-operation-id-regex", r"sandboxes\.(warm|remove)|runs\.remove|remove_unused"),
    ]
    program = Path(sys.executable).with_name("schemathesis")
    done = subprocess.run(
        [program, "run", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-8000:]
    assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 200


def test_a_server_that_is_down_is_named(served):
    client = Client(f"http://127.0.0.1:{free_port()}", token="x")
    with client, pytest.raises(Failure, match="Cannot use the service"):
        client.runs()


def test_a_second_server_on_a_port_names_the_way_out(served):
    refused = served.fleet.cli("serve", "--port", served.url.rpartition(":")[2], code=125)
    assert "which is in use. Choose another --port." in refused.stderr
