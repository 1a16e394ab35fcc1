"""Answers the uses of the loop's own tools. Each use has been checked, and approved if need be."""

from fumehood.orchestrator.agents import loop_tools, team
from fumehood.orchestrator.agents.agent import Agent
from fumehood.orchestrator.project.diff import merge_sandboxes
from fumehood.orchestrator.runs.children.child_runs import Children
from fumehood.orchestrator.runs.ending import child_answer
from fumehood.orchestrator.runs.memory import notes
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.runs.run_state import State, Use
from fumehood.sandbox.contract.protocol import Call, PutFiles
from fumehood.tools.result import Failure, InvalidInput, Result
from fumehood.tools.text import clip, one_line


def check(state: State, use: Use) -> None:
    """Raises `InvalidInput` for a blank task, one sub-agent too many, or a second handoff."""
    kind = state.specs[use.name].loop
    earlier = state.uses[: state.uses.index(use)]
    count = sum(u.name in state.specs and state.specs[u.name].loop == kind for u in earlier)
    if kind == "agent" and count >= team.MAX_AT_ONCE:
        raise InvalidInput(f"A turn may call {team.MAX_AT_ONCE} sub-agents. Call this one later.")
    if kind == "agent" and not use.input["task"].strip():
        raise InvalidInput("The task is blank.")
    if kind == "handoff" and state.handoff:
        raise InvalidInput("The run has been passed on already.")


def subagents(run: OwnedRun, children: Children, uses: list[Use]) -> dict[str, Result]:
    """They work at once. The results are by call."""
    ids = {use.call: f"{run.id}.{'-'.join(use.call.split('-')[-2:])}" for use in uses}
    with children.together():
        for use in uses:
            member = Agent.from_json(run.agent.team[use.name.removeprefix(loop_tools.AGENT)])
            children.begin(ids[use.call], use.call, member, use.input["task"].strip)
        ended = children.wait(list(ids.values()))
    return {call: child_answer(run, child, ended[child]) for call, child in ids.items()}


def take(run: OwnedRun, use: Use) -> Call:
    """Raises `Failure` at a conflict."""
    if run.backend.calls.knows(use.call):  # an earlier owner sent it, so it is only waited for
        return Call(PutFiles(state="", paths=[], tree="", marked=[]), use.call)
    if (child := use.input["run"]) not in run.state.children or not run.backend.runs.info(child):
        raise InvalidInput(f"There is no sub-agent '{one_line(child, 80)}'.")
    markers, label = use.input.get("markers", False), f"{loop_tools.TAKE} {child}"
    return Call(merge_sandboxes.request(run.backend, child, run.id, markers, label=label), use.call)


def recall(run: OwnedRun, use: Use) -> Result:
    try:
        found = notes.recall(run.backend.memories, run.agent.remember or "", use.input["query"])
    except Failure as failure:
        return failure.result()
    return Result(clip(found, run.agent.tools.max_output))
