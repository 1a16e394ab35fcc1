"""Inspect AI and mini-swe-agent, each with its own code driving a sandbox."""

import os
import subprocess
import sys

from tests.support.helpers import ROOT

# Inspect takes seconds to import and changes asyncio, so it gets processes of its own.
SELF_CHECK = """
import anyio
from inspect_ai.util._sandbox import self_check
from fumehood.orchestrator.integrations.inspect_sandbox import FumehoodConfig, FumehoodSandbox

async def main():
    boxes = await FumehoodSandbox.sample_init("checks", FumehoodConfig(root=True), {})
    for name, check in vars(self_check).items():
        if name.startswith("test_"):
            await check(boxes["default"])
            print(name)
    await FumehoodSandbox.sample_cleanup("checks", None, boxes, False)

anyio.run(main)
"""
EVAL = """
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash_session, text_editor

def call(tool, **arguments):
    return ModelOutput.for_tool_call("mockllm/model", tool, arguments)

def outputs(messages, *_):
    output = [
        call("text_editor", command="str_replace", path="/workspace/f", old_str="one", new_str="two"),
        call("bash_session", action="type_submit", input="A=$(cat f)"),
        call("bash_session", action="type_submit", input="echo $A-$(id -u)"),
        ModelOutput.from_content("mockllm/model", "Done."),
    ][sum(message.role == "tool" for message in messages)]
    output.usage = ModelUsage()
    return output

samples = [Sample("Go.", files={"f": "one"}, sandbox=s) for s in ("fumehood", ("fumehood", "root.toml"))]
task = Task(samples, solver=[use_tools(text_editor(), bash_session(wait_for_output=2)), generate()])
(log,) = eval(task, model=get_model("mockllm/model", custom_outputs=outputs), display="none")
assert log.status == "success", log.error
for sample in log.samples:
    print(sample.messages[-2].text)
"""
MINI = """
import sys
from minisweagent.models.test_models import DeterministicModel, make_output
from mini_swe_agent import FINISHED, solve

commands = ["sed -i s/one/two/ f; cd /", "false", f"test -e f && echo {FINISHED}"]
model = DeterministicModel(outputs=[make_output("", [{"command": c}]) for c in commands])
settings = {"system_template": "{{system}}", "instance_template": "{{task}}", "cost_limit": 9}
sys.stdout.buffer.write(solve(model, "Go.", settings, inputs="f"))
"""


def python(code, cwd, **env):
    env = os.environ | {"XDG_DATA_HOME": str(cwd), "XDG_CONFIG_HOME": str(cwd), **env}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[-3000:]
    return done.stdout


def test_all_of_inspects_own_checks_pass_in_a_root_sandbox(client, tmp_path):
    assert len(python(SELF_CHECK, tmp_path).split()) > 40


def test_inspects_editor_and_shell_work_with_root_and_without(client, tmp_path):
    (tmp_path / "root.toml").write_text("root = true")
    seen = python(EVAL, tmp_path)
    assert ("two-1000" in seen, "two-0" in seen) == (True, True), seen


def test_mini_swe_agent_makes_a_patch(client, tmp_path):
    install = ["install", "-q", "--no-deps", "--target", tmp_path / "lib", "mini-swe-agent==2.4.6"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    (tmp_path / "f").write_text("one\n")
    assert python(MINI, tmp_path, PYTHONPATH=f"{tmp_path}/lib:{ROOT}/examples").endswith(
        "-one\n+two\n"
    )
