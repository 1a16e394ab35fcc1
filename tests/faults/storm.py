"""Runs append numbered lines while processes die. `make faults` is the long version."""

import argparse
import collections
import contextlib
import random
import signal
import tempfile
import threading
import time

import docker

from tests.support.fake_api import DONE, FakeApi, bash, turn_of
from tests.support.fleet import Fleet, clear_environment, until

TURNS, AT_ONCE = 8, 5


def script(request):
    turn = turn_of(request)
    if turn == TURNS:
        return DONE
    return [bash(f"echo {turn}.{n} >>log; sleep .15") for n in range(1 + turn % 3)]


CALLS_PER_RUN = sum(1 + turn % 3 for turn in range(TURNS))


class Trial:
    def __init__(self, fleet, api, seed):
        self.fleet, self.api, self.rng = fleet, api, random.Random(seed)
        self.workers = [fleet.worker() for _ in range(3)]
        self.orchestrators = [fleet.orchestrator(api) for _ in range(2)]
        self.runs, self.thaws = [], []
        self.faults, self.outcomes = collections.Counter(), collections.Counter()

    def kill_worker(self):
        self._take(self.workers).kill()
        self.workers.append(self.fleet.worker(wait=False))

    def kill_orchestrator(self):
        self._take(self.orchestrators).kill()
        self.orchestrators.append(self.fleet.orchestrator(self.api, wait=False))

    def freeze_worker(self):
        self._freeze(self.rng.choice(self.workers[:2]))

    def freeze_orchestrator(self):
        self._freeze(self.orchestrators[0])

    def kill_container(self):
        choice = self.rng.random()
        running = until(lambda: self._keep_busy() or self.fleet.containers(all=False), 60)
        with contextlib.suppress(docker.errors.APIError):  # it ended first
            self.fleet.docker.api.kill(running[int(choice * len(running))])

    def restart_redis(self):
        self.fleet.redis_process.kill()
        self.fleet.redis_process.wait()
        time.sleep(self.rng.choice((0, 0.5, 5)))
        self.fleet.start_redis()

    def _take(self, processes):
        """Never the newest, which may have no work yet."""
        return processes.pop(self.rng.randrange(len(processes) - 1))

    def _freeze(self, process):
        process.send_signal(signal.SIGSTOP)
        # Shorter than a lease, about as long, and longer.
        self.thaws.append(
            threading.Timer(self.rng.choice((1, 5.5, 8)), process.send_signal, [signal.SIGCONT])
        )
        self.thaws[-1].start()

    def _unfinished(self):
        statuses = {run: run.info()["status"] for run in self.runs}
        for run, status in statuses.items():
            if status == "failed":  # three turns in a row found no sandbox
                assert run.outcome().exit_code == 125, run.outcome()
                self.outcomes["runs resumed by hand"] += 1
                run.resume(detach=True)
        return sum(status != "done" for status in statuses.values())

    def _keep_busy(self):
        for _ in range(AT_ONCE - self._unfinished()):
            self.runs.append(self.fleet.client.submit("Append."))

    def shake(self, calls, faults):
        kinds = [
            self.kill_worker,
            self.freeze_worker,
            self.kill_orchestrator,
            self.freeze_orchestrator,
            self.kill_container,
            self.restart_redis,
        ]
        while self.faults.total() < faults or len(self.runs) * CALLS_PER_RUN < calls:
            for fault in self.rng.sample(kinds, len(kinds)):
                for _ in range(self.rng.randint(4, 16)):
                    self._keep_busy()
                    time.sleep(0.2)
                fault()
                self.faults[fault.__name__] += 1
        for thaw in self.thaws:
            thaw.join()
        until(lambda: not self._unfinished(), 180)

    def verify(self, run):
        events = list(run.events(follow=False))
        turns = [event for event in events if event["type"] == "turn"]
        lines = {
            call: f"{turn}.{n}"
            for turn, event in enumerate(turns)
            for n, call in enumerate(event["calls"])
        }
        results = [event for event in events if event["type"] == "result"]
        assert [result["call"] for result in results] == list(lines), "one result for each call"
        assert (len(turns), len(lines)) == (TURNS + 1, CALLS_PER_RUN)
        acknowledged = [lines[result["call"]] for result in results if result["success"]]
        found = run.sandbox.read_bytes("log").decode().split()
        assert found == acknowledged, f"the run {run.id} lost or doubled a write: {found}"
        for result in results:
            again = "ran again" in result["content"]
            self.outcomes[
                result["error"]["code"] if result["error"] else "ok, ran again" if again else "ok"
            ] += 1

    def verify_nothing_is_left(self):
        fleet = self.fleet
        for run in self.runs:
            run.remove()
        fleet.client.gc()
        with contextlib.suppress(AssertionError):
            until(lambda: not (fleet.containers() or fleet.leftovers() or fleet.objects()), 45)
        left = fleet.containers(), fleet.leftovers(), fleet.objects()
        assert left == ([], [], {}), left


def trial(folder, calls, faults, seed):
    with FakeApi(script) as api, Fleet(folder) as fleet:
        done = Trial(fleet, api, seed)
        done.shake(calls, faults)
        assert api.violations == []
        for run in done.runs:
            done.verify(run)
        done.verify_nothing_is_left()
    return done


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("calls", "faults", "seed"):
        parser.add_argument(f"--{option}", type=int, required=True)
    clear_environment()
    folder = tempfile.mkdtemp(prefix="fumehood-faults-")
    print(f"logs: {folder}", flush=True)
    done = trial(folder, **vars(parser.parse_args()))
    print(f"{done.faults.total()} faults: {dict(done.faults)}")
    print(f"{len(done.runs) * CALLS_PER_RUN} calls in {len(done.runs)} runs: {dict(done.outcomes)}")
    print("none lost, none doubled, one result each, every history valid, nothing left behind")
