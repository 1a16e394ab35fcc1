"""Runs append numbered lines, and a client moves files, while processes die. `make faults` is the long version."""

import argparse
import collections
import contextlib
import json
import random
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import docker

from fumehood.orchestrator import Failure
from tests.support import mcp_server
from tests.support.clock import Clock
from tests.support.engine import OwnEngine
from tests.support.fake_api import DONE, FakeApi, bash, turn_of, use
from tests.support.fleet import Fleet, backend_of, clear_environment, until

TURNS, AT_ONCE = 8, 5


def family_script(request, task, turn):
    """A parent and two children each append lines through an MCP server, to a file of their own."""
    append = use("t__append", file=task, line=f"{task}.{turn}")
    if task != "parent":
        return DONE if turn == 3 else [append, bash("sleep .15")]
    children = re.findall(r'with run "(.*?)"', str(request["messages"]))
    return [
        [append, use("agent_helper", task="left"), use("agent_helper", task="right")],
        [*(use("take_changes", run=child) for child in children), append],
        DONE,
    ][turn]


def script(request):
    turn = turn_of(request)
    if (task := request["messages"][0]["content"][0]["text"]) != "Append.":
        return family_script(request, task, turn)
    if turn == TURNS:
        return DONE
    return [bash(f"echo {turn}.{n} >>log; sleep .15") for n in range(1 + turn % 3)]


CALLS_PER_RUN = sum(1 + turn % 3 for turn in range(TURNS))


class Mover(threading.Thread):
    """Sends large files in and out. A transfer may fail, but it never gives other bytes."""

    def __init__(self, fleet, seed):
        super().__init__(daemon=True)
        self.box, self.folder = fleet.client.sandbox("mover"), fleet.folder / "moved"
        self.rng, self.outcomes = random.Random(seed), collections.Counter()
        self.wanted, self.over, self.wrong = threading.Event(), False, []
        self.client, self.backups = fleet.client, 0
        self.folder.mkdir()
        self.box.write_bytes("f", b"")
        self.possible = {hash(b"")}  # of what the file may hold
        self.forgiven, self.is_forgiving = set(), False  # what a backup of Redis may bring back

    def run(self):
        while self.wanted.wait(3) or not self.over:
            self.wanted.clear()
            for step in (self._send, self._check, self._start_anew):
                try:
                    step()
                    self.outcomes["transfers"] += 1
                except Failure as failure:
                    self.outcomes[f"transfers {failure.code}"] += 1
                except Exception as error:
                    self.wrong.append(repr(error))

    def _send(self):
        data = self.rng.randbytes(6_000_000)
        self.possible.add(hash(data))
        if self.rng.random() < 0.5:
            self.box.write_bytes("f", data)
        else:
            (self.folder / "input").write_bytes(data)
            self.box.copy_in(self.folder / "input")
            assert not self.box.exec(["cp", "input", "f"]).exit_code or self.is_forgiving
        if self.is_forgiving:
            self.forgiven |= self.possible
        self.possible = {hash(data)}

    def _start_anew(self):
        """An input this large goes into a new sandbox while it is stored."""
        if self.rng.random() < 0.5:
            (self.folder / "first").write_bytes(data := self.rng.randbytes(10_000_000))
            backups = self.backups
            try:
                box = self.client.sandbox("anew", inputs=[self.folder / "first"])
                is_whole = box.exec(["cat", "first"]).stdout == data
                assert is_whole or self.is_forgiving or self.backups != backups, "a wrong input"
            finally:
                backend_of(self.client).ledger.remove("anew")

    def _check(self):
        if self.rng.random() < 0.5:
            found = self.box.read_bytes("f")
        else:
            self.box.export(self.folder / "back", "f")
            found = (self.folder / "back").read_bytes()
        assert hash(found) in self.possible | self.forgiven, "a transfer gave other bytes"


