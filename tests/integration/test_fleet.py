import json
import signal
import urllib.request

import pytest

from fumehood.orchestrator import Client, Failure
from fumehood.sandbox.queue import keys
from tests.support.fake_api import bash
from tests.support.fleet import Fleet, free_port, until
from tests.support.helpers import sh
from tests.support.websites import Site, page


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_call_whose_worker_is_lost_runs_once_elsewhere(fleet, background, fault):
    workers, box = [fleet.worker(), fleet.worker()], fleet.client.sandbox("x")
    sh(box, "cd /tmp; echo 1 >log")
    holder = fleet.holder_of("x", workers)
    call = background(sh, box, "echo 2 >>log; sleep 1; cat log")
    fleet.await_call()
    holder.send_signal(fault)
    content = call.result(60)
    assert content.startswith("1\n2\n[")
    assert "background processes were lost" in content
    holder.send_signal(signal.SIGCONT)
    until(lambda: len(fleet.containers()) == 1)
    box.park()
    assert sh(box, "cat log") == "1\n2\n"


def test_a_call_with_network_is_not_repeated(fleet, background):
    workers = [fleet.worker("--allow", "example.com") for _ in range(2)]
    box = fleet.client.sandbox("x", allow="example.com")
    sh(box, "echo 1 >log")
    call = background(sh, box, "echo 2 >>log; sleep 30", "outcome_unknown")
    fleet.await_call()
    fleet.holder_of("x", workers).kill()
    call.result(60)
    assert sh(box, "cat log") == "1\n"


def test_one_setting_gives_the_length_of_every_lease(fleet, model):
    model(lambda _: [bash("true")])
    fleet.worker("--lease", "60")
    run = fleet.client.start("Go.", approve="bash")
    (worker,) = fleet.ledger.worker_ids()
    for lease in (keys.WORKER + worker, keys.OWNER + run.id):
        assert 30_000 < fleet.redis.pttl(lease) <= 60_000


def test_a_call_that_kills_every_worker_ends_in_an_error(fleet):
    workers = [fleet.worker(fault=("worker.before_execute", "die", "poison")) for _ in range(3)]
    assert "Two workers" in sh(fleet.client.sandbox(), "poison", "unavailable")
    assert [worker.poll() for worker in workers].count(None) == 1


def test_a_dead_container_fails_its_call_once_and_loses_no_earlier_write(fleet, background):
    fleet.worker()
    box = fleet.client.sandbox()
    sh(box, "echo 1 >log")
    call = background(sh, box, "echo 2 >>log; sleep 30", "unavailable")
    fleet.await_call()
    fleet.docker.api.kill(fleet.containers()[0])
    call.result(20)
    assert sh(box, "cat log") == "1\n"
    fleet.docker.api.pause(fleet.containers()[0])
    sh(box, "echo 3 >>log", "timeout", timeout=1)
    assert sh(box, "cat log") == "1\n"
    assert len(fleet.containers()) == 1


def test_a_restart_of_redis_costs_neither_the_call_nor_the_shell(fleet, background):
    fleet.worker("--lease", "3")
    box = fleet.client.sandbox()
    sh(box, "unexported=alive")
    call = background(sh, box, "echo 1 >>log; sleep 1; cat log")
    fleet.await_call()
    fleet.restart_redis(pause=3.5)  # The outage is longer than the lease.
    assert call.result(30) == "1\n"
    assert sh(box, "echo $unexported") == "alive\n"


def test_with_no_worker_a_call_ends_unavailable_and_never_runs_later(fleet):
    done = fleet.cli("exec", "-s", "x", "--", "touch", "f", env={"FUMEHOOD_WAIT": "2"}, code=125)
    assert "no worker is running" in done.stderr
    assert "fumehood worker" in done.stderr
    fleet.worker()
    assert sh(fleet.client.sandbox("x"), "ls") == "(no output)"


def test_a_full_fleet_makes_work_wait_and_says_why(fleet, background):
    fleet.worker("--capacity", "1")
    first = fleet.client.sandbox()
    busy = background(sh, first, "echo 1 >f; sleep 5")
    fleet.await_call()
    second = background(fleet.cli, "exec", "--", "echo", "second")
    status = until(lambda: (state := fleet.client.status())["queue_age"] > 1 and state)
    assert (status["waiting_sandboxes"], status["workers"][0]["busy"]) == (1, 1)
    assert "1/1" in fleet.cli("status").stdout
    assert "all workers are full" in second.result().stderr
    busy.result()
    assert sh(first, "cat f") == "1\n"


