"""Requests, the guest's answers, options and the files that people write."""

import json
import os
import subprocess
import sys
import typing

import pytest

from fumehood.orchestrator.cli.command_group import cli
from fumehood.orchestrator.client.keyword_options import RunOptions
from fumehood.orchestrator.evals.task_file import BatchOptions, read_tasks
from fumehood.sandbox.config import userfiles
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.session import parse_end
from fumehood.sandbox.contract import protocol, worker_config
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.traits import TRAITS, Traits, traits_of
from fumehood.sandbox.contract.worker_config import WorkerOptions
from fumehood.tools import Failure, InvalidInput, validate
from fumehood.tools.spec import BUILTIN, Spec
from tests.support.fleet import FUMEHOOD
from tests.support.helpers import ROOT


def test_every_request_and_built_in_tool_has_a_row_of_traits():
    assert set(TRAITS) == {*typing.get_args(protocol.Request), *BUILTIN}
    for traits in TRAITS.values():
        assert traits.lane != "containerless" or not traits.needs_container


def test_a_users_tool_is_not_repeated_unless_it_says_so():
    def traits(**marks):
        spec = Spec("mine", "Mine.", {}, source="", **marks)
        return traits_of(protocol.UseTool(name="mine", input={}, spec=spec))

    assert traits() == Traits("workspace", True, repeatable=False)
    assert traits(stateless=True) == Traits("stateless", True, False)
    assert traits(repeatable=True).repeatable


def test_a_request_survives_json_and_an_unknown_one_is_refused():
    sent = protocol.Exec(argv=["ls"], env={"A": "b"}, cwd=None, timeout=3)
    fields = json.loads(json.dumps(protocol.encode(sent)))
    assert vars(protocol.decode(fields)) == vars(sent)
    assert protocol.decode(fields | {"added_by_a_later_release": 1}) == sent
    tool = {"op": "tool", "name": "novel", "input": {}}
    for wrong in ({}, {"op": "novel"}, {"op": "exec"}, tool):
        with pytest.raises(Failure, match="same release"):
            protocol.decode(wrong)


@pytest.mark.parametrize(
    "payload", ["[]", '{"novel": 1}', '{"exit_code": true}', '{"too_long": [1]}', '{"hit": "x"}']
)
def test_a_guests_answer_of_the_wrong_shape_is_refused(payload):
    assert parse_end(b'{"hit": ["disk"]}')["exit_code"] == 0
    with pytest.raises(Broken):
        parse_end(payload.encode())


@pytest.mark.parametrize(
    ("command", "declared"),
    [("run", RunOptions), ("worker", WorkerOptions)],
)
def test_each_option_is_a_flag_with_its_default_in_its_help(command, declared):
    flags = {flag.name: flag for flag in cli.get_command(None, command).params}
    for name, option, default in declared.fields().values():
        if not option.in_file_only:
            assert flags[name].opts == [f"--{option.alias or name}".replace("_", "-")]
            assert ("Default" in flags[name].help) == bool(default or option.shown_default)


HUGE = 16**5000


@pytest.mark.parametrize(
    "value", [HUGE, -HUGE, "9" * 5000, 1e400, True, {}, [[]], [5], b"x", "\0", "a" * 100_000, object()], ids=range(12)
)  # fmt: skip
def test_no_option_meets_a_wrong_value_with_a_traceback_or_a_flood(value):
    refused = 0
    for declared in (RunOptions, WorkerOptions):
        for name in declared.fields():
            try:
                declared.load({name: value})
            except InvalidInput as error:
                assert len(str(error)) < 300
                refused += 1
    assert refused > 20


WRONG_TOML = {
    "a" + ".a" * 40_000 + " = 1": "dotted key",
    "x = {a" + '."b"' * 20_000 + " = 1}": "dotted key",
    "pids = " + "9" * 5000: "too many digits",
    "pids = 0x" + "f" * 5000: "pids must be",
    "x = " + "[" * 100_000: "nested too deeply",
    "capasity = 3": "unknown key 'capasity'",
    "idle = 1\nIdle = 2": "twice",
    "idle = ": "not valid TOML",
    "[[secrets]]\nhost = 5\nheader = 'A'\nenv = 'B'": "must be a string",
    "[[secrets]]\nhost = 'example.com'\nheader = 'A'\nenv = 'NOT_SET_ANYWHERE'": "must be set",
}


