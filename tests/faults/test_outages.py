"""Redis or the store fails for a while, and comes back."""

import os
import signal
import time

import pytest

from fumehood.orchestrator import Failure
from fumehood.orchestrator.service.backend import call_watch
from fumehood.sandbox.contract.protocol import Call, UseTool
from tests.support.fake_api import DONE, bash, results
from tests.support.fleet import free_port, until
from tests.support.helpers import sh


@pytest.mark.parametrize("setting", ["maxmemory", "min-replicas-to-write"])
def test_a_redis_that_refuses_writes_for_a_while_costs_nothing(fleet, setting):
    fleet.worker()
    box = fleet.client.sandbox()
    sh(box, "unexported=alive")
    fleet.redis.config_set(setting, 1)
    time.sleep(2)
    fleet.redis.config_set(setting, 0)
    assert sh(box, "echo $unexported") == "alive\n"


def test_a_frozen_redis_is_not_taken_for_a_stuck_sandbox(fleet, background):
    fleet.worker()
    command = {"command": "for i in {1..15}; do echo $i; sleep .1; done"}
    call = background(fleet.client.sandbox().call, "bash", command, 4, on_output=len)
    fleet.await_call()
    fleet.redis_process.send_signal(signal.SIGSTOP)
    time.sleep(8)
    fleet.redis_process.send_signal(signal.SIGCONT)
    assert call.result(30).content.endswith("14\n15\n")


def test_a_client_that_gives_up_says_whether_its_call_may_run(fleet, background):
    fleet.worker()
    box = fleet.client.sandbox("x")
    fleet.backend.set_retry_timeout(1)
    call = background(sh, box, "sleep 1; echo 1 >>log", "outcome_unknown")
    fleet.await_call()
    fleet.redis_process.kill()
    call.result(30)
    sh(box, "echo 2 >>log", "unavailable")
    fleet.start_redis()
    assert sh(box, "cat log") == "1\n"


def test_a_call_does_not_hang_behind_a_stuck_one_whose_caller_is_gone(fleet, monkeypatch):
    monkeypatch.setattr(call_watch, "OVERDUE_SECONDS", 1)
    fleet.worker(fault=("worker.before_store", "hang", ""))
    box = fleet.client.sandbox()
    fleet.ledger.submit(
        box.name, [Call(UseTool(name="bash", input={"command": "touch f"}, timeout=1))]
    )
    assert box.exec(["ls"]).stdout == b""


def test_an_input_that_could_not_be_put_in_place_goes_in_on_resume(fleet, model, tmp_path, request):
    api = model([[bash("cat given")], DONE])
    (tmp_path / "given").write_text("input")
    fleet.store.touch()
    fleet.worker()
    with pytest.raises(Failure, match="store failed"):
        fleet.client.start("Go.", inputs=[tmp_path / "given"])
    fleet.store.unlink()
    image = f"127.0.0.1:{free_port()}/late:1"
    run = fleet.client.start("Go.", inputs=[tmp_path / "given"], image=image)
    assert (run.wait().exit_code, api.requests) == (125, [])
    fleet.docker.images.get(os.environ["FUMEHOOD_IMAGE"]).tag(image)
    request.addfinalizer(lambda: fleet.docker.images.remove(image, force=True))
    assert run.resume().wait().status == "done"
    assert results(api.requests[1])[0]["content"] == "input"


def test_a_redis_that_is_slow_to_load_costs_no_process(fleet):
    fleet.worker()
    sh(box := fleet.client.sandbox("x"), "sleep 99 &")
    padding = fleet.redis.pipeline(transaction=False)
    for _ in range(5000):
        padding.incr("padding")
    padding.execute()
    fleet.redis_options += ["--key-load-delay", "1000"]  # microseconds for each command
    fleet.restart_redis()
    assert sh(box, "pgrep -c sleep") == "1\n"


def test_a_container_that_an_outage_left_unstarted_is_removed_by_its_worker(fleet, engine):
    fleet.worker()
    sh(box := fleet.client.sandbox(), "sleep 99 &")
    (live,) = fleet.containers()
    labels = engine.api.inspect_container(live)["Config"]["Labels"]
    engine.api.create_container(os.environ["FUMEHOOD_IMAGE"], entrypoint=["-"], labels=labels)
    assert len(fleet.containers()) == 2
    until(lambda: fleet.containers() == [live], 60)
    assert "sleep 99" in sh(box, "jobs")
