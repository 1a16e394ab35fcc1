"""Commands that bring files out of a sandbox, or into a named one."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import terminal
from fumehood.tools.result import Failure, InvalidInput, Json

if TYPE_CHECKING:
    from fumehood.orchestrator.client.sandbox import Sandbox

COMMANDS: list[click.Command] = []
id_argument = click.argument("name", metavar="ID")
accept_option = click.option(
    "--accept",
    multiple=True,
    metavar="PATH",
    help="Write this file or folder, though tools run it by themselves. Repeatable.",
)


def _tell(notes: list[str]) -> None:
    for note in notes[:20]:
        terminal.note(note)
    if len(notes) > 20:
        terminal.note(f"and {len(notes) - 20:,} more were left out")


def export(
    box: Sandbox, target: Path | str, path: str = ".", accept: tuple[str, ...] = ()
) -> list[str]:
    _tell(notes := box.export(target, path, accept=accept))
    terminal.note(f"exported to {target}")
    return notes


def show_diff(box: Sandbox, stat: bool = False, unapplied: bool = False) -> bool:
    """Returns whether there is any change."""
    with box.changes(unapplied=unapplied) as changes:
        _tell(changes.left_out)
        patch = changes.patch(stat)
    if terminal.as_json:
        terminal.result({"files": changes.summary(), "patch": os.fsdecode(patch)}, "")
    elif not sys.stdout.isatty():
        sys.stdout.buffer.write(patch)
    elif patch:
        lines = patch.decode(errors="replace").removesuffix("\n").split("\n")
        terminal.say("\n".join(map(terminal.diff_line, lines)), err=False)
    return bool(patch)


def _listing(files: list[Json], last: str, otherwise: str) -> str:
    lines = [f"{file['status']:8} {file['path']}" for file in files]
    return "\n".join([*lines, last]) if files else otherwise


def make_changes(
    box: Sandbox,
    to: Path | None = None,
    branch: str | None = None,
    accept: tuple[str, ...] = (),
    squash: bool = False,
) -> None:
    with box.changes() as changes:
        _tell(changes.left_out)
        files = changes.apply(to, branch, accept=accept, squash=squash)
    where = f"the branch {branch}" if branch else to or changes.folder
    text = _listing(files, f"applied to {where}", "nothing changed")
    terminal.result({"files": files, "branch": branch}, text)


def bring_edits(box: Sandbox, markers: bool = False) -> None:
    files = box.sync(markers=markers)
    terminal.result({"files": files}, _listing(files, f"synced into {box.name}", "nothing changed"))


@command(COMMANDS)
@id_argument
@click.option("--stat", is_flag=True, help="Only the files, with counts of lines.")
@click.option("--unapplied", is_flag=True, help="Only what your folder has not been given yet.")
def diff(name: str, stat: bool, unapplied: bool) -> None:
    """Show what the sandbox has changed, as a patch."""
    show_diff(connect().find_sandbox(name), stat, unapplied)


@command(COMMANDS)
@id_argument
@click.option(
    "--branch", metavar="NAME", help="Commit to a branch, and leave the working files alone."
)
@click.option("--squash", is_flag=True, help="With --branch: one commit, not the agent's own.")
@click.option(
    "--to",
    type=click.Path(file_okay=False, path_type=Path),
    help="Default: the folder that went in.",
)
@accept_option
def apply(name: str, **how: Any) -> None:
    """Merge those changes into your folder: all of them, or none."""
    make_changes(connect().find_sandbox(name), **how)


@command(COMMANDS)
@id_argument
@click.option("--markers", is_flag=True, help="Put conflicts into the files, for the agent.")
def sync(name: str, markers: bool) -> None:
    """Bring your later edits in, and keep the agent's."""
    bring_edits(connect().find_sandbox(name), markers)


@command(COMMANDS)
@click.argument("source")
@click.argument("target")
@accept_option
def cp(source: str, target: str, accept: tuple[str, ...]) -> None:
    """Copy a file or a folder out: cp ID:PATH TARGET.

    The other way, cp FILE NAME:PATH, puts one file into a named sandbox.
    """
    client = connect()
    if ":" in source and not Path(source).exists():
        name, _, path = source.partition(":")
        notes = export(client.find_sandbox(name), target, path or ".", accept)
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
