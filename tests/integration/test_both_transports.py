"""The contract of `Client`. Every test runs in process, and again through the HTTP service."""

import asyncio
import errno
import io
import json
import os
import random
import subprocess
import sys
import threading
import time
import types
import urllib.request

import pytest

from fumehood.orchestrator import AsyncClient, Client, Failure, InvalidInput
from tests.support.fleet import FUMEHOOD, fumehood, until
from tests.support.helpers import Terminal, host, sh, tree
from tests.support.served import ALL_SCOPES


@pytest.fixture(scope="module", params=["in process", "over HTTP"])
def way(request, served):
    if request.param == "in process":
        fleet = served.fleet
        return types.SimpleNamespace(url=fleet.url, token=None, env=fleet.env)
    member = served.member(scopes=ALL_SCOPES, root=True)
    return types.SimpleNamespace(url=served.url, token=member.token, env=member.env)


@pytest.fixture
def client(way):
    with Client(way.url, token=way.token) as client:
        yield client
        client.remove(run["id"] for run in client.runs() if "." not in run["id"])
        client.remove(box["name"] for box in client.sandboxes())


@pytest.fixture
def cli(way, client, tmp_path):
    return lambda *arguments, **options: fumehood(
        *arguments, env=way.env, **{"cwd": tmp_path, **options}
    )


@pytest.fixture
def project(tmp_path):
    host("git init -q p; cd p; seq 20 >a; echo b >b; git add .; git commit -qm one", tmp_path)
    return tmp_path / "p"


def test_a_call_gives_a_result_for_every_outcome(box):
    assert box.call("bash", {"command": "echo hi"}).content == "hi\n"
    failed = box.call("bash", {"command": "echo oops; exit 3"})
    assert (failed.error.code, failed.data["exit_code"]) == ("exit_status", 3)
    assert box.call("bash", {"command": "sleep 9"}, timeout=0.2).error.code == "timeout"
    assert box.call("bash", {"novel": 1}).error.code == "invalid_input"
    assert box.call("bash", {"command": b"x"}).error.code == "invalid_input"
    assert box.call("none", {}).error.code == "unknown_tool"
    box.remove()
    assert box.call("bash", {"command": "true"}).is_error


def test_a_call_shows_its_output_and_can_be_stopped(box):
    stop, shown = threading.Event(), []

    def show(data):
        shown.append(data)
        stop.set()

    result = box.call("bash", {"command": "echo first; sleep 60"}, on_output=show, stop=stop)
    assert (result.error.code, shown[0]) == ("cancelled", b"first\n")
    assert sh(box, "pgrep sleep || echo none") == "none\n"


@pytest.mark.parametrize("size", [0, 5, 3_000_000])
def test_bytes_go_in_and_out_exactly(box, size):
    data = random.Random(size).randbytes(size)
    for stdin in (data, io.BytesIO(data)):
        done = box.exec(["sh", "-c", "cat; echo e >&2; exit 7"], stdin=stdin)
        assert (done.stdout, done.stderr, done.exit_code) == (data, b"e\n", 7)
    name = "d/a b&c=\udcff%.bin"
    box.write_bytes(name, data)
    assert box.read_bytes(name) == data
    assert box.exec(["sh", "-c", "cat d/a* | wc -c"]).stdout == b"%d\n" % size


def test_errors_keep_their_kind(client, box):
    with pytest.raises(FileNotFoundError):
        box.read_bytes("none")
    with pytest.raises(OSError, match="Read-only") as raised:
        box.write_bytes("/etc/x", b"")
    assert raised.value.errno == errno.EROFS
    with pytest.raises(InvalidInput, match="root"):
        box.exec(["true"], user="root")
    with pytest.raises(InvalidInput, match="no checkpoint 99"):
        box.rewind(99)
    for name in ("none", "a/b", "..", "a b"):
        assert client.sandbox_info(name) is None
        assert client.run_by_id(name) is None
        with pytest.raises(InvalidInput):
            client.find_sandbox(name)
    with pytest.raises(Failure, match=r"does not allow|not allowed") as refused:
        client.sandbox(memory="64g").call("bash", {"command": "true"}).checked()
    assert refused.value.code == "denied"


