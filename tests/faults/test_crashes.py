import signal

import pytest

from tests.faults import storm
from tests.support.fake_api import DONE, bash, turn_of
from tests.support.fleet import FUMEHOOD, until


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


@pytest.mark.parametrize(
    "point", ["before_execute", "before_store", "before_commit", "after_commit"]
)
def test_a_worker_may_die(fleet, model, point):
    api, doomed = model(script), fleet.worker(fault=(f"worker.{point}", "die", "-1-2"))
    fleet.client.start("Go.")
    assert doomed.wait(60) == 9
    fleet.worker()
    assert_whole(fleet, api)


@pytest.mark.parametrize(
    ("point", "detail", "asked"),
    [
        ("before_event", "turn", 4),
        ("after_event", "turn", 3),
        ("after_enqueue", "", 3),
        ("before_event", "result", 3),
        ("after_event", "result", 3),
        ("before_event", "end", 3),
    ],
)
def test_an_orchestrator_may_die(fleet, model, point, detail, asked):
    api = model(script)
    fleet.worker()
    doomed = fleet.orchestrator(api, fault=(f"run.{point}", "die", detail))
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
    done = storm.trial(tmp_path, calls=100, faults=11, seed=1)
    assert len(done.faults) == 11
    assert done.outcomes["ok"] > 50
