from fumehood.sandbox.queue import keys
from tests.support.fake_api import DONE, bash, turn_of
from tests.support.fleet import until
from tests.support.helpers import sh

WEEK = 7 * 86400 * 1000


def finished_run(fleet, **options):
    run = fleet.client.start("Write.", **options)
    run.wait()
    return run.id


def age(fleet, name):
    for key, fields in (("run", ("created", "updated")), ("box", ("used",))):
        for field in fields if fleet.redis.exists(f"fumehood:{key}:{name}") else ():
            fleet.redis.hincrby(f"fumehood:{key}:{name}", field, -WEEK)


def test_rm_takes_filters_and_ps_shows_what_each_holds(fleet, model):
    fleet.worker()
    model(lambda request: DONE if turn_of(request) else [bash("head -c 2M /dev/urandom >f")])
    old, new, stopped = finished_run(fleet), finished_run(fleet), finished_run(fleet, max_turns=1)
    for name in ("old", "new"):
        sh(box := fleet.client.sandbox(name), "head -c 3M /dev/urandom >f")
        box.park()
    for name in (old, stopped, "old"):
        age(fleet, name)
    assert all(2 << 20 < run["bytes"] < 2.1 * 2**20 for run in fleet.json("ps"))
    assert " 3" in fleet.cli("ps", "-s").stdout.split("\n")[1].partition("parked")[2][4:]

    assert fleet.json("rm", "--older-than", "6d", "--dry-run") == {"would_remove": [stopped, old]}
    assert fleet.json("rm", "--older-than", "8d") == {"removed": []}
    assert fleet.json("rm", "--older-than", "6d", "--status", "DONE") == {"removed": [old]}
    assert fleet.json("rm", "--status", "stopped", "--status", "failed") == {"removed": [stopped]}
    assert fleet.json("rm", "-s", "--older-than", "6d") == {"removed": ["old"]}
    assert [run["id"] for run in fleet.json("ps")] == [new]
    for wrong in (
        (),
        (new, "--status", "done"),
        ("--older-than", "soon"),
        ("-s", "--status", "done"),
    ):
        fleet.cli("rm", *wrong, code=2)
    until(lambda: sum(fleet.objects().values()) < 8 << 20)


def test_only_an_operator_makes_runs_expire_and_only_those_that_ended(fleet, model):
    plain = fleet.worker()
    model([[bash("echo 1 >f")], DONE])
    ended, queued = finished_run(fleet), fleet.client.submit("Nobody drives this.").id
    sh(fleet.client.sandbox("named"), "true")
    age(fleet, ended)
    fleet.redis.zadd(
        keys.RESTING_QUEUES, {"swept": 0}
    )  # The worker's next round of chores drops it.
    until(lambda: fleet.redis.zscore(keys.RESTING_QUEUES, "swept") is None)
    assert len(fleet.client.runs()) == 2
    fleet.drain(plain)
    fleet.worker("--expire-runs", "2s")
    until(lambda: [run.get("id") for run in fleet.client.runs()] == [queued])
    assert [box["name"] for box in fleet.client.sandboxes()] == ["named"]
    assert not [key for key in fleet.leftovers() if key.endswith(f":{ended}")]
