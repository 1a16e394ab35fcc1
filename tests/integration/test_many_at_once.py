"""Idle sandboxes, fair shares, bounds, labels, lifetimes, and the histories of old runs."""

import concurrent.futures
import itertools
import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest

from fumehood.orchestrator import Client, Failure, InvalidInput
from fumehood.orchestrator.service import run_service
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.protocol import Call, Survey
from fumehood.sandbox.queue import caller_ledger
from fumehood.sandbox.queue.connection import Database
from tests.support.fake_api import DONE, bash, turn_of, use
from tests.support.fleet import FUMEHOOD, BothSides, until
from tests.support.helpers import sh
from tests.support.trees import MANY_FILES


def test_idle_sandboxes_cost_redis_no_connection_and_no_command_of_their_own(fleet):
    fleet.worker()
    boxes = [fleet.client.sandbox(f"idle-{n}") for n in range(12)]
    for box in boxes:
        sh(box, "A=kept")
    until(lambda: fleet.redis.info("clients")["blocked_clients"] <= 3)
    with fleet.redis.monitor() as monitor:
        # The worker asks about all twelve at once when the last has come to rest.
        while monitor.next_command()["command"].count("idle-") != 12:
            pass
        end, commands = time.monotonic() + 3, []
        while time.monotonic() < end:
            commands.append(monitor.next_command()["command"])
    about_them = [command for command in commands if "idle-" in command]
    assert 1 < len(about_them) < 5
    assert all(c.startswith("EXISTS") and c.count("idle-") == 12 for c in about_them)
    assert [sh(box, "echo $A") for box in boxes] == ["kept\n"] * 12


def test_a_resting_sandbox_is_woken_by_its_caller_or_else_by_its_worker(fleet):
    fleet.worker()
    sh(box := fleet.client.sandbox("x"), "true")
    until(lambda: fleet.redis.hexists("fumehood:box:x", "resting"))
    with fleet.redis.monitor() as monitor:
        sh(box, "true")
        until(lambda: '"wake"' in monitor.next_command()["command"].replace("\\", ""))
    until(lambda: fleet.redis.hdel("fumehood:box:x", "resting"))  # so that no notice is sent
    assert sh(box, "echo hi") == "hi\n"


def test_a_free_slot_goes_to_the_user_with_fewest_and_then_to_each_client_in_turn(fleet):
    def wait_in_line(user, *names):
        ledger = BothSides(Database(fleet.url))
        for name in names:
            ledger.create(name, kind="named", policy=Policy(), creator=user)
            ledger.submit(name, [Call(Survey())])

    wait_in_line("ann", "batch1", "batch2", "batch3", "batch4", "batch5")
    wait_in_line("ann", "chat")
    wait_in_line("bob", "bob1", "bob2")
    order = []
    while fleet.ledger.waiting()[0]:
        order.append(lane := json.loads(fleet.ledger.next_open_job("fumehood-open").data)[2][0])
        assert fleet.ledger.claim(lane, worker="w", token=lane)
    assert order == ["batch1", "bob1", "batch2", "bob2", "chat", "batch3", "batch4", "batch5"]
    for lane in order:
        fleet.ledger.remove(lane)
    assert [
        key for key in fleet.leftovers() if key.startswith("fumehood:") and "reply" not in key
    ] == []


def test_busy_sandboxes_take_turns_on_a_full_worker(fleet, background):
    fleet.worker("--capacity", "1")
    busy, is_over = fleet.client.sandbox("busy"), []

    def keep_calling():
        calls = 0
        while not is_over:
            calls += bool(sh(busy, "echo x >>log; sleep 2"))
        return calls

    sh(busy, "true")
    calling = background(keep_calling)
    other = background(sh, fleet.client.sandbox("other"), "echo hi")
    try:
        assert other.result(30) == "hi\n"
    finally:
        is_over.append(True)
    assert calling.result() == int(sh(busy, "wc -l <log"))


