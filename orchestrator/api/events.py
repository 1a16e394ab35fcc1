"""Every event of a run. To a program they are plain dicts, told apart by their "type".

A run's state is nothing but its journaled events, applied in order. Live events are only shown to
those who follow the run. Pydantic validates each event as it is read from the journal.
"""

import hashlib
import json
from typing import Annotated, Any, Literal, NotRequired

import pydantic
from typing_extensions import TypedDict

from fumehood.orchestrator.api.exit_codes import INFRASTRUCTURE
from fumehood.tools.result import ErrorCode, Json, NetworkAttempt

# Counts of tokens, under the names in `TOKEN_KINDS`, which are those of the Messages API.
Usage = dict[str, int]
TOKEN_KINDS = (
    "input_tokens",
    "output_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
)
EndStatus = Literal["done", "failed", "stopped", "interrupted", "cancelled"]
# A run stops at one of its own budgets, or at the one that it shares with other runs.
BudgetKind = Literal["own", "shared"]


@pydantic.with_config(extra="allow")
class _Journaled(TypedDict, total=False):
    """The fields of every journaled event. Those that a later release has added are passed on."""

    # When the event was written. Every stored event has this.
    at: float
    # The seconds since the last event, by a clock that does not jump.
    worked: float


class User(_Journaled):
    """The task, or a later message."""

    type: Literal["user"]
    text: str
    # A later message has the number of the sandbox's checkpoint at the time when it was sent.
    checkpoint: NotRequired[int]
    # The text came while the run went on. A "note" is fumehood's, and a "message" the user's.
    mail: NotRequired[Literal["message", "note"]]
    # The user typed the text into the terminal of someone else's agent, which has it already.
    is_typed: NotRequired[bool]


class Start(_Journaled):
    """The sandbox is open. What the model is told is fixed from here on."""

    type: Literal["start"]
    model: str
    # The fields of the `Policy` that was granted, and of each tool's `Spec`.
    policy: Json
    system: str
    tools: list[Json]
    checkpoint: int
    # The id of the sandbox's image. Releases before 0.3.0 did not record that.
    image: NotRequired[str]
    # Someone else's agent of this name takes the turns, with a prompt and tools of its own.
    program: NotRequired[str]
    # The name of the project's file that is part of `system`.
    instructions: NotRequired[str]
    # The instructions of folders below the top, by their file's path. Each is given to the model
    # when it first works in that folder.
    folder_instructions: NotRequired[dict[str, str]]


class Turn(_Journaled):
    """A reply of the model, with an id for each of its tool_use blocks."""

    type: Literal["turn"]
    content: list[Json]
    stop_reason: str
    calls: list[str]
    # What the model is told next, if its reply was cut off or empty.
    then: str | None
    usage: Usage
    cost: float | None
    # The model that someone else's agent has asked.
    model: NotRequired[str]


class Spent(_Journaled):
    """Tokens of a request that gave no turn: a summary, a reply thrown away, or a child's."""

    type: Literal["spent"]
    why: str
    usage: Usage
    cost: float | None
    # The category and the explanation of a refusal.
    stop_details: NotRequired[Json]
    # The child that spent the tokens, and its turns.
    run: NotRequired[str]
    turns: NotRequired[int]
    # What the model said and called, in a request that someone else's agent made on the side.
    text: NotRequired[str]


class ErrorFields(TypedDict):
    """The fields of an `Error`."""

    code: ErrorCode
    message: str


class ResultFields(_Journaled):
    """The fields of a `Result`, less its `data`, with the id of its call."""

    call: str
    success: bool
    is_error: bool
    content: str | list[Json]
    error: ErrorFields | None
    network: list[NetworkAttempt]
    changes: list[list[str]]
    checkpoint: int | None
    seconds: float


class CallResult(ResultFields):
    """The answer to one tool_use."""

    type: Literal["result"]
    tool: str
    # The agent that takes over after this turn.
    handoff: NotRequired[str]


class CheckResult(ResultFields):
    """The outcome of `--check`."""

    type: Literal["check"]
    command: str
    # From 0 to 1. Releases before 0.3.0 did not record this, or the next.
    score: NotRequired[float]
    # The command never got as far as testing anything, as when it is mistyped.
    is_broken: NotRequired[bool]


def score_of(check: CheckResult) -> float:
    """Return a check's score, from 0 to 1."""
    return check.get("score", 0.0 if check["error"] else 1.0)


