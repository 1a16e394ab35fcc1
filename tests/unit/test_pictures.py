import base64
import random
import struct

import pytest

from fumehood.orchestrator.model import pictures
from fumehood.tools import Result
from fumehood.tools.in_sandbox import image_files


def jpeg(width, padding=0):
    return (
        b"\xff\xd8\xff\xe0\0\4ab\xff\xff\xc2\0\x11\x08"
        + struct.pack(">HH", 5, width)
        + bytes(padding)
    )


WEBP = b"RIFF\0\0\0\0WEBP"
WIDE = [
    jpeg(9000),
    b"GIF89a" + struct.pack("<HH", 3, 9000),
    b"\x89PNG\r\n\x1a\n" + bytes(8) + struct.pack(">II", 9000, 3),
    WEBP + b"VP8X" + bytes(8) + (8999).to_bytes(3, "little") + bytes(3),
    WEBP + b"VP8L" + bytes(5) + struct.pack("<I", 8999 << 14),
    WEBP + b"VP8 " + bytes(10) + struct.pack("<HH", 9000, 3),
]


@pytest.mark.parametrize("data", WIDE)
def test_the_size_is_read_and_no_damage_makes_that_fail(data):
    assert image_files.longest_side(data) == 9000
    rng = random.Random(1)
    for _ in range(500):
        assert (
            image_files.longest_side(data[: rng.randrange(30)] + rng.randbytes(rng.randrange(9)))
            >= 0
        )


def result(data):
    return Result(
        [
            {"type": "text", "text": "x"},
            {"type": "image", "source": {"data": base64.b64encode(data).decode()}},
        ]
    )


@pytest.mark.parametrize(
    ("data", "fit"), [(jpeg(2001), 20), (jpeg(2000), 100), (jpeg(9, 3_000_000), 6)], ids=range(3)
)
def test_an_image_that_would_cost_the_whole_context_is_refused(data, fit):
    messages = []
    while (shown := pictures.enforce_image_limits(result(data), messages)).success:
        messages.append({"content": [{"type": "tool_result", "content": shown.content}]})
    assert (len(messages), "not added" in shown.text) == (fit, True)
