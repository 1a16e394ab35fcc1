"""Prints whole lines and a model's streamed words, and keeps a status line below them."""

import shutil
import sys
import threading

import click

_ERASE_LINE = "\r\x1b[K"


class Screen:
    """The CLI's stdout and stderr, with a status line at the bottom. Any thread may print to it.

    Every text must already be safe to print. click drops colours where there is no terminal.
    """

    def __init__(self) -> None:
        """Start with no status line and no unfinished line."""
        self._lock = threading.RLock()
        self._status = ""
        self._is_status_drawn = False
        self._has_unfinished_line = False
        self._is_unfinished_on_stderr = False

    def print_line(self, text: str, err: bool) -> None:
        """Print `text` as a line of its own, to stderr if `err` and otherwise to stdout."""
        with self._lock:
            self.end_line()
            self._write(f"{text}\n", err)

    def stream(self, text: str, err: bool) -> None:
        """Print `text` without adding a newline, to stderr if `err` and otherwise to stdout.

        The text may be a part of a line, or several lines.
        """
        with self._lock:
            if text:
                self._has_unfinished_line = not text.endswith("\n")
                self._is_unfinished_on_stderr = err
                self._write(text, err)

    def end_line(self) -> None:
        """Print a newline if `stream` has left a line unfinished."""
        with self._lock:
            if self._has_unfinished_line:
                self.stream("\n", self._is_unfinished_on_stderr)

    def set_status(self, text: str) -> None:
        """Keep `text` on a line below all other output, if stderr is a terminal. "" removes it."""
        with self._lock:
            if sys.stderr.isatty() and text != self._status:
                self._status = text
                self._write("", err=True)

    def _write(self, text: str, err: bool) -> None:
        """Erase the status line, print `text` (to stderr if `err`), and draw the status again.

        The status stays hidden while a line is unfinished. The caller must have the lock.
        """
        if self._is_status_drawn:
            click.echo(_ERASE_LINE, nl=False, err=True)
        click.echo(text, nl=False, err=err)
        self._is_status_drawn = bool(self._status) and not self._has_unfinished_line
        if self._is_status_drawn:
            # A status that wrapped onto a second line could not be erased.
            width = shutil.get_terminal_size().columns - 1
            click.echo(click.style(self._status[:width], dim=True), nl=False, err=True)
