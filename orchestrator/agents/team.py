"""The other agents that a run may use: how each is offered, and what it is allowed.

A child's id is its parent's, a dot and more. So the ids alone give the tree.
"""

from dataclasses import replace
from typing import Any

from fumehood.orchestrator.agents.agent import Agent
from fumehood.sandbox.contract.allowlist import Rule, covered
from fumehood.sandbox.contract.policy import LIMITS
from fumehood.tools.result import Json
from fumehood.tools.text import one_line

MAX_DEPTH, MAX_AT_ONCE = 2, 8
_OF_A_MODEL = ("model", "effort", "context_window", "max_reply")
_OF_A_SUCCESSOR = (
    *_OF_A_MODEL,
    "name",
    "system",
    "no_instructions",
    "tools",
    "subagents",
    "handoffs",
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


def _below(member: Agent, above: Agent) -> Agent:
    """What needed approval still does, and no call may take longer.

    With no model of its own, it takes the other's, and the settings that go with that.
    """
    own, theirs = member.tools, above.tools
    guarded = list(dict.fromkeys([*own.guarded, *theirs.guarded, *theirs.approve]))
    timeout = min(filter(None, (own.timeout, theirs.timeout)), default=None)
    member = replace(member, tools=replace(own, guarded=guarded, timeout=timeout))
    unset = [name for name in _OF_A_MODEL if getattr(member, name) in ("", getattr(Agent, name))]
    return member if member.model else replace(member, **{n: getattr(above, n) for n in unset})


def successor(root: Agent, name: str) -> Agent:
    """The run's agent after a handoff. Its budgets, its check and its review stay."""
    if not name:
        return root
    member = _below(Agent.from_json(root.team[name]), root)
    return replace(root, **{field: getattr(member, field) for field in _OF_A_SUCCESSOR})


def child(parent: Agent, member: Agent, policy: Json) -> Agent:
    """The agent of a child run."""
    return replace(_below(member, parent), policy=policy, team=parent.team)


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
