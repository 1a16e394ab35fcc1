"""Root on request, and the set-up that uses it."""

import asyncio
import json
import time

import pytest

from fumehood.orchestrator import Failure, InvalidInput
from tests.support.fake_api import DONE, bash, results
from tests.support.fleet import until
from tests.support.helpers import derived, host, sh
from tests.support.indexes import apt_index, use_apt_index
from tests.support.websites import Site

INSTALL = r"""mkdir -p /tmp/p/{DEBIAN,usr/bin}; printf '#!/bin/sh\necho hello\n' >/tmp/p/usr/bin/hello; chmod +x /tmp/p/usr/bin/hello
printf 'Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: a <a@example.com>\nDescription: x\n' >/tmp/p/DEBIAN/control
dpkg-deb -b /tmp/p /tmp/hello.deb && apt-get install -y /tmp/hello.deb"""
SYSTEM = r"""find / -xdev -mindepth 1 ! -name .dockerenv ! -type d ! -path '/etc/host*' ! -name resolv.conf -printf '%p %y %m %U:%G %s %n %l\n' | sort | md5sum
cat /etc/profile /etc/passwd /home/ada/f | md5sum
find /srv /home/ada -printf '%p %m %U\n' | sort; ls /usr/bin/zip /usr/share/perl5 /opt/moved 2>&1 | md5sum; hello; id ada"""


def test_the_system_outlives_parking_forks_rewinds_and_its_worker(fleet):
    worker, box = fleet.worker("--root"), fleet.client.sandbox("x", root=True)
    clean = box.call("bash", {"command": "touch f"}).checkpoint
    sh(box, INSTALL)
    sh(
        box,
        """useradd -m ada; su ada -c 'echo mine >~/f'; echo edited >>/etc/profile; rm /usr/bin/zip
        mv /usr/share/perl5 /opt/moved; mkdir -m 2750 /srv/d; chown ada /srv/d; chmod 4755 /usr/bin/hello
        ln /usr/bin/hello /usr/bin/hi""",
    )
    changed = box.call("bash", {"command": SYSTEM})
    assert "hello\nuid=1001(ada)" in changed.text and "/srv/d 2750 1001" in changed.text
    worker.kill()
    fleet.worker("--root")
    assert sh(box, SYSTEM) == changed.text
    with box.fork() as copy:
        assert sh(copy, SYSTEM) == changed.text
    box.rewind(clean)
    assert (
        sh(
            box,
            "type -t hello; id ada 2>/dev/null; ls /usr/bin/zip; grep -c edited /etc/profile; :",
        )
        == "/usr/bin/zip\n0\n"
    )
    box.rewind(changed.checkpoint)
    assert sh(box, SYSTEM) == changed.text
    with pytest.raises(InvalidInput, match="neither --image nor --with"):
        fleet.client.sandbox("x", image="example.com/other")


def test_a_fleets_worker_must_allow_root(shared_fleet):
    assert "fumehood worker --root" in sh(shared_fleet.client.sandbox(root=True), "id", "denied")


def test_root_is_still_locked_in(client, cli):
    assert all(
        check["ok"] for check in json.loads(cli("doctor", "--root", "--json").stdout)["checks"]
    )
    with client.sandbox(root=True, disk="32m") as box:
        for command in (
            "mount -t tmpfs x /mnt",
            "mknod /d b 7 0",
            "cat /proc/1/environ",
            "hostname x",
        ):
            sh(box, command, "exit_status")
        sh(box, "kill -9 1; rm -r /usr/lib/python3.11; echo 127.0.0.1 db >>/etc/hosts")
        assert box.call("glob", {"pattern": "*"}).success
        assert "grew past" in (text := sh(box, "yes >/big", "tool_failed", timeout=60))
        assert "/etc/hosts" in text
        assert sh(box, "ls /big /usr/lib/python3.11; :").count("No such file") == 2


