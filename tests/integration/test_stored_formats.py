"""Each file in `stored/` is all that Redis and the store held at some moment.

None is ever regenerated: whatever a release stored must open in every later one. `v1.json` has a
run and a named sandbox. `v1-history.json` and `v2.json` have the sandbox "history", with its files
at several checkpoints as that release saw them. The first also has a run that is still queued.
`0.2.0.json` has a run with a child, a tool of the user's and applied work, a run that waits for
approval, a queued one, a batch that its cap stopped, a named sandbox and a record of trust.
"""

import base64
import hashlib
import json

import pytest

from fumehood.orchestrator import Failure
from tests.support.fake_api import DONE, bash, results, turn_of, use
from tests.support.fleet import until
from tests.support.helpers import ROOT, sh
from tests.support.trees import snapshot


def load(fleet, name, *worker_flags):
    saved = json.loads((ROOT / f"tests/stored/{name}.json").read_text())
    for command in saved["redis"]:
        fleet.redis.execute_command(
            *(base64.b64decode(w["base64"]) if isinstance(w, dict) else w for w in command)
        )
    (folder := fleet.store / fleet.stack).mkdir(parents=True)
    for name, data in saved["store"].items():
        (folder / name).write_bytes(base64.b64decode(data))
    fleet.worker(*worker_flags)
    return saved


def test_version_1_opens_whole(fleet):
    load(fleet, "v1")
    assert all(row["bytes"] for row in (*fleet.json("ps"), *fleet.json("ps", "-s")))
    assert fleet.client.gc()["objects"] == 0
    assert (
        sh(fleet.client.sandbox("kept"), "echo $PWD $A; cat hard soft; ls ..")
        == "/workspace/d 1\ntwo\ntwo\nd\n"
    )


@pytest.mark.parametrize("sample", ["v1", "v2"])
def test_a_run_can_be_read_forked_and_continued(fleet, model, sample):
    load(fleet, sample)
    run, api = fleet.client.find_run("last"), model([[bash("cat f")], DONE] * 2)
    assert run.fork(0, "Again.").wait().status == "done"
    assert "-before\n+after\n" in fleet.cli("diff", run.id).stdout
    assert "Done." in fleet.cli("memory", "notes").stdout
    assert run.resume("More.").wait().turns == 4
    assert [results(api.requests[n])[0]["content"] for n in (1, 3)] == ["before\n", "after\n"]


@pytest.mark.parametrize("sample", ["v1-history", "v2"])
def test_every_checkpoint_comes_back_as_it_was(fleet, sample):
    files = {int(number): seen for number, seen in load(fleet, sample)["files"].items()}
    box = fleet.client.sandbox("history")
    history = [(point.number, point.label, point.at) for point in box.checkpoints()]
    early = box.fork(min(files), "early")
    assert "-before\n+after\n" in fleet.cli("diff", "history").stdout
    assert [(point.number, point.label, point.at) for point in box.checkpoints()] == history
    fleet.client.gc()  # which must spare what the fork has yet to convert
    assert snapshot(early) == files[min(files)]
    assert sh(early, "echo $A; f") == "1\nfn\n"
    fleet.client.gc()
    for number, seen in files.items():
        box.rewind(number)
        assert snapshot(box) == seen
    assert "-before\n+other\n" in fleet.cli("diff", "history").stdout
    assert all(name.endswith(".pack") for name in fleet.objects())


def test_a_run_that_version_1_queued_gets_its_input(fleet, model):
    load(fleet, "v1-history")
    fleet.orchestrator(model([[bash("cat src/g >>f")], DONE]))
    assert fleet.client.find_run("last").wait().status == "done"
    assert " before\n+g\n" in fleet.cli("diff", "last").stdout
    until(lambda: not fleet.redis.keys("fumehood:blob:*"))


def test_a_history_whose_current_object_is_missing_stays_as_it_is(fleet):
    load(fleet, "v1")
    box, name = fleet.client.sandbox("kept"), fleet.ledger.checkpoints_v1("kept")[-1]["object"]
    (path := fleet.store / fleet.stack / name).rename(away := fleet.folder / "away")
    assert "missing or damaged" in sh(box, "ls", "unavailable")
    away.rename(path)
    assert sh(box, "cat f") == "two\n"


