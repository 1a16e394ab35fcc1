"""Pydantic AI, deepagents and Harbor, from .dev/harnesses, in process and through a service."""

import json
import os
import re
import subprocess

import pytest

from tests.support.fleet import free_port
from tests.support.helpers import ROOT

pytestmark = pytest.mark.timeout(900)
BIN = ROOT / ".dev/harnesses/bin"
ENVIRONMENT = "fumehood.orchestrator.integrations.harbor_environment:FumehoodEnvironment"
REWARD = "mkdir -p /logs/verifier; if {}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt"
SERVER = "python3 -m http.server 80 -d /srv/site >/dev/null 2>&1 &"
# These tests of LangChain's expect what `BaseSandbox` no longer does, whichever sandbox is under
# it: its `write` overwrites a file, and its `glob` gives absolute paths, and no folders.
CONTRADICTED_BY_DEEPAGENTS = {
    "test_write_existing_file_fails",
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_with_directories",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_question_mark",
}
# Each task has its Dockerfile's steps, its solution, its test, and more of its task.toml.
TASKS = {
    "files": (
        "WORKDIR /app\nCOPY numbers .",
        "sort -n numbers >sorted",
        '[ "$(cat /app/sorted | xargs)" = "1 2 10" ]',
        "",
    ),
    "as-a-user": (
        "RUN install -d -o user /data\nENV GREETING=hello",
        'echo "$GREETING $(whoami)" >/data/who; ! touch /etc/x',
        '[ "$(cat /data/who)" = "hello user" ]',
        '[agent]\nuser = "user"\n',
    ),
    "the-images-user": ("USER 1000:1000", "id -u >/tmp/id", "grep -x 1000 /tmp/id", ""),
    "root-with-a-service": (
        "",
        f"useradd web; mkdir -p /srv/site; echo up >/srv/site/index.html; {SERVER} sleep 1",
        "id web && curl -fsS localhost | grep up",
        "",
    ),
    "wrong": (
        "WORKDIR /app\nCOPY numbers .",
        "sort numbers >sorted",
        '[ "$(cat /app/sorted | xargs)" = "1 2 10" ]',
        "",
    ),
    "several": ("", "true", "true", ""),
}


@pytest.fixture(params=["in process", "through a service"])
def env(request, served):
    """The harnesses report to their makers and fetch lists of prices, unless they are told not to."""
    quiet = {
        "HARBOR_TELEMETRY": "0",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LANGSMITH_TRACING": "false",
    }
    quiet |= dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY"), f"http://127.0.0.1:{free_port()}")
    if request.param == "in process":
        return served.fleet.env | quiet
    return served.member("default").env | quiet | {"DOCKER_HOST": os.environ["DOCKER_HOST"]}


def test_the_harnesses_own_suites_pass(env):
    command = [
        BIN / "pytest",
        "-q",
        "-rpfs",
        "--tb=line",
        "--noconftest",
        "-p",
        "no:cacheprovider",
        "-o",
        "asyncio_mode=auto",
        "tests/harnesses/conformance.py",
    ]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    failed = re.findall(r"^FAILED .*::(\w+)", done.stdout, re.M)
    assert set(failed) == CONTRADICTED_BY_DEEPAGENTS, done.stdout[-6000:]
    passed = [
        len(re.findall(rf"^PASSED .*::{suite}::", done.stdout, re.M))
        for suite in ("TestPydanticAi", "TestLangChain")
    ]
    assert (passed, "SKIPPED" in done.stdout) == ([48, 79], False), done.stdout[-3000:]


def write_task(folder, steps, solution, test, settings):
    for part in ("environment", "solution", "tests"):
        (folder / part).mkdir(parents=True)
    (folder / "instruction.md").write_text("Do it.")
    (folder / "task.toml").write_text(f'{settings}[environment]\nnetwork_mode = "no-network"\n')
    (folder / "environment/Dockerfile").write_text(
        f"FROM {os.environ['FUMEHOOD_IMAGE']}\nUSER 0\n{steps}\n"
    )
    (folder / "environment/numbers").write_text("10\n2\n1\n")
    (folder / "solution/solve.sh").write_text(f"#!/bin/bash\n{solution}\n")
    (folder / "tests/test.sh").write_text(f"#!/bin/bash\n{REWARD.format(f'{{ {test}; }} >&2')}\n")


def test_harbor_runs_tasks_with_its_oracle(env, served, tmp_path):
    for name, task in TASKS.items():
        write_task(tmp_path / "tasks" / name, *task)
    (tmp_path / "tasks/several/environment/docker-compose.yaml").write_text(
        "services: {main: {}, db: {image: x}}"
    )

    def harbor(*flags):
        command = [
            BIN / "harbor",
            "run",
            "-p",
            "tasks",
            "-a",
            "oracle",
            "-e",
            ENVIRONMENT,
            "-o",
            "jobs",
            *flags,
        ]
        done = subprocess.run(
            command, cwd=tmp_path, env=env | {"HOME": str(tmp_path)}, capture_output=True, text=True
        )
        return " ".join(re.sub("[│╭╮╰╯─]", " ", done.stdout + done.stderr).split())

    printed = harbor("-x", "several")
    trials = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
    assert [trial["exception_info"] for trial in trials] == [None] * 5, printed
    rewards = {
        trial["task_name"]: trial["verifier_result"]["rewards"]["reward"] for trial in trials
    }
    assert rewards == {name: int(name != "wrong") for name in TASKS if name != "several"}
    refusal = harbor("-i", "several") + "".join(
        path.read_text() for path in tmp_path.glob("jobs/*/several*/result.json")
    )
    assert "The task several needs several containers (main, db)" in refusal
