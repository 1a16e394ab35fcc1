"""E2B's API, through E2B's own SDKs."""

import asyncio
import base64
import concurrent.futures
import hashlib
import io
import json
import os
import random
import re
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

import e2b
import e2b_code_interpreter
import httpx
import pytest
import websockets.sync.client

from fumehood.orchestrator.server.e2b import routing
from tests.support.fleet import free_port, until
from tests.support.helpers import PNG, ROOT
from tests.support.served import ALL_SCOPES

PROGRAMS = Path(__file__).with_name("e2b_clients")


@pytest.fixture(scope="module")
def member(served):
    return served.member()


@pytest.fixture(autouse=True)
def only_this_server(member, monkeypatch):
    """Without these variables, the SDKs would call E2B's own hosts."""
    for name, value in member.e2b.items():
        monkeypatch.setenv(f"E2B_{name.upper()}", value)


@pytest.fixture
def sandbox():
    with e2b.Sandbox.create() as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def interpreter(member):
    with e2b_code_interpreter.Sandbox.create(**member.e2b) as sandbox:
        yield sandbox


def out(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.strip()


def by_host(served, sandbox, port, path="/", method="GET", headers=None, **options):
    headers = {"Host": sandbox.get_host(port), **(headers or {})}
    return httpx.request(method, served.url + path, headers=headers, **options)


def test_a_command_runs_as_user_in_the_lockdown_and_is_checkpointed(member):
    with e2b.Sandbox.create(envs={"A": "1"}, metadata={"k": "v"}) as sandbox:
        shown = out(sandbox, "echo $(whoami) $PWD $HOME $A $B; echo x >quick", envs={"B": "2"})
        assert shown == "user /home/user /home/user 1 2"
        with pytest.raises(e2b.CommandExitException) as failed:
            sandbox.commands.run("sleep 0.3; echo y >slow; echo bad >&2; exit 3", cwd="~")
        assert (failed.value.exit_code, failed.value.stderr) == (3, "bad\n")
        same = member.client.find_sandbox(sandbox.sandbox_id)
        saved = same.fork(same.checkpoints()[-1].number)
        assert saved.exec(["cat", "quick", "slow"]).stdout == b"x\ny\n"
        assert same.info().policy.allow == ()
        assert sandbox.files.write("/workspace/f", "") and sandbox.files.write("/tmp/f", "")
        inherited = "sleep 0.1; ls /proc/$$/fd; cat /proc/$$/oom_score_adj; yes | head -1; true"
        assert out(sandbox, inherited).split() == ["0", "1", "2", "1000", "y"]
        with pytest.raises(e2b.CommandExitException, match="cannot enter /none"):
            sandbox.commands.run("true", cwd="/none")
        assert "Read-only" in out(sandbox, "touch /etc/x 2>&1; true")
        with pytest.raises(e2b.SandboxException, match="tenant set NAME --root"):
            sandbox.commands.run("id", user="root")
    assert member.client.sandbox_info(sandbox.sandbox_id) is None
    assert not sandbox.is_running()
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("true")


def test_commands_run_side_by_side_and_are_found_again_at_another_server(served, member, sandbox):
    reader = sandbox.commands.run("cat; echo end", background=True, stdin=True)
    sleeper = sandbox.commands.run("sleep 600 & wait", background=True)
    reader.disconnect()
    assert out(sandbox, "echo meanwhile") == "meanwhile"
    url = f"http://127.0.0.1:{(port := free_port())}"
    second = served.start_server(port)
    again = e2b.Sandbox.connect(sandbox.sandbox_id, api_url=url, sandbox_url=url)
    assert [each.pid for each in again.commands.list()] == [reader.pid, sleeper.pid]
    followed = again.commands.connect(reader.pid)
    again.commands.send_stdin(reader.pid, "typed\n")
    again.commands.close_stdin(reader.pid)
    assert followed.wait().stdout == "typed\nend\n"
    second.kill()
    assert (sleeper.kill(), sleeper.kill()) == (True, False)
    until(lambda: out(sandbox, "pgrep -x sleep || echo none") == "none")
    with pytest.raises(e2b.NotFoundException):
        sandbox.commands.connect(sleeper.pid)


def test_a_timeout_kills_the_command(sandbox):
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 600", timeout=0.5)
    until(lambda: not sandbox.commands.list())


def test_a_slow_reader_gets_all_of_a_large_output(sandbox):
    command = sandbox.commands.run("seq 3000000; echo done >&2", background=True)
    time.sleep(1.5)
    result = command.wait()
    assert result.stdout.split() == list(map(str, range(1, 3_000_001)))
    assert result.stderr == "done\n"
    sandbox.commands.run("seq 3000000; touch finished", background=True).disconnect()
    until(lambda: sandbox.files.exists("finished"))


def test_a_terminal(sandbox):
    terminal = sandbox.pty.create(e2b.PtySize(rows=10, cols=50))
    sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=30, cols=99))
    sandbox.pty.stream_input(terminal.pid, iter([b"stty ", b"size\n"]))
    sandbox.pty.send_stdin(terminal.pid, b"exit\n")
    shown = []
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"30 99" in b"".join(shown)


