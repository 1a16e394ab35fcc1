"""The chat's terminal: a line to edit that stays below the output, with history and a status."""

import contextlib
import os
import sys
import termios
from collections.abc import Iterator
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.patch_stdout import StdoutProxy
from prompt_toolkit.styles import Style

from fumehood.orchestrator.cli.chat.conversation import HELP, Conversation
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.cli.render.screen import Screen
from fumehood.sandbox.config import settings

# The prompt shows at most so many of the last characters of an unfinished line of output.
_MAX_UNFINISHED_LENGTH = 1500
_SECONDS_BETWEEN_WRITES = 0.02
_SECONDS_BETWEEN_REDRAWS = 0.1
# In a terminal's settings, this is the position of the list of special characters.
_SPECIAL_CHARACTERS = 6


class _ScreenAbovePrompt(Screen):
    """A screen that prints above the prompt, and makes no difference between stdout and stderr.

    Only whole lines can be printed there, so the prompt itself draws `unfinished_line` and
    `status_text`.
    """

    def __init__(self, out: StdoutProxy) -> None:
        """Print through `out`, which redraws the prompt below whatever it is given."""
        super().__init__()
        self._out = out
        self.unfinished_line = ""
        self.status_text = ""

    def stream(self, text: str, err: bool) -> None:
        """Print the lines that `text` completes, and keep the rest for the prompt to draw."""
        with self._lock:
            lines, newline, self.unfinished_line = (self.unfinished_line + text).rpartition("\n")
            self._out.write(lines + newline)

    def print_line(self, text: str, err: bool) -> None:
        """Print `text` above the prompt, as a line of its own."""
        with self._lock:
            self.end_line()
            self._out.write(f"{text}\n")

    def end_line(self) -> None:
        """Print the line that `stream` has left unfinished, if there is one, with a newline."""
        self.stream("\n" if self.unfinished_line else "", err=True)

    def set_status(self, text: str) -> None:
        """Keep `text` for the toolbar below the prompt to draw."""
        self.status_text = text


def _open_history() -> FileHistory:
    """Return the history of typed lines. Its file is made if need be, for only the user to read."""
    settings.home().mkdir(0o700, parents=True, exist_ok=True)
    path = settings.home() / "chat-history"
    path.touch(0o600)
    return FileHistory(path)


def _key_bindings() -> KeyBindings:
    """Return the prompt's one extra key binding: Alt-Enter adds a line to the message."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def insert_newline(event: Any) -> None:
        """Insert a newline at the cursor, without sending the message."""
        event.current_buffer.insert_text("\n")

    return keys


def _make_session(chat: Conversation, screen: _ScreenAbovePrompt) -> PromptSession[str]:
    """Return the line editor of a chat, with history, completion of commands and a toolbar."""

    def prompt_text() -> Any:
        """Return the styled text before the cursor: any unfinished line of output, and "> "."""
        unfinished = ""
        # An entered prompt stays on the screen as it is, so it must not have output in it.
        if screen.unfinished_line and not session.app.is_done:
            unfinished = f"{screen.unfinished_line[-_MAX_UNFINISHED_LENGTH:]}\n"
        return [("", unfinished), ("bold ansimagenta", "> ")]

    def toolbar_text() -> str:
        """Return the line below the prompt: the status while the model works, and hints on keys."""
        if chat.is_working:
            return f"{screen.status_text} · type to steer · Ctrl-C stops the turn"
        return "/help lists the commands · Alt-Enter adds a line · Ctrl-D leaves"

    session: PromptSession[str] = PromptSession(
        prompt_text,
        history=_open_history(),
        completer=WordCompleter(list(HELP), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        key_bindings=_key_bindings(),
        bottom_toolbar=toolbar_text,
        style=Style.from_dict({"bottom-toolbar": "noreverse ansibrightblack"}),
        refresh_interval=_SECONDS_BETWEEN_REDRAWS,
    )
    return session


def _handle_typed_lines(chat: Conversation, session: PromptSession[str]) -> None:
    """Give the chat each line that the user enters, until /exit or Ctrl-D. Ctrl-C stops a turn."""
    while True:
        try:
            line = session.prompt()
            if line.strip().lower() == "/exit":
                return
            chat.handle(line)
        except KeyboardInterrupt:
            chat.stop()
        except EOFError:
            return


@contextlib.contextmanager
def _ctrl_d_as_a_key() -> Iterator[None]:
    """Keep the terminal from taking Ctrl-D as its own, for a block.

    While output is printed above the prompt, the terminal reads whole lines, and would swallow it.
    """
    fd = sys.stdin.fileno()
    original = termios.tcgetattr(fd)
    changed = termios.tcgetattr(fd)
    changed[_SPECIAL_CHARACTERS][termios.VEOF] = os.fpathconf(fd, "PC_VDISABLE")
    termios.tcsetattr(fd, termios.TCSANOW, changed)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # The terminal may have been closed.
            termios.tcsetattr(fd, termios.TCSANOW, original)


def converse(chat: Conversation) -> None:
    """Run a chat at an interactive prompt, with all output above it, until the user leaves."""
    with (
        _ctrl_d_as_a_key(),
        StdoutProxy(sleep_between_writes=_SECONDS_BETWEEN_WRITES, raw=True) as out,
    ):
        original_screen = terminal.screen
        screen = _ScreenAbovePrompt(out)
        try:
            terminal.screen = screen
            session = _make_session(chat, screen)
            chat.on_ready()
            _handle_typed_lines(chat, session)
        finally:
            terminal.screen = original_screen
