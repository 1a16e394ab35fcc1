"""The Messages API as it really answers, and the other ways to reach it."""

import json

import anthropic
import pytest

from fumehood.orchestrator import Client, InvalidInput
from fumehood.orchestrator.model import prices
from tests.support.fake_api import DONE, KEY, HttpError, Reply, bash, text, turn_of
from tests.support.helpers import state_of


def test_an_empty_answer_is_asked_for_again_and_then_fails(client, model):
    api = model([[], [text(" \n")], DONE, *[[]] * 4])
    assert client.start("Go.").wait().text == "Done."
    assert "was empty" in str(api.requests[1]["messages"][-1])
    outcome = client.start("Go.").wait()
    assert (outcome.exit_code, "coming back empty" in outcome.reason) == (1, True)


def test_the_same_failing_call_brings_a_warning_and_then_the_end_but_polling_goes_on(client, model):
    api = model(lambda _: [bash("false")])
    outcome = client.start("Go.").wait()
    assert (outcome.exit_code, outcome.turns, "same failing call" in outcome.reason) == (1, 8, True)
    assert ["keep making" in str(r["messages"][-1]) for r in api.requests].index(True) == 4
    model(lambda request: DONE if turn_of(request) == 10 else [bash("sleep 0; false")])
    assert client.start("Go.").wait().status == "done"


def test_a_refusal_shows_its_details(client, model):
    details = {"type": "refusal", "category": "cyber", "explanation": "It asks for an exploit."}
    model([Reply([text("I")], "refusal", stop_details=details)])
    run = client.start("Go.")
    assert all(part in run.wait().reason for part in ("cyber", "an exploit.", "--model"))
    assert [e["stop_details"] for e in run.events() if e["type"] == "spent"] == [details]


@pytest.mark.parametrize(
    "error",
    [
        HttpError(429, "rate_limit_error", "Own words", code="enforced_spend_limit_reached"),
        HttpError(500, "api_error", "Own words", {"x-should-retry": "false"}),
        HttpError(403, "permission_error", "Own words"),
        HttpError(404, "not_found_error", "Own words"),
    ],
)
def test_what_cannot_pass_is_not_tried_again_and_keeps_its_words(client, model, error):
    api = model([error])
    reason = client.start("Go.").wait().reason
    assert (len(api.requests), "Own words" in reason, "req_test" in reason) == (1, True, True)
    assert "ANTHROPIC_API_KEY" not in reason


@pytest.mark.parametrize(
    ("message", "window"),
    [
        ("messages.1.content.0: this thinking block is bound to a different conversation", 10**6),
        ("request (38820 tokens) exceeds the available context size (20480 tokens)", 20480),
    ],
)
def test_a_conversation_that_is_refused_goes_on_from_a_summary(client, model, message, window):
    summary = Reply([text("Half a summ")], "max_tokens")
    api = model(
        [[bash("echo found-it")], HttpError(400, "invalid_request_error", message), summary, DONE]
    )
    run = client.start("Go.")
    assert (run.wait().text, state_of(run).window) == ("Done.", window)
    assert api.requests[2]["output_config"] == {"effort": "low"}
    assert "It was cut off" in str(opening := api.requests[3]["messages"])
    assert len(opening) == 1


def test_a_reply_that_is_all_thinking_gets_less_effort_and_advice_that_works(cli, model):
    api = model([*[Reply([], "max_tokens")] * 4, DONE])
    told = cli("run", "--effort", "High", "--max-reply", "500", "Go.", code=1).stderr
    advice = told.partition("`fumehood ")[2].partition("`")[0].split()
    assert cli(*advice).stdout == "Done.\n"
    asked = [
        (r["output_config"]["effort"], r["max_tokens"], len(r["messages"])) for r in api.requests
    ]
    assert asked == [("high", 500, 1), *[("low", 500, 1)] * 3, ("high", 1000, 1)]


def test_thinking_is_shown_where_it_can_be_asked_for(cli, model):
    unknown = HttpError(400, "invalid_request_error", "thinking.display: extra inputs")
    api = model([DONE, DONE, unknown, DONE])
    assert "\nhm\n" in cli("run", "Go.").stderr
    assert "think" not in [tool["name"] for tool in api.requests[0]["tools"]]
    cli("run", "--model", "claude-haiku-4-5", "Go.")
    cli("run", "Go.")
    assert ["thinking" in request for request in api.requests] == [True, False, True, False]


