"""The requests and replies that only HTTP has, where `Api` takes plain arguments or bytes."""

from typing import Annotated

import pydantic
from typing_extensions import TypedDict

from fumehood.orchestrator.agents.toolbox import ToolChoice
from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.accounts import Scope
from fumehood.orchestrator.api.requests import ApiRequest
from fumehood.sandbox.config.models import Model
from fumehood.sandbox.contract.protocol import Changed
from fumehood.sandbox.contract.records import Source
from fumehood.tools.result import Error, Json, NetworkAttempt

_Index = Annotated[int, pydantic.Field(ge=0, le=10**12)]


class Identity(Model):
    """Whose a token is, and what it may do."""

    user: str
    tenant: str
    scopes: tuple[Scope, ...]


class SessionTerms(Model):
    """How often a client must be heard from, so that its unnamed sandboxes stay."""

    renew_seconds: float


class TakeSetupFrom(ApiRequest):
    """The sandbox that has a newer set-up's result."""

    source: str


class ParkSandbox(ApiRequest):
    """Whether a sandbox that somebody is attached to is only saved."""

    unless_attached: bool = False


class LoadTools(ApiRequest):
    """Tools to describe, with the text of their files."""

    choice: ToolChoice = pydantic.Field(default_factory=ToolChoice)


class WatchedToolCall(requests.ToolCall):
    """One use of a tool."""

    # If true, a reply in frames has samples of a command's output as it comes.
    live: bool = False


class ProgramWithInput(requests.RunProgram):
    """A program to run in order with the sandbox's other calls, apart from the shell."""

    stdin: str = ""
    # If true, `stdin` and the reply's output are in base64. Otherwise they are text, in UTF-8.
    base64: bool = False
    # If true, a reply in frames has the output as it comes.
    live: bool = False


class ProgramEnd(Model):
    """How a program ended. In a reply in frames, its output has come before."""

    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool
    error: Error | None
    network: list[NetworkAttempt]
    notes: list[str]


class CancelCall(ApiRequest):
    """The Idempotency-Key with which a tool or a program was started."""

    key: str


class Attach(ApiRequest):
    """A program to start beside the calls, a port to connect to, or an agent's terminal."""

    to: requests.AttachTarget


class ListChangedFiles(ApiRequest):
    """Which changes to list. With `folders`, only what is in those is listed."""

    view: requests.FileView
    folders: list[str] = pydantic.Field(default_factory=list)


class ChangedFiles(TypedDict):
    """How a workspace differs from what went in, and where the inputs came from."""

    changes: list[Changed]
    sources: list[Source]


class ReadStoredFiles(ApiRequest):
    """Stored files to send as a file stream. Each path starts with n for now, or b for before."""

    view: requests.FileView
    paths: list[str]
    with_content: bool = True


class ExportPath(ApiRequest):
    """A path to send as a file stream, with all that is below it."""

    checkpoint: _Index
    path: str


class AppliedTarget(ApiRequest):
    """A folder or a branch, as the client names it."""

    target: str


class AppliedRecord(AppliedTarget):
    """The client's record of what a folder or a branch has been given."""

    record: Json


class TurnQuery(ApiRequest):
    """The turn after which to look at a run. By default, that is its last."""

    turn: int | None = None


class EventsQuery(ApiRequest):
    """Which of a run's events to send."""

    # This many events of the journal are skipped. The header Last-Event-ID says the same.
    start: _Index = 0
    # If true, the stream goes on until the run comes to rest.
    follow: bool = True


class MemoryQuery(ApiRequest):
    """The name of a memory."""

    name: Annotated[str, pydantic.StringConstraints(min_length=1)]


class StatusQuery(ApiRequest):
    """Whether to find out if Redis can keep every write."""

    examine_redis: bool = False
