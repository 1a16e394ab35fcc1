"""Commands that look back: fork, rewind, report and memory."""

from pathlib import Path
from typing import Any

import click

from fumehood.orchestrator.cli import common
from fumehood.orchestrator.cli.commands.run_commands import budgets, run_argument, see_through
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import terminal
from fumehood.tools.result import Failure, InvalidInput

COMMANDS: list[click.Command] = []


@command(COMMANDS)
@run_argument
@click.argument("text", required=False)
@click.option("--at", type=click.IntRange(0), metavar="TURN", help="Default: the last.")
@budgets
@common.detach
@common.out
def fork(
    name: str, text: str | None, at: int | None, detach: bool, out: Path | None, **changes: Any
) -> int:
    """Start a new run from a turn's conversation and files."""
    return see_through(
        connect().find_run(name).fork(at, text, detach=detach, **changes), detach, out
    )


@command(COMMANDS)
@click.argument("name")
@click.argument("checkpoint", type=click.IntRange(0), required=False)
def rewind(name: str, checkpoint: int | None) -> None:
    """Take a named sandbox back to a checkpoint, or list them."""
    client = connect()
    box = client.find_sandbox(name)
    if checkpoint is None:
        head, points = client.backend.sandboxes.get(box.name).head, box.checkpoints()
        listed = [
            {"checkpoint": p.number, "current": p.number == head, "at": p.at, "after": p.label}
            for p in points
        ]
        rows = [
            (f"{p.number}{' *' * (p.number == head)}", terminal.age(p.at), p.label) for p in points
        ]
        terminal.result(listed, terminal.table(("CHECKPOINT", "TAKEN", "AFTER"), rows))
    elif client.backend.runs.info(box.name):
        raise InvalidInput(f"{box.name} is a run, whose model would not know; use `fumehood fork`")
    else:
        box.rewind(checkpoint)
        terminal.result(
            {"sandbox": box.name, "checkpoint": checkpoint},
            f"{box.name} is at checkpoint {checkpoint}",
        )


@command(COMMANDS)
@run_argument
@click.option(
    "-o",
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Default: fumehood-RUN.html.",
)
def report(name: str, out: Path | None) -> None:
    """Write a run as one self-contained HTML page."""
    from fumehood.orchestrator.cli.render.report import render

    run = connect().find_run(name)
    out = out or Path(f"fumehood-{run.id}.html")
    try:
        out.write_text(render(run), "utf-8")
    except OSError as error:
        raise Failure(f"Cannot write {out}: {error.strerror}.", "tool_failed") from None
    terminal.result({"path": str(out)}, str(out))


@command(COMMANDS)
@click.argument("name", required=False)
@click.option("--clear", is_flag=True, help="Forget all that NAME holds.")
def memory(name: str | None, clear: bool) -> None:
    """List the names given to --remember, or show or clear one."""
    memories = connect().backend.memories
    if name is None:
        if clear:
            raise InvalidInput("name the memory to clear")
        terminal.result(names := memories.names(), "\n".join(names))
    elif clear:
        memories.clear(name)
        terminal.result({"cleared": name}, f"cleared {name}")
    else:
        entries = memories.notes(name)
        terminal.result(
            entries,
            "\n".join(f"{e['date']} {e['run']} {e['task']}\n  {e['summary']}" for e in entries),
        )
