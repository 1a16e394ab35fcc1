"""Any program that takes a base URL: what it may ask, and what its run then records."""

import json
import os
import signal
import threading

import pytest

from tests.support.agent_model import ANTHROPIC_KEY, OPENAI_KEY, AgentModel
from tests.support.fleet import FUMEHOOD, until

# This agent speaks the API that its first argument names, and streams if its second is "stream".
SMALL_AGENT = r"""
import json, os, subprocess, sys, time, urllib.request
api, stream = sys.argv[1], sys.argv[2] == "stream"
history = [{"role": "user", "content": sys.stdin.read()}]
def ask(url, **body):
    request = urllib.request.Request(url, json.dumps({"model": "claude-sonnet-5-6", "stream": stream, **body}).encode())
    for _ in range(100):
        try:
            text = urllib.request.urlopen(request).read().decode()
            return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")] if stream else json.loads(text)
        except OSError as error:
            if hasattr(error, "code"):
                sys.exit(error.read().decode())
            time.sleep(0.2)
def run(command):
    return subprocess.getoutput(command)
while True:
    if api == "chat":
        reply = ask(os.environ["OPENAI_BASE_URL"] + "/chat/completions", messages=history, tools=[{"type": "function", "function": {"name": "shell"}}])
        message = reply[0]["choices"][0]["delta"] if stream else reply["choices"][0]["message"]
        calls = message.get("tool_calls", [])
        history += [message, *({"role": "tool", "tool_call_id": c["id"], "content": run(json.loads(c["function"]["arguments"])["command"])} for c in calls)]
    elif api == "responses":
        reply = ask(os.environ["OPENAI_BASE_URL"] + "/responses", input=history, tools=[{"type": "function", "name": "exec_command"}])
        items = (reply[-1]["response"] if stream else reply)["output"]
        calls = items[1:]
        history += [*items, *({"type": "function_call_output", "call_id": c["call_id"], "output": run(json.loads(c["arguments"])["cmd"])} for c in calls)]
    else:
        blocks = ask(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", messages=history, tools=[{"name": "Bash"}])["content"]
        calls = blocks[1:]
        history += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": c["id"], "content": run(c["input"]["command"])} for c in calls]}]
    if not calls:
        print("all done")
        break
"""


def small_agent(api="messages", stream="whole"):
    return "--", "python3", "-c", SMALL_AGENT, api, stream


@pytest.fixture
def api():
    with AgentModel() as model:
        yield model


@pytest.mark.parametrize(
    "speaks",
    [("messages", "whole"), *((a, s) for a in ("chat", "responses") for s in ("whole", "stream"))],
)
def test_every_api_gives_the_same_journal(cli, client, api, speaks):
    flags = ("-p", "$ echo 1 | tee a\n$ rm a", "--json", "--model-option", "temperature=0.5")
    outcome = json.loads(cli("agent", *flags, *small_agent(*speaks), env=api.env).stdout)
    assert [outcome[key] for key in ("text", "turns", "calls", "tokens")] == ["all done", 3, 2, 330]
    assert {request["temperature"] for request in api.requests} == {0.5}
    run = client.find_run(outcome["id"])
    results = [event for event in run.events(follow=False) if event["type"] == "result"]
    assert [event["changes"] for event in results] == [[["added", "a"]], [["deleted", "a"]]]
    assert results[0]["content"] == "1"
    with run.sandbox.fork(run.details(turn=1).checkpoint) as copy:
        assert copy.read_bytes("a") == b"1\n"


def test_a_budget_stops_the_program_and_its_work_is_still_graded(cli, api):
    flags = ("-p", "$ touch a\n$ touch b\n$ touch c", "--max-turns", 2, "--json")
    done = cli("agent", *flags, "--check", "test -e b -a ! -e c", *small_agent(), env=api.env)
    outcome = json.loads(done.stdout)
    assert (outcome["status"], outcome["score"], len(api.requests)) == ("stopped", 1, 2)


def post(path, body):
    return f"curl -sw ' %{{http_code}}\\n' $ANTHROPIC_BASE_URL{path} -d '{json.dumps(body)}'"


