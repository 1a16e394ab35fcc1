"""Commands that bring files out of a sandbox, or into a named one."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from stat import S_IXUSR
from typing import TYPE_CHECKING, Any

import click

from fumehood.orchestrator.api.replies import FileChange
from fumehood.orchestrator.cli import json_flag
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import terminal
from fumehood.tools.result import Failure, InvalidInput

if TYPE_CHECKING:
    from fumehood.orchestrator.api.replies import Undone
    from fumehood.orchestrator.client.sandbox import Sandbox

COMMANDS: list[click.Command] = []
_MAX_NOTES = 20
id_argument = click.argument("name", metavar="ID")
accept_option = click.option(
    "--accept",
    multiple=True,
    metavar="PATH",
    help="Write this path, though tools run it by themselves, or though that takes back your "
    "own work. Repeatable.",
)


def _print_left_out(notes: list[str]) -> None:
    """Print the first notes on paths that were left out, and count the rest."""
    for note in notes[:_MAX_NOTES]:
        terminal.note(note)
    if len(notes) > _MAX_NOTES:
        terminal.note(f"and {len(notes) - _MAX_NOTES:,} more were left out")


def export(
    box: Sandbox, target: Path | str, path: str = ".", accept: tuple[str, ...] = ()
) -> list[str]:
    """Copy a sandbox's path to `target`, and say so. Return the notes on what was left out."""
    notes = box.export(target, path, accept=accept)
    _print_left_out(notes)
    terminal.note(f"exported to {target}")
    return notes


def show_diff(box: Sandbox, stat: bool = False, unapplied: bool = False) -> bool:
    """Print a sandbox's changes as a patch, and return whether there are any."""
    with box.changes(unapplied=unapplied) as changes:
        _print_left_out(changes.left_out)
        patch = changes.patch(stat)
    if json_flag.is_set:
        terminal.print_result({"files": changes.summary(), "patch": os.fsdecode(patch)}, "")
    elif not sys.stdout.isatty():
        sys.stdout.buffer.write(patch)
    elif patch:
        lines = patch.decode(errors="replace").removesuffix("\n").split("\n")
        terminal.say("\n".join(map(terminal.diff_line, lines)), err=False)
    return bool(patch)


def _listing(files: list[FileChange], last: str) -> str:
    """Return a line for each file and then the line `last`, or else say that nothing changed."""
    lines = [f"{file['status']:8} {file['path']}" for file in files]
    return "\n".join([*lines, last]) if files else "nothing changed"


def apply_changes(
    box: Sandbox,
    to: Path | None = None,
    branch: str | None = None,
    accept: tuple[str, ...] = (),
    squash: bool = False,
    again: bool = False,
    undo: bool = False,
) -> None:
    """Apply a sandbox's changes to a folder or a branch, or `undo` that. Print the files."""
    if undo:
        _refuse_with_undo(branch, squash, again)
        _print_undone(box.undo_apply(to, accept=accept))
        return
    with box.changes() as changes:
        _print_left_out(changes.left_out)
        files = changes.apply(to, branch, accept=accept, squash=squash, again=again)
    where = f"the branch {branch}" if branch else to or changes.folder
    text = _listing(files, f"applied to {where}")
    if changes.lacking and not files:
        text = "nothing new to apply"
    terminal.print_result({"files": files, "branch": branch, "lacking": changes.lacking}, text)


def _refuse_with_undo(branch: str | None, squash: bool, again: bool) -> None:
    """Raise `InvalidInput` if `--undo` comes with a flag that says how to apply."""
    if branch or squash or again:
        raise InvalidInput("--undo takes back the last apply, so give it only --to or --accept")


def _print_undone(undone: Undone) -> None:
    """Print what taking back an apply has changed."""
    where = f"the branch {undone.branch}" if undone.branch else undone.folder
    last = f"took back the apply of {undone.sandbox} to {where}"
    terminal.print_result(undone._asdict(), _listing(undone.files, last) if undone.files else last)


