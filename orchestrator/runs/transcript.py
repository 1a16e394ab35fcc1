"""Joins the conversations that a run has had, across compactions and handoffs."""

import itertools
from collections.abc import Iterable

from fumehood.orchestrator.api.events import Event
from fumehood.orchestrator.api.replies import Transcript
from fumehood.orchestrator.runs.run_state import RunState
from fumehood.tools.result import Json


def transcript_of(journal: Iterable[Event]) -> Transcript:
    """Return a run's whole conversation, without what was undone."""
    state = RunState()
    ended: list[list[Json]] = []
    for event in journal:
        if event["type"] in ("compact", "handoff"):
            ended.append(state.messages)
        elif event["type"] == "undo":  # It may go back into a conversation that has ended since.
            restored = state.marks[-1].messages
            ended = list(itertools.takewhile(lambda other: other is not restored, ended))  # noqa: B023
        state.apply(event)
    return Transcript(
        system=state.system or "",
        tools=[spec.for_model() for spec in state.specs.values()],
        messages=[*itertools.chain.from_iterable(ended), *state.messages],
    )