def test_another_users_programs_and_servers(client, box):
    mapper = "import mmap, time; f = open('/srv/m', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0] = 98; time.sleep(1); m[1] = 98; time.sleep(99)"
    with client.sandbox(root=True) as root:
        sh(root, "useradd -m -G adm ada; echo aaa >/srv/m; chown ada /srv/m")
        who = root.exec(["sh", "-c", "id -un; id -Gn; echo $HOME"], user="ada")
        assert who.stdout == b"ada\nada adm\n/home/ada\n"
        root.write_bytes("/home/ada/f", b"mine", user="ada")
        assert sh(root, "stat -c %U /home/ada/f") == "ada\n"
        with pytest.raises(PermissionError):
            root.read_bytes("/etc/shadow", user="ada")
        with pytest.raises(OSError, match="larger than the limit of 3"):
            root.read_bytes("/home/ada/f", limit=3)
        assert root.exec(["id"], user="nobody-such").exit_code == 126
        sh(root, f'su ada -c "python3 -c \\"{mapper}\\"" & sleep .7')
        sh(root, "sleep 9", "timeout", timeout=1.5)
        assert sh(root, "pgrep -c -u ada python3") == "1\n"
        with root.fork() as copy:
            assert copy.read_bytes("/srv/m") == b"bba\n"
    with pytest.raises(InvalidInput, match="only a sandbox with root"):
        box.exec(["id"], user="root")


@pytest.mark.parametrize("streams", [False, True])
def test_cancelling_aexec_kills_the_program(box, streams):
    async def main():
        assert (await box.aexec(["cat"], stdin=b"hi")).stdout == b"hi"
        slow = box.aexec(["sh", "-c", "echo up; sleep 60"], on_output=print if streams else None)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(slow, 1)

    asyncio.run(main())
    assert sh(box, "pgrep -c sleep; :", timeout=20) == "0\n"


def test_a_set_up_runs_once_and_the_agent_works_locked_down(client, cli, model, tmp_path):
    (project := tmp_path / "project").mkdir()
    host(
        "git init -q; echo v1 >requirements.txt; echo old >main.py; mkdir d; touch d/f",
        project,
    )
    setup = f"{INSTALL} >/dev/null 2>&1 && mkdir built && date +%N >built/at && export MARK=set && echo built $(cat requirements.txt)"
    look = [
        [
            bash(
                "hello; id -u; echo $MARK; cat main.py built/at; ls -d * d/* 2>/dev/null; touch /x; echo fix >>main.py"
            )
        ],
        DONE,
    ]
    api = model(look * 3)

    def run():
        done = cli(
            "run", "Go.", "--in", project, "--setup", setup, "--check", 'hello && [ "$MARK" = set ]'
        )
        return done.stderr, results(api.requests[-1])[0]["content"].split("\n")

    told, first = run()
    assert "every public host" in told and "│ built v1" in told
    assert first[:4] == ["hello", "1000", "set", "old"] and "Read-only" in first[-2]
    assert "no network" in told and "There is no network" in str(api.requests[0]["system"])

    host("echo new >main.py; rm d/f", project)
    told, second = run()
    assert "is cached" in told and second[3:9] == [
        "new",
        first[4],
        "built",
        "d",
        "main.py",
        "requirements.txt",
    ]
    cli("apply", "last")
    assert host("cat main.py; ls", project) == "new\nfix\nd\nmain.py\nrequirements.txt\n"

    host("echo v2 >requirements.txt", project)
    assert "│ built v2" in run()[0]


def test_a_failed_set_up_is_not_cached_and_costs_nothing(client, model):
    api, boxes = model([DONE]), client.sandboxes()
    for _ in range(2):
        with pytest.raises(
            Failure, match=r"set-up failed.*add --setup-allow 127.0.0.2:9.*last line: no luck"
        ):
            client.start(
                "Go.",
                setup="curl -s 127.0.0.2:9; echo; echo no luck; exit 3",
                setup_allow="example.com",
            )
    assert (api.requests, [b["name"] for b in client.sandboxes()]) == (
        [],
        [b["name"] for b in boxes],
    )


def test_sandboxes_that_want_the_same_set_up_share_one(client, background):
    setup = f"sleep 1; date +%N >/etc/at # {time.time()}"
    boxes = [
        started.result() for started in [background(client.sandbox, setup=setup) for _ in range(3)]
    ]
    assert len({sh(box, "cat /etc/at") for box in boxes}) == 1
    for box in boxes:
        box.close()


def test_a_run_starts_from_a_prepared_sandbox_without_its_rights(client, cli, model):
    cli(
        "exec",
        "-s",
        "prepared",
        "--root",
        "--allow",
        "example.com",
        "bash",
        "-c",
        f"{INSTALL}; echo 1 >f",
    )
    api = model([[bash("hello; id -u; echo 2 >>f")], DONE])
    assert "no network" in cli("run", "Go.", "--from", "prepared").stderr
    assert results(api.requests[1])[0]["content"] == "hello\n1000\n"
    assert cli("diff", "last").stdout.endswith(" 1\n+2\n")
    assert "no sandbox 'nothing'" in cli("run", "Go.", "--from", "nothing", code=2).stderr
    cli("rm", "prepared")