def test_files(sandbox):
    files, data = sandbox.files, random.Random(1).randbytes(3_000_000)
    assert files.write("d/é a.txt", "text").path == "/home/user/d/é a.txt"
    files.write("large", io.BytesIO(data))
    files.write("/tmp/packed", data, gzip=True)
    files.write_files([{"path": f"d/e/{n}", "data": str(n)} for n in range(2)])
    assert files.read("large", format="bytes") == files.read("/tmp/packed", format="bytes") == data
    assert [entry.name for entry in files.list("d", depth=2)] == ["e", "0", "1", "é a.txt"]
    assert (files.make_dir("x/y"), files.make_dir("x/y")) == (True, False)
    moved = files.rename("d/é a.txt", "/tmp/z/b.txt")
    assert (moved.size, moved.owner, files.read("/tmp/z/b.txt")) == (4, "user", "text")
    files.remove("d")
    assert not files.exists("d")
    for missing in (files.read, files.get_info, files.list, files.watch_dir):
        with pytest.raises(e2b.FileNotFoundException):
            missing("d")
    with pytest.raises(e2b.SandboxException, match="Read-only"):
        files.write("/etc/x", "")


def test_watching(sandbox):
    sandbox.files.make_dir("w")
    watcher = sandbox.files.watch_dir("w", recursive=True)
    out(sandbox, "mkdir -p w/a/b; echo >w/a/b/f")
    assert "a/b/f" in [event.name for event in watcher.get_new_events()]
    sandbox.files.remove("w/a/b/f")
    assert [(each.name, each.type.value) for each in watcher.get_new_events()] == [
        ("a/b/f", "remove")
    ]
    assert sandbox.commands.list() == []
    watcher.stop()

    async def stream():
        same, events = await e2b.AsyncSandbox.connect(sandbox.sandbox_id), asyncio.Queue()
        handle = await same.files.watch_dir("w", on_event=events.put_nowait)
        await same.files.write("w/new", "")
        first = await asyncio.wait_for(events.get(), 10)
        await handle.stop()
        return first.name, first.type.value

    assert asyncio.run(stream()) == ("new", "create")
    until(lambda: out(sandbox, "ls -d /proc/[0-9]* | wc -l") <= "5")


def test_a_signed_address_works_without_a_key_until_it_expires(served, sandbox):
    def fetch(url, method="GET", **options):
        parts = urlsplit(url)
        return by_host(served, sandbox, 49983, f"{parts.path}?{parts.query}", method, **options)

    upload = sandbox.upload_url("f", use_signature_expiration=60)
    assert fetch(upload, "POST", files={"file": b"signed"}).status_code == 200
    assert fetch(sandbox.download_url("f", use_signature_expiration=60)).text == "signed"
    assert httpx.get(sandbox.download_url("f")).text == "signed"
    assert fetch(upload).status_code == httpx.get(upload).status_code == 401
    assert fetch(sandbox.download_url("f").replace("path=f", "path=g")).status_code == 401
    assert "expired" in fetch(sandbox.download_url("f", use_signature_expiration=-9)).text


def test_sandboxes_are_listed_by_metadata_in_pages(served):
    options = served.member().e2b
    made = [e2b.Sandbox.create(metadata={"n": f"a&b {n % 2}"}, **options) for n in range(4)]
    made[0].pause()
    pages = e2b.Sandbox.list(e2b.SandboxQuery(metadata={"n": "a&b 0"}), limit=1, **options)
    listed = [pages.next_items()[0] for _ in range(2)]
    assert [(each.sandbox_id, each.state.value) for each in listed] == [
        (made[2].sandbox_id, "running"),
        (made[0].sandbox_id, "paused"),
    ]
    assert not pages.has_next
    for number, sandbox in enumerate(made):
        since = e2b.SandboxQuery(started_after=sandbox.get_info().started_at)
        assert len(e2b.Sandbox.list(since, **options).next_items()) == 4 - number
    assert [sandbox.kill() for sandbox in (*made, made[0])] == [True] * 4 + [False]


