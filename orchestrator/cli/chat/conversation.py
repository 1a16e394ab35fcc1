"""A chat: one run, whose turns are driven and shown in a thread while the user types."""

import contextlib
import dataclasses
import shlex
import threading
from collections.abc import Callable
from typing import IO, Any, Self

import click

from fumehood.orchestrator.agents.agent import AgentChanges
from fumehood.orchestrator.api import requests
from fumehood.orchestrator.cli import watching
from fumehood.orchestrator.cli.commands import file_commands
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.cli.render.display import Display
from fumehood.orchestrator.client.client import Client
from fumehood.orchestrator.client.run import Run
from fumehood.orchestrator.client.run_plan import RunPlan
from fumehood.tools.result import Failure, InvalidInput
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
    """A user's side of a chat. Make one by `begin` or `take_up`, and close it at the end."""

    def __init__(self, send_first_message: Callable[[str], Run]) -> None:
        """Make a chat that has no run yet.

        `send_first_message` starts or resumes the run, with the options of the command.
        """
        self.run: Run | None = None
        self._send_first_message: Callable[[str], Run] | None = send_first_message
        self._watcher: threading.Thread | None = None
        self._keep_open = contextlib.ExitStack()
        # The prompt calls this once it is ready to show output.
        self.on_ready: Callable[[], None] = lambda: None

    @classmethod
    def begin(cls, client: Client, plan: RunPlan) -> Self:
        """Return a chat whose first message starts a run. Raises now if that could not start."""
        client.check(plan)
        return cls(lambda text: client.launch(dataclasses.replace(plan, task=text)))

    @classmethod
    def take_up(cls, run: Run, changes: AgentChanges) -> Self:
        """Return a chat that goes on with a run, and with a turn that a crash has cut short."""
        request = requests.ResumeRun(changes=changes, driving=requests.Driving(warm=True))
        chat = cls(lambda text: run.resume(text, warm=True, **changes.given()))
        chat._adopt(run)
        details = run.details()
        terminal.note(f"run {run.id} · {details.totals['turns']:,} turns so far")
        if details.last_message:
            terminal.say(terminal.styled(f"> {one_line(details.last_message, 500)}", fg="magenta"))
        if details.end:
            terminal.say(terminal.styled(f"{details.answer}\n" if details.is_finished else ""))
        else:
            chat.on_ready = lambda: chat._watch(
                run.resume_as(request.replace(only_if_cut_short=True))
            )
        return chat

    def _adopt(self, run: Run) -> None:
        """Make this the chat's handle of its run, and keep the run's sandbox open from now on."""
        if not self.run:
            self._keep_open.enter_context(run.sandbox.keep_open())
        self.run = run

    def play(self, script: IO[str]) -> None:
        """Handle each line of a file as if it was typed, once the turn before it has ended."""
        self.on_ready()
        # The two extra characters leave room for the newline, and show that a line is too long.
        while line := script.readline(requests.MAX_TASK + 2):
            self.wait()
            if len(line.removesuffix("\n")) > requests.MAX_TASK:
                raise InvalidInput(f"a line is over the limit of {requests.MAX_TASK:,} characters")
            if line.strip().lower() == "/exit":
                break
            self.handle(line.removeprefix("\ufeff").strip())
        self.wait()

    @property
    def is_working(self) -> bool:
        """Return whether a turn is going on."""
        return bool(self._watcher and self._watcher.is_alive())

    def handle(self, line: str) -> None:
        """Act on a command or a message that the user typed. An error is printed, not raised."""
        word, _, rest = line.strip().partition(" ")
        try:
            if word.lower() in HELP:
                self._run_command(word.lower(), rest.strip())
            elif word.startswith("/") and word[1:].isalpha():
                raise InvalidInput(f"there is no command {word}; /help lists them")
            elif word:
                self._send_message(line)
        except Failure as failure:
            terminal.print_failure(failure)
        except click.ClickException as error:
            terminal.print_failure(InvalidInput(error.format_message()))

    def _send_message(self, text: str) -> None:
        """Steer the turn that is going on with a message, or else start a new turn with it."""
        if self.run and self.is_working and self.run.send(text):
            terminal.note("the model gets this with its next results")
            return
        self.wait()
        if self.run:
            self.run.sandbox.save()  # /undo then keeps what background jobs wrote before now.
        if self._send_first_message:
            self._watch(self._send_first_message(text))
            self._send_first_message = None
        elif self.run:
            self._watch(self.run.resume(text, warm=True))

    def _watch(self, run: Run) -> None:
        """Start a thread that shows a run's turn."""
        self._adopt(run)
        self._watcher = threading.Thread(target=_show_turn, args=(run,), daemon=True)
        self._watcher.start()

    def wait(self) -> None:
        """Wait until the turn that is going on, if any, has ended."""
        if self._watcher:
            self._watcher.join()

    def stop(self) -> None:
        """End the turn that is going on, if any, and kill its call."""
        if self.run and self.is_working:
            # A call that waits for approval is denied, or else it could still run later.
            with contextlib.suppress(InvalidInput):
                self.run.decide(False, "The user stopped the turn.")
            watching.stop_run(self.run)
            self.wait()
            terminal.note("stopped")

    def close(self) -> None:
        """Stop the turn, park the sandbox unless somebody is attached, and say how to go on."""
        with self._keep_open:
            self.stop()
        if self.run:
            self.run.sandbox.park(unless_attached=True)
            terminal.note(f"go on with `fumehood chat {self.run.id}`")

    def _run_command(self, name: str, arguments: str) -> None:
        """Carry out one of the commands in `HELP`. Raises `Failure`, or click's usage error."""
        if name == "/help" or arguments == "--help":
            _print_help(name)
            return
        run = self.run
        if not run:
            raise InvalidInput("send a first message before that")
        match name:
            case "/diff":
                _show_diff(run, arguments)
            case "/apply":
                file_commands.apply_changes(
                    run.sandbox, **_parse_flags(file_commands.apply, arguments)
                )
            case "/sync":
                file_commands.sync_edits(run.sandbox, **_parse_flags(file_commands.sync, arguments))
            case "/undo":
                self.stop()
                terminal.note(f"undone: {one_line(run.undo(), 200)}")
                terminal.note("the files are as they were then, and all processes have ended")
            case "/cost":
                _show_cost(run)
            case "/approve" | "/deny":
                run.decide(name == "/approve", arguments)


