"""When the clock goes back, Redis takes a dead process's lease to last that much longer."""

import pytest

from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.catalog import Catalog
from fumehood.sandbox.queue.connection import Connection
from tests.faults.ledger_machine import UNSYNCED
from tests.support.fleet import Fleet

TWO_HOURS = 7_200_000


@pytest.fixture
def bare(tmp_path):
    with Fleet(tmp_path, UNSYNCED) as fleet:
        yield fleet


@pytest.mark.parametrize("look", ["info", "claim", "has_live_owner"])
def test_a_runs_lease_is_cut_back_by_whoever_looks_at_it(bare, look):
    runs = bare.client.backend.runs
    runs.create("r", {"task": "Go."}, first={"type": "user", "at": 0, "text": "Go."})
    bare.redis.pexpire(keys.OWNER + "r", TWO_HOURS)
    found = getattr(runs, look)("r")
    assert bare.redis.pttl(keys.OWNER + "r") <= 4000
    assert found["owned"] if look == "info" else not found


def test_so_is_a_turn(bare):
    def give_up():
        raise TimeoutError

    bare.redis.set(keys.TURN + "t", "dead", px=TWO_HOURS)
    with pytest.raises(TimeoutError), Catalog(Connection(bare.url)).turn("t", give_up):
        pass
    assert 0 < bare.redis.pttl(keys.TURN + "t") <= 10_000
