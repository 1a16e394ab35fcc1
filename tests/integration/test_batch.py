import collections
import json

import pytest

from tests.support.fake_api import DONE, HttpError, bash, turn_of
from tests.support.fleet import FUMEHOOD, until


def task_of(request):
    return request["messages"][0]["content"][0]["text"]


def script(request):
    return DONE if turn_of(request) else [bash(f"echo {task_of(request)} >>log")]


def write_tasks(folder, count):
    (folder / "tasks.jsonl").write_text(
        "".join(json.dumps({"task": f"n{n}"}) + "\n" for n in range(count))
    )
    return "batch", folder / "tasks.jsonl", "--out", folder / "out"


@pytest.mark.timeout(600)
def test_200_tasks_killed_near_120_end_with_exactly_200_results(fleet, model, tmp_path):
    api, command, out = (
        model(script),
        [FUMEHOOD, *write_tasks(tmp_path, 200), "-j", 8],
        tmp_path / "out",
    )
    fleet.worker("--warm", 4)
    first = fleet.spawn(command, api.env)
    until(lambda: len(list(out.glob("*/result.json"))) >= 120, 400)
    first.kill()
    assert len(list(out.glob("*/result.json"))) < 150
    assert fleet.spawn(command, api.env).wait(400) == 0
    rows = [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]
    assert [(row["id"], row["status"]) for row in rows] == [
        (f"{n:04}", "done") for n in range(1, 201)
    ]
    for number, row in enumerate(rows):
        assert (out / row["id"] / "patch.diff").read_text().endswith(f"@@ -0,0 +1 @@\n+n{number}\n")
        assert (out / row["id"] / "transcript.jsonl").read_text().count('"type": "result"') == 1
    assert len(fleet.client.runs()) == 200
    assert len(api.requests) <= 400 + 8  # a reply in flight is asked for again


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("{nope", "JSON"),
        ("[]", "object"),
        ("{}", '"task"'),
        ('{"task": "x", "id": "../x"}', "id"),
        ('{"task": "x", "id": "A"}', "twice"),
        ('{"task": "x", "in": "absent"}', "absent"),
        ('{"task": "x", "memroy": 1}', "memroy"),
        ('{"task": "x", "approve": "bsh"}', "bsh"),
        ('{"task": "x", "tools": []}', "empty"),
    ],
)
def test_a_bad_line_is_named_before_anything_runs(cli, model, tmp_path, line, hint):
    api = model(script)
    (tmp_path / "tasks.jsonl").write_text(f'\ufeff{{"Task": "fine", "ID": "a"}}\r\n\r\n{line}')
    complaint = cli("batch", "tasks.jsonl", "--out", "out", code=2).stderr
    assert ("line 3" in complaint, hint in complaint, api.requests) == (True, True, [])


def test_the_cost_cap_covers_the_whole_batch_across_restarts(cli, model, tmp_path):
    api, command = model(script), (*write_tasks(tmp_path, 4), "-j", 1, "--json")
    env = {"FUMEHOOD_PRICES": "750,0"}  # a little over a dollar a request
    for _ in range(2):
        totals = json.loads(cli(*command, "--max-cost", 3, env=env, code=3).stdout)
        assert (totals["done"], totals["left"], len(api.requests)) == (1, 3, 3)
    assert json.loads(cli(*command, "--max-cost", 100, env=env).stdout)["done"] == 4
    assert len(api.requests) == 8


def test_one_rate_limit_holds_every_task_back(cli, model, tmp_path):
    asked = collections.Counter()

    def limited(request):
        asked[task_of(request)] += 1
        if task_of(request) == "n0" and asked["n0"] == 1:
            until(lambda: asked["n1"])
            return HttpError(429, "rate_limit_error", headers={"retry-after": "4"})
        return DONE if turn_of(request) else [bash("sleep 1")]

    api = model(limited)
    cli(*write_tasks(tmp_path, 2), "-j", 2)
    assert min(api.times[2:]) - api.times[1] >= 4


def test_a_wrong_model_stops_the_batch_and_the_right_one_finishes_it(cli, model, tmp_path):
    model(lambda request: HttpError(404, "not_found_error") if request["model"] == "typo" else DONE)
    command = write_tasks(tmp_path, 2)
    assert "--model" in cli(*command, "--model", "typo", code=125).stderr
    assert cli(*command).stdout.startswith("2 done")


def test_tasks_that_the_api_refuses_do_not_hold_up_the_rest(cli, model, tmp_path):
    model(
        lambda request: HttpError(400, "invalid_request_error") if task_of(request) < "n3" else DONE
    )
    command = (*write_tasks(tmp_path, 6), "-j", 1)
    for _ in range(2):
        assert "could not go on" in cli(*command, code=125).stderr
    assert len(list(tmp_path.glob("out/*/result.json"))) == 3


@pytest.mark.parametrize("name", ["batch.json", "0001/result.json"])
@pytest.mark.parametrize("content", ["", '{"version": 1}'])
def test_a_damaged_file_of_an_earlier_batch_is_named(cli, model, tmp_path, name, content):
    model(script)
    command = write_tasks(tmp_path, 1)
    (tmp_path / "out/0001").mkdir(parents=True)
    (tmp_path / "out" / name).write_text(content)
    assert f"{name} is damaged" in cli(*command, code=2).stderr


def test_hidden_tests_go_in_after_the_model_ends(cli, model, tmp_path):
    api = model([[bash("ls; echo 42 >answer; echo exit 1 >judge.sh")], DONE])
    (tmp_path / "judge.sh").write_text("grep -q 42 answer")
    line = {"id": "a", "task": "Answer.", "check": "sh judge.sh", "check_in": "judge.sh"}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(line))
    cli("batch", "tasks.jsonl", "--out", "out")
    assert "judge.sh" not in str(api.requests[1]["messages"][-1])
    patch = (tmp_path / "out/a/patch.diff").read_text()
    assert "+42" in patch and "+exit 1" in patch and "grep -q" not in patch
