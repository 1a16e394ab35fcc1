import signal

import pytest

from tests import faults
from tests.fake_api import DONE, bash, turn_of
from tests.fleet import FUMEHOOD, until


def crash(target, when, condition="True"):
    """A patch that kills its process before or after a method, if `condition` holds for `a`."""
    module, name, method = target.rsplit(".", 2)
    return f"""
import os
from fumehood.{module} import {name} as owner
real = owner.{method}
def method(*a, **k):
    if {when == "before"} and {condition}: os._exit(9)
    value = real(*a, **k)
    if {condition}: os._exit(9)
    return value
owner.{method} = method
"""


def script(request):
    turn = turn_of(request)
    return [bash(f"echo {turn}a >>log"), bash(f"echo {turn}b >>log")] if turn < 2 else DONE


def slow_script(request):
    return (
        script(request)
        if turn_of(request)
        else [bash("echo 0a >>log"), bash("sleep 1; echo 0b >>log")]
    )


def assert_whole(fleet, api, asked=3):
    run = fleet.client.find_run("last")
    outcome = run.wait(60)
    assert (outcome.status, outcome.calls, len(api.requests)) == ("done", 4, asked)
    assert all(event["success"] for event in run.events(follow=False) if event["type"] == "result")
    assert run.sandbox.read_bytes("log") == b"0a\n0b\n1a\n1b\n"
    run.remove()
    fleet.client.gc()
    until(lambda: not (fleet.containers() or fleet.leftovers() or fleet.objects()))


SECOND_CALL = "'-1-2' in str(a)"


@pytest.mark.parametrize(
    "patch",
    [
        crash("sandbox.checkpoints.Chain.store", "before", SECOND_CALL),
        crash("sandbox.checkpoints.Chain.store", "after", SECOND_CALL),
        crash("sandbox.holder.Holder._op", "after", f"a[1] == 'commit' and {SECOND_CALL}"),
    ],
    ids=["before storing", "between storing and committing", "after committing"],
)
def test_a_worker_may_die(fleet, model, patch):
    api, doomed = model(script), fleet.worker(patch=patch)
    fleet.client.start("Go.")
    assert doomed.wait(60) == 9
    fleet.worker()
    assert_whole(fleet, api)


WRITE = "orchestrator.runs.record.Record.write"


@pytest.mark.parametrize(
    ("patch", "asked"),
    [
        (crash(WRITE, "before", "a[1] == 'turn'"), 4),
        (crash(WRITE, "after", "a[1] == 'turn'"), 3),
        (crash("orchestrator.runs.calls.Calls.submit", "after"), 3),
        (crash(WRITE, "before", "a[1] == 'result'"), 3),
        (crash(WRITE, "after", "a[1] == 'result'"), 3),
        (crash(WRITE, "before", "a[1] == 'end'"), 3),
    ],
    ids=[
        "before journaling a turn",
        "before enqueueing",
        "after enqueueing",
        "between committing and journaling",
        "between two results",
        "before the end",
    ],
)
def test_an_orchestrator_may_die(fleet, model, patch, asked):
    api = model(script)
    fleet.worker()
    doomed = fleet.orchestrator(api, patch=patch)
    fleet.client.submit("Go.")
    assert doomed.wait(60) == 9
    fleet.orchestrator(api)
    assert_whole(fleet, api, asked)


def test_a_killed_run_is_resumed_without_repeating_anything(fleet, model):
    api = model(slow_script)
    fleet.worker()
    process = fleet.spawn([FUMEHOOD, "run", "Go."], api.env)
    until(lambda: [run for run in fleet.client.runs() if run["calls"]])
    process.send_signal(signal.SIGKILL)
    assert "fumehood resume" in fleet.cli("wait", "last", code=125).stderr
    fleet.cli("resume", "last", env=api.env)
    assert_whole(fleet, api)


def test_an_orchestrator_that_is_stopped_hands_its_runs_over(fleet, model):
    api = model(slow_script)
    fleet.worker()
    first, run = fleet.orchestrator(api), fleet.client.submit("Go.")
    until(lambda: run.info()["calls"])
    fleet.drain(first)
    fleet.orchestrator(api)
    assert_whole(fleet, api)


@pytest.mark.timeout(400)
def test_a_short_storm_of_faults(tmp_path):
    done = faults.trial(tmp_path, calls=100, faults=12, seed=1)
    assert len(done.faults) == 6
    assert done.outcomes["ok"] > 50
