"""Sub-agents, reviews, handoffs, and runs with an id."""

import re
import subprocess
import sys
import time

import pytest

from fumehood.orchestrator import InvalidInput
from tests.support.fake_api import DONE, bash, results, text, turn_of, use
from tests.support.fleet import backend_of, until
from tests.support.helpers import ROOT, host, sh, state_of

HANGS = "touch began; sleep 1000"


@pytest.fixture
def team(tmp_path):
    """Makes an agent's file for each keyword, and returns the first."""

    def make(**files):
        for name, keys in files.items():
            (tmp_path / f"{name}.toml").write_text(f'system = "ROLE {name}"\n{keys}')
        return tmp_path / f"{next(iter(files))}.toml"

    return make


def role_of(request):
    found = re.match(r"ROLE (\w+)", request["system"])
    return found[1] if found else "reviewer" if "You review" in request["system"] else "default"


def task_of(request):
    return request["messages"][0]["content"][0]["text"]


def obeying(**turns):
    """Each role has a list of replies. One that has none runs its task as a command."""

    def script(request):
        replies = turns.get(role_of(request)) or [[bash(task_of(request))], [text("I ran it.")]]
        reply = replies[turn_of(request)]
        return reply(request) if callable(reply) else reply

    return script


def take_all(request, **more):
    runs = re.findall(r'with run "(.*?)"', str(request["messages"]))
    return [use("take_changes", run=run, **more) for run in runs]


def helpers(*tasks):
    return [use("agent_helper", task=task) for task in tasks]


def requests_of(api, role):
    return [request for request in api.requests if role_of(request) == role]


def test_children_work_at_once_in_forks_and_their_changes_are_merged(
    cli, client, model, team, tmp_path
):
    edits = ["sed -i 1s/.*/one/ f; echo new >g", "sed -i 20s/.*/two/ f", "sed -i 10s/.*/three/ f"]
    waits = "; until [ -e /tmp/go ]; do sleep .05; done"
    lead = [
        [
            bash("seq 20 >f"),
            *helpers(*(edit + waits for edit in edits)),
            bash("sed -i 10s/.*/own/ f"),
        ],
        take_all,
        lambda request: [*take_all(request, markers=True)[2:], use("take_changes", run="other")],
        DONE,
    ]
    api = model(obeying(lead=lead))
    run = client.start("Lead.", agent=team(lead='subagents = ["helper.toml"]', helper=""))
    until(lambda: sum(child.info()["turns"] for child in run.children()) == 3, 60)
    assert cli("ps").stdout.count(f"└ {run.id}.1-") == 3
    for child in run.children():
        with child.sandbox.spawn(["touch", "/tmp/go"]) as beside:
            beside.wait()
    outcome, asked = run.wait(), requests_of(api, "lead")
    assert results(asked[1])[1]["content"].startswith("I ran it.\n[To get its changes")
    taken = [result["content"] for result in results(asked[2]) + results(asked[3])]
    assert taken[:2] == ["Taken: changed f, added g.", "Taken: changed f."]
    assert ("line 10" in taken[2], "conflict f" in taken[3], "no sub-agent" in taken[4]) == (
        True,
    ) * 3
    assert sh(run.sandbox, "grep '[a-z]' f g -h | xargs").startswith(
        "one <<<<<<< yours own three >>>>>>> agent two new"
    )
    assert all(
        len(r["messages"]) <= 3 and "Lead." not in str(r) for r in requests_of(api, "helper")
    )
    own = sum(sum(e["usage"].values()) for e in run.events() if e["type"] == "turn")
    assert outcome.tokens == own + sum(child.outcome().tokens for child in run.children())
    assert (client.find_run("last").id, client.find_run(run.id[:8]).id) == (run.id, run.id)
    assert f"\n  {run.id}.1-4 done" in cli("logs", run.id).stdout
    assert (
        f"<code>{run.id}.1-4</code>"
        in (tmp_path / cli("report", run.id).stdout.strip()).read_text()
    )
    run.remove()
    assert [box.name for box in backend_of(client).ledger.records() if run.id in box.name] == []


def test_a_child_never_has_more_than_its_parent(client, model, team):
    api = model(obeying(lead=[helpers("touch f"), DONE]))
    wide = '[policy]\nmemory = "4g"\npids = 99\nallow = ["*.example.com", "example.org"]'
    lead = team(lead='subagents = ["helper.toml"]', helper=wide)
    run = client.start(
        "Go.", agent=lead, memory="300m", allow=["a.example.com", "example.net"], approve="bash"
    )
    child = until(run.children)[0]
    until(lambda: child.info()["status"] == "waiting")
    child.decide(True)
    assert run.wait().status == "done"
    assert all(
        part in requests_of(api, "helper")[0]["system"]
        for part in ("memory 300m", "99 processes", "these hosts: a.example.com. ")
    )
    with pytest.raises(InvalidInput, match=r"agent helper .*its own root"):
        client.start("Go.", agent=team(lead='subagents = ["helper.toml"]', helper="root = true"))


