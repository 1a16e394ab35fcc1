"""A service is running and ready whenever a command could need it."""

import pytest

from fumehood.orchestrator import InvalidInput
from tests.support.fake_api import DONE, bash, results, use
from tests.support.fleet import until
from tests.support.helpers import derived, sh

SERVER = "sleep .5; exec python3 -m http.server 8000"
GET = "curl -sS localhost:8000/f"


def service(box, action, code=None, **fields):
    result = box.call("service", {"action": action, **fields})
    assert (result.error and result.error.code) == code, result.content
    return result.content


@pytest.mark.parametrize("declared_by", ["policy", "tool"])
def test_a_service_is_back_after_a_park_a_rewind_a_fork_and_a_failover(fleet, declared_by):
    worker = fleet.worker()
    box = fleet.client.sandbox("x", services={"web": SERVER} if declared_by == "policy" else {})
    if declared_by == "tool":
        assert "is ready" in service(box, "start", name="web", command=SERVER)
    first = box.call("bash", {"command": "echo 1 >f"}).checkpoint
    assert box.park() == []
    assert sh(box, f"echo 2 >f; {GET}") == "2\n"
    box.rewind(first)
    assert sh(box, GET) == "1\n"
    with box.fork() as copy:
        assert copy.exec(GET.split()).stdout == b"1\n"
    worker.kill()
    fleet.worker()
    assert sh(box, GET) == "1\n"
    box.park()
    with box.spawn(GET.split()) as beside:
        assert beside.wait() == 0


def test_a_service_is_declared_by_a_flag_or_in_toml(cli, tmp_path):
    (tmp_path / "f").write_text("served\n")
    assert cli("exec", "--in", "f", "--service", f"web={SERVER}", *GET.split()).stdout == "served\n"
    (tmp_path / "fumehood.toml").write_bytes(
        b"\xef\xbb\xbf[services.first]\r\ncommand = 'sleep .3; echo $A >/tmp/up; sleep 99'\r\n"
        b"Ready = 'test -s /tmp/up'\r\nenv = { A = 'one' }\r\n\r\n"
        b"[services.second]\r\ncommand = 'cp up f; exec python3 -m http.server 8000'\r\ncwd = '/tmp'\r\nready = 8000\r\n"
    )
    cli("trust")
    assert cli("exec", *GET.split()).stdout == "one\n"


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ("web", "NAME=COMMAND"),
        ({"a b": "x"}, "cannot name a service"),
        ({"a": {"ready": 1}}, "needs a command"),
        ({"a": {"command": "x", "redy": 1}}, "redy"),
        ({"a": {"command": "x", "ready": 70000}}, "ready"),
        ({f"s{number}": "x" for number in range(17)}, "at most 16"),
    ],
)
def test_a_wrong_declaration_names_its_cause(client, wrong, cause):
    with pytest.raises(InvalidInput, match=cause):
        client.sandbox(services=wrong)


def test_the_model_starts_lists_reads_and_stops_a_service(client, model):
    calls = [
        bash("mkdir d; cd d; echo 1 >f; export PORT=8000"),
        use("service", action="start", name="web", command="python3 -m http.server $PORT"),
        bash(GET),
        use("service", action="logs", name="web"),
        use("service", action="list"),
    ]
    api = model([calls, DONE])
    run = client.start("Go.", check=GET, check_live=True)
    assert run.wait().exit_code == 0
    texts = [result["content"] for result in results(api.requests[1])]
    assert (texts[2], "GET /f" in texts[3], texts[4][:13]) == ("1\n", True, "web (running)")
    with run.sandbox.fork() as copy:
        service(copy, "stop", name="web")
        copy.park()
        sh(copy, GET, "exit_status")
        assert "No service web" in service(copy, "logs", "tool_failed", name="web")


