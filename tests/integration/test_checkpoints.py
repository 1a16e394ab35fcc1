import concurrent.futures
import os
import resource
import shutil

import pytest

from fumehood.orchestrator import InvalidInput
from tests.support.fleet import until
from tests.support.helpers import sh


def stored(fleet):
    return sum(fleet.objects().values())


def test_a_checkpoint_costs_what_changed(fleet):
    fleet.worker()
    box = fleet.client.sandbox("x")
    sh(box, "mkdir d; head -c 100M /dev/urandom >d/big; for n in {1..5000}; do echo $n >$n; done")
    for command, limit in (
        ("printf xy >>d/big", 1024),
        ("printf xy | dd of=d/big bs=1M seek=50 conv=notrunc", 1024),
        ("touch d/big", 64),
        ("chmod 600 d/big", 64),
        ("mv d e", 64),
        ("mv e/big big; cp big copy", 64),
        ("echo small >1", 16),
    ):
        before, result = stored(fleet), box.call("bash", {"command": command})
        assert 0 < stored(fleet) - before < limit * 1024, command
        if "touch" in command:
            box.park()
    assert result.changes == [["changed", "1"]]
    assert box.call("bash", {"command": "cat big 1 | wc"}).checkpoint == result.checkpoint
    digest = sh(box, "md5sum big copy")
    box.park()
    assert sh(box, "md5sum big copy") == digest


def test_sandboxes_share_an_input_until_the_last_is_removed(fleet, tmp_path):
    fleet.worker(), fleet.worker()
    (project := tmp_path / "project").mkdir()
    for number in range(100):
        (project / str(number)).write_bytes(os.urandom(100_000))
    boxes = [fleet.client.sandbox(f"box-{number}") for number in range(6)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda box: box.copy_in(project), boxes))
    assert stored(fleet) < 10_200_000
    digest = sh(boxes[0], "cat * | md5sum")
    fleet.cli("diff", "box-0")
    for box in boxes[:-1]:
        box.remove()
    fleet.client.gc()
    boxes[-1].park()
    assert sh(boxes[-1], "cat * | md5sum") == digest
    boxes[-1].remove()
    until(lambda: not (fleet.objects() or fleet.leftovers()))


def test_a_temporary_sandbox_does_not_grow_for_ever(fleet):
    fleet.worker()
    with fleet.client.sandbox() as box:
        sh(box, "head -c 2M /dev/urandom >/dev/shm/old; cp /dev/shm/old old")
        digest = sh(box, "md5sum <old; rm old")
        for _ in range(70):
            sh(box, "head -c 2M /dev/urandom >f")
        assert len(box.checkpoints()) == 32
        until(lambda: stored(fleet) < 90 << 20)
        sh(box, "cp /dev/shm/old old")  # its blocks were dropped, though the guest has sent them
        box.park()
        assert sh(box, "md5sum <old").startswith(digest.strip())


def test_rewind_and_fork(client, cli):
    box = client.sandbox("history")
    first = box.call("bash", {"command": "echo 1 >f; export A=1"}).checkpoint
    second = box.call("bash", {"command": "echo 2 >f; touch g; export A=2"}).checkpoint
    assert "echo 2 >f" in cli("rewind", "history").stdout
    assert cli("shell", "history", "--at", first, stdin=b"cat f; rm f").stdout == "1\n"
    cli("rewind", "history", first)
    assert sh(box, "cat f; ls; echo $A; touch h") == "1\nf\n1\n"
    box.rewind(second)
    assert sh(box, "ls") == "f\ng\n"
    with pytest.raises(InvalidInput, match="no checkpoint 99"):
        box.rewind(99)
    cli("rm", "history")


def test_a_failing_store_leaves_the_last_checkpoint_whole(fleet):
    fleet.worker()
    box, away = fleet.client.sandbox("x"), fleet.folder / "away"
    sh(box, "echo 1 >f")
    fleet.store.rename(away)
    assert "store" in sh(box, "echo 2 >f", "unavailable")
    assert "FUMEHOOD_STORE" in sh(box, "cat f", "unavailable")
    shutil.rmtree(fleet.store, ignore_errors=True)
    away.rename(fleet.store)
    assert sh(box, "cat f") == "1\n"


