"""Workspaces on the engine's disk, and engines that run out of room."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from tests.support.engine import OwnEngine
from tests.support.fleet import Fleet, until
from tests.support.helpers import sh


def devices_of(box):
    return set(sh(box, "grep -o '^/dev/loop[0-9]*' /proc/mounts").split())


def attached(devices):
    """Each with the number that the kernel gave this use of it, as another test may take it next."""
    found = set()
    for name in (Path(device).name for device in devices):
        with contextlib.suppress(OSError):
            if Path(f"/sys/block/{name}/loop").exists():
                found.add((name, Path(f"/sys/block/{name}/diskseq").read_text()))
    return found


def test_a_workspace_is_far_larger_than_its_memory_and_outlives_its_worker(fleet):
    worker = fleet.worker("--disk", "5g")
    box = fleet.client.sandbox("x", memory="64m", disk="5g")
    digest = sh(box, "yes | head -c 700M >big; echo t >/tmp/t; md5sum big")
    limit = fleet.docker.api.inspect_container(fleet.containers()[0])["HostConfig"]["Memory"]
    assert limit < 350 << 20
    assert sh(box, "ls -A ~; stat -c %a /tmp") == "1777\n"
    sh(box, "python3 -c 'x = b\"x\" * (200 << 20); input()' < <(sleep 9)", "out_of_memory")
    used = attached(devices := devices_of(box))
    mounts = fleet.docker.api.inspect_container(fleet.containers()[0])["Mounts"]
    volumes = [mount["Name"] for mount in mounts if mount["Type"] == "volume"]
    assert len(used) == len(volumes) == 4

    worker.kill()
    until(lambda: not attached(devices) & used and not fleet.containers())
    until(lambda: not {volume.name for volume in fleet.docker.volumes.list()} & set(volumes))
    fleet.worker("--disk", "5g")
    assert sh(box, "md5sum big; cat /tmp/t").startswith(f"{digest}t\n")


def test_the_quota_is_hard_and_what_cannot_fit_is_refused_at_once(fleet):
    fleet.worker("--max-tmpfs", "0", "--disk", "500t")
    with fleet.client.sandbox(disk="40m") as box:
        assert devices_of(box)
        assert "workspace holds 40m" in sh(box, "echo old >f; yes >fill", "exit_status")
        assert 38 << 20 < int(sh(box, "stat -c %s fill")) < 43 << 20
        box.park()
        assert sh(box, "rm fill; cat f") == "old\n"
    assert "of its disk is free" in sh(fleet.client.sandbox(disk="500t"), "true", "denied")


def test_a_worker_that_dies_while_it_makes_the_disks_leaves_nothing(fleet, background):
    doomed = fleet.worker("--max-tmpfs", "0", fault=("worker.after_disks", "die", ""))
    call = background(sh, fleet.client.sandbox(disk="40m"), "echo fine")
    doomed.wait(60)
    until(lambda: not fleet.containers())
    fleet.worker()
    assert call.result(60) == "fine\n"


@pytest.fixture
def small(tmp_path):
    """An engine with 3 GiB of disk, whose containers share 300 MiB of memory."""
    name, cgroups = f"fumehood-{tmp_path.parent.name}", Path("/sys/fs/cgroup")
    is_v2 = (cgroups / "cgroup.controllers").exists()
    (group := cgroups / ("" if is_v2 else "memory") / name).mkdir(exist_ok=True)
    (group / ("memory.max" if is_v2 else "memory.limit_in_bytes")).write_text("300M")
    settings = {"cgroup-parent": f"/{name}", "exec-opts": ["native.cgroupdriver=cgroupfs"]}
    with (
        OwnEngine(tmp_path, settings, disk="3g") as engine,
        Fleet(tmp_path, env=engine.env) as fleet,
    ):
        fleet.docker = engine.client
        yield fleet, engine
    for folder in (*cgroups.glob(f"*/{name}"), cgroups / name):
        with contextlib.suppress(OSError):
            folder.rmdir()


def test_an_engine_that_runs_out_is_named_and_not_the_sandboxs_own_limit(small):
    fleet, engine = small
    fleet.worker("--max-tmpfs", "1g")
    idle, busy = (fleet.client.sandbox(memory="256m", disk="1g") for _ in range(2))
    hog = 'python3 -c \'import time; x = b"x" * ({} << 20); open("/dev/shm/up", "w"); time.sleep({})\''
    sh(idle, f"{hog.format(170, 99)} & until [ -e /dev/shm/up ]; do sleep .1; done")
    sh(busy, "yes | head -c 150M >f")
    told = sh(idle, "true")
    assert "a background process was killed, because the Docker engine ran out" in told
    assert "Docker engine ran out" in (text := sh(busy, hog.format(200, 0), "out_of_memory"))
    assert "256m" not in text + told
    idle.close(), busy.close()

    box = fleet.client.sandbox(memory="32m", disk="1100m")
    assert devices_of(box) and sh(box, "echo kept >f")
    subprocess.run(["fallocate", "-l", "2100M", engine.data / "other"], check=True)
    assert "engine's own disk is nearly full" in sh(box, "echo new >f", "unavailable")
    assert sh(box, "cat f") == "kept\n"
