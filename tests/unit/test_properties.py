"""Seeded property tests of the parsers and the state machines."""

import json
import random
import re
import socket
import struct
import threading

import pytest

from fumehood.orchestrator.project.guard import objection
from fumehood.orchestrator.runs.run_state import RunState
from fumehood.sandbox.container.channel import Broken, Channel
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.guest import wire
from fumehood.tools import InvalidInput, Result
from fumehood.tools.text import clip, clip_json, printable, readable

PIECES = [
    "a",
    "é",
    "\n",
    "\r",
    "\x1b",
    "[",
    "]",
    "31m",
    "\x07",
    "\x9b",
    "\0",
    "\ud800",
    "\u202e",
    '"',
    "\\",
]


def test_any_text_becomes_harmless_and_fits():
    rng = random.Random(1)
    for _ in range(3000):
        text = "".join(rng.choices(PIECES, k=rng.randint(0, 150)))
        for clean in (readable(text), printable(text)):
            assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", clean.encode().decode())
        assert "\u202e" not in printable(text)
        assert len(clip(text, limit := rng.randint(60, 150))) <= limit


def test_cut_json_is_valid_and_within_its_limit():
    rng = random.Random(1)

    def value(depth):
        size = rng.choice((0, 3, 30) if depth < 3 else (0, 3))
        if not depth or rng.random() < 0.3:
            return rng.choice((None, 1.5, rng.choice(PIECES) * size * 40))
        items = [value(depth - 1) for _ in range(size)]
        return (
            items if rng.random() < 0.5 else {f"key {n}" * 9: item for n, item in enumerate(items)}
        )

    cuts = 0
    for _ in range(200):
        envelope = {"success": True, "data": value(3), "error": None}
        text = clip_json(envelope, 4000)
        parsed = json.loads(text.encode())
        assert len(text) <= 4000
        assert ("truncated" in parsed) == (len(json.dumps(envelope, ensure_ascii=False)) > 4000)
        cuts += "truncated" in parsed
    assert 20 < cuts < 180


def test_a_policy_is_refused_or_survives_being_stored():
    rng, accepted = random.Random(1), 0
    pieces = [
        "1",
        "64",
        "512",
        "0",
        ".",
        "-",
        "m",
        "G",
        "iB",
        " ",
        ",",
        "a",
        "*",
        "==",
        "[",
        "]",
        ":",
        "e9",
        "nan",
        "\n",
    ]
    for _ in range(10_000):
        key = rng.choice(list(Policy.fields()))
        text = "".join(rng.choices(pieces, k=rng.randint(0, 4)))
        try:
            parsed = Policy.load({key: rng.choice((text, text, [text], True, 1e400, {}))})
        except InvalidInput:
            continue
        accepted += 1
        assert Policy.parse(json.loads(parsed.model_dump_json())) == parsed
    assert accepted > 500


def test_frames_arrive_whole_however_docker_cuts_them():
    rng = random.Random(1)
    frames = [
        (rng.randrange(256), rng.randrange(2**32), rng.randbytes(rng.choice((0, 5, 3000))))
        for _ in range(300)
    ]
    stream, wrapped = (
        b"".join(wire.HEADER.pack(kind, n, len(data)) + data for kind, n, data in frames),
        b"",
    )
    while stream:
        size = rng.choice((1, 8, 5000))
        for fd, data in ((1, stream[:size]), (2, b"noise")):
            wrapped += struct.pack(">BxxxI", fd, len(data)) + data
        stream = stream[size:]
    ours, theirs = socket.socketpair()
    threading.Thread(target=lambda: (theirs.sendall(wrapped), theirs.close())).start()
    received = []
    with ours, pytest.raises(Broken, match="exited"):
        received.extend(Channel(ours, lambda: None).frames())
    assert received == frames


def test_links_that_may_be_exported_never_lead_out(tmp_path):
    rng, made = random.Random(1), 0
    for trial in range(300):
        (root := tmp_path / str(trial) / "root").joinpath("d/d").mkdir(parents=True)
        links = [root / folder / name for folder in ("", "d", "d/d") for name in "ab"]
        for link in links:
            target = "/".join(rng.choices(["..", "..", ".", "a", "b", "d"], k=rng.randint(1, 4)))
            if not objection(str(link.relative_to(root)), target):
                link.symlink_to(target)
                made += 1
        assert all(link.resolve().is_relative_to(root) for link in links if link.exists())
    assert made > 500


@pytest.mark.parametrize("seed", range(30))
def test_any_journal_gives_a_history_that_only_grows_and_answers_every_call(seed):
    rng, state, events = random.Random(seed), RunState(), []

    def write(kind, **fields):
        before = json.dumps(state.messages)[:-1]
        events.append({"type": kind, "at": len(events) + 1, **fields})
        state.apply(events[-1])
        assert kind == "compact" or json.dumps(state.messages).startswith(before)

    write("user", text="Go.")
    write("start", system="", tools=[], checkpoint=0, policy={})
    for step in range(150):
        if rng.random() < 0.15:
            write("end")
            write("resumed", fresh=rng.random() < 0.5)
            write("user", text="More.")
        elif state.open_uses:
            write("result", call=rng.choice(state.open_uses).call, **Result("out").to_json())
        elif rng.random() < 0.1:
            write("compact", text="Summary.", window=1000)
        else:
            calls = [f"{step}-{n}" for n in range(rng.randint(0, 3))]
            uses = [{"type": "tool_use", "id": call, "name": "bash", "input": {}} for call in calls]
            reason = rng.choice(("tool_use", "end_turn", "max_tokens", "pause_turn"))
            write(
                "turn",
                content=uses,
                stop_reason=reason,
                calls=calls,
                usage={},
                cost=0,
                then=rng.choice((None, "On.")),
            )
            assert all(use.runnable == (reason == "tool_use") for use in state.uses)
        for message, answer in zip(state.messages, state.messages[1:], strict=False):
            asked = [block["id"] for block in message["content"] if block["type"] == "tool_use"]
            assert asked == [
                block["tool_use_id"]
                for block in answer["content"]
                if block["type"] == "tool_result"
            ]
    assert vars(RunState(events)) == vars(state)
