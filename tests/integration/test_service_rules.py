"""A caller that goes round the client and speaks to the `Api` itself gains nothing."""

import pytest

from fumehood.orchestrator import InvalidInput
from fumehood.orchestrator.agents.agent import Agent, Budgets
from fumehood.orchestrator.agents.toolbox import ToolChoice
from fumehood.orchestrator.api import requests
from fumehood.sandbox.contract import filestream
from tests.support.fake_api import DONE


@pytest.fixture
def api(client):
    return client._api


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        (requests.OpenSandbox, {"name": "a/b"}, "name"),
        (requests.OpenSandbox, {"policy": {"memory": 1}}, "memory must be"),
        (requests.OpenSandbox, {"policy": {"packages": ["/etc/x.txt"]}}, "reads no requirements"),
        (requests.RunProgram, {"argv": ["true"], "timeout": 10**9}, "timeout must be"),
        (requests.RunProgram, {"argv": ["true"], "env": {"A=B": ""}}, "variable's name"),
        (requests.RunProgram, {"argv": ["true"], "novel": 1}, "novel"),
        (requests.ResumeRun, {"changes": {"budgets": {"max_cost": 1}}}, "changes.budgets"),
        (requests.NewRun, {"task": "x" * 1_000_001, "agent": {}}, "over the limit"),
        (requests.NewRun, {"task": "Go.", "agent": {}, "id": "a.b"}, "id must be"),
    ],
)
def test_a_request_checks_its_own_names_and_limits(kind, fields, cause):
    with pytest.raises(InvalidInput, match=cause):
        kind.parse(fields)


def test_a_call_that_needs_approval_is_denied_without_it(api, box):
    choice = ToolChoice(approve=("bash",))
    call = requests.ToolCall(choice=choice, tool="bash", input={"command": "touch f"})
    assert api.sandboxes.call_tool(box.name, call).error.code == "denied"
    assert box.checkpoints() == []


def test_a_caller_cannot_set_the_prices(api, client, model):
    model([DONE])
    capped = Agent(model="unpriced", prices=[0, 0, 0, 0], budgets=Budgets(max_cost=1))
    with pytest.raises(InvalidInput, match="price of unpriced is not known"):
        api.runs.reserve(requests.NewRun(task="Go.", agent=capped))
    run = api.runs.reserve(requests.NewRun(task="Go.", agent=Agent(prices=[0, 0, 0, 0])))
    api.runs.start(run, requests.RunInputs())
    assert client.find_run(run).wait().cost > 0


def test_prices_that_are_set_later_count_when_a_run_gets_a_cap(client, model, monkeypatch):
    model(lambda _: DONE)
    run = client.start("Go.", model="unpriced")
    assert run.wait().cost is None
    monkeypatch.setenv("FUMEHOOD_PRICES", "1,2")
    assert run.resume("More.", max_cost=1).wait().status == "done"
    assert [event["cost"] for event in run.events() if event["type"] == "turn"][-1] > 0


def test_a_tree_that_was_uploaded_for_one_sandbox_cannot_be_named_for_another(api, client, box):
    upload = requests.Upload(folder="/example")
    tree = api.files.upload(
        box.name,
        upload,
        lambda: [(filestream.meta(filestream.FOLDER, 0o755), b"/workspace/d", b"")],
    )
    with client.sandbox() as other, pytest.raises(InvalidInput, match="upload"):
        api.files.list_changes(other.name, requests.FileView(checkpoint=0, tree=tree))
