"""Commands that step into a live sandbox: attach, shell and forward."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import sys
import termios
import threading
import tty
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from fumehood.orchestrator.cli.commands.file_commands import id_argument
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.cli.render.sequences import Filter
from fumehood.tools.result import InvalidInput

if TYPE_CHECKING:
    from fumehood.orchestrator.client.sandbox import Sandbox
    from fumehood.orchestrator.client.spawned_process import Process

COMMANDS: list[click.Command] = []
_LEAVE = b"\x1d"  # Ctrl-], as in telnet


def _has_terminal() -> bool:
    return terminal.is_interactive() and sys.stdout.isatty() and not terminal.as_json


def _size() -> tuple[int, int]:
    columns, rows = shutil.get_terminal_size()
    with contextlib.suppress(OSError):  # the variables that shutil prefers do not follow a resize
        columns, rows = os.get_terminal_size(1)
    return rows or 24, columns or 80


def _converse(box: Sandbox, argv: Sequence[str], user: str | None) -> int:
    """Join this terminal to a program's, until that ends or the user leaves."""
    sieve, settings, size = Filter(), termios.tcgetattr(0), _size()
    over = threading.Event()

    def pass_keys(process: Process) -> None:
        nonlocal size
        with contextlib.suppress(OSError):
            while not over.is_set():
                if size != (size := _size()):
                    process.resize(*size)
                if select.select([0], [], [], 0.1)[0]:
                    if not (keys := os.read(0, 65536)) or _LEAVE in keys:
                        break
                    process.stdin.write(keys)
        process.kill()

    with box.spawn(argv or None, pty=size, user=user) as process:
        try:
            tty.setraw(0, termios.TCSANOW)
            threading.Thread(target=pass_keys, args=(process,), daemon=True).start()
            while data := process.stdout.read1():
                sys.stdout.buffer.write(sieve.feed(data).encode())
                sys.stdout.buffer.flush()
        finally:
            over.set()
            with contextlib.suppress(OSError, termios.error):  # the terminal may be gone
                os.write(1, sieve.reset().encode())
                # What the terminal has answered to the sandbox must not reach the user's shell.
                termios.tcsetattr(0, termios.TCSAFLUSH, settings)
        if (code := process.wait()) == 137:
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
    if not _has_terminal():
        raise InvalidInput("attach needs a terminal; in a script, use `fumehood exec -s NAME`")
    box = connect().find_sandbox(name)
    terminal.note(f"attached to {box.name}; what you do is kept. Leave with exit or Ctrl-].")
    return _converse(box, argv[argv[:1] == ("--",) :], user)


@command(COMMANDS)
@id_argument
@click.option(
    "--at", type=click.IntRange(0), metavar="TURN", help="A run's turn, or a sandbox's checkpoint."
)
def shell(name: str, at: int | None) -> int:
    """Get a terminal in a copy of a sandbox, which is then thrown away.

    Without a terminal, stdin is run there as a script.
    """
    from fumehood.orchestrator.runs import lifecycle

    client = connect()
    box = client.find_sandbox(name)
    if at is not None and client.backend.runs.info(box.name):
        at = lifecycle.state_at(client.backend, box.name, at).checkpoint
    with box.fork(at) as copy:
        if _has_terminal():
            terminal.note("This is a copy, and nothing here is kept. Leave with exit or Ctrl-].")
            return _converse(copy, (), None)
        if not (script := sys.stdin.read()).strip():
            return 0
        result = copy.call("bash", {"command": script}, 3600)
    terminal.result(result.to_json(), result.text.removeprefix("(no output)").strip("\n"))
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
            terminal.result(shown, f"{opened.url} is port {port} of {box.name}")
        signal.pause()
