"""The HTTP service on loopback, through our own client and through E2B's."""

import asyncio
import concurrent.futures
import contextlib
import functools
import multiprocessing
import resource
import statistics
import time
from collections.abc import Iterator

import e2b
import e2b_code_interpreter

from bench import peers
from bench.checkpoints import source_files
from bench.measure import ECHO, echo, expect_hi, figure, race, show, stack, timed
from tests.support.fleet import until
from tests.support.served import Served

FOLLOWERS = 1000
FLOODING_CONNECTIONS = 64
FLOOD_SECONDS = 25


@contextlib.contextmanager
def _served() -> Iterator[Served]:
    with stack() as fleet, Served(None, fleet=fleet) as served:
        yield served


def http() -> None:
    """A warm call through the service."""
    with _served() as served, peers.docker_exec(served.fleet) as docker_exec:
        member = served.member(max_rate=10_000)
        direct, remote = served.fleet.client.sandbox(), member.client.sandbox()
        theirs = e2b_code_interpreter.Sandbox.create(**member.e2b)
        command = " ".join(ECHO)
        samples = race(
            {
                "a call, direct": (lambda: echo(direct), 100),
                "a call over HTTP": (lambda: echo(remote), 100),
                "exec over HTTP": (lambda: expect_hi(remote.exec(ECHO).stdout), 50),
                "E2B commands.run": (lambda: expect_hi(theirs.commands.run(command).stdout), 50),
                "E2B files.write": (lambda: theirs.files.write("f", "hi"), 20),
                "E2B files.read": (lambda: expect_hi(theirs.files.read("f")), 20),
                "E2B run_code": (lambda: expect_hi(theirs.run_code("'hi'").text), 10),
                "docker exec": (docker_exec, 15),
            }
        )
        show(samples, "docker exec")
        starts = {
            "E2B Sandbox.create, with no pool": (lambda: e2b.Sandbox.create(**member.e2b), 2),
            "docker run": (lambda: peers.docker_run(served.fleet), 2),
        }
        show(race(starts), "docker run")


def http_input() -> None:
    """A first --in of 30,000 files and 500 MB, direct and through the service."""
    with _served() as served, source_files(30_000, 500_000_000) as folder:
        clients = {"direct": served.fleet.client, "over HTTP": served.member("default").client}
        samples: dict[str, list[float]] = {name: [] for name in clients}
        for name, client in [*clients.items()] * 4:
            until(lambda: not served.fleet.objects() and not served.fleet.containers())
            echo(box := client.sandbox("large"))
            samples[name].append(timed(functools.partial(box.copy_in, folder)))
            box.remove()
        show(samples, "direct")


def _request(method: str, path: str, token: str, body: str = "") -> bytes:
    head = f"{method} {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


async def _crowd(port: int, follow: list[bytes], flood: bytes, ready) -> dict[bytes, int]:
    statuses: dict[bytes, int] = {}
    streams = []
    for request in follow:
        streams.append(await asyncio.open_connection("127.0.0.1", port))
        streams[-1][1].write(request)
        if b"200 OK" not in await streams[-1][0].readuntil(b"data: "):
            raise RuntimeError("a follower was refused")
    ready.set()
    end = time.monotonic() + FLOOD_SECONDS

    async def send_without_pause() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while time.monotonic() < end:
            writer.write(flood)
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
            statuses[head[9:12]] = statuses.get(head[9:12], 0) + 1

    await asyncio.gather(*(send_without_pause() for _ in range(FLOODING_CONNECTIONS)))
    return statuses


def _be_a_crowd(*arguments) -> dict[bytes, int]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))
    return asyncio.run(_crowd(*arguments))


def neighbours() -> None:
    """One tenant's calls, while 1,000 followers are open and another tenant floods with calls."""
    context = multiprocessing.get_context("spawn")
    with (
        _served() as served,
        context.Manager() as manager,
        concurrent.futures.ProcessPoolExecutor(1, context) as elsewhere,
    ):
        quiet, watcher, flooder = (served.member() for _ in range(3))
        box = quiet.client.sandbox()
        echo(flooder.client.sandbox("flooded"))
        runs = [watcher.client.submit("$ true", approve="bash").id for _ in range(10)]
        paths = [f"/v1/runs/{run}/events" for run in runs] * (FOLLOWERS // len(runs))
        follow = [_request("GET", path, watcher.token) for path in paths]
        call = '{"tool": "bash", "input": {"command": "/bin/echo hi"}}'
        flood = _request("POST", "/v1/sandboxes/flooded/calls", flooder.token, call)

        def calls_for(seconds: float) -> list[float]:
            samples, end = [], time.monotonic() + seconds
            while time.monotonic() < end:
                samples.append(timed(lambda: echo(box)))
                time.sleep(0.02)
            return samples

        calls_for(2)
        samples = {"alone": calls_for(10)}
        ready = manager.Event()
        crowd = elsewhere.submit(_be_a_crowd, served.port, follow, flood, ready)
        until(lambda: ready.is_set() or crowd.done(), 120)
        samples["in the crowd"] = calls_for(FLOOD_SECONDS - 1)
        memory = figure(served.server.pid, "VmRSS")
        print(f"the flood's replies: {crowd.result()}; the server has {memory:.0f} MiB")
        time.sleep(1)
        samples["alone"] += calls_for(10)
        show(samples, "alone")
        alone, crowded = (statistics.quantiles(each, n=20)[-1] for each in samples.values())
        print(f"the 95th percentile grows {crowded / alone:.2f} times")
