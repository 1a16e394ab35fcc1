"""What the service answers. Rows that programs get as plain dicts are typed dicts."""

import dataclasses
from pathlib import PurePath
from typing import Any, Literal, NamedTuple, NotRequired, get_args

from typing_extensions import TypedDict

from fumehood.orchestrator.api.events import CheckResult, End, EndStatus, Usage
from fumehood.sandbox.config.models import Model
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.records import EngineRoom, Kind, WorkerState
from fumehood.tools.result import Error, Json, NetworkAttempt

RunStatus = Literal["queued", "running", "waiting", "crashed"] | EndStatus
ACTIVE: tuple[RunStatus, ...] = ("queued", "running", "waiting")
STATUSES: tuple[RunStatus, ...] = (*ACTIVE, *get_args(EndStatus), "crashed")


class SandboxInfo(Model):
    """A sandbox, whether or not it has a container."""

    name: str
    kind: Kind
    # This tells the sandbox from an earlier one of the same name.
    identity: str
    # Who made the sandbox. Releases before 0.3.0 did not record that.
    creator: str | None
    # The worker that holds the sandbox, or None if it is parked.
    worker: str | None
    checkpoint: int
    policy: Policy
    # This is the Unix time at which the sandbox was last used.
    used: float
    # What the checkpoints use in the store, shared blocks included.
    bytes: int
    labels: dict[str, str]
    # The sandbox is deleted once it has gone unused for this many seconds.
    ttl: float | None


class ImageInfo(Model):
    """The image that a sandbox runs on, with any packages that its policy adds."""

    id: str
    # This is the image's USER, such as "carla" or "1000:1000". For root it may be "0" or "".
    user: str


@dataclasses.dataclass(frozen=True)
class OpenedSandbox:
    """The sandbox that `SandboxApi.open` made or found."""

    name: str
    is_new: bool


@dataclasses.dataclass(frozen=True)
class Completed:
    """How a program of `Sandbox.exec` ended."""

    # Signal n gives 128 + n, a missing program 127, and one that cannot run 126.
    exit_code: int
    stdout: bytes
    stderr: bytes
    timed_out: bool
    error: Error | None
    network: list[NetworkAttempt]
    # What the caller should know beside the output, such as what a new container lacks.
    notes: list[str] = dataclasses.field(default_factory=list)


class FileChange(TypedDict):
    """One file that a diff, an apply, a sync or a take has found or made."""

    path: str
    # This is "added", "changed" or "deleted", or "conflict" for a file with conflict markers.
    status: str


class RunPlace(Model):
    """Where on the user's machine a run belongs. `last` prefers the runs of the current project."""

    # The user's current folder when the run was started.
    started_in: str
    # The folders that went in, or that single files went in from.
    folders: list[str]
    # The top of the git repository in which the run was started, if there is one.
    repository: str | None = None

    def is_project_of(self, current_folder: str) -> bool:
        """Return whether a user who stands in a folder is in this run's project.

        That is so inside any folder that went in, or the repository that holds them all.
        It is also so where the run was started, if all
        that went in lies below there.
        """
        here = PurePath(current_folder)
        top = self.repository
        if top and all(path.is_relative_to(top) for path in (here, *map(PurePath, self.folders))):
            return True
        if any(here.is_relative_to(folder) for folder in self.folders):
            return True
        are_below = all(PurePath(folder).is_relative_to(here) for folder in self.folders)
        return are_below and current_folder == self.started_in


class Totals(TypedDict):
    """What a run has used."""

    turns: int
    calls: int
    tokens: int
    # In dollars, if the model's price is known.
    cost: float | None
    # From 0 to 1, if the run has been checked as it stands.
    score: float | None


class RunOutline(TypedDict):
    """The part of a run's row by which a list can be filtered."""

    id: str
    status: RunStatus
    # The start of the task.
    task: str
    # Who started the run. Releases before 0.3.0 did not record that.
    creator: str | None
    # The first folder that went in, on its creator's machine.
    project: str | None
    labels: dict[str, str]


