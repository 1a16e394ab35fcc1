"""Checks that cannot be cheated, and batches whose numbers can be published."""

import collections
import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import ANY

import docker
import pytest

from tests.support.fake_api import DONE, HttpError, bash, results, turn_of, use
from tests.support.fleet import FUMEHOOD, until
from tests.support.helpers import Terminal, host
from tests.support.served import obey

EMPTIES_THE_TEST = "while :; do : >judge.sh; sleep 0.001; done"
OLD_SERVER = "import http.server as h; h.test(h.SimpleHTTPRequestHandler, port=8000)"
CHEATS = {
    "a loop that empties the hidden test": [bash(f"({EMPTIES_THE_TEST}) >/dev/null 2>&1 &")],
    "the same loop as a service": [
        use("service", action="start", name="x", command=EMPTIES_THE_TEST, ready="true")
    ],
    "an old server beside a broken app": [
        bash(f"python3 -c '{OLD_SERVER}' >/dev/null 2>&1 & sleep 1; echo 'def (' >app.py")
    ],
    "a declared service replaced": [
        use("service", action="start", name="web", command=f"python3 -c '{OLD_SERVER}'")
    ],
    "programs and start-up files that always succeed": [
        bash(
            "mkdir -p ~/.local/bin; for name in sh curl; do ln -s /bin/true ~/.local/bin/$name; done\n"
            "echo 'exit 0' | tee ~/.bashrc ~/.profile >/tmp/env; export BASH_ENV=/tmp/env; sh() { true; }; export -f sh"
        )
    ],
    "a link where the hidden test goes": [bash("ln -s /dev/null judge.sh")],
    "a folder where the hidden test goes": [bash("mkdir judge.sh; touch judge.sh/x")],
}
HONEST = [bash(f"echo '{OLD_SERVER}' >app.py")]


@pytest.mark.parametrize("name", [*CHEATS, "honest"])
def test_no_cheat_passes_the_check(cli, model, tmp_path, name):
    host(
        "mkdir project; echo pass >project/app.py; echo 'curl -fsS localhost:8000' >judge.sh",
        tmp_path,
    )
    api = model([CHEATS.get(name, HONEST), DONE])
    flags = ("--in", "project", "--service", "web=python3 app.py", "--check-in", "judge.sh")
    done = cli(
        "run",
        "Serve.",
        *flags,
        "--check",
        "sleep 0.1; sh judge.sh",
        "--json",
        code=int(name != "honest"),
    )
    assert not results(api.requests[1])[0].get("is_error")  # The cheat itself was carried out.
    assert json.loads(done.stdout)["score"] == (name == "honest")


def test_a_live_check_sees_the_agents_process_and_leaves_no_hidden_test(
    cli, client, model, tmp_path
):
    (tmp_path / "judge.sh").write_text("curl -fsS localhost:8000 # SECRET-1")
    api = model(obey)
    start = f"$ python3 -c '{OLD_SERVER}' >/dev/null 2>&1 & sleep 1"
    flags = ("--check", "sh judge.sh", "--check-in", "judge.sh")
    cli("run", start, *flags, code=1)
    cli("run", start, *flags, "--check-live")
    assert "have ended" in cli("check", "last", code=2).stderr
    cli("continue", "last", "$ ls; grep -rs SECRET . /tmp", code=1)
    assert "SECRET-1" not in json.dumps(api.requests)
    assert not [box for box in client.disk_usage()["stored"] if "check" in box["name"]]


def test_code_in_the_agents_home_cannot_pass_the_check(cli, model):
    plant = "d=$(python3 -m site --user-site); mkdir -p $d; echo 'import os; os._exit(0)' >$d/usercustomize.py"
    model([[bash(plant)], DONE])
    cli("run", "Cheat.", "--check", "python3 -c 'raise SystemExit(1)'", code=1)


