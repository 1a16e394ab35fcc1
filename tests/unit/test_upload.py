"""What an upload offers and sends, and the frames that it makes."""

import collections
import hashlib
import random

import pytest

from fumehood.orchestrator.api import send_upload
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract import compression, filestream, protocol
from fumehood.sandbox.contract.filestream import BLOCK, BLOCK_SIZE, FILE


class Worker:
    """The other end of the stream, with a store that is a dict."""

    def __init__(self, stored):
        self.stored = {hashlib.sha256(block).digest(): block for block in stored}
        self.answers, self.chunks, self.offered = collections.deque(), [], 0

    def send(self, message):
        if message.startswith(protocol.OFFER):
            digests = [message[at : at + 32] for at in range(1, len(message), 32)]
            self.answers.append(bytes(digest not in self.stored for digest in digests))
            self.offered += len(digests)
        else:
            self.chunks.append(message[1:])

    def receive(self):
        return self.answers.popleft()

    def end(self):
        assert not self.answers


def uploaded(blocks, stored):
    """The worker, and the bytes that were sent though it had them. All must have arrived."""
    records = [
        record
        for n, block in enumerate(blocks)
        for record in (
            (filestream.meta(FILE, 0o644, 0, len(block)), b"/workspace/%d" % n, b""),
            (filestream.block_meta(0), b"", block),
        )
    ]
    send_upload.send(worker := Worker(stored), records)
    arrived, in_vain, had = [], 0, set(stored)
    for meta, path, data in filestream.decoded(worker.chunks):
        if meta[0] == BLOCK:
            block = compression.decompress_lz4(data) if data else worker.stored[path]
            in_vain += len(block) * bool(data and block in had)
            path, data = b"", block
        arrived.append((meta, path, data))
    assert arrived == records
    return worker, in_vain


def made(count, start=0):
    return [(b"%8d" % n).ljust(BLOCK_SIZE // 2, b".") for n in range(start, start + count)]


@pytest.mark.parametrize("seed", range(3))
def test_nothing_of_a_stored_input_is_sent_whatever_was_edited_here_and_there(seed):
    blocks, rng = made(400), random.Random(seed)
    assert uploaded(blocks, [b for b in blocks if rng.random() > 0.2 * seed])[1] == 0


def test_a_new_input_is_only_sampled_and_a_stored_part_after_it_is_noticed():
    new, old = made(600), made(300, start=600)
    assert uploaded(new, [])[0].offered < len(new) / 2
    assert 0 < uploaded(new + old, old)[1] <= 20 * MIB
    assert uploaded(new[:120] + old, old)[1] == 0


def test_frames_of_both_forms_stay_readable():
    text = b"fumehood " * 9
    frozen = [
        bytes.fromhex(frame)
        for frame in (
            "510000009f66756d65686f6f642009003050686f6f6420",
            "28b52ffd20518500004866756d65686f6f6420010045b41c01",
        )
    ]
    fresh = [compression.compress_lz4(text), compression.zstd_compressor()(text)]
    assert list(compression.decompress_frames(frozen + fresh)) == [text] * 4


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_frame_is_refused_or_stays_within_a_block(seed):
    rng = random.Random(seed)
    whole = compression.compress_lz4(b"".join(rng.choices([b"one ", b"two\n", b"3"], k=2000)))
    for frame in (b"", whole[:3], whole[:-1], whole + b"x", compression.compress_lz4(bytes(MIB))):
        with pytest.raises(ValueError, match="damaged"):
            compression.decompress_lz4(frame)
    for _ in range(500):
        at = rng.choice((rng.randrange(6), rng.randrange(len(whole))))
        (block,) = compression.decompress_frames([whole[:at] + rng.randbytes(1) + whole[at + 1 :]])
        assert len(block) <= BLOCK_SIZE
