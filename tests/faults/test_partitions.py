"""A worker is cut off, or Redis fails over to a replica."""

import signal
import subprocess
import sys
import tempfile
import time

import pytest
import redis

from fumehood.orchestrator import Client, Failure, InvalidInput
from fumehood.sandbox.queue.connection import Database
from tests.support.fleet import REDIS_SERVER, Fleet, free_port, until
from tests.support.helpers import ROOT, sh
from tests.support.relay import Relay
from tests.support.websites import Site, page


@pytest.fixture
def plain_fleet(engine, tmp_path):
    """A fleet whose Redis never has TLS, so that relays and replicas can reach it."""
    with Fleet(tmp_path / "fleet", tls=False) as fleet:
        yield fleet


@pytest.fixture
def link(plain_fleet):
    with tempfile.TemporaryDirectory() as folder, Relay(f"{folder}/s", plain_fleet.port) as relay:
        relay.env = {"FUMEHOOD_REDIS_URL": f"unix://:{plain_fleet.password}@{relay.path}"}
        yield relay
        relay.flowing.set()


def test_a_worker_that_is_cut_off_lets_nothing_out_after_the_result(
    plain_fleet, link, background, monkeypatch
):
    monkeypatch.setenv("FUMEHOOD_WAIT", "3")
    with Site({"/": page("ok")}) as site, Client(plain_fleet.url) as client:
        plain_fleet.worker("--allow", site.address, env=link.env)
        box = client.sandbox(allow=site.address)
        call = background(
            sh, box, f"while :; do curl -s {site.url}; sleep .1; done", "outcome_unknown"
        )
        until(lambda: len(site.seen) > 3)
        link.flowing.clear()
        call.result(90)
        requests = len(site.seen)
        time.sleep(2)
        link.flowing.set()
        until(lambda: not plain_fleet.containers())
        assert len(site.seen) == requests


def test_nor_after_its_sandbox_was_removed(plain_fleet, link, background):
    with Site({"/": page("ok")}) as site:
        plain_fleet.worker("--allow", site.address, env=link.env)
        box = plain_fleet.client.sandbox(allow=site.address)
        call = background(sh, box, f"while :; do curl -s {site.url}; sleep .1; done", "cancelled")
        until(lambda: len(site.seen) > 3)
        link.flowing.clear()
        box.remove()
        requests = len(site.seen)
        call.result(10)
        time.sleep(2)
        assert len(site.seen) == requests


def test_traffic_goes_on_after_an_outage_that_cost_no_lease(fleet, background):
    with Site({"/": page("ok")}) as site:
        fleet.worker("--allow", site.address)
        box = fleet.client.sandbox(allow=site.address)
        call = background(
            sh, box, f"for i in $(seq 16); do curl -fs {site.url} || exit; sleep .4; done"
        )
        until(lambda: site.seen)
        fleet.restart_redis(pause=5)
        assert (call.result(90).count("ok"), len(site.seen)) == (16, 16)


def test_a_spawned_process_hears_of_its_lost_worker_as_soon_as_a_call_would(fleet):
    worker = fleet.worker()
    with fleet.client.sandbox().spawn(["sleep", "99"]) as process:
        worker.kill()
        with pytest.raises(Failure, match="its worker lost"):
            process.wait()


def start_replica(fleet):
    port, folder = free_port(), tempfile.mkdtemp(dir=fleet.folder)
    login = ("--requirepass", fleet.password, "--masterauth", fleet.password)
    durable = ("--appendonly", "yes", "--appendfsync", "always", "--dir", folder)
    fleet.redis.config_set("repl-diskless-sync-delay", 0)
    process = fleet.spawn(
        [
            REDIS_SERVER,
            "--bind",
            "127.0.0.1",
            "--port",
            port,
            "--replicaof",
            "127.0.0.1",
            fleet.port,
            *login,
            *durable,
        ]
    )
    until(lambda: fleet.redis.info("replication").get("slave0", {}).get("state") == "online")
    return process, port


def test_a_redis_that_would_go_on_without_its_replica_needs_consent(plain_fleet):
    start_replica(plain_fleet)
    assert "min-replicas-to-write 1" in plain_fleet.cli("worker", code=125).stderr
    plain_fleet.worker("--accept-data-loss")
    assert sh(plain_fleet.client.sandbox(), "echo hi") == "hi\n"


def test_a_result_is_shown_only_once_it_would_survive_a_failover(plain_fleet, background):
    fleet, port = plain_fleet, free_port()
    replica, replica_port = start_replica(fleet)
    fleet.redis.config_set("min-replicas-to-write", 1)
    (config := fleet.folder / "sentinel.conf").write_text(
        f"bind 127.0.0.1\nport {port}\nrequirepass watch\nsentinel monitor main 127.0.0.1 {fleet.port} 1\n"
        f"sentinel auth-pass main {fleet.password}\nsentinel down-after-milliseconds main 3000\n"
    )
    fleet.spawn([REDIS_SERVER, config, "--sentinel"], cwd=fleet.folder)
    until(lambda: "+slave" in fleet.processes[-1].log.read_text())
    hosts = f"127.0.0.1:{free_port()},127.0.0.1:{port}"
    url = f"redis+sentinel://:{fleet.password}@{hosts}/main?sentinel_password=watch"
    with Site({"/": page("ok")}) as site, Client(url) as client:
        fleet.worker("--allow", site.address, env={"FUMEHOOD_REDIS_URL": url})
        box = client.sandbox("x", allow=site.address)
        sh(box, "echo 1 >>log")
        replica.send_signal(signal.SIGSTOP)
        call = background(box.call, "bash", {"command": f"curl -s {site.url}; echo 2 >>log"})
        time.sleep(2)
        assert (call.done(), site.seen) == (False, [])
        fleet.redis_process.kill()
        replica.send_signal(signal.SIGCONT)
        assert call.result(90).text.startswith("ok")
        box.park()
        assert (box.read_bytes("log"), len(site.seen)) == (b"1\n2\n", 1)
    assert redis.Redis(port=replica_port, password=fleet.password).role()[0] == b"master"


@pytest.mark.parametrize(
    "rest", ["host", "host/", "/main", "a,,b/main", "host:x/main", "host/main/x"]
)
def test_a_malformed_url_of_sentinels_is_refused(rest):
    with pytest.raises(InvalidInput, match="must look like"):
        Database(f"redis+sentinel://{rest}")


@pytest.mark.timeout(600)
def test_a_short_storm_across_hosts(engine, tmp_path):
    options = ["--faults", "9", "--seed", "1", "--workers", "2", "--folder", tmp_path]
    command = [sys.executable, "-m", "tests.faults.storm_across_hosts", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "9 faults" in done.stdout