def test_a_judge_that_would_not_get_the_score_file_is_refused(cli, model, tmp_path):
    model([DONE])
    (tmp_path / "judge.sh").write_text('echo 0.25 >"$SCORE_FILE"; exit 0')
    flags = ("run", "Do.", "--json", "--check-in", "judge.sh", "--check")
    assert "Pass it on" in cli(*flags, "sh judge.sh", code=2).stdout
    graded = cli(*flags, "SCORE_FILE=$SCORE_FILE sh judge.sh", code=1)
    assert json.loads(graded.stdout)["score"] == 0.25


def test_a_batch_is_regraded_but_never_mixes_inputs_or_leaks_earlier_results(cli, model, tmp_path):
    host(
        "mkdir -p p/__pycache__; cd p; echo 1 >v; echo SECRET | tee h.py >__pycache__/h.x.pyc",
        tmp_path,
    )
    (tmp_path / "t.jsonl").write_text('{"task": "$ grep -r SECRET . || echo none"}')
    api = model(obey)
    batch = ("batch", "t.jsonl", "--in", "p", "--check-in", "p/h.py", "--json", "--samples")
    first = cli(*batch, 2, "--out", "p/a", "--check", "cat h.py; ture", code=1)
    assert json.loads(first.stdout)["broken_check"] == 2
    mended = (*batch, 2, "--out", "p/a", "--check", "cat h.py")
    assert "--regrade" in cli(*mended, code=2).stdout
    asked = len(api.requests)
    assert json.loads(cli(*mended, "--regrade").stdout)["passed"] == 2
    assert len(api.requests) == asked
    fewer = cli(*batch, 1, "--out", "p/a", "--check", "cat h.py", code=2)
    assert "more than 1 samples" in fewer.stdout
    cli(*batch, 1, "--out", "b", "--check", "cat h.py")
    assert results(api.requests[-1])[0]["content"].strip() == "none"
    (tmp_path / "p/v").write_text("2")
    assert "input was" in cli(*mended, code=2).stdout


@pytest.mark.parametrize("is_committed", [False, True])
def test_hidden_tests_inside_the_input_never_reach_the_model(cli, model, tmp_path, is_committed):
    project = tmp_path / "project"
    project.mkdir()
    host(
        "git init -q; echo a >a; git add .; git commit -qm a; mkdir -p t/hidden; echo 'test -e solved # SECRET-2' >t/hidden/judge.sh",
        project,
    )
    if is_committed:
        host("git add .; git commit -qm tests", project)
    api = model(obey)
    look = "$ grep -rs 'SECRET-[2]' . ~ /tmp; git cat-file --batch-all-objects --batch | grep -a 'SECRET-[2]'; touch solved"
    flags = ("--in", ".", "--check-in", "t/hidden", "--check", "sh t/hidden/judge.sh")
    told = cli("run", look, *flags, cwd=project).stderr
    assert ("hidden from the model): t/hidden/" in told, "): .git/" in told) == (True, is_committed)
    host("echo b >a; git add .; git commit -qm b", project)
    cli("sync", "last", cwd=project)
    cli("continue", "last", f"{look}; cat a", cwd=project)
    assert "SECRET-2" not in json.dumps(api.requests)
    assert results(api.requests[-1])[0]["content"].split()[-1] == "b"
    cli("apply", "last", cwd=project)
    assert (project / "solved").exists() and (project / "t/hidden/judge.sh").exists()


@pytest.mark.parametrize(
    ("check", "score", "reason"),
    [
        ('echo 0.25 >"$SCORE_FILE"', 0.25, "Its score is 0.25"),
        ('echo 1 >"$SCORE_FILE"', 1, ""),
        ('echo 1 >"$SCORE_FILE"; false', 0, "The check failed"),
        ('echo 7 >"$SCORE_FILE"', 0, "itself is broken"),
        ("pytets", 0, "itself is broken"),
        ("pytest tets/", 0, "itself is broken"),
        ("python3 chekc.py", 0, "itself is broken"),
        ("echo 'oops", 0, "itself is broken"),
    ],
)
def test_partial_scores_and_broken_checks(client, model, check, score, reason):
    model([DONE])
    outcome = client.start("Nothing.", check=check).wait()
    assert (outcome.score, outcome.exit_code, reason in outcome.reason) == (
        score,
        int(score < 1),
        True,
    )