def _show_turn(run: Run) -> None:
    """Show a run until it comes to rest, and then why, unless the user stopped it."""
    try:
        watching.watch(run, Display(run.id), approval_hint="/approve or /deny")
        outcome = run.outcome()
        if outcome.reason and outcome.status not in ("interrupted", "cancelled"):
            terminal.print_failure(Failure(outcome.reason))
        terminal.say()
    except Failure as failure:
        terminal.print_failure(failure)
    except TimeoutError:
        pass  # Another process has taken the run up.


def _print_help(name: str) -> None:
    """Print the options of /apply if that is the command `name`, and else the list of commands."""
    if name == "/apply":
        context = click.Context(file_commands.apply, info_name=name)
        terminal.say(file_commands.apply.get_help(context))
        return
    terminal.say(terminal.styled("\n".join(f"{word:9} {text}" for word, text in HELP.items())))
    terminal.note("Type while the model works, to steer it. Ctrl-C stops the turn.")


def _show_diff(run: Run, arguments: str) -> None:
    """Print the changes that the user's folder lacks, or every change if an argument is "all"."""
    words = arguments.split()
    flags = [word for word in words if word.lower() != "all"]
    stat = _parse_flags(file_commands.diff, " ".join(flags))["stat"]
    wants_all = flags != words
    if not file_commands.show_diff(run.sandbox, stat, unapplied=not wants_all):
        terminal.note("no changes")


def _show_cost(run: Run) -> None:
    """Print what a run has cost, and its tokens of each kind."""
    details = run.details()
    parts = [terminal.dollars(details.totals["cost"])]
    parts += (f"{count:,} {kind.replace('_', ' ')}" for kind, count in details.usage.items())
    terminal.say(terminal.styled(" · ".join(parts)))


def _parse_flags(command: click.Command, arguments: str) -> dict[str, Any]:
    """Parse a line of flags as a command of the CLI would, whose one argument is the sandbox."""
    try:
        words = shlex.split(arguments)
    except ValueError as error:
        raise InvalidInput(str(error)) from None
    if "--json" in words:
        raise InvalidInput("a chat has no JSON form")
    given = command.make_context(command.name, ["-", *words], help_option_names=[]).params
    return {name: value for name, value in given.items() if name != "name"}
