"""Sandboxes and runs append numbered lines and make requests, while hosts are cut off or fail over.

`make faults ON=hosts` is the long version.
"""

import argparse
import collections
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time

from fumehood.orchestrator import Client
from tests.faults import storm
from tests.faults.hosts import Hosts
from tests.support.fake_api import FakeApi
from tests.support.fleet import FUMEHOOD, clear_environment, until
from tests.support.helpers import sh
from tests.support.websites import Site, page

# These are shorter than a lease, about as long, and longer than a connection's patience.
SECONDS = (1, 5.5, 8, 12)


class Caller(threading.Thread):
    """Makes numbered calls in one sandbox, one after the other, and keeps their results."""

    def __init__(self, box, log, site_url=None):
        super().__init__(daemon=True)
        self.box, self.log, self.site_url = box, log, site_url
        self.results, self.is_over = {}, False

    def run(self):
        for number in itertools.count():
            if self.is_over:
                return
            request = f"curl -fs {self.site_url}/?{self.box.name}.{number}.$part"
            work = f"for part in 1 2 3; do {request if self.site_url else ':'}; sleep .3; done"
            result = self.box.call("bash", {"command": f"echo {number} >>{self.log}; {work}"}, 20)
            self.results[number] = (result, time.monotonic())

    def verify(self, requests, outcomes):
        found = list(map(int, self.box.read_bytes(self.log).split()))
        assert len(found) == len(set(found)), f"{self.box.name} doubled a write"
        for number, (result, answered_at) in self.results.items():
            code = result.error.code if result.error else "ok"
            outcomes["ok, ran again" if code == "ok" and "ran again" in result.text else code] += 1
            # A caller that has lost Redis says so, and only then may its call go on.
            if "may still run" in result.text:
                outcomes["given up by their caller"] += 1
                continue
            is_kept = code in ("ok", "exit_status", "timeout")
            assert (number in found) == is_kept, (self.box.name, number, result.text)
            for part in (1, 2, 3):
                times = requests[f"{self.box.name}.{number}.{part}"]
                assert len(times) <= 1, f"{self.box.name} sent a request twice: {result.text}"
                assert all(at < answered_at for at in times), f"a request came after {result.text}"
                assert code != "unavailable" or not times, f"a request, though {result.text}"


