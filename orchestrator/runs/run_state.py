"""A run's state, which is nothing but its events applied in order."""

import collections
import copy
from collections.abc import Iterable
from typing import Any, NamedTuple, assert_never

from fumehood.orchestrator.api import events
from fumehood.orchestrator.api.events import TOKEN_KINDS, Event
from fumehood.orchestrator.api.replies import Totals
from fumehood.orchestrator.model.formats.model_format import is_assistants
from fumehood.orchestrator.model.usage import estimate_tokens
from fumehood.orchestrator.runs import folder_instructions
from fumehood.orchestrator.runs.repeats import RepeatCounter
from fumehood.orchestrator.runs.spending import Spending
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import Json
from fumehood.tools.spec import Spec

# A turn with one of these stop reasons, and with no call, is the model's final answer.
FINAL_STOPS = ("end_turn", "stop_sequence", "tool_use")
_FINDINGS = "A reviewer checked your work, and did not pass it. Fix what is right in its findings:"
# An undo restores these attributes of `RunState`.
_RESTORED_BY_UNDO = (
    *(
        "uses",
        "results",
        "awaiting",
        "answer",
        "check",
        "context",
        "_continues_reply",
        "_deferred_texts",
        "unsent",
        "given_messages",
    ),
    *("agent", "system", "specs", "handoff", "review", "reviews", "_given_instructions"),
)


class Use(NamedTuple):
    """One tool_use block of a turn, with the id of the call that answers it."""

    call: str
    block_id: str
    name: str
    input: Any
    # This is false if the reply was cut off, or stopped for another reason than to use tools.
    runnable: bool


class UndoPoint(NamedTuple):
    """The state of a run just before one of the user's messages, to which an undo goes back."""

    # This is the user's message.
    text: str
    # The run goes on adding to this list, so only its first `message_count` items count.
    messages: list[Json]
    message_count: int
    request_count: int
    # This has the checkpoint, and the attributes that `_RESTORED_BY_UNDO` names.
    attributes: Json


class RedoPoint(NamedTuple):
    """The state of a run just before an undo, to which a redo goes back."""

    # The undo went back to this point.
    undone: UndoPoint
    # This has the checkpoint, the conversation, and the attributes that the undo has changed.
    attributes: Json


