import socket

import httpx
import pytest

from tests.support.fleet import until
from tests.support.helpers import sh


@pytest.fixture
def seaweed(fleet):
    """Starts SeaweedFS on loopback, again and again on the same data."""
    names = ("master.port", "volume.port", "filer.port", "s3.port")
    names += (*(f"{name}.grpc" for name in names),)
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in names]
    ports = {name: probe.getsockname()[1] for name, probe in zip(names, probes, strict=True)}
    for probe in probes:
        probe.close()
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    fleet.env |= {
        "FUMEHOOD_STORE": "s3://checkpoints/prefix",
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "test",  # the server takes its one account from these too
        "AWS_SECRET_ACCESS_KEY": "test-secret",
    }

    def writable():
        try:
            probe = f"http://127.0.0.1:{ports['filer.port']}/buckets/checkpoints/probe"
            made = httpx.put(probe, content=b"x" * 5000, trust_env=False).is_success
            return made and httpx.get(f"{endpoint}/checkpoints", trust_env=False).status_code == 403
        except httpx.TransportError:
            return False

    def start():
        flags = [f"-{name}={port}" for name, port in ports.items()]
        local = [
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            f"-dir={fleet.folder}",
            "-master.volumeSizeLimitMB=100",
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
        ]
        process = fleet.spawn(["weed", "server", "-s3", *local, *flags], cwd=fleet.folder)
        until(writable, 90)
        return process

    return start


def test_a_sandbox_moves_between_workers_that_share_only_redis_and_a_bucket(
    fleet, seaweed, tmp_path
):
    server, first, box = seaweed(), fleet.worker(), fleet.client.sandbox("x")
    digest = sh(box, "head -c 30M /dev/urandom >big; md5sum big")
    sh(box, "echo 1 >f")
    fleet.drain(first)
    fleet.worker(env={"FUMEHOOD_HOME": str(tmp_path / "elsewhere")})
    assert sh(box, "md5sum big") == digest
    assert not fleet.store.exists()

    with box.fork() as copy:
        sh(copy, "head -c 5M /dev/urandom >garbage")
        assert fleet.client.gc()["kept_bytes"] > 35 << 20
    assert 30 << 20 < fleet.client.gc()["kept_bytes"] < 31 << 20
    assert "+1\n" in fleet.cli("diff", "x", text=False).stdout[-20:].decode()
    box.park()
    assert sh(box, "md5sum big") == digest

    server.kill()
    assert "store failed" in sh(box, "echo 2 >f", "unavailable")
    seaweed()
    until(lambda: box.call("bash", {"command": "cat f"}).content == "1\n", 60)
