"""The commands that score runs: batch and check."""

import sys
from pathlib import Path
from typing import Any

import click

from fumehood.orchestrator.agents.agent import parse_dollars
from fumehood.orchestrator.api.exit_codes import INFRASTRUCTURE, OUTAGE_CODES
from fumehood.orchestrator.cli import common
from fumehood.orchestrator.cli.commands import trust
from fumehood.orchestrator.cli.commands.run_commands import run_argument
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.cli.render.display import Display
from fumehood.orchestrator.cli.render.terminal import styled
from fumehood.orchestrator.client.keyword_options import GradeOptions
from fumehood.orchestrator.drawing.amounts import dollars
from fumehood.orchestrator.evals.batch import Batch
from fumehood.orchestrator.evals.scores import Estimate
from fumehood.orchestrator.evals.task_file import MAX_SAMPLES, BatchOptions, read_tasks
from fumehood.tools.result import Failure, Json

COMMANDS: list[click.Command] = []
_BUDGET_EXIT_CODE = 3
_BAR_WIDTH = 20
_COUNTS_IN_WORDS = {
    "passed": "passed",
    "failed": "failed",
    "out_of_budget": "out of budget",
    "broken_check": "with a broken check",
    "unchecked": "unchecked",
    "refused": "refused",
    "outages": "hit by an outage",
    "left": "left",
}
_SHOWN_KS = ("1", "2", "5", "10", "50", "100")


@command(COMMANDS)
@click.argument("path", metavar="TASKS", type=click.Path(path_type=Path))
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    help="For each task's result, patch and transcript.",
)
@click.option(
    "-j", "--jobs", type=click.IntRange(1, 1000), default=4, help="Runs at once. Default: 4."
)
@click.option(
    "--samples",
    type=click.IntRange(1, MAX_SAMPLES),
    default=1,
    metavar="K",
    help="Tries of each task, for pass@k. Default: 1.",
)
@click.option("--regrade", is_flag=True, help="Check the finished samples again, with no model.")
@common.flags(BatchOptions)
def batch(
    path: Path,
    out: Path,
    jobs: int,
    samples: int,
    regrade: bool,
    max_cost: str | None,
    **flags: Any,
) -> int:
    """Run a JSON Lines file of tasks, and score them. Run it again to go on.

    Here --max-cost caps the whole batch; the key max_cost in a line caps that task.
    """
    cap = None if max_cost is None else parse_dollars(max_cost, "max_cost")
    tasks = read_tasks(path, BatchOptions.load(flags), trust.project_policy(flags), out)
    work = Batch(connect(), path, tasks, out, cap, samples)
    try:
        work.run(
            jobs, lambda result: _print_progress(work, result), lambda: _draw_bar(work), regrade
        )
    except Failure:
        if work.has_begun:
            terminal.note(_in_words(work.summary(), out))
        raise
    finally:
        terminal.screen.set_status("")
    summary = work.summary()
    terminal.print_result(summary, _in_words(summary, out))
    if summary["left"]:
        terminal.note("the cost cap was reached; raise it and run the same command to go on")
        return _BUDGET_EXIT_CODE
    return 0 if summary["done"] == work.size else 1


def _print_progress(work: Batch, result: Json) -> None:
    """Print one sample's outcome, with how far the batch has come."""
    name = result["id"] if work.samples == 1 else f"{result['id']} #{result['sample']}"
    verdict = _COUNTS_IN_WORDS[result["verdict"]].removeprefix("with a ")
    is_good = result["verdict"] in ("passed", "unchecked")
    terminal.say(
        styled(f"[{len(work.results)}/{work.size}] {name} "),
        styled("done" if verdict == "unchecked" else verdict, fg="green" if is_good else "red"),
        styled(f" {result['reason']}".rstrip()),
        styled(f" · {dollars(work.cost)} so far", dim=True),
    )


def _draw_bar(work: Batch) -> None:
    """Keep a line with the batch's progress at the bottom of a terminal."""
    if not sys.stderr.isatty():
        return
    finished = len(work.results)
    filled = _BAR_WIDTH * finished // work.size
    facts = [f"{finished}/{work.size}", f"{work.running} running", dollars(work.cost)]
    if (seconds := work.seconds_left) is not None:
        facts.append(f"about {int(seconds) // 60}:{int(seconds) % 60:02} left")
    terminal.screen.set_status(f"{'█' * filled}{'░' * (_BAR_WIDTH - filled)} {' · '.join(facts)}")


def _in_words(summary: Json, out: Path) -> str:
    """Return a batch's summary as a few lines: the counts, and then the scores."""
    counts = [f"{summary[key]} {words}" for key, words in _COUNTS_IN_WORDS.items() if summary[key]]
    lines = [
        f"{summary['done']} done of {summary['tasks'] * summary['samples']}: {', '.join(counts)}"
        f" · {dollars(summary['cost'])} · {out}/results.jsonl"
    ]
    estimates = {
        f"pass@{k}": estimate
        for k, estimate in summary["pass_at_k"].items()
        if k in (*_SHOWN_KS, str(summary["samples"]))
    }
    if estimates and summary["score"] != estimates["pass@1"]:
        estimates["score"] = summary["score"]
    if estimates:
        rows = (_as_row(name, estimate) for name, estimate in estimates.items())
        tasks = f"OVER {summary['scored_tasks']} TASKS".replace("OVER 1 TASKS", "OF 1 TASK")
        lines.append(terminal.table((tasks, "MEAN", "95% INTERVAL"), rows))
    return "\n".join(lines)


def _as_row(name: str, estimate: Estimate) -> tuple[str, str, str]:
    """Return the cells of one estimate in the summary's table."""
    return name, f"{estimate['value']:.3f}", f"{estimate['low']:.3f} to {estimate['high']:.3f}"


@command(COMMANDS)
@run_argument
@common.flags(GradeOptions)
def check(name: str, **flags: Any) -> int:
    """Grade a run again, with its own check or with another.

    A --check or a --check-in that is given here takes the place of the run's own.
    """
    run = connect().find_run(name)
    result = run.check(**flags)
    Display(run.id).show(result)
    error = result["error"]
    verdict = "broken" if result["is_broken"] else "failed"
    terminal.print_result(result, f"{verdict if error else 'passed'} · score {result['score']:g}")
    if error and error["code"] in OUTAGE_CODES:
        return INFRASTRUCTURE
    return 1 if error else 0
