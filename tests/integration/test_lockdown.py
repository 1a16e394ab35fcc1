import json
import os
import pickle
import zlib

import pytest
import rq

from fumehood.sandbox.contract.policy import Policy
from tests.support.helpers import derived, dialect, sh


def test_doctor_proves_every_limit(cli):
    done = cli("doctor", "--json", code=None)
    report = json.loads(done.stdout)
    assert len(report["checks"]) > 12
    assert [check for check in report["checks"] if not check["ok"]] == []
    assert done.returncode == 0


def test_the_container_has_no_host_mount_log_or_swap(fleet):
    fleet.worker(
        env={
            "ANTHROPIC_API_KEY": "must-not-leak",
            "HTTPS_PROXY": "http://must-not-leak.example.com",
        }
    )
    box = fleet.client.sandbox(memory="1g")
    assert "must-not-leak" not in sh(box, "env; cat /proc/[0-9]*/environ; true")
    details = fleet.docker.api.inspect_container(fleet.containers()[0])
    host = details["HostConfig"]
    assert (host["LogConfig"]["Type"], host["NetworkMode"]) == ("none", "none")
    # The only mount is the hosts file, from a volume of the engine's own.
    volumes = f"{fleet.docker.info()['DockerRootDir']}/volumes/"
    for mount in details["Mounts"]:
        assert (mount["Destination"], mount["RW"]) == ("/etc/hosts", False)
        assert mount["Source"].startswith(volumes)
    assert (
        host["MemorySwap"]
        == host["Memory"]
        == (1 << 30)
        + int(2.625 * Policy().disk)
        + ((32 + 256 * dialect(fleet.docker).is_gvisor) << 20)
    )


def test_ordinary_work_succeeds(box):
    content = sh(
        box,
        "set -e; whoami; getent hosts $(hostname); git init -q; echo é >f; git add f; git commit -qm one\n"
        "git log --format=%s; wc -m <f; python3 -m venv ~/v; ~/v/bin/pip -V; jq -n 6*7; make -v\n"
        "python3 -c 'import multiprocessing as m; print(m.Pool(2).map(str, [5]))'; zip -q z f; xz f",
    )
    assert all(part in content for part in ("sandbox\n", "one\n2\n", "42", "['5']"))


def test_processes_cannot_take_the_room_that_files_have(client):
    with client.sandbox(memory="128m") as box:
        hog = "python3 -c 'import time; x = b\"x\" * (400 << 20); time.sleep(20)'"
        assert "128m" in sh(box, f"echo kept >f; {hog}", "out_of_memory")
        assert sh(box, "head -c 300M /dev/zero >big; rm big; cat f") == "kept\n"
        sh(box, "bash -c 'kill -9 $$'", "exit_status")


def test_a_full_disk_is_named_and_destroys_nothing(client, engine):
    with client.sandbox(disk="8m") as box:
        assert "8m" in sh(box, "echo old >f; cat /dev/zero >fill", "exit_status")
        for path in ("f", "new"):
            assert (
                "No space"
                in box.call("write", {"file_path": path, "content": "x" * 50_000}).error.message
            )
        box.park()
        assert sh(box, "rm fill; ls; cat f") == "f\nold\n"
        if dialect(engine).limits_files:
            assert "No space" in sh(box, "touch $(seq 5000)", "exit_status")
        else:
            assert "more files than the limit" in sh(box, "touch {1..21000}", "tool_failed")


def test_the_sandbox_recovers_from_a_fork_bomb_and_from_a_full_process_table(client):
    with client.sandbox(pids=32) as box:
        assert "32 processes" in sh(box, "f() { f | f & }; f; while :; do :; done", "timeout", 2)
        assert sh(box, "/bin/echo back") == "back\n"
        sh(box, "for i in {1..30}; do sleep 900 & done")
        assert "every process was killed" in sh(box, "/bin/echo back", timeout=10)


def test_orphans_are_reaped(box):
    assert "Z" not in sh(box, "for i in {1..50}; do (true &); done; sleep .3; ps -eo stat=")