def test_a_set_up_is_redone_when_what_it_ran_or_changed_is_edited(client, tmp_path):
    host("echo v1 >f; echo 'sed -i s/v/patched-v/ f' >s.sh", tmp_path)

    def seen():
        options = {"setup": "set -u; sh /workspace/s.sh", "setup_allow": [], "inputs": tmp_path}
        with client.sandbox(**options) as box:
            return sh(box, "cat f; echo -n $UNSET")

    told = []
    client.report, report = told.append, client.report
    assert seen() == "patched-v1\n"
    client.report = report
    assert any("with access to no host" in line for line in told)
    host("echo v2 >f", tmp_path)
    assert seen() == "patched-v2\n"
    host("echo 'sed -i s/v/other-v/ f' >s.sh", tmp_path)
    assert seen() == "other-v2\n"


def test_a_failed_set_up_leaves_a_sandbox_that_took_its_name_meanwhile(client, background):
    failing = background(client.sandbox, "taken", setup="sleep 3; false", setup_allow=[])
    time.sleep(1)
    sh(box := client.sandbox("taken"), "echo precious >f")
    with pytest.raises(Failure, match="set-up failed"):
        failing.result()
    assert sh(box, "cat f") == "precious\n"
    box.remove()


def test_with_root_the_images_owners_stay(client, engine):
    tag = derived(engine, "fumehood-test:owned", "RUN install -d -o 1000 /data\nVOLUME /data")
    with client.sandbox(image=tag, root=True) as box:
        assert box.exec(["touch", "/data/f"], user="1000").exit_code == 0


def test_a_terminal_bench_task_passes_though_its_worker_is_killed_half_way(
    fleet, model, engine, tmp_path
):
    host(INSTALL.replace("/tmp/", "").partition(" && apt-get")[0], tmp_path)
    apt_index(tmp_path)
    (tmp_path / "test_task.py").write_text(
        "import subprocess\ndef test_it():\n    assert subprocess.getoutput('su svc -c hello; cat /etc/hello.conf') == 'hello\\nport=1'"
    )
    image = derived(engine, "fumehood-test:task", "WORKDIR /app")
    with Site(folder=tmp_path) as site:
        flags = ("--root", "--allow", site.address)
        doomed = fleet.worker(*flags, fault=("worker.before_commit", "die", "useradd"))
        configure = "useradd svc && echo port=1 >>/etc/hello.conf"
        install = f"{use_apt_index(site.url)}; apt-get update && apt-get install -y hello"
        api = model([[bash(install)], [bash(configure)], [bash(configure)], DONE])
        run = fleet.client.start(
            "Go.",
            image=image,
            root=True,
            allow=site.address,
            check="pytest -q /app",
            check_in=tmp_path / "test_task.py",
        )
        doomed.wait(90)
        fleet.worker(*flags)
        assert run.wait().exit_code == 0
    assert "Check before repeating it" in results(api.requests[2])[0]["content"]


def test_a_system_comes_back_after_its_image_was_pruned(fleet, engine):
    tag = derived(engine, "fumehood-test:pruned", f"RUN echo {fleet.stack} >/built\nUSER 1000")
    worker = fleet.worker("--root")
    root = fleet.client.sandbox("root", image=tag, root=True)
    sh(root, "echo kept >/etc/kept")
    set_up = fleet.client.sandbox("set-up", image=tag, setup="echo kept >/etc/kept", setup_allow=[])
    sh(set_up, "true")
    fleet.drain(worker)
    image = engine.images.get(tag).id
    for system in engine.images.list(
        "fumehood-system", filters={"label": f"fumehood.stack={fleet.stack}"}
    ):
        engine.images.remove(system.id, force=True)
    engine.images.remove(tag, force=True)
    assert image not in [each.id for each in engine.images.list(all=True)]
    fleet.worker("--root")
    fleet.client.gc()
    for box in (set_up, root):
        assert sh(box, "cat /built /etc/kept") == f"{fleet.stack}\nkept\n"
    assert "an image for --root" in fleet.cli("df").stdout
    fleet.client.remove(box["name"] for box in fleet.client.sandboxes())
    until(lambda: not fleet.containers())
    assert fleet.client.gc()["kept_bytes"] < 1000
    engine.images.remove(image, force=True)
