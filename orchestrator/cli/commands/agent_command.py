"""The command that runs someone else's agent inside a sandbox."""

import dataclasses
import shlex
from pathlib import Path
from typing import Any

import click

from fumehood.orchestrator.agents.agent_program import AgentProgram
from fumehood.orchestrator.cli import common
from fumehood.orchestrator.cli.commands import run_commands, trust
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import raw_terminal
from fumehood.orchestrator.client.keyword_options import RunOptions
from fumehood.orchestrator.client.run_plan import plan_run
from fumehood.sandbox.contract.keeping import Keeping
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import InvalidInput

COMMANDS: list[click.Command] = []
_OPTIONS = (
    *("inputs", "in_secrets", "let_in", "start_from", "id", "model", "model_options"),
    *("check", "check_live", "check_in", "no_instructions"),
    *("max_turns", "max_tokens", "max_time", "max_cost"),
    *Keeping.fields(),
    *Policy.fields(),
)
_AFTER_DASHES = "fumehood.after_dashes"


class _CommandWithOwnArguments(click.Command):
    """A command that keeps all that follows `--` apart from its own arguments."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Put what follows `--` into the context, and parse what comes before it."""
        dashes = args.index("--") if "--" in args else len(args)
        ctx.meta[_AFTER_DASHES] = tuple(args[dashes + 1 :])
        return super().parse_args(ctx, args[:dashes])


@command(COMMANDS, cls=_CommandWithOwnArguments)
@click.argument("name", metavar="[claude|codex|FILE]", required=False)
@click.argument("task", metavar="[PROMPT] [-- ARGUMENTS...]", required=False)
@click.option("-p", "--prompt", metavar="TEXT", help="The same as PROMPT. With -, read stdin.")
@common.detach_flag
@common.out_flag
@common.flags(RunOptions, *_OPTIONS)
def agent(
    name: str | None,
    task: str | None,
    prompt: str | None,
    detach: bool,
    out: Path | None,
    **flags: Any,
) -> int:
    """Run Claude Code, Codex or any other agent inside a sandbox.

    Without a PROMPT it has your terminal, and with one it runs headless. ARGUMENTS go to the
    program. With no name they are the program, which must take its model's address from
    ANTHROPIC_BASE_URL or OPENAI_BASE_URL.
    """
    arguments = click.get_current_context().meta[_AFTER_DASHES]
    if not name and not arguments:
        raise InvalidInput("name an agent, as in `fumehood agent claude`, or give one after --")
    if task is not None and prompt is not None:
        raise InvalidInput("give the prompt only once, and in quotes")
    prompt = task if prompt is None else prompt
    size = raw_terminal.size() if prompt is None and not detach else None
    if name and prompt is None and not size:
        raise InvalidInput(f'there is no terminal, so give a prompt: fumehood agent {name} "..."')
    options = flags | {"agent": name}
    if not name:
        options["program"] = AgentProgram(title=Path(arguments[0]).name or arguments[0])
    plan = plan_run("(no prompt)", options, trust.project_policy(flags), detach=detach)
    program = plan.agent.program
    if not program:
        raise InvalidInput(f"{name} has no [program]; for our own loop, use `fumehood run --agent`")
    title = f"{program.title}, in a terminal" if name else shlex.join(arguments)
    plan = dataclasses.replace(
        plan,
        task=title if prompt is None else run_commands.argument_or_stdin(prompt, "the prompt"),
        is_task_a_title=prompt is None,
        agent=plan.agent.replace(program=program.replace(arguments=program.arguments + arguments)),
        personal_files=() if plan.agent.no_instructions else program.personal_files,
        driving=plan.driving.replace(terminal=size),
    )
    return run_commands.watch_to_end(connect().launch(plan), detach, out)
