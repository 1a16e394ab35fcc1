"""Many sandboxes at once: forks of a large project, bursts, and a thousand that are live."""

import concurrent.futures
import functools
import itertools
import json
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from bench import peers
from bench.checkpoints import source_files
from bench.measure import ECHO, echo, expect_hi, figure, race, show, stack, timed
from bench.scale import engine_memory
from fumehood.orchestrator import Sandbox
from tests.support import fake_api
from tests.support.fleet import until


def _at_once(action: Callable[[Any], object], items: Sequence[Any]) -> float:
    """The milliseconds until the last one has finished."""
    with concurrent.futures.ThreadPoolExecutor(len(items)) as pool:
        return timed(lambda: list(pool.map(action, items)))


def _docker_runs(fleet: Any, count: int) -> float:
    """Each is timed to its output, as a sandbox is to its first result, and removed afterwards."""
    started = []

    def run(_: int) -> None:
        container = fleet.docker.containers.run(peers.IMAGE, ECHO, network_mode="none", detach=True)
        started.append(container)
        expect_hi(next(container.logs(stream=True, follow=True)))

    # Eight at a time is quicker than all at once, and is what a worker does.
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        milliseconds = timed(lambda: list(pool.map(run, range(count))))
        list(pool.map(lambda container: container.remove(force=True), started))
    return milliseconds


def _close_all(fleet: Any, boxes: list[Sandbox], left: int) -> None:
    for box in boxes:
        box.close()
    until(lambda: len(fleet.containers()) <= left, 200)


def _memory_by_cgroup(fleet: Any, containers: set[str]) -> list[float]:
    stats = functools.partial(fleet.docker.api.stats, stream=False, one_shot=True)
    return [stats(container)["memory_stats"]["usage"] / 2**20 for container in containers]


def forks() -> None:
    """Forks of a project of 30,000 files and 500 MB."""
    with stack() as fleet, source_files(30_000, 500_000_000) as project:
        fleet.worker()
        large, empty = fleet.client.sandbox(inputs=project), fleet.client.sandbox()
        for box in (large, empty):
            echo(box)
            box.park()

        def first_result(source: Sandbox) -> float:
            began = time.perf_counter()
            with source.fork() as fork:
                echo(fork)
                milliseconds = (time.perf_counter() - began) * 1000
            time.sleep(0.3)  # Its container goes meanwhile.
            return milliseconds

        print(f"the first fork, which makes the base: {first_result(large):.0f} ms")
        samples: dict[str, list[float]] = {"a fork of it": [], "a fork of an empty sandbox": []}
        samples["docker run"] = []
        for _ in range(32):
            samples["a fork of it"].append(first_result(large))
            samples["a fork of an empty sandbox"].append(first_result(empty))
            samples["docker run"].append(timed(lambda: peers.docker_run(fleet)))
        show(samples, "docker run")

        before = set(fleet.containers())
        boxes = large.forks(64)
        opening = _at_once(echo, boxes)
        used = _memory_by_cgroup(fleet, set(fleet.containers()) - before)
        print(
            f"64 at once, with no pool: {_docker_runs(fleet, 64) / opening:.2f}x docker run's rate"
        )
        print(f"MiB in each: median {statistics.median(used):.1f}, most {max(used):.1f}")
        _close_all(fleet, boxes, left=3)

        large.warm(100)
        began = time.perf_counter()
        _at_once(echo, boxes := large.forks(100))
        ours = (time.perf_counter() - began) * 1000
        _close_all(fleet, boxes, left=3)
        theirs = _docker_runs(fleet, 100)
        print(f"100 after warm(100): {ours:.0f} ms, {theirs / ours:.1f}x as fast as docker run")


