"""A cached set-up is never stale, is redone only for what it read, and is freed when unused."""

import json
import random

import pytest

from tests.support.fleet import until
from tests.support.helpers import host, sh

STAMP = "date +%N >/etc/stamp"


@pytest.fixture
def said(client, monkeypatch):
    lines = []
    monkeypatch.setattr(client, "report", lines.append)
    return lines


@pytest.fixture
def after_setup(client, tmp_path, said):
    def look(steps, command, **options):
        said.clear()
        options = {"setup_allow": [], "inputs": tmp_path} | options
        with client.sandbox(setup=steps, **options) as box:
            return sh(box, command)

    return look


PATHS = ["a", "b", "d/a", "d/c", "d/e/f", "g/h"]


def random_reader(rng):
    """Return a command that learns something of the inputs, in one of many ways."""
    path, folder = rng.choice(PATHS), rng.choice(["d", "d/e", "g"])
    return rng.choice(
        [
            f"cat {path}",
            f"(cd $(dirname {path}) && cat $(basename {path}))",
            f"cat $(head -1 {path})",
            f"cat {folder}/*",
            f"ls {folder}",
            f"find {folder} -type f | sort",
            f"test -e {path} && echo {path}",
            f"test -x {path} && echo runs",
            f"stat -c %s {path}",
            f"grep -rh 1 {folder} | sort",
            f"python3 -c \"import mmap; f = open('{path}'); print(mmap.mmap(f.fileno(), 0, prot=1)[:])\"",
            f"cp {path} /tmp/copy && cat /tmp/copy",
            f"echo added >>{path}",
            "cat link",
        ]
    )


def random_change(rng, number):
    path = rng.choice(PATHS)
    write = f"mkdir -p $(dirname {path}); printf '%s\\n' {rng.choice(PATHS)} {number} >{path}"
    changes = [write] * 4 + [f"rm -f {path}", f"chmod +x {path}", f"ln -sf {path} link", "rm -rf g"]
    return f"{rng.choice(changes)} || true"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", range(3))
def test_a_cached_set_up_always_equals_a_fresh_one(after_setup, said, tmp_path, seed):
    """The fresh one is the same steps in a sandbox with no set-up, so no cache can affect it."""
    rng = random.Random(seed)
    host("; ".join(random_change(rng, number) for number in range(8)), tmp_path)
    steps = [
        f"{{ {random_reader(rng)}; {random_reader(rng)}; }} >>/tmp/out 2>/dev/null; true"
        for _ in "12"
    ]
    look = "cat /tmp/out; find . -mindepth 1 -printf '%p %y %l\\n' | sort; grep -r . . | sort"
    cached_steps = 0
    for number in range(7):
        change = random_change(rng, number)
        host(change, tmp_path)
        fresh = after_setup([], "\n".join([*steps, look]))
        assert after_setup(steps, look) == fresh, (steps, change)
        cached_steps += sum("is cached" in line for line in said)
    assert 0 < cached_steps < 14


@pytest.mark.parametrize(
    ("step", "changed"),
    [
        ("cd backend && sh install.sh", "backend/install.sh"),
        ("cat $(cut -c4- requirements.txt)", "backend/base.txt"),
        ("for p in patches/*; do cat $p; done", "patches/x.patch"),
        ("cat .nvm*", ".nvmrc"),
    ],
)
def test_a_step_runs_again_for_a_file_that_it_read_and_says_which(
    after_setup, said, tmp_path, step, changed
):
    host(
        """mkdir backend patches; echo '-r backend/base.txt' >requirements.txt
        for f in backend/{install.sh,base.txt} patches/x.patch .nvmrc poetry.lock; do echo : >$f; done""",
        tmp_path,
    )
    steps = ["date +%N >/etc/first", f"({step}); {STAMP}"]
    first = after_setup(steps, "cat /etc/first /etc/stamp").split()
    host("echo more >>poetry.lock", tmp_path)
    assert after_setup(steps, "cat /etc/first /etc/stamp poetry.lock").split() == [
        *first,
        ":",
        "more",
    ]
    host(f"echo : >>{changed}", tmp_path)
    second = after_setup(steps, "cat /etc/first /etc/stamp").split()
    assert (second[0], second[1] != first[1]) == (first[0], True)
    assert f"step 2 of 2 of the set-up runs again, because {changed} has changed" in said


@pytest.mark.parametrize(
    ("step", "change"),
    [
        ("sh install", "touch conf/new"),
        ("sh install", "echo 1 >conf/empty"),
        ("sh install", "chmod +x conf/empty"),
        ("tar c conf | tar xO", "echo 1 >conf/empty"),
    ],
)
def test_a_step_runs_again_for_what_it_saw_without_reading(after_setup, tmp_path, step, change):
    host(
        "mkdir conf; touch conf/empty; echo 'ls conf/new; [ -s conf/empty -o -x conf/empty ]' >install",
        tmp_path,
    )
    first = after_setup(f"{step}; {STAMP}", "cat /etc/stamp")
    host(change, tmp_path)
    assert after_setup(f"{step}; {STAMP}", "cat /etc/stamp") != first


def test_a_part_that_the_agent_changed_stays_until_it_is_deleted(client, said, tmp_path):
    host("echo 1 >lock", tmp_path)
    with client.sandbox(setup="mkdir deps; cp lock deps/v", setup_allow=[], inputs=tmp_path) as box:
        sh(box, "echo own >deps/v")
        host("echo 2 >lock", tmp_path)
        box.sync(redo_setup=True)
        assert ("so they stay: /workspace/deps" in said[-1], box.read_bytes("deps/v")) == (
            True,
            b"own\n",
        )
        sh(box, "rm -r deps")
        box.sync(redo_setup=True)
        assert box.read_bytes("deps/v") == b"2\n"


