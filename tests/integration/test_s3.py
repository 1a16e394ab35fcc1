import signal

import pytest

from tests.support.fleet import until
from tests.support.helpers import sh
from tests.support.seaweed import Seaweed


@pytest.fixture
def seaweed(fleet):
    server = Seaweed(fleet.folder, fleet.spawn)
    fleet.env |= server.env
    return server.start


def test_a_frozen_store_makes_its_worker_unfit_and_a_call_ends_by_its_timeout(fleet, seaweed):
    server, _, box = seaweed(), fleet.worker(), fleet.client.sandbox("x")
    sh(box, "echo 1 >f")
    server.send_signal(signal.SIGSTOP)
    result = box.call("bash", {"command": "echo 2 >f"}, timeout=2)
    assert (result.error.code, "store failed to answer" in result.text) == ("unavailable", True)
    assert "store failed to answer" in fleet.cli("status").stdout
    assert "store failed to answer" in sh(fleet.client.sandbox("other"), "true", "unavailable")
    server.send_signal(signal.SIGCONT)
    until(lambda: not fleet.ledger.workers()[0]["problem"])
    assert sh(box, "cat f").startswith("1\n")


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
