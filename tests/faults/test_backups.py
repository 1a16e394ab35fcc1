"""Redis goes back to a backup, while the store and the workers go on."""

import shutil
import subprocess

import pytest

from fumehood.orchestrator import Failure
from tests.support.fake_api import DONE, bash, turn_of
from tests.support.fleet import Fleet, until
from tests.support.helpers import sh


@pytest.mark.parametrize("backed_up", ["live", "parked", "under an earlier lease", "empty"])
def test_a_live_sandbox_keeps_its_files(fleet, backed_up):
    fleet.worker(), fleet.worker()
    box = fleet.client.sandbox("x")
    if backed_up != "empty":
        sh(box, "echo 1 >a")
    if backed_up == "parked":
        box.park()
    backup = fleet.back_up_redis()
    if backed_up == "under an earlier lease":
        box.park()
    sh(box, "echo 1 >a; head -c 2M /dev/urandom >b")
    digest = sh(box, "md5sum b")
    fleet.restart_redis(backup)
    assert "restored from a backup" in sh(box, "echo 3 >c; sleep .1") + sh(box, "true")
    box.park()
    fleet.client.gc()
    assert sh(box, "cat a c; md5sum b") == f"1\n3\n{digest}"
    box.remove()
    until(lambda: not (fleet.client.gc()["kept_bytes"] or fleet.leftovers()))


def test_a_sandbox_that_was_parked_since_is_whole_as_of_the_backup(fleet):
    fleet.worker()
    box = fleet.client.sandbox("x")
    sh(box, "echo 1 >a")
    backup = fleet.back_up_redis()  # in which the worker holds it
    sh(box, "echo 2 >a; echo 2 >b")
    box.park()
    fleet.restart_redis(backup)
    assert sh(box, "cat *") == "1\n"


def test_a_call_that_the_backup_has_as_running_does_not_run_twice(fleet, background):
    fleet.worker()
    box = fleet.client.sandbox("x")
    call = background(sh, box, "echo once >>log; sleep 1.5")
    fleet.await_call()
    backup = fleet.back_up_redis()
    call.result()
    fleet.restart_redis(backup)
    assert box.read_bytes("log") == b"once\n"


def test_blocks_that_were_freed_or_moved_since_are_not_taken_on_trust(fleet, tmp_path):
    fleet.worker()
    (tmp_path / "f").write_text("shared\n" * 1000)
    first, second = fleet.client.sandbox("first"), fleet.client.sandbox("second")
    first.copy_in(tmp_path / "f")
    first.park()
    backup = fleet.back_up_redis()
    first.remove()
    until(lambda: not fleet.objects())
    fleet.restart_redis(backup)
    second.copy_in(tmp_path / "f")
    second.park()
    assert sh(second, "wc -l <f") == "1000\n"


def test_a_call_of_the_backup_is_answered_even_if_another_ran_through_the_restore(
    fleet, background
):
    fleet.worker()
    box = fleet.client.sandbox("x")
    first = background(sh, box, "sleep 1")
    fleet.await_call()
    backup = fleet.back_up_redis()
    first.result()
    second = background(box.call, "bash", {"command": "sleep 2"})
    fleet.await_call()
    fleet.restart_redis(backup)
    second.result()
    until(lambda: not fleet.ledger.is_busy("x"))


def test_a_fleet_is_restored_elsewhere_as_the_manual_says(fleet, model, tmp_path):
    model([[bash("echo kept >f")], DONE])
    fleet.worker("--store-history", "1s")
    run = fleet.client.start("Go.")
    assert run.wait().status == "done"
    events = list(run.events(follow=False))
    until(lambda: not fleet.redis.keys("fumehood:journal:*"))
    (new := tmp_path / "new").mkdir()
    fleet.redis.config_set("repl-diskless-sync-delay", 0)
    dump = ["redis-cli", "-p", str(fleet.port), "-a", fleet.password, "--rdb", new / "dump.rdb"]
    subprocess.run(dump, check=True, capture_output=True)
    shutil.copytree(fleet.store, new / "store")
    with Fleet(new, ["--appendonly", "no"]) as restored:
        restored.redis.config_set("appendonly", "yes")
        restored.worker()
        assert "all are sound" in restored.cli("verify").stdout
        again = restored.client.find_run(run.id)
        assert list(again.events(follow=False)) == events
        assert again.sandbox.read_bytes("f") == b"kept\n"


def test_workers_and_orchestrators_are_replaced_one_by_one_with_no_failed_call(fleet, model):
    api = model(
        lambda request: (
            DONE if (n := turn_of(request)) == 25 else [bash(f"echo {n} >>log; sleep .2")]
        )
    )
    old = [fleet.worker(), fleet.worker(), fleet.orchestrator(api)]
    runs = [fleet.client.submit("Go.") for _ in range(4)]
    until(lambda: all(run.info()["calls"] for run in runs))
    for process, start_new in zip(
        old, [fleet.worker, fleet.worker, lambda: fleet.orchestrator(api)], strict=True
    ):
        start_new()
        fleet.drain(process)
    for run in runs:
        assert run.wait().status == "done"
        assert all(e["success"] for e in run.events(follow=False) if e["type"] == "result")
        assert run.sandbox.read_bytes("log").split() == [b"%d" % n for n in range(25)]


def test_nothing_is_deleted_from_the_store_during_a_backup(fleet):
    fleet.worker()
    boxes = [fleet.client.sandbox(name) for name in "xy"]
    digests = [sh(box, "head -c 2M /dev/urandom >a; md5sum a") for box in boxes]
    boxes[0].park()
    fleet.redis.set("fumehood:backing-up", 1, ex=86400)
    backup = fleet.back_up_redis()
    objects = set(fleet.objects())
    boxes[0].remove()
    with pytest.raises(Failure, match="during a backup"):
        fleet.client.gc()
    # The worker has had its chance to empty the trash once it has deleted what expires later.
    for name in ("first", "second"):
        fleet.client.sandbox(name, ttl=1)
        until(lambda name=name: not fleet.redis.sismember("fumehood:boxes", name))
    assert objects <= set(fleet.objects())
    fleet.restart_redis(backup)
    assert sh(fleet.client.sandbox("x"), "md5sum a") == digests[0]
    fleet.redis.delete("fumehood:backing-up")
    fleet.client.remove(["x", "y"])
    until(lambda: not fleet.objects())
