"""A chat: one run, whose turns are driven and shown in a thread while the user types."""

import contextlib
import shlex
import threading
from collections.abc import Callable, Iterable
from typing import Any, Self

import click

from fumehood.orchestrator.agents import agent
from fumehood.orchestrator.agents.agent import Agent
from fumehood.orchestrator.cli.commands import file_commands
from fumehood.orchestrator.cli.render import display, terminal
from fumehood.orchestrator.client.client import Client
from fumehood.orchestrator.client.run import Run
from fumehood.orchestrator.model.prices import dollars
from fumehood.orchestrator.runs import lifecycle
from fumehood.sandbox.config import options
from fumehood.tools.result import Failure, InvalidInput, Json
from fumehood.tools.text import one_line

HELP = {
    "/diff": "what your folder has yet to get; with `all`, every change",
    "/apply": "merge that into your folder; takes the options of `fumehood apply`",
    "/sync": "bring your own later edits in; takes --markers",
    "/undo": "take back your last message, and every change to the sandbox's files since",
    "/cost": "tokens and dollars so far",
    "/approve": "let the call that waits go ahead",
    "/deny": "refuse it, with a reason if you give one",
    "/help": "this list",
    "/exit": "leave, as Ctrl-D does",
}


class Conversation:
    """Make one by `begin` or `take_up`."""

    def __init__(self, run: Run | None, start: Callable[[str], Run]) -> None:
        self.run, self._start = run, start
        self._follower: threading.Thread | None = None
        self._over = threading.Event()
        self._hold = run and run.backend.visits.hold(run.id, self._over)
        self._is_started = False  # by this process
        self.on_ready: Callable[[], None] = lambda: None

    @classmethod
    def begin(cls, client: Client, given: Json) -> Self:
        """The run starts with the first message. What is plainly wrong is raised before that."""
        Agent.parse(options.pick(agent.OPTIONS, given), given["defaults"])
        lifecycle.needs_orchestrator(client.backend, detach=False)
        return cls(None, lambda text: client.start(text, warm=True, **given))

    @classmethod
    def take_up(cls, run: Run, changes: Json) -> Self:
        """A turn that a crash has cut short goes on."""
        lifecycle.changed_agent(run.backend, run.id, changes)
        chat = cls(run, lambda text: run.resume(text, warm=True, **changes))
        state, info = run.state(), run.info()
        terminal.note(f"run {run.id} · {info['turns']:,} turns so far")
        if state.marks:
            terminal.say(terminal.styled(f"> {one_line(state.marks[-1].text, 500)}", fg="magenta"))
        if state.end:
            terminal.say(terminal.styled(f"{state.answer}\n" * state.finished))
        elif info["detached"] or run.backend.runs.has_live_owner(run.id):
            run.first_new = info["events"]
            chat.on_ready = lambda: chat.follow(run)
        else:
            chat.on_ready = lambda: chat.follow(run.resume(warm=True, **changes))
        return chat

    def play(self, lines: Iterable[str]) -> None:
        """With no terminal: each line waits for the turn before it."""
        self.on_ready()
        for line in lines:
            self.wait()
            if line.strip().lower() == "/exit":
                break
            self.take(line.removeprefix("\ufeff").strip())
        self.wait()

    @property
    def is_working(self) -> bool:
        return bool(self._follower and self._follower.is_alive())

    def take(self, line: str) -> None:
        """Act on what the user typed. What goes wrong is shown, and ends nothing."""
        word, _, rest = line.strip().partition(" ")
        try:
            if word.lower() in HELP:
                self._command(word.lower(), rest.strip())
            elif word.startswith("/") and word[1:].isalpha():
                raise InvalidInput(f"there is no command {word}; /help lists them")
            elif word:
                self._say(line)
        except Failure as failure:
            terminal.fail(failure)
        except click.ClickException as error:
            terminal.fail(InvalidInput(error.format_message()))

    def _say(self, text: str) -> None:
        if self.run and self.is_working and self.run.send(text):
            terminal.note("the model gets this with its next results")
            return
        self.wait()
        if self.run:
            self.run.backend.sandboxes.settled(self.run.id)  # so that /undo keeps what came before
        run = (
            self.run.resume(text, warm=True) if self.run and self._is_started else self._start(text)
        )
        self._is_started, self._hold = (
            True,
            self._hold or run.backend.visits.hold(run.id, self._over),
        )
        self.follow(run)

    def follow(self, run: Run) -> None:
        """Show a run's turn, in a thread."""

        def show() -> None:
            try:
                display.watch(run, display.Display(run, keeps_answer=False), asks=False)
                if (outcome := run.outcome()).reason and outcome.exit_code != 130:
                    terminal.fail(Failure(outcome.reason))
                terminal.say()
            except Failure as failure:
                terminal.fail(failure)
            except TimeoutError:
                pass  # another process has taken the run up

        self.run, self._follower = run, threading.Thread(target=show, daemon=True)
        self._follower.start()

    def wait(self) -> None:
        if self._follower:
            self._follower.join()

    def stop(self) -> None:
        """End the turn, and kill its call."""
        if self.run and self.is_working:
            with contextlib.suppress(InvalidInput):  # none waits, which could run later
                self.run.decide(False, "The user stopped the turn.")
            self.run.cancel() if self.run.join(0) else self.run.interrupt()
            self.wait()
            terminal.note("stopped")

    def close(self) -> None:
        self.stop()
        self._over.set()
        if self.run and self._hold:
            self._hold.join()
            self.run.backend.sandboxes.park(self.run.id, spares_visits=True)
            terminal.note(f"go on with `fumehood chat {self.run.id}`")

    def _command(self, name: str, rest: str) -> None:
        if name == "/help" or (rest == "--help" and name != "/apply"):
            terminal.say(
                terminal.styled("\n".join(f"{word:9} {text}" for word, text in HELP.items()))
            )
            terminal.note("Type while the model works, to steer it. Ctrl-C stops the turn.")
            return
        if rest == "--help":
            terminal.say(
                file_commands.apply.get_help(click.Context(file_commands.apply, info_name=name))
            )
            return
        if not (run := self.run):
            raise InvalidInput("send a first message before that")
        match name:
            case "/diff":
                words = [word for word in rest.split() if word.lower() != "all"]
                stat = _options(file_commands.diff, " ".join(words))["stat"]
                if not file_commands.show_diff(run.sandbox, stat, unapplied=words == rest.split()):
                    terminal.note("no changes")
            case "/apply":
                file_commands.make_changes(run.sandbox, **_options(file_commands.apply, rest))
            case "/sync":
                file_commands.bring_edits(run.sandbox, **_options(file_commands.sync, rest))
            case "/undo":
                self.stop()
                terminal.note(f"undone: {one_line(run.undo(), 200)}")
                terminal.note("the files are as they were then, and all processes have ended")
            case "/cost":
                state = run.state()
                kinds = (
                    f"{count:,} {kind.replace('_', ' ')}" for kind, count in state.usage.items()
                )
                terminal.say(terminal.styled(f"{dollars(state.cost)} · {' · '.join(kinds)}"))
            case "/approve" | "/deny":
                run.decide(name == "/approve", rest)


def _options(command: click.Command, text: str) -> dict[str, Any]:
    """Those of a command whose one argument is the sandbox."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InvalidInput(str(error)) from None
    given = command.make_context(command.name, ["-", *words], help_option_names=[]).params
    return {name: value for name, value in given.items() if name != "name"}
