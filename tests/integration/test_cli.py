import concurrent.futures
import json
import os
import re
import signal
import sys

import pytest

from fumehood.orchestrator.cli.command_table import SECTIONS, sections
from fumehood.orchestrator.local.stack import LocalStack
from tests.support.fake_api import DONE, HttpError, bash, results, text, turn_of
from tests.support.fleet import FUMEHOOD, free_port, until
from tests.support.helpers import Terminal

NASTY = r"\e]52;c;aGk=\a\e[2J\e]0;title\a\xc2\x9b2J\rshown"


def test_the_demo_needs_no_key_and_meets_a_timeout_and_a_refused_write(cli):
    done = cli("demo")
    assert all(
        part in done.stderr
        for part in ("scripted model", "✗ timeout", "Read-only file system", "4 turns")
    )
    assert done.stdout.startswith("Fixed")
    assert "+    return (ordered[middle]" in cli("diff", "last").stdout


def test_run_shows_calls_on_stderr_and_the_answer_on_stdout(cli, model):
    model(
        lambda request: DONE if turn_of(request) else [text("Looking."), bash("echo out; exit 3")]
    )
    done = cli("run", "-", stdin=b"Go.")
    assert done.stdout == "Done.\n"
    assert re.search(
        r"Looking.\n▸ bash echo out; exit 3\n.*│ out\n.*✗ exit_status.*2 turns · 1 call · [\d,]+ tokens · \$",
        done.stderr,
        re.S,
    )
    outcome = json.loads(cli("run", "Go.", "--json", "--max-turns", 1, code=3).stdout)
    assert (outcome["status"], outcome["turns"]) == ("stopped", 1)
    assert cli("resume", "last").stdout == cli("continue", "last", "More.").stdout == "Done.\n"
    assert json.loads(cli("ps", "--json").stdout)[0]["turns"] == 3
    assert "> More." in cli("logs", "last").stdout
    cli("rm", "last")
    assert outcome["id"] not in cli("ps").stdout


def test_control_sequences_from_a_sandbox_or_a_model_never_reach_the_terminal(local, model):
    command = (
        f"printf '{NASTY}\n'; sleep .3; printf '{NASTY}'; touch $'{NASTY}'; printf '{NASTY}' >f"
    )
    model([[text("\x1b[2Jshown"), bash(command + " # \x1b[2J")], [text("\x1b]0;title\x07")]])
    for arguments in (
        ("run", "Go.\x1b[2J"),
        ("logs", "last"),
        ("ps",),
        ("diff", "last"),
        ("exec", "--", "bash", "-c", command),
        ("call", "bash", "--input", json.dumps({"command": command})),
    ):
        terminal = Terminal(*arguments)
        assert terminal.finish() == 0
        plain = re.sub(r"\x1b\[\d+m|\r\n|\r\x1b\[K", "", terminal.screen.decode())  # our own
        assert re.findall(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]", plain) == []
        assert "shown" in plain or arguments == ("ps",)


@pytest.mark.parametrize(
    "command", [("run", "Go."), ("exec", "--", "sh", "-c", "echo so far; $0 100", "sleep")]
)
def test_ctrl_c_kills_the_command_and_leaves_no_container(fleet, model, command):
    api = model(
        [[bash("echo 1 >>log"), bash("sleep 100"), bash("touch never")], [bash("cat *")], DONE]
    )
    fleet.worker()
    process = fleet.spawn([FUMEHOOD, *command], api.env)
    until(
        lambda: any(
            "sleep 100" in str(fleet.docker.api.top(container))
            for container in fleet.containers(all=False)
        )
    )
    until(lambda: "so far" in process.log.read_text() or command[0] == "run")
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    assert fleet.containers() == []
    if command[0] == "run":
        fleet.cli("resume", "last", env=api.env)
        assert [bool(result.get("is_error")) for result in results(api.requests[1])] == [
            False,
            True,
            True,
        ]
        assert results(api.requests[2])[0]["content"] == "1\n"


def test_a_missing_or_wrong_key_model_engine_or_redis_gives_one_line(cli, model, tmp_path):
    def last_line(*arguments, code=125, **env):
        lines = [
            line
            for line in cli(*arguments, code=code, env=env).stderr.splitlines()
            if not line.startswith("run ")
        ]
        assert len(lines) == 1, lines
        return lines[0]

    alone = {"FUMEHOOD_HOME": str(tmp_path / "home")}
    assert "Set ANTHROPIC_API_KEY" in last_line("run", "Go.", **alone)
    assert "DOCKER_HOST" in last_line(
        "exec", "true", DOCKER_HOST=f"unix://{tmp_path}/none", **alone
    )
    cli("down", env=alone)
    assert "FUMEHOOD_REDIS_URL" in last_line(
        "ps", FUMEHOOD_REDIS_URL=f"redis://127.0.0.1:{free_port()}"
    )
    model(lambda _: HttpError(404, "not_found_error"))
    assert "Check ANTHROPIC_API_KEY" in last_line("run", "Go.", ANTHROPIC_API_KEY="wrong")
    assert "--model" in last_line("run", "Go.", "--model", "absent")
    assert "512m" in last_line("run", "Go.", "--memory", "lots", code=2)
    assert "fumehood ps" in last_line("logs", "absent", code=2)


