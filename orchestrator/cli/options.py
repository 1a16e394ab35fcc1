"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from fumehood.orchestrator.cli import terminal
from fumehood.orchestrator.client import Client
from fumehood.sandbox import policy, settings
from fumehood.tools.result import InvalidInput, Json

Decorator = Callable[[Any], Any]


def _all(*decorators: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def command(registry: list[click.Command], name: str | None = None, **extra: Any) -> Decorator:
    def register(function: Any) -> click.Command:
        registry.append(click.command(name, **extra)(terminal.json_option(function)))
        return registry[-1]

    return register


def connect() -> Client:
    """A client that is closed when the command ends."""
    return click.get_current_context().with_resource(Client(report=terminal.note))


def project_policy() -> Json:
    """The policy in the current folder's fumehood.toml."""
    if not (path := Path(settings.POLICY_FILE)).exists():
        return {}
    table = settings.read_toml(path)
    try:
        if isinstance(table.get("policy"), dict):
            table |= settings.normal_keys(table.pop("policy"))
        found = policy.parse_policy(table)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
    if found.get("allow"):  # the folder may be someone else's
        terminal.note(f"{path} allows {', '.join(found['allow'])}")
    return found


def with_project_policy(flags: Json) -> Json:
    return policy.layered(project_policy(), flags)


image = _all(
    click.option("--image", metavar="NAME", help="Any image with python3 and bash."),
    click.option("--runtime", metavar="NAME", help="A Docker runtime, such as runsc for gVisor."),
)
limits = _all(
    click.option("--memory", metavar="SIZE", help="For processes. Default: 2g."),
    click.option("--disk", metavar="SIZE", help="For /workspace. Default: 2g."),
    click.option("--cpus", metavar="N", help="Default: up to 2."),
    click.option("--pids", metavar="N", help="Processes and threads. Default: 512."),
    click.option(
        "--allow",
        multiple=True,
        metavar="HOST[:PORT]",
        help="A host to reach; *.example.com and * work. Repeatable.",
    ),
    click.option(
        "--with",
        "packages",
        multiple=True,
        metavar="A,B",
        help="Python wheels to add to the image.",
    ),
    image,
)
tools = _all(
    click.option(
        "--tools",
        multiple=True,
        metavar="FILE.py|NAMES",
        help="Add your own tools, or pick built-in ones. Repeatable.",
    ),
    click.option("--web", is_flag=True, default=None, help="Add web_fetch and web_search."),
    click.option("--search", metavar="BACKEND", help="duckduckgo, brave, or a SearXNG URL."),
    click.option(
        "--approve",
        multiple=True,
        metavar="TOOL",
        help="Make a tool wait for approval. Repeatable.",
    ),
    click.option(
        "--timeout", metavar="SECONDS", help="The longest that a call may run. Default: 120."
    ),
    click.option("--max-output", metavar="CHARS", help="Of a result. Default: 30,000."),
)
inputs = _all(
    click.option(
        "--in",
        "inputs",
        multiple=True,
        metavar="PATH",
        help="Copy a folder or a file into /workspace. Repeatable.",
    ),
    click.option(
        "--in-secrets", is_flag=True, help="Also copy .env files, private keys and credentials."
    ),
)
budgets = _all(
    click.option("--model", metavar="NAME", help="Default: claude-sonnet-5-6."),
    click.option("--max-turns", metavar="N", help="Default: 500."),
    click.option("--max-tokens", metavar="N", help="All tokens of the run, cached ones too."),
    click.option("--max-time", metavar="TIME", help="Such as 90s, 30m or 2h."),
    click.option(
        "--max-cost", metavar="DOLLARS", help="Refused if the model's price is not known."
    ),
)
agent = _all(
    click.option("--agent", metavar="NAME|FILE", help="`research`, or an agent's TOML file."),
    click.option("--system", metavar="TEXT", help="The agent's role, in place of the default."),
    click.option(
        "--check", metavar="COMMAND", help="Run after the model ends; sets the exit code."
    ),
    click.option(
        "--remember", metavar="NAME", help="Share summaries with other runs of this name."
    ),
    click.option(
        "--context-window", metavar="TOKENS", help="Compact at 75% of this. Default: 200,000."
    ),
    click.option("--max-reply", metavar="TOKENS", help="Of one model turn. Default: 32,000."),
    budgets,
    tools,
    limits,
)
named = click.option(
    "-s", "--sandbox", "name", metavar="NAME", help="Use and keep a named sandbox."
)
out = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Export /workspace here afterwards.",
)
detach = click.option(
    "-d", "--detach", is_flag=True, help="Leave the run to an orchestrator, and return."
)
