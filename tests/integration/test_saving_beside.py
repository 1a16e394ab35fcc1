"""Saves happen beside other work, unseen by programs, and miss no way of writing a file."""

import concurrent.futures
import time

import httpx
import pytest

from tests.support.fleet import FUMEHOOD, until
from tests.support.helpers import sh
from tests.support.trees import MANY_FILES

LONG_CALL = "echo call >>log; until [ -e /tmp/go ]; do sleep .05; done"


def changed_paths(box):
    with box.changes() as changes:
        return [change["path"] for change in changes.summary()]


def test_what_is_written_beside_a_call_is_seen_and_outlives_the_worker(fleet, background):
    worker, box = fleet.worker(), fleet.client.sandbox("x")
    call = background(box.call, "bash", {"command": LONG_CALL})
    fleet.await_call()
    with box.spawn(["sh", "-c", "echo mine >note"]) as beside:
        beside.wait()
    assert "note" in changed_paths(box)
    with box.fork() as copy:
        assert copy.read_bytes("note") == b"mine\n"
    worker.kill()
    fleet.worker()
    assert call.result().error.code == "outcome_unknown"
    assert sh(box, "cat note log").startswith("mine\ncall\n")


def test_a_call_with_nothing_beside_it_runs_again_from_the_state_before_it(fleet, background):
    worker, box = fleet.worker(), fleet.client.sandbox("x")
    sh(box, "sleep 999 & sleep .3")
    call = background(sh, box, "echo call >>log; sleep 6; cat log")
    time.sleep(4.5)
    worker.kill()
    fleet.worker()
    assert call.result().split("[")[0] == "call\n"


@pytest.mark.parametrize("beside", ["a call", "nothing"])
def test_a_background_job_is_saved_by_itself(fleet, background, beside):
    worker, box = fleet.worker(), fleet.client.sandbox("x")
    before = box.call("bash", {"command": "(sleep 1; echo late >f) &"}).checkpoint
    if beside == "a call":
        background(box.call, "bash", {"command": "sleep 99"})
    until(lambda: box.info().checkpoint > before)
    worker.kill()
    fleet.worker()
    assert box.read_bytes("f") == b"late\n"


def test_what_a_service_writes_for_a_person_is_saved_beside_a_call(client, background):
    with client.sandbox(services={"web": "python3 -m http.server 8000 2>>log"}) as box:
        before = box.call("bash", {"command": "touch f"}).checkpoint
        background(box.call, "bash", {"command": "touch /dev/shm/on; sleep 99"})
        with box.spawn(["sh", "-c", "until [ -e /dev/shm/on ]; do sleep .05; done"]) as beside:
            beside.wait()
        time.sleep(2.5)
        with box.forward(8000, 0) as forward:
            httpx.get(f"{forward.url}/f")
        until(lambda: box.info().checkpoint > before)
        with box.fork(box.info().checkpoint) as copy:
            assert b"GET /f" in copy.read_bytes("log")


COUNTS_SIGNALS = "trap 'echo CONT >>/tmp/seen' CONT; for i in \\$(seq 40); do echo \\$i >/tmp/n; sleep .02; done; touch /tmp/end"


@pytest.mark.parametrize("wrapper", ["su nobody -s /bin/sh -c", "script -q /dev/null -c", "sh -c"])
def test_programs_cannot_tell_that_a_save_happened(client, wrapper):
    with client.sandbox(root=True) as box:
        sh(box, f'{wrapper} "{COUNTS_SIGNALS}" >/dev/null &')
        until(lambda: "end" in sh(box, "head -c 400k /dev/urandom >r; ls /tmp"))
        assert sh(box, "ls /tmp; cat /tmp/n") == "end\nn\n40\n"


@pytest.mark.parametrize(
    ("opening", "root"),
    [
        ("fd = os.open('f', os.O_RDWR); os.setuid(1234)", True),
        ("fd = os.open('f', os.O_RDWR); ctypes.CDLL(None).prctl(4, 0)", False),
        ("fd = os.open('f', os.O_RDWR | os.O_NOATIME)", False),
    ],
)
@pytest.mark.parametrize("files", ["true", MANY_FILES])
def test_a_write_through_a_map_that_is_hard_to_see_is_saved(client, opening, root, files):
    writer = f"""import ctypes, mmap, os, time
{opening}; m = mmap.mmap(fd, 0); m[0]
for letter in b'bc':
    while not os.path.exists('/dev/shm/%c' % letter): time.sleep(.01)
    m[0] = letter
"""
    with client.sandbox(root=root) as box:
        box.write_bytes("/tmp/w.py", writer.encode())
        sh(box, f"{files}; echo a >f; python3 /tmp/w.py & sleep .3")
        for letter in "bc":
            shown = box.call("bash", {"command": f"touch /dev/shm/{letter}; sleep .3"})
            with box.fork(shown.checkpoint) as copy:
                assert copy.read_bytes("f") == f"{letter}\n".encode()


