"""A run's state, which is nothing but its events applied in order."""

import collections
import copy
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, assert_never

from fumehood.orchestrator.api import events
from fumehood.orchestrator.api.events import Event
from fumehood.orchestrator.model.prices import KINDS
from fumehood.orchestrator.service.backend.journal import Totals
from fumehood.tools.result import Json
from fumehood.tools.spec import Spec

FINAL_STOPS = ("end_turn", "stop_sequence", "tool_use")  # if the turn has no call
_IMAGE_TOKENS = 2000
_SLEEPS = re.compile(r"\bsleep\b")  # a call that waits is polling, which may fail many times
_FINDINGS = "A reviewer checked your work, and did not pass it. Fix what is right in its findings:"
_UNDONE = (
    *("uses", "results", "awaiting", "answer", "check", "context", "_joins", "_later"),
    *("agent", "system", "specs", "handoff", "review", "reviews"),
)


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

    def __add__(self, other: "Spending") -> "Spending":
        """With another's turns, tokens and cost. Its time passed beside ours, so that stays."""
        sums = (self.turns + other.turns, self.tokens + other.tokens, self.cost + other.cost)
        return Spending(*sums, self.seconds)

    def __sub__(self, other: "Spending") -> "Spending":
        return self + Spending(-other.turns, -other.tokens, -other.cost)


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
        self.total = Spending()  # since the start; both have the children's in them
        self.counted: dict[str, Spending] = {}  # of each child, so far
        self.counted_usage: dict[str, collections.Counter[str]] = {}
        self.awaited: dict[str, str] = {}  # children that have not answered, by their calls
        self.children: list[str] = []
        self.policy: Json = {}  # as it was granted at the start
        self.agent = ""  # that has taken the run over
        self.handoff: tuple[str, str] | None = None  # the next such agent, and its summary
        self.review: events.Review | None = None  # of the answer as it stands
        self.reviews = 0  # since the user's last message
        self.repeats = self.warned_at = 0  # how often the last call has failed in just that way
        self._failures: collections.Counter[int] = collections.Counter()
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

    @property
    def has_half_an_answer(self) -> bool:
        """Whether the next turn carries on some words that were cut off."""
        return self._joins and bool(self.answer.strip())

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
            case "note":
                self.warned_at = self.repeats
                self._say(event["text"], joins=True)
            case "child":
                self.awaited[event["call"]] = event["run"]
                self.children.append(event["run"])
            case "review":
                self._on_review(event)
            case "handoff":
                self._on_handoff(event)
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
        self.specs = {spec["name"]: Spec(**spec) for spec in event["tools"]}
        self.policy = event["policy"]
        for mark in self.marks:
            mark.kept.update(checkpoint=self.checkpoint, system=self.system, specs=self.specs)
        self.context += self._briefing()

    def _briefing(self) -> int:
        return tokens_of([self.system, [spec.for_model() for spec in self.specs.values()]])

    def _on_handoff(self, event: events.Handoff) -> None:
        self.agent, self.system, self.handoff = event["agent"], event["system"], None
        self.specs = {spec["name"]: Spec(**spec) for spec in event["tools"]}
        self.messages, self.window, self.context = [], None, self._briefing()
        self._forget_failures()
        self._say(event["text"])

    def _on_review(self, event: events.Review) -> None:
        self.awaited.pop("", None)
        self.reviews += 1
        if event["passed"] or event["is_last"]:
            self.review = event
        else:
            self.finished = False
            self._say(f"{_FINDINGS}\n\n{event['text']}")

    def _forget_failures(self) -> None:
        self._failures.clear()
        self.repeats = self.warned_at = 0

    def _count_failure(self, use: Use, result: events.CallResult) -> None:
        if not result["error"]:
            self._forget_failures()
        elif not _SLEEPS.search(asked := json.dumps(use.input).replace("\\n", " ")):
            self._failures[key := hash((use.name, asked, str(result["content"])))] += 1
            self.repeats = max(self.repeats, self._failures[key])

    def _on_user(self, event: events.User) -> None:
        if "mail" not in event:
            kept = {name: copy.copy(getattr(self, name)) for name in _UNDONE}
            kept["checkpoint"] = event.get("checkpoint", self.checkpoint)
            self.marks.append(
                Mark(event["text"], self.messages, len(self.messages), len(self.requests), kept)
            )
        if event.get("mail") != "note":
            self.requests.append(event["text"])
            self.finished, self.check, self.review, self.reviews = False, None, None, 0
            self._forget_failures()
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
        cost, turns = event["cost"], 1 if event["type"] == "turn" else event.get("turns", 0)
        more = Spending(turns, sum(used.values()), cost or 0)
        self.spent, self.total = self.spent + more, self.total + more
        if event["type"] == "spent" and (child := event.get("run")):
            self.counted[child] = self.counted.get(child, Spending()) + more
            self.counted_usage.setdefault(child, collections.Counter()).update(used)
        self.cost = None if self.cost is None or cost is None else self.cost + cost

    def _on_turn(self, event: events.Turn) -> None:
        self._on_spent(event)
        content, reason = event["content"], event["stop_reason"]
        text = "".join(block["text"] for block in content if block["type"] == "text")
        self.answer = self.answer + text if self._joins else text
        self.turns += 1
        if content:
            self._add("assistant", content)
        self.context = sum(event["usage"].get(kind, 0) for kind in KINDS)
        blocks = [block for block in content if block["type"] == "tool_use"]
        self.uses = [
            Use(call, block["id"], block["name"], block["input"], reason == "tool_use")
            for call, block in zip(event["calls"], blocks, strict=True)
        ]
        self.finished = reason in FINAL_STOPS and not self.uses and not event.get("then")
        self._joins = bool(event.get("then"))
        if then := event.get("then"):
            self._say(then)

    def _on_result(self, event: events.CallResult) -> None:
        self.calls += 1
        self.results[event["call"]] = event
        self.awaited.pop(event["call"], None)
        use = self.uses[len(self.results) - 1]
        if use.call != event["call"]:  # results are in order, unless the run was cut short
            use = next(use for use in self.uses if use.call == event["call"])
        self._count_failure(use, event)
        if "handoff" in event:
            self.handoff = event["handoff"], use.input["summary"]
        if event["checkpoint"] is not None:
            self.checkpoint = event["checkpoint"]
        if not self.open_uses:
            self._add("user", [_result_block(use, self.results[use.call]) for use in self.uses])
            later, self.uses, self.results, self._later = self._later, [], {}, []
            for text in later:
                self._say(text)

    def _on_compact(self, event: events.Compact) -> None:
        self.messages, self.window, self.context = [], event["window"], self._briefing()
        self._say(event["text"])

    def _on_resumed(self, event: events.Resumed) -> None:
        if self.warned_at and self.repeats >= 2 * self.warned_at:  # it was stopped for that
            self._forget_failures()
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
