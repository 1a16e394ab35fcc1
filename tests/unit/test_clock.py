"""When the clock goes back, Redis takes a dead process's lease to last that much longer."""

import pytest

from fumehood.orchestrator.agents.agent import Agent
from fumehood.orchestrator.service.backend.run_setup import RunOrigin, RunSetup
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Database
from fumehood.sandbox.queue.locks import Locks
from tests.faults.ledger_machine import UNSYNCED
from tests.support.fleet import Fleet

TWO_HOURS = 7_200_000


@pytest.fixture
def bare(tmp_path):
    with Fleet(tmp_path, UNSYNCED) as fleet:
        yield fleet


@pytest.mark.parametrize("look", ["info", "claim", "has_live_owner"])
def test_a_runs_lease_is_cut_back_by_whoever_looks_at_it(bare, look):
    runs = bare.backend.runs
    runs.create(
        "r",
        RunSetup(task="Go.", agent=Agent()),
        RunOrigin("ann"),
        first={"type": "user", "at": 0, "text": "Go."},
    )
    bare.redis.pexpire(keys.OWNER + "r", TWO_HOURS)
    found = getattr(runs, look)("r")
    assert bare.redis.pttl(keys.OWNER + "r") <= 4000
    assert found["owned"] if look == "info" else not found


def test_so_is_a_lock(bare):
    def give_up():
        raise TimeoutError

    bare.redis.set(keys.LOCK + "t", "dead", px=TWO_HOURS)
    with pytest.raises(TimeoutError), Locks(Database(bare.url)).lock("t", give_up):
        pass
    assert 0 < bare.redis.pttl(keys.LOCK + "t") <= 10_000