def test_a_file_that_is_mapped_for_reading_is_not_read_at_each_call(box):
    mapper = (
        "import mmap, time; f = open('big'); m = mmap.mmap(f.fileno(), 0, prot=1); time.sleep(99)"
    )
    sh(box, f'head -c 60M /dev/urandom >big; python3 -c "{mapper}" & sleep .3')
    sh(box, "sleep .1")
    guests_ticks = "cut -d' ' -f14,15 /proc/1/stat | tr ' ' +"
    sh(box, f"before=$(($({guests_ticks})))")
    for _ in range(20):
        sh(box, "true")
    assert int(sh(box, f"echo $(($({guests_ticks}) - before))")) < 20


SET_ACL = (
    "import os, struct; entries = [(1, 6, -1), (2, 6, 1234), (4, 0, -1), (16, 6, -1), (32, 0, -1)]; "
    "os.setxattr('f', 'system.posix_acl_access', struct.pack('<I', 2) + b''.join(struct.pack('<HHi', *e) for e in entries))"
)


def test_a_file_with_an_acl_never_comes_back_wider(client):
    with client.sandbox(root=True) as box:
        assert sh(box, f'touch f; python3 -c "{SET_ACL}"; stat -c %a f') == "660\n"
        assert "ACL" in " ".join(box.park())
        assert sh(box, "stat -c %a f").startswith("600\n")


def test_the_limit_of_a_roots_system_counts_rightly(client):
    with client.sandbox(root=True, disk="64m") as box:
        sh(box, "head -c 21M /dev/urandom >/opt/a; for i in 1 2 3 4 5; do ln /opt/a /opt/$i; done")
        hidden = "exec 7>/opt/gone; rm /opt/gone; head -c 300M /dev/zero >&7; sleep 9"
        assert "grew past" in sh(box, hidden, "tool_failed", timeout=60)
        assert "grew past" in sh(box, "head -c 70M /dev/urandom >/opt/b", "tool_failed", timeout=60)
        box.park()
        assert sh(box, "rm /opt/a; ls /opt").startswith("1\n2\n3\n4\n5\n")


SLOW_SERVER = """import http.server, socket, time
class Server(http.server.HTTPServer):
    address_family, request_queue_size = socket.{}, 5
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(.2); self.send_response(200); self.end_headers()
Server(('{}', 8000), Handler).serve_forever()
"""


@pytest.mark.parametrize("address", [("AF_INET", "127.0.0.1"), ("AF_INET6", "::1")])
def test_forward_waits_for_a_slow_server_on_either_loopback(client, address):
    with (
        client.sandbox(services={"web": f'python3 -c "{SLOW_SERVER.format(*address)}"'}) as box,
        box.forward(8000, 0) as forward,
        concurrent.futures.ThreadPoolExecutor(20) as pool,
    ):
        urls = [f"http://127.0.0.1:{forward.port}"] * 20
        replies = pool.map(lambda url: httpx.get(url, timeout=90).status_code, urls)
        assert list(replies) == [200] * 20


def test_a_command_cannot_lower_the_guests_limits(box):
    assert "not permitted" in sh(box, "A=1; prlimit --pid 1 --nofile=3:3", "exit_status")
    assert sh(box, "ulimit -n 999; prlimit --nofile=50:50 sh -c 'ulimit -n'; echo $A") == "50\n1\n"


def test_wait_names_a_job_of_an_earlier_call(box):
    sh(box, "sleep 99 &")
    assert "still running" in (told := sh(box, "wait")) and "sleep 99" in told


def test_exec_into_a_file_never_mixes_two_attempts(fleet):
    worker, output = fleet.worker(), fleet.folder / "out"
    with output.open("wb") as file:
        process = fleet.spawn(
            [FUMEHOOD, "exec", "-s", "x", "sh", "-c", "date +%N; sleep 3; echo end"], stdout=file
        )
    first = until(output.read_text)
    worker.kill()
    fleet.worker()
    assert (process.wait(90), output.read_text()) == (125, first)