def test_exec_passes_bytes_and_exit_codes_through(cli, tmp_path):
    done = cli(
        "exec",
        "-e",
        "A=b",
        "--",
        "sh",
        "-c",
        "cat; echo $A >&2; exit 9",
        stdin=b"\xff\x1b\0",
        code=9,
        text=False,
    )
    assert (done.stdout, done.stderr) == (b"\xff\x1b\0", b"b\n")
    cli("exec", "--timeout", "0.2", "sleep", "9", code=124)
    cli("exec", "absent", code=127)
    (tmp_path / "fumehood.toml").write_bytes(b'\xef\xbb\xbf\r\nDisk = "8M"\r\n')
    assert "8.0M" in cli("exec", "df", "-h", ".").stdout
    assert "16M" in cli("exec", "--disk", "16m", "df", "-h", ".").stdout


def test_every_command_has_json_and_the_help_quotes_its_own_words():
    listed = {name: row for section in SECTIONS.values() for name, row in section.items()}
    loaded = [command for commands in sections().values() for command in commands]
    for command in loaded:
        for each in getattr(command, "commands", {"": command}).values():
            assert any("--json" in parameter.opts for parameter in each.params)
        assert listed[command.name][1] == command.get_short_help_str(70)
    modules = [
        sys.modules[f"fumehood.orchestrator.cli.commands.{module}"] for module, _ in listed.values()
    ]
    assert {command for module in modules for command in module.COMMANDS} == set(loaded)


def test_a_mistyped_command_gets_a_suggestion(cli):
    assert "Did you mean 'exec'?" in cli("exce", code=2).stderr


def test_commands_started_at_once_share_one_local_stack(own):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda n: own(
                    "exec", "-s", "x", "sh", "-c", f"echo {n} >>log", env={"ANTHROPIC_API_KEY": "k"}
                ),
                range(4),
            )
        )
    assert sorted(own("exec", "-s", "x", "cat", "log").stdout.split()) == list("0123")
    status = own.status()
    assert len(status["workers"]) == 1
    assert os.stat(status["redis"].removeprefix("unix://")).st_mode & 0o777 == 0o600
    with open(f"/proc/{own.pid('worker')}/environ") as environment:
        assert "ANTHROPIC" not in environment.read()


def test_the_local_stack_leaves_when_idle_and_comes_back_with_its_data(own):
    own("exec", "-s", "x", "touch", "kept")
    own("down")
    (own.home / "worker.toml").write_text("idle = 0.5")
    own("exec", "-s", "x", "touch", "too", env={"FUMEHOOD_IDLE": "1"})
    until(lambda: not LocalStack(own.home).running("redis"))  # `status` could start it again
    assert own.status()["redis"] is None
    assert own("exec", "-s", "x", "ls").stdout == "kept\ntoo\n"


def test_the_local_worker_is_replaced_when_it_dies_or_its_settings_change(own):
    own("exec", "-s", "x", "touch", "kept")
    pids = [own.pid("worker")]
    os.kill(pids[0], signal.SIGKILL)
    for env in ({}, {"BRAVE_API_KEY": "another"}):
        assert own("exec", "-s", "x", "ls", env=env).stdout == "kept\n"
        pids.append(own.pid("worker"))
    assert len(set(pids)) == 3


def test_submit_starts_a_local_orchestrator(own, model):
    model(lambda request: DONE if turn_of(request) else [bash("sleep 1; echo out")])
    run = own("submit", "Go.").stdout.strip()
    assert "out" in own("logs", "-f", run).stdout
    assert own("wait", run, env={"ANTHROPIC_API_KEY": ""}).stdout == "Done.\n"
    assert own("down").stdout == "stopped: orchestrator, worker, redis\n"


def test_without_a_redis_server_one_runs_in_docker_behind_a_password(own, service_base, tmp_path):
    env = {"PATH": str(tmp_path), "FUMEHOOD_REDIS_IMAGE": service_base}
    own("exec", "-s", "x", "touch", "kept", env=env)
    assert re.fullmatch(
        r"redis://:\w{48}@127.0.0.1:\d+", (own.home / "local/redis.url").read_text()
    )
    own("down")
    assert own("exec", "-s", "x", "ls", env=env).stdout == "kept\n"