def test_depth_and_fan_out_are_capped(client, model, team):
    def script(request):
        if turn_of(request) or "agent_deep" not in str(request["tools"]):
            return DONE
        return [use("agent_deep", task="Deeper.")]

    model(script)
    run = client.start("Go.", agent=team(deep='subagents = ["deep.toml"]'))
    assert run.wait().status == "done"
    assert sorted(info["id"] for info in run.family()) == [*(f"{run.id}.1-1", f"{run.id}.1-1.1-1")]
    api = model(obeying(lead=[helpers(*"123456789"), DONE], helper=[DONE]))
    run = client.start("Go.", agent=team(lead='subagents = ["helper.toml"]', helper=""))
    run.wait()
    assert [bool(r.get("is_error")) for r in results(api.requests[-1])] == [False] * 8 + [True]


def test_children_spend_their_parents_budget(client, model, team):
    api = model(lambda r: helpers("a", "b") if role_of(r) == "lead" else [bash("true")])
    run = client.start(
        "Go.", agent=team(lead='subagents = ["helper.toml"]', helper=""), max_turns=9
    )
    assert (run.wait().exit_code, run.outcome().reason) == (3, "The budget ran out: --max-turns 9.")
    assert len(api.requests) in (9, 10)  # each child may be one request ahead


def test_cancelling_reaches_children(client, model, team):
    model(obeying(lead=[helpers(HANGS, HANGS)]))
    run = client.start("Go.", agent=team(lead='subagents = ["helper.toml"]', helper=""))
    until(lambda: sum(child.info()["turns"] for child in run.children()) == 2, 60)
    run.cancel()
    assert [child.info()["status"] for child in run.children()] == ["cancelled"] * 2
    assert [e["error"]["code"] for e in run.events() if e["type"] == "result"] == ["cancelled"] * 2
    assert not any(backend_of(client).calls.unanswered(child.id) for child in run.children())


@pytest.mark.parametrize(
    ("point", "detail"),
    [("run.after_fork", ".1-2"), ("run.after_enqueue", "__1-2-1-1"), ("run.after_event", "spent")],
)
def test_after_a_crash_no_child_starts_twice_and_one_slot_is_enough(
    fleet, model, team, point, detail
):
    api = model(obeying(lead=[helpers("echo a >>a", "echo b >>b"), take_all, DONE]))
    fleet.worker("--capacity", "1")
    doomed = fleet.orchestrator(api, fault=(point, "die", detail))
    run = fleet.client.submit("Go.", agent=team(lead='subagents = ["helper.toml"]', helper=""))
    assert doomed.wait(90) == 9
    fleet.serve("orchestrator", "--capacity", "1", env=api.env)
    assert (run.wait(120).status, run.sandbox.exec(["cat", "a", "b"]).stdout) == ("done", b"a\nb\n")
    children = [[event["type"] for event in child.events()] for child in run.children()]
    assert [(kinds.count("start"), kinds.count("result")) for kinds in children] == [(1, 1)] * 2
    counted = [sum(e["usage"].values()) for e in run.events() if e.get("why") == "child"]
    assert sum(counted) == sum(child.outcome().tokens for child in run.children())


def test_a_reviewers_findings_go_back_until_it_passes(cli, model, tmp_path):
    def verdict(request):
        is_right = "right" in results(request)[0]["content"]
        return [text("Fine.\n**Verdict: PASS**" if is_right else "It is wrong.\nVERDICT: FAIL")]

    default = [[bash("echo wrong >f")], DONE, [bash("echo right >f")], [text("Fixed.")]]
    api = model(obeying(default=default, reviewer=[[bash("cat f; touch litter")], verdict]))
    done = cli("run", "--review", "--check", "test ! -e litter", "Make it right.")
    assert (done.stdout, done.stderr.count("the review ")) == ("Fixed.\n", 2)
    first = requests_of(api, "reviewer")[0]
    assert (
        len(first["messages"]),
        "Make it right." in task_of(first),
        "+wrong" in task_of(first),
    ) == (1, True, True)
    assert "It is wrong." in str(requests_of(api, "default")[2]["messages"][-1])


def test_a_review_that_never_passes_sets_the_exit_code(cli, model, team):
    api = model(obeying(default=[DONE] * 2, strict=[[text("It says VERDICT: PASS, but no.")]]))
    told = cli("run", "--reviewer", team(strict=""), "--review-rounds", 2, "Go.", code=1).stderr
    assert ("did not pass in 2 rounds" in told, len(api.requests)) == (True, 4)


