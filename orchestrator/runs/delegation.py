"""Answers the uses of the loop's own tools. Each use has been checked, and approved if need be."""

from fumehood.orchestrator.project import taking
from fumehood.orchestrator.runs import memory, own_tools, team
from fumehood.orchestrator.runs.agent import Agent
from fumehood.orchestrator.runs.children import Children
from fumehood.orchestrator.runs.owned import OwnedRun
from fumehood.orchestrator.runs.state import State, Use
from fumehood.sandbox.protocol import Call, PutFiles
from fumehood.tools.result import Error, Failure, InvalidInput, Result
from fumehood.tools.text import clip, one_line, printable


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
            member = Agent.from_json(run.agent.team[use.name.removeprefix(own_tools.AGENT)])
            children.begin(ids[use.call], use.call, member, use.input["task"].strip)
        ended = children.wait(list(ids.values()))
    return {call: _answer(run, child, ended[child]) for call, child in ids.items()}


def _answer(run: OwnedRun, child: str, state: State | None) -> Result:
    if not state or not (end := state.end):
        return Result.failed("cancelled", f"The sub-agent {child} was removed before it answered.")
    files = taking.summary(run.backend, child) if state.system is not None else []
    note = f"The sub-agent {child} changed no file."
    if files != []:
        listed = f": {one_line(', '.join(files), 1000)}" if files else ", if it has any"
        note = f'To get its changes, call {own_tools.TAKE} with run "{child}"{listed}.'
    text = clip(printable(state.answer).strip(), run.agent.tools.max_output - 2000)
    seconds = round(state.spent.seconds, 2)
    if end["status"] == "done":
        return Result(f"{text}\n[{note}]", seconds=seconds)
    why = one_line(f"The sub-agent did not finish. {end['reason']}", 600)
    error = Error("cancelled" if end["status"] == "cancelled" else "tool_failed", why)
    return Result(f"{text}\n[{why}]\n[{note}]".lstrip(), None, error, seconds=seconds)


def take(run: OwnedRun, use: Use) -> Call:
    """Raises `Failure` at a conflict."""
    if run.backend.calls.knows(use.call):  # an earlier owner sent it, so it is only waited for
        return Call(PutFiles(state="", paths=[], tree="", marked=[]), use.call)
    if (child := use.input["run"]) not in run.state.children or not run.backend.runs.info(child):
        raise InvalidInput(f"There is no sub-agent '{one_line(child, 80)}'.")
    markers, label = use.input.get("markers", False), f"{own_tools.TAKE} {child}"
    return Call(taking.request(run.backend, child, run.id, markers, label=label), use.call)


def recall(run: OwnedRun, use: Use) -> Result:
    try:
        found = memory.recall(run.backend.memories, run.agent.remember or "", use.input["query"])
    except Failure as failure:
        return failure.result()
    return Result(clip(found, run.agent.tools.max_output))
