"""Timing, reading a process's figures, and a fleet like the local default."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fumehood.orchestrator import Sandbox
from tests.support.fleet import Fleet

ECHO = ["/bin/echo", "hi"]
Action = Callable[[], object]


@contextlib.contextmanager
def stack() -> Iterator[Any]:
    with tempfile.TemporaryDirectory(prefix="fumehood-bench-") as folder:
        path = f"{folder}/redis.sock"
        options = ["--port", "0", "--unixsocket", path]
        with Fleet(folder, options, "unix://:{password}@" + path) as fleet:
            yield fleet


def bash(box: Sandbox, command: str, timeout: float | None = None) -> str:
    return box.call("bash", {"command": command}, timeout).checked().text


def expect_hi(output: str | bytes) -> None:
    if output.strip() not in ("hi", b"hi"):
        raise RuntimeError(f"expected hi, got {output!r}")


def echo(box: Sandbox) -> None:
    expect_hi(bash(box, " ".join(ECHO)))


def timed(action: Action) -> float:
    """In milliseconds."""
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000


def race(actions: dict[str, tuple[Action, int]], rounds: int = 10) -> dict[str, list[float]]:
    """Each action so many times a round. Taking turns spreads the machine's moods over all."""
    samples: dict[str, list[float]] = {name: [] for name in actions}
    for action, _ in actions.values():
        action()
    for _ in range(rounds):
        for name, (action, times) in actions.items():
            samples[name] += [timed(action) for _ in range(times)]
    return samples


def show(samples: dict[str, list[float]], baseline: str) -> None:
    print(f"{'':42}{'median':>11}{'p95':>11}{'n':>6}  speed beside {baseline}")
    for name, times in samples.items():
        median, p95 = (
            statistics.median(times),
            statistics.quantiles(times, n=20, method="inclusive")[-1],
        )
        ratio = statistics.median(samples[baseline]) / median
        print(f"{name:42}{median:8.1f} ms{p95:8.1f} ms{len(times):6}  {ratio:.2f}x")


def figure(pid: int, name: str, file: str = "status") -> float:
    """A line of /proc, with sizes in MiB."""
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    value, *unit = next(line for line in lines if line.startswith(f"{name}:")).split()[1:]
    return int(value) / (1024 if unit else 1)


def cpu_milliseconds(pid: int) -> float:
    files = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in files) / 1e6
