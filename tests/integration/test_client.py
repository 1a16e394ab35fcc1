import asyncio
import concurrent.futures
import errno
import random

import pytest
import redis

from fumehood.orchestrator import Client, Failure, InvalidInput
from tests.support.helpers import sh


def test_exec_is_exact(box):
    done = box.exec(
        ["sh", "-c", 'cat; printf "$A\\377" >&2; pwd; exit 7'], b"\0\xff\r", {"A": "a b"}, "/tmp"
    )
    assert (done.exit_code, done.stdout, done.stderr, done.timed_out) == (
        7,
        b"\0\xff\r/tmp\n",
        b"a b\xff",
        False,
    )


def test_exec_reports_how_a_program_ended(box):
    box.write_bytes("plain", b"text")
    commands = (
        ["absent"],
        ["./plain"],
        ["sh", "-c", "kill -TERM $$"],
        ["sh", "-c", "sleep 99 & true"],
    )
    assert [box.exec(argv, timeout=20).exit_code for argv in commands] == [127, 126, 143, 0]
    done = box.exec(["sh", "-c", "echo early; sleep 99"], timeout=0.5)
    assert (done.timed_out, done.stdout) == (True, b"early\n")
    assert box.exec(["true"], bytes(5 << 20)).exit_code == 0


def test_64_mib_go_each_way_in_a_small_sandbox(client):
    data = random.Random(1).randbytes(64 << 20)
    with client.sandbox(memory="64m") as box:
        assert box.exec(["cat"], data).stdout == data
        box.write_bytes("d/big", data)
        assert box.read_bytes("/workspace/d/big") == data
    assert redis.Redis.from_url(client.status()["redis"]).keys("fumehood:blob:*") == []


def test_the_byte_calls_raise_the_built_in_errors(box):
    sh(box, "touch locked; chmod 0 locked")
    for path, error in (
        ("absent", FileNotFoundError),
        ("/tmp", IsADirectoryError),
        ("locked", PermissionError),
    ):
        with pytest.raises(error, match=path):
            box.read_bytes(path)
    with pytest.raises(NotADirectoryError):
        box.write_bytes("locked/x", b"")
    with pytest.raises(OSError, match="Read-only") as caught:
        box.write_bytes("/etc/x", b"x")
    assert caught.value.errno == errno.EROFS


@pytest.mark.parametrize(
    "options",
    [
        {"memory": "lots"},
        {"memory": 512},
        {"cpus": "nan"},
        {"pids": 1.5},
        {"allow": "https://example.com/"},
        {"name": "../x"},
        {"memroy": "1g"},
        {"packages": "-e ."},
        {"tools": "absent.py"},
        {"approve": "absent"},
        {"tools": []},
        {"web": "false"},
    ],
)
def test_wrong_options_are_refused(client, options):
    with pytest.raises(InvalidInput):
        client.sandbox(**options)


def test_a_name_keeps_a_sandbox_and_its_policy_can_change(client):
    with Client() as first, first.sandbox("kept", disk="8m") as box:
        sh(box, "echo 1 >f")
        unnamed = first.sandbox().name
    assert not client.sandbox_info(unnamed)
    size = "df -m --output=size . | tail -1 | tr -d ' '; cat f"
    assert sh(client.sandbox("kept"), size) == "8\n1\n"
    assert sh(client.sandbox("kept", disk="16m"), size) == "16\n1\n"
    with pytest.raises(Failure, match="does not fit"):
        client.sandbox("kept", disk="99t")
    assert sh(client.sandbox("kept"), size) == "16\n1\n"
    client.sandbox("kept").remove()


def test_threads_share_a_client_and_a_sandbox(box):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: sh(box, f"echo {n} >>log; echo {n}"), range(80)))
    assert answers == [f"{n}\n" for n in range(80)]
    assert sorted(map(int, box.read_bytes("log").split())) == list(range(80))


def test_cancelling_an_asyncio_task_kills_its_call(box):
    async def main():
        await box.acall("bash", {"command": "true"})
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(box.acall("bash", {"command": "sleep 912"}), 1)
        return await box.acall("bash", {"command": "pgrep -c sleep; true"})

    assert asyncio.run(main()).content == "0\n"


def test_a_named_fork_lasts_and_never_replaces_another(client):
    with Client() as first, first.sandbox(approve="write") as source:
        sh(source, "echo source >f")
        sh(first.sandbox("other"), "echo other >f")
        for name in ("other", "last", "a/side", "", 5):
            with pytest.raises(InvalidInput):
                source.fork(name=name)
        with source.fork(name="forked") as copy:
            assert copy.call("write", {"file_path": "f", "content": ""}).error.code == "denied"
    for name, content in (("other", "other\n"), ("forked", "source\n")):
        assert sh(client.find_sandbox(name), "cat f") == content
        client.find_sandbox(name).remove()


@pytest.mark.parametrize(
    "use",
    [
        lambda box: box.exec(["cat"], stdin="text"),
        lambda box: box.exec("ls -l"),
        lambda box: box.exec(["echo", 5]),
        lambda box: box.exec(None),
        lambda box: box.exec(["env"], env={"A": 1}),
        lambda box: box.exec(["pwd"], cwd=5),
        lambda box: box.write_bytes("f", "text"),
        lambda box: box.read_bytes(None),
        lambda box: box.rewind("1"),
        lambda box: box.copy_in(5),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(shared_box, use):
    with pytest.raises(InvalidInput):
        use(shared_box)
