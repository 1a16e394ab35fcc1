"""The group of commands, and how any of them ends."""

import io
import os
import signal
import sys

import click

from fumehood.orchestrator.cli import command_table
from fumehood.orchestrator.cli.render import terminal
from fumehood.tools.result import Failure, InvalidInput


class _Sections(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # After a typo they are all loaded, for click to suggest one.
        for name in [cmd_name] if cmd_name in command_table.MODULES else command_table.MODULES:
            self.add_command(command_table.load(name))
        return self.commands.get(cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(command_table.MODULES)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in command_table.SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:12}", text) for name, (_, text) in section.items()])


@click.group(
    "fumehood",
    cls=_Sections,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="fumehood")
@terminal.json_option
def cli() -> None:
    """Run an AI agent's tools in locked-down containers. Start with `fumehood demo`."""


def main() -> int:
    """Returns the exit code."""
    for number in (signal.SIGTERM, signal.SIGHUP):  # clean up as after Ctrl-C
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr already is
    try:
        code = cli(prog_name="fumehood", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        code = error.exit_code
        terminal.as_json |= "--json" in sys.argv
        terminal.result(terminal.error_json(InvalidInput(error.format_message())), "")
    except Failure as failure:
        code = terminal.fail(failure)
    except (KeyboardInterrupt, click.Abort):
        code = 130
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # it may be stdout that failed
        code = 141 if isinstance(error, BrokenPipeError) else terminal.fail(Failure(str(error)))
    return int(code or 0)
