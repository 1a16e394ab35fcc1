"""Commands that show what is kept, and delete it."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING, Any, get_args

import click

from fumehood.orchestrator.api.events import EndStatus
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.model.prices import dollars
from fumehood.sandbox.config.options import duration, show_size
from fumehood.sandbox.contract import policy
from fumehood.tools.result import Failure, InvalidInput

if TYPE_CHECKING:
    from fumehood.orchestrator.client.client import Client

COMMANDS: list[click.Command] = []
_ENDED = get_args(EndStatus)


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

    STORED counts what several of them share for each.
    """
    client = connect()
    if sandboxes:
        boxes = client.sandboxes()
        rows: Any = [
            (
                b["name"],
                b["worker"] or "parked",
                b["checkpoint"],
                show_size(b["bytes"]),
                terminal.age(b["used"]),
                policy.described(b["policy"]),
            )
            for b in boxes
        ]
        terminal.result(
            boxes,
            terminal.table(
                ("SANDBOX", "WORKER", "CHECKPOINT", "STORED", "USED", "POLICY"), rows, 400
            ),
        )
        return
    from fumehood.orchestrator.agents import team

    runs = client.runs(limit)
    rows = [
        (
            f"{'·' * (depth - 1)}└ " * bool(depth) + r["id"],
            r["status"],
            terminal.age(r["created"]),
            r["turns"],
            dollars(r["cost"]) if r["turns"] and r["cost"] is not None else "-",
            show_size(r["bytes"]),
            r["task"],
        )
        for depth, r in team.tree(runs)
    ]
    terminal.result(
        runs, terminal.table(("RUN", "STATUS", "STARTED", "TURNS", "COST", "STORED", "TASK"), rows)
    )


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
    type=click.Choice([*_ENDED, "crashed"], case_sensitive=False),
    help="Runs with this status. Repeatable.",
)
@click.option(
    "-s", "--sandboxes", is_flag=True, help="Apply --older-than to named sandboxes instead."
)
@click.option("--dry-run", is_flag=True, help="Only list what would go.")
def rm(
    names: tuple[str, ...],
    older_than: str | None,
    status: tuple[str, ...],
    sandboxes: bool,
    dry_run: bool,
) -> None:
    """Delete runs or named sandboxes, with their files.

    Name them, or choose them with filters, which never match what is at work.
    """
    if bool(names) == bool(older_than is not None or status):
        raise InvalidInput("name what to delete, or give --older-than or --status, but not both")
    if sandboxes and status:
        raise InvalidInput("a sandbox has no status; use --older-than")
    before = time.time() - duration(older_than, "--older-than") if older_than is not None else None
    client = connect()
    found = list(dict.fromkeys(map(client.resolve, names))) or _matching(
        client, before, status, sandboxes
    )
    for name in () if dry_run else found:
        if client.backend.runs.info(name):
            client.find_run(name).remove()
        else:
            client.backend.sandboxes.remove(name)
    if not found:
        terminal.note("nothing matches")
    elif not dry_run:
        with contextlib.suppress(Failure):  # a worker deletes the files, whenever one next runs
            client.backend.need_worker()
    terminal.result({"would_remove" if dry_run else "removed": found}, "\n".join(found))


def _matching(
    client: Client, before: float | None, status: tuple[str, ...], sandboxes: bool
) -> list[str]:
    if sandboxes:
        used = {box["name"]: box["used"] for box in client.sandboxes() if not box["worker"]}
    else:
        used = {
            run["id"]: run["used"] for run in client.runs() if run["status"] in (status or _ENDED)
        }
    return [name for name, at in used.items() if before is None or at < before]
