import asyncio
import json
import threading
import time

import pytest

from fumehood.orchestrator import InvalidInput
from tests.support.fake_api import DONE, HttpError, Reply, bash, results, text, turn_of, use
from tests.support.fleet import until
from tests.support.helpers import PNG, sh


def test_all_results_of_a_turn_come_back_in_order_in_one_message(client, model, tmp_path):
    (tmp_path / "p.png").write_bytes(PNG)
    calls = [
        bash("sleep .3; echo 1 >f"),
        bash("cat f; false"),
        use("nope"),
        use("think", thought="t"),
        use("read", file_path="p.png"),
        use("write"),
    ]
    api = model([[text("Working."), *calls], DONE])
    outcome = client.start("Do it.", inputs=[tmp_path / "p.png"], memory="300m").wait()
    assert (outcome.status, outcome.text, outcome.turns, outcome.calls) == ("done", "Done.", 2, 6)
    answers = results(api.requests[1])
    assert [bool(answer.get("is_error")) for answer in answers] == [
        False,
        True,
        True,
        False,
        False,
        True,
    ]
    assert answers[1]["content"].startswith("1\n")
    assert answers[4]["content"][1]["type"] == "image"
    first = api.requests[0]
    assert (first["model"], first["cache_control"]["type"], first["stream"]) == (
        "claude-sonnet-5-6",
        "ephemeral",
        True,
    )
    assert all(
        fact in first["system"] for fact in ("memory 300m", "no network", "git", "python3 (3.")
    )
    until(lambda: not client.sandbox_info(outcome.id).worker, 10)  # it follows the park


def cut_inside_the_call(events):
    events[-4]["delta"]["partial_json"] = events[-4]["delta"]["partial_json"][:-2]
    return events


OVERLOAD = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
DANGER = [bash("touch ran")]


@pytest.mark.parametrize(
    "bad",
    [
        Reply(DANGER, "max_tokens"),
        Reply(DANGER, "max_tokens", cut_inside_the_call),
        Reply(DANGER, "schema_enforcement_failed"),
        Reply(DANGER, "end_turn"),
        Reply([], "max_tokens"),
        Reply(DANGER, edit=lambda events: events[:-3]),
        Reply(DANGER, edit=cut_inside_the_call),
        Reply(DANGER, edit=lambda events: [*events[:-2], OVERLOAD]),
        Reply(DANGER, edit=lambda events: []),
        Reply([text("Still at it.")], "pause_turn"),
        Reply([text("Summary.")], "compaction"),
        HttpError(529, "overloaded_error"),
        HttpError(500, "api_error"),
    ],
    ids=range(13),
)
def test_a_reply_that_is_not_whole_runs_nothing_and_the_run_goes_on(client, model, bad):
    api = model([bad, [bash("ls")], DONE])
    assert client.start("Go.").wait().status == "done"
    assert results(api.requests[-1])[0]["content"] == "(no output)"


@pytest.mark.parametrize(
    "reason", ["refusal", "a_new_reason", "max_tokens", "schema_enforcement_failed"]
)
def test_a_stop_that_cannot_be_got_past_fails_with_its_name(client, model, reason):
    model(lambda _: Reply(DANGER, reason))
    run = client.start("Go.")
    outcome = run.wait()
    assert (outcome.status, outcome.exit_code, run.details().checkpoint) == ("failed", 1, 0)
    assert reason in outcome.reason


def test_an_answer_that_was_cut_off_is_carried_on(client, model):
    model([Reply([text("One, ")], "max_tokens"), Reply([text("two.")], "stop_sequence")])
    assert client.start("Count.").wait().text == "One, two."


def test_retry_after_is_honoured(client, model):
    api = model([HttpError(429, "rate_limit_error", headers={"retry-after": "2"}), DONE])
    assert client.start("Go.").wait().status == "done"
    assert api.times[1] - api.times[0] >= 2