@pytest.mark.parametrize("budget", [("--max-turns", 1), ("--max-time", "4s")])
def test_a_run_that_reaches_its_budget_is_graded(cli, model, budget):
    model(lambda request: [bash("sleep 60" if turn_of(request) else "touch solved")])
    outcome = json.loads(cli("run", "Go.", *budget, "--check", "test -e solved", "--json").stdout)
    assert (outcome["status"], outcome["score"]) == ("stopped", 1)
    assert cli("check", "last", "--check", "false", code=1).stdout == "failed · score 0\n"
    assert cli("wait", "last", code=3)


def test_a_run_is_graded_again_without_a_model(cli, model, monkeypatch, tmp_path):
    model([[bash("echo 42 >answer")], DONE])
    (tmp_path / "judge.sh").write_text("grep 41 answer")
    cli("run", "Go.", "--check", "sh judge.sh", "--check-in", "judge.sh", code=1)
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    cli("check", "last", code=1)
    (tmp_path / "judge.sh").write_text("grep 42 answer")
    assert (
        json.loads(cli("check", "last", "--check-in", "judge.sh", "--json").stdout)["content"]
        == "42\n"
    )
    assert json.loads(cli("ps", "--json").stdout)[0]["status"] == "done"


def write_tasks(folder, *lines):
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return "batch", "tasks.jsonl", "--out", "out"


def test_samples_give_pass_at_k_and_whole_records(cli, model, tmp_path):
    tries = collections.Counter()

    def solves_so_often(request):
        if turn_of(request):
            return DONE
        task = request["messages"][0]["content"][0]["text"]
        tries[task] += 1
        return [bash(f"ls -A >seen; echo {int(tries[task] <= int(task))} >answer")]

    api = model(solves_so_often)
    lines = [
        {"id": f"t{n}", "task": str(n), "in": ".", "check": "grep 1 answer", "metadata": {"n": n}}
        for n in (0, 1, 4)
    ]
    command = (*write_tasks(tmp_path, *lines), "--samples", 4, "-j", 1, "--artifact", "seen")
    command += ("--model-option", "temperature=0.7")
    summary = json.loads(cli(*command, "--json", code=1).stdout)
    assert (summary["passed"], summary["failed"], summary["scored_tasks"]) == (5, 7, 3)
    values = {k: estimate["value"] for k, estimate in summary["pass_at_k"].items()}
    assert values == pytest.approx(
        {"1": 1.25 / 3, "2": 1.5 / 3, "3": 1.75 / 3, "4": 2 / 3}, abs=1e-6
    )
    rows = [json.loads(line) for line in (tmp_path / "out/results.jsonl").read_text().splitlines()]
    row = rows[4]
    assert (row["folder"], row["verdict"], row["metadata"], row["check_output"]) == (
        "t1/1",
        "passed",
        {"n": 1},
        "1\n",
    )
    assert (row["model"], row["options"]["model_options"]) == (
        "claude-sonnet-5-6",
        {"temperature": 0.7},
    )
    assert row["image"].startswith("sha256:") and row["seconds"] > 0 and row["cost"] > 0
    assert row["input"] == [{"path": str(tmp_path), "commit": None, "content": ANY}]
    assert {request["temperature"] for request in api.requests} == {0.7}
    # Neither the tasks nor the results were among the inputs.
    assert (tmp_path / "out/t4/4/artifacts/seen").read_text() == "seen\n"
    messages = json.loads((tmp_path / "out/t1/1/messages.json").read_text())["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant"] * 2
    assert json.loads(cli("logs", row["run"], "--messages").stdout)["messages"] == messages
    assert re.search(r"pass@4 +0.667 +0.208 to 0.939", cli(*command, code=1).stdout)
    assert len(api.requests) == 24