def test_an_image_cannot_loosen_the_lockdown(client, engine):
    tag = derived(
        engine,
        "fumehood-test:loose",
        'RUN mkdir -m 777 /data\nVOLUME /data\nENTRYPOINT ["false"]\nRUN rm /usr/bin/rg',
    )
    with client.sandbox(image=tag, disk="16m") as box:
        assert sh(box, "whoami; echo found >f").startswith("nobody\n[The image's ENTRYPOINT")
        assert "No space" in sh(box, "head -c 20M /dev/zero >/data/x", "exit_status")
        assert box.call("grep", {"pattern": "fo+und"}).content == "f:1:found"


def test_the_runtime_passes_through_and_what_cannot_fit_is_refused(client):
    with client.sandbox(runtime="runc") as box:
        sh(box, "true")
    with client.sandbox(runtime="no-such-runtime") as box:
        assert "no-such-runtime" in sh(box, "true", "unavailable")
    with client.sandbox(memory="100t") as box:
        assert "never fit" in sh(box, "true", "denied")


@pytest.mark.parametrize(
    "lie",
    [
        "b'\\x0e' + n + b'\\xff\\xff\\xff\\xff'",
        "frame(14, b'not json')",
        'frame(14, b\'{"exit_code": "0"}\')',
        "frame(14, b'[' * 100000)",
        "frame(99, b'')",
        "frame(10, b'') * 100000",
        "frame(20, b'') * 2",
        "frame(14, b'{\"hit\": [{}]}')",
        "frame(14, b'{\"unsaved\": true}')",
    ],
    ids=range(9),
)
def test_a_lying_guest_ends_its_own_sandbox_and_nothing_else(client, engine, shared_box, lie):
    """The image's python3 is a stand-in that greets properly, and then lies."""
    program = f"""#!/usr/bin/python3.11 -S
import json, struct, sys, time
i, o = sys.stdin.buffer, sys.stdout.buffer
frame = lambda kind, data: bytes([kind]) + n + struct.pack(">I", len(data)) + data
i.read(int(i.read(10)))
facts = dict(bash=True, uid=1, pid=1, CapBnd="0" * 16, Seccomp="2", SwapTotal="0 kB")
for answer in (lambda: frame(14, json.dumps(dict(facts=facts)).encode()), lambda: {lie}, lambda: [frame(15, bytes(1 << 20))] * 500):
    head = i.read(9); n = head[1:5]; i.read(int.from_bytes(head[5:]))
    o.writelines(said if type(said := answer()) is list else [said]); o.flush()
time.sleep(60)
"""
    steps = f"RUN python3 -c \"open('/usr/local/bin/python3','wb').write(bytes.fromhex('{program.encode().hex()}'))\" && chmod +x /usr/local/bin/python3"
    # Each lie has its own name, as Podman finds containers by that, and two may run at once.
    name = f"fumehood-test:liar-{zlib.crc32(lie.encode())}"
    tag = derived(engine, name, steps.replace("python3 -c", "/usr/bin/python3 -c"))
    sh(shared_box, "mark=alive")
    with client.sandbox(image=tag, disk="1m") as box:
        assert "container ended" in sh(box, "true", "unavailable", timeout=20)
    assert not engine.containers.list(filters={"ancestor": tag})
    assert sh(shared_box, "echo $mark") == "alive\n"


def test_the_worker_runs_only_its_own_jobs(fleet, tmp_path):
    fleet.worker()
    box, proof = fleet.client.sandbox(), tmp_path / "ran"
    sh(box, "true")
    names = [key.decode().removeprefix("rq:queue:") for key in fleet.redis.smembers("rq:queues")]
    assert len(names) == 3

    class Bomb:
        def __reduce__(self):
            return os.system, (f"touch {proof}",)

    for name in names:
        queue = rq.Queue(name, fleet.redis, serializer="json")
        queue.enqueue("os.system", f"touch {proof}", on_failure=rq.Callback("os.abort"))
        fleet.redis.hset("rq:job:pickled" + name, "data", pickle.dumps(Bomb()))
        queue.push_job_id("pickled" + name)
    assert sh(box, "echo still here") == sh(fleet.client.sandbox(), "echo still here")
    assert not proof.exists()
    jobs = [fleet.redis.hget(key, "description") for key in fleet.redis.keys("rq:job:*")]
    assert {job.split()[0] for job in jobs} == {b"open", b"bash"}
