"""Forks have overlays on one base, and behave as copies would."""

import concurrent.futures
import os
import random

import pytest

from fumehood.orchestrator import Failure
from tests.integration.test_saving import HOLDER, random_step
from tests.support.fleet import Fleet, until
from tests.support.helpers import sh
from tests.support.trees import snapshot

FILL = "mkdir -p src/deep/er lib; echo one >src/deep/er/f; head -c 40M /dev/urandom >lib/large"
TELL = "mkfifo /dev/shm/{ask,done}; tell() { echo $* >/dev/shm/ask; cat /dev/shm/done; }"


def is_shared(box, folder="/workspace"):
    return sh(box, f"stat -fc %T {folder}").startswith("overlay")


def bases(fleet):
    return [item for item in fleet.client.disk_usage()["items"] if item["kind"] == "base"]


@pytest.fixture(scope="module")
def eager_fleet(engine, tmp_path_factory):
    """Its forks share every folder that is not empty."""
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.worker("--max-copy", "0", "--root", "--disk", "3g")
        yield fleet


@pytest.fixture
def source(fleet):
    fleet.first_worker = fleet.worker()
    sh(box := fleet.client.sandbox("source"), FILL)
    return box


def test_forks_share_one_base_and_not_their_changes(fleet, source):
    forks = source.forks(20)
    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda n: sh(forks[n], f"echo {n} >>src/deep/er/f"), range(20)))
    assert [fork.read_bytes("src/deep/er/f") for fork in forks] == [
        b"one\n%d\n" % n for n in range(20)
    ]
    assert all(map(is_shared, forks))
    (base,) = bases(fleet)
    assert base["bytes"] > 40 << 20
    until(lambda: fleet.ledger.workers()[0]["sandboxes"] == 21)
    assert fleet.ledger.workers()[0]["memory"] < (2 * 60 + 20 * 20) << 20
    assert source.read_bytes("src/deep/er/f") == b"one\n"
    assert (
        sh(forks[0], "grep -E '^Cap(Bnd|Eff)' /proc/self/status | cut -f2") == f"{'0' * 16}\n" * 2
    )
    assert "Read-only" in sh(forks[0], "touch /dev/.layers/0/x", "exit_status")


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 4))))
def test_generations_of_forks_save_exactly_what_they_have(eager_fleet, seed):
    rng, seen = random.Random(seed), []
    box = eager_fleet.client.sandbox(root=seed % 3 == 2, disk="3g" if seed % 4 == 3 else None)
    box.write_bytes("/tmp/holder.py", HOLDER)
    sh(
        box,
        "mkdir -p {a,b,c}/{a,b,c}/{a,b}; for f in {a,b,c}{,/a,/b/b}/{x,y}; do echo $f >$f; done",
    )
    if seed % 2:  # Too many entries at the top for the guest to do without inotify.
        sh(box, "touch top{1..200}")
    for _ in range(6):
        live, parent, box = snapshot(box), box, box.fork()
        parent.park()
        assert snapshot(box) == live
        assert is_shared(box) and is_shared(box, "/tmp")
        sh(box, f"{TELL}; python3 /tmp/holder.py &")
        for _ in range(20):
            command = "\n".join(random_step(rng) for _ in range(rng.randint(1, 3)))
            result = box.call("bash", {"command": command})
            assert not result.error or result.error.code == "exit_status", result.text
            if rng.random() < 0.15:
                seen.append((box, result.checkpoint, command, snapshot(box)))
    rng.shuffle(seen)
    for box, checkpoint, command, live in seen:
        box.rewind(checkpoint)
        assert snapshot(box) == live, command
    assert len(seen) > 8


def test_a_fork_answers_each_command_as_a_copy_does(eager_fleet):
    rng, copy = random.Random(7), eager_fleet.client.sandbox()
    sh(
        copy,
        "mkdir -p {a,b,c}/{a,b,c}/{a,b}; for f in {a,b,c}{,/a,/b/b}/{x,y}; do echo $f >$f; done",
    )
    sh(copy, "ln a/x b/a/z; ln c/y z")
    fork = copy.fork()
    assert (is_shared(fork), is_shared(copy)) == (True, False)
    listing = "find . -printf '%p %y %m ' ! -type d -printf '%n %s' , -printf '\\n' | sort | md5sum"
    contents = "find . -type f -readable | sort | xargs -r md5sum | md5sum"
    for _ in range(200):
        step = random_step(rng)
        if not step.startswith(("tell", "for i", "cp -aT")):
            command = f"({step}) 2>/dev/null; echo $?; ({listing}; {contents}) 2>/dev/null"
            assert sh(fork, command) == sh(copy, command), step


