"""A mini-swe-agent environment: its commands run in a fumehood sandbox.

    pip install mini-swe-agent
    python examples/mini_swe_agent.py anthropic/claude-sonnet-5-6 "Fix the failing test." PROJECT

The patch goes to stdout. For a SWE-bench image, pass `image=` and `workdir="/testbed"` instead of
`inputs=`.
"""

import sys

from minisweagent.exceptions import Submitted

from fumehood.orchestrator import Client, Failure, Sandbox

FINISHED = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class FumehoodEnvironment:
    """As mini-swe-agent expects, each command gets a new shell."""

    def __init__(self, box: Sandbox, timeout: float = 60) -> None:
        self.box, self.config = box, {"timeout": timeout}

    def execute(self, action: dict, cwd: str = "") -> dict:
        argv = ["bash", "-c", f"exec 2>&1\n{action.get('command', '')}"]
        try:
            done = self.box.exec(argv, cwd=cwd or None, timeout=self.config["timeout"])
        except Failure as failure:
            return {"output": "", "returncode": -1, "exception_info": str(failure)}
        output = done.stdout.decode(errors="replace")
        first, _, submission = output.lstrip().partition("\n")
        if first.strip() == FINISHED and not done.exit_code:
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        problem = done.error.message if done.error and done.error.code != "exit_status" else ""
        return {"output": output, "returncode": done.exit_code, "exception_info": problem}

    def get_template_vars(self, **more: object) -> dict:
        system = self.box.exec(["sh", "-c", "uname -s; uname -r; uname -v; uname -m"]).stdout
        names = ("system", "release", "version", "machine")
        return dict(zip(names, system.decode().splitlines(), strict=False)) | self.config | more

    def serialize(self) -> dict:
        return {"info": {"config": {"environment": self.config, "environment_type": "fumehood"}}}


def solve(model: object, task: str, settings: dict, **keywords: object) -> bytes:
    """The patch that the agent makes. `keywords` are those of `Client.sandbox`."""
    from minisweagent.agents.default import DefaultAgent

    with Client() as client, client.sandbox(**keywords) as box:
        DefaultAgent(model, FumehoodEnvironment(box), **settings).run(task)
        with box.changes() as changes:
            return changes.patch()


if __name__ == "__main__":
    from minisweagent.config import get_config_from_spec
    from minisweagent.models import get_model

    name, task, project = sys.argv[1:]
    config = get_config_from_spec("mini")
    model = get_model(name, config["model"])
    sys.stdout.buffer.write(solve(model, task, config["agent"], inputs=project))
