"""The group of commands, and how any of them ends."""

import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Iterator

import click

from fumehood.orchestrator.cli import terminal
from fumehood.tools.result import Failure, InvalidInput

_SECTIONS = {
    "Runs": ("runs", "keeping"),
    "History": ("history",),
    "Files": ("files",),
    "Sandboxes": ("sandboxes", "inside"),
    "Operating": ("trust", "operate"),
}
_QUICKEST_FIRST = ("sandboxes", "files", "trust", "keeping", "runs", "history", "operate", "inside")


def _commands(*modules: str) -> Iterator[click.Command]:
    """A module is loaded only when it is reached, as imports are most of a command's time."""
    for name in modules:
        yield from importlib.import_module(f"{__package__}.{name}").COMMANDS


def sections() -> dict[str, list[click.Command]]:
    return {title: list(_commands(*modules)) for title, modules in _SECTIONS.items()}


class _Sections(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for command in _commands(*_QUICKEST_FIRST):
            self.add_command(command)
            if command.name == cmd_name:
                gc.freeze()
                gc.enable()  # `__main__` turned it off for the imports
                return command
        return None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [command.name or "" for command in _commands(*_QUICKEST_FIRST)]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in sections().items():
            with formatter.section(title):
                formatter.write_dl([(f"{c.name:12}", c.get_short_help_str(70)) for c in commands])


@click.group(
    "fumehood",
    cls=_Sections,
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
