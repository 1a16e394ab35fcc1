"""The group of all commands. It imports a command only when that is run, so `--help` is quick."""

import io
import signal
import sys

import click

from fumehood.orchestrator.api.exit_codes import INTERRUPTED
from fumehood.orchestrator.cli import command_table, json_flag


class _SectionedGroup(click.Group):
    """A group that takes its commands, and the sections of its help, from `command_table`."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Import and return a command. After a typo, import them all, for click to suggest one."""
        names = [cmd_name] if cmd_name in command_table.MODULES else list(command_table.MODULES)
        for name in names:
            self.add_command(command_table.load(name))
        return self.commands.get(cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the names of all commands."""
        return list(command_table.MODULES)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write each command's name and summary into the help, section by section."""
        for title, section in command_table.SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:12}", text) for name, (_, text) in section.items()])


@click.group(
    "fumehood",
    cls=_SectionedGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="fumehood")
@json_flag.option
def cli() -> None:
    """Run an AI agent's tools in locked-down containers. Start with `fumehood demo`."""


def run_command_line() -> int:
    """Run the command in `sys.argv`, report any error, and return the exit code."""
    # These signals clean up as Ctrl-C does, unless they are ignored, as under nohup.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # This is how stderr already behaves.
    try:
        code = cli(prog_name="fumehood", standalone_mode=False)
        sys.stdout.flush()
    except (KeyboardInterrupt, click.Abort):
        return INTERRUPTED
    except Exception as error:
        from fumehood.orchestrator.cli import errors

        return errors.report(error)
    return int(code or 0)
