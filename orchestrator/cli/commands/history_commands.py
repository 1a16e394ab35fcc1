"""Commands that look back: fork, rewind, report and memory."""

from pathlib import Path
from typing import Any

import click

from fumehood.orchestrator.cli import common
from fumehood.orchestrator.cli.commands.run_commands import run_argument, terminal_for, watch_to_end
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.client.keyword_options import ForkOptions
from fumehood.orchestrator.drawing import amounts
from fumehood.tools.result import Failure, InvalidInput

COMMANDS: list[click.Command] = []


@command(COMMANDS)
@run_argument
@click.argument("text", required=False)
@click.option("--at", type=click.IntRange(0), metavar="TURN", help="Default: the last.")
@common.flags(ForkOptions)
@common.detach_flag
@common.out_flag
def fork(
    name: str, text: str | None, at: int | None, detach: bool, out: Path | None, **changes: Any
) -> int:
    """Start a new run from a turn's conversation and files."""
    run = connect().find_run(name)
    forked = run.fork(at, text, detach=detach, terminal=terminal_for(run, detach), **changes)
    return watch_to_end(forked, detach, out)


@command(COMMANDS)
@click.argument("name")
@click.argument("checkpoint", type=click.IntRange(0), required=False)
def rewind(name: str, checkpoint: int | None) -> None:
    """Take a named sandbox back to a checkpoint, or list them."""
    box = connect().find_sandbox(name)
    if checkpoint is not None:
        box.rewind(checkpoint)
        result = {"sandbox": box.name, "checkpoint": checkpoint}
        terminal.print_result(result, f"{box.name} is at checkpoint {checkpoint}")
        return
    current = box.info().checkpoint
    listed = []
    rows = []
    for point in box.checkpoints():
        is_current = point.number == current
        listed.append(
            {
                "checkpoint": point.number,
                "current": is_current,
                "at": point.at,
                "after": point.label,
            }
        )
        number = f"{point.number} *" if is_current else point.number
        rows.append((number, amounts.age(point.at), point.label))
    terminal.print_result(listed, terminal.table(("CHECKPOINT", "TAKEN", "AFTER"), rows))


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
    terminal.print_result({"path": str(out)}, str(out))


@command(COMMANDS)
@click.argument("name", required=False)
@click.option("--clear", is_flag=True, help="Forget all that NAME holds.")
def memory(name: str | None, clear: bool) -> None:
    """List the names given to --remember, or show or clear one."""
    if name is None and clear:
        raise InvalidInput("name the memory to clear")
    client = connect()
    if name is None:
        names = client.memory_names()
        terminal.print_result(names, "\n".join(names))
    elif clear:
        client.clear_memory(name)
        terminal.print_result({"cleared": name}, f"cleared {name}")
    else:
        notes = client.memory_notes(name)
        lines = (
            f"{note['date']} {note['run']} {note['task']}\n  {note['summary']}" for note in notes
        )
        terminal.print_result(notes, "\n".join(lines))
