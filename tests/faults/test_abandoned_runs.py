"""A foreground run whose process is killed."""

import pytest

from fumehood.orchestrator.runs.ending import name_of_check_fork
from tests.support.fake_api import DONE, bash, turn_of
from tests.support.fleet import FUMEHOOD, until
from tests.support.helpers import sh


def test_cancel_ends_a_check_that_was_left_running(fleet, model):
    api = model(lambda _: DONE)
    fleet.worker()
    check = "test -e mended || { sleep 60; touch late; }"
    driver = fleet.spawn([FUMEHOOD, "run", "Go.", "--check", check], api.env)
    run = until(fleet.client.runs)[0]["id"]
    until(lambda: fleet.backend.sandboxes.find(name_of_check_fork(run)))
    fleet.await_call()
    driver.kill()
    fleet.cli("cancel", "last")
    assert (fleet.redis.keys("fumehood:call:*"), fleet.containers()) == ([], [])
    assert sh(fleet.client.find_sandbox("last"), "ls; touch mended") == "(no output)"
    fleet.cli("resume", "last", env=api.env)


@pytest.mark.parametrize("when", ["approved", "waiting", "resumed by hand"])
def test_no_orchestrator_takes_it_up_unasked(fleet, model, when):
    api = model(lambda request: DONE if turn_of(request) else [bash("sleep 20")])
    fleet.worker()
    command = ["run", "Go.", "--approve", "bash"]
    if when == "resumed by hand":
        command = ["resume", fleet.client.submit("Go.", approve="bash").id]
    driver = fleet.spawn([FUMEHOOD, *command], api.env)
    until(lambda: [run for run in fleet.client.runs() if run["status"] == "waiting"])
    if when == "waiting":
        driver.kill()
    fleet.cli("approve", "last")
    driver.kill()
    fleet.orchestrator(api)
    assert "fumehood resume" in fleet.cli("wait", "last", code=125).stderr
    assert (fleet.client.runs()[0]["status"], len(api.requests)) == ("crashed", 1)