def test_a_service_that_fails_is_named_with_its_output_and_blocks_nothing(client):
    broken = {"db": "echo x >>/tmp/tries; echo no such config; exit 3"}
    silent = {"slow": {"command": "echo warming; sleep 99", "ready": 9, "timeout": 0.5}}
    with client.sandbox(services=broken | silent) as box:
        told = sh(box, "echo works")
        assert told.startswith("works\n")
        assert all(
            part in told
            for part in ("db ended with status 3", "no such config", "slow runs", "warming")
        )
        texts = [sh(box, "wc -l </tmp/tries") for _ in range(4)]
        assert ("stays down" in texts[1], texts[3]) == (True, "3\n")
        assert "exit 3" in service(box, "list")
        assert "status 7" in service(box, "start", "tool_failed", name="new", command="exit 7")
        assert "new" not in service(box, "list")


def test_a_service_that_crashed_is_started_again_and_a_timeout_spares_it(client):
    with client.sandbox(services={"web": SERVER}) as box:
        pid = sh(box, "echo 1 >f; pgrep python3 | tail -1")
        sh(box, "sleep 9", "timeout", timeout=0.5)
        sh(box, f"kill -9 {pid.strip()}; sleep .2")
        told = sh(box, GET)
        assert (told[:2], "The service web ended with status 137" in told) == ("1\n", True)


def test_a_service_gets_time_to_write_its_data_before_a_park(client):
    careful = "trap 'sleep .3; echo flushed >>data; exit' TERM; touch /tmp/up; sleep 99 & wait"
    with client.sandbox(services={"db": {"command": careful, "ready": "test -e /tmp/up"}}) as box:
        sh(box, "true")
        box.park()
        assert box.read_bytes("data") == b"flushed\n"


def test_an_init_script_may_leave_a_daemon_of_another_user(client):
    daemon = "su nobody -s /bin/sh -c 'setsid python3 -m http.server 8000 >/dev/null 2>&1 &'"
    with client.sandbox(root=True, services={"web": {"command": daemon, "ready": 8000}}) as box:
        assert sh(box, f"echo 1 >f; {GET}") == "1\n"
        assert box.park() == []
        assert sh(box, f"{GET}; pgrep -c -u nobody python3") == "1\n1\n"
        service(box, "stop", name="web")
        until(lambda: box.exec(GET.split()).exit_code)


def test_a_daemon_is_ready_once_its_script_ends_and_is_known_by_its_port(client):
    start = "setsid -f python3 -m http.server 8000 >/dev/null 2>&1; setsid -f sleep 99"
    script = f"{start}; for i in $(seq 15); do sleep .1; done; echo x >>f"
    with client.sandbox(services={"web": script}) as box:
        assert sh(box, f"{GET}; pkill -f '^python3 -m http'; sleep .2") == "x\n"
        assert sh(box, GET).startswith("x\nx\n[The service web ended")


def test_stopping_a_service_does_not_start_it_first(client):
    with client.sandbox(services={"db": "echo x >>starts; sleep 99"}) as box:
        service(box, "stop", name="db")
        assert sh(box, "ls") == "(no output)"


def test_an_entrypoint_is_named_and_runs_on_request(client, engine):
    script = r"#!/bin/sh\nexport FROM_ENTRY=1\ncd /tmp; echo up >f; python3 -m http.server 8000 &\nsleep 1.5; exec \"\$@\""
    steps = f'RUN printf "{script}" >/entry && chmod +x /entry\nENTRYPOINT ["/entry"]\nCMD ["bash"]'
    image = derived(engine, "fumehood-test:entry", steps)
    with client.sandbox(image=image) as box:
        assert "ENTRYPOINT, /entry, was not run. --entrypoint" in sh(box, "true")
    with client.sandbox(image=image, entrypoint=True) as box:
        for _ in range(2):
            assert (
                sh(box, f"{GET}; echo $FROM_ENTRY; id -u; ! touch /x 2>/dev/null")
                == "up\n1\n65534\n"
            )
            assert box.exec(["printenv", "FROM_ENTRY"]).stdout == b"1\n"
            box.park()
