import concurrent.futures
import random
import resource
import shutil

import pytest

from fumehood.orchestrator import InvalidInput
from fumehood.sandbox.checkpoints.chain import MAX_CHAIN
from tests.support.fleet import until
from tests.support.helpers import sh

SNAPSHOT = r"""cd /; find workspace tmp home/sandbox -printf '%p %y %m %T@ %l' \( -type f -printf ' %s %n' -o -true \) -printf '\n' | LC_ALL=C sort
find workspace tmp home/sandbox -type f -size -9999k -readable -exec md5sum {} + | LC_ALL=C sort"""


def snapshot(box):
    return box.exec(["bash", "-c", SNAPSHOT]).stdout


def test_a_parked_sandbox_comes_back_whole(box):
    sh(
        box,
        r"""mkdir -p empty a/b ~/.cache; echo x >a/b/f; ln a/b/f hard; ln -s /nowhere dangling; mkfifo pipe
        touch $'new\nline' $'\xff\xfe' -- -dash ~/home /tmp/tmp ~/.cache/lost; chmod 4711 hard; chmod 500 a/b
        truncate -s 1T sparse; echo end >>sparse; mkdir locked; echo secret >locked/f; chmod 0 locked/f locked
        touch gone; cd a; export V=$'two\nlines'; unset PAGER; f() { echo fn; }; umask 027""",
    )
    sh(box, "rm ../gone; rm -r ~/.cache; head -c 9M /dev/urandom >large")
    before = snapshot(box)
    box.park()
    assert snapshot(box) == before
    assert (
        sh(box, 'echo "$PWD $V ${PAGER-unset}"; f; umask')
        == "/workspace/a two\nlines unset\nfn\n0027\n"
    )
    assert (
        sh(box, "cd ..; du -k sparse; tail -c4 sparse; chmod 700 locked locked/f; cat locked/f")
        == "4\tsparse\nend\nsecret\n"
    )


@pytest.mark.parametrize("seed", [1, 2])
def test_random_changes_survive_restores_and_merges(box, seed):
    rng = random.Random(seed)

    def path():
        return "/".join(rng.choices("abc", k=rng.randint(1, 3)))

    def step():
        a, b = path(), path()
        return rng.choice(
            [
                f"mkdir -p {a}",
                f"mkdir -p {a}",
                f"echo {rng.random()} >{a}",
                f"echo more >>{a}",
                f"rm -rf {a}",
                f"mv -T {a} {b}",
                f"ln -T {a} {b}",
                f"ln -sT nowhere/x {b}",
                f"chmod {rng.choice((700, 755))} {a}",
                f"cp -aT {a} {b}",
                f"cat {a}",
            ]
        )

    for number in range(1, 161):
        sh(box, f"{{ {step()}; {step()}; {step()}; }} &>/dev/null; echo {number} >counter")
        if number % 40 == 0:
            before = snapshot(box)
            box.park()
            assert snapshot(box) == before
            assert len(box.checkpoints()) <= MAX_CHAIN


def test_writes_that_leave_the_times_alone_are_caught(box):
    sh(box, "echo aaaa >once; echo aaaa >held; echo aaaa >faked; sleep .1")
    mapper = "import mmap, os, sys, time; f = open(sys.argv[1], 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0]\n"
    sh(box, f"python3 -c \"{mapper}m[:4] = b'bbbb'\" once")
    held = "m[0] = 98; open('/dev/shm/up', 'w')\nwhile not os.path.exists('/dev/shm/go'): time.sleep(.01)\nm[:4] = b'cccc'"
    sh(
        box,
        f'python3 -c "{mapper}{held}" held & until [ -e /dev/shm/up ]; do sleep .01; done; sleep .1',
    )
    sh(box, "sleep .1")
    sh(
        box,
        "touch /dev/shm/go; wait $!; cp -p faked /dev/shm/r; echo dddd >faked; touch -r /dev/shm/r faked",
    )
    with box.fork() as copy:
        assert sh(copy, "cat once held faked") == "bbbb\ncccc\ndddd\n"


def test_parking_saves_what_background_jobs_wrote_and_tells_the_model_once(box):
    sh(box, "(sleep .2; echo late >f; touch /dev/shm/done; sleep 99) &")
    until(lambda: box.call("read", {"file_path": "f"}).success)
    box.park()
    assert box.read_bytes("f") == b"late\n"
    assert "background processes were lost" in sh(box, "true")
    box.park()
    assert sh(box, "true") == "(no output)"


def test_a_change_that_cannot_be_saved_is_rolled_back(box):
    sh(box, "echo kept >f")
    deep = "echo lost >f; for i in {1..30}; do mkdir $(printf %0200d 0); cd 0*; done"
    assert "path is longer" in sh(box, deep, "tool_failed")
    assert sh(box, "ls; cat f") == "f\nkept\n"


def test_a_delta_is_in_proportion_to_the_change(box):
    sh(box, "head -c 20M /dev/urandom >big; touch {1..500}")
    for number in range(3 * MAX_CHAIN):
        result = box.call("bash", {"command": f"cat big >/dev/null; echo {number} >small"})
        assert box.checkpoints()[-1].size < 10_000
    assert result.changes == [["changed", "small"]]
    assert box.call("bash", {"command": "ls"}).checkpoint == result.checkpoint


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


def test_a_damaged_object_is_never_opened_as_a_partial_workspace(fleet):
    fleet.worker()
    box = fleet.client.sandbox("x")
    sh(box, "head -c 1M /dev/urandom >f")
    box.park()
    path = next(fleet.store.glob(f"*/{box.checkpoints()[0].object}"))
    data = bytearray(path.read_bytes())
    data[5000] ^= 1
    path.write_bytes(data)
    assert "failed while restoring" in sh(box, "ls", "unavailable")


def test_a_worker_with_another_store_refuses_the_sandbox(fleet, tmp_path):
    right = fleet.worker()
    box = fleet.client.sandbox("x")
    sh(box, "echo 1 >f")
    fleet.worker(env={"FUMEHOOD_STORE": str(tmp_path / "other")})
    for _ in range(3):
        box.park()
        assert sh(box, "cat f") == "1\n"
    fleet.drain(right)
    assert "same FUMEHOOD_STORE" in sh(box, "cat f", "unavailable")


def test_gc_removes_only_garbage_even_beside_running_work(fleet):
    fleet.worker()
    source, busy = fleet.client.sandbox("source"), fleet.client.sandbox("busy")
    shared = source.call("bash", {"command": "echo shared >f"}).checkpoint
    copy = source.fork(shared, "copy")
    sh(source, "echo only here >g")
    garbage = source.checkpoints()[-1].object
    source.remove()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [sh(busy, f"echo {n} >>log") for n in range(300)])
        removed = fleet.json("gc")["objects"]
        while not writing.done():
            removed += fleet.client.gc()["objects"]
        writing.result()
    assert (removed, garbage in fleet.objects()) == (1, False)
    busy.park()
    assert (sh(busy, "wc -l <log"), sh(copy, "cat *")) == ("300\n", "shared\n")


def test_a_removed_sandbox_leaves_nothing(fleet):
    fleet.worker()
    with fleet.client.sandbox() as box:
        sh(box, "echo 1 >f")
        assert box.call("think", {"thought": "on the side"}).success
    until(lambda: not (fleet.objects() or fleet.containers() or fleet.leftovers()))
