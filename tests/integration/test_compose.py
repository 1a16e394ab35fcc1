import json
import os
import secrets
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support.fleet import free_port, fumehood, until
from tests.support.helpers import ROOT

MODEL = """
from fumehood.orchestrator.model.scripted import ScriptedServer, text, use
def script(request):
    last = request["messages"][-1]["content"][-1]
    if last["type"] == "tool_result":
        return [text(last["content"])]
    return [use("bash", command="echo $((6 * 7)) | tee f")]
ScriptedServer(script, ("0.0.0.0", 8000)).serve_forever()
"""


@pytest.fixture
def python_image(engine, service_base, tmp_path):
    """A base that holds every wheel, so that the build needs no network."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = [
        *project["dependencies"],
        *extras["serve"],
        *extras["s3"],
        *extras["mcp"],
        "setuptools",
    ]
    wanted.append("async-timeout")  # redis needs it on early 3.11, and pip asks its own Python
    version = (
        engine.containers.run(service_base, "python3 -V", network_mode="none", remove=True)
        .split()[1]
        .decode()
    )
    download = [
        "download",
        "-q",
        "--only-binary=:all:",
        f"--python-version={version}",
        "-c",
        ROOT / "constraints.txt",
    ]
    subprocess.run(
        [sys.executable, "-m", "pip", *download, "-d", tmp_path / "wheels", *wanted], check=True
    )
    (tmp_path / "Dockerfile").write_text(
        f"FROM {service_base}\nCOPY wheels /wheels\nENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels"
    )
    engine.images.build(path=str(tmp_path), tag="fumehood-test:python", rm=True)
    return "fumehood-test:python"


@pytest.mark.timeout(600)
def test_the_compose_file_comes_up_and_runs_a_job(engine, service_base, python_image, tmp_path):
    name, password, port = f"fumehood{secrets.token_hex(3)}", secrets.token_hex(8), free_port()
    env = os.environ | {
        "PYTHON_IMAGE": python_image,
        "REDIS_IMAGE": service_base,
        "REDIS_PASSWORD": password,
        "REDIS_PORT": str(port),
        "SERVE_PORT": str(free_port()),
        "DOCKER_SOCKET": os.environ["DOCKER_HOST"].removeprefix("unix://"),
        "ANTHROPIC_API_KEY": "test-key",
        "ANTHROPIC_BASE_URL": "http://model:8000",
    }
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]

    def compose(*arguments):
        done = subprocess.run(
            [*program, "-p", name, *arguments], cwd=ROOT, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr

    def cli(*arguments):
        return fumehood(
            *arguments,
            env=os.environ | {"FUMEHOOD_REDIS_URL": f"redis://:{password}@127.0.0.1:{port}"},
        )

    def services():
        found = engine.containers.list(filters={"label": f"com.docker.compose.project={name}"})
        return [
            (c.labels["com.docker.compose.service"], c.attrs)
            for c in found
            if c.name != f"{name}-model"
        ]

    model = None
    try:
        compose("up", "-d", "--build", "--scale", "worker=3")
        until(
            lambda: (
                [attrs["State"]["Health"]["Status"] for _, attrs in services()] == ["healthy"] * 6
            ),
            120,
        )
        for service, attrs in services():
            assert ("docker.sock" in str(attrs["Mounts"])) == (service == "worker")
            assert ("test-key" in str(attrs["Config"]["Env"])) == (service == "orchestrator")
            assert {
                b["HostIp"]
                for bound in (attrs["HostConfig"]["PortBindings"] or {}).values()
                for b in bound
            } <= {"127.0.0.1"}
        image = dict(services())["orchestrator"]["Image"]
        model = engine.containers.run(
            image,
            ["python", "-c", MODEL],
            name=f"{name}-model",
            hostname="model",
            network=f"{name}_default",
            detach=True,
        )
        assert len(json.loads(cli("status", "--json").stdout)["workers"]) == 3
        assert cli("run", "Multiply.").stdout == "42\n"
        token = cli("token", "add", "ana", "--tenant", "team").stdout.strip()
        member = {"FUMEHOOD_URL": f"http://127.0.0.1:{env['SERVE_PORT']}", "FUMEHOOD_TOKEN": token}
        assert fumehood("run", "Multiply.", env=os.environ | member).stdout == "42\n"
        model.remove(force=True)
        model = None
        compose("down")
        compose("up", "-d", "worker")
        cli("cp", "last:f", tmp_path / "f")
        assert (tmp_path / "f").read_text() == "42\n"
    finally:
        if model:
            model.remove(force=True)
        compose("down", "--volumes", "--rmi", "local")