class FilesSaved(_Journaled):
    """The conversation so far goes with this checkpoint, which no call's result has named."""

    type: Literal["saved"]
    checkpoint: int
    # These are as in a result, for what has happened since the last checkpoint of the journal.
    changes: NotRequired[list[list[str]]]
    network: NotRequired[list[NetworkAttempt]]
    # Hidden tests go into the run's own sandbox next, so it must come back to this checkpoint.
    is_before_tests: NotRequired[bool]
    # Someone else's agent has exited with this code, and this is the end of what it printed.
    exit_code: NotRequired[int]
    output: NotRequired[str]


class Approval(_Journaled):
    """A call waits for a person to approve it."""

    type: Literal["approval"]
    call: str
    tool: str
    input: Any


def fingerprint_of(tool: str, arguments: Any) -> str:
    """Return the SHA-256 of a call's tool and input, as a JSON list with sorted keys."""
    return hashlib.sha256(json.dumps([tool, arguments], sort_keys=True).encode()).hexdigest()


class Decision(_Journaled):
    """A person has approved or denied a call."""

    type: Literal["decision"]
    call: str
    approved: bool
    reason: str
    # Who decided. Releases before 0.3.0 did not record that.
    by: NotRequired[str]


class Compact(_Journaled):
    """The conversation starts afresh with this text."""

    type: Literal["compact"]
    text: str
    window: int


class RepeatWarning(_Journaled):
    """fumehood warns the model that it keeps making a call that gives the same result."""

    type: Literal["note"]
    text: str


class ChildStarted(_Journaled):
    """A child run begins: a sub-agent for a `call`, or with none the reviewer."""

    type: Literal["child"]
    call: str
    run: str
    agent: str
    # The start of the child's task.
    task: str


class Review(_Journaled):
    """The reviewer's answer. Unless it `passed` or `is_last`, the model gets it and goes on."""

    type: Literal["review"]
    run: str
    passed: bool
    is_last: bool
    text: str


class Handoff(_Journaled):
    """Another agent takes over, in a fresh conversation that starts with this text."""

    type: Literal["handoff"]
    agent: str
    model: str
    system: str
    tools: list[Json]
    text: str


class Resumed(_Journaled):
    """A process has taken the run up."""

    type: Literal["resumed"]
    # The budgets count anew from here.
    fresh: bool


class Undo(_Journaled):
    """The last message is taken back, with all that followed it. The files go back too."""

    type: Literal["undo"]
    checkpoint: int
    # The files were at this checkpoint just before. Releases before 0.3.0 did not record that.
    left: NotRequired[int]


class Redo(_Journaled):
    """The last undo is taken back. The files go to `checkpoint`, from the one that they `left`."""

    type: Literal["redo"]
    checkpoint: int
    left: int


class End(_Journaled):
    """The run has come to rest. It can be resumed."""

    type: Literal["end"]
    status: EndStatus
    reason: str
    exit_code: int
    # Which budget ran out, if the status is "stopped". Releases before 0.3.0 did not record that.
    budget: NotRequired[BudgetKind]


def was_cut_short(end: End) -> bool:
    """Return whether Ctrl-C or an outage ended a run, so that it should be taken up again."""
    return end["status"] == "interrupted" or end["exit_code"] == INFRASTRUCTURE


class _Live(TypedDict):
    """The field that marks an event which is not kept. Every one that a follower gets has it."""

    live: NotRequired[Literal[True]]


class CallOutput(_Live):
    """Some of what a running call prints."""

    type: Literal["output"]
    call: str
    text: str


class Text(_Live):
    """Some of the model's reply as it comes, after `offset` characters of it."""

    type: Literal["text"]
    offset: int
    text: str


class Thinking(_Live):
    """Some of the API's summary of what the model thinks."""

    type: Literal["thinking"]
    text: str


class ProgressNote(_Live):
    """Why a call waits, or what a child is doing."""

    type: Literal["progress"]
    text: str


class Checking(_Live):
    """`--check` has begun."""

    type: Literal["checking"]
    command: str


Event = (
    User
    | Start
    | Turn
    | Spent
    | CallResult
    | CheckResult
    | FilesSaved
    | Approval
    | Decision
    | Compact
    | RepeatWarning
    | ChildStarted
    | Review
    | Handoff
    | Resumed
    | Undo
    | Redo
    | End
)
LiveEvent = CallOutput | Text | Thinking | ProgressNote | Checking
# This is what pydantic is given to validate a journal.
EventList = list[Annotated[Event, pydantic.Discriminator("type")]]
