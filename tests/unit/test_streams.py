import random

import pytest

from fumehood.sandbox.queue import streams
from fumehood.sandbox.queue.connection import Database
from fumehood.sandbox.queue.streams import Stream, StreamBroken
from tests.faults.ledger_machine import UNSYNCED
from tests.support.fleet import Fleet


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_HEARTBEAT", 0.02)
    with Fleet(tmp_path, UNSYNCED) as fleet:
        yield Database(fleet.url)


@pytest.mark.parametrize("seed", range(3))
def test_messages_arrive_once_and_in_order_whatever_is_lost(db, background, monkeypatch, seed):
    rng, publish = random.Random(seed), Stream._publish

    def unreliable(self, channel, frame):
        for _ in range(rng.choices((0, 1, 2), (1, 8, 1))[0]):
            publish(self, channel, frame)

    def send(stream, messages):
        for message in messages:
            stream.send(message)
        stream.end()

    monkeypatch.setattr(Stream, "_publish", unreliable)
    sizes = (0, 1, 100, 100_000, 400_000)
    down, up = ([rng.randbytes(rng.choice(sizes)) for _ in range(60)] for _ in range(2))
    with Stream(db, "s", "worker") as worker, Stream(db, "s", "caller") as caller:
        senders = [background(send, worker, down), background(send, caller, up)]
        at_worker = background(list, worker)
        assert (list(caller), at_worker.result()) == (down, up)
        for sender in senders:
            sender.result()


def test_a_stream_that_breaks_off_does_not_end_as_if_it_were_whole(db, monkeypatch):
    monkeypatch.setattr(streams, "_SILENCE", 0.3)
    with Stream(db, "s", "worker") as worker:
        with Stream(db, "s", "caller") as caller:
            caller.send(b"half")
        assert worker.receive() == b"half"
        with pytest.raises(StreamBroken, match="hung up"):
            worker.receive()
    with Stream(db, "alone", "worker") as worker, pytest.raises(StreamBroken, match="silent"):
        worker.send(b"anyone?")


def test_a_sender_waits_for_a_reader_that_does_not_read(db):
    def give_up():
        raise TimeoutError

    sent = 0
    with Stream(db, "s", "worker"), Stream(db, "s", "caller", give_up) as caller:  # noqa: SIM117
        with pytest.raises(TimeoutError):
            for sent in range(100):  # noqa: B007
                caller.send(bytes(1 << 20))
    assert sent == 3