def test_other_hosts_make_another_set_up(after_setup):
    assert after_setup(STAMP, "cat /etc/stamp") != after_setup(
        STAMP, "cat /etc/stamp", setup_allow="example.com"
    )


def test_what_a_step_exports_reaches_later_steps_and_every_command(client):
    with client.sandbox(setup=["export A=1; cd /tmp", "export B=$A$PWD"], setup_allow=[]) as box:
        assert (sh(box, "echo $B"), box.exec(["printenv", "B"]).stdout) == (
            "1/workspace\n",
            b"1/workspace\n",
        )


def test_ignored_output_of_a_set_up_is_no_part_of_the_change(client, tmp_path):
    host("git init -q; echo build/ >.gitignore; echo 1 >f; git add .; git commit -qm a", tmp_path)
    with client.sandbox(
        setup="mkdir build; echo 1 >build/out", setup_allow=[], inputs=tmp_path
    ) as box:
        sh(box, "echo 2 | tee f build/out")
        with box.changes() as changes:
            assert (
                changes.apply(branch="fix")
                == changes.apply()
                == [{"path": "f", "status": "changed"}]
            )


def test_a_source_that_changed_is_newer_than_a_cached_build(after_setup, tmp_path):
    host("echo 1 >source", tmp_path)
    after_setup("touch built", "true")
    host("echo 2 >source; touch -d 2001-01-01 source", tmp_path)
    after_setup("touch built", "[ source -nt built ]")


def test_a_file_that_is_ignored_later_leaves_the_cache(client, after_setup, said, tmp_path):
    host("git init -q; echo hunter2 >private; touch .gitignore", tmp_path)
    after_setup(["true", "true"], "test -e private")
    host("echo private >.gitignore", tmp_path)
    after_setup(["true", "true"], "test ! -e private")
    caches = [line.split("`")[1].split()[-1] for line in said if "is cached" in line]
    assert len(caches) == 2
    for cache in map(client.sandbox, caches):
        for checkpoint in cache.checkpoints():
            with cache.fork(checkpoint.number) as copy:
                assert copy.exec(["grep", "-r", "hunter2", "."]).stdout == b""


def test_a_stale_set_up_is_named_and_redone_with_the_work_kept(cli, tmp_path):
    host("echo 1 >lock; echo old >f; echo modules/ >.gitignore", tmp_path)
    step = "mkdir modules; cp lock modules/$(cat lock); cp lock /etc/installed; echo installed"
    inside = ("exec", "-s", "stale", "bash", "-c")
    first = cli(
        "exec",
        "-s",
        "stale",
        "--in",
        ".",
        "--setup",
        step,
        "sh",
        "-c",
        "echo new >f; touch modules/own",
    )
    assert (first.stdout, "│ installed" in first.stderr) == ("", True)
    host("echo 2 >lock", tmp_path)
    assert (
        "stale, because lock has changed; `fumehood sync stale --redo-setup`"
        in cli("sync", "stale").stderr
    )
    cli("sync", "stale", "--redo-setup")
    assert cli(*inside, "cat f /etc/installed; ls modules").stdout == "new\n2\n2\nown\n"
    assert "is stale" not in cli("sync", "stale").stderr
    assert json.loads(cli("apply", "stale", "--json").stdout)["files"] == [
        {"path": "f", "status": "changed"}
    ]
    cli("rm", "stale")


def test_df_shows_what_takes_room_and_gc_frees_what_nothing_uses(fleet):
    fleet.worker("--root")

    def images():
        return [item for item in fleet.json("df")["items"] if item["kind"] == "system"]

    box = fleet.client.sandbox("x", setup="head -c 3M /dev/urandom >/opt/big", setup_allow=[])
    sh(box, "test -s /opt/big")
    (image,) = images()
    stored = {item["kind"]: item for item in fleet.json("df")["stored"]}
    assert (image["in_use"], image["bytes"] > 3e6, stored["set-up"]["bytes"] > 3e6) == (True,) * 3
    assert "cached set-up" in fleet.cli("df").stdout
    box.park()
    fleet.cli("gc")
    assert images() == [image]
    fleet.cli("rm", "x", stored["set-up"]["name"])
    assert "images, volumes and" in fleet.cli("gc").stdout
    assert (images(), fleet.docker.images.list(image["name"])) == ([], [])


EAGER_JANITOR = """
from fumehood.sandbox.worker import janitor
from fumehood.sandbox.worker.setups import caches
janitor._SECONDS_BETWEEN_CACHE_CHECKS = 0
caches._RECENT_SECONDS = 5
"""


def test_the_stalest_caches_go_past_the_budget_and_their_sandboxes_still_open(fleet):
    (fleet.folder / "sitecustomize.py").write_text(EAGER_JANITOR)
    fleet.worker("--root", "--cache-size", "4m", env={"PYTHONPATH": str(fleet.folder)})
    boxes = []
    for name in "ab":
        boxes.append(
            fleet.client.sandbox(
                name, setup=f"head -c 3M /dev/urandom >/opt/{name}", setup_allow=[]
            )
        )
        sh(boxes[-1], f"test -s /opt/{name}")
        boxes[-1].park()

    def counts():
        usage = fleet.client.disk_usage()
        kinds = [item["kind"] for item in usage["stored"] + usage["items"]]
        return kinds.count("set-up"), kinds.count("system")

    until(lambda: counts() == (1, 1), 90)
    sh(boxes[0], "test -s /opt/a")