def test_checkpoints_rewinds_and_forks(client):
    box = client.sandbox("kept", labels={"team": "a"})
    sh(box, "echo 1 >f; cd /tmp")
    first = box.checkpoints()[-1].number
    sh(box, "echo 2 >/workspace/f")
    copy, older = box.fork(name="copy"), box.fork(first)
    assert [sh(each, "cat /workspace/f") for each in (copy, older)] == ["2\n", "1\n"]
    assert [sh(each, "pwd") for each in box.forks(2)] == ["/tmp\n"] * 2
    box.rewind(first)
    assert box.park() == []
    assert (box.read_bytes("f"), box.info().labels) == (b"1\n", {"team": "a"})
    with pytest.raises(InvalidInput, match="exists already"):
        box.fork(name="copy")
    assert [row["name"] for row in client.sandboxes(labels={"team": "a"})] == ["copy", "kept"]
    assert [row["name"] for row in client.sandboxes(1, after="copy")] == ["kept"]


def test_closing_a_client_removes_only_its_own_unnamed_sandboxes(way, client):
    mine = client.sandbox()
    with Client(way.url, token=way.token) as other:
        names = other.sandbox().name, other.sandbox("named").name, mine.name
    assert [bool(client.sandbox_info(name)) for name in names] == [False, True, True]


def test_a_project_goes_in_and_its_changes_come_back(client, project, tmp_path):
    box = client.sandbox(inputs=[project])
    sh(box, "sed -i s/^1$/one/ a; rm b; echo new >c")
    host("sed -i s/^20$/twenty/ a", project)
    box.sync()
    assert sh(box, "sed -n '1p;$p' a").startswith("one\ntwenty\n[The user's own edits")
    with box.changes() as changes:
        assert b"+one" in changes.patch()
        changes.apply(project)
    assert host("sed -n '1p;$p' a; ls", project).split() == ["one", "twenty", "a", "c"]
    box.export(tmp_path / "out")
    assert (tmp_path / "out/a").read_text() == (project / "a").read_text()
    box.undo_apply()
    assert host("ls", project).split() == ["a", "b"]


def test_a_large_input_arrives_whole(client, tmp_path):
    (source := tmp_path / "in").mkdir()
    for number in range(300):
        (source / f"{number}.bin").write_bytes(random.Random(number).randbytes(number * 300))
    box = client.sandbox(inputs=[source])
    box.export(tmp_path / "out")
    assert tree(tmp_path / "out") == tree(source)


def test_a_set_up_is_cached(client, project):
    lines = []
    client.report = lines.append
    for _ in range(2):
        box = client.sandbox(inputs=[project], setup="wc -l <a >/usr/local/count")
        assert sh(box, "cat /usr/local/count") == "20\n"
    assert [sum(words in line for line in lines) for words in ("setting up", "is cached")] == [1, 1]


def test_a_terminal_a_process_and_a_port(box):
    box.write_bytes("index.html", b"hello")
    with box.spawn(["python3", "-um", "http.server", "8000"]) as server, box.forward(8000) as port:
        server.stdout.readline()
        assert urllib.request.urlopen(port.url).read() == b"hello"
        server.kill()
        assert server.wait() == 137
    with box.keep_open(), box.spawn(["sh"], pty=True) as shell:
        shell.resize(30, 99)
        shell.stdin.write(b"sleep 0.2; stty size; exit 4\n")
        assert (b"30 99" in shell.stdout.read(), shell.wait()) == (True, 4)


def test_a_users_own_tool(client, tmp_path):
    (tmp_path / "t.py").write_text(
        "from fumehood.tools import tool\n@tool\ndef double(n: int) -> int:\n"
        '    """Double."""\n    return 2 * n\n'
    )
    box = client.sandbox(tools=[tmp_path / "t.py", "bash"], approve="bash")
    assert box.call("double", {"n": 21}).data == 42
    assert box.call("bash", {"command": "true"}).error.code == "denied"
    assert not box.call("bash", {"command": "true"}, approved=True).is_error


def test_a_run_is_followed_resumed_forked_and_undone(client):
    run = client.start("$ echo 1 >f\n$ cat f", id="job")
    journaled = [event for event in run.events() if "live" not in event]
    assert (run.wait().status, run.wait().text) == ("done", "Result: 1")
    assert journaled == list(run.events(follow=False))
    assert client.start("$ echo 1 >f\n$ cat f", id="job").info()["calls"] == 2
    assert run.resume("$ echo 2 >>f; wc -l <f").wait().text == "Result: 2"
    assert run.fork(3, "$ wc -l <f").wait().text == "Result: 1"
    assert run.undo().startswith("$ echo 2")
    assert run.sandbox.read_bytes("f") == b"1\n"
    assert [row["status"] for row in client.runs(status="done")] == ["done"] * 2
    assert client.find_run("last").details().task.startswith("$ echo 1")


