"""All that a provider charges for counts, for our own loop and for someone else's agent."""

import json

import pytest

from fumehood.orchestrator.api.events import TOKEN_KINDS
from fumehood.orchestrator.model import prices
from fumehood.orchestrator.model.formats.openai_formats import ChatFormat, ResponsesFormat
from fumehood.orchestrator.model.scripted import ScriptedServer
from tests.support.fake_api import DONE, Reply, bash, text

LONG = "word " * 6000
MODEL = "claude-sonnet-4-5"
# These are that model's listed prices, in dollars for a million tokens of input and of output.
ITS_PRICES = "3,15"
# At those prices, the hour's writes cost 6 cents, the other writes 7.5, and the searches 3.
REPORTED = {
    "input_tokens": 0,
    "output_tokens": 2000,
    "cache_creation_input_tokens": 30_000,
    "cache_creation": {"ephemeral_1h_input_tokens": 10_000, "ephemeral_5m_input_tokens": 20_000},
    "server_tool_use": {"web_search_requests": 3, "web_fetch_requests": 5},
}
DOLLARS = 0.03 + 0.06 + 0.075 + 0.03


def with_reported_usage(events):
    events[0]["message"]["usage"] = REPORTED | {"output_tokens": 1, "server_tool_use": None}
    events[-2]["usage"] = {name: REPORTED[name] for name in ("output_tokens", "server_tool_use")}
    return events


@pytest.mark.parametrize("own_prices", [{}, {"FUMEHOOD_PRICES": ITS_PRICES}])
@pytest.mark.parametrize("asker", ["loop", "program"])
def test_searches_and_the_hours_cache_are_paid_for(cli, client, model, asker, own_prices):
    model(lambda _: Reply(DONE, edit=with_reported_usage))
    request = {"model": MODEL, "stream": True, "messages": [{"role": "user", "content": "Go."}]}
    curl = f"curl -s $ANTHROPIC_BASE_URL/v1/messages -d '{json.dumps(request)}'"
    command = {
        "loop": ("run", "--json", "--model", MODEL, "Go."),
        "program": ("agent", "--json", "--", "sh", "-c", curl),
    }
    outcome = json.loads(cli(*command[asker], env=own_prices).stdout)
    assert (outcome["cost"], outcome["tokens"]) == (pytest.approx(DOLLARS), 32_000)
    events = client.find_run(outcome["id"]).events(follow=False)
    assert [list(event["usage"]) for event in events if "usage" in event] == [list(TOKEN_KINDS)]


@pytest.mark.parametrize("block", [text(LONG), bash(LONG)])
def test_the_output_of_a_reply_that_broke_off_is_estimated(client, model, block):
    model([Reply([block], edit=lambda events: events[:-3]), DONE])
    run = client.start("Go.")
    assert run.wait().status == "done"
    [spent] = [event for event in run.events() if event["type"] == "spent"]
    assert 6000 <= spent["usage"]["output_tokens"] <= 11_000


@pytest.mark.parametrize("message", ["Output blocked by content filtering", "prompt is too long"])
def test_a_reply_that_ends_in_a_refusal_is_paid_for(client, model, message):
    error = {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
    model([Reply([text(LONG)], edit=lambda events: [*events[:-3], error]), DONE, DONE])
    run = client.start("Go.")
    run.wait()
    spent = next(event for event in run.events() if event["type"] == "spent")
    assert 6000 <= spent["usage"]["output_tokens"] <= 11_000


@pytest.mark.parametrize("model_name", ["gpt-5", "gpt-5.3-codex"])
def test_openais_searches_are_paid_for_and_its_opened_pages_are_not(model_name):
    actions = ({"type": "search"}, None, {"type": "open_page"}, {"type": "find_in_page"})
    output = [{"type": "web_search_call", "action": action} for action in actions]
    reply = ResponsesFormat().reply_of({"output": output})
    assert prices.cost(model_name, reply.usage, None) == pytest.approx(0.02)


def spent_on(cli, client, path, request, events):
    """The event for a program's one request, whose reply is a stream of `events`."""
    with ScriptedServer(None) as api:
        api.answer = lambda handler, _: handler.stream(events)
        curl = f"curl -s ${{ANTHROPIC_BASE_URL}}{path} -d '{json.dumps(request)}'"
        env = {"FUMEHOOD_PRICES": "0,0", "OPENAI_API_KEY": "k", "ANTHROPIC_API_KEY": "k"}
        env |= {"ANTHROPIC_BASE_URL": api.url, "OPENAI_BASE_URL": f"{api.url}/v1"}
        done = cli("agent", "--json", "--allow", "*", "--", "sh", "-c", curl, env=env)
    journal = client.find_run(json.loads(done.stdout)["id"]).events(follow=False)
    return next(event for event in journal if event["type"] == "spent")


REASONING = {"type": "response.reasoning_text.delta", "delta": LONG}
REASONED = {"type": "response.output_item.done", "item": {"type": "reasoning"}}
ASKING = {"model": "m", "stream": True, "messages": [], "input": "Go."}


@pytest.mark.parametrize(
    ("path", "events"),
    [
        ("/v1/responses", [REASONING]),
        ("/v1/responses", [REASONING, REASONED]),
        ("/v1/responses", [REASONING, {"type": "response.failed", "response": {}}]),
        ("/v1/chat/completions", [{"type": "", "choices": [{"delta": {"reasoning": LONG}}]}]),
    ],
)
def test_all_output_of_a_programs_broken_reply_is_estimated(cli, client, path, events):
    assert 6000 <= spent_on(cli, client, path, ASKING, events)["usage"]["output_tokens"] <= 11_000


def test_a_search_that_no_reply_reports_is_paid_for(cli, client):
    search = {"type": "server_tool_use", "name": "web_search"}
    started = [{"type": "content_block_start", "index": n, "content_block": search} for n in (0, 1)]
    assert spent_on(cli, client, "/v1/messages", ASKING, started)["cost"] == pytest.approx(0.02)
    searching = ASKING | {"web_search_options": {}}
    assert spent_on(cli, client, "/v1/chat/completions", searching, [])["cost"] == 0.01


def test_a_chat_stream_may_have_its_reasoning_twice_or_in_parts():
    deltas = [{"reasoning": "a", "reasoning_content": "a"}, {"reasoning": ["b"]}, {"content": "c"}]
    reply = ChatFormat().reply_of_stream([{"choices": [{"delta": delta}]} for delta in deltas])
    assert (reply.streamed.count("a"), reply.streamed.count("b")) == (1, 1)
    assert reply.content == [text("c")]
