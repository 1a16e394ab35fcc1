"""Where printed text goes: whole lines, a model's words as they come, and a status below them."""

import shutil
import sys
import threading

import click

_ERASE = "\r\x1b[K"


class Screen:
    """Its texts must already be safe to print. click drops colours where there is no terminal."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._status, self._is_drawn = "", False
        self._unfinished: bool | None = None  # whether the line that is not yet ended is on stderr

    def say(self, text: str, err: bool) -> None:
        with self._lock:
            self.end_line()
            self._write(f"{text}\n", err)

    def stream(self, text: str, err: bool) -> None:
        """Print a part of a line, or several."""
        with self._lock:
            if text:
                self._unfinished = None if text.endswith("\n") else err
                self._write(text, err)

    def end_line(self) -> None:
        with self._lock:
            if self._unfinished is not None:
                self.stream("\n", self._unfinished)

    def status(self, text: str) -> None:
        """Keep a line below all else, if stderr is a terminal. An empty one takes it away."""
        with self._lock:
            if sys.stderr.isatty() and text != self._status:
                self._status = text
                self._write("", True)

    def _write(self, text: str, err: bool) -> None:
        if self._is_drawn:
            click.echo(_ERASE, nl=False, err=True)
        click.echo(text, nl=False, err=err)
        self._is_drawn = bool(self._status) and self._unfinished is None
        if self._is_drawn:
            fitted = self._status[: shutil.get_terminal_size().columns - 1]
            click.echo(click.style(fitted, dim=True), nl=False, err=True)
