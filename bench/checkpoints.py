"""Real sizes: many files, large files, and a project on its way in and out."""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench import peers
from bench.measure import bash, echo, figure, race, stack, timed
from tests.support import fake_api
from tests.support.fleet import FUMEHOOD, until
from tests.support.helpers import host

_FILL = """python3 -c '
import os
for n in range(100_000):
    os.makedirs(f"{n // 20}", exist_ok=True)
    open(f"{n // 20}/{n}", "w").write(os.urandom(1500).hex() + "\\n")'"""
_WRITE_ROW = """python3 -c '
import sqlite3
with sqlite3.connect("0/db") as db:
    db.execute("create table if not exists t (n)")
    db.execute("insert into t values (1)")'"""
# Each of these changes a folder's entries, and can be repeated.
_FOLDER_WORK = {
    "mkdir": "mkdir 0/new$((++made))",
    "moving a folder": "if [ -d 1 ]; then mv 1 moved; else mv moved 1; fi",
    "a SQLite write": _WRITE_ROW,
}
_GREP = "began=$EPOCHREALTIME; grep -r needle .; echo $began $EPOCHREALTIME"


def _row(what: str, ours: list[float], baseline: list[float], beside: str, target: float) -> None:
    mine, theirs = statistics.median(ours), statistics.median(baseline)
    verdict = "holds" if mine <= target * theirs else "MISSED"
    print(
        f"{what:34}{mine:9.1f} ms, {mine / theirs:5.2f}x {beside} ({theirs:.1f} ms); "
        f"at most {target:g}x {verdict}"
    )


def files() -> None:
    """Calls among 100,000 files of 3 kB, in 5,000 folders."""
    with stack() as fleet, peers.docker_exec(fleet) as docker_exec:
        fleet.worker()
        full, empty, count = (
            fleet.client.sandbox("full"),
            fleet.client.sandbox("empty"),
            itertools.count(),
        )
        print(f"making and storing them: {timed(lambda: bash(full, _FILL, 600)) / 1000:.1f} s")
        bash(empty, "mkdir 0 1; echo >0/0; for n in {1..20}; do seq 900 >1/$n; done")

        def edit(box: Any) -> int:
            return box.call("bash", {"command": f"echo {next(count)} >>0/0"}).checked().checkpoint

        actions = {"docker exec": (docker_exec, 5), "echo": (lambda: echo(full), 30)}
        for name, box in (("full", full), ("empty", empty)):
            actions[f"true {name}"] = (functools.partial(bash, box, "true"), 30)
            actions[f"edit {name}"] = (functools.partial(edit, box), 15)
        took = race(actions)
        _row("true", took["true full"], took["true empty"], "an empty sandbox", 2)
        _row("a one-line edit", took["edit full"], took["edit empty"], "an empty sandbox", 2)
        ratio = statistics.median(took["docker exec"]) / statistics.median(took["echo"])
        print(
            f"/bin/echo hi: {statistics.median(took['echo']):.1f} ms, {ratio:.1f}x as fast as exec"
        )

        for what, command in _FOLDER_WORK.items():
            took |= race(
                {box.name: (functools.partial(bash, box, command), 5) for box in (full, empty)}
            )
            _row(what, took["full"], took["empty"], "a small sandbox", 3)

        whole, own, rewinds, said = [], [], [], []
        for _ in range(7):
            whole.append(timed(lambda: said.append(bash(full, _GREP))))
            began, ended = map(float, said[-1].split())
            own.append((ended - began) * 1000)
        _row("grep -r", whole, own, "grep's own time", 1.2)
        for _ in range(20):
            back = edit(full)
            edit(full)
            rewinds.append(timed(lambda: (full.rewind(back), echo(full))))  # noqa: B023
        _row("rewind, to the next result", rewinds, took["docker exec"], "docker exec", 3)
        full.park()
        print(f"restore to first result: {timed(lambda: echo(full)) / 1000:.1f} s")


def blocks() -> None:
    """What is stored for a change to 100 MiB of random bytes, and for 50 sandboxes of one input."""
    with stack() as fleet, tempfile.TemporaryDirectory() as folder:
        fleet.worker()

        def stored() -> int:
            return sum(fleet.objects().values())

        box = fleet.client.sandbox("bench")
        bash(box, "head -c 104857000 /dev/urandom >big")  # so that its last block is nearly full
        for command in ("printf xy >>big", "touch big", "chmod 600 big", "mv big moved"):
            before, took = stored(), timed(functools.partial(bash, box, command))
            print(f"{command:18}{(stored() - before) / 1024:8.1f} KiB stored, in {took:.0f} ms")
        box.remove()
        until(lambda: not stored())
        for number in range(1000):
            Path(folder, str(number)).write_bytes(os.urandom(10_486))

        def start(number: int) -> None:
            (box := fleet.client.sandbox(f"box-{number}")).copy_in(folder)
            bash(box, f"echo {number} >>0")
            box.park()

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            list(pool.map(start, range(50)))
        print(f"50 sandboxes, each with an edit: {stored() / 10_486_000:.2f} copies of 10 MiB")