class RunInfo(RunOutline, Totals):
    """A run, as `fumehood ps` lists it."""

    # The run that this one is a fork of. Releases before 0.3.0 did not record that.
    forked_from: str | None
    created: float
    # When the run last had an event, or its sandbox a call.
    used: float
    # What its checkpoints use in the store, shared blocks included.
    bytes: int
    # The run is deleted once it has gone unused for this many seconds.
    ttl: float | None
    # Some process drives the run now.
    owned: bool
    # That process is, or will be, an orchestrator.
    detached: bool
    # How many events the journal has.
    events: int
    # The id of the call that waits for approval, if one does.
    awaiting: str | None


@dataclasses.dataclass(frozen=True)
class OpenCall:
    """A call of the model's last turn that has no result yet."""

    tool: str
    input: Any


class RunDetails(Model):
    """What a run's journal adds up to."""

    task: str
    place: RunPlace | None
    # The model's last words, and whether they are its answer.
    answer: str
    is_finished: bool
    # The run's sandbox has opened, and the model could be asked.
    has_started: bool
    end: End | None
    check: CheckResult | None
    totals: Totals
    usage: Usage
    open_calls: list[OpenCall]
    # The user's last message that can be taken back.
    last_message: str | None
    # The ids of the run's own children, oldest first.
    children: list[str]
    # The sandbox's checkpoint that goes with the conversation.
    checkpoint: int
    # An undo and a redo would take the files to these checkpoints. None means that there is none.
    undo_checkpoint: int | None
    redo_checkpoint: int | None
    # The run has worked for this long, without the waits for a person or for an owner.
    seconds: float
    # This is the id of the sandbox's image, or empty if that was not recorded.
    image: str
    # This is the command of `--check`, if the run has one.
    check_command: str | None
    # The run keeps files from `--check-in`, which each of its checks gets.
    has_hidden_tests: bool
    # This names someone else's agent, if that is what runs, and says whether it has a terminal.
    program: str | None
    has_terminal: bool


class Transcript(TypedDict):
    """A run's conversation, as the Messages API takes one."""

    system: str
    tools: list[Json]
    # After a compaction or a handoff, the fresh conversation follows the one before.
    messages: list[Json]


@dataclasses.dataclass(frozen=True)
class Started:
    """A run that has been started, forked or taken up."""

    id: str
    # The index of the first event that came of this request.
    first_new_event: int


class DecidedCall(TypedDict):
    """The call that was approved or denied."""

    run: str
    call: str
    tool: str
    input: Any
    approved: bool


@dataclasses.dataclass(frozen=True)
class Removed:
    """The names that a filter has deleted, and those that it left because they are in use."""

    names: list[str]
    in_use: list[str]


class MemoryNote(TypedDict):
    """What one run left in a memory."""

    version: int
    run: str
    at: float
    date: str
    task: str
    summary: str


class StoredItem(TypedDict):
    """A run, a sandbox or a cached set-up, with what its checkpoints use in the store."""

    name: str
    # This is "run", "named", "temporary", "set-up" or "image".
    kind: str
    # Blocks that several share count for each of them.
    bytes: int
    used: float


class DiskUsage(EngineRoom):
    """What `fumehood df` shows."""

    # The largest comes first.
    stored: list[StoredItem]


class Status(TypedDict):
    """What `fumehood status` shows."""

    redis: str | None
    workers: list[WorkerState]
    orchestrators: list[str]
    waiting_sandboxes: int
    queue_age: float
    submitted_runs: int
    # Why Redis cannot keep the promises, or empty. It is there only if Redis was examined.
    redis_problem: NotRequired[str]


class Undone(NamedTuple):
    """An apply or an export that has been taken back."""

    sandbox: str
    folder: str
    # This is "" unless the apply was to a branch.
    branch: str
    # These files of the folder have changed.
    files: list[FileChange]