def test_a_newer_version_is_refused_by_name(fleet):
    load(fleet, "v1")
    run = fleet.client.find_run("last")
    for key in ("fumehood:box:kept", f"fumehood:run:{run.id}"):
        fleet.redis.hset(key, "version", 99)
    fleet.redis.hset("fumehood:memory:notes", "other", '{"version": 99}')
    for opening in (
        run.details,
        lambda: fleet.client.sandbox("kept"),
        lambda: fleet.backend.memories.notes("notes"),
    ):
        with pytest.raises(Failure, match=r"format version 99\. Upgrade"):
            opening()


@pytest.fixture
def release_0_2(fleet, tmp_path):
    """The sample of 0.2.0, with the user's own files in `tmp_path`."""
    saved = load(fleet, "0.2.0", "--allow", "example.com")
    for name, content in saved["users_files"].items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    return saved


def test_a_run_of_0_2_goes_on_with_its_team_its_tools_and_what_was_applied(
    fleet, model, release_0_2, tmp_path
):
    def script(request):
        if request["system"].startswith("HELPER"):
            return DONE
        calls = [
            bash("cat f g; echo $A $B"),
            use("double", n=4),
            use("agent_helper", task="Again."),
        ]
        return DONE if results(request) else calls

    api, run = model(script), fleet.client.find_run("team")
    assert [(row["creator"], row["status"]) for row in (run.info(), *run.family())] == [
        (None, "done")
    ] * 2
    assert run.children()[0].sandbox.read_bytes("c") == b"child\n"
    assert "Delegate." in fleet.cli("memory", "notes").stdout
    assert "is helper: Work." in fleet.cli("logs", "team").stdout
    fleet.cli("report", "team", "-o", tmp_path / "report.html")
    assert "has started none" in fleet.cli("rm", "last", code=2).stderr
    assert run.undo() == "More."
    assert fleet.json("rm", "last", "--dry-run") == {"would_remove": ["team"]}
    assert run.fork(1, "Go on.").wait().status == "done"
    assert run.resume("Go on.").wait().status == "done"
    shell, doubled, _ = (block["content"] for block in results(api.requests[-1]))
    assert (shell.endswith("after\n1\n1 2\n"), "8" in doubled) == (True, True)
    assert api.requests[-1]["output_config"] == {"effort": "low"}
    with run.sandbox.changes() as whole, run.sandbox.changes(unapplied=True) as unapplied:
        assert (whole.summary(), unapplied.summary()) == ([{"path": "f", "status": "changed"}], [])


def test_the_runs_that_0_2_left_unfinished_go_on(fleet, model, release_0_2, tmp_path):
    api = model(lambda request: DONE if turn_of(request) else [bash("echo queued >f")])
    fleet.orchestrator(api)
    waiting = fleet.client.find_run("waiting")
    assert waiting.decide(True)["input"] == {"command": "echo approved >f"}
    assert (waiting.wait().status, waiting.sandbox.read_bytes("f")) == ("done", b"approved\n")
    queued = fleet.client.find_run("queued")
    assert (queued.wait().exit_code, queued.details().check["success"]) == (0, True)
    batch = fleet.json("batch", "tasks.jsonl", "--out", "out", cwd=tmp_path, env=api.env)
    assert (batch["done"], len(fleet.client.runs())) == (2, 6)


def test_a_sandbox_and_a_consent_of_0_2_come_back(fleet, release_0_2, tmp_path):
    box = fleet.client.sandbox("kept")
    assert fleet.client.gc()["damaged_sandboxes"] == []
    assert sh(box, "echo $PWD $A") == "/workspace/d 1\n"
    for number, seen in release_0_2["files"].items():
        box.rewind(int(number))
        assert snapshot(box) == seen
    project = tmp_path / "project"
    record = fleet.folder / "home/trusted" / hashlib.sha256(bytes(project)).hexdigest()
    record.parent.mkdir(parents=True)
    record.write_text(json.dumps(release_0_2["trust"] | {"folder": str(project)}))
    assert "allows example.com" in fleet.cli("submit", "Go.", cwd=project).stderr
