import itertools
import json
import random

import pytest

from fumehood.orchestrator.evals import scores
from fumehood.orchestrator.model import request_guard
from fumehood.orchestrator.model.formats.anthropic_messages import MessagesFormat
from fumehood.orchestrator.model.scripted import stream_events, text, use
from fumehood.tools.result import InvalidInput


def test_pass_at_k_is_the_share_of_draws_with_a_pass():
    for samples in range(1, 8):
        for passed, k in itertools.product(range(samples + 1), range(1, samples + 1)):
            draws = list(itertools.combinations([n < passed for n in range(samples)], k))
            assert scores.pass_at(k, samples, passed) == pytest.approx(
                sum(map(any, draws)) / len(draws)
            )


def test_the_interval_covers_the_true_mean():
    chance = random.Random(1)
    covered = 0
    for _ in range(400):
        true_mean = chance.random()
        found = scores.estimate([float(chance.random() < true_mean) for _ in range(20)])
        covered += found["low"] <= true_mean <= found["high"]
    assert 370 <= covered < 400


@pytest.mark.parametrize("seed", range(20))
def test_a_stream_adds_up_to_its_blocks_however_it_is_cut(seed):
    chance = random.Random(seed)
    blocks = [chance.choice([text("é\n" * n), use("Bash", command='"' * n)]) for n in range(1, 6)]
    events = []
    for event in stream_events({"model": "m"}, blocks):
        field = next(
            (name for name in ("text", "partial_json") if name in event.get("delta", ())), None
        )
        if not field:
            events.append(event)
            continue
        whole = event["delta"][field]
        cut = chance.randrange(len(whole))
        events += [
            event | {"delta": event["delta"] | {field: part}} for part in (whole[:cut], whole[cut:])
        ]
    assert MessagesFormat().reply_of_stream(json.loads(json.dumps(events))).content == blocks


@pytest.mark.parametrize("seed", range(20))
def test_a_web_tool_is_found_at_any_depth_and_allowed_only_with_the_web(seed):
    chance = random.Random(seed)
    request = {
        "tools": [{"name": "own", "input_schema": {"url": "x"}}, {"type": "web_fetch_20250910"}]
    }
    for _ in range(chance.randrange(6)):
        request = {
            chance.choice(["input", "messages", "content"]): chance.choice([request, [1, request]])
        }
    request_guard.check(request, may_reach_web=True)
    with pytest.raises(InvalidInput, match="web_fetch"):
        request_guard.check(request, may_reach_web=False)
