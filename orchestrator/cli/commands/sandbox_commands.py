"""Commands that use a sandbox directly, with no model."""

from __future__ import annotations

import base64
import io
import os
import stat
import sys
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from fumehood.orchestrator.agents import toolbox
from fumehood.orchestrator.cli import common
from fumehood.orchestrator.cli.commands import file_commands, trust
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.cli.render.printer import Printer
from fumehood.sandbox.config import userfiles
from fumehood.sandbox.config.options import pick
from fumehood.sandbox.contract import policy, protocol
from fumehood.tools.result import Failure, InvalidInput, Json

if TYPE_CHECKING:
    from fumehood.orchestrator.client.sandbox import Sandbox

COMMANDS: list[click.Command] = []


def _open(name: str | None, flags: Json) -> Sandbox:
    client = connect()
    existing = client.backend.sandboxes.find(name) if name else None
    return client.sandbox(
        name, **trust.with_project_policy(flags, existing.policy if existing else None)
    )


def _piped_input() -> bytes | IO[bytes]:
    """Unbuffered, so that a thread that still waits for it does not hold up the exit."""
    mode = os.fstat(0).st_mode if sys.stdin else 0
    return io.FileIO(0, closefd=False) if stat.S_ISFIFO(mode) or stat.S_ISREG(mode) else b""


@command(COMMANDS, "exec", context_settings={"allow_interspersed_args": False})
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True)
@common.named
@click.option(
    "-e",
    "--env",
    multiple=True,
    metavar="NAME=VALUE",
    help="For this program and its --setup. Repeatable.",
)
@click.option("--cwd", metavar="PATH", help="Default: the workspace.")
@click.option("-u", "--user", metavar="NAME", help="In a sandbox with --root. Default: root.")
@click.option("-n", "--no-stdin", is_flag=True, help="Do not pass on a piped stdin.")
@common.flags(toolbox.OPTIONS, "timeout")
@common.start
@common.out
@common.flags(policy.OPTIONS, *(name for name in policy.OPTIONS if name != "env"))
def exec_(
    argv: tuple[str, ...],
    name: str | None,
    env: tuple[str, ...],
    cwd: str | None,
    user: str | None,
    no_stdin: bool,
    timeout: Any,
    out: Path | None,
    **flags: Any,
) -> int:
    """Run one program in a sandbox, and exit with its code."""
    if bad := [pair for pair in env if "=" not in pair]:
        raise InvalidInput(f"write --env {bad[0]}=VALUE; nothing is taken from your environment")
    printers = {protocol.STDOUT: Printer(sys.stdout), protocol.STDERR: Printer(sys.stderr)}

    def show(stream: int, offset: int, data: bytes) -> None:
        printers[stream].add(offset, data)

    if flags["setup"] and env:
        flags["env"] = env
    with _open(name, flags) as box:
        done = box.exec(
            argv,
            b"" if no_stdin else _piped_input(),
            dict(pair.split("=", 1) for pair in env),
            cwd,
            timeout,
            on_output=None if terminal.as_json else show,
            capture=terminal.as_json,
            user=user,
        )
        for printer in printers.values():
            printer.finish()
        for note in done.notes:
            terminal.note(f"fumehood: {note}")
        terminal.show_refusals(done.network)
        if done.error and done.error.code != "exit_status":
            terminal.note(f"fumehood: {done.error.message}")
        if out:
            file_commands.export(box, out)
    streams = {"stdout": done.stdout, "stderr": done.stderr} if terminal.as_json else {}
    texts = {key: data.decode(errors="replace") for key, data in streams.items()}
    exact = {
        f"{key}_base64": base64.b64encode(data).decode()
        for key, data in streams.items()
        if texts[key].encode() != data
    }
    terminal.result(vars(done) | texts | exact | {"error": done.error and vars(done.error)}, "")
    return 124 if done.timed_out else done.exit_code


@command(COMMANDS)
@click.argument("tool")
@click.option(
    "--input", "text", default="{}", metavar="JSON", help="The tool's input; - reads it from stdin."
)
@common.named
@click.option("--yes", is_flag=True, help="Approve the call, if it needs that.")
@common.tools
@common.limits
def call(tool: str, text: str, name: str | None, yes: bool, **flags: Any) -> int:
    """Call one tool, and print what the model would get."""
    with userfiles.naming("--input"):
        arguments = userfiles.parse_json(sys.stdin.buffer.read() if text == "-" else text)
    with _open(name, flags) as box:
        if (
            tool in box.tools
            and box.tools[tool].irreversible
            and not yes
            and terminal.is_interactive()
        ):
            terminal.preview(tool, arguments)
            yes = click.confirm("Run it?", err=True)
        result = box.call(tool, arguments, approved=yes)
    terminal.result(result.to_json(), result.text)
    terminal.show_refusals(result.network)
    return terminal.exit_code(result.error)


@command(COMMANDS)
@common.tools
@common.limits
def tools(**flags: Any) -> None:
    """List the tools; --json gives their schemas."""
    choice = toolbox.ToolChoice.parse(pick(toolbox.OPTIONS, flags))
    if choice.needs_a_sandbox:
        with _open(None, flags) as box:
            specs = box.tools
    else:
        specs = choice.specs()
    lines = [
        f"{s.name}({', '.join(s.input_schema.get('properties', {}))})\n"
        + click.wrap_text(s.description, 96, "    ", "    ")
        for s in specs.values()
    ]
    terminal.result([spec.for_model() for spec in specs.values()], "\n".join(lines))


@command(COMMANDS)
@common.named
@common.start
@common.tools
@common.limits
def mcp(name: str | None, **flags: Any) -> None:
    """Serve a sandbox's tools over MCP on stdio."""
    try:
        from fumehood.orchestrator.integrations import mcp_server
    except ModuleNotFoundError:
        raise Failure("This needs fumehood's `mcp` extra. Install it.") from None
    with _open(name, flags) as box:
        mcp_server.serve(box, click.get_current_context().close)
