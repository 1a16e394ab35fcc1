"""Commands that step into a live sandbox: attach, shell and forward."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from fumehood.orchestrator.agents.toolbox import MAX_INPUT
from fumehood.orchestrator.api.requests import TerminalSize
from fumehood.orchestrator.cli.commands.file_commands import id_argument
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import raw_terminal, terminal
from fumehood.sandbox.config import userfiles
from fumehood.tools.result import NO_OUTPUT, InvalidInput

if TYPE_CHECKING:
    from fumehood.orchestrator.client.sandbox import Sandbox

COMMANDS: list[click.Command] = []
_KILLED_EXIT_CODE = 128 + signal.SIGKILL
_SCRIPT_TIMEOUT_SECONDS = 3600


def _run_in_terminal(
    box: Sandbox, argv: Sequence[str], user: str | None, size: TerminalSize
) -> int:
    """Join this terminal to a program's, or to a shell's, and return the program's exit code."""
    with box.spawn(argv or None, pty=(size.rows, size.columns), user=user) as process:
        raw_terminal.join(process)
        code = process.wait()
    if code == _KILLED_EXIT_CODE:
        terminal.note("\nthe terminal was ended")
    return code


@command(COMMANDS, context_settings={"allow_interspersed_args": False})
@click.option("-u", "--user", metavar="NAME", help="In a sandbox with --root. Default: root.")
@id_argument
@click.argument("argv", metavar="[COMMAND...]", nargs=-1)
def attach(name: str, argv: tuple[str, ...], user: str | None) -> int:
    """Get a terminal in the live sandbox, beside the agent.

    The shell starts in the agent's folder, with its exports. What you do is checkpointed. Leave
    with exit, or with Ctrl-] if a program hangs.
    """
    size = raw_terminal.size()
    if not size:
        raise InvalidInput("attach needs a terminal; in a script, use `fumehood exec -s NAME`")
    box = connect().find_sandbox(name)
    terminal.note(f"attached to {box.name}; what you do is kept. Leave with exit or Ctrl-].")
    if argv[:1] == ("--",):
        argv = argv[1:]
    return _run_in_terminal(box, argv, user, size)


@command(COMMANDS)
@id_argument
@click.option(
    "--at", type=click.IntRange(0), metavar="TURN", help="A run's turn, or a sandbox's checkpoint."
)
def shell(name: str, at: int | None) -> int:
    """Get a terminal in a copy of a sandbox, which is then thrown away.

    Without a terminal, stdin is run there as a script.
    """
    client = connect()
    box = client.find_sandbox(name)
    run = client.run_by_id(box.name)
    if run and at is not None:
        at = run.details(turn=at).checkpoint
    with box.fork(at) as copy:
        if size := raw_terminal.size():
            terminal.note("This is a copy, and nothing here is kept. Leave with exit or Ctrl-].")
            return _run_in_terminal(copy, (), None, size)
        script = userfiles.read_stdin(MAX_INPUT, "the script").decode("utf-8-sig", "replace")
        if not script.strip():
            return 0
        result = copy.call("bash", {"command": script}, _SCRIPT_TIMEOUT_SECONDS)
    terminal.print_result(result.to_json(), result.text.removeprefix(NO_OUTPUT).strip("\n"))
    return int(result.data["exit_code"]) if result.data else terminal.exit_code(result.error)


@command(COMMANDS)
@id_argument
@click.argument("ports", metavar="[LOCAL:]PORT...", nargs=-1, required=True)
def forward(name: str, ports: tuple[str, ...]) -> None:
    """Show a sandbox's server on this machine's loopback, until Ctrl-C.

    LOCAL is PORT if that is free, and with 0 it is any.
    """
    box = connect().find_sandbox(name)
    with contextlib.ExitStack() as forwards:
        for pair in ports:
            local, _, port = pair.rpartition(":")
            if not port.isdecimal() or not (local or "0").isdecimal():
                raise InvalidInput(
                    f"write a port as PORT or LOCAL:PORT, such as 8080:80, not {pair!r}"
                )
            opened = forwards.enter_context(box.forward(int(port), int(local) if local else None))
            shown = {"url": opened.url, "local": opened.port, "port": int(port)}
            terminal.print_result(shown, f"{opened.url} is port {port} of {box.name}")
        signal.pause()
