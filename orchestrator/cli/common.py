"""Turns the models' options into flags, and holds what several commands share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fumehood.orchestrator.agents.agent_files import ToolOptions
from fumehood.orchestrator.cli import json_flag
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.client.keyword_options import StartOptions
from fumehood.sandbox.config.models import OptionField, Options
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import Json

if TYPE_CHECKING:
    from fumehood.orchestrator.client.client import Client

Decorator = Callable[[Any], Any]


def flags(model: type[Options], *only: str) -> Decorator:
    """Return a decorator that gives a command a flag for each of a model's options, or `only` some.

    A flag that is not given reaches the command as None.
    """
    fields = [model.fields()[name] for name in only or model.fields()]

    def decorate(function: Any) -> Any:
        """Add the flags to a command's function, in the order of the fields."""
        for field in reversed(fields):
            if not field.option.in_file_only:
                function = _flag_for(field)(function)
        return function

    return decorate


def _flag_for(field: OptionField) -> Decorator:
    """Return click's option for a field. Its value stays text, for the model to validate."""
    return click.option(
        "--" + field.key.replace("_", "-"),
        field.name,
        multiple=field.is_list,
        is_flag=not field.option.metavar,
        default=None,
        metavar=field.option.metavar or None,
        help=field.description,
        callback=lambda _context, _parameter, value: None if value == () else value,
    )


def flags_of(model: type[Options], given: Json) -> Json:
    """Return those of a command's flags that are options of a model."""
    return {name: value for name, value in given.items() if name in model.fields()}


def command(registry: list[click.Command], name: str | None = None, **extra: Any) -> Decorator:
    """Return a decorator that makes a function a command with `--json`, listed in `registry`."""

    def register(function: Any) -> click.Command:
        """Make the command, and add it to the registry."""
        registry.append(click.command(name, **extra)(json_flag.option(function)))
        return registry[-1]

    return register


def connect(sdk_client: Any = None) -> Client:
    """Return a client that reports to the terminal, and is closed when the command ends."""
    # This loads redis-py and the service, which a command's `--help` does not need.
    from fumehood.orchestrator.client.client import Client

    client = Client(report=terminal.note, anthropic=sdk_client)
    return click.get_current_context().with_resource(client)


policy_flags = flags(Policy)
tool_flags = flags(ToolOptions)
start_flags = flags(StartOptions)
sandbox_name_flag = click.option(
    "-s", "--sandbox", "name", metavar="NAME", help="Use and keep a named sandbox."
)
out_flag = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Export the workspace here afterwards.",
)
detach_flag = click.option(
    "-d", "--detach", is_flag=True, help="Leave the run to an orchestrator, and return."
)
