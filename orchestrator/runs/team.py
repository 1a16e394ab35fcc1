"""The other agents that a run may use: how each is offered, and what it is allowed.

A child's id is its parent's, a dot and more. So the ids alone give the tree.
"""

from dataclasses import replace
from typing import Any

from fumehood.orchestrator.runs.agent import Agent
from fumehood.orchestrator.runs.toolbox import ToolChoice
from fumehood.sandbox.allowlist import Rule, covered
from fumehood.sandbox.policy import LIMITS
from fumehood.tools.result import Json
from fumehood.tools.text import one_line

MAX_DEPTH, MAX_AT_ONCE = 2, 8
_OF_A_SUCCESSOR = (
    *("name", "system", "effort", "context_window", "max_reply", "no_instructions"),
    *("subagents", "handoffs"),
)


def parent_of(run: str) -> str:
    return run.rpartition(".")[0]


def may_have_children(run: str) -> bool:
    return run.count(".") < MAX_DEPTH


def narrowed(widest: Json, own: Json) -> Json:
    """The limits and hosts that both allow. What `own` does not name is as in `widest`."""
    both = widest | own
    theirs, ours = ([*map(Rule.parse, keys["allow"])] for keys in (widest, both))
    hosts = [r for r in ours if covered(r, theirs)] + [r for r in theirs if covered(r, ours)]
    limits = {name: min(widest[name], both[name]) for name in LIMITS}
    return limits | {"allow": list(dict.fromkeys(map(str, hosts)))}


def _least(*values: Any) -> Any:
    return min(filter(None, values), default=None)


def _guarded(own: ToolChoice, above: ToolChoice) -> ToolChoice:
    """What needed approval still does, and no call may take longer."""
    guarded = list(dict.fromkeys([*own.guarded, *above.guarded, *above.approve]))
    return replace(own, guarded=guarded, timeout=_least(own.timeout, above.timeout))


def successor(root: Agent, name: str) -> Agent:
    """The run's agent after a handoff. Its budgets, its check and its review stay."""
    if not name:
        return root
    member = Agent.from_json(root.team[name])
    own = {field: getattr(member, field) for field in _OF_A_SUCCESSOR}
    tools = _guarded(member.tools, root.tools)
    return replace(root, **own, model=member.model or root.model, tools=tools)


def child(parent: Agent, member: Agent, policy: Json, tokens: int, cost: float) -> Agent:
    """The agent of a child run, whose parent has spent so much."""
    above, own = parent.budgets, member.budgets
    budgets = replace(
        own,
        max_tokens=_least(own.max_tokens, above.max_tokens and max(above.max_tokens - tokens, 1)),
        max_cost=_least(own.max_cost, above.max_cost and max(above.max_cost - cost, 1e-6)),
    )
    return replace(
        member,
        model=member.model or parent.model,
        tools=_guarded(member.tools, parent.tools),
        policy=policy,
        budgets=budgets,
        team=parent.team,
    )


def tree(runs: list[Any]) -> list[tuple[int, Any]]:
    """The runs with their depths, each child after its parent. Others keep their order."""
    ids, below = {run["id"] for run in runs}, dict[str, list[Any]]()
    for run in runs:
        parent = parent_of(run["id"])
        below.setdefault(parent if parent in ids else "", []).append(run)

    def walk(parent: str, depth: int) -> list[tuple[int, Any]]:
        level = below.get(parent, [])
        level = sorted(level, key=lambda run: run["created"]) if parent else level
        return [pair for run in level for pair in ((depth, run), *walk(run["id"], depth + 1))]

    return walk("", 0)


def outline(runs: list[Any]) -> str:
    """That tree as lines of text."""
    return "\n".join(
        f"{'  ' * depth}{run['id']} {run['status']} · {one_line(run['task'], 70)}"
        for depth, run in tree(runs)
    )
