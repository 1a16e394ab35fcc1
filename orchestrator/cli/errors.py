"""Turns the error that ends a command into a message and an exit code."""

import contextlib
import os
import sys

import click

from fumehood.orchestrator.cli import json_flag
from fumehood.orchestrator.cli.render import terminal
from fumehood.tools.result import Failure, InvalidInput

_KILLED_BY_SIGPIPE = 141


def report(error: Exception) -> int:
    """Print an error, and return its exit code. One that shows a bug is raised again."""
    if isinstance(error, click.ClickException):
        error.show()
        if "--json" in sys.argv:  # A wrong flag may have kept click from reaching this one.
            json_flag.is_set = True
        terminal.print_result(terminal.error_json(InvalidInput(error.format_message())), "")
        return error.exit_code
    if isinstance(error, Failure):
        return terminal.print_failure(error)
    if not isinstance(error, OSError):
        raise error
    failure = Failure(str(error))
    is_reader_gone = isinstance(error, BrokenPipeError)
    if not is_reader_gone:
        with contextlib.suppress(OSError):
            terminal.print_failure(failure)
    # It may be stdout that failed, and Python would try to flush it once more at the exit.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return _KILLED_BY_SIGPIPE if is_reader_gone else terminal.exit_code(failure)