def test_only_requests_for_replies_pass_and_none_that_reach_further(cli, api):
    hello = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "input": "hi"}

    def showing(block):
        return hello | {"messages": [{"role": "user", "content": [block]}]}

    search = hello | {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    refused = [
        post("/v1/messages", search),
        post("/v1/messages/count_tokens", search),
        post("/v1/messages", hello | {"tools": [{"type": "code_execution_20250825"}]}),
        post("/v1/messages", hello | {"mcp_servers": [{"name": "x"}]}),
        post(
            "/v1/messages",
            showing(
                {"type": "image", "source": {"type": "url", "url": "https://example.com/secret"}}
            ),
        ),
        post(
            "/v1/messages",
            showing({"type": "document", "source": {"type": "file", "file_id": "file_1"}}),
        ),
        post(
            "/v1/responses", hello | {"tools": [{"type": "namespace", "tools": [{"type": "mcp"}]}]}
        ),
        post(
            "/v1/responses",
            hello | {"input": [{"type": "additional_tools", "tools": [{"type": "web_search"}]}]},
        ),
        post("/v1/responses", hello | {"background": True}),
        post("/v1/chat/completions", hello | {"web_search_options": {}}),
        post("/v1/messages", [1]),
        post("/v1/messages", {"model": "m", "messages": [7]}),
    ]
    elsewhere = [
        post(path, hello)
        for path in ("/v1/files", "/v1/messages/batches", "/v1/organizations/api_keys")
    ]
    lines = cli(
        "agent", "--", "sh", "-c", "\n".join(refused + elsewhere), env=api.env
    ).stdout.splitlines()
    assert [line.split()[-1] for line in lines] == ["400"] * len(refused) + ["404"] * len(elsewhere)
    assert ("--allow '*'" in lines[0], api.requests) == (True, [])
    with_account = (
        post("/v1/messages", hello) + " -H 'anthropic-workspace-id: w' -H 'anthropic-beta: b'"
    )
    cli("agent", "--", "sh", "-c", with_account, env=api.env)
    sent = {name.lower(): value for name, value in api.headers[0].items()}
    assert (sent["anthropic-beta"], "anthropic-workspace-id" in sent) == ("b", False)


def test_a_key_that_an_error_quotes_stays_outside(cli, api):
    api.before_reply = lambda request: 500
    for speaks in ("messages", "chat"):
        done = cli("agent", "-p", "hi", *small_agent(speaks), env=api.env, code=125)
        assert ("you sent [the key]" in done.stderr, "HTTP 500" in done.stderr) == (True, True)
        assert ANTHROPIC_KEY not in done.stderr and OPENAI_KEY not in done.stderr


def test_a_wrong_or_missing_key_is_named(cli, api):
    wrong = api.env | {"OPENAI_API_KEY": "wrong"}
    assert (
        "Check OPENAI_API_KEY"
        in cli("agent", "-p", "hi", *small_agent("chat"), env=wrong, code=125).stderr
    )
    assert "Set OPENAI_API_KEY" in cli("agent", "codex", "hi", code=125).stderr
    assert "give a prompt" in cli("agent", "claude", env=api.env, code=2).stderr
    refusal = cli("run", "hi", "--agent", "claude", "--approve", "bash", env=api.env, code=2).stderr
    assert "--approve is for fumehood's own loop" in refusal


def test_under_a_cap_a_model_without_a_price_is_refused(cli, api):
    asking = post("/v1/messages", {"model": "unknown", "messages": []})
    assert (
        "is not known"
        in cli("agent", "--max-cost", 1, "--", "sh", "-c", asking, env=api.env).stdout
    )
    assert api.requests == []


def test_the_program_outlives_the_process_that_drives_it(shared_fleet, api):
    task = "$ echo $PPID >>pids\n$ while [ ! -e go ]; do sleep 0.1; done\n$ echo $PPID >>pids"
    first = shared_fleet.spawn(
        [FUMEHOOD, "agent", "--id", "long", "-p", task, *small_agent()], api.env
    )
    until(
        lambda: len(api.requests) == 2 and shared_fleet.client.find_run("long").info()["turns"] == 2
    )
    os.kill(first.pid, signal.SIGKILL)
    box = shared_fleet.client.find_sandbox("long")
    box.write_bytes("go", b"")
    assert shared_fleet.json("resume", "long", env=api.env)["turns"] == 4
    one, other = box.read_bytes("pids").split()
    assert (one, len(api.requests)) == (other, 4)


def test_an_agent_of_ones_own_needs_only_a_table(cli, api, tmp_path):
    (tmp_path / "mine.toml").write_text(
        "[program]\ntitle = 'Mine'\ninstall = [\"echo 'cat; echo $FUMEHOOD_MODEL $*' >/usr/bin/mine; chmod +x /usr/bin/mine\"]\n"
        "start = 'exec mine \"$@\"'\n"
    )
    (tmp_path / "project").mkdir()
    (tmp_path / "project/mine").write_text("seen")
    flags = (
        "--in",
        "project",
        "--setup",
        "cp mine copy",
        "--model",
        "m",
        "--check",
        "grep seen copy",
    )
    for is_cached in (False, True):
        done = cli("agent", "mine.toml", "hi ", *flags, "--", "-x", env=api.env)
        assert (done.stdout, done.stderr.count("is cached")) == ("hi m -x\n", 2 * is_cached)


@pytest.mark.parametrize(
    ("status", "message", "exit_code"),
    [
        (200, "Overloaded", 125),
        (200, "prompt is too long", 1),
        (200, "timeout_error: the request took too long", 125),
        (400, "prompt is too long", 1),
        (400, "Your credit balance is too low", 125),
    ],
)
@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
def test_an_outage_is_told_from_a_conversation_that_is_too_long(
    cli, api, path, status, message, exit_code
):
    error = {"error": {"message": message}}
    failed = {"type": "response.failed", "response": error | {"id": "resp_1"}}
    event = {"type": "error"} | error if path == "/v1/messages" else failed
    api.answer = lambda handler, _: (
        handler.stream([event]) if status == 200 else api.send(handler, status, error)
    )
    asking = post(path, {"model": "m", "stream": True, "messages": [], "input": "hi"})
    done = cli("agent", "--", "sh", "-c", f"{asking}; exit 1", env=api.env, code=exit_code)
    assert "Its last request to the model failed" in done.stderr


@pytest.mark.parametrize(
    ("first_events", "patience", "is_outage"),
    [(None, 15, True), ([{"type": "ping"}], 15, True), (None, 1, False)],
)
def test_an_api_that_falls_silent_is_an_outage(cli, api, first_events, patience, is_outage):
    is_over = threading.Event()

    def answer(handler, _):
        if first_events:
            handler.stream(first_events)
            handler.wfile.flush()
        is_over.wait(60)

    api.answer = answer
    asking = post("/v1/messages", {"model": "m", "stream": True, "messages": []})
    program = ("sh", "-c", f"{asking} --max-time {patience}")
    done = cli("agent", "--", *program, env=api.env, code=125 if is_outage else 1)
    is_over.set()
    assert ("the API was silent" in done.stderr) == is_outage


def test_a_batch_notices_another_program_of_the_same_title(cli, api, tmp_path):
    (tmp_path / "t.jsonl").write_text('{"task": "Go."}')
    for start, code in (("true", 0), ("true --other", 2)):
        (tmp_path / "mine.toml").write_text(f"[program]\ntitle = 'Mine'\nstart = '{start}'\n")
        flags = ("--agent", "mine.toml", "--out", "out")
        done = cli("batch", "t.jsonl", *flags, env=api.env, code=code)
    assert "program was" in done.stderr


def test_a_program_starts_anew_once_its_first_message_is_undone(cli, client, api, tmp_path):
    asking = post(
        "/v1/messages",
        {"model": "m", "messages": [{"role": "user", "content": "hi"}], "tools": [{"name": "x"}]},
    )
    start = json.dumps(f"{asking} >/dev/null; echo started")
    (tmp_path / "mine.toml").write_text(
        f"[program]\ntitle = 'Mine'\nstart = {start}\nresume = 'echo resumed'\n"
    )
    cli("agent", "mine.toml", "One.", "--id", "undone", env=api.env)
    assert cli("continue", "undone", "Two.", env=api.env).stdout == "resumed\n"
    client.find_run("undone").undo()
    client.find_run("undone").undo()
    assert cli("continue", "undone", "Three.", env=api.env).stdout == "started\n"
