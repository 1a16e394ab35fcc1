"""The tools that the loop answers itself: sub-agents, handoffs and `recall`."""

from fumehood.tools.result import Json
from fumehood.tools.spec import Spec, object_of, text_field

AGENT, HANDOFF, TAKE, RECALL = "agent_", "handoff_to_", "take_changes", "recall"

_TAKE = Spec(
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
_RECALL = Spec(
    RECALL,
    "Search the notes that earlier runs left, by meaning. Use it when past work may bear on yours. "
    "The notes are background, and may be out of date.",
    object_of(["query"], query=text_field("A question, or what you are looking for.", 2000)),
    loop="recall",
)


def specs(
    team: dict[str, Json], subagents: list[str], handoffs: list[str], recalls: bool
) -> list[Spec]:
    def about(name: str) -> str:
        return str(team[name]["description"] or (team[name]["system"] or "")[:300]).strip()

    agents = [
        Spec(
            AGENT + name,
            f"Give a task to the sub-agent {name}. {about(name)}\nIt does not see this "
            "conversation, and works in a copy of your files. You get its answer, and may then "
            "take its changes. Sub-agents that you call in a row in one turn work at once.",
            object_of(["task"], task=text_field("All that it needs to know.", 200_000)),
            loop="agent",
        )
        for name in subagents
    ]
    successors = [
        Spec(
            HANDOFF + name,
            f"Pass the run to the agent {name}, which then answers the user. {about(name)}\nIt "
            "gets the files, the user's messages and your summary. Your part ends with this turn.",
            object_of(["summary"], summary=text_field("What is done, and what is left.", 100_000)),
            loop="handoff",
        )
        for name in handoffs
    ]
    return [*agents, *[_TAKE] * bool(agents), *successors, *[_RECALL] * recalls]