def test_moving_a_folder_of_the_base_stores_and_copies_none_of_it(fleet, source):
    fork = source.fork()
    sh(fork, "python3 -c \"import os; os.rename('lib', 'src/deep/moved')\"; mv src elsewhere")
    assert fork.checkpoints()[-1].size < 10_000
    assert int(sh(fork, "du -sk /dev/.layers/0 | cut -f1")) < 100
    before = snapshot(fork)
    fork.park()
    assert snapshot(fork) == before


@pytest.mark.parametrize("max_tmpfs", ["2g", "1m"])
def test_the_disk_bounds_the_base_and_the_changes_together(fleet, max_tmpfs):
    fleet.worker("--max-tmpfs", max_tmpfs)
    sh(box := fleet.client.sandbox(disk="64m"), FILL)
    fork = box.fork()
    assert is_shared(fork)
    assert "more than its disk" in sh(fork, "head -c 30M /dev/urandom >more", "tool_failed")
    assert "No space left" in sh(fork, "head -c 70M /dev/zero >more; rm more")
    sh(fork, "rm lib/large; head -c 50M /dev/urandom >more")
    fork.park()
    assert sh(fork, "ls . lib | xargs") == ".: lib more src lib:\n"


def test_a_close_base_is_used_again_unless_it_has_a_name_that_was_removed(fleet, source):
    sh(source, "echo 42 >answers")
    assert is_shared(source.fork())
    sh(source, "echo two >src/deep/er/f; mkdir new")
    assert sh(source.fork(), "cat src/deep/er/f; ls -d new") == "two\nnew\n"
    assert len(bases(fleet)) == 1
    sh(source, "rm answers")
    assert sh(source.fork(), "find /dev/.layers /workspace -name answers") == "(no output)"
    assert len(bases(fleet)) == 2


def test_a_parked_fork_with_large_changes_returns_to_its_base_but_many_get_a_new_one(fleet, source):
    sh(fork := source.fork(), "head -c 10M /dev/urandom >own; cksum own >sum")
    fork.park()
    assert sh(fork, "cksum own | cmp - sum && echo same") == "same\n"
    assert (is_shared(fork), len(bases(fleet))) == (True, 1)
    assert all(map(is_shared, fork.forks(2)))
    assert len(bases(fleet)) == 2


def test_losing_the_keeper_and_the_holders_costs_no_fork_its_files(fleet, source):
    digest, before = sh(source, "md5sum lib/large"), set(fleet.containers())
    sh(fork := source.fork(), "true")
    for container in set(fleet.containers()) - before:
        mounts = fleet.docker.api.inspect_container(container)["Mounts"]
        if not any(mount["Destination"].startswith("/dev/.layers") for mount in mounts):
            fleet.docker.api.kill(container)
    assert sh(source.fork(), "md5sum lib/large") == digest
    assert sh(fork, "md5sum lib/large") == digest
    until(lambda: is_shared(source.fork()))


@pytest.mark.parametrize("options", ["redirect_dir=on,nonsense=1", "redirect_dir=on,xino=on"])
def test_an_engine_whose_overlays_will_not_do_gets_copies(fleet, options):
    patch = f"from fumehood.sandbox.container import lockdown\nlockdown._OVERLAY_OPTIONS = '{options},index=off'"
    worker = fleet.worker(env=fleet.patched_with(patch))
    sh(box := fleet.client.sandbox(), FILL)
    for fork in box.forks(5):
        assert (is_shared(fork), fork.read_bytes("src/deep/er/f")) == (False, b"one\n")
    assert worker.log.read_text().count("files are copied") == 2


def test_a_tree_that_cannot_be_shared_costs_no_other_its_base(fleet, source):
    sh(locked := fleet.client.sandbox(), f"{FILL}; chmod 0 src/deep")
    assert not any(map(is_shared, locked.forks(3)))
    assert is_shared(source.fork())


def test_a_job_that_writes_in_the_base_while_files_are_copied_in_loses_nothing(fleet, tmp_path):
    fleet.worker()
    sh(source := fleet.client.sandbox(), "mkdir d; for n in {1..9000}; do echo old >d/$n; done")
    (tmp_path / "in/d").mkdir(parents=True)
    (tmp_path / "in/d/added").touch()
    fork = source.fork()
    job = (
        "until [ -e /dev/.layers/0/d ]; do :; done; for n in {1..9000..30}; do echo new >d/$n; done"
    )
    sh(fork, f"({job}) &")
    fork.copy_in(tmp_path / "in")
    sh(fork, "wait $!")
    fork.park()
    assert sh(fork, "grep -lx new d/* | wc -l").startswith("300\n")