def test_a_run_waits_for_approval_and_can_be_cancelled(client):
    run = client.submit("$ echo yes\n$ sleep 60", approve="bash")
    for event in run.events():
        if event["type"] == "approval":
            run.decide(approved=True, call=event["call"])
            if "sleep" in json.dumps(event):
                break
    until(lambda: run.info()["status"] == "running")
    run.cancel()
    assert run.wait().status == "cancelled"


def test_what_an_operator_sees(client, box):
    sh(box, "echo x >f")
    assert len(client.status()["workers"]) == 1
    assert box.name in [item["name"] for item in client.disk_usage()["stored"]]
    assert client.verify()["damaged"] == {}
    assert client.gc()
    assert (client.memory_names(), client.memory_notes("none")) == ([], [])


def test_the_async_client(way, client):
    async def main():
        async with AsyncClient(way.url, token=way.token) as client:
            box = await client.sandbox()
            await box.write_bytes("f", b"kept")
            forks = await box.forks(2)
            done = await asyncio.gather(*(fork.exec(["cat", "f"]) for fork in forks))
            assert [each.stdout for each in done] == [b"kept"] * 2
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(box.call("bash", {"command": "sleep 60"}), 0.5)
            began = time.monotonic()
            assert (await box.call("bash", {"command": "echo next"})).content == "next\n"
            assert time.monotonic() - began < 20
            run = await client.start("$ echo 42")
            assert "end" in [event.get("type") async for event in run]
            assert (await run).text == "Result: 42"

    asyncio.run(main())


def test_a_days_commands(way, cli, project):
    done = cli("run", "$ echo more >>b", "--in", ".", "--id", "day", cwd=project)
    assert done.stdout.startswith("Result:")
    assert "+more" in cli("diff", "last", cwd=project).stdout
    cli("apply", "day", cwd=project)
    assert (project / "b").read_text() == "b\nmore\n"
    host("echo mine >c", project)
    cli("sync", "day", cwd=project)
    assert cli("exec", "-s", "day", "cat", "c", "-", stdin=b"piped\n").stdout == "mine\npiped\n"
    terminal = Terminal("attach", "day", env=way.env)
    terminal.expect(b"sandbox:")
    terminal.type(b"cat c; exit 4\r")
    terminal.expect(b"mine")
    assert terminal.process.wait(30) == 4
    assert "day" in cli("ps").stdout
    assert "echo more" in cli("logs", "day").stdout
    cli("rm", "day")
    assert "day" in cli("logs", "day", code=2).stderr


def test_a_chat_and_a_batch(cli, project, tmp_path):
    chat = cli("chat", "--in", ".", cwd=project, stdin=b"$ echo new >c\n/apply\n")
    assert (project / "c").read_text() == "new\n", chat.stderr
    tasks = [{"id": f"t{n}", "task": f"$ echo {n} >n", "check": "grep 1 n"} for n in range(3)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    cli("batch", "tasks.jsonl", "--in", project, "--out", "results", code=None)
    rows = map(json.loads, (tmp_path / "results/results.jsonl").read_text().splitlines())
    assert {row["id"]: row["exit_code"] == 0 for row in rows} == {"t0": 0, "t1": 1, "t2": 0}


def test_the_mcp_server(way, client):
    from mcp import Client as McpClient
    from mcp import StdioServerParameters

    async def main():
        server = StdioServerParameters(command=FUMEHOOD, args=["mcp"], env=dict(way.env))
        async with McpClient(server) as session:
            return await session.call_tool("bash", {"command": "echo $((6 * 7))"})

    assert asyncio.run(main()).content[0].text.strip() == "42"


def test_a_user_of_the_service_loads_neither_redis_nor_docker(served):
    code = (
        "import sys; from fumehood.orchestrator import Client\n"
        "with Client() as client: client.sandbox().exec(['true'])\n"
        "print(*{'redis', 'docker', 'anthropic', 'starlette'} & set(sys.modules))"
    )
    env = served.member().env
    assert subprocess.check_output([sys.executable, "-c", code], env=env) == b"\n"
    assert not os.path.exists(env["FUMEHOOD_HOME"] + "/local")