def test_a_full_queue_refuses_at_once_and_only_its_own_user(fleet, background, monkeypatch):
    monkeypatch.setattr(caller_ledger, "MAX_WAITING", 1)
    monkeypatch.setattr(run_service, "MAX_SUBMITTED", 1)
    first = background(sh, box := fleet.client.sandbox("a"), "echo a")
    until(lambda: fleet.ledger.waiting()[0])
    assert "Too many sandboxes of yours" in sh(fleet.client.sandbox("b"), "true", "unavailable")
    assert "Too many calls wait" in sh(box, "true", "unavailable")
    fleet.client.submit("One.")
    with pytest.raises(Failure, match="runs are queued already"):
        fleet.client.submit("Two.")
    monkeypatch.setenv("FUMEHOOD_USER", "someone else")
    with Client(fleet.url) as other:
        second = background(sh, other.sandbox("c"), "echo c")
        until(lambda: fleet.ledger.waiting()[0] == 2)
        fleet.worker()
        assert (first.result(), second.result()) == ("a\n", "c\n")


def test_ps_filters_by_label_and_status_and_goes_on_from_a_page(fleet):
    client = fleet.client
    runs = [client.submit("Go.", labels={"team": "ab"[n % 2], "n": str(n)}).id for n in range(7)]
    client.find_run(runs[2]).cancel()
    assert [run["id"] for run in client.runs(labels={"team": "a"})] == runs[::-2]
    assert [r["id"] for r in fleet.json("ps", "--label", "team=a", "--status", "Cancelled")] == [
        runs[2]
    ]
    first = fleet.cli("ps", "-n", 2, "--label", "team=b")
    assert ("team=b,n=5" in first.stdout, f"--after {runs[3]}" in first.stderr) == (True, True)
    client.submit("A newer one.", labels=["team=b"])
    rest = fleet.cli("ps", "--json", "-n", 2, "--label", "team=b", "--after", runs[3])
    assert ([run["id"] for run in json.loads(rest.stdout)], rest.stderr) == ([runs[1]], "")
    assert len(client.runs(labels="n")) == 7
    assert "no run 'gone'" in fleet.cli("ps", "--after", "gone", code=2).stderr

    for name in "xyz":
        client.sandbox(name, labels={"old": "no" if name == "y" else "yes"})
    client.sandbox("z", labels={"more": "a=b, c"})
    assert [box["name"] for box in client.sandboxes(labels={"old": "yes"})] == ["x", "z"]
    (last,) = fleet.json("ps", "-s", "--after", "y")
    assert last["labels"] == {"old": "yes", "more": "a=b, c"}
    assert client.sandbox("z").fork().info().labels == last["labels"]
    assert fleet.json("rm", "-s", "--label", "old=yes") == {"removed": ["x", "z"]}
    assert fleet.json("rm", "--label", "team=a") == {"removed": [runs[2]]}
    with pytest.raises(InvalidInput, match="no status 'bogus'; the statuses are: queued, "):
        client.runs(status="bogus")


def test_a_fork_inherits_labels_and_only_without_a_name_a_ttl(fleet, model):
    box = fleet.client.sandbox("x", labels="a=1", ttl="1h30m")
    forks = [box.fork(), box.fork(name="kept"), box.fork(name="own", labels="b", ttl="1w")]
    assert [fork.info().ttl for fork in forks] == [5400, None, 604800]
    assert forks[2].info().labels == {"a": "1", "b": ""}
    assert " 1.5h " in fleet.cli("ps", "-s").stdout
    assert fleet.client.sandbox("x", ttl="Never").info().ttl is None
    fleet.worker()
    api = model([DONE, DONE])
    run = fleet.client.start("Go.", labels="a=1", ttl="1h")
    run.wait()
    fleet.cli("fork", run.id, "More.", "--label", "b=2", "--ttl", "never", env=api.env)
    (fork,) = fleet.client.runs(labels="b")
    assert (fork["labels"], fork["ttl"]) == ({"a": "1", "b": "2"}, None)
    header, row = fleet.cli("ps", "--label", "b").stdout.splitlines()
    assert row[header.index("FORK OF") :].split()[0] == run.id


