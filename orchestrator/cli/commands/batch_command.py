"""The command that runs a file of tasks."""

from pathlib import Path
from typing import Any

import click

from fumehood.orchestrator.agents.agent import parse_dollars
from fumehood.orchestrator.cli import common
from fumehood.orchestrator.cli.commands import trust
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.cli.render.terminal import dollars, styled
from fumehood.orchestrator.evals.batch import Batch
from fumehood.orchestrator.evals.task_file import BatchOptions, read_tasks
from fumehood.tools.result import Json

COMMANDS: list[click.Command] = []
_BUDGET_EXIT_CODE = 3


@command(COMMANDS)
@click.argument("path", metavar="TASKS", type=click.Path(path_type=Path))
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    help="For each task's result, patch and transcript.",
)
@click.option(
    "-j", "--jobs", type=click.IntRange(1, 1000), default=4, help="Tasks at once. Default: 4."
)
@common.flags(BatchOptions)
def batch(path: Path, out: Path, jobs: int, max_cost: str | None, **flags: Any) -> int:
    """Run a JSON Lines file of tasks. Run it again to go on.

    Here --max-cost caps the whole batch; the key max_cost in a line caps that task.
    """
    cap = None if max_cost is None else parse_dollars(max_cost, "max_cost")
    tasks = read_tasks(path, BatchOptions.load(flags), trust.project_policy(flags))
    work = Batch(connect(), tasks, out, cap)

    def print_progress(result: Json) -> None:
        """Print one task's outcome, with how far the batch has come."""
        outcome = f"{result['status']} {result['reason']}".strip()
        terminal.say(
            styled(f"[{len(work.results)}/{len(tasks)}] {result['id']} "),
            styled(outcome, fg="red" if result["exit_code"] else "green"),
            styled(f" · {dollars(work.cost)} so far", dim=True),
        )

    work.run(jobs, print_progress)
    failed = sum(1 for result in work.results.values() if result["exit_code"])
    done = len(work.results) - failed
    left = len(tasks) - len(work.results)
    terminal.print_result(
        {"tasks": len(tasks), "done": done, "failed": failed, "left": left, "cost": work.cost},
        f"{done} done, {failed} failed, {left} left · {dollars(work.cost)} · {out}/results.jsonl",
    )
    if left:
        terminal.note("the cost cap was reached; raise it and run the same command to go on")
        return _BUDGET_EXIT_CODE
    return 1 if failed else 0
