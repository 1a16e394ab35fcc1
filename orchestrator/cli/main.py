"""The group of commands, and how any of them ends."""

import io
import os
import signal
import sys

import click

from fumehood.orchestrator.cli import (
    files,
    history,
    keeping,
    operate,
    runs,
    sandboxes,
    terminal,
    trust,
)
from fumehood.tools.result import Failure, InvalidInput

SECTIONS = {
    "Runs": [*runs.COMMANDS, *keeping.COMMANDS],
    "History": history.COMMANDS,
    "Files": files.COMMANDS,
    "Sandboxes": sandboxes.COMMANDS,
    "Operating": [*trust.COMMANDS, *operate.COMMANDS],
}


class _Sections(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{c.name:12}", c.get_short_help_str(70)) for c in commands])


@click.group(
    "fumehood",
    cls=_Sections,
    commands=[command for commands in SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="fumehood")
@terminal.json_option
def cli() -> None:
    """Run an AI agent's tools in locked-down containers. Start with `fumehood demo`."""


def main() -> None:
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
    sys.exit(code)
