"""The demo: a scripted model fixes a small project. All but the model is real."""

from typing import Any

import click

from fumehood.orchestrator.cli import common
from fumehood.orchestrator.cli.commands import trust
from fumehood.orchestrator.cli.commands.run_commands import watch_to_end
from fumehood.orchestrator.cli.common import command
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.model.scripted import ScriptedServer, text, use
from fumehood.sandbox.config import settings
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import Json

COMMANDS: list[click.Command] = []
TASK = "The tests of this project fail. Find the bug and fix it."
_TEST = "python3 -m unittest -q"
_PROJECT = {
    "stats.py": """def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    return ordered[middle]
""",
    "test_stats.py": """import unittest

from stats import median


class Median(unittest.TestCase):
    def test_odd(self):
        self.assertEqual(median([3, 1, 2]), 2)

    def test_even(self):
        self.assertEqual(median([4, 1, 3, 2]), 2.5)
""",
}


def _script(request: Json) -> list[Json]:
    """Return the scripted model's next reply, by how many it has given in the request."""
    turn = sum(message["role"] == "assistant" for message in request["messages"])
    fixed = "return (ordered[middle] + ordered[~middle]) / 2"
    turns = [
        [
            text("First the tests, and the code that they cover."),
            use("bash", command=_TEST),
            use("read", file_path="stats.py"),
        ],
        [
            text(
                "Two mistakes on purpose: a command that hangs, and a write outside the workspace."
            ),
            use("bash", command="echo waiting for a server; sleep 600", timeout_ms=1000),
            use("write", file_path="/etc/stats.conf", content="mode = even\n"),
        ],
        [
            text(
                "The sandbox stopped both. The bug: an even count needs the mean of the middle two."
            ),
            use(
                "edit", file_path="stats.py", old_string="return ordered[middle]", new_string=fixed
            ),
            use("bash", command=_TEST),
        ],
    ]
    if turn < len(turns):
        return turns[turn]
    failed = request["messages"][-1]["content"][-1].get("is_error")
    return [
        text("The tests still fail." if failed else "Fixed: median() now averages the middle pair.")
    ]


@command(COMMANDS)
@common.flags(Policy, "image", "runtime")
def demo(**flags: Any) -> int:
    """Watch a scripted model fix a bug. Needs no API key."""
    # This loads Anthropic's SDK, which is slow to import.
    from fumehood.orchestrator.model import providers

    intro = "A scripted model, not Claude. The queue, the container and the results are real."
    terminal.say(terminal.styled(intro, fg="yellow"))
    project = settings.home() / "demo"
    settings.home().mkdir(0o700, parents=True, exist_ok=True)
    project.mkdir(exist_ok=True)
    for name, content in _PROJECT.items():
        (project / name).write_text(content)
    with ScriptedServer(_script) as server:
        client = common.connect(providers.keyless(server.url))
        policy = trust.with_project_policy(flags)
        run = client.start(TASK, model="scripted-demo", check=_TEST, inputs=project, **policy)
        code = watch_to_end(run)
    terminal.note(f"next: `fumehood diff {run.id}`, `fumehood report {run.id}`, `fumehood doctor`")
    return code