@contextlib.contextmanager
def source_files(count: int, size: int) -> Iterator[Path]:
    """A git repository's files. They are distinct, and compress about as source code does."""
    rng = random.Random(1)
    sources = sorted(Path(os.__file__).parent.glob("*.py"))
    text = b"".join(path.read_bytes() for path in sources)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            (
                path := Path(folder, str(number // 400), str(number // 20), f"{number}.py")
            ).parent.mkdir(parents=True, exist_ok=True)
            length = rng.randrange(2 * size // count)
            start = rng.randrange(len(text) - length)
            path.write_bytes(b"# %d\n" % number + text[start : start + length])
        yield Path(folder)


def _tar_in(fleet: Any, project: Path) -> float:
    options = {"network_mode": "none", "detach": True, "tmpfs": {"/in": "size=2g,mode=1777"}}
    container = fleet.docker.containers.run(peers.IMAGE, "sleep 600", **options)
    pipe = f"set -o pipefail; tar c . | docker exec -i -u 0 {container.id} tar x -C /in"
    try:
        return timed(lambda: subprocess.run(["bash", "-c", pipe], cwd=project, check=True))
    finally:
        container.remove(force=True)


def project() -> None:
    """A project of 30,000 files and 500 MB, beside one of 20 files."""
    with (
        stack() as fleet,
        source_files(30_000, 500_000_000) as large,
        source_files(20, 300_000) as tiny,
    ):
        fleet.worker()
        tars, firsts, seconds, restores = [], [], [], []

        def copy_in(name: str, folder: Path = large) -> float:
            echo(box := fleet.client.sandbox(name))  # as for tar, the container is there already
            return timed(lambda: (box.copy_in(folder), echo(box)))

        for _ in range(3):
            fleet.client.sandbox("large").remove()
            until(lambda: not fleet.objects() and not fleet.containers())
            tars.append(_tar_in(fleet, large))
            firsts.append(copy_in("large"))
            (box := fleet.client.sandbox("large")).park()
            restores.append(timed(functools.partial(echo, box)))
            seconds.append(copy_in("second"))
            fleet.client.sandbox("second").remove()
        _row("first --in, to the first result", firsts, tars, "tar | docker exec tar", 2)
        _row("the same, once it is stored", seconds, tars, "tar | docker exec tar", 2)
        _row("restore, with a new container", restores, tars, "tar | docker exec tar", 2)
        print(f"stored: {sum(fleet.objects().values()) / 1e6:.0f} MB")

        copy_in("tiny", tiny)
        took = collections.defaultdict(list)
        boxes = [(fleet.client.sandbox(n), f) for n, f in (("large", large), ("tiny", tiny))]
        for box, folder in boxes * 30:
            bash(box, "echo '# more' >>0/0/0.py")
            took[f"diff {box.name}"].append(timed(functools.partial(_diff, box)))
            took[f"apply {box.name}"].append(timed(functools.partial(_apply, box, folder)))
        for verb in ("diff", "apply"):
            _row(
                f"a one-line {verb}", took[f"{verb} large"], took[f"{verb} tiny"], "the tiny one", 2
            )


def repository() -> None:
    """A one-line `sync` and `apply` in git repositories of 30,000 files and of 20."""
    with (
        stack() as fleet,
        source_files(30_000, 500_000_000) as large,
        source_files(20, 300_000) as tiny,
    ):
        fleet.worker()
        sides = {}
        for name, folder in (("large", large), ("tiny", tiny)):
            host(
                "git init -q; git add .; git -c gc.auto=0 commit -qm first; git repack -adq", folder
            )
            sides[name] = (fleet.client.sandbox(name, inputs=folder), folder)
        took = collections.defaultdict(list)
        for _ in range(20):
            status = functools.partial(subprocess.check_output, ["git", "status", "-s"], cwd=large)
            took["status"].append(timed(status))
            for name, (box, folder) in sides.items():
                host("echo '# mine' >>0/0/1.py", folder)
                took[f"sync {name}"].append(timed(functools.partial(_sync, box)))
                bash(box, "echo '# more' >>0/0/0.py")
                took[f"apply {name}"].append(timed(functools.partial(_apply, box, folder)))
        for verb in ("sync", "apply"):
            in_large, in_tiny = (statistics.median(took[f"{verb} {name}"]) for name in sides)
            print(f"a one-line {verb}: {in_large:.0f} ms, and {in_tiny:.0f} ms in the tiny one")
            _row("  the difference", [in_large - in_tiny], took["status"], "git status", 2)


def _sync(box: Any) -> None:
    if {"path": "0/0/1.py", "status": "changed"} not in box.sync():
        raise RuntimeError("the edit was not synced")


def _diff(box: Any) -> None:
    with box.changes() as changes:
        if b"# more" not in changes.patch():
            raise RuntimeError("the patch lacks the edit")


def _apply(box: Any, folder: Path) -> None:
    before = (file := folder / "0/0/0.py").read_bytes()
    with box.changes() as changes:
        changes.apply()
    if file.read_bytes() != before + b"# more\n":
        raise RuntimeError("the edit was not applied")


# A child's peak starts at its parent's size, so a small process starts the command.
_PEAK = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, capture_output=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
)


def gigabyte() -> None:
    """How much each process grows, in MiB, while 1 GB of random bytes goes in and out."""
    with stack() as fleet, tempfile.TemporaryDirectory() as folder:
        worker, source = fleet.worker(), Path(folder, "in")
        source.mkdir()
        with open(source / "big", "wb") as file:
            file.writelines(os.urandom(1_000_000) for _ in range(1000))

        def client(*arguments: Any) -> float:
            command = [sys.executable, "-c", _PEAK, FUMEHOOD, *map(str, arguments)]
            return float(subprocess.check_output(command, env=fleet.env, stdin=subprocess.DEVNULL))

        def sizes() -> dict[str, float]:
            log = sum(path.stat().st_size for path in fleet.folder.glob("appendonlydir/*"))
            pids = {"Redis": fleet.redis_process.pid, "worker": worker.pid}
            return {name: figure(pid, "VmHWM") for name, pid in pids.items()} | {
                "its log": log / 2**20
            }

        idle, before = client("exec", "-s", "a", "true"), sizes()
        for name, arguments in {
            "--in": ("exec", "-s", "a", "--in", source, "true"),
            "--out": ("exec", "-s", "a", "--out", f"{folder}/out", "true"),
            "cp in": ("cp", source / "big", "a:big"),
            "cp out": ("cp", "a:big", f"{folder}/out/big"),
        }.items():
            peaks: list[float] = []
            took = timed(lambda: peaks.append(client(*arguments)))  # noqa: B023
            grown = {"client": peaks[0] - idle} | {n: s - before[n] for n, s in sizes().items()}
            print(
                f"{name:8}{took / 1000:5.1f} s;",
                ", ".join(f"{n} {s:.1f}" for n, s in grown.items()),
            )
        subprocess.run(["cmp", source / "big", f"{folder}/out/big"], check=True)


def lengthen(fleet: Any, run_id: str, turns: int) -> None:
    """Repeat the one call of a run that has ended, so that the run has so many turns."""
    key = f"fumehood:journal:{run_id}"
    stored, events = fleet.redis.lrange(key, 0, -1), fleet.backend.runs.events(run_id)
    at = [event["type"] for event in events].index("result")
    pair, call = stored[at - 1 : at + 1], events[at]["call"].encode()
    pairs = (event.replace(call, b"c%d" % n) for n in range(turns - 1) for event in pair)
    fleet.redis.delete(key)
    fleet.redis.rpush(key, *stored[: at - 1], *pairs, *stored[at + 1 :])
    totals = json.loads(fleet.redis.hget(f"fumehood:run:{run_id}", "totals"))
    fleet.redis.hset(f"fumehood:run:{run_id}", "totals", json.dumps(totals | {"turns": turns}))


def history() -> None:
    """`logs` and `report` of a run of 2,000 turns."""
    with stack() as fleet, fake_api.FakeApi([[fake_api.bash("seq 40")], fake_api.DONE]) as api:
        fleet.worker(), fleet.orchestrator(api)
        (run := fleet.client.submit("Count.")).wait()
        lengthen(fleet, run.id, 2000)
        report = ("report", run.id, "-o", fleet.folder / "report.html")
        took = race(
            {
                "logs": (lambda: fleet.cli("logs", run.id), 1),
                "report": (lambda: fleet.cli(*report), 1),
            },
            5,
        )
        _row("logs", took["logs"], took["report"], "report", 1)