class Trial:
    def __init__(self, fleet, api, seed, engine, clock):
        self.engine, self.clock = engine, clock
        self.fleet, self.api, self.rng = fleet, api, random.Random(seed)
        self.workers = [fleet.worker() for _ in range(3)]
        self.orchestrators = [fleet.orchestrator(api) for _ in range(2)]
        self.runs, self.done, self.thaws, self.calls = [], set(), [], 0
        self.set_back = set()  # runs that were at work when Redis went back to a backup
        (fleet.folder / "m.json").write_text(json.dumps({"mcpServers": {"t": mcp_server.entry()}}))
        (fleet.folder / "helper.toml").write_text('mcp = "m.json"')
        self.mover = Mover(fleet, seed)
        self.mover.start()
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
        self.fleet.restart_redis(pause=self.rng.choice((0, 0.5, 5)))

    def restore_redis(self):
        self.set_back |= {run for run in self.runs if run.info()["status"] != "done"}
        self.mover.forgiven |= self.mover.possible
        self.mover.is_forgiving = True
        backup = self.fleet.back_up_redis()
        time.sleep(self.rng.choice((0.2, 1, 2)))
        self.fleet.restart_redis(backup)
        self.mover.backups += 1
        self.mover.is_forgiving = False

    def restart_engine(self):
        self.engine.stop()
        self.engine.start()

    def jump_clock(self):
        self.clock.jump(self.rng.choice((-1, 1)) * self.rng.choice((30, 600, 7200)))

    def fill_store(self):
        used = shutil.disk_usage(self.fleet.store).used
        for size, pause in ((used + (7 << 20), self.rng.choice((0.5, 2))), (4 << 30, 0)):
            subprocess.run(["mount", "-o", f"remount,size={size}", self.fleet.store], check=True)
            time.sleep(pause)

    def cut_transfer(self):
        self.mover.wanted.set()
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:
            if len(self.fleet.redis.pubsub_channels("fumehood:stream:*")) == 2:
                self.outcomes["cuts in mid-transfer"] += 1
                break
            time.sleep(0.002)
        self.fleet.drop_connections()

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
        statuses = {run: run.info()["status"] for run in self.runs if run not in self.done}
        self.done |= {run for run, status in statuses.items() if status == "done"}
        for run, status in statuses.items():
            if status == "failed":  # three turns in a row found no sandbox
                assert run.outcome().exit_code == 125, run.outcome()
                self.outcomes["runs resumed by hand"] += 1
                run.resume(detach=True)
        return sum(status != "done" for status in statuses.values())

    def _keep_busy(self):
        for _ in range(AT_ONCE - self._unfinished()):
            helper = self.fleet.folder / "helper.toml"
            if len(self.runs) % 4:
                self.runs.append(self.fleet.client.submit("Append."))
            else:
                self.runs.append(self.fleet.client.submit("parent", agent=helper, subagents=helper))

    def shake(self, calls, faults):
        kinds = [
            self.kill_worker,
            self.freeze_worker,
            self.kill_orchestrator,
            self.freeze_orchestrator,
            self.kill_container,
            self.restart_redis,
            self.restore_redis,
            self.restart_engine,
            self.jump_clock,
            self.fill_store,
            self.cut_transfer,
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
        self.mover.over = True
        self.mover.join()
        self.outcomes += self.mover.outcomes
        assert self.mover.wrong == []

    def verify_member(self, run, is_set_back):
        """Of a family. Returns the lines of its own file."""
        events, task = list(run.events(follow=False)), run.info()["task"]
        turns = [event for event in events if event["type"] == "turn"]
        calls = {call: f"{task}.{n}" for n, turn in enumerate(turns) for call in turn["calls"]}
        results = [event for event in events if event["type"] == "result"]
        assert [result["call"] for result in results] == list(calls), "one result for each call"
        assert sum(event["type"] == "start" for event in events) <= 1, f"{run.id} started twice"
        written = [calls[r["call"]] for r in results if r["tool"] == "t__append" and r["success"]]
        found = run.sandbox.exec(["cat", task]).stdout.decode().split()
        assert set(written) <= set(found) if is_set_back else found == written, (run.id, found)
        self.outcomes.update(
            f"{r['tool']} {r['error']['code'] if r['error'] else 'ok'}" for r in results
        )
        self.calls += len(results)
        return found

    def verify_family(self, run):
        self.verify_member(run, run in self.set_back)
        children, events = run.children(), str(list(run.events(follow=False)))
        assert len(children) == len(run.family()) == 2
        for child in children:
            lines, name = self.verify_member(child, run in self.set_back), child.info()["task"]
            if f"Taken: added {name}." in events:
                assert run.sandbox.read_bytes(name).decode().split() == lines
        self.outcomes["families"] += 1

    def verify(self, run):
        if run.info()["task"] == "parent":
            self.verify_family(run)
            return
        self.calls += CALLS_PER_RUN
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
        run.sandbox.export(log := self.fleet.folder / "log", "log")
        found = log.read_text().split()
        if run in self.set_back:  # its files may also show calls that its journal has forgotten
            assert set(acknowledged) <= set(found), f"the run {run.id} lost a write: {found}"
        else:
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
        self.mover.box.remove()
        fleet.ledger.remove("anew")
        fleet.client.gc()
        with contextlib.suppress(AssertionError):
            until(lambda: not (fleet.containers() or fleet.leftovers() or fleet.objects()), 45)
        left = fleet.containers(), fleet.leftovers(), fleet.objects()
        assert left == ([], [], {}), left


def trial(folder, calls, faults, seed):
    with contextlib.ExitStack() as stack:
        api, clock = stack.enter_context(FakeApi(script)), Clock(folder)
        engine = stack.enter_context(OwnEngine(folder))
        (store := Path(folder, "store")).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4g", "store", store], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", store])
        fleet = stack.enter_context(Fleet(folder, env=engine.env | clock.env))
        fleet.docker = docker.from_env(environment=engine.env)
        done = Trial(fleet, api, seed, engine, clock)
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
    print(f"{done.calls} calls in {len(done.runs)} runs: {dict(done.outcomes)}")
    print(f"{len(done.set_back)} runs were set back by a backup, and checked only for lost writes")
    print("none lost, none doubled, one result each, every history valid, nothing left behind")
