import random
import re

import pytest

from fumehood.orchestrator.cli.render.sequences import EscapeSequenceFilter

BEYOND_THE_SCREEN = [
    *("\x1b]52;c;aGk=\a", "\x1b]0;title\x1b\\", "\x1b]1337;File=:aGk=\a", "\x1bP$qm\x1b\\"),
    *("\x1bPtmux;\x1b\\", "\x1b_Gf=1;aGk=\x1b\\", "\x1bktitle\x1b\\", "\x1b[21t", "\x1b[8;1;1t"),
    *("\x1b[5i", "\x1b[3J", "\x1bc", "\x05", "\x9b", "\x9d", "\x1b[?3h", "\x1b[>1u", "\x1bZ"),
]
DRAWING = [
    *(
        "é保存🙂",
        "text\r\n\t\b",
        "\x1b[1;31m",
        "\x1b[38:2::1:2:3m",
        "\x1b[5;7H",
        "\x1b[2J",
        "\x1b[K",
    ),
    *("\x1b[?1049h", "\x1b[?25l", "\x1b[2;9r", "\x1b(0", "\x1b7", "\x1b[6n"),
]


def in_pieces(chance, text):
    sieve, data, shown = EscapeSequenceFilter(), text.encode(), ""
    while data:
        size = chance.randint(1, 9)
        shown, data = shown + sieve.feed(data[:size]), data[size:]
    return shown


@pytest.mark.parametrize("seed", range(5))
def test_drawing_passes_and_nothing_else_wherever_it_is_cut(seed):
    chance = random.Random(seed)
    parts = chance.choices(BEYOND_THE_SCREEN + DRAWING, k=2000)
    assert in_pieces(chance, "".join(parts)) == "".join(p for p in parts if p in DRAWING)


@pytest.mark.parametrize("seed", range(5))
def test_what_is_dropped_never_joins_the_rest_into_a_sequence(seed):
    chance = random.Random(seed)
    shown = in_pieces(
        chance, "".join(chance.choices("\x1b\x1b\x1b[[]P?;352Jtmh\\\a\n\0 ", k=20_000))
    )
    assert not re.search(r"\x1b(?![\[78DEHM=>()])|\x1b\[[0-9;]*t|\x1b\[3J", shown)
    assert EscapeSequenceFilter().feed(shown.encode()) == shown


def test_the_modes_that_were_changed_are_put_back():
    sieve = EscapeSequenceFilter()
    sieve.feed(b"\x1b[?1000;1049h\x1b[?25l\x1b[?2004h\x1b[?2004l")
    assert sorted(re.findall(r"\?\d+[hl]", sieve.reset())) == ["?1000l", "?1049l", "?25h"]
