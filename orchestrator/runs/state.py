"""A run's state, which is nothing but its events applied in order."""

import collections
import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, assert_never

from fumehood.orchestrator import events
from fumehood.orchestrator.backend.journal import Totals
from fumehood.orchestrator.events import Event
from fumehood.orchestrator.model.prices import KINDS
from fumehood.tools.result import Json
from fumehood.tools.spec import Spec

FINAL_STOPS = ("end_turn", "stop_sequence", "tool_use")  # if the turn has no call
_IMAGE_TOKENS = 2000
_UNDONE = ("uses", "results", "awaiting", "answer", "check", "context", "_joins", "_later")


class Use(NamedTuple):
    """One tool_use of a turn."""

    call: str
    block_id: str
    name: str
    input: Any
    runnable: bool  # false if the reply was cut off or stopped for another reason


class Mark(NamedTuple):
    """How things stood before one of the user's messages."""

    text: str
    messages: list[Json]  # it grows later, so only so much of its `length` counts
    length: int
    requests: int
    kept: Json  # the attributes in `_UNDONE`


@dataclass
class Spending:
    """What counts against the budgets. Waits for approval or for an owner are not time."""

    turns: int = 0
    tokens: int = 0
    cost: float = 0.0
    seconds: float = 0.0


class State:
    """What the loop needs to go on from any event."""

    def __init__(self, journal: Iterable[Event] = ()) -> None:
        self.count = 0
        self.system: str | None = None
        self.specs: dict[str, Spec] = {}
        self.messages: list[Json] = []
        self.requests: list[str] = []  # all that the user said
        self.uses: list[Use] = []  # of the last turn, until all have results
        self.results: dict[str, events.CallResult] = {}
        self.awaiting: Use | None = None  # an approval
        self.decided: set[str] = set()
        self.answer = ""
        self.finished = False
        self.check: events.CheckResult | None = None
        self.end: events.End | None = None
        self.turns = self.calls = self.context = 0
        self.window: int | None = None  # learned from the API
        self.checkpoint = 0
        self.usage: collections.Counter[str] = collections.Counter()
        self.cost: float | None = 0.0
        self.spent = Spending()  # since the budgets began to count
        self.marks: list[Mark] = []  # one for each message that can be taken back
        self.owes_rewind = False  # the files may not yet have followed an undo
        self._joins = False  # the next turn carries on a reply that was cut off
        self._later: list[str] = []
        self._at: float | None = None
        for event in journal:
            self.apply(event)

    @property
    def open_uses(self) -> list[Use]:
        return [use for use in self.uses if use.call not in self.results]

    @property
    def finished_turns(self) -> int:
        return self.turns - bool(self.uses)

    def totals(self) -> Totals:
        tokens = sum(self.usage.values())
        return {"turns": self.turns, "calls": self.calls, "tokens": tokens, "cost": self.cost}

    def apply(self, event: Event) -> None:
        if self._at and not self.awaiting and event["type"] != "resumed":
            self.spent.seconds += event.get("worked", max(0, event["at"] - self._at))
        self._at, self.end = event["at"], None
        self.count += 1
        self.owes_rewind = event["type"] == "undo" or (
            self.owes_rewind and event["type"] == "resumed"
        )
        match event["type"]:
            case "start":
                self._on_start(event)
            case "user":
                self._on_user(event)
            case "turn":
                self._on_turn(event)
            case "spent":
                self._on_spent(event)
            case "result":
                self._on_result(event)
            case "approval":
                self.awaiting = next(use for use in self.uses if use.call == event["call"])
            case "decision":
                self.awaiting = None
                self.decided.add(event["call"])
            case "compact":
                self._on_compact(event)
            case "check":
                self.check = event
            case "resumed":
                self._on_resumed(event)
            case "undo":
                self._on_undo()
            case "end":
                self.end, self._at = event, None
            case _:
                assert_never(event)

    def _on_start(self, event: events.Start) -> None:
        self.system, self.checkpoint = event["system"], event["checkpoint"]
        for mark in self.marks:
            mark.kept["checkpoint"] = self.checkpoint
        self.specs = {spec["name"]: Spec(**spec) for spec in event["tools"]}
        self.context += tokens_of([self.system, [spec.for_model() for spec in self.specs.values()]])

    def _on_user(self, event: events.User) -> None:
        if "mail" not in event:
            kept = {name: copy.copy(getattr(self, name)) for name in _UNDONE}
            kept["checkpoint"] = event.get("checkpoint", self.checkpoint)
            self.marks.append(
                Mark(event["text"], self.messages, len(self.messages), len(self.requests), kept)
            )
        if event.get("mail") != "note":
            self.requests.append(event["text"])
            self.finished, self.check = False, None
        self._say(event["text"], joins="mail" in event)

    def _on_undo(self) -> None:
        mark = self.marks.pop()
        vars(self).update(mark.kept)
        self.messages, self.requests = mark.messages[: mark.length], self.requests[: mark.requests]
        self.finished = not self.uses

    def _say(self, text: str, joins: bool = False) -> None:
        block = {"type": "text", "text": text}
        if self.uses:
            self._later.append(text)  # the API wants the results first
        elif joins and self.messages and self.messages[-1]["role"] == "user":
            self.messages[-1] = {"role": "user", "content": [*self.messages[-1]["content"], block]}
            self.context += tokens_of(block)
        else:
            self._add("user", [block])

    def _add(self, role: str, content: list[Json]) -> None:
        self.messages.append({"role": role, "content": content})
        self.context += tokens_of(content)

    def _on_spent(self, event: events.Spent | events.Turn) -> None:
        used = {kind: event["usage"].get(kind, 0) for kind in KINDS}
        self.usage.update(used)
        self.spent.tokens += sum(used.values())
        self.spent.cost += event["cost"] or 0
        cost = event["cost"]
        self.cost = None if self.cost is None or cost is None else self.cost + cost

    def _on_turn(self, event: events.Turn) -> None:
        self._on_spent(event)
        content, reason = event["content"], event["stop_reason"]
        text = "".join(block["text"] for block in content if block["type"] == "text")
        self.answer = self.answer + text if self._joins else text
        self.turns += 1
        self.spent.turns += 1
        if content:
            self._add("assistant", content)
        self.context = sum(event["usage"].get(kind, 0) for kind in KINDS)
        blocks = [block for block in content if block["type"] == "tool_use"]
        self.uses = [
            Use(call, block["id"], block["name"], block["input"], reason == "tool_use")
            for call, block in zip(event["calls"], blocks, strict=True)
        ]
        self.finished = reason in FINAL_STOPS and not self.uses
        self._joins = bool(event.get("then"))
        if then := event.get("then"):
            self._say(then)

    def _on_result(self, event: events.CallResult) -> None:
        self.calls += 1
        self.results[event["call"]] = event
        if event["checkpoint"] is not None:
            self.checkpoint = event["checkpoint"]
        if not self.open_uses:
            self._add("user", [_result_block(use, self.results[use.call]) for use in self.uses])
            later, self.uses, self.results, self._later = self._later, [], {}, []
            for text in later:
                self._say(text)

    def _on_compact(self, event: events.Compact) -> None:
        self.messages, self.window = [], event["window"]
        self.context = tokens_of([self.system, [spec.for_model() for spec in self.specs.values()]])
        self._say(event["text"])

    def _on_resumed(self, event: events.Resumed) -> None:
        if event["fresh"]:
            self.spent = Spending()
        if self.check and self.check["error"]:
            self.check = None


def _result_block(use: Use, result: events.CallResult) -> Json:
    block = {"type": "tool_result", "tool_use_id": use.block_id, "content": result["content"]}
    return block | ({"is_error": True} if result["error"] else {})


def tokens_of(value: Any) -> int:
    """A rough count, on the high side, for what the API has not counted yet."""
    if isinstance(value, dict):
        return (
            _IMAGE_TOKENS if value.get("type") == "image" else 4 + tokens_of(list(value.values()))
        )
    if isinstance(value, list):
        return sum(map(tokens_of, value))
    return len(str(value).encode(errors="replace")) // 3 + 1
