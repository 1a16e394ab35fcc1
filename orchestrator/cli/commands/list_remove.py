"""Commands that show what is kept, and delete it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, get_args

import click

from fumehood.orchestrator.api.events import EndStatus
from fumehood.orchestrator.api.replies import RunInfo
from fumehood.orchestrator.api.requests import RemovalFilter
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import run_tree, terminal
from fumehood.sandbox.config.values import duration, show_size
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import InvalidInput

if TYPE_CHECKING:
    from fumehood.orchestrator.client.client import SandboxRow

COMMANDS: list[click.Command] = []


@command(COMMANDS)
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(0),
    default=50,
    help="The newest N runs; 0 for all. Default: 50.",
)
@click.option("-s", "--sandboxes", is_flag=True, help="List named sandboxes in place of runs.")
def ps(limit: int, sandboxes: bool) -> None:
    """List runs, or named sandboxes.

    STORED counts what several of them share for each. BY appears if several users made them.
    """
    if sandboxes:
        boxes = connect().sandboxes()
        terminal.print_result(boxes, _sandbox_table(boxes))
    else:
        runs = connect().runs(limit)
        terminal.print_result(runs, _run_table(runs))


def _sandbox_table(boxes: list[SandboxRow]) -> str:
    """Return the table of `ps -s`."""
    header = ["SANDBOX", "BY", "WORKER", "CHECKPOINT", "STORED", "USED", "POLICY"]
    rows = [
        [
            box["name"],
            box["creator"] or "-",
            box["worker"] or "parked",
            box["checkpoint"],
            show_size(box["bytes"]),
            terminal.age(box["used"]),
            Policy.parse(box["policy"]).describe(),
        ]
        for box in boxes
    ]
    return _table_without_sole_creator(header, rows, width=400)


def _run_table(runs: list[RunInfo]) -> str:
    """Return the table of `ps`, with each child below its parent."""
    header = ["RUN", "BY", "STATUS", "STARTED", "TURNS", "COST", "STORED", "TASK"]
    rows = []
    for depth, run in run_tree.with_depths(runs):
        branch = f"{'·' * (depth - 1)}└ " if depth else ""
        has_cost = run["turns"] and run["cost"] is not None
        rows.append(
            [
                branch + run["id"],
                run["creator"] or "-",
                run["status"],
                terminal.age(run["created"]),
                run["turns"],
                terminal.dollars(run["cost"]) if has_cost else "-",
                show_size(run["bytes"]),
                run["task"],
            ]
        )
    return _table_without_sole_creator(header, rows, width=70)


def _table_without_sole_creator(
    header: list[str], rows: Sequence[Sequence[object]], width: int
) -> str:
    """Return a table, without its second column, BY, unless that names several users."""
    creators = {row[1] for row in rows} - {"-"}
    if len(creators) > 1:
        return terminal.table(header, rows, width)
    return terminal.table([header[0], *header[2:]], ([row[0], *row[2:]] for row in rows), width)


@command(COMMANDS)
@click.argument("names", metavar="[ID]...", nargs=-1)
@click.option(
    "--older-than",
    metavar="AGE",
    help="Runs that ended and were last used so long ago, such as 7d.",
)
@click.option(
    "--status",
    multiple=True,
    type=click.Choice([*get_args(EndStatus), "crashed"], case_sensitive=False),
    help="Runs with this status. Repeatable.",
)
@click.option(
    "-s", "--sandboxes", is_flag=True, help="Apply --older-than to named sandboxes instead."
)
@click.option("--all-users", is_flag=True, help="Let a filter match what other people made.")
@click.option("--dry-run", is_flag=True, help="Only list what would go.")
def rm(
    names: tuple[str, ...],
    older_than: str | None,
    status: tuple[str, ...],
    sandboxes: bool,
    all_users: bool,
    dry_run: bool,
) -> None:
    """Delete runs or named sandboxes, with their files.

    Name them, or choose your own with filters, which never match what is in use.
    """
    has_filter = older_than is not None or bool(status)
    if bool(names) == has_filter:
        raise InvalidInput("name what to delete, or give --older-than or --status, but not both")
    if sandboxes and status:
        raise InvalidInput("a sandbox has no status; use --older-than")
    if names:
        removed = connect().remove(names, dry_run)
    else:
        fields = {
            "of": "sandboxes" if sandboxes else "runs",
            "older_than": None if older_than is None else duration(older_than, "--older-than"),
            "statuses": status,
            "all_users": all_users,
            "dry_run": dry_run,
        }
        removed, in_use = connect().remove_unused(RemovalFilter.parse(fields))
        for name in in_use:
            terminal.note(f"{name} is in use, so it stays")
    if not removed:
        terminal.note("nothing matches")
    terminal.print_result({"would_remove" if dry_run else "removed": removed}, "\n".join(removed))