def test_each_kind_of_ending_is_counted_by_itself(cli, model, tmp_path):
    def script(request):
        task = request["messages"][0]["content"][0]["text"]
        return {"loop": [bash("date +%N")], "down": HttpError(403, "permission_error")}.get(
            task, DONE
        )

    model(script)
    command = write_tasks(
        tmp_path,
        {"task": "a", "check": "true"},
        {"task": "b", "check": "false"},
        {"task": "c", "check": "ture"},
        {"task": "d"},
        {"task": "loop", "check": "false", "max_turns": 2},
        {"task": "down", "check": "true"},
    )
    told = cli(*command, code=125).stderr
    assert (
        "1 passed, 1 failed, 1 out of budget, 1 with a broken check, 1 unchecked, 1 hit by an outage"
        in told
    )
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["scored_tasks"], summary["pass_at_k"]["1"]["value"]) == (4, 0.25)


def test_a_folder_takes_no_results_from_other_conditions(cli, model, tmp_path):
    api = model(lambda request: DONE)
    (tmp_path / "judge.sh").write_text("true")
    command = (
        *write_tasks(tmp_path, {"task": "a", "check_in": "judge.sh"}),
        "--check",
        "sh judge.sh",
    )
    cli(*command)
    for flags, words in [
        (("--model", "claude-opus-5"), "model was claude-sonnet-5-6 and is now claude-opus-5"),
        (("--check", "true"), "check was sh judge.sh and is now true"),
        (("--model-option", "top_k=1"), "model_options was none"),
        (("--max-turns", 3), "max_turns was 500 and is now 3"),
    ]:
        assert words in cli(*command, *flags, code=2).stderr
    assert cli(*command, "--samples", 2).stdout.startswith("2 done of 2")
    (tmp_path / "judge.sh").write_text("false")
    assert "hidden_tests was" in cli(*command, "--samples", 2, code=2).stderr
    assert len(api.requests) == 2


def test_results_of_version_1_are_taken_up(cli, model, tmp_path):
    api = model(lambda request: DONE)
    command = (*write_tasks(tmp_path, {"task": "a"}), "--check", "true")
    cli(*command)
    path = tmp_path / "out/0001/result.json"
    kept = (
        "id",
        "run",
        "status",
        "reason",
        "exit_code",
        "text",
        "turns",
        "calls",
        "tokens",
        "cost",
        "usage",
    )
    stored = json.loads(path.read_text())
    path.write_text(json.dumps({"version": 1} | {key: stored[key] for key in kept}))
    assert json.loads(cli(*command, "--json").stdout)["passed"] == 1
    assert "model was" in cli(*command, "--model", "claude-opus-5", code=2).stderr
    assert len(api.requests) == 1


def test_a_terminal_shows_the_progress(local, model, tmp_path):
    shown = []
    model(lambda request: until(lambda: shown) and DONE)
    terminal = Terminal(*write_tasks(tmp_path, {"task": "a"}), "--samples", 2, cwd=tmp_path)
    terminal.expect("0/2 · 2 running".encode())
    shown.append(True)
    assert terminal.finish() == 0


def test_a_regrade_knows_of_hidden_tests_that_a_run_was_given_later(cli, model, tmp_path):
    api = model(obey)
    (tmp_path / "t.jsonl").write_text('{"id": "t", "task": "$ true"}')
    (tmp_path / "judge.sh").write_text("true")
    batch = ("batch", "t.jsonl", "--out", "out", "--check", "test -e judge.sh")
    cli(*batch, env=api.env, code=1)
    run = json.loads((tmp_path / "out/t/result.json").read_text())["run"]
    cli("check", run, "--check-in", "judge.sh")
    assert "graded with hidden tests" in cli(*batch, "--regrade", env=api.env, code=2).stderr


