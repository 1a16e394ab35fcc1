"""Commands that start runs and steer them."""

from __future__ import annotations

import contextlib
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fumehood.orchestrator.agents.agent import AgentChanges
from fumehood.orchestrator.api.requests import MAX_TASK, TerminalSize
from fumehood.orchestrator.cli import common, json_flag, watching
from fumehood.orchestrator.cli.commands import file_commands, trust
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import raw_terminal, terminal
from fumehood.orchestrator.cli.render.display import Display
from fumehood.orchestrator.client.keyword_options import RunOptions
from fumehood.orchestrator.client.run_plan import plan_run
from fumehood.orchestrator.drawing import run_tree
from fumehood.sandbox.config import userfiles
from fumehood.tools.result import Failure, InvalidInput

if TYPE_CHECKING:
    from fumehood.orchestrator.client.run import Run

COMMANDS: list[click.Command] = []
change_flags = common.flags(AgentChanges)
run_argument = click.argument("name", metavar="RUN")
_MAX_BYTES_PER_CHARACTER = 4


def argument_or_stdin(argument: str, what: str) -> str:
    """Return `argument`, or the text on stdin if it is "-". `what` names the text in an error."""
    if argument != "-":
        return argument
    data = userfiles.read_stdin(MAX_TASK * _MAX_BYTES_PER_CHARACTER, what)
    return data.decode("utf-8-sig", "replace")


def terminal_for(run: Run, detach: bool) -> TerminalSize | None:
    """Return the size of the user's terminal, if a run last had one and can have it again."""
    size = None if detach else raw_terminal.size()
    return size if size and run.details().has_terminal else None


def watch_to_end(
    run: Run, detach: bool = False, out: Path | None = None, only_follows: bool = False
) -> int:
    """Show a run until it ends, and return its exit code. With `detach`, only print its id.

    Its workspace is exported to `out`, unless the user stopped the run or it never began. Ctrl-C
    stops the run, unless this command `only_follows` it.
    """
    if detach:
        terminal.print_result({"id": run.id}, run.id)
        return 0
    outcome, has_shown_answer = watching.watch_until_ctrl_c(run, only_follows)
    was_stopped_by_user = outcome.status in ("interrupted", "cancelled")
    if out and not was_stopped_by_user and run.details().has_started:
        try:
            file_commands.export(run.sandbox, out)
        except BaseException:
            terminal.note(
                f"the run {run.id} ended as {outcome.status}; export it with `fumehood cp`"
            )
            raise
    watching.print_outcome(outcome, has_shown_answer)
    return outcome.exit_code


@command(COMMANDS)
@click.argument("task")
@common.out_flag
@common.flags(RunOptions)
def run(task: str, out: Path | None, **flags: Any) -> int:
    """Give the model a task, and watch it work.

    A TASK of - is read from stdin.
    """
    plan = plan_run(argument_or_stdin(task, "the task"), flags, trust.project_policy(flags))
    return watch_to_end(connect().launch(plan), out=out)


@command(COMMANDS)
@click.argument("name", metavar="[RUN]", required=False)
@common.flags(RunOptions, *(name for name in RunOptions.fields() if name != "id"))
def chat(name: str | None, **flags: Any) -> int:
    """Talk with the model, in one warm sandbox.

    With RUN, take that run up again; only the options of `resume` can then be given. Without
    a terminal, each line of stdin is a message or a command.
    """
    from fumehood.orchestrator.cli.chat.conversation import Conversation

    if json_flag.is_set:
        raise InvalidInput("a chat has no JSON form; use `run`, `continue` and `logs --json`")
    if name:
        given = {key: value for key, value in flags.items() if value}
        run = connect().find_run(name)
        if run.details().program:
            if not (size := raw_terminal.size()):
                raise InvalidInput("that agent needs a terminal; in a script, use `continue`")
            return watch_to_end(run.resume(terminal=size, **given))
        conversation = Conversation.take_up(run, AgentChanges.load(given))
    else:
        plan = plan_run("(the first message)", flags, trust.project_policy(flags), warm=True)
        if plan.agent.program:
            raise InvalidInput("that agent has a chat of its own; start it with `fumehood agent`")
        conversation = Conversation.begin(connect(), plan)
    with contextlib.closing(conversation):
        if terminal.is_interactive() and sys.stdout.isatty():
            from fumehood.orchestrator.cli.chat import prompt

            prompt.converse(conversation)
        else:
            conversation.play(sys.stdin)
    return 0


