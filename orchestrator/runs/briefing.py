"""Fixes what an agent is told and which tools it has: at a run's start, and at a handoff."""

from typing import NamedTuple

from fumehood.orchestrator.agents import team
from fumehood.orchestrator.agents.agent import Agent
from fumehood.orchestrator.api import events
from fumehood.orchestrator.model.stopping import Stopped
from fumehood.orchestrator.runs import model_text, tool_loading
from fumehood.orchestrator.runs.memory import embeddings
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.service.backend.run_setup import lay_input_calls
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.protocol import Call
from fumehood.tools.result import Json, Result


class _Briefing(NamedTuple):
    """What an agent is told, with the policy and the checkpoint that its sandbox had then."""

    policy: Policy
    image: str
    system: str
    tools: list[Json]
    # This names the project's file of instructions that is part of `system`, or is empty.
    instructions: str
    # This has the text of each such file in a folder below the top, by its path.
    folder_instructions: dict[str, str]
    checkpoint: int


def prepare(run: OwnedRun) -> None:
    """Open a run's sandbox and journal its start, before any tokens are paid for.

    A run that has started already only gets the limits of its current agent back. Raises `Failure`
    if the sandbox cannot be made ready, and `Stopped` if the run is to stop.
    """
    if run.state.system is not None:
        if run.first_agent.handoffs:  # An undo or a fork may have gone back past a handoff.
            _apply_agents_limits(run, run.state.agent)
        return
    first_calls = lay_input_calls(run.setup.inputs)
    if team.parent_of(run.id):
        # A child's sandbox gets a new base, so that its changes are only its own.
        first_calls = [Call(protocol.Rebase(), run.call_id("base"))]
        run.backend.calls.submit(run.id, first_calls, run.lease.token)
    for call in first_calls:
        if _wait_for_result(run, call).error:
            # The call may have failed before a resume, of a fault that has since been mended.
            run.backend.calls.submit_again(run.id, call, run.lease.token)
            _wait_for_result(run, call).checked()
    briefing = _make_briefing(run, run.agent)
    start = events.Start(
        type="start",
        model=run.agent.model,
        policy=briefing.policy.model_dump(),
        image=briefing.image,
        system=briefing.system,
        tools=briefing.tools,
        checkpoint=briefing.checkpoint,
    )
    if run.agent.program:
        start["program"] = run.agent.program.title
    if briefing.instructions:
        start["instructions"] = briefing.instructions
    if briefing.folder_instructions:
        start["folder_instructions"] = briefing.folder_instructions
    run.write(start, answered=[call.id for call in first_calls])


def hand_off(run: OwnedRun, name: str, summary: str) -> None:
    """Pass a run to the agent `name`, which starts from the user's messages and `summary`."""
    _apply_agents_limits(run, name)
    agent = team.successor(run.first_agent, name)
    briefing = _make_briefing(run, agent)
    run.write(
        events.Handoff(
            type="handoff",
            agent=name,
            model=agent.model,
            system=briefing.system,
            tools=briefing.tools,
            text=model_text.handoff_message(run.state.requests, summary),
        )
    )


def _apply_agents_limits(run: OwnedRun, name: str) -> None:
    """Give the sandbox the limits and hosts of the named agent, within those of the first agent."""
    first = run.first_agent
    stored = run.backend.sandboxes.get(run.id).policy
    widest = run.state.policy.replace(allow=first.policy.allow)
    own = Policy() if name in ("", first.name) else first.team[name].policy
    wanted = team.narrowed(widest, own)
    current = run.state.policy.replace(allow=()).replace(**stored.given())
    if wanted != team.narrowed(current, Policy()):
        run.backend.sandboxes.set_policy(run.id, stored.replace(**wanted.given()))


def _wait_for_result(run: OwnedRun, call: Call) -> Result:
    """Wait for a submitted call's result. Raises `Stopped` if the run is to stop first."""
    if result := run.backend.calls.wait(call, None, run.stop, run.report):
        return result
    raise Stopped


def _make_briefing(run: OwnedRun, agent: Agent) -> _Briefing:
    """Survey the run's sandbox, and build an agent's system prompt and list of tools.

    Raises `Failure` if the survey fails, or a tool cannot be loaded.
    """
    asked = Call(protocol.Survey(run=run.id))
    survey = run.backend.calls.call(run.id, asked, None, run.stop, run.report).checked()
    policy = Policy.parse(survey.data["policy"])
    image = survey.data.get("image", "")
    if agent.program:  # It brings its own prompt and tools.
        return _Briefing(policy, image, "", [], "", {}, survey.checkpoint or 0)
    own = agent.loop_tools(team.may_have_children(run.id), embeddings.is_installed())
    tools = tool_loading.load(run.backend, run.id, agent.tools, run.report, run.id, run.stop, own)
    system = model_text.system_prompt(agent, policy, survey.text)
    found = {} if agent.no_instructions else survey.data["instructions"]
    in_folders = {path: text for path, text in found.items() if "/" in path}
    name = ""
    for path in found.keys() - in_folders.keys():
        name, instructions = model_text.project_instructions(path, found[path])
        system += instructions
    system += model_text.folders_with_instructions(list(in_folders))
    system += model_text.server_instructions(tools.instructions)
    specs = [vars(spec) for spec in tools.specs.values()]
    return _Briefing(policy, image, system, specs, name, in_folders, survey.checkpoint or 0)