def burst() -> None:
    """Many new sandboxes at once, to the last first result."""
    with stack() as fleet:
        fleet.worker("--root")
        boxes: list[Sandbox] = []

        def open_one(_: int) -> None:
            boxes.append(box := fleet.client.sandbox())
            echo(box)

        open_one(0)
        for count, is_warmed in ((64, False), (100, True)):
            _close_all(fleet, boxes, left=0)
            if is_warmed:
                fleet.client.warm(count)
            ours = _at_once(open_one, range(count))
            _close_all(fleet, boxes, left=0)
            theirs = _docker_runs(fleet, count)
            how = f"after warm({count})" if is_warmed else "with no pool"
            print(f"{count} {how}: {ours:.0f} ms, beside {theirs:.0f}: {theirs / ours:.2f}x")

        samples: dict[str, list[float]] = {"with root": [], "docker run": []}
        for _ in range(21):
            with fleet.client.sandbox(root=True) as box:
                samples["with root"].append(timed(functools.partial(echo, box)))
            until(lambda: not fleet.containers())
            samples["docker run"].append(timed(lambda: peers.docker_run(fleet)))
        print(f"the first with root, which stores the image: {samples['with root'].pop(0):.0f} ms")
        show(samples, "docker run")


def thousand() -> None:
    """A call among 1,000 live sandboxes on one worker, beside one on a worker with no other."""
    with stack() as full, stack() as lone, peers.docker_exec(lone) as docker_exec:
        worker = full.worker("--capacity", 1000, "--idle", 3600)
        lone.worker("--idle", 3600)
        own, of_engine = figure(worker.pid, "VmRSS"), engine_memory()
        boxes, alone = [full.client.sandbox() for _ in range(1000)], lone.client.sandbox()
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            opening = timed(lambda: list(pool.map(echo, boxes)))
        time.sleep(2)
        print(f"{len(full.containers())} live, opened in {opening / 1000:.0f} s")
        print(f"Redis has {full.redis.info()['connected_clients']} connections")
        own, of_engine = figure(worker.pid, "VmRSS") - own, engine_memory() - of_engine
        inside = statistics.median(_memory_by_cgroup(full, set(full.containers()[::20])))
        print(f"MiB: {inside:.1f} in each, {of_engine / 1000:.1f} in Docker, {own / 1000:.2f} here")
        in_turn = itertools.cycle(boxes[1:])
        actions = {
            "alone": (lambda: echo(alone), 100),
            "among 1,000, again and again": (lambda: echo(boxes[0]), 100),
            "among 1,000, each in turn": (lambda: echo(next(in_turn)), 50),
            "docker exec": (docker_exec, 15),
        }
        show(race(actions), "alone")
        _close_all(full, boxes, left=0)


def through_commands() -> None:
    """The command line and a batch, on a project of 9,000 files and 150 MB that has a set-up."""

    def script(request: Any) -> Any:
        return fake_api.DONE if fake_api.turn_of(request) else [fake_api.bash("/bin/echo hi")]

    with (
        stack() as fleet,
        source_files(9000, 150_000_000) as project,
        fake_api.FakeApi(script) as api,
    ):
        fleet.serve("worker", "--root")
        env = api.env | {"PYTHONDONTWRITEBYTECODE": ""}
        cli = functools.partial(fleet.cli, env=env, cwd=fleet.folder)
        setup = ("--in", project, "--setup", "cp -r 0 made")
        cli("exec", "-s", "large", *setup, "true")
        cli("exec", "-s", "empty", "true")
        actions = {
            "exec --from the project": (lambda: cli("exec", "--from", "large", *ECHO), 1),
            "exec --from an empty sandbox": (lambda: cli("exec", "--from", "empty", *ECHO), 1),
            "exec --in --setup, cached": (lambda: cli("exec", *setup, *ECHO), 1),
            "docker run": (lambda: peers.docker_run(fleet), 1),
        }
        show(race(actions), "docker run")
        (tasks := fleet.folder / "tasks.jsonl").write_text(
            f"{json.dumps({'task': 'Echo.'})}\n" * 32
        )
        theirs = _docker_runs(fleet, 32)
        kinds = {"empty": (), "--in": setup[:2], "--in --setup": setup}
        for number, (name, flags) in enumerate(kinds.items()):
            ours = timed(functools.partial(cli, "batch", tasks, "-j", 8, "--out", number, *flags))
            print(f"a batch of 32, {name}: {ours:.0f} ms, {theirs / ours:.2f}x docker run's rate")
