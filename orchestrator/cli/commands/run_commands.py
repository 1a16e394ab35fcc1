"""Commands that start runs and steer them."""

from __future__ import annotations

import contextlib
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fumehood.orchestrator.agents import agent, team
from fumehood.orchestrator.cli import common
from fumehood.orchestrator.cli.commands import file_commands, trust
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import display, terminal
from fumehood.orchestrator.model.prices import dollars
from fumehood.orchestrator.project.start_options import CHECK_INPUTS, RUN_ID, secrets_in
from fumehood.tools.result import Failure, InvalidInput

if TYPE_CHECKING:
    from fumehood.orchestrator.client.run import Run

COMMANDS: list[click.Command] = []
budgets = common.flags(agent.CHANGEABLE)
agent_flags = common.flags(agent.OPTIONS | CHECK_INPUTS)
run_argument = click.argument("name", metavar="RUN")


def _text(words: str) -> str:
    return sys.stdin.buffer.read().decode("utf-8-sig", "replace") if words == "-" else words


def see_through(run: Run, detach: bool = False, out: Path | None = None) -> int:
    if detach:
        terminal.result({"id": run.id}, run.id)
        return 0
    outcome, has_shown_answer = display.follow(run)
    if out and outcome.exit_code != 130 and run.state().system is not None:
        try:
            file_commands.export(run.sandbox, out)
        except BaseException:
            terminal.note(
                f"the run {run.id} ended as {outcome.status}; export it with `fumehood cp`"
            )
            raise
    return display.conclude(outcome, has_shown_answer)


@command(COMMANDS)
@common.image
def demo(**flags: Any) -> int:
    """Watch a scripted model fix a bug. Needs no API key."""
    from fumehood.orchestrator.cli.commands import demo

    terminal.say(
        terminal.styled(
            "A scripted model, not Claude. The queue, the container and the results are real.",
            fg="yellow",
        )
    )
    with demo.started(connect(), trust.with_project_policy(flags)) as run:
        code = see_through(run)
    terminal.note("next: `fumehood diff last`, `fumehood report last`, `fumehood doctor`")
    return code


@command(COMMANDS)
@click.argument("task")
@common.start
@common.out
@common.flags(RUN_ID)
@agent_flags
def run(task: str, out: Path | None, **flags: Any) -> int:
    """Give the model a task, and watch it work.

    A TASK of - is read from stdin.
    """
    return see_through(
        connect().start(_text(task), defaults=trust.project_policy(flags), **flags), out=out
    )


@command(COMMANDS)
@click.argument("name", metavar="[RUN]", required=False)
@common.start
@agent_flags
def chat(name: str | None, **flags: Any) -> None:
    """Talk with the model, in one warm sandbox.

    With RUN, take that run up again; only the options of `resume` can then be given. Without
    a terminal, each line of stdin is a message or a command.
    """
    from fumehood.orchestrator.cli.chat.conversation import Conversation

    if terminal.as_json:
        raise InvalidInput("a chat has no JSON form; use `run`, `continue` and `logs --json`")
    given, client = {key: value for key, value in flags.items() if value}, connect()
    if name:
        conversation = Conversation.take_up(client.find_run(name), given)
    else:
        conversation = Conversation.begin(client, given | {"defaults": trust.project_policy(flags)})
    with contextlib.closing(conversation):
        if terminal.is_interactive() and sys.stdout.isatty():
            from fumehood.orchestrator.cli.chat import prompt

            prompt.converse(conversation)
        else:
            conversation.play(sys.stdin)


@command(COMMANDS)
@click.argument("task")
@common.start
@common.flags(RUN_ID)
@agent_flags
def submit(task: str, **flags: Any) -> int:
    """Queue a task for an orchestrator, and print the run's id."""
    return see_through(
        connect().submit(_text(task), defaults=trust.project_policy(flags), **flags), True
    )


