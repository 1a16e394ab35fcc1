"""Divides a run's journal into steps. A step is a turn of the model, with all that followed it."""

import dataclasses
from collections.abc import Iterable, Iterator

from fumehood.orchestrator.api.events import TOKEN_KINDS, Event
from fumehood.tools.result import Json, Result


@dataclasses.dataclass
class ShownCall:
    """A tool_use of the model, with what has come of it so far."""

    id: str
    tool: str
    input: Json
    result: Result | None = None
    decision: Event | None = None


@dataclasses.dataclass
class RunStep:
    """The turn of a number, and the events up to the next. Step 0 is what precedes the first."""

    number: int
    # The sandbox was at these checkpoints before the turn, and after its own work.
    checkpoint_before: int
    checkpoint: int
    # A person has since taken the files to this checkpoint, as by an undo or by a write.
    later_checkpoint: int | None = None
    # These are the model's blocks of text and of thinking.
    words: list[Json] = dataclasses.field(default_factory=list)
    calls: dict[str, ShownCall] = dataclasses.field(default_factory=dict)
    # These events are neither the turn nor about one of its calls.
    other_events: list[Event] = dataclasses.field(default_factory=list)
    seconds: float = 0
    tokens: int = 0
    cost: float | None = None
    has_changes: bool = False

    @property
    def is_finished(self) -> bool:
        """Return whether every call has a result, so that a fork can start here."""
        return all(call.result for call in self.calls.values())

    def add(self, event: Event) -> None:
        """Take in the next event that belongs to this step."""
        if event["type"] not in ("user", "resumed", "decision"):  # Those end a wait for a person.
            self.seconds += event.get("worked", 0)
        self._follow_checkpoint(event)
        if event["type"] == "result" or event["type"] == "saved":
            self.has_changes |= bool(event.get("changes"))
        if event["type"] == "turn":
            self._add_turn(event["content"], event["calls"])
            self.tokens = sum(event["usage"].get(kind, 0) for kind in TOKEN_KINDS)
            self.cost = event["cost"]
        elif event["type"] == "result" and event["call"] in self.calls:
            self.calls[event["call"]].result = Result.from_json(event)
        elif event["type"] == "decision" and event["call"] in self.calls:
            self.calls[event["call"]].decision = event
        else:
            self.other_events.append(event)

    def _follow_checkpoint(self, event: Event) -> None:
        """Note the checkpoint that an event names, as the turn's own or as a later one."""
        checkpoint = checkpoint_of(event)
        if checkpoint is None:
            return
        if event["type"] == "start":
            self.checkpoint_before = self.checkpoint = checkpoint
            self.later_checkpoint = None
        elif event["type"] == "result" or (event["type"] == "saved" and not self.later_checkpoint):
            self.checkpoint = checkpoint
            self.later_checkpoint = None
        else:
            self.later_checkpoint = checkpoint

    def _add_turn(self, content: list[Json], call_ids: list[str]) -> None:
        """Take the words and the calls of the model's reply."""
        self.words = [block for block in content if block["type"] in ("text", "thinking")]
        uses = (block for block in content if block["type"] == "tool_use")
        for call_id, use in zip(call_ids, uses, strict=True):
            self.calls[call_id] = ShownCall(call_id, use["name"], use["input"])


def checkpoint_of(event: Event) -> int | None:
    """Return the checkpoint that the run's files are at after an event, if the event names one."""
    checkpoint = event.get("checkpoint")
    return checkpoint if isinstance(checkpoint, int) else None


def steps_of(events: Iterable[Event], number: int = 0) -> Iterator[RunStep]:
    """Yield the steps of some events of a journal, of which the first is in the step `number`."""
    step = None
    for event in events:
        if not step:
            step = RunStep(number, 0, 0)
        elif event["type"] == "turn":
            yield step
            start = step.checkpoint if step.later_checkpoint is None else step.later_checkpoint
            step = RunStep(step.number + 1, start, start)
        step.add(event)
    if step:
        yield step
