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
from fumehood.orchestrator.agents.agent_files import ToolOptions
from fumehood.orchestrator.api.exit_codes import TIMED_OUT
from fumehood.orchestrator.api.replies import Completed
from fumehood.orchestrator.cli import common, json_flag
from fumehood.orchestrator.cli.commands import file_commands, trust
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.cli.render.printer import Printer
from fumehood.sandbox.config import userfiles
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.variables import parse_variables
from fumehood.tools.result import Failure, Json

if TYPE_CHECKING:
    from fumehood.orchestrator.client.sandbox import Sandbox

COMMANDS: list[click.Command] = []


def _open_sandbox(name: str | None, flags: Json) -> Sandbox:
    """Return a named sandbox, or a temporary one, with the options of flags and fumehood.toml."""
    client = connect()
    existing = client.sandbox_info(name) if name else None
    keywords = trust.with_project_policy(flags, existing.policy if existing else None)
    return client.sandbox(name, **keywords)


def _piped_input() -> bytes | IO[bytes]:
    """Return standard input if it is a pipe or a file, and otherwise no bytes.

    It is unbuffered, so that a thread that still waits for it does not hold up the exit.
    """
    mode = os.fstat(0).st_mode if sys.stdin else 0
    return io.FileIO(0, closefd=False) if stat.S_ISFIFO(mode) or stat.S_ISREG(mode) else b""


@command(COMMANDS, "exec", context_settings={"allow_interspersed_args": False})
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True)
@common.sandbox_name_flag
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
@common.flags(ToolOptions, "timeout")
@common.start_flags
@common.out_flag
@common.flags(Policy, *(name for name in Policy.fields() if name != "env"))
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
    variables = parse_variables(env, "--env")
    printers = {
        protocol.STDOUT: Printer(sys.stdout, is_data=True),
        protocol.STDERR: Printer(sys.stderr),
    }

    def show(stream: int, offset: int, data: bytes) -> None:
        """Print a piece of the program's stdout or stderr."""
        printers[stream].add(offset, data)

    if flags["setup"] and env:
        flags["env"] = env
    with _open_sandbox(name, flags) as box:
        done = box.exec(
            argv,
            b"" if no_stdin else _piped_input(),
            variables,
            cwd,
            timeout,
            on_output=None if json_flag.is_set else show,
            capture=json_flag.is_set,
            user=user,
        )
        for printer in printers.values():
            printer.finish()
        for note in done.notes:
            terminal.note(f"fumehood: {note}")
        terminal.print_blocked_hosts(done.network)
        if done.error and done.error.code != "exit_status":
            terminal.note(f"fumehood: {done.error.message}")
        if out:
            file_commands.export(box, out)
    terminal.print_result(_completed_as_json(done), "")
    return TIMED_OUT if done.timed_out else done.exit_code


def _completed_as_json(done: Completed) -> Json:
    """Return how a program ended, for --json. Output that is not UTF-8 is also given in base64."""
    fields = dict(vars(done))
    fields["error"] = vars(done.error) if done.error else None
    for stream, data in (("stdout", done.stdout), ("stderr", done.stderr)):
        fields[stream] = data.decode(errors="replace")
        if fields[stream].encode() != data:
            fields[f"{stream}_base64"] = base64.b64encode(data).decode()
    return fields


@command(COMMANDS)
@click.argument("tool")
@click.option(
    "--input", "text", default="{}", metavar="JSON", help="The tool's input; - reads it from stdin."
)
@common.sandbox_name_flag
@click.option("--yes", is_flag=True, help="Approve the call, if it needs that.")
@common.tool_flags
@common.policy_flags
def call(tool: str, text: str, name: str | None, yes: bool, **flags: Any) -> int:
    """Call one tool, and print what the model would get."""
    with userfiles.naming("--input"):
        source = userfiles.read_stdin(toolbox.MAX_INPUT, "the input") if text == "-" else text
        arguments = userfiles.parse_json(source)
    with _open_sandbox(name, flags) as box:
        needs_approval = tool in box.tools and box.tools[tool].irreversible
        if needs_approval and not yes and terminal.is_interactive():
            terminal.print_call_to_approve(tool, arguments)
            yes = click.confirm("Run it?", err=True)
        result = box.call(tool, arguments, approved=yes)
    terminal.print_result(result.to_json(), result.text)
    terminal.print_blocked_hosts(result.network)
    return terminal.exit_code(result.error)


@command(COMMANDS)
@common.tool_flags
@common.policy_flags
def tools(**flags: Any) -> None:
    """List the tools; --json gives their schemas."""
    choice = ToolOptions.load(common.flags_of(ToolOptions, flags)).read_tools()
    if choice.needs_a_sandbox:
        with _open_sandbox(None, flags) as box:
            specs = box.tools
    else:
        specs = choice.specs()
    lines = []
    for spec in specs.values():
        lines.append(f"{spec.name}({', '.join(spec.input_schema.get('properties', {}))})")
        lines.append(click.wrap_text(spec.description, 96, "    ", "    "))
    terminal.print_result([spec.for_model() for spec in specs.values()], "\n".join(lines))


@command(COMMANDS)
@common.sandbox_name_flag
@common.start_flags
@common.tool_flags
@common.policy_flags
def mcp(name: str | None, **flags: Any) -> None:
    """Serve a sandbox's tools over MCP on stdio."""
    try:
        from fumehood.orchestrator.integrations import mcp_server
    except ModuleNotFoundError:
        raise Failure("This needs fumehood's `mcp` extra. Install it.") from None
    with _open_sandbox(name, flags) as box:
        mcp_server.serve(box, click.get_current_context().close)
