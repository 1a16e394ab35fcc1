"""All that a provider charges for counts, for our own loop and for someone else's agent."""

import json

import pytest

from fumehood.orchestrator.api.events import TOKEN_KINDS
from fumehood.orchestrator.model import prices
from fumehood.orchestrator.model.formats.openai_formats import ResponsesFormat
from tests.support.fake_api import DONE, Reply, bash, text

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


@pytest.mark.parametrize("block", [text("word " * 6000), bash("word " * 6000)])
def test_the_output_of_a_reply_that_broke_off_is_estimated(client, model, block):
    model([Reply([block], edit=lambda events: events[:-3]), DONE])
    run = client.start("Go.")
    assert run.wait().status == "done"
    [spent] = [event for event in run.events() if event["type"] == "spent"]
    assert 6000 <= spent["usage"]["output_tokens"] <= 11_000


def test_openais_searches_are_paid_for_and_its_opened_pages_are_not():
    actions = ({"type": "search"}, None, {"type": "open_page"}, {"type": "find_in_page"})
    output = [{"type": "web_search_call", "action": action} for action in actions]
    reply = ResponsesFormat().reply_of({"output": output})
    assert prices.cost("gpt-5", reply.usage, None) == pytest.approx(0.02)


def test_a_stream_of_openais_that_broke_off_keeps_its_unfinished_item():
    whole = {"type": "message", "content": "first"}
    events = [
        {"type": "response.output_text.delta", "delta": "first"},
        {"type": "response.output_item.done", "item": whole},
        *({"type": "response.function_call_arguments.delta", "delta": part} for part in "ab"),
    ]
    reply = ResponsesFormat().reply_of_stream(events)
    assert (reply.content, reply.stop_reason) == ([text("first"), text("ab")], "")
