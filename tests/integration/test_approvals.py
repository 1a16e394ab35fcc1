import json

import pytest

from tests.support.fake_api import DONE, bash, results, turn_of, use
from tests.support.fleet import until
from tests.support.helpers import Terminal


def script(request):
    if turn_of(request):
        return DONE
    return [
        bash("echo before >log"),
        use("write", file_path="f", content="yes \x1b[8mhidden"),
        bash("ls"),
    ]


def waiting(fleet):
    run = fleet.client.find_run("last")
    until(lambda: run.info()["status"] == "waiting")
    return run


def test_a_wait_holds_no_container_and_survives_a_restart_of_everything(fleet, model):
    api = model(script)
    processes = [fleet.worker(), fleet.orchestrator(api), fleet.redis_process]
    fleet.cli("submit", "--approve", "write", "Go.")
    run = waiting(fleet)
    assert fleet.containers() == []
    assert "fumehood approve" in fleet.cli("logs", "last").stderr
    for process in processes:
        process.kill()
        process.wait()
    fleet.start_redis()
    fleet.worker()
    fleet.orchestrator(api)
    assert "waits for" in fleet.cli("wait", "last", "--timeout", "1.5", code=124).stderr
    assert len(api.requests) == 1
    fleet.cli("approve", "last")
    assert run.wait(60).status == "done"
    assert results(api.requests[1])[2]["content"] == "f\nlog\n"
    assert "no call that waits" in fleet.cli("approve", "last", code=2).stderr


def test_a_denial_is_an_error_result_and_the_rest_goes_on(client, cli, model):
    api = model(script)
    run = client.start("Go.", approve="write")
    until(lambda: run.info()["status"] == "waiting")
    cli("deny", run.id, "--reason", "too risky")
    assert run.wait().status == "done"
    _, denied, listing = results(api.requests[1])
    assert (denied["is_error"], listing["content"]) == (True, "log\n")
    assert "too risky" in denied["content"]


def test_without_an_answer_it_never_runs(client, cli, model):
    model(script)
    run = client.start("Go.", approve="write")
    until(lambda: run.info()["status"] == "waiting")
    run.cancel()
    run = run.resume()
    until(lambda: run.info()["status"] == "waiting")
    run.cancel()
    assert run.sandbox.exec(["ls"]).stdout == b"log\n"
    call = ("call", "bash", "--approve", "bash", "--json", "--input", '{"command": "echo ran"}')
    assert json.loads(cli(*call, code=1).stdout)["error"]["code"] == "denied"
    assert json.loads(cli(*call, "--yes").stdout)["content"] == "ran\n"


@pytest.mark.parametrize(("answer", "files"), [(b"y\n", "f\nlog\n"), (b"\n", "log\n")])
def test_the_terminal_shows_the_whole_call_and_takes_the_answer(local, model, answer, files):
    api = model(script)
    terminal = Terminal("run", "--approve", "write", "Go.")
    terminal.type(b"y\n")  # typed too early to count
    terminal.expect(b"[y/N]")
    assert b"yes \\u001b[8mhidden" in terminal.screen
    terminal.type(answer)
    assert terminal.finish() == 0
    assert results(api.requests[1])[2]["content"] == files
