"""Seeded properties of what cuts the service's streams into pieces, and keeps a process's output."""

import base64
import itertools
import random
import subprocess
import sys

import pytest

from fumehood.orchestrator.api.http import frames, wire_errors
from fumehood.orchestrator.service.backend.process_service import printed_lines
from fumehood.sandbox.contract.processes import ProcessNews
from fumehood.tools.result import Failure, InvalidInput, Missing, NameTaken, Overloaded


def cut_anywhere(data, chance):
    places = sorted(chance.randint(0, len(data)) for _ in range(chance.randrange(20)))
    return [data[start:end] for start, end in itertools.pairwise([0, *places, len(data)])]


@pytest.mark.parametrize("seed", range(20))
def test_frames_arrive_whole_however_they_are_cut(seed):
    chance = random.Random(seed)
    sent = [(chance.randrange(8), chance.randbytes(chance.randrange(9))) for _ in range(30)]
    data = b"".join(frames.pack(*frame) for frame in sent)
    assert list(frames.split(cut_anywhere(data, chance))) == sent
    assert list(frames.split(cut_anywhere(data[:-1], chance))) == sent[:-1]


@pytest.mark.parametrize("seed", range(20))
def test_a_processs_lines_arrive_whole_between_its_complaints(seed):
    chance = random.Random(seed)
    lines = [b"x" * chance.randrange(5) for _ in range(30)]
    pieces = cut_anywhere(b"\n".join([*lines, b"unfinished"]), chance)
    answers = [
        ProcessNews(output=[("stderr", "IQ=="), ("stdout", base64.b64encode(piece).decode())])
        for piece in pieces
    ]
    complaints = bytearray()
    assert list(printed_lines(iter(answers), complaints)) == lines
    assert complaints == b"!" * len(pieces)


@pytest.mark.parametrize(
    "error",
    [
        *(kind("why") for kind in (Failure, InvalidInput, Missing, NameTaken, Overloaded)),
        *(Failure("why", "denied"), FileNotFoundError(2, "why"), IsADirectoryError(21, "why")),
    ],
    ids=repr,
)
def test_an_error_crosses_http_unchanged(error):
    crossed = wire_errors.decode(wire_errors.encode(error))
    assert (type(crossed), crossed.args, vars(crossed)) == (type(error), error.args, vars(error))


# The guest reaps every child, so this runs in a process of its own.
FOLLOWERS = """
import base64, random, sys
from fumehood.sandbox.guest import event_loop, places
from fumehood.sandbox.guest.confinement import procs
from fumehood.sandbox.guest.tasks.kept_process import KeptProcess

chance, places.workdir = random.Random(int(sys.argv[1])), "/"
task = {"tag": "", "description": {}, "lifetime": None, "terminal": None, "program": "argv"}
process = KeptProcess(1, task | {"argv": ["seq", "600000"]})
received = {name: bytearray() for name in "ab"}
process.followers.update(a=0, b=0)
while process.followers:
    event_loop.run_once(0.001)
    procs.reap()
    assert process.end_offset - min(process.followers.values()) < 3 << 20
    name = chance.choice(list(process.followers))
    if chance.random() < (0.9 if name == "a" else 0.1):
        news = process.news(process.followers[name], chance.choice([1, 5000, 300_000]))
        assert not news["has_gap"]
        received[name] += b"".join(base64.b64decode(text) for _, text in news["output"])
        process.followers[name] = news["offset"]
        if news["exit_code"] is not None:
            del process.followers[name]
        process.tick()
expected = "".join(f"{n}\\n" for n in range(1, 600_001)).encode()
assert received == {"a": expected, "b": expected}
assert process.news(0, 1)["has_gap"]
"""


@pytest.mark.parametrize("seed", range(3))
def test_a_kept_process_waits_for_its_slowest_follower_and_then_forgets(seed):
    subprocess.run([sys.executable, "-c", FOLLOWERS, str(seed)], check=True, timeout=100)
