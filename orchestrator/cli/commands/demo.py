"""The demo: a scripted model fixes a small project. All but the model is real."""

import contextlib
from collections.abc import Iterator

from fumehood.orchestrator.agents.agent import Agent
from fumehood.orchestrator.client.client import Client
from fumehood.orchestrator.client.run import Run
from fumehood.orchestrator.model import providers
from fumehood.orchestrator.model.messages_api import Model
from fumehood.orchestrator.model.scripted import ScriptedServer, text, use
from fumehood.orchestrator.runs import lifecycle
from fumehood.sandbox.config import settings
from fumehood.tools.result import Json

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


@contextlib.contextmanager
def started(client: Client, policy: Json) -> Iterator[Run]:
    project = settings.home() / "demo"
    project.mkdir(parents=True, exist_ok=True)
    for name, content in _PROJECT.items():
        (project / name).write_text(content)
    agent = Agent.parse({"model": "scripted-demo", "check": _TEST}, policy)
    with ScriptedServer(_script) as server:
        model = Model(providers.keyless(server.url))
        owned = lifecycle.create(
            client.backend, lifecycle.new_run_id(), TASK, agent, [str(project)]
        )
        yield Run.launch(owned, client.drivers, detach=False, model=model)