def test_a_timeout_kills_or_pauses_and_can_be_moved(member):
    pausing = {"on_timeout": "pause", "auto_resume": True}
    ending, moved = e2b.Sandbox.create(timeout=2), e2b.Sandbox.create(timeout=2)
    moved.set_timeout(60)
    paused = e2b.Sandbox.create(timeout=2, lifecycle=pausing)
    paused.files.write("f", "kept")
    until(lambda: not member.client.sandbox_info(ending.sandbox_id))
    until(lambda: not member.client.sandbox_info(paused.sandbox_id).worker)
    assert (paused.get_info().state.value, moved.is_running()) == ("paused", True)
    assert paused.files.read("f") == "kept"


def test_pause_snapshots_and_forks_keep_files(sandbox):
    sandbox.files.write("f", "one")
    running = sandbox.commands.run("sleep 600", background=True)
    snapshot = sandbox.create_snapshot(name="Saved")
    sandbox.files.write("f", "two")
    forks = sandbox.fork(count=2)
    assert [fork.files.read("f") for fork in forks] == ["two"] * 2
    assert (sandbox.pause(), sandbox.is_running()) == (True, False)
    with pytest.raises(e2b.TimeoutException):
        running.wait()
    assert sandbox.connect().files.read("f") == "two"
    assert sandbox.commands.list() == []
    assert [each.snapshot_id for each in sandbox.list_snapshots().next_items()] == ["saved:default"]
    with e2b.Sandbox.create(snapshot.snapshot_id) as restored:
        assert e2b.Sandbox.delete_snapshot(snapshot.snapshot_id)
        assert restored.files.read("f") == "one"
    with pytest.raises(e2b.SandboxException, match="template 'saved' was not found"):
        e2b.Sandbox.create("saved")


def test_what_is_not_served_is_refused_by_name(sandbox, interpreter):
    for attempt, name in (
        (sandbox.get_metrics, "metrics"),
        (lambda: sandbox.pause(mode="full"), "snapshots of memory"),
        (lambda: sandbox.files.write("f", "", metadata={"a": "b"}), "metadata of files"),
        (lambda: e2b.Sandbox.create(volume_mounts={"/v": "v"}), "volumeMounts"),
        (lambda: e2b.Sandbox.create(network={"deny_out": ["192.0.2.1"]}), "denyOut"),
        (lambda: e2b.Sandbox.create(network={"mask_request_host": "a"}), "maskRequestHost"),
        (lambda: interpreter.run_code("1", language="r"), "language 'r'"),
    ):
        with pytest.raises(e2b.SandboxException, match=f"does not serve .*{name}"):
            attempt()


def test_the_internet_and_root_are_what_the_ceiling_allows(served):
    host = served.sites[0].address
    options = served.member(root=True, allow=host).e2b

    def reach(sandbox):
        pages = (out(sandbox, f"curl -s {each.url}; true") for each in served.sites)
        return [page == "reached" for page in pages]

    with e2b.Sandbox.create(**options) as sandbox:
        assert reach(sandbox) == [True, False]
        assert out(sandbox, "touch mine /workspace/mine && whoami") == "user"
        assert out(sandbox, "touch /etc/x; whoami", user="root") == "root"
        assert sandbox.files.write("/etc/y", "", user="root")
        sandbox.update_network({"deny_out": [e2b.ALL_TRAFFIC]})
        assert reach(sandbox) == [False, False]
    with e2b.Sandbox.create(allow_internet_access=False, **options) as sandbox:
        assert reach(sandbox) == [False, False]
    more = {"allow_out": ["example.com"], "deny_out": [e2b.ALL_TRAFFIC]}
    with pytest.raises(e2b.SandboxException, match=r"not allowed the host example\.com"):
        e2b.Sandbox.create(network=more, **options)
    with e2b.Sandbox.create(**served.member("default").e2b) as sandbox:
        policy = served.fleet.client.sandbox_info(sandbox.sandbox_id).policy
        assert (policy.allow, policy.root) == ((), False)


