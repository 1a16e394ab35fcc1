"""Images of any kind: without Python, with a project baked in, and retagged."""

import contextlib
import io
import shutil
import subprocess
import tarfile

import docker
import pytest

from fumehood.orchestrator import Failure, InvalidInput
from fumehood.sandbox.container import images
from fumehood.sandbox.container.engine import Engine
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.guest.messages import Bash
from tests.support.fake_api import DONE, bash, results
from tests.support.fleet import until
from tests.support.helpers import derived, sh

TOOL = '''from fumehood.tools import tool
@tool
def double(n: int) -> int:
    """Doubles."""
    return 2 * n
'''


@pytest.fixture(scope="module")
def busybox(engine):
    """One static program and its names: no libc, no /tmp and no /etc/passwd."""
    program = shutil.which("busybox")
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        archive.add(program, "bin/busybox")
        for name in set(subprocess.check_output([program, "--list"], text=True).split()) - {
            "busybox"
        }:
            link = tarfile.TarInfo(f"bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            archive.addfile(link)
    engine.api.import_image_from_data(data.getvalue(), "fumehood-test", "busybox")
    return "fumehood-test:busybox"


@pytest.fixture(params=["busybox", "no python", "no bash", "broken python"])
def image(request, engine):
    steps = {
        "no python": "RUN rm /usr/bin/python3* /usr/bin/rg",
        "no bash": "RUN rm /bin/bash",
        "broken python": "RUN rm /usr/bin/python3 && ln -s false /usr/bin/python3",
    }
    if request.param in steps:
        return derived(
            engine, f"fumehood-test:{request.param.replace(' ', '-')}", steps[request.param]
        )
    return request.getfixturevalue("busybox")


def test_every_tool_works_in_any_image(client, image, tmp_path):
    (tmp_path / "mine.py").write_text(TOOL)
    with client.sandbox(
        image=image, tools=["bash", "write", "edit", "grep", "glob", tmp_path / "mine.py"]
    ) as box:
        assert box.call("write", {"file_path": "d/f", "content": "one\n"}).success
        assert box.call(
            "edit", {"file_path": "d/f", "old_string": "one", "new_string": "two"}
        ).success
        assert box.call("grep", {"pattern": "tw+o"}).content == "d/f:1:two"
        assert box.call("glob", {"pattern": "**/f"}).content == "d/f"
        assert box.call("double", {"n": 21}).data == 42
        sh(box, "list=(a b); cd d")
        box.park()
        assert (
            sh(box, "cat f; echo ${list[1]}; env | grep -c 'fumehood\\|^LD_'; true")
            == "two\nb\n0\n"
        )
        assert "Read-only" in sh(box, "touch /x", "exit_status")


def test_a_run_with_a_check_works_in_busybox(client, busybox, model):
    api = model([[bash("echo done >f")], DONE])
    outcome = client.start("Go.", image=busybox, check="[[ $(cat f) == done ]]").wait()
    assert (outcome.exit_code, "python3" in str(api.requests[0]["system"])) == (0, False)


def test_the_runtime_can_come_from_a_container_where_the_worker_is_no_linux(
    engine, busybox, request
):
    own, policy = Engine(), Policy(image=busybox)
    own.runtime.copies_from_host, own.default_image = (
        False,
        lambda: derived(engine, "fumehood-test:source", ""),
    )
    container = own.start(policy, images.prepare(own, policy, str)[0], Layout())
    request.addfinalizer(lambda: own.destroy(container))
    task = Bash(op="bash", command="echo $((6 * 7))", restart=False, limit=100)
    assert container.session.run(task, 10)["head"] == "42\n"


@pytest.mark.parametrize("user", ["nobody", "1000:1000", "0"])
def test_a_sandbox_with_root_knows_its_images_user(client, engine, user):
    image = derived(engine, f"fumehood-test:user-{user.partition(':')[0]}", f"USER {user}")
    with client.sandbox(image=image, root=True) as box:
        assert (box.image().id, box.image().user) == (engine.images.get(image).id, user)
        derived(engine, image, "USER 7")
        assert box.image().user == user


@pytest.fixture(scope="module")
def baked(engine):
    return derived(
        engine,
        "fumehood-test:baked",
        "RUN mkdir -p /testbed/pkg /data /workspace /root/.cargo/bin && cd /testbed && echo 'x = 1' >pkg/__init__.py"
        " && git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm a"
        " && echo /testbed >$(python3 -c 'import site; print(site.getsitepackages()[0])')/pkg.pth"
        " && echo echo tool >/root/.cargo/bin/mine && chmod +x /root/.cargo/bin/mine"
        " && echo t >/tmp/t && echo d >/data/d && ln /data/d /data/hard && echo w >/workspace/w\n"
        "VOLUME /data\nENV PATH=/root/.cargo/bin:$PATH\nWORKDIR /testbed",
    )


def test_what_the_image_has_in_the_writable_folders_is_there(client, baked):
    with client.sandbox(image=baked) as box:
        assert sh(box, "cat w /tmp/t /data/*; mine; echo $HOME") == "w\nt\nd\nd\ntool\n/root\n"
        sh(box, "rm /tmp/t; echo new | tee /data/d /var/tmp/v ~/h")
        box.park()
        assert sh(box, "ls /tmp; cat /data/d /var/tmp/v ~/h") == "new\n" * 3
        box.rewind(0)
        assert sh(box, "cat /tmp/t /data/d") == "t\nd\n"


def test_a_repository_in_the_image_can_be_the_workspace(client, baked, tmp_path):
    with client.sandbox(image=baked, workdir="/testbed/") as box:
        result = box.call("bash", {"command": "echo 'x = 2' >pkg/__init__.py"})
        assert result.changes == [["changed", "pkg/__init__.py"]]
        box.park()
        seen = sh(box, "git status -s -uno; (cd /; python3 -c 'import pkg; print(pkg.x)'); id -un")
        assert seen == " M pkg/__init__.py\n2\nnobody\n"
        with box.changes() as changes:
            assert changes.summary() == [{"path": "pkg/__init__.py", "status": "changed"}]
        box.export(tmp_path, "pkg/__init__.py")
        assert (tmp_path / "__init__.py").read_text() == "x = 2\n"
        with pytest.raises(InvalidInput, match="cannot move to /other"):
            client.sandbox(box.name, workdir="/other")
    for wrong in ("app", "/", "/tmp/x", "/var", "/usr", "/a/../b", "/a:b"):
        with pytest.raises(InvalidInput, match="absolute path"):
            client.sandbox(workdir=wrong)


def test_a_sandbox_keeps_its_image_until_another_is_named(shared_fleet, engine):
    client = shared_fleet.client
    tag = derived(engine, "fumehood-test:moving", "RUN echo first >/which")
    first = engine.images.get(tag).id
    with client.sandbox(image=tag) as box:
        sh(box, "touch f")
        box.park()
        second = engine.images.get(derived(engine, tag, "RUN echo second >/which")).id
        assert sh(box, "cat /which") == "first\n"
        box.park()
        engine.images.remove(first, force=True)
        assert first[:19] in sh(box, "true", "unavailable")
        assert sh(client.sandbox(box.name, image=second), "cat /which; ls") == "second\nf\n"


def test_variables_reach_every_command_and_lists_add_up(client, cli):
    odd = "it's, $odd\n"
    box = client.sandbox("vars", env={"A": odd, "B": "1"}, allow="a.example.com")
    assert sh(box, 'echo "$A$B"; B=mine') == f"{odd}1\n"
    client.sandbox("vars", env="A=2", allow="b.example.com")
    assert (sh(box, "echo $A $B"), box.exec(["printenv", "A", "B"]).stdout) == (
        "2 mine\n",
        b"2\n1\n",
    )
    assert "allow a.example.com, b.example.com; env A, B" in cli("ps", "-s").stdout
    client.sandbox("vars", allow=[])
    assert next(b for b in client.sandboxes() if b["name"] == "vars")["policy"]["allow"] == []
    with pytest.raises(Failure, match="NAME=VALUE"):
        client.sandbox(env="HOME")
    box.remove()


def test_a_run_that_was_refused_a_host_can_go_on_with_it(client, cli, model):
    api = model([[bash("curl -s http://127.0.0.2:9")], DONE] * 2)
    (run := client.start("Fetch.")).wait()
    assert "policy blocked" in results(api.requests[1])[0]["content"]
    cli("continue", run.id, "Again.", "--allow", "127.0.0.2:9")
    assert "can now reach these hosts" in str(api.requests[2]["messages"][-1])
    assert "policy blocked" not in results(api.requests[3])[0]["content"]


@pytest.mark.parametrize(
    ("user", "identity"),
    [
        ("carla", "carla carla /home/carla"),
        ("carla:crew", "carla crew /home/carla"),
        ("1500", "carla carla /home/carla"),
    ],
)
def test_an_images_named_user_is_the_sandboxs(client, engine, user, identity):
    accounts = "groupadd crew && useradd -m -u 1500 carla && su carla -c 'umask 77; echo 1 >~/own'"
    with client.sandbox(
        image=derived(engine, "fumehood-test:user", f"RUN {accounts}\nUSER {user}")
    ) as box:
        assert (
            sh(box, "echo $(id -un) $(id -gn) ~; echo 2 >>~/own; cat ~/own")
            == f"{identity}\n1\n2\n"
        )


def test_the_environment_that_an_image_activates_is_every_commands(client, engine, model):
    activate = (
        "python3 -m venv --without-pip /opt/env && echo '. /opt/env/bin/activate' >>/root/.bashrc"
    )
    image = derived(engine, "fumehood-test:venv", f"RUN {activate}")
    which = "command -v python3"
    for root in (False, True):
        with client.sandbox(image=image, root=root) as box:
            for _ in range(2):
                assert sh(box, which) == "/opt/env/bin/python3\n"
                assert box.exec(["sh", "-c", which]).stdout == b"/opt/env/bin/python3\n"
                box.park()
    model([DONE])
    assert client.start("Go.", image=image, check=f"{which} | grep /opt/env").wait().exit_code == 0


def test_localhost_resolves_even_after_the_volume_with_the_hosts_file_was_pruned(fleet, engine):
    look = "getent hosts localhost sandbox | wc -l; ls -d /sys/class/net/eth* 2>/dev/null | wc -l"
    worker = fleet.worker()
    assert sh(fleet.client.sandbox(), look) == "2\n0\n"

    def prune():  # The workers of other tests use the volume for a moment as they start.
        with contextlib.suppress(docker.errors.APIError):
            engine.api.remove_volume("fumehood-hosts")
            return True

    until(prune, 120)
    assert sh(fleet.client.sandbox(), look) == "2\n0\n"
    assert "starts are slower" not in worker.log.read_text()
