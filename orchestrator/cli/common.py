"""Turns the declared options into flags, and holds what several commands share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fumehood.orchestrator.agents import toolbox
from fumehood.orchestrator.cli import command_table
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.project.start_options import INPUTS, START
from fumehood.sandbox.config.options import Options
from fumehood.sandbox.contract import policy

if TYPE_CHECKING:
    from fumehood.orchestrator.client.client import Client

Decorator = Callable[[Any], Any]


def flags(options: Options, *only: str) -> Decorator:
    """A flag for each option. One that is not given reaches the command as None."""

    def decorate(function: Any) -> Any:
        for name in reversed(only or list(options)):
            option = options[name]
            if not option.in_file_only:
                function = click.option(
                    f"--{option.alias or name}".replace("_", "-"),
                    name,
                    multiple=option.is_list,
                    is_flag=not option.metavar,
                    default=None,
                    metavar=option.metavar or None,
                    help=option.described,
                    callback=lambda _, __, value: None if value == () else value,
                )(function)
        return function

    return decorate


def command(registry: list[click.Command], name: str | None = None, **extra: Any) -> Decorator:
    def register(function: Any) -> click.Command:
        registry.append(click.command(name, **extra)(terminal.json_option(function)))
        return registry[-1]

    return register


def connect() -> Client:
    """A client that is closed when the command ends."""
    with command_table.importing():
        from fumehood.orchestrator.client.client import Client

    return click.get_current_context().with_resource(Client(report=terminal.note))


image = flags(policy.OPTIONS, "image", "runtime")
limits = flags(policy.OPTIONS)
tools = flags(toolbox.OPTIONS)
inputs, start = flags(INPUTS), flags(START)
named = click.option(
    "-s", "--sandbox", "name", metavar="NAME", help="Use and keep a named sandbox."
)
out = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Export the workspace here afterwards.",
)
detach = click.option(
    "-d", "--detach", is_flag=True, help="Leave the run to an orchestrator, and return."
)