@pytest.mark.parametrize("budget", [{"max_turns": 2}, {"max_tokens": 2000}, {"max_cost": 0.005}])
def test_a_budget_stops_the_run_before_a_paid_call_and_resume_goes_on(client, model, budget):
    api = model(
        lambda request: [bash(f"echo {turn_of(request)} >>log")] if turn_of(request) < 3 else DONE
    )
    run = client.start("Go.", **budget)
    outcome = run.wait()
    assert (outcome.status, outcome.exit_code, len(api.requests)) == ("stopped", 3, 2)
    assert next(iter(budget)).replace("_", "-") in outcome.reason
    assert run.resume().wait().status == "done"
    assert (run.sandbox.read_bytes("log"), len(api.requests)) == (b"0\n1\n2\n", 4)


@pytest.mark.parametrize("slow", ["call", "model"])
def test_the_time_budget_interrupts(client, model, slow):
    is_over = threading.Event()
    model(lambda _: [bash("sleep 100")] if slow == "call" else is_over.wait(60) and DONE)
    outcome = client.start("Go.", max_time="3s").wait(60)
    is_over.set()
    assert (outcome.status, outcome.exit_code, outcome.calls) == ("stopped", 3, int(slow == "call"))


def test_cost_comes_from_the_library_or_from_settings_and_is_never_guessed(
    client, model, monkeypatch
):
    model(lambda _: DONE)
    assert client.start("Go.").wait().cost > 0
    assert client.start("Go.", model="unheard-of").wait().cost is None
    with pytest.raises(InvalidInput, match="FUMEHOOD_PRICES"):
        client.start("Go.", model="unheard-of", max_cost=1)
    monkeypatch.setenv("FUMEHOOD_PRICES", "1000, 5000")
    outcome = client.start("Go.", model="unheard-of", max_cost=100).wait()
    assert outcome.cost == pytest.approx(
        outcome.usage["input_tokens"] / 1000 + outcome.usage["output_tokens"] / 200
    )


@pytest.mark.parametrize("options", [{"context_window": 6000}, {}])
def test_300_calls_fit_a_small_window(client, model, options):
    """Without being told, the loop learns the window from the API's refusal."""
    numbers = iter(range(300))

    def script(request):
        if "tools" not in request:
            return [text("I have been appending numbers.")]
        assert "Append 300 numbers." in request["messages"][0]["content"][0]["text"]
        number = next(numbers, None)
        return DONE if number is None else [bash(f"echo {number} >>log; seq 60")]

    api = model(script, window=6000)
    run = client.start("Append 300 numbers.", **options)
    assert (run.wait().status, run.outcome().calls) == ("done", 300)
    assert run.sandbox.read_bytes("log").split() == [b"%d" % n for n in range(300)]
    assert 5 < sum("tools" not in request for request in api.requests) < 40


def test_a_full_context_is_compacted_and_a_task_that_never_fits_fails(client, model):
    api = model(
        [
            [bash("echo hi")],
            Reply(DANGER, "model_context_window_exceeded"),
            [text("Said hi.")],
            DONE,
        ]
    )
    assert client.start("Go.").wait().status == "done"
    assert len(api.requests[-1]["messages"]) == 1
    assert "Said hi." in json.dumps(api.requests[-1])
    model(lambda _: DONE, window=2000)
    assert "does not fit" in client.start("word " * 5000).wait().reason


def test_continue_adds_a_message_and_fork_branches_off(client, model):
    api = model(
        [
            [bash("echo 1 >f")],
            [bash("echo 2 >f")],
            DONE,
            [bash("cat f")],
            DONE,
            [bash("cat f; echo 3 >f")],
            DONE,
        ]
    )
    run = client.start("First.")
    run.wait()
    assert run.resume("Second.").wait().turns == 5
    assert results(api.requests[4])[0]["content"] == "2\n"
    fork = run.fork(1, "Another way.")
    assert fork.wait().turns == 3
    assert api.requests[5]["messages"][:-1] == api.requests[1]["messages"]
    assert results(api.requests[6])[0]["content"] == "1\n"
    assert fork.sandbox.checkpoints()[0].state == run.sandbox.checkpoints()[0].state
    assert run.sandbox.read_bytes("f") == b"2\n"
    run.remove()
    client.gc()
    assert fork.sandbox.read_bytes("f") == b"3\n"
    with pytest.raises(InvalidInput, match="0 to 3"):
        fork.fork(9)