def sync_edits(box: Sandbox, **how: bool) -> None:
    """Bring the user's later edits into a sandbox, and print the files."""
    files = box.sync(**how)
    terminal.print_result({"files": files}, _listing(files, f"synced into {box.name}"))


@command(COMMANDS)
@id_argument
@click.option("--stat", is_flag=True, help="Only the files, with counts of lines.")
@click.option("--unapplied", is_flag=True, help="Only what your folder has not been given yet.")
def diff(name: str, stat: bool, unapplied: bool) -> None:
    """Show what the sandbox has changed, as a patch."""
    show_diff(connect().find_sandbox(name), stat, unapplied)


@command(COMMANDS)
@click.argument("name", metavar="ID", required=False)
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
@click.option("--again", is_flag=True, help="Also the applied work that your folder has lost.")
@click.option(
    "--undo", is_flag=True, help="Take back the last apply. Without an ID, that of this folder."
)
def apply(name: str | None, **how: Any) -> None:
    """Merge those changes into your folder: all of them, or none."""
    if name:
        apply_changes(connect().find_sandbox(name), **how)
    elif how["undo"]:
        _refuse_with_undo(how["branch"], how["squash"], how["again"])
        _print_undone(connect().undo_apply(how["to"] or ".", accept=how["accept"]))
    else:
        raise click.UsageError("Missing argument 'ID'.")


@command(COMMANDS)
@id_argument
@click.option("--markers", is_flag=True, help="Put conflicts into the files, for the agent.")
@click.option("--drop", is_flag=True, help="Drop the applied work that your folder has lost.")
@click.option("--redo-setup", is_flag=True, help="Renew a stale set-up, and keep the agent's work.")
def sync(name: str, **how: bool) -> None:
    """Bring your later edits and commits in, and keep the agent's."""
    sync_edits(connect().find_sandbox(name), **how)


@command(COMMANDS)
@click.argument("source", required=False)
@click.argument("target", required=False)
@accept_option
@click.option(
    "--undo",
    is_flag=True,
    help="cp --undo [PATH] brings back all that one cp or --out replaced: the last one that "
    "replaced that file, or any file in that folder.",
)
def cp(source: str | None, target: str | None, accept: tuple[str, ...], undo: bool) -> None:
    """Copy a file or a folder out: cp ID:PATH TARGET.

    What a folder holds goes straight into TARGET, so cp ID:docs docs gives you the folder docs.
    The other way, cp FILE NAME:PATH, puts one file into a named sandbox.
    """
    if undo:
        if target:
            raise click.UsageError("--undo takes one path: the folder or file that was copied to.")
        undone = connect().undo_export(source or ".", accept=accept)
        listing = _listing(undone.files, f"took back the copy to {undone.folder}")
        terminal.print_result(undone._asdict(), listing)
        return
    if source is None or target is None:
        raise click.UsageError(f"Missing argument '{'TARGET' if source else 'SOURCE'}'.")
    client = connect()
    if ":" in source and not Path(source).exists():
        name, _, path = source.partition(":")
        notes = export(client.find_sandbox(name), target, path or ".", accept)
        terminal.print_result({"path": target, "left_out": notes}, "")
    elif ":" in target:
        name, _, path = target.partition(":")
        if not path or path.endswith("/"):
            path += Path(source).name
        _copy_file_in(source, client.find_sandbox(name), path)
        terminal.print_result({"path": path}, "")
    else:
        raise InvalidInput("write one side as ID:PATH, such as `fumehood cp last:report.md .`")


def _copy_file_in(source: str, box: Sandbox, path: str) -> None:
    """Write a file of the user's to a path in a sandbox. An executable one stays executable."""
    try:
        with open(source, "rb") as file:
            box.write_bytes(path, file if file.seekable() else file.read())
        if Path(source).stat().st_mode & S_IXUSR:
            box.exec(["chmod", "+x", "--", path])
    except OSError as error:
        raise Failure(f"Cannot copy {source}: {error.strerror}.", "tool_failed") from None