def test_bases_and_their_volumes_are_freed(fleet, source):
    with source.fork() as fork:
        sh(fork, "true")
        fleet.client.gc()
        assert [base["in_use"] for base in bases(fleet)] == [True]
        sh(fork, "head -c 30M /dev/urandom >own")
        volumes = {
            mount["Name"]
            for container in fleet.containers()
            for mount in fleet.docker.api.inspect_container(container)["Mounts"]
            if mount["Type"] == "volume"
        }
    assert len(volumes) > 16
    until(
        lambda: (
            "own" not in str(os.popen(f"ls {' '.join(upper_folders(fleet, volumes))} 2>&1").read())
        )
    )
    until(lambda: not bases(fleet)[0]["in_use"])
    assert fleet.client.gc()["engine_bytes"] > 40 << 20
    assert bases(fleet) == []
    until(lambda: len(fleet.containers()) == 1)
    until(lambda: not volumes & {row["Name"] for row in fleet.docker.api.volumes()["Volumes"]})


def upper_folders(fleet, volumes):
    root = fleet.docker.info()["DockerRootDir"]
    return [f"{root}/volumes/{name}/_data/upper" for name in volumes]


def test_sandboxes_from_one_set_up_share_what_it_made(fleet, tmp_path):
    fleet.worker("--root")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/main.py").write_text("1")
    steps = [
        "mkdir modules; cd modules; touch {1..600}",
        "cat main.py >/dev/null; touch ~/{1..600}",
    ]
    first = fleet.client.sandbox(inputs=tmp_path / "in", setup=steps, setup_allow=[])
    second = fleet.client.sandbox(inputs=tmp_path / "in", setup=steps, setup_allow=[])
    assert [is_shared(box, place) for box in (first, second) for place in (".", "~")] == [True] * 4
    assert len(bases(fleet)) == 1
    (tmp_path / "in/main.py").write_text("2")
    fleet.client.report = (notes := []).append
    fleet.client.sandbox(inputs=tmp_path / "in", setup=steps, setup_allow=[])
    assert "step 2 of 2 of the set-up runs again, because main.py has changed" in notes


def test_warm_containers_are_each_used_once_and_spread_over_the_workers(fleet):
    workers = [fleet.worker("--capacity", 6) for _ in range(2)]
    fleet.client.warm(8, memory="1g")
    until(lambda: [worker["warm"] for worker in fleet.ledger.workers()] == [4, 4])
    ready = set(fleet.containers())
    with fleet.client.sandbox(memory="1g") as box:
        sh(box, "touch /dev/shm/used")
        assert set(fleet.containers()) == ready
    until(lambda: len(fleet.containers()) == 7)
    with pytest.raises(Failure, match="room for only"):
        fleet.client.warm(30, memory="1g")
    for worker in workers:
        fleet.drain(worker)
    until(lambda: not fleet.containers())


def test_warm_returns_only_if_all_are_ready_and_takes_none_that_another_has_reserved(fleet):
    fleet.worker("--capacity", 5)
    with pytest.raises(Failure, match="room for only 5 of the 6"):
        fleet.client.warm(6)
    fleet.client.warm(5)
    with pytest.raises(Failure, match="room for only 0 of the 2"):
        fleet.client.warm(2, memory="1g")
    until(lambda: len(fleet.containers()) == 5)


def test_forks_that_were_warmed_for_start_no_container(fleet, source):
    source.warm(3)
    ready = set(fleet.containers())
    assert all(map(is_shared, source.forks(3)))
    assert set(fleet.containers()) <= ready


def test_the_pool_follows_demand(fleet):
    fleet.serve("worker")
    with concurrent.futures.ThreadPoolExecutor(14) as pool:
        list(pool.map(lambda _: sh(fleet.client.sandbox(), "true"), range(14)))
    until(lambda: fleet.ledger.workers()[0]["warm"] > 4)


def test_a_fork_goes_to_the_worker_that_has_its_base_unless_that_is_full(fleet):
    for _ in range(2):
        fleet.worker("--capacity", 6, "--patience", 20)
    sh(source := fleet.client.sandbox(), FILL)
    source.park()
    places = []
    for fork in source.forks(8):
        sh(fork, "sleep 99 &")
        places.append(fork.info().worker)
        until(lambda: sum(w["sandboxes"] for w in fleet.ledger.workers()) == len(places))
    assert places[:6] == [places[0]] * 6
    assert places[0] not in places[6:]
