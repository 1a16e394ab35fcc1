"""Commands that show what is kept, and delete it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, get_args

import click

from fumehood.orchestrator.api.events import EndStatus
from fumehood.orchestrator.api.replies import STATUSES, RunInfo
from fumehood.orchestrator.api.requests import RemovalFilter
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.drawing import amounts, run_tree
from fumehood.sandbox.config.values import duration, show_duration, show_size
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import InvalidInput
from fumehood.tools.text import one_line

if TYPE_CHECKING:
    from fumehood.orchestrator.client.client import SandboxRow

COMMANDS: list[click.Command] = []
_DEFAULT_RUNS = 50
_LABELS_WIDTH = 60
_label_filter = click.option(
    "--label",
    "labels",
    multiple=True,
    metavar="NAME[=VALUE]",
    help="Only what has this label. Repeatable.",
)


@command(COMMANDS)
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(0),
    help="List only N; 0 for all. Default: 50 runs, or all sandboxes.",
)
@click.option("--after", metavar="ID", help="Go on from the last one of an earlier list.")
@_label_filter
@click.option(
    "--status",
    multiple=True,
    type=click.Choice(STATUSES, case_sensitive=False),
    help="Only runs with this status. Repeatable.",
)
@click.option("-s", "--sandboxes", is_flag=True, help="List named sandboxes in place of runs.")
def ps(
    limit: int | None,
    after: str | None,
    labels: tuple[str, ...],
    status: tuple[str, ...],
    sandboxes: bool,
) -> None:
    """List runs, or named sandboxes.

    STORED counts what several of them share for each. BY appears if several users made them, and
    FORK OF, LABELS or TTL if any has one.
    """
    if sandboxes and status:
        raise InvalidInput("a sandbox has no status; use --label")
    if limit is None and not sandboxes:
        limit = _DEFAULT_RUNS
    # One more row than is shown tells whether there is a next page.
    asked = limit + 1 if limit else None
    if sandboxes:
        boxes = connect().sandboxes(asked, labels=labels, after=after)
        names = [box["name"] for box in boxes]
        terminal.print_result(boxes[: limit or None], _sandbox_table(boxes[: limit or None]))
    else:
        runs = connect().runs(asked, labels=labels, status=status, after=after)
        names = [run["id"] for run in runs]
        terminal.print_result(runs[: limit or None], _run_table(runs[: limit or None]))
    if len(names) == asked:
        terminal.note(f"there are more; add --after {names[-2]}")


def _show_labels(labels: dict[str, str]) -> str:
    """Return labels as one cell of a table."""
    pairs = (f"{name}={text}" if text else name for name, text in labels.items())
    return one_line(",".join(pairs), _LABELS_WIDTH) or "-"


def _show_ttl(seconds: float | None) -> str:
    """Return a time to live as one cell of a table."""
    return show_duration(seconds) if seconds else "-"


def _sandbox_table(boxes: list[SandboxRow]) -> str:
    """Return the table of `ps -s`."""
    header = ["SANDBOX", "BY", "WORKER", "CHECKPOINT", "STORED", "USED", "TTL", "LABELS", "POLICY"]
    rows = [
        [
            box["name"],
            box["creator"] or "-",
            box["worker"] or "parked",
            box["checkpoint"],
            show_size(box["bytes"]),
            amounts.age(box["used"]),
            _show_ttl(box["ttl"]),
            _show_labels(box["labels"]),
            Policy.parse(box["policy"]).describe(),
        ]
        for box in boxes
    ]
    return _table_of_telling_columns(header, rows, width=400)


def _run_table(runs: list[RunInfo]) -> str:
    """Return the table of `ps`, with each child below its parent."""
    header = ["RUN", "BY", "STATUS", "STARTED", "TURNS", "COST", "STORED"]
    header += ["FORK OF", "TTL", "LABELS", "TASK"]
    rows = []
    for depth, run in run_tree.with_depths(runs):
        branch = f"{'·' * (depth - 1)}└ " if depth else ""
        has_cost = run["turns"] and run["cost"] is not None
        rows.append(
            [
                branch + run["id"],
                run["creator"] or "-",
                run["status"],
                amounts.age(run["created"]),
                run["turns"],
                amounts.dollars(run["cost"]) if has_cost else "-",
                show_size(run["bytes"]),
                run["forked_from"] or "-",
                _show_ttl(run["ttl"]),
                _show_labels(run["labels"]),
                run["task"],
            ]
        )
    return _table_of_telling_columns(header, rows, width=70)


def _table_of_telling_columns(
    header: list[str], rows: Sequence[Sequence[object]], width: int
) -> str:
    """Return a table, without BY unless that names several users, or an empty optional column."""
    fewest_values = {"BY": 2, "FORK OF": 1, "LABELS": 1, "TTL": 1}
    kept = [
        column
        for column, title in enumerate(header)
        if len({row[column] for row in rows} - {"-"}) >= fewest_values.get(title, 0)
    ]
    kept_rows = ([row[column] for column in kept] for row in rows)
    return terminal.table([header[column] for column in kept], kept_rows, width)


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
@_label_filter
@click.option("-s", "--sandboxes", is_flag=True, help="Filter named sandboxes in place of runs.")
@click.option("--all-users", is_flag=True, help="Let a filter match what other people made.")
@click.option("--dry-run", is_flag=True, help="Only list what would go.")
def rm(
    names: tuple[str, ...],
    older_than: str | None,
    status: tuple[str, ...],
    labels: tuple[str, ...],
    sandboxes: bool,
    all_users: bool,
    dry_run: bool,
) -> None:
    """Delete runs or named sandboxes, with their files.

    Name them, or choose your own with filters, which never match what is in use.
    """
    has_filter = older_than is not None or bool(status or labels)
    if bool(names) == has_filter:
        raise InvalidInput(
            "name what to delete, or give --older-than, --status or --label, but not both"
        )
    if sandboxes and status:
        raise InvalidInput("a sandbox has no status; use --older-than or --label")
    if names:
        removed = connect().remove(names, dry_run)
    else:
        fields = {
            "of": "sandboxes" if sandboxes else "runs",
            "older_than": None if older_than is None else duration(older_than, "--older-than"),
            "statuses": status,
            "labels": labels,
            "all_users": all_users,
            "dry_run": dry_run,
        }
        outcome = connect().remove_unused(RemovalFilter.parse(fields))
        removed = outcome.names
        for name in outcome.in_use:
            terminal.note(f"{name} is in use, so it stays")
    if not removed:
        terminal.note("nothing matches")
    terminal.print_result({"would_remove" if dry_run else "removed": removed}, "\n".join(removed))