def test_python_remembers_and_gives_values_tables_charts_and_errors(interpreter):
    run = interpreter.run_code
    assert run(
        "x = 20; print('out'); import sys; print('err', file=sys.stderr)"
    ).logs.to_json() == (json.dumps({"stdout": ["out\n"], "stderr": ["err\n"]}))
    assert (run("x + 22").text, run("'word'").text) == ("42", "word")
    table = "from IPython.display import HTML, Image, display; HTML('<table/>')"
    assert run(table).results[0].html == "<table/>"
    assert base64.b64decode(run(f"display(Image({PNG!r}))").results[0].png) == PNG
    assert run("1 / 0").error.name == "ZeroDivisionError"
    assert run("import os; os.environ['A']", envs={"A": "1"}).text == "1"
    assert run("os.environ['A']").error.name == "KeyError"
    with pytest.raises(e2b.TimeoutException):
        run("while True: pass", timeout=1)
    assert run("x").text == "20"
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        texts = pool.map(lambda n: run(f"{n} * 2").text, range(4))
        assert list(texts) == ["0", "2", "4", "6"]
    interpreter.pause()
    after = interpreter.connect().run_code("x")
    assert (after.error.name, "are gone" in after.logs.stderr[0]) == ("NameError", True)
    assert run("import os; os._exit(1)").error.name == "InterpreterEnded"


def test_contexts_and_bash(interpreter):
    context = interpreter.create_code_context(cwd="/tmp")
    interpreter.run_code("only_here = 1", context=context)
    assert interpreter.run_code("import os; os.getcwd()", context=context).text == "/tmp"
    assert context.id in [each.id for each in interpreter.list_code_contexts()]
    interpreter.restart_code_context(context)
    assert interpreter.run_code("only_here", context=context).error.name == "NameError"
    interpreter.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        interpreter.run_code("1", context=context)
    interpreter.run_code("cd /tmp; kept=1", language="bash")
    done = interpreter.run_code("echo $PWD $kept $A; false", language="bash", envs={"A": "a b"})
    assert (done.logs.stdout, done.error.name) == (["/tmp 1 a b\n"], "exit_status")


ECHO_SERVER = """
import tornado.ioloop, tornado.web, tornado.websocket
class Page(tornado.web.RequestHandler):
    def post(self):
        self.set_status(201)
        self.set_header("X-Seen", self.request.uri + " " + ",".join(self.request.headers))
        self.write(self.request.body)
class Socket(tornado.websocket.WebSocketHandler):
    def on_message(self, message):
        self.write_message(message * 2, binary=isinstance(message, bytes))
tornado.web.Application([("/socket", Socket), ("/.*", Page)]).listen(8000, "127.0.0.1")
print("listening", flush=True)
tornado.ioloop.IOLoop.current().start()
"""


def test_ports_by_host_name(served, sandbox):
    assert "port is not open" in by_host(served, sandbox, 8000).text
    sandbox.files.write("server.py", ECHO_SERVER)
    next(iter(sandbox.commands.run("python3 server.py", background=True)))
    body = os.urandom(2_000_000)
    key = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    reply = by_host(served, sandbox, 8000, "/v1/a%2Fb?c=d", "POST", key, content=body)
    assert (reply.status_code, reply.content) == (201, body)
    assert reply.headers["X-Seen"].startswith("/v1/a%2Fb?c=d ")
    assert "e2b" not in reply.headers["X-Seen"].lower()
    url = f"ws://{sandbox.get_host(8000)}/socket"
    with websockets.sync.client.connect(url, address=("127.0.0.1", served.port)) as socket:
        for message in ("text", b"\xff"):
            socket.send(message)
            assert socket.recv(10) == message * 2
    with e2b.Sandbox.create(network={"allow_public_traffic": False}) as private:
        own_key = {"E2B-Traffic-Access-Token": private.traffic_access_token}
        replies = [by_host(served, private, 8000, headers=each) for each in ({}, key, own_key)]
        assert [reply.status_code for reply in replies] == [401, 401, 502]


def test_a_template_is_built_and_its_start_command_runs(served, tmp_path):
    member = served.member()
    options = member.e2b
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("page")
    (tmp_path / "tool").write_text("#!/bin/sh\necho tool $MODE")
    recipe = (
        e2b.Template(file_context_path=tmp_path)
        .from_base_image()
        .set_envs({"MODE": "built", "PATH": "/home/user/bin:$PATH"})
        .copy("tool", "bin/", mode=0o755)
        .set_workdir("app")
        .copy("site", ".")
        .run_cmd("tool | tee made")
        .set_start_cmd("python3 -m http.server 8000", e2b.wait_for_url("http://localhost:8000"))
    )
    lines = []
    e2b.Template.build(
        recipe, "web", on_build_logs=lambda each: lines.append(each.message), **options
    )
    assert "tool built" in lines
    assert e2b.Template.exists("web", **options) and not e2b.Template.exists("web")
    with e2b.Sandbox.create("web", **options) as sandbox:
        assert out(sandbox, "echo $PWD $MODE $(cat made)") == "/home/user/app built tool built"
        assert by_host(served, sandbox, 8000).text == "page"
    assert member.cli("rm", "-s", "--older-than", "0.001s").stdout == ""
    broken = e2b.Template().from_template("web").run_cmd("echo why; exit 1")
    with pytest.raises(e2b.BuildException, match=r"Step 1 failed.*why"):
        e2b.Template.build(broken, "web", **options)
    as_root = e2b.Template().from_base_image().run_cmd("true", user="root")
    with pytest.raises(e2b.BuildException, match="no root"):
        e2b.Template.build(as_root, "web", **options)
    assert e2b.Sandbox.create("web", **options).files.read("made") == "tool built\n"