class RunState:
    """All that the model loop needs to go on with a run after any event of its journal."""

    def __init__(self, journal: Iterable[Event] = ()) -> None:
        """Make the state of a run that has had the events in `journal`."""
        # This many events have been applied.
        self.count = 0
        # The system prompt is None until the run has started.
        self.system: str | None = None
        self.specs: dict[str, Spec] = {}
        self.messages: list[Json] = []
        # These are the task and the user's later messages.
        self.requests: list[str] = []
        # The last turn's uses, and their results by call id, stay until every use has a result.
        self.uses: list[Use] = []
        self.results: dict[str, events.CallResult] = {}
        # This use waits for approval.
        self.awaiting: Use | None = None
        # The calls with these ids have been approved or denied.
        self.decided: set[str] = set()
        self.answer = ""
        # The model has given its final answer to the user's last message.
        self.finished = False
        self.check: events.CheckResult | None = None
        self.checks = 0
        self.end: events.End | None = None
        self.turns = 0
        self.calls = 0
        # The conversation takes about this many tokens.
        self.context = 0
        # This is the context window at the last compaction, which the API may have named.
        self.window: int | None = None
        self.checkpoint = 0
        self.usage: collections.Counter[str] = collections.Counter()
        # The cost is None once some tokens have had no known price.
        self.cost: float | None = 0.0
        # `spent` counts from when the budgets last began to count, and `total` from the start.
        # Both include what the children have spent.
        self.spent = Spending()
        self.total = Spending()
        # This much of each child's spending and usage has been journaled, by the child's id.
        self.counted: dict[str, Spending] = {}
        self.counted_usage: dict[str, collections.Counter[str]] = {}
        # These children have not answered yet. The key is the call's id, or "" for a reviewer.
        self.awaited: dict[str, str] = {}
        self.children: list[str] = []
        # This policy was granted at the start.
        self.policy = Policy()
        self.image = ""
        # Someone else's agent has yet to be given these messages.
        self.unsent: list[str] = []
        # These are all the messages that were not typed into such an agent's own terminal.
        self.given_messages: list[str] = []
        self.has_program = False
        # The agent of this name has taken the run over. It is empty before any handoff.
        self.agent = ""
        # A handoff that is due has the next agent's name, and the summary for that agent.
        self.handoff: tuple[str, str] | None = None
        # This is the final review of the answer as it stands.
        self.review: events.Review | None = None
        # There have been this many reviews since the user's last message.
        self.reviews = 0
        self.repeats = RepeatCounter()
        # There is one mark for each message that can be taken back.
        self.marks: list[UndoPoint] = []
        # There is one of these for each undo that can be taken back, until the run goes on.
        self.undos: list[RedoPoint] = []
        # These are the instructions of the project's folders, and the paths of those that the
        # conversation has.
        self._folder_instructions: dict[str, str] = {}
        self._given_instructions: set[str] = set()
        # The files must go back to `checkpoint`, as after an undo, and may not have yet.
        self.owes_rewind = False
        # The next turn carries on a reply that was cut off or empty.
        self._continues_reply = False
        # These texts go to the model once the last turn's uses all have results.
        self._deferred_texts: list[str] = []
        # This is None before the first event, and while the run rests.
        self._last_event_at: float | None = None
        for event in journal:
            self.apply(event)

    @property
    def open_uses(self) -> list[Use]:
        """Return the last turn's uses that have no result yet."""
        return [use for use in self.uses if use.call not in self.results]

    @property
    def finished_turns(self) -> int:
        """Return the number of turns whose calls all have results."""
        return self.turns - 1 if self.uses else self.turns

    @property
    def has_reply(self) -> bool:
        """Return whether the conversation has a reply. An undone one still counts as a turn."""
        return any(map(is_assistants, self.messages))

    @property
    def has_half_an_answer(self) -> bool:
        """Return whether the next turn carries on some words that were cut off."""
        return self._continues_reply and bool(self.answer.strip())

    def totals(self) -> Totals:
        """Return the run's turns, calls, tokens, cost and score so far."""
        tokens = sum(self.usage.values())
        score = events.score_of(self.check) if self.check else None
        return Totals(
            turns=self.turns, calls=self.calls, tokens=tokens, cost=self.cost, score=score
        )

    def apply(self, event: Event) -> None:
        """Change the state by the journal's next event."""
        if self._last_event_at and not self.awaiting and event["type"] != "resumed":
            worked = event.get("worked", max(0, event["at"] - self._last_event_at))
            self.spent.seconds += worked
            self.total.seconds += worked
        self._last_event_at = event["at"]
        self.end = None
        self.count += 1
        if event["type"] != "resumed":
            self.owes_rewind = event["type"] in ("undo", "redo")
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
                self.checks += 1
            case "saved":
                self._on_saved(event)
            case "note":
                self.repeats.note_warning()
                self._add_user_text(event["text"], joins=True)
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
                self._on_undo(event)
            case "redo":
                self._on_redo(event)
            case "end":
                self.end = event
                self._last_event_at = None
            case _:
                assert_never(event)

    def _on_start(self, event: events.Start) -> None:
        """Take the system prompt, tools, policy and checkpoint that the run starts with."""
        self.system = event["system"]
        self.checkpoint = event["checkpoint"]
        self.specs = {spec["name"]: Spec(**spec) for spec in event["tools"]}
        self.policy = Policy.parse(event["policy"])
        self.image = event.get("image", "")
        self.has_program = "program" in event
        self._folder_instructions = event.get("folder_instructions", {})
        # The task is journaled before the start, and an undo of the task must keep the start.
        for mark in self.marks:
            mark.attributes.update(checkpoint=self.checkpoint, system=self.system, specs=self.specs)
        self.context += self._briefing_tokens()

    def _on_saved(self, event: events.FilesSaved) -> None:
        """Take a checkpoint that no result has named, and how someone else's agent has exited."""
        self.checkpoint = event["checkpoint"]
        self.owes_rewind = event.get("is_before_tests", False)
        if "exit_code" in event:
            self.finished = event["exit_code"] == 0
            self.answer = event.get("output", self.answer)
            self.check = None

    def _briefing_tokens(self) -> int:
        """Estimate the tokens of the system prompt and of the tools' descriptions."""
        return estimate_tokens([self.system, [spec.for_model() for spec in self.specs.values()]])

    def _on_handoff(self, event: events.Handoff) -> None:
        """Begin a fresh conversation with the next agent's system prompt and tools."""
        self.agent = event["agent"]
        self.system = event["system"]
        self.handoff = None
        self.specs = {spec["name"]: Spec(**spec) for spec in event["tools"]}
        self.repeats.forget()
        self._restart_conversation(event["text"], window=None)

    def _restart_conversation(self, text: str, window: int | None) -> None:
        """Replace the conversation with one message of `text`, and set the context window."""
        self.messages = []
        self._given_instructions = set()
        self.window = window
        self.context = self._briefing_tokens()
        self._add_user_text(text)

    def _on_review(self, event: events.Review) -> None:
        """Keep a review that passed or was the last, or else give the model its findings."""
        self.awaited.pop("", None)
        self.reviews += 1
        if event["passed"] or event["is_last"]:
            self.review = event
        else:
            self.finished = False
            self._add_user_text(f"{_FINDINGS}\n\n{event['text']}")

    def _on_user(self, event: events.User) -> None:
        """Add a message to the conversation. Unless it is a note, the model must answer anew.

        A message can be undone unless it came as mail, while the run went on.
        """
        if "mail" not in event:
            self.marks.append(self._undo_point_before(event))
        if event.get("mail") != "note":
            self.undos = []
            self.requests.append(event["text"])
            self.finished = False
            self.check = None
            self.review = None
            self.reviews = 0
            self.repeats.forget()
        if not event.get("is_typed"):
            self.unsent.append(event["text"])
            self.given_messages.append(event["text"])
        self._add_user_text(event["text"], joins="mail" in event)

    def _undo_point_before(self, event: events.User) -> UndoPoint:
        """Return what an undo needs to take back a message that is about to be applied."""
        attributes = {name: copy.copy(getattr(self, name)) for name in _RESTORED_BY_UNDO}
        attributes["checkpoint"] = event.get("checkpoint", self.checkpoint)
        return UndoPoint(
            event["text"], self.messages, len(self.messages), len(self.requests), attributes
        )

    def _on_undo(self, event: events.Undo) -> None:
        """Go back to just before the user's last message. What was spent stays counted."""
        mark = self.marks.pop()
        names = (*_RESTORED_BY_UNDO, "messages", "requests", "finished")
        left = {name: getattr(self, name) for name in names}
        left["checkpoint"] = event.get("left", self.checkpoint)
        self.undos.append(RedoPoint(mark, left))
        vars(self).update({name: copy.copy(value) for name, value in mark.attributes.items()})
        self.messages = mark.messages[: mark.message_count]
        self.requests = self.requests[: mark.request_count]
        self.finished = not self.uses

    def _on_redo(self, event: events.Redo) -> None:
        """Go back to just before the last undo. Another undo returns to the files as they are."""
        undone, attributes = self.undos.pop()
        self.marks.append(
            undone._replace(attributes=undone.attributes | {"checkpoint": event["left"]})
        )
        vars(self).update(attributes)

    def _add_user_text(self, text: str, joins: bool = False) -> None:
        """Add text to the conversation in the user's role, once no use lacks a result.

        With `joins`, the text is added to the last message if that is in the user's role too.
        """
        block = {"type": "text", "text": text}
        if self.uses:
            self._deferred_texts.append(text)  # The API wants the results first.
        elif joins and self.messages and self.messages[-1]["role"] == "user":
            self.messages[-1] = {"role": "user", "content": [*self.messages[-1]["content"], block]}
            self.context += estimate_tokens(block)
        else:
            self._add_message("user", [block])

    def _add_message(self, role: str, content: list[Json]) -> None:
        """Append a message to the conversation, and add its estimated tokens to `context`."""
        self.messages.append({"role": role, "content": content})
        self.context += estimate_tokens(content)

    def _on_spent(self, event: events.Spent | events.Turn) -> None:
        """Count an event's tokens, turns and cost, and note which child spent them, if any."""
        used = {kind: event["usage"].get(kind, 0) for kind in TOKEN_KINDS}
        self.usage.update(used)
        cost = event["cost"]
        turns = 1 if event["type"] == "turn" else event.get("turns", 0)
        more = Spending(turns, sum(used.values()), cost or 0)
        self.spent += more
        self.total += more
        child = event.get("run") if event["type"] == "spent" else None
        if child:
            self.counted[child] = self.counted.get(child, Spending()) + more
            self.counted_usage.setdefault(child, collections.Counter()).update(used)
        self.cost = None if self.cost is None or cost is None else self.cost + cost

    def _on_turn(self, event: events.Turn) -> None:
        """Add the model's reply to the conversation, and note its answer and its tool uses."""
        self._on_spent(event)
        self.undos = []
        self.unsent = []
        self.check = None
        content = event["content"]
        reason = event["stop_reason"]
        text = "".join(block["text"] for block in content if block["type"] == "text")
        self.answer = self.answer + text if self._continues_reply else text
        self.turns += 1
        if content:
            self._add_message("assistant", content)
        self.context = sum(event["usage"].get(kind, 0) for kind in TOKEN_KINDS)
        blocks = [block for block in content if block["type"] == "tool_use"]
        self.uses = [
            Use(call, block["id"], block["name"], block["input"], reason == "tool_use")
            for call, block in zip(event["calls"], blocks, strict=True)
        ]
        is_answer = reason in FINAL_STOPS and not self.uses and not event.get("then")
        self.finished = is_answer and not self.has_program
        self._continues_reply = bool(event.get("then"))
        if then := event.get("then"):
            self._add_user_text(then)

    def _on_result(self, event: events.CallResult) -> None:
        """Record a call's result. After a turn's last one, add them all to the conversation."""
        self.calls += 1
        self.results[event["call"]] = event
        self.awaited.pop(event["call"], None)
        use = self.uses[len(self.results) - 1]
        if use.call != event["call"]:  # Results are in order, unless the run was cut short.
            use = next(use for use in self.uses if use.call == event["call"])
        if not self.has_program:
            has_changed_files = event["checkpoint"] not in (None, self.checkpoint)
            self.repeats.count(use.name, use.input, event, has_changed_files)
        if "handoff" in event:
            self.handoff = event["handoff"], use.input["summary"]
        if event["checkpoint"] is not None:
            self.checkpoint = event["checkpoint"]
        if not self.open_uses:
            self._close_turn()

    def _close_turn(self) -> None:
        """Add the last turn's results to the conversation, and then the texts that had to wait."""
        self._add_message("user", [_result_block(use, self.results[use.call]) for use in self.uses])
        instructions = self._due_instructions()
        deferred = self._deferred_texts
        self.uses = []
        self.results = {}
        self._deferred_texts = []
        for text in instructions:
            self._add_user_text(text, joins=True)
        for text in deferred:
            self._add_user_text(text)

    def _due_instructions(self) -> list[str]:
        """Return the instructions of the folders that the last turn was the first to work in."""
        all_files = self._folder_instructions
        waiting = {
            path: all_files[path] for path in all_files if path not in self._given_instructions
        }
        if not waiting:
            return []
        changed = (path for result in self.results.values() for _, path in result["changes"])
        found = folder_instructions.due(waiting, (use.input for use in self.uses), changed)
        self._given_instructions |= found.keys()
        return list(found.values())

    def _on_compact(self, event: events.Compact) -> None:
        """Replace the conversation with its summary."""
        self._restart_conversation(event["text"], event["window"])

    def _on_resumed(self, event: events.Resumed) -> None:
        """Clear what would end a resumed run at once: repeats, spent budgets, a failed check."""
        if self.repeats.has_ignored_warning:
            self.repeats.forget()
        if event["fresh"]:
            self.spent = Spending()
        if self.check and self.check["error"]:
            self.check = None


def _result_block(use: Use, result: events.CallResult) -> Json:
    """Return the tool_result block that gives the model the result of a use."""
    block = {"type": "tool_result", "tool_use_id": use.block_id, "content": result["content"]}
    if result["error"]:
        return block | {"is_error": True}
    return block
