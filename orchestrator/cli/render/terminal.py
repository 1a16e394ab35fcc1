"""All that the commands print. Text passes through here, so no control sequence gets out."""

import json
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import click

from fumehood.orchestrator.cli.render.screen import Screen
from fumehood.tools.result import Error, Failure, Json
from fumehood.tools.text import one_line, printable

_EXIT_CODES = {
    "invalid_input": 2,
    "unknown_tool": 2,
    "timeout": 124,
    "unavailable": 125,
    "outcome_unknown": 125,
    "cancelled": 130,
}
as_json = False
screen = Screen()


def _choose_json(_: click.Context, __: click.Parameter, value: bool) -> None:
    global as_json
    as_json |= value


json_option = click.option(
    "--json",
    is_flag=True,
    expose_value=False,
    callback=_choose_json,
    is_eager=True,
    help="Print JSON.",
)


def exit_code(error: Error | Failure | None) -> int:
    return _EXIT_CODES.get(error.code, 1) if error else 0


def styled(text: str, **style: Any) -> str:
    return click.style(printable(text), **style)


def diff_line(line: str, indent: str = "") -> str:
    """A line of a patch, in git's colours."""
    if line.startswith(("diff --git", "+++ ", "--- ")):
        return styled(indent + line, bold=True)
    return styled(
        indent + line.removesuffix("\r"), fg={"+": "green", "-": "red", "@": "cyan"}.get(line[:1])
    )


def say(*parts: str, err: bool = True) -> None:
    """Print a line, of parts that came from `styled`."""
    screen.say("".join(parts), err)


def note(text: str) -> None:
    say(styled(text, dim=True))


def result(value: Any, text: str) -> None:
    if as_json:
        click.echo(json.dumps(value))
    elif text:
        screen.say(printable(text).removesuffix("\n"), err=False)


def error_json(failure: Failure) -> Json:
    """The one shape of an error under --json."""
    return {"success": False, "error": {"code": failure.code, "message": str(failure)}}


def fail(failure: Failure) -> int:
    say(styled("fumehood: ", fg="red"), styled(one_line(str(failure), 2000)))
    result(error_json(failure), "")
    return exit_code(failure)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], width: int = 70) -> str:
    cells = [list(header), *([one_line(str(cell), width) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def age(at: float) -> str:
    seconds = max(0, time.time() - at)
    size, unit = next(
        (s, u)
        for s, u in ((86400, "d"), (3600, "h"), (60, "m"), (1, "s"))
        if seconds >= s or s == 1
    )
    return f"{int(seconds // size)}{unit} ago"


def show_refusals(network: list[Json], indent: str = "") -> None:
    for attempt in [attempt for attempt in network if not attempt["allowed"]][:5]:
        fix = f"; to allow it, add {attempt['flag']}" if attempt["flag"] else ""
        say(
            styled(
                f"{indent}blocked {attempt['host']}:{attempt['port']}: {attempt['reason']}{fix}",
                fg="yellow",
            )
        )


def is_interactive() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def preview(tool: str, arguments: Any) -> None:
    """A call in full: nobody should approve what they cannot see."""
    say(styled(f"{tool} needs your approval:", fg="yellow", bold=True))
    for line in json.dumps(arguments, indent=2, ensure_ascii=False).split("\n"):
        say(styled(f"  {line}"))