@pytest.mark.parametrize("schema", ['"anyOf": [{}]', '"properties": {"$filter[x]": {}}'])
def test_a_schema_that_the_api_would_refuse_is_refused_by_name(client, tmp_path, schema):
    (tmp_path / "t.py").write_text(
        f'from fumehood.tools import tool\n@tool(input_schema={{"type": "object", {schema}}})\n'
        'def odd(**given):\n    "Odd."'
    )
    with pytest.raises(InvalidInput, match=r"odd: the model API takes no (anyOf|.*filter)"):
        client.sandbox(tools=tmp_path / "t.py")


def test_a_profile_and_a_workload_identity_count_as_a_key(cli, model, monkeypatch, tmp_path):
    api = model(lambda _: DONE)
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    identity = {"FEDERATION_RULE_ID": "rule", "ORGANIZATION_ID": "org", "IDENTITY_TOKEN": "a.b.c"}
    assert (
        cli("run", "Go.", env={f"ANTHROPIC_{k}": v for k, v in identity.items()}).stdout
        == "Done.\n"
    )
    for folder, content in {
        "configs": {"authentication": {"type": "user_oauth"}},
        "credentials": {"type": "oauth_token", "access_token": KEY},
    }.items():
        (tmp_path / "sdk" / folder).mkdir(0o700, parents=True)
        (tmp_path / "sdk" / folder / "default.json").touch(0o600)
        (tmp_path / "sdk" / folder / "default.json").write_text(json.dumps(content))
    env = {"ANTHROPIC_CONFIG_DIR": str(tmp_path / "sdk")}
    assert (cli("run", "Go.", env=env).stdout, len(api.requests)) == ("Done.\n", 2)
    assert "absent" in cli("run", "Go.", env=env | {"ANTHROPIC_PROFILE": "absent"}, code=125).stderr


def test_the_clouds_are_reached_through_the_sdks_own_clients(cli, model, monkeypatch):
    api = model(lambda request: DONE if turn_of(request) else [bash("true")])
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    for env in (
        {"FUMEHOOD_PROVIDER": "Bedrock", "AWS_REGION": "r", "AWS_BEARER_TOKEN_BEDROCK": KEY},
        {"FUMEHOOD_PROVIDER": "foundry", "ANTHROPIC_FOUNDRY_API_KEY": KEY},
    ):
        env[f"ANTHROPIC_{env['FUMEHOOD_PROVIDER'].upper()}_BASE_URL"] = api.url
        assert cli("run", "Go.", env=env).stdout == "Done.\n"
    ready = anthropic.AnthropicVertex(
        region="r", project_id="p", access_token=KEY, base_url=api.url
    )
    with Client(anthropic=ready) as client:
        assert client.start("Go.").wait().text == "Done."
    assert [path.rpartition("/")[2] for path in api.paths[::2]] == [
        *("invoke-with-response-stream", "messages", "claude-sonnet-5-6:streamRawPredict")
    ]
    for request in api.requests:
        assert "cache_control" in request["messages"][-1]["content"][-1].keys() - request.keys()
    assert "region" in cli("run", "Go.", env={"FUMEHOOD_PROVIDER": "vertex"}, code=125).stderr
    with pytest.raises(InvalidInput, match="synchronous"):
        Client(anthropic=anthropic.AsyncAnthropic(api_key=KEY))


@pytest.mark.parametrize(
    "kind",
    [
        *("throttlingException", "serviceUnavailableException", "internalServerException"),
        *("modelStreamErrorException", "modelTimeoutException"),
    ],
)
def test_bedrocks_passing_errors_in_mid_stream_are_tried_again(local, model, kind):
    broken = Reply(DONE, edit=lambda events: [*events[:2], {"type": "exception", "kind": kind}])
    api = model([broken, DONE])
    bedrock = anthropic.AnthropicBedrock(api_key=KEY, aws_region="r", base_url=api.url)
    with Client(anthropic=bedrock) as client:
        assert (client.start("Go.").wait().text, len(api.requests)) == ("Done.", 2)


@pytest.mark.parametrize("resource", [":123456789012:inference-profile/us.", "::foundation-model/"])
def test_a_model_that_is_named_by_its_arn_has_its_price_and_its_window(resource):
    name, usage = "anthropic.claude-sonnet-4-6", {"input_tokens": 1000}
    arn = f"arn:aws:bedrock:us-east-1{resource}{name}"
    assert prices.cost(arn, usage, None) > 0
    assert prices.window(arn) == prices.window(name) > 200_000