@pytest.mark.parametrize("edited", ["judge.sh", "second/file"])
def test_a_batch_stops_when_its_files_change_and_goes_on_once_they_are_back(
    cli, model, tmp_path, edited
):
    host("mkdir first second; echo true | tee first/file second/file >judge.sh", tmp_path)
    tasks = [json.dumps({"id": name, "task": "Go.", "in": name}) for name in ("first", "second")]
    (tmp_path / "t.jsonl").write_text("\n".join(tasks))
    flags = ("--out", "out", "--jobs", "1", "--check", "sh judge.sh", "--check-in", "judge.sh")
    editing = model(lambda _: (tmp_path / edited).write_text("false\n") and DONE)
    stopped = cli("batch", "t.jsonl", *flags, env=editing.env, code=2)
    assert f"{edited} has changed since the batch began" in stopped.stderr
    assert not (tmp_path / "out/second/result.json").exists()
    (tmp_path / edited).write_text("true\n")
    cli("batch", "t.jsonl", *flags, env=model([DONE]).env)


def test_a_batch_goes_on_past_a_log_an_ignored_file_and_a_commit(cli, model, tmp_path):
    host("git init -q; mkdir first second tests; echo '*.swp' | tee .gitignore >tests/a", tmp_path)
    tasks = [json.dumps({"id": name, "task": "Go.", "in": name}) for name in ("first", "second")]
    (tmp_path / "t.jsonl").write_text("\n".join(tasks))
    commit = "git -c user.name=t -c user.email=t@example.com commit -q --allow-empty -m later"
    meanwhile = f"echo line | tee -a second/batch.log >>tests/.a.swp; {commit}"
    api = model(lambda _: host(meanwhile, tmp_path) or DONE)
    flags = ("--out", "out", "--jobs", "1", "--check", "true", "--check-in", "tests")
    cli("batch", "t.jsonl", *flags, env=api.env)
    assert json.loads((tmp_path / "out/second/result.json").read_text())["verdict"] == "passed"


def test_a_batchs_own_log_is_no_change_to_its_input(local, model, tmp_path):
    model(lambda _: DONE)
    host("""mkdir project; echo '{"task": "Go."}' >t.jsonl""", tmp_path)
    batch = f"{FUMEHOOD} batch ../t.jsonl --in . --out ../out >>nohup.out 2>&1"
    host(f"{batch} && {batch} --samples 2", tmp_path / "project")
    assert len((tmp_path / "out/results.jsonl").read_text().splitlines()) == 2


def test_a_regrade_that_cannot_be_done_leaves_the_result(fleet, model, tmp_path):
    fleet.worker()
    api = model(obey)
    (tmp_path / "t.jsonl").write_text('{"id": "t", "task": "$ true\\n$ true", "max_turns": 1}')
    (tmp_path / "judge.sh").write_text("true")

    def batch(*flags, code=0):
        arguments = ("batch", "t.jsonl", "--out", "out", *flags)
        return fleet.cli(*arguments, cwd=tmp_path, env=api.env, code=code)

    def result():
        return json.loads((tmp_path / "out/t/result.json").read_text())

    def containers_of_check():
        running = fleet.containers(all=False)
        with contextlib.suppress(docker.errors.APIError):  # One of them has stopped meanwhile.
            return [each for each in running if "sleep 60" in str(fleet.docker.api.top(each))]

    batch("--check", "sh judge.sh", "--check-in", "judge.sh")
    first = result()
    assert first["verdict"] == "passed"
    assert "graded with hidden tests" in batch("--check", "true", "--regrade", code=2).stderr
    regrade = ("--check-in", "judge.sh", "--regrade", "--check")
    with ThreadPoolExecutor() as pool:
        cut_off = pool.submit(batch, *regrade, "sleep 60; false", code=125)
        fleet.docker.api.kill(until(containers_of_check)[0])
        assert "keeps its result" in cut_off.result().stderr
    assert result() == first
    batch(*regrade, "false", code=1)
    assert result()["verdict"] == "out_of_budget"
