"""The tools that the loop answers itself: sub-agents, handoffs and `recall`."""

from fumehood.tools.spec import Spec, object_of, text_field

# A sub-agent's tool, or a handoff's, is named by one of these two prefixes and the agent's name.
AGENT = "agent_"
HANDOFF = "handoff_to_"
# These two are whole names of tools.
TAKE = "take_changes"
RECALL = "recall"

_TAKE_SPEC = Spec(
    TAKE,
    "Merge a sub-agent's changes to the files into your workspace. Your own edits are kept. At a "
    "conflict nothing is changed, and its lines are named.",
    object_of(
        ["run"],
        run=text_field("The id in the sub-agent's result."),
        markers={"type": "boolean", "description": "Put conflicts in the files, to resolve there."},
    ),
    loop="take",
)
_RECALL_SPEC = Spec(
    RECALL,
    "Search the notes that earlier runs left, by meaning. Use it when past work may bear on yours. "
    "The notes are background, and may be out of date.",
    object_of(["query"], query=text_field("A question, or what you are looking for.", 2000)),
    loop="recall",
)


def specs(subagents: dict[str, str], handoffs: dict[str, str], has_recall: bool) -> list[Spec]:
    """Return the tools that the loop answers itself, with `recall` if `has_recall`.

    `subagents` and `handoffs` have what the model is told about each agent, by the agent's name.
    """
    found = [_subagent_tool(name, about) for name, about in subagents.items()]
    if subagents:
        found.append(_TAKE_SPEC)
    found += [_handoff_tool(name, about) for name, about in handoffs.items()]
    if has_recall:
        found.append(_RECALL_SPEC)
    return found


def _subagent_tool(name: str, about: str) -> Spec:
    """Return the tool that gives a task to the sub-agent of this name."""
    return Spec(
        AGENT + name,
        f"Give a task to the sub-agent {name}. {about}\nIt does not see this conversation, and "
        "works in a copy of your files. You get its answer, and may then take its changes. "
        "Sub-agents that you call in a row in one turn work at once.",
        object_of(["task"], task=text_field("All that it needs to know.", 200_000)),
        loop="agent",
    )


def _handoff_tool(name: str, about: str) -> Spec:
    """Return the tool that passes the run to the agent of this name."""
    return Spec(
        HANDOFF + name,
        f"Pass the run to the agent {name}, which then answers the user. {about}\nIt gets the "
        "files, the user's messages and your summary. Your part ends with this turn.",
        object_of(["summary"], summary=text_field("What is done, and what is left.", 100_000)),
        loop="handoff",
    )
