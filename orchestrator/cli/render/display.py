"""Shows a run as it happens, and asks for approvals."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, assert_never

import click

from fumehood.orchestrator.agents.toolbox import summary
from fumehood.orchestrator.api import events
from fumehood.orchestrator.cli.render import edits, terminal
from fumehood.orchestrator.cli.render.terminal import styled
from fumehood.orchestrator.model.prices import dollars
from fumehood.tools.result import Failure, Result
from fumehood.tools.text import one_line, printable, readable

if TYPE_CHECKING:
    from fumehood.orchestrator.client.run import Outcome, Run

_HEAD, _TAIL, _LIVE_LINES, _EDIT_LINES = 2, 6, 200, 30


class Display:
    """Prints events as they come. Without `err` it is a transcript, on stdout and uncut.

    If it `keeps_answer`, the model's last words are left for the result, unless they were streamed.
    """

    def __init__(self, run: Run, err: bool = True, keeps_answer: bool = True) -> None:
        self._run, self._err, self._keeps_answer = run, err, keeps_answer and err
        self._calls: list[tuple[str, Any]] = []  # of this turn, still without a result
        self._streamed = ""  # of the reply that is coming
        self.has_shown_answer = self._has_thought = False
        self._announced, self._partial, self._live = False, "", 0

    def show(self, event: events.Event | events.LiveEvent) -> None:
        match event["type"]:
            case "start":
                self._on_start(event)
            case "user":
                if not self._err or event.get("mail") == "note":
                    self._say(styled(f"> {event['text']}", fg="magenta"))
            case "text":
                self._on_text(event["offset"], event["text"])
            case "thinking":
                self._on_thinking(event["text"])
            case "note":
                self._say(
                    styled("the model was warned that it repeats a failing call", fg="yellow")
                )
            case "child":
                self._on_child(event)
            case "review":
                verdict, colour = (
                    ("passed", "green") if event["passed"] else ("did not pass", "red")
                )
                self._line(*event["text"].split("\n")[-40:])
                self._say(styled(f"  the review {verdict}", fg=colour))
            case "handoff":
                self._say(styled(f"{event['agent']} takes over · {event['model']}", bold=True))
            case "undo":
                self._say(styled("the last message was taken back", dim=True))
            case "progress":
                self._say(styled(event["text"], dim=True))
            case "spent":
                self._streamed = ""
                if (why := event["why"]) not in ("summary", "stopped", "child"):
                    self._say(styled(f"the model gave no usable reply: {why}", fg="yellow"))
            case "compact":
                self._say(styled("the context was compacted", dim=True))
            case "turn":
                self._on_turn(event)
            case "output":
                self._on_output(event["text"])
            case "result":
                self._on_result(Result.from_json(event))
            case "checking":
                self.expect([("check", {"command": event["command"]})])
            case "check":
                self.expect([("check", {"command": event["command"]})])
                self._on_result(Result.from_json(event))
            case "approval":
                self._on_approval(event)
            case "decision":
                self._say(styled("  approved" if event["approved"] else "  denied", dim=True))
            case "resumed" | "end":
                pass
            case _:
                assert_never(event)

    def expect(self, calls: list[tuple[str, Any]]) -> None:
        """Name the calls whose results come next, each with its input."""
        self._calls = calls
        self._announce()

    def _say(self, *parts: str) -> None:
        terminal.say(*parts, err=self._err)

    def _on_start(self, event: events.Start) -> None:
        allow = event["policy"]["allow"]
        network = f"network: {', '.join(allow)}" if allow else "no network"
        self._say(
            styled(f"run {self._run.id}", bold=True),
            styled(f" · {event['model']} · {network}", dim=True),
        )
        if name := event.get("instructions"):
            self._say(styled(f"the model gets the project's instructions from {name}", dim=True))

    def _on_child(self, event: events.Child) -> None:
        if not event["call"]:
            self._say("\n", styled("▸ review", fg="cyan", bold=True))
        task = f": {one_line(event['task'], 70)}" * bool(event["call"])
        self._say(styled(f"  {event['run']} is {event['agent']}{task}", dim=True))

    def _on_thinking(self, text: str) -> None:
        if text := text if self._has_thought else text.lstrip():
            terminal.screen.stream(
                styled("\n" * (not self._has_thought) + text, dim=True), self._err
            )
            self._has_thought = True

    def _on_text(self, offset: int, text: str) -> None:
        if offset == len(self._streamed):  # or else some was missed, and the turn will have it all
            is_first = not self._streamed.strip()
            self._streamed += text
            if self._streamed.strip():
                if is_first:
                    terminal.screen.end_line()
                terminal.screen.stream(
                    printable(f"\n{text.lstrip()}" if is_first else text), self._err
                )

    def _on_turn(self, event: events.Turn) -> None:
        uses = [block for block in event["content"] if block["type"] == "tool_use"]
        words = "".join(block["text"] for block in event["content"] if block["type"] == "text")
        streamed, self._streamed, self._has_thought = self._streamed.strip(), "", False
        if streamed and words.strip().startswith(streamed):
            terminal.screen.stream(printable(words.strip()[len(streamed) :]), self._err)
        elif words and (uses or not self._keeps_answer):
            self._say("\n", styled(words.strip()))
        terminal.screen.end_line()
        self.has_shown_answer = bool(streamed) and words.strip().startswith(streamed)
        self.expect([(use["name"], use["input"]) for use in uses])

    def _announce(self) -> None:
        if self._calls and not self._announced:
            name, arguments = self._calls[0]
            self._say(
                styled(f"▸ {one_line(name, 64)}", fg="cyan", bold=True),
                styled(f" {summary(arguments, 100)}"),
            )
            self._announced = True

    def _on_output(self, text: str) -> None:
        *lines, partial = (self._partial + text).split("\n")
        self._partial = partial[-2000:]
        for line in lines:
            self._live += 1
            if self._live <= _LIVE_LINES or line is lines[-1]:  # a flood is only sampled
                self._line(readable(line))

    def _line(self, *lines: str) -> None:
        if lines:  # in one write, as a long run's transcript has very many
            cut = (f"  │ {text[:300]}{'…' * (len(text) > 300)}" for text in lines)
            self._say(styled("\n".join(cut), dim=True))

    def _on_result(self, result: Result) -> None:
        error = result.error
        if self._calls and not error and (changed := edits.lines_of(*self._calls[0])):
            most = _EDIT_LINES if self._err else len(changed)
            more = [f"@@ {len(changed) - most:,} more lines"] * (len(changed) > most)
            shown = (terminal.diff_line(line[:300], "  │ ") for line in changed[:most] + more)
            self._say("\n".join(shown))
        elif not self._live and not self._partial:
            body = (
                result.text.replace(f"[{error.message}]", "").removeprefix(error.message)
                if error
                else result.text
            )
            lines = [line for line in body.rstrip().split("\n") if line and line != "(no output)"]
            if self._err and len(lines) > _HEAD + _TAIL + 1:
                lines[_HEAD:-_TAIL] = [f"… {len(lines) - _HEAD - _TAIL} more lines"]
            self._line(*lines)
        elif self._partial:
            self._line(readable(self._partial))
        terminal.show_refusals(result.network, "  ")
        mark = (
            styled(f"  ✗ {error.code}: {one_line(error.message, 300)}", fg="red")
            if error
            else styled("  ✓", fg="green")
        )
        self._say(mark, styled(f" ({result.seconds:.2f} s)", dim=True))
        self._calls, self._announced, self._partial, self._live = self._calls[1:], False, "", 0
        self._announce()

    def _on_approval(self, event: events.Approval) -> None:
        terminal.preview(event["tool"], event["input"])
        if not self._run.backend.runs.verdict(self._run.id, event["call"]):
            elsewhere = f"`fumehood approve {self._run.id}` or `fumehood deny {self._run.id}`"
            is_chat = self._err and not self._keeps_answer
            terminal.note(f"waiting for {'/approve or /deny' if is_chat else elsewhere}")


def _ask(run: Run, call: str) -> None:
    """Take an answer at the terminal, unless one comes from elsewhere first."""
    import termios

    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # nothing typed earlier counts as consent
    click.echo("Run it? [y/N] ", nl=False, err=True)
    while run.info()["status"] == "waiting" and not run.backend.runs.verdict(run.id, call):
        if select.select([sys.stdin], [], [], 0.3)[0]:
            if answer := sys.stdin.readline():
                run.decide(answer.strip().lower() in ("y", "yes"), call=call)
            return
    click.echo(err=True)


@contextlib.contextmanager
def status_line(run: Run) -> Iterator[None]:
    """Show the time, the tokens and the cost so far, on a terminal."""
    over, began = threading.Event(), time.monotonic()

    def tick() -> None:
        with contextlib.suppress(Failure):
            while not over.is_set():
                info, (minutes, seconds) = run.info(), divmod(int(time.monotonic() - began), 60)
                cost = f" · {dollars(info['cost'])}" * bool(info["tokens"])
                text = f"{minutes}:{seconds:02} · {info['tokens']:,} tokens{cost}"
                terminal.screen.status("" if info["status"] == "waiting" else text)
                over.wait(0.5)

    if not sys.stderr.isatty():
        yield
        return
    (thread := threading.Thread(target=tick, name="status", daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        thread.join(2)
        terminal.screen.status("")


def follow(run: Run) -> tuple[Outcome, bool]:
    """Show a run from where this command came in. Ctrl-C stops it, and kills its call.

    Also returns whether its answer has already appeared where stdout goes.
    """
    display = Display(run)
    try:
        watch(run, display, asks=terminal.is_interactive())
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C leaves at once
        terminal.note("\nstopping")
        if run.join(0):
            run.cancel()
        run.interrupt()
    return run.outcome(), display.has_shown_answer and os.path.sameopenfile(1, 2)


def watch(run: Run, display: Display, asks: bool) -> None:
    """Until the run comes to rest. If it `asks`, approvals are taken at the terminal."""
    state = run.state() if run.first_new > 1 else None
    if state and state.open_uses:  # a resumed turn
        display.expect([(use.name, use.input) for use in state.open_uses])
    index = 0
    with status_line(run):
        for event in run.events():
            index += "live" not in event
            if event["type"] == "approval" and not run.backend.runs.verdict(run.id, event["call"]):
                display.show(event)
                if asks:
                    terminal.screen.status("")
                    _ask(run, event["call"])
            elif index > run.first_new or "live" in event:
                display.show(event)


def conclude(outcome: Outcome, has_shown_answer: bool = False) -> int:
    has_answer = outcome.status in ("done", "failed") and not has_shown_answer
    terminal.result(dataclasses.asdict(outcome), outcome.text * has_answer)
    summarise(outcome)
    return outcome.exit_code


def summarise(outcome: Outcome) -> None:
    if outcome.reason:
        resumable = outcome.exit_code in (3, 130) or outcome.status == "crashed"
        hint = f" Go on with `fumehood resume {outcome.id}`." * resumable
        terminal.say(styled("fumehood: ", fg="red"), styled(one_line(outcome.reason, 1000) + hint))
    if outcome.turns:
        counts = [
            f"{n:,} {what}{'s' * (n != 1)}"
            for n, what in (
                (outcome.turns, "turn"),
                (outcome.calls, "call"),
                (outcome.tokens, "token"),
            )
        ]
        terminal.say(
            styled(outcome.status, fg="red" if outcome.exit_code else "green", bold=True),
            styled(
                f" · {' · '.join(counts)} · {dollars(outcome.cost)} · run {outcome.id}", dim=True
            ),
        )
