"""How long things take, beside other ways to do them."""

import concurrent.futures
import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import chart, peers
from bench.measure import (
    ECHO,
    Action,
    cpu_milliseconds,
    echo,
    expect_hi,
    race,
    show,
    stack,
    timed,
)
from tests.support.fleet import fumehood, until


def call() -> None:
    """A warm call, client to client."""
    with (
        stack() as fleet,
        peers.docker_exec(fleet) as docker_exec,
        peers.llm_sandbox() as llm_sandbox,
        peers.swe_rex(fleet) as (stateless, shell),
    ):
        worker, box = fleet.worker(), fleet.client.sandbox()
        samples = race(
            {
                "plain subprocess": (lambda: expect_hi(subprocess.check_output(ECHO)), 50),
                "fumehood bash": (lambda: echo(box), 100),
                "SWE-ReX stateless": (stateless, 100),
                "docker exec": (docker_exec, 15),
                "llm-sandbox": (llm_sandbox, 15),
                "SWE-ReX shell": (shell, 8),
                "a container per call": (lambda: peers.docker_run(fleet), 4),
            }
        )
        show(samples, "docker exec")
        chart.write(Path(".dev/benchmarks.svg"), samples, "fumehood bash")

        inside = fleet.docker.api.top(fleet.containers()[0])["Processes"]
        pids = {"client": os.getpid(), "Redis": fleet.redis_process.pid, "worker": worker.pid}
        pids |= {name: int(row[1]) for name, row in zip(("guest", "bash"), inside, strict=True)}
        before = {name: cpu_milliseconds(pid) for name, pid in pids.items()}
        for _ in range(1000):
            echo(box)
        spent = (f"{n} {(cpu_milliseconds(pid) - before[n]) / 1000:.2f}" for n, pid in pids.items())
        print("CPU ms a call:", ", ".join(spent))


def start() -> None:
    """A new sandbox to its first result."""
    with stack() as warm, stack() as cold:
        warm.serve("worker")
        cold.worker()

        def first_result(fleet) -> float:
            began = time.perf_counter()
            with fleet.client.sandbox() as box:
                echo(box)
                return (time.perf_counter() - began) * 1000

        first_result(warm), first_result(warm)  # the pool fills once there is demand
        samples: dict[str, list[float]] = {
            "from the pool": [],
            "with no pool": [],
            "docker run": [],
        }
        for _ in range(20):
            until(lambda: warm.client.status()["workers"][0]["warm"] == 4)
            samples["docker run"].append(timed(lambda: peers.docker_run(warm)))
            samples["with no pool"].append(first_result(cold))
            until(lambda: not cold.containers())
            samples["from the pool"].append(first_result(warm))
            time.sleep(1.2)  # for the next heartbeat
        show(samples, "docker run")


def _rate(actions: list[Action], seconds: float = 8) -> float:
    def repeat(action: Action) -> int:
        count = 0
        while time.perf_counter() < began + seconds:
            action()
            count += 1
        return count

    with concurrent.futures.ThreadPoolExecutor(len(actions)) as pool:
        began = time.perf_counter()
        return sum(pool.map(repeat, actions)) / (time.perf_counter() - began)


def throughput() -> None:
    """Calls a second over 16 sandboxes, and what they cost Redis."""
    with stack() as fleet, contextlib.ExitStack() as containers:
        fleet.worker()
        ours = [functools.partial(echo, fleet.client.sandbox()) for _ in range(16)]
        theirs = [containers.enter_context(peers.docker_exec(fleet)) for _ in range(16)]
        _rate(ours, 5)
        baseline = _rate(theirs)
        before, cpu = fleet.redis.info(), cpu_milliseconds(fleet.redis_process.pid)
        began, rate = time.perf_counter(), _rate(ours)
        calls, after = rate * (time.perf_counter() - began), fleet.redis.info()
        cpu = (cpu_milliseconds(fleet.redis_process.pid) - cpu) / calls
        logged = (after["aof_current_size"] - before["aof_current_size"]) / calls
        print(f"fumehood {rate:.0f}/s, docker exec {baseline:.0f}/s: {rate / baseline:.1f}x")
        print(f"Redis, a call: {cpu:.2f} ms of CPU, {logged:,.0f} bytes of log")


def cli() -> None:
    """The command line on a warm local stack."""
    with tempfile.TemporaryDirectory() as home:
        env = os.environ | {"FUMEHOOD_HOME": home}
        env.pop("PYTHONDONTWRITEBYTECODE", None)

        def run(*arguments: str) -> None:
            expect_hi(fumehood("exec", *arguments, *ECHO, env=env).stdout)

        try:
            bare = [sys.executable, "-c", "pass"]
            samples = race(
                {
                    "python -c pass": (lambda: subprocess.run(bare, check=True), 3),
                    "--help": (lambda: fumehood("--help", env=env), 3),
                    "exec -s NAME": (lambda: run("-s", "bench"), 3),
                }
            )
            samples["exec in a new sandbox"] = []
            for _ in range(22):
                samples["exec in a new sandbox"].append(timed(run))
                time.sleep(1)  # as a person would, so the pool has refilled
            del samples["exec in a new sandbox"][:2]
        finally:
            fumehood("down", env=env)
    show(samples, "python -c pass")
    python, *others = map(statistics.median, samples.values())
    print("above Python's start-up:", ", ".join(f"{ms - python:.0f} ms" for ms in others))
