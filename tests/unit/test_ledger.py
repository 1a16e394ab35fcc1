"""The ledger on real Redis, with no container."""

import datetime
import random

import pytest

from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.protocol import Call, Survey
from fumehood.sandbox.queue import fitness, keys
from fumehood.sandbox.queue.connection import Database
from fumehood.sandbox.queue.scripts import Script
from fumehood.tools import Result
from tests.faults.ledger_machine import UNSYNCED, Machine
from tests.support.fleet import Fleet


@pytest.fixture
def bare(tmp_path):
    with Fleet(tmp_path, UNSYNCED) as fleet:
        yield fleet


@pytest.mark.parametrize("seed", [1, 2])
def test_no_call_gets_two_results_and_no_stale_owner_a_commit(bare, seed):
    seen = Machine(bare, seed).run(2500)
    kinds = ("commits", "stale commits", "cancels", "lapses", "repeats", "second attempts")
    assert min(seen[kind] for kind in kinds) >= 5, seen


def test_rqs_timestamps_are_right_on_any_day(bare, tmp_path):
    (probe := tmp_path / "probe.lua").write_text(
        "function ops.at(a) return rq.timestamp(a.ms) end\n"
    )
    script = Script(Database(bare.url), "rq.lua", probe)
    rng = random.Random(1)
    days = [(2000, 2, 29), (2024, 2, 29), (2100, 3, 1), (2026, 12, 31), (2027, 1, 1)]
    edges = [int(datetime.datetime(*day, tzinfo=datetime.UTC).timestamp() * 1000) for day in days]
    for ms in [*edges, *(e - 1 for e in edges), *(rng.randrange(5 * 10**12) for _ in range(500))]:
        moment = datetime.datetime(1970, 1, 1) + datetime.timedelta(milliseconds=ms)
        assert script("at", ms=ms).decode() == f"{moment:%Y-%m-%dT%H:%M:%S.%fZ}"


def test_rq_keeps_a_bounded_number_of_ended_jobs_for_a_bounded_time(bare):
    bare.ledger.create("x", kind="named", policy=Policy(), creator="ann")
    for number in range(120):
        bare.ledger.submit("x", [call := Call(Survey(label="hunter2"))])
        result = Result.failed("denied", "hunter2") if number % 2 else Result("hunter2")
        bare.ledger.answer(call.id, result=result, force=True)
    jobs = bare.redis.keys(keys.RQ_JOB + "*")
    assert len(jobs) == len(bare.redis.keys(keys.RQ_RESULTS + "*")) == 100
    assert all(0 < bare.redis.ttl(job) <= 3600 for job in jobs)
    assert "hunter2" not in str([bare.redis.hgetall(job) for job in jobs])
    bare.redis.zadd(keys.RESTING_QUEUES, {"fumehood:x": 0})  # an hour later
    bare.ledger.sweep()
    assert bare.redis.smembers(keys.RQ_QUEUES) == {b"rq:queue:fumehood-open"}


@pytest.mark.parametrize(
    ("command", "named", "can_be_accepted"),
    [
        ("CONFIG SET appendonly no", "`appendonly no`", True),
        ("CONFIG SET appendfsync everysec", "`appendfsync everysec`", True),
        ("CONFIG SET no-appendfsync-on-rewrite yes", "`no-appendfsync-on-rewrite yes`", True),
        ("ACL SETUSER default -config", "does not reveal", True),
        ("CONFIG SET maxmemory-policy allkeys-lru", "`maxmemory-policy allkeys-lru`", False),
        ("CONFIG SET maxmemory-policy volatile-ttl", "`maxmemory-policy volatile-ttl`", False),
        ("ACL SETUSER default -blmove", "BLMOVE", False),
        ("ACL SETUSER default -xadd", "XADD", False),
        ("ACL SETUSER default resetchannels", "PUBLISH", False),
        ("ACL SETUSER default resetkeys ~fumehood:*", "BLMOVE", False),
    ],
)
def test_a_redis_that_cannot_keep_the_promises_is_named(tmp_path, command, named, can_be_accepted):
    with Fleet(tmp_path) as fleet:
        db, before = Database(fleet.url), fleet.redis.keys()
        assert (fitness.examine(db), fleet.redis.keys()) == (("", ""), before)
        fleet.redis.execute_command(*command.split())
        found = fitness.examine(db)
    assert named in found.problem(accept_data_loss=False)
    assert (found.problem(accept_data_loss=True) == "") == can_be_accepted
