"""Servers, workers and orchestrators die behind one address, while clients call and follow."""

import concurrent.futures
import os
import random
import threading
import time

from fumehood.orchestrator import Client
from tests.support.balancer import Balancer
from tests.support.fleet import free_port
from tests.support.served import Served

FAULTS = int(os.environ.get("TEST_HTTP_FAULTS", "14"))
SEED = int(os.environ.get("SEED", "1"))


def append_lines(client, name, is_over):
    """Return the numbers that were acknowledged, those in doubt, and what the file then has."""
    box, acknowledged, in_doubt = client.sandbox(name), [], []
    while not is_over.is_set():
        number = len(acknowledged) + len(in_doubt)
        command = f"echo {number} >>log; sleep 0.0{number % 9}"
        result = box.call("bash", {"command": command})
        (in_doubt if result.error else acknowledged).append(number)
    return acknowledged, in_doubt, list(map(int, box.read_bytes("log").split()))


def follow_runs(client, is_over):
    """Return how many runs were followed. Each follower must have seen exactly the journal."""
    count = 0
    while not is_over.is_set():
        task = "".join(f"$ echo {n} >>log; sleep 0.1\n" for n in range(5)) + "$ xargs <log"
        run = client.submit(task, id=f"run{count}")
        seen = [event for event in run.events() if "live" not in event]
        assert seen == list(run.events(follow=False))
        assert run.wait().text.splitlines()[0] == "Result: 0 1 2 3 4"
        count += 1
    assert len(client.runs()) == count
    return count


def test_no_call_runs_twice_and_no_follower_misses_an_event(engine, tmp_path):
    chance, is_over = random.Random(SEED), threading.Event()
    with Served(tmp_path) as served, concurrent.futures.ThreadPoolExecutor(8) as pool:
        fleet, ports = served.fleet, [served.port, free_port()]
        servers = [served.server, served.start_server(ports[1])]
        with Balancer(ports) as address:
            clients = [Client(address.url, token=served.member().token) for _ in range(2)]
            writers = [
                pool.submit(append_lines, client, name, is_over)
                for client in clients
                for name in "ab"
            ]
            followers = [pool.submit(follow_runs, client, is_over) for client in clients]
            try:
                for number in range(FAULTS):
                    time.sleep(chance.uniform(0.2, 1))
                    which = chance.randrange(2)
                    if number % 14 == 4:
                        served.worker.kill()
                        served.worker = fleet.worker()
                    elif number % 14 == 9:
                        served.orchestrator.kill()
                        served.orchestrator = fleet.orchestrator(served.model)
                    elif number % 14 == 12:
                        fleet.restart_redis()
                    elif number % 4 == 3:
                        address.cut_connections()
                    else:
                        servers[which].kill()
                        servers[which].wait()
                        servers[which] = served.start_server(ports[which])
            finally:
                is_over.set()
            totals = [0, 0]
            for writer in writers:
                acknowledged, in_doubt, written = writer.result()
                assert written == sorted(set(written))
                assert [number for number in written if number not in in_doubt] == acknowledged
                totals = [totals[0] + len(acknowledged), totals[1] + len(in_doubt)]
            runs = sum(follower.result() for follower in followers)
            print(f"{FAULTS} faults: {totals[0]} calls, {totals[1]} failed, {runs} runs")
            assert totals[0] > 20 * totals[1] and runs >= 2
            for client in clients:
                client.close()
        assert served.failures_logged() == []
