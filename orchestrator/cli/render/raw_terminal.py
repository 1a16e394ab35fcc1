"""Joins the user's terminal to that of a program in a sandbox."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import sys
import termios
import threading
import tty
from typing import TYPE_CHECKING

from fumehood.orchestrator.api.requests import TerminalSize
from fumehood.orchestrator.cli import json_flag
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.cli.render.sequences import EscapeSequenceFilter

if TYPE_CHECKING:
    from fumehood.orchestrator.client.spawned_process import Process

# Ctrl-] leaves the terminal, as in telnet.
_LEAVE_KEY = b"\x1d"


def size() -> TerminalSize | None:
    """Return the size of the user's terminal, or None if there is none, or JSON is asked for."""
    if not terminal.is_interactive() or not sys.stdout.isatty() or json_flag.is_set:
        return None
    columns, rows = shutil.get_terminal_size()
    with contextlib.suppress(OSError):  # The variables that shutil prefers miss a resize.
        columns, rows = os.get_terminal_size(1)
    return TerminalSize(rows=rows or 24, columns=columns or 80)


def join(process: Process) -> bool:
    """Pass keys and output until a program's output ends. Return whether the user has left."""
    escape_filter = EscapeSequenceFilter()
    original_modes = termios.tcgetattr(0)
    is_over = threading.Event()
    has_left = threading.Event()
    try:
        tty.setraw(0, termios.TCSANOW)
        arguments = (process, is_over, has_left)
        threading.Thread(target=_forward_keys, args=arguments, daemon=True).start()
        while data := process.stdout.read1():
            sys.stdout.buffer.write(escape_filter.feed(data).encode())
            sys.stdout.buffer.flush()
    finally:
        is_over.set()
        with contextlib.suppress(OSError, termios.error):  # The terminal may be gone.
            os.write(1, escape_filter.reset().encode())
            # What the terminal has answered to the sandbox must not reach the user's shell.
            termios.tcsetattr(0, termios.TCSAFLUSH, original_modes)
    return has_left.is_set()


def _forward_keys(process: Process, is_over: threading.Event, has_left: threading.Event) -> None:
    """Pass the user's keys and resizes to a program, and kill it when the user leaves."""
    last_size = size()
    with contextlib.suppress(OSError):
        while not is_over.is_set():
            new_size = size()
            if new_size and new_size != last_size:
                process.resize(new_size.rows, new_size.columns)
                last_size = new_size
            readable, _, _ = select.select([0], [], [], 0.1)
            if readable and not is_over.is_set():
                keys = os.read(0, 65536)
                if not keys or _LEAVE_KEY in keys:
                    has_left.set()
                    break
                process.stdin.write(keys)
    process.kill()
