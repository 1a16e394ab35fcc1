"""The stack that starts by itself, when its settings, its Redis or its disk change."""

import json
import os
import subprocess

import pytest

from tests.support.fake_api import DONE, bash, turn_of
from tests.support.fleet import FUMEHOOD, REDIS_SERVER, OwnStack, until

SERVER = ("sh", "-c", "sleep 999 &>/dev/null &")
IS_ALIVE = ("exec", "-s", "x", "pgrep", "sleep")


def test_only_settings_that_matter_replace_the_worker(own):
    own("exec", "-s", "x", *SERVER, env={"BRAVE_API_KEY": "key"})
    pid = own.pid("worker")
    for env in ({"AWS_PROFILE": "x"}, {"DOCKER_BUILDKIT": "1"}, {"ANTHROPIC_API_KEY": "k"}, {}):
        own("exec", "true", env=env)
    bare = {"FUMEHOOD_HOME": str(own.home)}
    assert subprocess.run([FUMEHOOD, *IS_ALIVE], env=bare, input=b"").returncode == 0
    assert own.pid("worker") == pid


def test_a_replaced_worker_keeps_sandboxes_that_have_processes(own):
    own("exec", "-s", "x", *SERVER)
    own("exec", "-s", "quiet", "touch", "f")
    old = own.pid("worker")
    (own.home / "worker.toml").write_text("capasity = 7")
    assert "worker.toml: unknown key 'capasity'" in own("exec", "true", code=2).stderr
    (own.home / "worker.toml").write_text("capacity = 7")
    own("exec", "true", env={"DOCKER_HOST": "unix:///absent"}, code=125)
    assert own.pid("worker") == old
    own(*IS_ALIVE)
    until(lambda: [w["sandboxes"] for w in own.status()["workers"] if w["draining"]] == [1])
    assert own("exec", "-s", "quiet", "ls").stdout == "f\n"
    own(*IS_ALIVE)
    assert {(w["capacity"], w["draining"]) for w in own.status()["workers"]} == {
        (256, True),
        (7, False),
    }
    own("down")
    until(lambda: not os.path.exists(f"/proc/{old}/fd/0"))


def stand_in(folder, version, script):
    """A `redis-server` for PATH that claims a version. What it does otherwise is `script`."""
    folder.mkdir()
    banner = f'[ "$1" = --version ] && exec echo "Redis server v={version}"'
    (folder / "redis-server").write_text(f"#!/bin/sh\n{banner}\n{script}\n")
    (folder / "redis-server").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def test_a_server_that_is_too_old_is_passed_over(own, tmp_path):
    env = stand_in(tmp_path / "old", "6.0.16", f"touch {tmp_path}/used")
    own("exec", "true", env=env)
    assert not (tmp_path / "used").exists()


def test_it_keeps_to_the_server_that_wrote_its_data(own, tmp_path):
    newer = stand_in(
        tmp_path / "newer", "8.8.0", f'echo >>{tmp_path}/used; exec {REDIS_SERVER} "$@"'
    )
    own("exec", "-s", "x", "touch", "kept", env=newer)
    own("down")
    assert own("exec", "-s", "x", "ls").stdout == "kept\n"
    assert (tmp_path / "used").read_text() == "\n\n"


@pytest.fixture
def stopped(own):
    """The files of Redis's log of writes, from a stack that has stopped."""
    own("exec", "-s", "x", "touch", "kept")
    own("down")
    return sorted(own.home.glob("local/appendonlydir/*.aof"))


def test_zeros_that_a_power_cut_left_are_cut_off(own, stopped):
    with open(stopped[-1], "ab") as log:
        log.write(bytes(70_000))
    assert own("exec", "-s", "x", "ls").stdout == "kept\n"


@pytest.mark.parametrize(
    ("which", "content", "words"),
    [
        (0, b"REDIS0099\xff" + bytes(8), "format of a later Redis"),
        (-1, b"damage", "redis-check-aof"),
    ],
)
def test_data_that_no_server_can_read_is_explained_and_left_alone(
    own, stopped, which, content, words
):
    whole = stopped[which].read_bytes()
    stopped[which].write_bytes(content + whole)
    assert words in own("ps", code=125).stderr
    assert stopped[which].read_bytes() == content + whole
    stopped[which].write_bytes(whole)
    assert own("exec", "-s", "x", "ls").stdout == "kept\n"


@pytest.fixture
def small(cli, tmp_path):
    """A local stack on a disk of 64 MiB."""
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], check=True)
    try:
        with OwnStack(cli, disk / "home") as stack:
            yield stack
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("is_down", [False, True])
def test_a_full_disk_is_named_at_once_and_rm_and_gc_free_it(small, is_down):
    write = ("sh", "-c", "head -c 30M /dev/urandom >$$; sleep .1")
    small("exec", "-s", "kept", "touch", "f")
    small("exec", "-s", "big", *write)
    assert "No space left" in small("exec", "-s", "other", *write, code=125).stderr
    if is_down:
        small("down")
    subprocess.run(f"cat /dev/zero >{small.home.parent}/filler", shell=True, capture_output=True)
    assert "no space left" in small("exec", "true", code=125).stderr
    assert "big" in small("ps", "-s").stdout
    small("rm", "big")
    assert json.loads(small("gc", "--json").stdout)["kept_bytes"] < 1 << 20
    assert small("exec", "-s", "kept", "ls").stdout == "f\n"


def test_a_store_that_one_command_named_does_not_stick(own, tmp_path):
    own("exec", "true", env={"FUMEHOOD_STORE": str(tmp_path / "elsewhere")})
    own("exec", "-s", "x", "touch", "kept")
    own("down")
    assert own("exec", "-s", "x", "ls").stdout == "kept\n"


def test_processes_of_another_release_are_replaced_and_their_runs_go_on(own, model):
    model(lambda request: DONE if turn_of(request) == 8 else [bash("echo . >>log; sleep .5")])
    run, old = own("submit", "Go.").stdout.strip(), {}
    for role in ("worker", "orchestrator"):
        old[role] = own.pid(role)
        (own.home / f"local/{role}.lock").write_text(json.dumps({"pid": old[role]}))
    own("exec", "true")
    assert all(own.pid(role) != pid for role, pid in old.items())
    own("wait", run)
    assert own("exec", "-s", run, "cat", "log").stdout == ".\n" * 8