@pytest.mark.parametrize(("text", "cause"), WRONG_TOML.items(), ids=range(len(WRONG_TOML)))
def test_a_wrong_settings_file_is_named_with_the_cause(tmp_path, text, cause):
    (path := tmp_path / "worker.toml").write_text(text)
    with pytest.raises(InvalidInput, match=f"worker.toml: .*{cause}"):
        worker_config.load(path, {})


def test_what_is_not_a_file_is_never_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "endless").symlink_to("/dev/zero")
    (tmp_path / "loop").symlink_to("loop")
    for name in ("pipe", "endless", "loop", "."):
        with pytest.raises(InvalidInput, match=f"cannot read {tmp_path}"):
            userfiles.read_text(tmp_path / name)


@pytest.mark.parametrize(
    "extra",
    [
        '"agent": 5',
        '"agent": ["x"]',
        '"agent": "\\u0000"',
        '"in": 5',
        '"in": "\\u0000"',
        '"tools": {}',
        '"model": 5',
        '"id": {}',
        '"max_time": []',
        '"max_turns": ' + "9" * 5000,
    ],
    ids=range(10),
)
def test_a_wrong_line_of_a_batch_is_named(tmp_path, extra):
    (path := tmp_path / "tasks.jsonl").write_text(f'{{"task": "x", {extra}}}')
    with pytest.raises(InvalidInput, match=r"tasks\.jsonl, line 1: "):
        read_tasks(path, BatchOptions(), Policy(), path.with_name("out"))


def test_a_wrong_value_in_an_agents_file_names_that_file(tmp_path):
    (path := tmp_path / "mine.toml").write_text("[budgets]\nmax_time = 'soon'")
    with pytest.raises(InvalidInput, match=r"mine\.toml: max_time"):
        RunOptions.load({"agent": path}).read_agent()


def test_a_system_without_posix_gets_one_line_that_names_wsl():
    program = "import sys; sys.modules['fcntl'] = None\nfrom fumehood.orchestrator.__main__ import main\nmain()"
    done = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "WSL" in done.stderr) == (125, 1, True)


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    ("line", "cause"),
    [(b"\n", "holds no task"), (b" \r\n", "holds no task"), (b"{}\n", "limit of 100,000")],
)
def test_a_batch_of_very_many_lines_is_refused_quickly(tmp_path, line, cause):
    (path := tmp_path / "tasks.jsonl").write_bytes(line * ((250 << 20) // len(line)))
    with pytest.raises(InvalidInput, match=cause):
        read_tasks(path, BatchOptions(), Policy(), path.with_name("out"))
    path.unlink()


@pytest.mark.parametrize(
    "arguments", ["run -", "submit -", "continue last -", "call bash --input -"]
)
def test_endless_input_is_refused_before_anything_starts(arguments, tmp_path):
    with open("/dev/zero") as endless:
        command = [FUMEHOOD, *arguments.split()]
        env = os.environ | {"FUMEHOOD_HOME": str(tmp_path / "home")}
        done = subprocess.run(command, stdin=endless, capture_output=True, text=True, env=env)
    assert (done.returncode, "over the limit" in done.stderr) == (2, True)
    assert os.listdir(tmp_path) == []


def test_the_typed_keywords_are_those_of_the_models():
    generated = subprocess.check_output([sys.executable, ROOT / "scripts/keyword_types.py"])
    assert generated == (ROOT / "orchestrator/client/keywords.py").read_bytes(), "run `make docs`"


def test_a_property_may_be_called_schema():
    schema = {"type": "object", "properties": {"$schema": {"type": "integer"}}}
    assert validate.problems(schema, {"$schema": 1}) == ""
    assert "not of type 'integer'" in validate.problems(schema, {"$schema": "one"})