@command(COMMANDS)
@click.argument("task")
@common.flags(RunOptions)
def submit(task: str, **flags: Any) -> int:
    """Queue a task for an orchestrator, and print the run's id."""
    text = argument_or_stdin(task, "the task")
    plan = plan_run(text, flags, trust.project_policy(flags), detach=True)
    return watch_to_end(connect().launch(plan), detach=True)


@command(COMMANDS)
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
@click.option("--messages", is_flag=True, help="Print the conversation as plain messages, in JSON.")
def logs(name: str, follow: bool, messages: bool) -> None:
    """Show what a run has done."""
    run = connect().find_run(name)
    if messages:
        if follow:
            run.wait()
        click.echo(json.dumps(run.transcript()))
        return
    if json_flag.is_set:
        for event in run.events(follow):
            click.echo(json.dumps(event))
        return
    display = Display(run.id, is_transcript=True)
    shows_status = follow and sys.stdout.isatty()
    with watching.status_line(run) if shows_status else contextlib.nullcontext():
        for event in run.events(follow):
            display.show(event)
            if event["type"] == "end":
                terminal.print_result(None, f"{event['status']} {event['reason']}".strip())
            elif event["type"] == "approval" and run.info()["awaiting"] == event["call"]:
                terminal.note(f"waiting for {watching.how_to_approve(run)}")
    if run.children():
        terminal.print_result(None, "\n" + run_tree.outline([run.info(), *run.family()]))


@command(COMMANDS)
@run_argument
@click.option("--timeout", type=float, metavar="SECONDS", help="Give up with exit code 124.")
@common.out_flag
def wait(name: str, timeout: float | None, out: Path | None) -> int:
    """Wait for a run, print its answer, and exit as it did."""
    run = connect().find_run(name)
    if run.info()["status"] == "waiting":
        terminal.note(f"the run waits for {watching.how_to_approve(run)}")
    try:
        run.wait(timeout)
    except TimeoutError as error:
        raise Failure(str(error), "timeout") from None
    # Only the outcome is to be shown, so every event counts as old.
    run.first_new_event = run.info()["events"]
    return watch_to_end(run, out=out)


@command(COMMANDS)
@run_argument
@change_flags
@common.detach_flag
@common.out_flag
def resume(name: str, detach: bool, out: Path | None, **changes: Any) -> int:
    """Go on after a crash, Ctrl-C or a spent budget."""
    run = connect().find_run(name)
    resumed = run.resume(detach=detach, terminal=terminal_for(run, detach), **changes)
    return watch_to_end(resumed, detach, out)


@command(COMMANDS, "continue")
@run_argument
@click.argument("text")
@change_flags
@common.detach_flag
@common.out_flag
def continue_(name: str, text: str, detach: bool, out: Path | None, **changes: Any) -> int:
    """Add a message to a run, and go on.

    A run that is still going on gets it with its next results, and Ctrl-C then leaves it going.
    """
    message = argument_or_stdin(text, "the message")
    run = connect().find_run(name)
    was_going_on = run.info()["owned"]
    resumed = run.resume(message, detach=detach, **changes)
    return watch_to_end(resumed, detach, out, only_follows=was_going_on)


def _decide(name: str, call: str | None, approved: bool, reason: str = "") -> None:
    """Approve or deny a run's waiting call, and say so if no process will go on with the run."""
    client = connect()
    run = client.find_run(name)
    decided = run.decide(approved, reason, call)
    verdict = "approved" if approved else "denied"
    arguments = json.dumps(decided["input"], ensure_ascii=False)
    terminal.print_result(decided, f"{verdict} {decided['tool']} {arguments}")
    info = run.info()
    will_be_taken = info["status"] == "queued" and client.status()["orchestrators"]
    if not (info["owned"] or will_be_taken or info["status"] == "done"):
        terminal.note(f"the run is {info['status']}; go on with `fumehood resume {run.id}`")


@command(COMMANDS)
@run_argument
@click.argument("call", required=False)
def approve(name: str, call: str | None) -> None:
    """Let the call that a run waits on go ahead."""
    _decide(name, call, approved=True)


@command(COMMANDS)
@run_argument
@click.argument("call", required=False)
@click.option("--reason", default="", metavar="TEXT", help="Passed on to the model.")
def deny(name: str, call: str | None, reason: str) -> None:
    """Refuse the call that a run waits on."""
    _decide(name, call, approved=False, reason=reason)


@command(COMMANDS)
@run_argument
def cancel(name: str) -> None:
    """Stop a run, and kill its call."""
    run = connect().find_run(name)
    run.cancel()
    info = run.info()
    terminal.print_result(info, f"{run.id} {info['status']}")
