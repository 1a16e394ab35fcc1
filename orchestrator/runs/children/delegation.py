"""Answers the uses of the loop's own tools. Each use has been checked, and approved if need be."""

from fumehood.orchestrator.agents import loop_tools, team
from fumehood.orchestrator.project.diff import merge_sandboxes
from fumehood.orchestrator.runs.children.child_runs import Children
from fumehood.orchestrator.runs.ending import child_answer
from fumehood.orchestrator.runs.memory import notes
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.runs.run_state import RunState, Use
from fumehood.sandbox.contract.protocol import Call, PutFiles
from fumehood.tools.result import Failure, InvalidInput, Result
from fumehood.tools.text import clip, one_line


def check_use(state: RunState, use: Use) -> None:
    """Refuse a use of a loop's tool that the current turn cannot have.

    Raises `InvalidInput` for a blank task, one sub-agent too many, or a second handoff.
    """
    kind = state.specs[use.name].loop
    earlier = state.uses[: state.uses.index(use)]
    earlier_kinds = [state.specs[other.name].loop for other in earlier if other.name in state.specs]
    if kind == "agent" and earlier_kinds.count(kind) >= team.MAX_AT_ONCE:
        raise InvalidInput(f"A turn may call {team.MAX_AT_ONCE} sub-agents. Call this one later.")
    if kind == "agent" and not use.input["task"].strip():
        raise InvalidInput("The task is blank.")
    if kind == "handoff" and state.handoff:
        raise InvalidInput("The run has been passed on already.")


def run_subagents(run: OwnedRun, children: Children, uses: list[Use]) -> dict[str, Result]:
    """Run a sub-agent for each use, all at once. Return their results by call id."""
    ids = {use.call: _child_id(run.id, use.call) for use in uses}
    with children.together():
        for use in uses:
            member = run.agent.team[use.name.removeprefix(loop_tools.AGENT)]
            children.begin(ids[use.call], use.call, member, use.input["task"].strip)
        ended = children.wait(list(ids.values()))
    return {call: child_answer(run, child, ended[child]) for call, child in ids.items()}


def _child_id(parent: str, call: str) -> str:
    """Return the id of the sub-agent that answers a call, in the form PARENT.TURN-POSITION."""
    turn_and_position = call.split("-")[-2:]
    return f"{parent}.{'-'.join(turn_and_position)}"


def take_changes_call(run: OwnedRun, use: Use) -> Call:
    """Return the call that merges a sub-agent's changes into the run's sandbox.

    Raises `Failure` at a conflict, or if the use names no sub-agent of this run.
    """
    if run.backend.calls.knows(use.call):  # An earlier owner sent it, so it is only waited for.
        return Call(PutFiles(state="", paths=[], tree="", marked=[]), use.call)
    child = use.input["run"]
    if child not in run.state.children or not run.backend.runs.info(child):
        raise InvalidInput(f"There is no sub-agent '{one_line(child, 80)}'.")
    merged = merge_sandboxes.request(run.files, child, run.id, use.input.get("markers", False))
    return Call(run.files.take_request(run.id, merged, f"{loop_tools.TAKE} {child}"), use.call)


def recall(run: OwnedRun, use: Use) -> Result:
    """Answer a use of `recall` with the closest notes of earlier runs, or a failed result."""
    try:
        found = notes.recall(run.backend.memories, run.agent.remember or "", use.input["query"])
    except Failure as failure:
        return failure.result()
    return Result(clip(found, run.agent.tools.max_output))