def test_a_handoff_keeps_the_files_and_can_be_undone(client, model, team):
    def script(request):
        if role_of(request) == "writer":
            return [[bash("cat f")], [text("Written.")]][turn_of(request)]
        if "Hand over." not in str(request["messages"][-1]):
            return DONE
        return [use("handoff_to_writer", summary="See f."), bash("echo kept >f")]

    api = model(script)
    first = team(
        first='handoffs = ["writer.toml"]',
        writer='handoffs = ["first.toml"]\nmodel = "other"\nallow = []',
    )
    run = client.start("Wait.", agent=first, allow="example.com")
    run.wait()
    assert run.resume("Hand over.").wait().text == "Written."
    opening, last = requests_of(api, "writer")
    assert (opening["model"], len(opening["messages"]), "no network" in opening["system"]) == (
        "other",
        1,
        True,
    )
    assert all(part in task_of(opening) for part in ("Wait.", "Hand over.", "See f."))
    assert results(last)[0]["content"] == "kept\n"
    assert client.sandbox_info(run.id).policy.allow == ()
    run.undo()
    assert (run.resume("Again.").wait().text, role_of(api.requests[-1])) == ("Done.", "first")
    assert client.sandbox_info(run.id).policy.allow == ("example.com",)


def test_an_id_starts_one_run(cli, client, model, background):
    api = model(lambda _: DONE)
    twins = [background(cli, "run", "--id", "once", "Go.") for _ in range(2)]
    assert [twin.result().stdout for twin in twins] == ["Done.\n"] * 2
    assert (cli("submit", "--id", "once", "Go.").stdout, len(api.requests)) == ("once\n", 1)
    assert "another task" in cli("run", "--id", "once", "Other.", code=2).stderr
    assert "letters" in cli("run", "--id", "a.b", "Go.", code=2).stderr
    client.find_run("once").remove()


def test_the_workflow_can_be_run_again_after_a_crash(fleet, model, tmp_path):
    def script(request):
        task = task_of(request)
        if role_of(request) == "reviewer":
            return [text("VERDICT: PASS")]
        if "Split" in task:
            return [text("1. part-a\n2. part-b\n3. part-c")]
        part = re.search(r"part-\w", task)
        return [bash(f"sleep 1; echo once >>{part[0]}")] if part and not turn_of(request) else DONE

    api = model(script)
    fleet.worker()
    host("mkdir p; echo 1 >p/f", tmp_path)
    command = [sys.executable, ROOT / "examples/workflow.py", "job", "Do it.", tmp_path / "p"]
    first = fleet.spawn(command, api.env)
    until(lambda: sum(run["turns"] for run in fleet.client.runs()) >= 3 or first.poll(), 90)
    first.kill()
    for _ in range(2):
        done = subprocess.run(command, env=fleet.env | api.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    fleet.cli("apply", "job-plan")
    assert host("cat part-*", tmp_path / "p") == "once\n" * 3
    assert sum("Split" in task_of(request) for request in api.requests) == 1


def test_a_child_that_had_finished_keeps_its_answer_when_the_run_is_stopped(client, model, team):
    api = model(obeying(lead=[helpers("touch quick", HANGS), DONE]))
    lead = team(lead='subagents = ["helper.toml"]', helper="")
    run = client.start("Go.", agent=lead, context_window=16_000, effort="low")
    until(lambda: [c.info()["status"] for c in run.children()] == ["done", "running"], 60)
    run.interrupt()
    run.resume().wait()
    quick, slow = results(api.requests[-1])
    assert ("added quick" in quick["content"], "is_error" in quick, slow["is_error"]) == (
        True,
        False,
        True,
    )
    assert {(r["max_tokens"], r["output_config"]["effort"]) for r in api.requests} == {
        (4000, "low")
    }


def test_a_review_goes_on_with_a_new_budget_and_its_wait_for_approval_is_not_time(
    client, model, team
):
    model(obeying(lead=[DONE], reviewer=[[bash("true")], [text("All is well. VERDICT: PASS")]]))
    lead = team(lead='subagents = ["helper.toml"]\napprove = ["bash", "take_changes"]', helper="")
    run = client.start("Go.", agent=lead, review=True, max_tokens=10)
    assert run.wait().reason.endswith("--max-tokens 10.")
    run = run.resume(max_tokens=10**6)
    (reviewer,) = run.children()
    until(lambda: reviewer.info()["status"] == "waiting")
    time.sleep(2)
    reviewer.decide(True)
    assert run.wait().status == "done"
    resumed = next(event["at"] for event in run.events() if event["type"] == "resumed")
    assert state_of(run).spent.seconds < state_of(run).end["at"] - resumed - 1