class Trial:
    def __init__(self, hosts, site, api, seed):
        self.hosts, self.rng = hosts, random.Random(seed)
        self.faults, self.outcomes = collections.Counter(), collections.Counter()
        self._flags = ("--root", "--allow", site.address)
        self._mending, self._troubled = [], set()
        for host in hosts.worker_hosts:
            hosts.start_worker(host, *self._flags)
        hosts.spawn([FUMEHOOD, "orchestrator"], api.env)
        self.client = client = hosts.enter_context(Client(hosts.url))
        until(lambda: len(client.status()["workers"]) == len(hosts.worker_hosts), 60)
        sh(large := client.sandbox("large"), "touch {1..600}")
        set_up = {"setup": "echo made >/opt/made", "setup_allow": []}
        self.callers = [
            Caller(client.sandbox("plain"), "log"),
            Caller(large.fork(name="fork"), "log"),
            Caller(client.sandbox("online", allow=site.address), "log", site.url),
            Caller(client.sandbox("root", root=True, allow=site.address), "/etc/log", site.url),
            Caller(client.sandbox("set-up", allow=site.address, **set_up), "log", site.url),
        ]
        self.places = collections.defaultdict(set)
        self.runs = [client.submit("Append.")]
        for caller in self.callers:
            sh(caller.box, f"touch {caller.log}")
            caller.start()

    def _for_a_while(self, what, begin, end):
        """Begin a fault now, and end it later. Nothing else happens to `what` meanwhile."""

        def mend():
            end()
            if what == "redis":
                until(self.hosts.is_redis_whole, 90)
            self._troubled.remove(what)

        self._troubled.add(what)
        begin()
        self._mending.append(threading.Timer(self.rng.choice(SECONDS), mend))
        self._mending[-1].start()

    def _cut(self, what, pairs):
        self._for_a_while(
            what,
            lambda: [sender.stop_sending_to(receiver) for sender, receiver in pairs],
            lambda: [sender.send_again_to(receiver) for sender, receiver in pairs],
        )

    def _freeze(self, what, process):
        stop, go_on = (lambda s=s: process.send_signal(s) for s in (signal.SIGSTOP, signal.SIGCONT))
        self._for_a_while(what, stop, go_on)

    def _a_worker(self):
        return self.rng.choice(
            until(lambda: [h for h in self.hosts.worker_hosts if h not in self._troubled], 90)
        )

    def _the_master(self):
        until(lambda: "redis" not in self._troubled, 120)
        return until(self.hosts.master, 90)

    def worker_cannot_send_to_redis(self):
        host = self._a_worker()
        self._cut(host, [(host, other) for other in self.hosts.redis_hosts])

    def worker_cannot_hear_redis(self):
        host = self._a_worker()
        self._cut(host, [(other, host) for other in self.hosts.redis_hosts])

    def worker_loses_the_store_and_the_site(self):
        host, hub = self._a_worker(), self.hosts.hub
        self._cut(host, [self.rng.choice([(host, hub), (hub, host)])])

    def kill_worker(self):
        host = self._a_worker()
        self._for_a_while(
            host, host.process.kill, lambda: self.hosts.start_worker(host, *self._flags)
        )

    def freeze_worker(self):
        host = self._a_worker()
        self._freeze(host, host.process)

    def kill_master(self):
        master = self._the_master()
        self._for_a_while("redis", master.process.kill, lambda: self.hosts.start_redis(master))

    def master_loses_its_replicas(self):
        """The workers and the callers still reach it, while the Sentinels choose another."""
        master = self._the_master()
        others = [host for host in self.hosts.redis_hosts if host is not master]
        self._cut("redis", [pair for host in others for pair in ((master, host), (host, master))])

    def fail_over_while_a_replica_lags(self):
        master = self._the_master()
        replica = self.rng.choice([host for host in self.hosts.redis_hosts if host is not master])

        def begin():
            master.stop_sending_to(replica)
            time.sleep(1.5)
            master.process.kill()
            master.send_again_to(replica)

        self._for_a_while("redis", begin, lambda: self.hosts.start_redis(master))

    def callers_lose_the_master(self):
        master, hub = self._the_master(), self.hosts.hub
        self._cut("redis", [self.rng.choice([(master, hub), (hub, master)])])

    def _keep_a_run_going(self):
        run = self.runs[-1]
        status = run.info()["status"]
        if status == "done":
            self.runs.append(self.client.submit("Append."))
        elif status == "failed":  # three turns in a row found no sandbox
            assert run.outcome().exit_code == 125, run.outcome()
            run.resume(detach=True)
        return status == "done"

    def _await_an_answer(self):
        """Return once each caller has had a result since now, so that the next fault meets work."""
        counts = [len(caller.results) for caller in self.callers]
        deadline = time.monotonic() + 4
        while time.monotonic() < deadline:
            if all(len(c.results) > n for c, n in zip(self.callers, counts, strict=True)):
                return
            time.sleep(0.1)

    def shake(self, faults):
        kinds = [
            self.worker_cannot_send_to_redis,
            self.worker_cannot_hear_redis,
            self.worker_loses_the_store_and_the_site,
            self.kill_worker,
            self.freeze_worker,
            self.kill_master,
            self.master_loses_its_replicas,
            self.fail_over_while_a_replica_lags,
            self.callers_lose_the_master,
        ]
        while self.faults.total() < faults:
            for fault in self.rng.sample(kinds, len(kinds)):
                self._await_an_answer()
                if "redis" not in self._troubled:
                    self._keep_a_run_going()
                    for caller in self.callers:
                        self.places[caller.box.name].add(caller.box.info().worker)
                fault()
                self.faults[fault.__name__] += 1
        for mending in self._mending:
            mending.join()
        assert not self._troubled
        for caller in self.callers:
            caller.is_over = True
        for caller in self.callers:
            caller.join(200)
            assert not caller.is_alive(), f"a call of {caller.box.name} has no result"
        until(self._keep_a_run_going, 200)
        self.runs.pop().remove()

    def verify_on_each_host(self, requests):
        """Each host in turn is the only one, so it must open every sandbox, whatever its image."""
        hosts = self.hosts
        until(
            lambda: (
                sum(not w["problem"] for w in self.client.status()["workers"])
                == len(hosts.worker_hosts)
            ),
            90,
        )
        for host in hosts.worker_hosts:
            host.process.terminate()
        for host in hosts.worker_hosts:
            assert host.process.wait(120) == 0
        for host in hosts.worker_hosts:
            hosts.start_worker(host, *self._flags)
            outcomes = collections.Counter()
            for caller in self.callers:
                caller.verify(requests, outcomes)
            assert self.callers[-1].box.read_bytes("/opt/made") == b"made\n"
            if host is hosts.worker_hosts[-1]:
                self.outcomes += outcomes
                self._verify_runs()
                assert self.client.verify()["bad_blocks"] == 0
            host.process.terminate()
            host.process.wait(120)

    def _verify_runs(self):
        for run in self.runs:
            events = list(run.events(follow=False))
            turns = [event for event in events if event["type"] == "turn"]
            lines = {
                c: f"{t}.{n}" for t, turn in enumerate(turns) for n, c in enumerate(turn["calls"])
            }
            results = [event for event in events if event["type"] == "result"]
            assert [result["call"] for result in results] == list(lines), "one result for each call"
            shown = [lines[result["call"]] for result in results if result["success"]]
            assert run.sandbox.exec(["cat", "log"]).stdout.decode().split() == shown, run.id
            self.outcomes["calls of runs"] += len(results)


def trial(folder, faults, seed, workers):
    requests = collections.defaultdict(list)

    def note(request):
        requests[request.path.partition("?")[2]].append(time.monotonic())
        return page("ok")

    with (
        Hosts(folder, workers) as hosts,
        Site({"/": note}, host=hosts.hub.address) as site,
        FakeApi(storm.script) as api,
    ):
        done = Trial(hosts, site, api, seed)
        done.shake(faults)
        done.verify_on_each_host(requests)
        done.outcomes["requests"] = len(site.seen)
        assert api.violations == []
    return done


if __name__ == "__main__":
    if os.readlink("/proc/self/ns/net") == os.readlink(f"/proc/{os.getppid()}/ns/net"):
        sys.exit(subprocess.call(["unshare", "--net", *sys.orig_argv]))
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("faults", "seed", "workers"):
        parser.add_argument(f"--{option}", type=int, required=True)
    parser.add_argument("--folder", default=None)
    options = vars(parser.parse_args())
    options["folder"] = options["folder"] or tempfile.mkdtemp(prefix="fumehood-hosts-")
    clear_environment()
    print(f"logs: {options['folder']}", flush=True)
    done = trial(**options)
    print(f"{done.faults.total()} faults: {dict(done.faults)}")
    print(f"results: {dict(done.outcomes)}")
    print(f"workers that held each sandbox: {[len(ids - {None}) for ids in done.places.values()]}")
    print("nothing shown was lost, and no request came twice or after its result")