def test_a_list_of_runs_goes_on_past_its_pages_in_redis(fleet):
    runs = [fleet.client.submit("Go.", labels={"rest": str(n % 220)}).id for n in range(450)]
    assert [run["id"] for run in fleet.client.runs()] == runs[::-1]
    assert [run["id"] for run in fleet.client.runs(labels="rest=0")] == runs[::220][::-1]


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"labels": {"a b": "c"}}, "cannot name a label"),
        ({"labels": {"a": 1}}, "must be a string, not 1"),
        ({"labels": ["a=\x1b[2J"]}, "one line of text"),
        ({"labels": {f"a{n}": "" for n in range(65)}}, "at most 64 labels"),
        ({"ttl": "soon"}, "must be a duration"),
        ({"ttl": 0}, "must be a duration"),
    ],
)
def test_a_wrong_label_or_ttl_is_refused(client, keywords, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        client.sandbox("never", **keywords)
    assert not client.sandbox_info("never")


def test_what_goes_unused_for_its_ttl_is_deleted_but_nothing_that_is_in_use(fleet, model):
    fleet.worker()
    client = fleet.client
    kept, busy = client.sandbox("kept"), client.sandbox("busy", ttl="1s")
    assert sh(busy, "echo 1 >f; sleep 4; cat f") == "1\n"
    busy.fork()
    client.sandbox("copy", start_from="busy")
    with busy.spawn(["sleep", "4"]) as process:
        assert process.wait() == 0
    model([[bash("touch f; sleep 3")], DONE])
    run = client.start("Go.", ttl=1)
    assert run.wait().status == "done"
    until(lambda: sorted(fleet.redis.smembers("fumehood:boxes")) == [b"copy", b"kept"])
    assert (client.runs(), sh(kept, "echo hi")) == ([], "hi\n")


def test_any_use_counts_for_a_ttl_and_one_can_be_given_later(fleet, tmp_path):
    fleet.worker()
    sh(box := fleet.client.sandbox("x"), "echo 1 >f")
    fleet.client.sandbox("x", ttl=2)
    for keep_using in (lambda: box.call("think", {"thought": "."}).checked(), box.fork):
        for _ in range(8):
            keep_using()
            time.sleep(0.5)
    assert box.info().worker is None
    until(lambda: not fleet.client.sandbox_info("x"))


def test_what_has_expired_is_gone_even_if_no_worker_has_run(fleet):
    fleet.client.sandbox("x", ttl=0.2, labels={"old": ""})
    time.sleep(0.3)
    assert fleet.client.sandbox("x").info().labels == {}


def test_an_old_runs_history_moves_to_the_store_and_comes_back_whole(fleet, model, tmp_path):
    def script(request):
        if request["messages"][0]["content"][0]["text"] == "Help." or turn_of(request) > 1:
            return DONE
        return [[bash("seq 5000 | tee f")], [use("agent_helper", task="Help.")]][turn_of(request)]

    model(script)
    (tmp_path / "helper.toml").write_text("")
    worker = fleet.worker("--store-history", "1s")
    runs = [fleet.client.start("Go.", subagents=tmp_path / "helper.toml") for _ in range(3)]
    assert [run.wait().status for run in runs] == ["done"] * 3
    events, rows = list(runs[0].events(follow=False)), fleet.client.runs()

    def await_move():
        until(lambda: not fleet.redis.keys("fumehood:journal:*"))

    await_move()
    fleet.client.gc()
    for row in (*rows, *(now := fleet.client.runs())):
        del row["bytes"], row["used"]
    assert now == rows
    assert list(runs[0].events(follow=False)) == events
    await_move()
    assert runs[0].resume("More.").wait().status == "done"
    assert list(runs[0].events(follow=False))[: len(events)] == events
    assert runs[1].fork(1, "Another way.").wait().status == "done"
    await_move()
    assert "5000" in fleet.cli("logs", runs[0].id, "--json").stdout

    await_move()
    fleet.drain(worker)
    refused = fleet.cli("logs", runs[2].id, env={"FUMEHOOD_WAIT": "1"}, code=125)
    assert "is in the store, and was not fetched. No worker" in refused.stderr
    fleet.client.remove(run["id"] for run in fleet.client.runs() if "." not in run["id"])
    fleet.worker()
    until(lambda: not fleet.objects() and not fleet.client.runs())


def test_a_run_whose_process_has_slept_keeps_its_history_and_goes_on(fleet, model):
    fleet.worker("--store-history", "1s", "--lease", "2")
    is_asleep = threading.Event()
    api = model(lambda request: is_asleep.wait(30) and DONE if turn_of(request) else [bash("true")])
    driver = fleet.spawn([FUMEHOOD, "run", "Go.", "--id", "slept"], api.env)
    until(lambda: api.requests)
    os.kill(driver.pid, signal.SIGSTOP)
    is_asleep.set()
    try:
        until(lambda: fleet.client.find_run("slept").info()["status"] == "crashed")
        fleet.cli("run", "Go.", "--id", "later", env=model([DONE]).env)
        until(lambda: fleet.redis.hexists("fumehood:run:later", "history"))
    finally:
        os.kill(driver.pid, signal.SIGCONT)
    assert driver.wait(30) == 0, driver.log.read_text()


def test_sandboxes_leave_half_of_the_inotify_instances_to_their_user(fleet):
    """The worker is made to believe that the kernel allows six."""
    patch = (
        "from fumehood.sandbox.container.watch_budget import WatchBudget as B\n"
        "learn = B.learn_limits; B.learn_limits = lambda self, _: learn(self, [6, 100000])"
    )
    fleet.worker(env=fleet.patched_with(patch))
    boxes = [fleet.client.sandbox() for _ in range(7)]

    def instances():
        states = map(fleet.docker.api.inspect_container, fleet.containers())
        descriptors = (Path(f"/proc/{state['State']['Pid']}/fd").iterdir() for state in states)
        return sum("inotify" in str(fd.readlink()) for fd in itertools.chain(*descriptors))

    with concurrent.futures.ThreadPoolExecutor(7) as pool:
        for number in range(3):
            list(pool.map(sh, boxes, [f"{MANY_FILES}; echo {number} >>many/1"] * 7))
            assert instances() <= 3
            until(lambda: instances() < 3)
    for box in boxes:
        box.park()
        assert box.read_bytes("many/1") == b"0\n1\n2\n"


def test_the_tasks_of_a_batch_with_one_input_share_its_files(fleet, model, tmp_path):
    fleet.worker()
    (project := tmp_path / "project").mkdir()
    (project / "large").write_bytes(bytes(5 << 20))
    api = model(lambda request: DONE if turn_of(request) else [bash("stat -fc %T . >kind")])
    (tmp_path / "tasks").write_text('{"task": "Go."}\n' * 3)
    flags = ("--in", project, "--out", tmp_path / "out", "--label", "batch=1")
    fleet.cli("batch", tmp_path / "tasks", *flags, env=api.env)
    patches = [path.read_text() for path in (tmp_path / "out").glob("*/patch.diff")]
    assert [(patch.count("diff --git"), "+overlay" in patch) for patch in patches] == [
        (1, True)
    ] * 3
    assert len(fleet.client.runs(labels="batch=1")) == 3
    assert [record.kind for record in fleet.ledger.records() if "/" not in record.name] == [
        "run"
    ] * 3
