"""When Redis, Docker, the guest or the clock misbehaves, work goes on or the cause is named."""

import os
import tempfile
import time

import pytest

from tests.support.clock import Clock
from tests.support.engine import OwnEngine
from tests.support.fake_api import DONE, bash
from tests.support.fleet import FUMEHOOD, Fleet, until
from tests.support.helpers import derived, sh
from tests.support.relay import Relay


def test_a_worker_refuses_a_redis_that_would_lose_work(fleet):
    fleet.redis.config_set("appendonly", "no")
    refusal = fleet.cli("worker", code=125).stderr
    assert ("`appendonly no`" in refusal, "--accept-data-loss" in refusal) == (True, True)
    assert "`appendonly no`" in fleet.cli("doctor", code=1).stdout
    assert (
        "`appendonly no`" in fleet.cli("exec", "true", env={"FUMEHOOD_WAIT": "1"}, code=125).stderr
    )
    fleet.worker("--accept-data-loss")
    assert sh(fleet.client.sandbox(), "echo works") == "works\n"


@pytest.mark.parametrize(
    ("harm", "cure", "named"),
    [
        ("ACL SETUSER default -blmove", "ACL SETUSER default +blmove", "BLMOVE"),
        (
            "CONFIG SET maxmemory-policy allkeys-lru",
            "CONFIG SET maxmemory-policy noeviction",
            "allkeys-lru",
        ),
    ],
)
def test_a_redis_that_turns_unfit_is_named_until_it_is_mended(fleet, harm, cure, named):
    worker, box = fleet.worker(), fleet.client.sandbox()
    sh(box, "echo kept >f")
    fleet.redis.execute_command(*harm.split())
    until(lambda: named in fleet.cli("status").stdout and not fleet.containers())
    assert (named in sh(box, "cat f", "unavailable"), named in worker.log.read_text()) == (
        True,
        True,
    )
    fleet.redis.execute_command(*cure.split())
    until(lambda: "ready" in fleet.cli("status").stdout)
    assert sh(box, "cat f") == "kept\n"


def test_an_engine_that_is_down_is_named(fleet, background):
    engine = os.environ["DOCKER_HOST"].removeprefix("unix://")
    with tempfile.TemporaryDirectory() as folder, Relay(f"{folder}/docker", engine) as relay:
        fleet.worker(env={"DOCKER_HOST": f"unix://{relay.path}"})
        box = fleet.client.sandbox()
        sh(box, "echo kept >f")
        call = background(sh, box, "sleep 60", "unavailable")
        fleet.await_call()
        relay.stop()
        assert "Docker engine stopped answering" in call.result(60)
        until(lambda: "unfit" in fleet.cli("status").stdout)
        assert "Cannot reach a Docker" in fleet.cli("status", "--healthy", "worker", code=1).stdout
        for other in (box, fleet.client.sandbox()):
            assert sh(other, "true", "unavailable").startswith("Cannot reach a Docker engine")
        assert box.call("think", {"thought": "This needs no engine."}).success
        relay.start()
        until(lambda: "ready" in fleet.cli("status").stdout)
        assert sh(box, "cat f") == "kept\n"


def test_a_container_that_ends_says_why(fleet, engine, background):
    worker, box = fleet.worker(), fleet.client.sandbox()
    call = background(sh, box, "sleep 60", "unavailable")
    fleet.await_call()
    fleet.docker.api.kill(fleet.containers()[0])
    assert "killed from outside" in call.result(30)
    # This image's Python cannot make the FIFO that the guest needs for each command.
    steps = "RUN echo 'del mkfifo' >>$(python3 -c 'import os; print(os.__file__)') && mv /usr/bin/python3 /usr/bin/python3.real && printf '#!/bin/sh\\nexec python3.real -X frozen_modules=off \"$@\"' >/usr/bin/python3 && chmod +x /usr/bin/python3"
    box = fleet.client.sandbox(image=derived(engine, "fumehood-test:crash", steps))
    assert "guest crashed with AttributeError" in sh(box, "true", "unavailable")
    assert "Traceback" in worker.log.read_text()


def test_a_runtime_that_fails_is_blamed_and_not_the_image(fleet, tmp_path):
    with OwnEngine(tmp_path, {"runtimes": {"broken": {"path": "/bin/false"}}}) as engine:
        fleet.worker("--runtime", "broken", env=engine.env)
        message = sh(fleet.client.sandbox(), "true", "unavailable")
    assert message.startswith("The runtime broken could not start")
    assert "python3" not in message


@pytest.mark.parametrize("seconds", [600, -600, 30 * 3600])
def test_a_jump_of_the_wall_clock_costs_nothing(engine, model, tmp_path, seconds):
    clock, api = Clock(tmp_path), model([[bash("sleep 7; echo whole >f; cat f")], DONE])
    with Fleet(tmp_path, env=clock.env) as fleet:
        fleet.worker()
        run = fleet.spawn([FUMEHOOD, "run", "Go.", "--max-time", "2m"], api.env)
        until(lambda: api.requests)
        fleet.await_call()
        for _ in range(2):
            clock.jump(seconds)
            time.sleep(2.5)
        assert abs(fleet.redis.time()[0] - time.time() - 2 * seconds) < 5
        assert run.wait(60) == 0, run.log.read_text()
    assert api.requests[1]["messages"][-1]["content"][0]["content"] == "whole\n"
