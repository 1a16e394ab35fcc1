"""Watches a run from a terminal: its events, a status line, approvals, and how it ended."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import select
import signal
import sys
import termios
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from fumehood.orchestrator.api.replies import ACTIVE
from fumehood.orchestrator.cli.render import raw_terminal, terminal
from fumehood.orchestrator.cli.render.display import Display
from fumehood.orchestrator.cli.render.terminal import styled
from fumehood.orchestrator.drawing.amounts import dollars
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line

if TYPE_CHECKING:
    from fumehood.orchestrator.client.run import Outcome, Run


def watch_until_ctrl_c(run: Run, only_follows: bool = False) -> tuple[Outcome, bool]:
    """Show a run's new events until it ends. Ctrl-C stops the run, and kills its call.

    Returns its outcome, and whether its answer has already appeared where stdout goes. If this
    command `only_follows` the run, Ctrl-C is raised instead.
    """
    display = Display(run.id, leaves_answer=True)
    has_terminal = not only_follows and bool(raw_terminal.size()) and run.details().has_terminal
    try:
        if has_terminal:
            _share_terminal(run)
        watch(run, display, how_to_approve(run), asks=terminal.is_interactive())
    except KeyboardInterrupt:
        if only_follows:
            terminal.note(f"\nthe run goes on; `fumehood cancel {run.id}` ends it")
            raise
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C leaves at once.
        terminal.note("\nstopping")
        stop_run(run)
    # The streamed answer went to stderr, which counts only if stdout is the same file.
    has_shown_answer = display.has_shown_answer and os.path.sameopenfile(1, 2)
    return run.outcome(), has_shown_answer or has_terminal


def _share_terminal(run: Run) -> None:
    """Give the user the terminal of someone else's agent, until that has exited or the run rests.

    Raises `KeyboardInterrupt` if the user leaves it.
    """
    terminal.note(f"run {run.id} · every step is saved · Ctrl-] leaves")
    while (size := raw_terminal.size()) and run.info()["status"] in ACTIVE:
        try:
            process = run.join_terminal(size.rows, size.columns)
        except Failure:
            time.sleep(0.1)
            continue
        with process:
            if raw_terminal.join(process):
                raise KeyboardInterrupt
            with contextlib.suppress(Failure):
                process.wait()
                break
            terminal.note("\nthe container was lost")
    # The program has shown its own turns, so only a check is left to show.
    journal = enumerate(run.events(follow=False))
    turns = (number for number, event in journal if event["type"] in ("turn", "result", "start"))
    run.first_new_event = max(turns, default=0) + 1


def stop_run(run: Run) -> None:
    """Interrupt a run whose loop is in this process, and cancel one that is driven elsewhere."""
    run.interrupt()
    run.cancel()  # This does nothing to a run that has come to rest.


def how_to_approve(run: Run) -> str:
    """Return the commands that answer a run's waiting call from another terminal."""
    return f"`fumehood approve {run.id}` or `fumehood deny {run.id}`"


def watch(run: Run, display: Display, approval_hint: str, asks: bool = False) -> None:
    """Show a run's new events until it comes to rest.

    A call that waits for approval is shown with `approval_hint`. With `asks`, the user is also
    asked for the answer at the terminal.
    """
    is_resumed = run.first_new_event > 1
    if is_resumed:
        display.expect(run.details().open_calls)
    journaled = 0
    with status_line(run):
        for event in run.events():
            is_live = "live" in event
            if not is_live:
                journaled += 1
            if event["type"] == "approval" and run.info()["awaiting"] == event["call"]:
                display.show(event)
                terminal.note(f"waiting for {approval_hint}")
                if asks:
                    _ask_for_approval(run, event["call"])
            elif is_live or journaled > run.first_new_event:
                display.show(event)


def _ask_for_approval(run: Run, call: str) -> None:
    """Take the answer to a waiting call at the terminal, unless one comes from elsewhere first."""
    terminal.screen.set_status("")
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # Nothing that was typed earlier is consent.
    click.echo("Run it? [y/N] ", nl=False, err=True)
    while run.info()["awaiting"] == call:
        readable, _, _ = select.select([sys.stdin], [], [], 0.3)
        if readable:
            if answer := sys.stdin.readline():
                run.decide(answer.strip().lower() in ("y", "yes"), call=call)
            return
    click.echo(err=True)


@contextlib.contextmanager
def status_line(run: Run) -> Iterator[None]:
    """For a block, keep a line with the run's time, tokens and cost at the bottom of a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    is_over = threading.Event()
    thread = threading.Thread(target=_update_status, args=(run, is_over), daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join(2)
        terminal.screen.set_status("")


def _update_status(run: Run, is_over: threading.Event) -> None:
    """Redraw the status line twice a second, until `is_over` is set."""
    began = time.monotonic()
    with contextlib.suppress(Failure):
        while not is_over.is_set():
            info = run.info()
            minutes, seconds = divmod(int(time.monotonic() - began), 60)
            text = f"{minutes}:{seconds:02} · {info['tokens']:,} tokens"
            if info["tokens"]:
                text += f" · {dollars(info['cost'])}"
            terminal.screen.set_status("" if info["status"] == "waiting" else text)
            is_over.wait(0.5)


def print_outcome(outcome: Outcome, has_shown_answer: bool) -> None:
    """Print a run's answer as the command's result, and then why it ended and what it used."""
    has_answer = outcome.status in ("done", "failed") and not has_shown_answer
    terminal.print_result(dataclasses.asdict(outcome), outcome.text if has_answer else "")
    if outcome.reason:
        reason = one_line(outcome.reason, 1000)
        if outcome.status in ("stopped", "interrupted", "cancelled", "crashed"):
            reason += f" Go on with `fumehood resume {outcome.id}`."
        terminal.say(styled("fumehood: ", fg="red"), styled(reason))
    if outcome.turns:
        facts = [
            _counted(outcome.turns, "turn"),
            _counted(outcome.calls, "call"),
            _counted(outcome.tokens, "token"),
            dollars(outcome.cost),
            f"run {outcome.id}",
        ]
        terminal.say(
            styled(outcome.status, fg="red" if outcome.exit_code else "green", bold=True),
            styled(f" · {' · '.join(facts)}", dim=True),
        )


def _counted(count: int, noun: str) -> str:
    """Return a number with its noun, such as "1 turn" or "2 turns"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