@command(COMMANDS)
@click.argument("tasks", type=click.Path(path_type=Path))
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    help="For each task's result, patch and transcript.",
)
@click.option(
    "-j", "--jobs", type=click.IntRange(1, 1000), default=4, help="Tasks at once. Default: 4."
)
@common.inputs
@agent_flags
def batch(tasks: Path, out: Path, jobs: int, max_cost: str | None, **flags: Any) -> int:
    """Run a JSON Lines file of tasks. Run it again to go on.

    Here --max-cost caps the whole batch; the key max_cost in a line caps that task.
    """
    from fumehood.orchestrator.evals.batch import Batch
    from fumehood.orchestrator.evals.task_file import read_items

    secrets = secrets_in({name: flags.pop(name) for name in ("in_secrets", "let_in")})
    flags = {name: value for name, value in flags.items() if value is not None}
    cap = None if max_cost is None else agent.OPTIONS["max_cost"].parse(max_cost, "max_cost")
    todo = read_items(tasks, flags, trust.project_policy(flags))
    client = connect()
    client.backend.report = lambda text: None if text.startswith("copied") else terminal.note(text)
    work = Batch(client, todo, out, cap, secrets)

    def progress(result: dict[str, Any]) -> None:
        count = f"[{len(work.results)}/{len(todo)}] {result['id']} "
        outcome = terminal.styled(
            f"{result['status']} {result['reason']}".strip(),
            fg="red" if result["exit_code"] else "green",
        )
        terminal.say(
            terminal.styled(count),
            outcome,
            terminal.styled(f" · {dollars(work.cost)} so far", dim=True),
        )

    work.run(jobs, progress)
    failed, left = (
        sum(bool(r["exit_code"]) for r in work.results.values()),
        len(todo) - len(work.results),
    )
    totals = {
        "tasks": len(todo),
        "done": len(work.results) - failed,
        "failed": failed,
        "left": left,
    }
    counts = f"{totals['done']} done, {failed} failed, {left} left"
    text = f"{counts} · {dollars(work.cost)} · {out}/results.jsonl"
    terminal.result(totals | {"cost": work.cost}, text)
    if left:
        terminal.note("the cost cap was reached; raise it and run the same command to go on")
    return 3 if left else int(bool(failed))


@command(COMMANDS)
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
def logs(name: str, follow: bool) -> None:
    """Show what a run has done."""
    run = connect().find_run(name)
    screen = display.Display(run, err=False)
    has_status = follow and not terminal.as_json and sys.stdout.isatty()
    with display.status_line(run) if has_status else contextlib.nullcontext():
        for event in run.events(follow):
            if terminal.as_json:
                click.echo(json.dumps(event))
            elif event["type"] == "end":
                terminal.result(None, f"{event['status']} {event['reason']}".strip())
            else:
                screen.show(event)
    if not terminal.as_json and run.children():
        terminal.result(None, "\n" + team.outline([run.info(), *run.backend.runs.family(run.id)]))


@command(COMMANDS)
@run_argument
@click.option("--timeout", type=float, metavar="SECONDS", help="Give up with exit code 124.")
@common.out
def wait(name: str, timeout: float | None, out: Path | None) -> int:
    """Wait for a run, print its answer, and exit as it did."""
    run = connect().find_run(name)
    if run.info()["status"] == "waiting":
        terminal.note(f"the run waits for `fumehood approve {run.id}` or `fumehood deny {run.id}`")
    try:
        run.wait(timeout)
    except TimeoutError as error:
        raise Failure(str(error), "timeout") from None
    run.first_new = run.info()["events"]
    return see_through(run, out=out)


@command(COMMANDS)
@run_argument
@budgets
@common.detach
@common.out
def resume(name: str, detach: bool, out: Path | None, **changes: Any) -> int:
    """Go on after a crash, Ctrl-C or a spent budget."""
    return see_through(connect().find_run(name).resume(detach=detach, **changes), detach, out)


@command(COMMANDS, "continue")
@run_argument
@click.argument("text")
@budgets
@common.detach
@common.out
def continue_(name: str, text: str, detach: bool, out: Path | None, **changes: Any) -> int:
    """Add a message to a run, and go on.

    A run that is still going on gets it with its next results.
    """
    return see_through(
        connect().find_run(name).resume(_text(text), detach=detach, **changes), detach, out
    )


def _decide(name: str, call: str | None, approved: bool, reason: str = "") -> None:
    run = connect().find_run(name)
    decision = run.decide(approved, reason, call)
    shown = json.dumps(decision["input"], ensure_ascii=False)
    terminal.result(decision, f"{'approved' if approved else 'denied'} {decision['tool']} {shown}")
    info = run.info()
    served = info["status"] == "queued" and run.backend.runs.orchestrators()
    if not (info["owned"] or served or info["status"] == "done"):
        terminal.note(f"the run is {info['status']}; go on with `fumehood resume {run.id}`")


@command(COMMANDS)
@run_argument
@click.argument("call", required=False)
def approve(name: str, call: str | None) -> None:
    """Let the call that a run waits on go ahead."""
    _decide(name, call, True)


@command(COMMANDS)
@run_argument
@click.argument("call", required=False)
@click.option("--reason", default="", metavar="TEXT", help="Passed on to the model.")
def deny(name: str, call: str | None, reason: str) -> None:
    """Refuse the call that a run waits on."""
    _decide(name, call, False, reason)


@command(COMMANDS)
@run_argument
def cancel(name: str) -> None:
    """Stop a run, and kill its call."""
    run = connect().find_run(name)
    run.cancel()
    terminal.result(info := run.info(), f"{run.id} {info['status']}")