def test_the_check_sets_the_exit_code_and_the_models_shell_cannot_fake_it(client, model):
    model(
        lambda request: (
            DONE
            if turn_of(request)
            else [bash("touch made; cd /tmp; grep() { :; }; export -f grep")]
        )
    )
    assert client.start("Go.", check="test -e made").wait().exit_code == 0
    assert client.start("Go.", check="grep x made").wait().exit_code == 1


def test_a_run_has_one_owner(client, model):
    model([[bash("sleep 100")], DONE])
    run = client.start("Go.")
    until(lambda: run.info()["turns"])
    with pytest.raises(InvalidInput, match="one owner"):
        client.find_run(run.id[:6]).resume()
    client.find_run("last").cancel()
    assert (run.outcome().status, run.outcome().calls) == ("cancelled", 1)
    assert "sleep" not in sh(run.sandbox, "ps ax")


def test_memory_is_off_by_default_and_safe_under_concurrent_runs(client, model, cli):
    api = model(
        lambda request: [text("Learned " + request["messages"][0]["content"][0]["text"][-2:])]
    )
    for run in [client.start(f"task {n}.", remember="notes") for n in range(5)]:
        run.wait()
    client.start("task 8.").wait()
    assert "Learned" not in json.dumps(api.requests[-1])
    client.start("task 9.", remember="notes").wait()
    given = json.dumps(api.requests[-1])
    assert all(f"Learned {n}." in given for n in range(5))
    assert time.strftime("%Y-%m-%d") in api.requests[-1]["messages"][0]["content"][0]["text"]
    assert len(json.loads(cli("memory", "notes", "--json").stdout)) == 6
    cli("memory", "notes", "--clear")
    assert cli("memory").stdout == ""


def test_runs_can_be_followed_and_awaited_from_asyncio(client, model):
    model(lambda request: DONE if turn_of(request) else [bash("echo live; sleep .6")])

    async def main():
        first, second = client.start("One."), client.start("Two.")
        return [event["type"] async for event in first], await second

    kinds, outcome = asyncio.run(main())
    assert kinds == [
        *("user", "start", "thinking", "turn", "output", "result"),
        *("thinking", "text", "turn", "end"),
    ]
    assert outcome.status == "done"


def test_a_refused_image_is_shed_without_shrinking_the_window(client, model):
    refusal = HttpError(400, "invalid_request_error", "image dimensions exceed 8000 > 1")
    api = model([[bash("echo marker")], [bash("true")], refusal, Reply([], "max_tokens"), DONE])
    assert client.start("Go.").wait().status == "done"
    opening = json.dumps(api.requests[-1]["messages"])
    assert ("image dimensions" in opening, "echo marker" in opening) == (True, True)
    assert api.requests[-1]["max_tokens"] == api.requests[0]["max_tokens"]


def test_the_check_is_not_held_to_the_timeout_of_the_models_calls(client, model):
    model([DONE])
    assert client.start("Go.", check="sleep 1", timeout=0.2).wait().exit_code == 0


def test_a_successful_call_that_is_repeated_for_ever_ends_the_run_after_a_warning(client, model):
    api = model(lambda _: [bash("ls")])
    run = client.start("Go.")
    outcome = run.wait()
    assert (outcome.status, outcome.turns, len(api.requests)) == ("failed", 8, 8)
    assert [event["type"] for event in run.events()].count("note") == 1


def test_a_run_that_ended_for_its_repeats_can_be_resumed(client, model):
    model([[bash("ls") for _ in range(5)], [bash("ls") for _ in range(4)], DONE])
    run = client.start("Go.")
    assert (run.wait().status, run.resume().wait().status) == ("failed", "done")


@pytest.mark.parametrize("command", ["sleep 0.01; ls", "date +%N", "echo more >>log"])
def test_polling_and_calls_that_get_somewhere_may_be_repeated(client, model, command):
    model(lambda request: DONE if turn_of(request) == 12 else [bash(command)])
    assert client.start("Go.").wait().status == "done"
