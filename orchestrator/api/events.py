"""Every event of a run. To a program they are plain dicts, told apart by their "type".

A run's state is nothing but its journaled events, applied in order. Live events are only shown to
those who follow the run.
"""

from typing import Any, Literal, NotRequired, TypedDict

from fumehood.tools.result import ErrorCode, Json

Usage = dict[str, int]  # tokens, under the names of the Messages API
EndStatus = Literal["done", "failed", "stopped", "interrupted", "cancelled"]


class _Journaled(TypedDict, total=False):
    at: float  # when it was written; every stored event has this
    worked: float  # seconds since the last event, by a clock that does not jump


class User(_Journaled):
    """The task, or a later message."""

    type: Literal["user"]
    text: str
    checkpoint: NotRequired[int]  # the sandbox's, when a later message was sent
    mail: NotRequired[Literal["message", "note"]]  # it came while the run went on; a note is ours


class Start(_Journaled):
    """The sandbox is open. What the model is told is fixed from here on."""

    type: Literal["start"]
    model: str
    policy: Json
    system: str
    tools: list[Json]
    checkpoint: int
    instructions: NotRequired[str]  # the project's file that is part of `system`


class Turn(_Journaled):
    """A reply of the model, with an id for each of its tool_use blocks."""

    type: Literal["turn"]
    content: list[Json]
    stop_reason: str
    calls: list[str]
    then: str | None  # what the model is told next, if its reply was cut off or empty
    usage: Usage
    cost: float | None


class Spent(_Journaled):
    """Tokens of a request that gave no turn: a summary, a reply thrown away, or a child's."""

    type: Literal["spent"]
    why: str
    usage: Usage
    cost: float | None
    stop_details: NotRequired[Json]  # of a refusal: its category and explanation
    run: NotRequired[str]  # the child that spent them
    turns: NotRequired[int]  # of that child


class ErrorFields(TypedDict):
    """An `Error`."""

    code: ErrorCode
    message: str


class ResultFields(_Journaled):
    """A `Result`, less its `data`."""

    call: str
    success: bool
    is_error: bool
    content: str | list[Json]
    error: ErrorFields | None
    network: list[Json]
    changes: list[list[str]]
    checkpoint: int | None
    seconds: float


class CallResult(ResultFields):
    """The answer to one tool_use."""

    type: Literal["result"]
    tool: str
    handoff: NotRequired[str]  # the agent that takes over after this turn


class CheckResult(ResultFields):
    """The outcome of `--check`."""

    type: Literal["check"]
    command: str


class Approval(_Journaled):
    """A call waits for a person."""

    type: Literal["approval"]
    call: str
    tool: str
    input: Any


class Decision(_Journaled):
    """That person's answer."""

    type: Literal["decision"]
    call: str
    approved: bool
    reason: str


class Compact(_Journaled):
    """The conversation starts afresh with this text."""

    type: Literal["compact"]
    text: str
    window: int


class Note(_Journaled):
    """fumehood warns the model that it keeps repeating a call that fails."""

    type: Literal["note"]
    text: str


class Child(_Journaled):
    """A child run begins: a sub-agent for a `call`, or with none the reviewer."""

    type: Literal["child"]
    call: str
    run: str
    agent: str
    task: str  # its start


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
    fresh: bool  # the budgets count anew


class Undo(_Journaled):
    """The last message is taken back, with all that followed it. The files go back too."""

    type: Literal["undo"]
    checkpoint: int


class End(_Journaled):
    """The run has come to rest. It can be resumed."""

    type: Literal["end"]
    status: EndStatus
    reason: str
    exit_code: int


class _Live(TypedDict):
    live: NotRequired[Literal[True]]  # every live event that a follower gets has this


class Output(_Live):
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


class Progress(_Live):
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
    | Approval
    | Decision
    | Compact
    | Note
    | Child
    | Review
    | Handoff
    | Resumed
    | Undo
    | End
)
LiveEvent = Output | Text | Thinking | Progress | Checking
