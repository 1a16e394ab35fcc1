"""Fixes what an agent is told and which tools it has: at a run's start, and at a handoff."""

from typing import NamedTuple

from fumehood.orchestrator.agents import team, toolbox
from fumehood.orchestrator.agents.agent import Agent
from fumehood.orchestrator.api import events
from fumehood.orchestrator.model.messages_api import Stopped
from fumehood.orchestrator.project.copy_in import intake
from fumehood.orchestrator.runs import model_text
from fumehood.orchestrator.runs.memory import embeddings
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.policy import Policy, parse_policy
from fumehood.sandbox.contract.protocol import Call
from fumehood.tools.result import Json, Result


class _Briefing(NamedTuple):
    policy: Policy
    system: str
    tools: list[Json]
    instructions: str  # the name of the project's file
    checkpoint: int


def prepare(run: OwnedRun) -> None:
    """Open the sandbox before anything is paid for."""
    if run.state.system is not None:
        if run.first_agent.handoffs:  # an undo or a fork may have gone back past a handoff
            _limit(run, run.state.agent)
        return
    first = intake.calls(run.setup["inputs"])
    if team.parent_of(run.id):  # so that its changes are only its own
        first = [Call(protocol.Rebase(), run.call_id("base"))]
        run.backend.calls.submit(run.id, first, run.lease.token)
    for call in first:
        if _outcome(run, call).error:  # perhaps before a resume, of a fault since mended
            run.backend.calls.submit_again(run.id, call, run.lease.token)
            _outcome(run, call).checked()
    briefing = _brief(run, run.agent)
    start = events.Start(
        type="start",
        model=run.agent.model,
        policy=briefing.policy.to_json(),
        system=briefing.system,
        tools=briefing.tools,
        checkpoint=briefing.checkpoint,
    )
    if briefing.instructions:
        start["instructions"] = briefing.instructions
    run.write(start, answered=[call.id for call in first])


def hand_off(run: OwnedRun, name: str, summary: str) -> None:
    _limit(run, name)
    briefing = _brief(run, agent := team.successor(run.first_agent, name))
    run.write(
        events.Handoff(
            type="handoff",
            agent=name,
            model=agent.model,
            system=briefing.system,
            tools=briefing.tools,
            text=model_text.handed_over(run.state.requests, summary),
        )
    )


def _limit(run: OwnedRun, name: str) -> None:
    """Give the sandbox the limits and hosts of an agent, within those of the first."""
    first, record = run.first_agent, run.backend.sandboxes.get(run.id)
    widest = run.state.policy | {"allow": first.policy.get("allow", ())}
    is_first = name in ("", first.name)
    wanted = team.narrowed(widest, {} if is_first else first.team[name]["policy"])
    if wanted != team.narrowed(run.state.policy | {"allow": ()} | record.policy, {}):
        run.backend.sandboxes.set_policy(run.id, record.policy | wanted)


def _outcome(run: OwnedRun, call: Call) -> Result:
    if result := run.backend.calls.wait(call, None, run.stop, run.report):
        return result
    raise Stopped


def _brief(run: OwnedRun, agent: Agent) -> _Briefing:
    asked = Call(protocol.Survey(run=run.id))
    survey = run.backend.calls.call(run.id, asked, None, run.stop, run.report).checked()
    policy = Policy(**parse_policy(survey.data["policy"]))
    own = agent.own_tools(team.may_have_children(run.id), embeddings.is_installed())
    tools = toolbox.load(run.backend, run.id, agent.tools, run.id, run.stop, own, run.report)
    found = [] if agent.no_instructions else survey.data.get("instructions", [])
    name, instructions = model_text.instructions(*found) if len(found) == 2 else ("", "")
    system = model_text.system(agent, policy, survey.text) + instructions
    specs = [vars(spec) for spec in tools.specs.values()]
    return _Briefing(policy, system, specs, name, survey.checkpoint or 0)
