"""The chat's terminal: a line to edit that stays below the output, with history and a status."""

import contextlib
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


class _AboveThePrompt(Screen):
    """Only whole lines can be printed above a prompt, so an unfinished one is a part of it."""

    def __init__(self, out: StdoutProxy) -> None:
        super().__init__()
        self._out, self.partial, self.shown_status = out, "", ""

    def stream(self, text: str, err: bool) -> None:
        with self._lock:
            lines, newline, self.partial = (self.partial + text).rpartition("\n")
            self._out.write(lines + newline)

    def say(self, text: str, err: bool) -> None:
        with self._lock:
            self.end_line()
            self._out.write(f"{text}\n")

    def end_line(self) -> None:
        self.stream("\n" * bool(self.partial), True)

    def status(self, text: str) -> None:
        self.shown_status = text


def _history() -> FileHistory:
    settings.home().mkdir(0o700, parents=True, exist_ok=True)
    (path := settings.home() / "chat-history").touch(0o600)
    return FileHistory(path)


def converse(chat: Conversation) -> None:
    """Until the user leaves."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def new_line(event: Any) -> None:
        event.current_buffer.insert_text("\n")

    with StdoutProxy(sleep_between_writes=0.02, raw=True) as out, contextlib.ExitStack() as undo:
        undo.callback(setattr, terminal, "screen", terminal.screen)
        screen = terminal.screen = _AboveThePrompt(out)

        def message() -> Any:
            is_over = session.app.is_done  # then the line stays on the screen as it is
            words = f"{screen.partial[-1500:]}\n" * bool(screen.partial and not is_over)
            return [("", words), ("bold ansimagenta", "> ")]

        def status() -> str:
            if chat.is_working:
                return f"{screen.shown_status} · type to steer · Ctrl-C stops the turn"
            return "/help lists the commands · Alt-Enter adds a line · Ctrl-D leaves"

        session: PromptSession[str] = PromptSession(
            message,
            history=_history(),
            completer=WordCompleter(list(HELP), sentence=True),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            key_bindings=keys,
            bottom_toolbar=status,
            style=Style.from_dict({"bottom-toolbar": "noreverse ansibrightblack"}),
            refresh_interval=0.1,
        )
        chat.on_ready()
        while True:
            try:
                if (line := session.prompt()).strip().lower() == "/exit":
                    return
                chat.take(line)
            except KeyboardInterrupt:
                chat.stop()
            except EOFError:
                return
