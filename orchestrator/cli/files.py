"""Commands that bring files out of a sandbox, or into a named one."""

import os
import sys
from pathlib import Path

import click

from fumehood.orchestrator.cli import terminal
from fumehood.orchestrator.cli.options import command, connect
from fumehood.orchestrator.client.sandbox import Sandbox
from fumehood.tools.result import Failure, InvalidInput

COMMANDS: list[click.Command] = []
id_argument = click.argument("name", metavar="ID")


def _tell(notes: list[str]) -> None:
    for note in notes[:20]:
        terminal.note(note)
    if len(notes) > 20:
        terminal.note(f"and {len(notes) - 20:,} more were left out")


def export(box: Sandbox, target: Path | str, path: str = ".") -> list[str]:
    _tell(notes := box.export(target, path))
    terminal.note(f"exported to {target}")
    return notes


@command(COMMANDS)
@id_argument
@click.option("--stat", is_flag=True, help="Only the files, with counts of lines.")
def diff(name: str, stat: bool) -> None:
    """Show what changed since the input went in, as a patch."""
    with connect().find_sandbox(name).changes() as changes:
        _tell(changes.left_out)
        patch = changes.patch(stat)
    if terminal.as_json or sys.stdout.isatty():
        terminal.result(
            {"files": changes.summary(), "patch": os.fsdecode(patch)},
            patch.decode(errors="replace"),
        )
    else:
        sys.stdout.buffer.write(patch)


@command(COMMANDS)
@id_argument
@click.option(
    "--branch", metavar="NAME", help="Commit to a new branch, and leave the working files alone."
)
@click.option(
    "--to",
    type=click.Path(file_okay=False, path_type=Path),
    help="Default: the folder that went in.",
)
def apply(name: str, branch: str | None, to: Path | None) -> None:
    """Make those changes in your folder: all of them, or none."""
    with connect().find_sandbox(name).changes() as changes:
        _tell(changes.left_out)
        if changes.summary():
            changes.apply(to, branch)
    files = changes.summary()
    where = f"the branch {branch}" if branch else to or changes.folder
    lines = [f"{file['status']:8} {file['path']}" for file in files]
    terminal.result(
        {"files": files, "branch": branch},
        "\n".join([*lines, f"applied to {where}"]) if files else "nothing changed",
    )


@command(COMMANDS)
@click.argument("source")
@click.argument("target")
def cp(source: str, target: str) -> None:
    """Copy a file or a folder out: cp ID:PATH TARGET.

    The other way, cp FILE NAME:PATH, puts one file into a named sandbox.
    """
    client = connect()
    if ":" in source and not Path(source).exists():
        name, _, path = source.partition(":")
        notes = export(client.find_sandbox(name), target, path or ".")
        terminal.result({"path": target, "left_out": notes}, "")
    elif ":" in target:
        name, _, path = target.partition(":")
        path += Path(source).name if not path or path.endswith("/") else ""
        try:
            with open(source, "rb") as file:
                box = client.find_sandbox(name)
                box.write_bytes(path, file if file.seekable() else file.read())
            if Path(source).stat().st_mode & 0o100:
                box.exec(["chmod", "+x", "--", path])
        except OSError as error:
            raise Failure(f"Cannot copy {source}: {error.strerror}.", "tool_failed") from None
        terminal.result({"path": path}, "")
    else:
        raise InvalidInput("write one side as ID:PATH, such as `fumehood cp last:report.md .`")