def test_a_full_store_gives_an_error_and_leaves_no_fragment(fleet):
    resource.prlimit(fleet.worker().pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    box = fleet.client.sandbox("x")
    sh(box, "echo 1 >f")
    stored = fleet.objects()
    for size in ("2M", "20M"):
        assert "as they were before" in sh(box, f"head -c {size} /dev/urandom >f", "unavailable")
    assert (fleet.objects(), sh(box, "cat f")) == (stored, "1\n")


def flip_a_bit(pack):
    data = bytearray(pack.read_bytes())
    data[5000] ^= 1
    pack.write_bytes(data)


def test_a_bad_block_costs_one_file_which_is_named(fleet):
    fleet.worker()
    box = fleet.client.sandbox("x")
    sh(box, "head -c 1M /dev/urandom >f; echo kept >z")
    box.park()
    assert "all are sound" in fleet.cli("verify").stdout
    flip_a_bit(next(fleet.store.glob("*/*.pack")))
    assert "x: /workspace/f, in the current checkpoint 1" in fleet.cli("verify", code=1).stdout
    told = sh(box, "ls")
    assert (told[:2], "damaged" in told, "cost /workspace/f." in told) == ("z\n", True, True)


def test_a_bad_block_is_stored_afresh_by_whoever_has_its_bytes(fleet):
    fleet.worker()
    data = os.urandom(1 << 20)
    old, new = fleet.client.sandbox("old"), fleet.client.sandbox("new")
    old.write_bytes("f", data)
    old.park()
    flip_a_bit(next(fleet.store.glob("*/*.pack")))
    new.write_bytes("f", data)
    new.park()
    assert new.read_bytes("f") == old.read_bytes("f") == data
    assert fleet.client.verify()["damaged"] == {}


def test_a_live_sandbox_is_not_parked_onto_a_block_known_to_be_bad(fleet):
    fleet.worker()
    box = fleet.client.sandbox("x")
    box.write_bytes("f", data := os.urandom(1 << 20))
    flip_a_bit(next(fleet.store.glob("*/*.pack")))
    assert fleet.client.verify()["bad_blocks"] == 1
    box.park()
    assert box.read_bytes("f") == data


def test_a_missing_pack_is_never_opened_as_a_partial_workspace(fleet):
    fleet.worker()
    box = fleet.client.sandbox("x")
    sh(box, "head -c 1M /dev/urandom >f")
    box.park()
    next(fleet.store.glob("*/*.pack")).unlink()
    assert "failed while restoring" in sh(box, "ls", "unavailable")
    assert fleet.client.gc()["damaged_sandboxes"] == ["x"]


def test_a_worker_with_another_store_refuses_the_sandbox(fleet, tmp_path):
    right = fleet.worker()
    box = fleet.client.sandbox("x")
    sh(box, "echo 1 >f")
    until(lambda: fleet.ledger.workers()[0]["stores"])
    fleet.worker(env={"FUMEHOOD_STORE": str(tmp_path / "other")})
    for _ in range(3):
        box.park()
        assert sh(box, "cat f") == "1\n"
    fleet.drain(right)
    assert "same FUMEHOOD_STORE" in sh(box, "cat f", "unavailable")


def test_gc_removes_only_garbage_even_beside_running_work(fleet):
    fleet.worker()
    source, busy = fleet.client.sandbox("source"), fleet.client.sandbox("busy")
    sh(source, "echo shared >f; head -c 3M /dev/urandom >only-here")
    copy = fleet.client.sandbox("copy")
    sh(copy, "echo shared >f")  # so it needs one block of that pack
    assert [box["bytes"] > 3 << 20 for box in fleet.client.sandboxes()] == [False, False, True]
    source.remove()
    until(lambda: stored(fleet) < 100_000)  # with no gc

    def write():
        for number in range(200):
            sh(busy, f"echo {number} >>log; echo shared >f{number}")
            if number % 20 == 0:  # what gc finds unneeded is wanted again at once
                with fleet.client.sandbox() as other:
                    sh(other, "seq 5000 >n")

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while not writing.done():
            assert fleet.client.gc()["damaged_sandboxes"] == []
        writing.result()
    assert fleet.json("gc")["kept_bytes"] < 2 << 20
    busy.park(), copy.park()
    assert (sh(busy, "cat log f* | wc -l"), sh(copy, "cat *")) == ("400\n", "shared\n")


def test_a_removed_sandbox_leaves_nothing(fleet):
    fleet.worker()
    with fleet.client.sandbox() as box:
        sh(box, "echo 1 >f")
        assert box.call("think", {"thought": "on the side"}).success
    until(lambda: not (fleet.objects() or fleet.containers() or fleet.leftovers()))
