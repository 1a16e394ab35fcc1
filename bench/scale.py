"""What happens with more: sandboxes, workers, calls, output, and a lost worker."""

import concurrent.futures
import contextlib
import os
import signal
import statistics
import time
from pathlib import Path
from typing import Any

from bench.measure import bash, cpu_milliseconds, echo, expect_hi, figure, stack, timed
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.protocol import Call, UseTool
from fumehood.tools import Result
from tests.support import fake_api
from tests.support.fleet import until


def engine_memory() -> float:
    """The proportional share, in MiB, of Docker's own processes on this machine."""
    total = 0.0
    for path in Path("/proc").glob("[0-9]*/comm"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            if path.read_text().startswith(("dockerd", "containerd")):
                total += figure(int(path.parent.name), "Pss", "smaps_rollup")
    return total


def _five_seconds(fleet: Any) -> None:
    with fleet.client.sandbox() as box:
        for _ in range(5):
            bash(box, "sleep 1")


def _steady_rate(fleet: Any, pool: concurrent.futures.Executor, slots: int) -> float:
    boxes = [fleet.client.sandbox() for _ in range(slots)]
    list(pool.map(echo, boxes))
    began = time.perf_counter()
    list(pool.map(lambda box: [bash(box, "sleep 1") for _ in range(10)], boxes))
    return 10 * slots / (time.perf_counter() - began)


def workers() -> None:
    """One-second calls on 1, 2 and 4 workers, each with a capacity of 2."""
    rates: dict[str, dict[int, float]] = {"in open sandboxes": {}, "five to a new sandbox": {}}
    for count in (1, 2, 4):
        with stack() as fleet, concurrent.futures.ThreadPoolExecutor(32) as pool:
            processes = [fleet.serve("worker", "--capacity", 2) for _ in range(count)]
            jobs, began = 8 * count, time.perf_counter()
            list(pool.map(_five_seconds, [fleet] * jobs))
            rates["five to a new sandbox"][count] = 5 * jobs / (time.perf_counter() - began)
            rates["in open sandboxes"][count] = _steady_rate(fleet, pool, 2 * count)
            for process in processes:
                fleet.drain(process)
    for name, found in rates.items():
        cells = (f"{rate:.2f}/s ({rate / count / found[1]:.0%})" for count, rate in found.items())
        print(f"{name}: {', '.join(cells)} of linear")


def soak() -> None:
    """10,000 calls in one unnamed sandbox. Every tenth changes a file."""
    with stack() as fleet:
        pid, box = fleet.worker().pid, fleet.client.sandbox()
        for total in (1000, 6000, 11_000):
            for number in range(1000 if total == 1000 else 5000):
                bash(box, "/bin/echo hi" if number % 10 else "date +%N >f")
            ours = [
                key for key in fleet.redis.scan_iter() if b"trash" not in key
            ]  # emptied every 6 s
            print(
                f"after {total:6,}: worker {figure(pid, 'VmRSS'):.1f} MiB, "
                f"{figure(pid, 'Threads'):.0f} threads, {len(os.listdir(f'/proc/{pid}/fd'))} "
                f"descriptors; Redis {len(ours)} keys of "
                f"{sum(fleet.redis.memory_usage(key) or 0 for key in ours):,} bytes"
            )


def flood() -> None:
    """The worker's peak memory over 1 GB of output."""
    with stack() as fleet:
        pid, box = fleet.worker().pid, fleet.client.sandbox()
        echo(box)
        before = figure(pid, "VmHWM")
        seconds = timed(lambda: bash(box, "yes | head -c 1000000000")) / 1000
        after = figure(pid, "VmHWM")
        print(
            f"{before:.1f} MiB before, {after:.1f} after ({after / before:.2f}x); {seconds:.1f} s"
        )


def failover() -> None:
    """From losing a worker to the answer of its one-second call, which runs again."""
    for fault in (signal.SIGKILL, signal.SIGSTOP):
        seconds = []
        with stack() as fleet, concurrent.futures.ThreadPoolExecutor(1) as pool:
            processes, box = [fleet.worker() for _ in range(6)], fleet.client.sandbox("bench")
            for _ in range(5):
                bash(box, "echo 1 >>log")
                holder, call = (
                    fleet.holder_of("bench", processes),
                    pool.submit(bash, box, "sleep 1"),
                )
                time.sleep(0.5)
                holder.send_signal(fault)
                seconds.append(timed(call.result) / 1000)
        print(f"{fault.name}: median {statistics.median(seconds):.1f} s, most {max(seconds):.1f} s")


def redis() -> None:
    """What Redis spends on a worker, on idle sandboxes, on runs, and on calls when it is busy."""

    def script(request: Any) -> Any:
        return fake_api.DONE if fake_api.turn_of(request) == 40 else [fake_api.bash("sleep 1")]

    def cost() -> float:
        before = cpu_milliseconds(fleet.redis_process.pid)
        time.sleep(15)
        return (cpu_milliseconds(fleet.redis_process.pid) - before) / 15

    with stack() as fleet, fake_api.FakeApi(script) as api:
        worker = fleet.worker()
        alone = cost()
        with contextlib.ExitStack() as open_boxes, concurrent.futures.ThreadPoolExecutor(8) as pool:
            boxes = [open_boxes.enter_context(fleet.client.sandbox()) for _ in range(200)]
            list(pool.map(echo, boxes))
            time.sleep(2)
            with_idle = cost()
        until(lambda: not fleet.containers(), 120)
        print(
            f"ms of CPU a second: {alone:.2f} for a worker, {with_idle:.2f} with 200 idle sandboxes"
        )
        orchestrator = fleet.orchestrator(api)
        runs = [fleet.client.submit("Sleep.") for _ in range(30)]
        until(lambda: all(run.info()["calls"] for run in runs), 60)
        print(f"{(cost() - alone) / 30:.2f} for a run that makes a call a second")
        until(lambda: all(run.info()["status"] == "done" for run in runs), 90)
        fleet.drain(orchestrator)
        fleet.drain(worker)
        print(f"ms of CPU for a call, with 64 lanes at once: {_cost_of_a_busy_call(fleet):.2f}")


def _cost_of_a_busy_call(fleet: Any) -> float:
    """The ledger's steps for a call, with no container, sent so that Redis syncs many together."""
    ledger, lanes, calls_each = fleet.ledger, [f"busy-{n}" for n in range(64)], 100

    def make_calls(lane: str) -> None:
        read: list[tuple[str, str]] = []
        for _ in range(calls_each):
            call = Call(UseTool(name="bash", input={"command": "/bin/echo hi"}))
            ledger.submit(lane, [call], read=read)
            if not read:
                ledger.claim(lane, worker="bench", token=lane)
            ledger.take(lane, token=lane, begin=True)
            ledger.commit(lane, token=lane, call=call.id, result=Result("hi\n"))
            expect_hi(ledger.progress(call.id, wait=1).result.text)
            read = [(lane, call.id)]

    for lane in lanes:
        ledger.create(lane, kind="named", policy=Policy(), creator="bench")
    before = cpu_milliseconds(fleet.redis_process.pid)
    with concurrent.futures.ThreadPoolExecutor(len(lanes)) as pool:
        list(pool.map(make_calls, lanes))
    return (cpu_milliseconds(fleet.redis_process.pid) - before) / len(lanes) / calls_each
