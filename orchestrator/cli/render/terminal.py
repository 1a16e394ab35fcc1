"""All that the commands print. Text passes through here, so no control sequence gets out."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from fumehood.orchestrator.api.exit_codes import (
    BAD_USAGE,
    FAILED,
    INFRASTRUCTURE,
    INTERRUPTED,
    OUTAGE_CODES,
    TIMED_OUT,
)
from fumehood.orchestrator.cli import json_flag
from fumehood.orchestrator.cli.render.screen import Screen
from fumehood.tools.result import Error, Failure, Json, NetworkAttempt
from fumehood.tools.text import one_line, printable

_EXIT_CODES = {
    "invalid_input": BAD_USAGE,
    "unknown_tool": BAD_USAGE,
    "timeout": TIMED_OUT,
    **dict.fromkeys(OUTAGE_CODES, INFRASTRUCTURE),
    "cancelled": INTERRUPTED,
}
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_MAX_REFUSALS_SHOWN = 5
screen = Screen()


def exit_code(error: Error | Failure | None) -> int:
    """Return the exit code of a command that ends with this error, or with none."""
    return _EXIT_CODES.get(error.code, FAILED) if error else 0


def styled(text: str, **style: Any) -> str:
    """Return text without its control characters, in a style of `click.style`."""
    return click.style(printable(text), **style)


def diff_line(line: str, indent: str = "") -> str:
    """Return a line of a patch, in git's colours."""
    if line.startswith(("diff --git", "+++ ", "--- ")):
        return styled(indent + line, bold=True)
    return styled(indent + line.removesuffix("\r"), fg=_DIFF_COLOURS.get(line[:1]))


def say(*parts: str, err: bool = True) -> None:
    """Print a line whose parts came from `styled`. It goes to stderr unless `err` is false."""
    screen.print_line("".join(parts), err)


def note(text: str) -> None:
    """Print a dim line of progress to stderr."""
    say(styled(text, dim=True))


def print_result(value: Any, text: str) -> None:
    """Print a command's result to stdout: `value` under --json, and otherwise `text`, if any."""
    if json_flag.is_set:
        click.echo(json.dumps(value))
    elif text:
        screen.print_line(printable(text).removesuffix("\n"), err=False)


def error_json(failure: Failure) -> Json:
    """Return a failure in the one shape that errors have under --json."""
    return {"success": False, "error": {"code": failure.code, "message": str(failure)}}


def print_failure(failure: Failure) -> int:
    """Print a failure to stderr, and under --json to stdout too. Return its exit code."""
    say(styled("fumehood: ", fg="red"), styled(one_line(str(failure), 2000)))
    print_result(error_json(failure), "")
    return exit_code(failure)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], width: int = 70) -> str:
    """Return rows as aligned columns below a header. Each cell is cut to `width` characters."""
    cells = [list(header)]
    cells += ([one_line(str(cell), width) for cell in row] for row in rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_blocked_hosts(
    network: list[NetworkAttempt], indent: str = "", is_chat: bool = False
) -> None:
    """Print the first few hosts that a call was kept from, each with the way to allow it."""
    blocked = [attempt for attempt in network if not attempt["allowed"]]
    for attempt in blocked[:_MAX_REFUSALS_SHOWN]:
        line = f"{indent}blocked {attempt['host']}:{attempt['port']}: {attempt['reason']}"
        if is_chat and attempt["flag"].startswith("--allow "):
            line += f"; to allow it, type /{attempt['flag'].removeprefix('--')}"
        elif attempt["flag"]:
            line += f"; to allow it, add {attempt['flag']}"
        say(styled(line, fg="yellow"))


def is_interactive() -> bool:
    """Return whether a person can be asked a question, as stdin and stderr are a terminal."""
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def print_call_to_approve(tool: str, arguments: Any) -> None:
    """Print a call that needs approval in full, so that nobody approves what they cannot see."""
    say(styled(f"{tool} needs your approval:", fg="yellow", bold=True))
    for line in json.dumps(arguments, indent=2, ensure_ascii=False).split("\n"):
        say(styled(f"  {line}"))