def test_new_sandboxes_go_to_workers_with_room(fleet, background):
    for _ in range(2):
        fleet.worker("--capacity", "2")
    boxes = [fleet.client.sandbox() for _ in range(4)]
    for call in [background(sh, box, "true") for box in boxes]:
        call.result()
    until(lambda: [worker["sandboxes"] for worker in fleet.client.status()["workers"]] == [2, 2])


def test_sigterm_drains(fleet, background):
    worker, box = fleet.worker(), fleet.client.sandbox()
    call = background(sh, box, "(sleep 1.2; echo late >g) & sleep 1.5; echo finished | tee f")
    fleet.await_call()
    fleet.drain(worker)
    assert (call.result(), fleet.containers(), fleet.client.status()["workers"]) == (
        "finished\n",
        [],
        [],
    )
    fleet.worker("--idle", "0.5")
    assert sh(box, "cat f g") == "finished\nlate\n"
    until(lambda: not fleet.containers())


def test_a_job_may_tighten_the_workers_policy_but_never_loosen_it(fleet):
    fleet.worker("--disk", "64m", "--allow", "*.example.com")
    for options in (
        {"disk": "65m"},
        {"pids": 600},
        {"allow": "example.org"},
        {"allow": "*"},
        {"allow": "a.example.com:22"},
        {"packages": "numpy"},
        {"runtime": "nvidia"},
    ):
        assert "fumehood worker --" in sh(fleet.client.sandbox(**options), "true", "denied")
    assert fleet.containers() == []
    assert "64M" in sh(fleet.client.sandbox(allow="a.example.com"), "df -h .")
    fleet.worker("--disk", "128m")
    for _ in range(3):
        assert "128M" in sh(fleet.client.sandbox(disk="128m"), "df -h .")


def test_a_warm_container_is_used_once(fleet):
    worker, seen = fleet.worker("--warm", "2"), []
    for number in range(5):
        if number > 1:
            until(lambda: fleet.client.status()["workers"][0]["warm"])
        with fleet.client.sandbox() as box:
            seen.append(sh(box, "ls /dev/shm; touch /dev/shm/used; pgrep -c sleep; sleep 99 &"))
    assert seen == ["0\n"] * 5
    fleet.drain(worker)
    assert fleet.containers() == []


def test_redis_with_tls_and_a_password(tmp_path):
    with Fleet(tmp_path, tls=True) as fleet:
        fleet.worker()
        assert fleet.cli("exec", "--", "echo", "secure").stdout == "secure\n"
        assert fleet.password not in fleet.cli("status").stdout
        with pytest.raises(Failure, match="refused the password") as caught:
            Client(fleet.url.replace(fleet.password, "wrong-one")).status()
        assert "wrong-one" not in str(caught.value)


def test_logs_carry_ids_and_metrics_count(fleet):
    port = free_port()
    worker, box = fleet.worker("--metrics", port), fleet.client.sandbox("x")
    sh(box, "touch f; false", "exit_status")
    box.park()
    sh(box, "true")

    def metrics():
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()

    until(lambda: 'fumehood_call_seconds_count{tool="bash"} 2.0' in metrics())
    for line in (
        'results_total{code="exit_status"} 1.0',
        "restore_seconds_count 1.0",
        "live_sandboxes 1.0",
        "queue_wait_seconds_count 3.0",
    ):
        assert f"fumehood_{line}" in metrics()
    call = next(
        row
        for row in map(json.loads, worker.log.read_text().splitlines())
        if row["event"] == "call"
    )
    assert (call["sandbox"], call["code"], call["call"][:5]) == ("x", "exit_status", "call-")


def test_work_without_a_container_takes_no_slot(fleet):
    with Site({"/": page("fetched")}) as site:
        fleet.worker("--capacity", "1", "--allow", site.address)
        box = fleet.client.sandbox(web=True, allow=site.address)
        sh(box, "unexported=alive; sleep 99 &")
        containers = fleet.containers()
        assert box.call("think", {"thought": "t"}).success
        assert box.call("web_fetch", {"url": site.url}).content.endswith("fetched")
    assert fleet.client.gc()["objects"] == 0
    assert (fleet.containers(), sh(box, "echo $unexported")) == (containers, "alive\n")


def test_a_call_waits_while_the_only_worker_drains_for_a_restart(fleet, background):
    worker = fleet.worker()
    busy = background(sh, fleet.client.sandbox(), "sleep 24")
    fleet.await_call()
    worker.send_signal(signal.SIGTERM)
    until(lambda: fleet.client.status()["workers"][0]["draining"])
    waiting = background(fleet.cli, "exec", "true")
    assert (busy.result(), worker.wait(30)) == ("(no output)", 0)
    fleet.worker()
    assert "draining" in waiting.result().stderr