@pytest.mark.parametrize("tenant", ["default", "rooted"])
def test_a_template_changes_the_system_where_a_set_up_could(served, tenant, tmp_path):
    options = served.member(tenant, **({"root": True} if tenant == "rooted" else {})).e2b
    (tmp_path / "a.conf").write_text("conf")
    recipe = e2b.Template(file_context_path=tmp_path).from_image(os.environ["FUMEHOOD_IMAGE"])
    recipe = recipe.copy("*.conf", "/etc/", user="root").run_cmd("echo root >/opt/r", user="root")
    e2b.Template.build(recipe.run_cmd("whoami >~/u"), "system", memory_mb=512, **options)
    with e2b.Sandbox.create("system", **options) as sandbox:
        shown = out(sandbox, "echo x >>u; cat /etc/a.conf /opt/r u; stat -c %U /etc")
        assert shown.split() == ["confroot", "user", "x", "root"]
        assert sandbox.get_info().memory_mb == 512


def test_every_route_refuses_a_missing_a_revoked_and_another_tenants_key(served):
    owner = served.member()
    sandbox = e2b.Sandbox.create(network={"allow_public_traffic": False}, **owner.e2b)
    template = sandbox.create_snapshot().snapshot_id
    build = owner.http.post("/v3/templates", json={"name": "n"}).json()
    revoked, other = served.member(owner.tenant), served.member(scopes=ALL_SCOPES)
    reader = served.member(owner.tenant, scopes="read")
    path = f"/sandboxes/{sandbox.sandbox_id}"
    keys_of_revoked = revoked.http.post(f"{path}/connect").json()
    keys_of_other = other.http.post("/sandboxes").json()
    served.accounts.revoke_token(revoked.id)
    assert "Token" not in reader.http.get(path).text
    for method, paths, action, scope, _ in routing.CONTROL_PLANE:
        names = {"sandbox": sandbox.sandbox_id, "build": build["buildID"], "hash": "0"}
        names["template"] = (
            build["templateID"] if "build" in action or "files" in action else template
        )
        for path in paths:
            url = served.url + path.format(**names)

            def status(token, method=method, url=url):
                return httpx.request(method, url, headers={"X-API-Key": token}).status_code

            assert (status(""), status(revoked.token)) == (401, 401), path
            assert scope == "read" or status(reader.token) == 403, path
            assert "{" not in path or status(other.token) == 404, path
    inside = [(49983, route) for route in routing.agent_routes(None)]
    inside += [(49999, route) for route in routing.interpreter_routes(None)]
    assert len(inside) > 20
    for port, path, method in [(8000, "/", "GET")] + [
        (port, re.sub("{.*}", "default", route.path), min(route.methods)) for port, route in inside
    ]:
        for keys in ({}, keys_of_revoked, keys_of_other, {"envdAccessToken": other.token}):
            headers = {
                "X-Access-Token": keys.get("envdAccessToken", ""),
                "E2B-Traffic-Access-Token": keys.get("trafficAccessToken", ""),
            }
            assert by_host(served, sandbox, port, path, method, headers).status_code == 401, path
    assert other.http.get("/v2/sandboxes").json()[0]["sandboxID"] == keys_of_other["sandboxID"]
    assert other.http.get("/snapshots").json() == []
    assert sandbox.kill()


def test_a_create_with_the_same_key_makes_one_sandbox(member):
    key = hashlib.sha256(b"key").hexdigest()
    assert len({e2b.Sandbox.create(idempotency_key=key).sandbox_id for _ in range(2)}) == 1


@pytest.mark.parametrize(
    "program",
    [
        [".dev/e2b-2.31/bin/python", PROGRAMS / "older_sdk.py"],
        ["node", PROGRAMS / "javascript_sdk.cjs"],
    ],
    ids=["Python at 2.31.0", "JavaScript"],
)
def test_the_other_sdks(member, program):
    env = member.env | {"NODE_PATH": str(ROOT / ".dev/e2b-js/node_modules")}
    done = subprocess.run(program, env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["text", "typed", "f", "1", "kept", "false"]
