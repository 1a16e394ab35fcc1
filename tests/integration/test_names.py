"""Two projects, two people and two stacks: a name means what its user takes it to mean."""

import os
import subprocess
import sys

import pytest

from fumehood.orchestrator import Client, InvalidInput
from tests.support.fake_api import DONE, bash, results, turn_of, use
from tests.support.fleet import until
from tests.support.helpers import Terminal, derived, host, sh

ANN = {"FUMEHOOD_USER": "ann"}
BOB = {"FUMEHOOD_USER": "bob"}


@pytest.fixture
def team(shared_fleet, model, monkeypatch):
    """A fleet with no runs, whose model runs its task as a command."""

    def script(request):
        task = request["messages"][0]["content"][0]["text"]
        if turn_of(request):
            return DONE
        return [bash(task)]

    monkeypatch.setattr(shared_fleet, "env", shared_fleet.env | model(script).env)
    return shared_fleet


def finished_run(fleet, user, task, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUMEHOOD_USER", user)
        with Client(fleet.url) as client:
            return client.start(task, **options).wait().id


@pytest.fixture
def projects(tmp_path):
    for name in ("p1", "p2", "p3"):
        (tmp_path / name / "sub").mkdir(parents=True)
        (tmp_path / name / "sub/f").write_text("old\n")
    return tmp_path / "p1", tmp_path / "p2", tmp_path / "p3"


def test_last_is_this_projects_run_and_never_writes_to_another_project(team, projects):
    first, second, without_runs = projects
    finished_run(team, "ann", "echo one >sub/f", inputs=first)
    finished_run(team, "ann", "echo two >sub/f", inputs=second)
    team.cli("apply", "last", cwd=first / "sub", env=ANN)
    assert [(p / "sub/f").read_text() for p in projects] == ["one\n", "old\n", "old\n"]
    assert "--to" in team.cli("apply", "last", cwd=without_runs, env=ANN, code=2).stderr
    assert (second / "sub/f").read_text() == "old\n"
    team.cli("apply", "last", "--to", second, cwd=without_runs, env=ANN)
    assert (second / "sub/f").read_text() == "two\n"


def test_last_knows_a_repository_whose_subfolder_went_in(team, projects, monkeypatch):
    first, second, _ = projects
    host("git init -q; mkdir docs", first)
    monkeypatch.chdir(first)
    mine = finished_run(team, "ann", "true", inputs="sub")
    monkeypatch.chdir(second)
    finished_run(team, "ann", "true", inputs=".")
    found = team.json("rm", "last", "--dry-run", cwd=first / "docs", env=ANN)
    assert found == {"would_remove": [mine]}


def test_the_model_is_told_of_work_that_is_merged_into_its_sandbox(team):
    run = team.client.find_run(finished_run(team, "ann", "true"))
    with team.client.sandbox() as other:
        sh(other, "echo 1 >theirs")
        run.sandbox.take(other)
    run.resume("More.").wait()
    assert ["theirs" in event["text"] for event in run.events() if event.get("mail")] == [True]


def test_a_run_with_no_input_does_not_hide_a_later_one_from_the_same_folder(team, projects):
    finished_run(team, "ann", "true")
    later = finished_run(team, "ann", "true", inputs=projects[0])
    assert team.json("rm", "last", "--dry-run", env=ANN) == {"would_remove": [later]}


def test_last_is_my_most_recently_used_run_and_never_a_colleagues(team):
    older = finished_run(team, "ann", "true")
    finished_run(team, "ann", "true")
    bobs = finished_run(team, "bob", "true")
    team.cli("continue", older, "More.", env=ANN)
    assert team.json("rm", "last", env=ANN) == {"removed": [older]}
    assert "has started none" in team.cli("rm", "last", env={"FUMEHOOD_USER": "cy"}, code=2).stderr
    assert team.client.run_by_id(bobs)


def test_a_filter_of_rm_takes_a_colleagues_runs_only_when_asked(team):
    anns = finished_run(team, "ann", "true")
    bobs = finished_run(team, "bob", "true")
    assert team.json("rm", "--status", "done", env=ANN) == {"removed": [anns]}
    assert team.json("rm", "--status", "done", "--all-users", env=ANN) == {"removed": [bobs]}


def test_runs_sandboxes_and_approvals_record_who_made_them(team, monkeypatch):
    finished_run(team, "bob", "true")
    monkeypatch.setenv("FUMEHOOD_USER", "ann")
    with Client(team.url) as ann:
        run = ann.start("true", approve="bash")
        until(lambda: run.info()["awaiting"])
        team.cli("approve", run.id, env=BOB)
        run.wait()
        box = ann.sandbox("anns")
        assert (run.info()["creator"], box.info().creator) == ("ann", "ann")
        assert [event["by"] for event in run.events() if event["type"] == "decision"] == ["bob"]
        box.remove()
    assert [row.split()[1] for row in team.cli("ps").stdout.splitlines()] == ["BY", "ann", "bob"]


def test_only_a_generated_id_can_be_shortened(team):
    for name in ("notes", "notes-v2", "abcdef1234"):
        finished_run(team, "ann", "true", id=name)
    generated = finished_run(team, "ann", "true")
    team.client.remove(["notes"])
    for name in ("notes", "abcdef", generated[:2]):
        with pytest.raises(InvalidInput, match="there is no run"):
            team.client.remove([name])
    assert team.client.remove([generated[:6]]) == [generated]
    assert {run["id"] for run in team.client.runs()} == {"notes-v2", "abcdef1234"}


def test_a_filter_spares_the_finished_child_of_a_run_that_goes_on(team, model, tmp_path):
    (helper := tmp_path / "helper.toml").write_text('system = "HELPER"')

    def script(request):
        if request["system"].startswith("HELPER"):
            return DONE if turn_of(request) else [bash("echo work >f")]
        return [
            [use("agent_helper", task="Work.")],
            [use("write", file_path="g", content="")],
            DONE,
        ][turn_of(request)]

    api = model(script)
    run = team.client.start("Go.", subagents=helper, approve="write")
    until(lambda: run.info()["awaiting"])
    (child,) = run.children()
    assert child.info()["status"] == "done"
    assert team.json("rm", "--status", "done") == {"removed": []}
    assert team.ledger.expire_runs(age=0) == []
    assert child.sandbox.read_bytes("f") == b"work\n"
    child.sandbox.park()
    run.decide(True)
    assert run.wait().status == "done" and results(api.requests[-1])
    assert team.json("rm", "--status", "done") == {"removed": [run.id]}
    assert team.client.runs() == []


def test_a_filter_and_expiry_spare_a_run_with_an_open_chat(team):
    run = finished_run(team, "ann", "true")
    chat = Terminal("chat", run, env=team.env)
    chat.expect(b"turns so far")
    assert "is in use" in team.cli("rm", "--status", "done", env=ANN).stderr
    assert team.ledger.expire_runs(age=0) == []
    chat.type(b"/exit\r")
    assert chat.finish() == 0
    assert team.ledger.expire_runs(age=0) == [run]


def test_a_runs_sandbox_cannot_be_rewound_or_removed_behind_its_models_back(team):
    run = team.client.find_run(finished_run(team, "ann", "echo 1 >f"))
    for behind_its_back in (lambda: run.sandbox.rewind(0), run.sandbox.remove):
        with pytest.raises(InvalidInput, match="a run"):
            behind_its_back()
    assert run.sandbox.read_bytes("f") == b"1\n"


FORKS = """
import os, sys
from fumehood.orchestrator import Client
with Client() as client, client.sandbox() as box:
    box.write_bytes("f", b"kept")
    if not os.fork():
        sys.exit(0)
    os.wait()
    print(box.read_bytes("f").decode())
"""


def test_a_forked_child_that_exits_leaves_its_parents_sandboxes(team):
    assert subprocess.check_output([sys.executable, "-c", FORKS], env=team.env) == b"kept\n"


def test_a_sandbox_that_never_wrote_keeps_its_image_when_the_tag_moves(team, engine):
    tag = f"fumehood-test:moving-{os.getpid()}"
    derived(engine, tag, "RUN echo first >/which")
    with team.client.sandbox(image=tag) as box:
        box.exec(["true"])
        derived(engine, tag, "RUN echo second >/which")
        box.park()
        assert sh(box, "cat /which").startswith("first\n")


def test_a_queued_run_that_cannot_be_opened_fails_once(fleet, model):
    run = fleet.client.submit("Go.")
    fleet.redis.hset(f"fumehood:run:{run.id}", "setup", "{")
    orchestrator = fleet.orchestrator(model([DONE]))
    until(lambda: run.info()["status"] == "failed")
    assert "could not be opened" in list(run.events())[-1]["reason"]
    assert fleet.client.status()["submitted_runs"] == 0
    assert orchestrator.log.read_text().count("run not opened") == 1


def test_two_stacks_on_one_redis_keep_their_live_events_apart(team, model):
    model(lambda request: DONE if turn_of(request) else [bash("echo private")])
    with Client(team.url_of_database(1)) as other_stack:
        queued = other_stack.submit("Nobody drives this.", id="same")
        overheard = []
        mine = team.client.start("Go.", id="same", approve="bash")
        for event in queued.events(stop=lambda: mine.info()["status"] == "done"):
            overheard.append(event["type"])
            if event["type"] == "user":
                until(lambda: mine.info()["awaiting"])
                mine.decide(True)
    assert overheard == ["user"]
