"""What a run's other agents are allowed, and how their runs form a tree.

A child's id is its parent's, a dot and more. So the ids alone give the tree.
"""

from fumehood.orchestrator.agents.agent import Agent
from fumehood.sandbox.contract.allowlist import covered
from fumehood.sandbox.contract.policy import LIMITS, Policy

# Sub-agents can be nested this many levels deep.
MAX_DEPTH = 2
# One turn may call this many sub-agents.
MAX_AT_ONCE = 8
_MODEL_SETTINGS = ("model", "effort", "context_window", "max_reply")
_TAKEN_FROM_A_SUCCESSOR = (
    *_MODEL_SETTINGS,
    *("name", "system", "no_instructions", "tools", "subagents", "handoffs"),
)


def parent_of(run: str) -> str:
    """Return the id of a run's parent, or an empty string if the run is no child."""
    return run.rpartition(".")[0]


def may_have_children(run: str) -> bool:
    """Return whether a run is near enough to the top of its tree to start children."""
    return run.count(".") < MAX_DEPTH


def narrowed(widest: Policy, own: Policy) -> Policy:
    """Return a policy of only the limits and hosts that both `widest` and `own` allow.

    Where `own` was given no value, the value of `widest` stands.
    """
    wished = widest.replace(**own.given())
    hosts = [rule for rule in wished.rules if covered(rule, widest.rules)]
    hosts += [rule for rule in widest.rules if covered(rule, wished.rules)]
    limits = {name: min(getattr(widest, name), getattr(wished, name)) for name in LIMITS}
    return Policy.parse(limits | {"allow": list(map(str, hosts))})


def _bound_by(member: Agent, above: Agent) -> Agent:
    """Return a member that needs every approval, and keeps every timeout, of the agent above it.

    With no model of its own, it takes the other's, and the settings that go with that.
    """
    guarded = (*member.tools.guarded, *above.tools.guarded, *above.tools.approve)
    timeout = min(filter(None, (member.tools.timeout, above.tools.timeout)), default=None)
    tools = member.tools.replace(guarded=tuple(dict.fromkeys(guarded)), timeout=timeout)
    if member.model:
        return member.replace(tools=tools)
    inherited = {
        name: getattr(above, name)
        for name in _MODEL_SETTINGS
        if getattr(member, name) in ("", Agent.fields()[name].default)
    }
    return member.replace(tools=tools, **inherited)


def successor(first: Agent, name: str) -> Agent:
    """Return a run's agent after a handoff to `name`, or with no name its first agent.

    The run's budgets, its check and its review stay.
    """
    if not name:
        return first
    member = _bound_by(first.team[name], first)
    return first.replace(**{field: getattr(member, field) for field in _TAKEN_FROM_A_SUCCESSOR})


def child(parent: Agent, member: Agent, policy: Policy) -> Agent:
    """Return the agent for a child run: `member` of the parent's team, under `policy`.

    The child keeps the parent's approvals, timeout and team.
    """
    return _bound_by(member, parent).replace(policy=policy, team=parent.team)
