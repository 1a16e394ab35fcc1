"""The `--json` flag, which may come before or after a command's name."""

import click

is_set = False


def _remember(_: click.Context, __: click.Parameter, is_given: bool) -> None:
    """Record in `is_set` that `--json` was given, before or after the command's name."""
    global is_set
    is_set = is_set or is_given


option = click.option(
    "--json",
    is_flag=True,
    expose_value=False,
    callback=_remember,
    is_eager=True,
    help="Print JSON.",
)
