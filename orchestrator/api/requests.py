"""What a client can ask of the service. Each request holds only data, and checks its own limits."""

import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic

from fumehood.orchestrator.agents.agent import Agent, AgentChanges, CheckSettings, parse_dollars
from fumehood.orchestrator.agents.toolbox import Toolbox, ToolChoice, parse_timeout
from fumehood.orchestrator.api.events import EndStatus
from fumehood.orchestrator.api.replies import STATUSES, RunOutline, RunPlace, RunStatus
from fumehood.sandbox.config.models import Model, parsed_by
from fumehood.sandbox.config.values import number, quoted, strings, switch, text
from fumehood.sandbox.contract import records
from fumehood.sandbox.contract.keeping import Keeping, has_labels, parse_labels
from fumehood.sandbox.contract.policy import Hosts, Policy
from fumehood.sandbox.contract.records import Source, StoredInput
from fumehood.sandbox.contract.variables import parse_variables
from fumehood.tools.result import InvalidInput
from fumehood.tools.spec import DEFAULT_TIMEOUT, Spec
from fumehood.tools.text import encodable

# A task or a message has at most this many characters.
MAX_TASK = 1_000_000
# One request makes at most this many forks, or warms this many containers.
MAX_AT_ONCE = 10_000


def parse_message(value: Any, name: str) -> str:
    """Return a task or a message in a form that the model's API takes. Raises `InvalidInput`."""
    if not isinstance(value, str) or not value.strip():
        raise InvalidInput(f"the {name} must be text that is not empty")
    if len(value) > MAX_TASK:
        raise InvalidInput(
            f"the {name} is over the limit of {MAX_TASK:,} characters; pass data with --in"
        )
    return encodable(value)


def parse_run_id(value: Any, name: str) -> str:
    """Return an id that a user may give to a run. Raises `InvalidInput` for any other."""
    # In the ids of calls, two underscores stand for the dot in a child's id.
    if value == "last" or not re.fullmatch(r"(?a)(?!.*__)\w[\w-]{0,39}", text(value, name)):
        raise InvalidInput(
            f"{name} must be up to 40 letters, digits, - and single _, not {quoted(value)}"
        )
    return str(value)


def parse_path(value: Any, name: str) -> str:
    """Return a path, given as text or as a path object, as text. Raises `InvalidInput`."""
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or "\0" in path:
        raise InvalidInput(f"{name} must be a path, not {quoted(value)}")
    return path


def _parse_argv(value: Any, name: str) -> tuple[str, ...]:
    """Return a program with its arguments. Raises `InvalidInput`, also for a single string."""
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    argv = strings(list(value), name) if is_list else ()
    if not argv or not argv[0]:
        raise InvalidInput('argv must be a list that starts with a program, such as ["ls", "-l"]')
    return argv


def _parse_statuses(value: Any, name: str) -> tuple[str, ...]:
    """Return one or several statuses of runs. Raises `InvalidInput` that lists the known ones."""
    statuses = tuple(status.lower() for status in strings(value, name))
    for status in statuses:
        if status not in STATUSES:
            known = ", ".join(STATUSES)
            raise InvalidInput(f"there is no status {quoted(status)}; the statuses are: {known}")
    return statuses


def _parse_checkpoint(value: Any, _: str) -> int:
    """Return the number of a checkpoint. Raises `InvalidInput` for anything but an integer."""
    if type(value) is not int:
        raise InvalidInput(f"there is no checkpoint {quoted(value)}; its number must be an integer")
    return value


_SandboxName = Annotated[str, pydantic.BeforeValidator(records.check_name)]
_Path = Annotated[str, parsed_by(parse_path)]
_Message = Annotated[str, parsed_by(parse_message)]
_Switch = Annotated[bool, parsed_by(switch)]
_Timeout = Annotated[float, parsed_by(parse_timeout)]
_User = Annotated[str | None, parsed_by(text)]
_Argv = Annotated[tuple[str, ...], parsed_by(_parse_argv)]
_Variables = Annotated[dict[str, str], parsed_by(parse_variables)]
_parse_count = number(0, MAX_AT_ONCE, whole=True)
_Count = Annotated[int, pydantic.BeforeValidator(lambda value: _parse_count(value, "n"))]
_Labels = Annotated[tuple[str, ...], parsed_by(parse_labels)]
_TerminalSide = Annotated[int, parsed_by(number(1, 10_000, whole=True))]
Port = Annotated[int, parsed_by(number(1, 65535, whole=True))]


class ApiRequest(Model):
    """A request to the service. An unknown field is a caller's mistake, and is refused."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)


class Lookup(ApiRequest):
    """A name as a user typed it: an exact one, the start of a run's generated id, or "last"."""

    name: Annotated[str, parsed_by(text)]
    # The user's current folder, whose project "last" prefers.
    folder: str
    runs_only: bool = False
    # What is found will be deleted, so a very short start of an id does not count.
    is_for_removal: bool = False


class RemovalFilter(ApiRequest):
    """Which runs, or named sandboxes, to delete. What is in use never matches."""

    of: Literal["runs", "sandboxes"] = "runs"
    # Only what was last used at least so many seconds ago matches.
    older_than: pydantic.NonNegativeFloat | None = None
    # Only runs with one of these statuses match. By default, any run that has ended does.
    statuses: tuple[EndStatus | Literal["crashed"], ...] = ()
    # Only what has all of these matches.
    labels: _Labels = ()
    # If true, what other people made matches too.
    all_users: bool = False
    dry_run: bool = False


class FirstContent(ApiRequest):
    """The sandbox that a new one starts as a copy of. With neither field, it starts empty."""

    start_from: str | None = None
    # The sandbox that holds the inputs, and the result of any set-up. See `set_up`.
    set_up_in: str | None = None


class OpenSandbox(ApiRequest):
    """A new sandbox, or a named one whose policy is to get these options."""

    # With no name, the sandbox is temporary, and ends when the `Api` is closed.
    name: _SandboxName | None = None
    policy: Policy = pydantic.Field(default_factory=Policy)
    first_content: FirstContent = pydantic.Field(default_factory=FirstContent)
    keeping: Keeping = pydantic.Field(default_factory=Keeping)


class ForkMany(ApiRequest):
    """Several temporary copies of a sandbox at one checkpoint, by default the current one."""

    count: _Count
    checkpoint: Annotated[int | None, parsed_by(_parse_checkpoint)] = None


class WarmContainers(ApiRequest):
    """How many containers to have ready, for sandboxes that start as a given one is now."""

    count: _Count


class PageRequest(ApiRequest):
    """Which part of a list to give. Without a limit, that is all the rest."""

    limit: Annotated[int, pydantic.Field(ge=0, le=10**9)] | None = None
    # The list goes on from the item that follows the one with this name or id.
    after: Annotated[str | None, parsed_by(text)] = None


class SandboxQuery(PageRequest):
    """Which named sandboxes to list, in the order of their names."""

    # A sandbox must have all of these.
    labels: _Labels = ()


class ForkSandbox(ApiRequest):
    """A copy of a sandbox at a checkpoint, by default the current one."""

    # With no name, the copy is temporary.
    name: _SandboxName | None = None
    checkpoint: Annotated[int | None, parsed_by(_parse_checkpoint)] = None
    # These go on top of the source's labels, and of its time to live if the copy has no name.
    keeping: Keeping = pydantic.Field(default_factory=Keeping)


class RewindSandbox(ApiRequest):
    """The checkpoint to go back to. 0 is the empty sandbox."""

    checkpoint: Annotated[int, parsed_by(_parse_checkpoint)]


class SetUp(ApiRequest):
    """A policy's set-up, and the inputs that it is to see."""

    policy: Policy
    # A temporary sandbox that has never had a container, and the inputs that were uploaded for it.
    sandbox: str
    inputs: list[StoredInput]


class ToolCall(ApiRequest):
    """One use of a tool from a toolbox."""

    tool: str
    input: Any
    # This is the choice of tools, and by default the usual built-in ones.
    choice: ToolChoice = pydantic.Field(default_factory=ToolChoice)
    # These describe the tools, as `load_tools` gave them. Built-in tools need no description.
    specs: dict[str, Spec] | None = None
    timeout: _Timeout | None = None
    approved: bool = False

    @property
    def toolbox(self) -> Toolbox:
        """Return the tools that the call chooses from. Raises `InvalidInput`."""
        if self.specs is None:
            return Toolbox.of_builtin(self.choice)
        return Toolbox(choice=self.choice, specs=self.specs)


class _ProgramRequest(ApiRequest):
    """The surroundings of a program in a sandbox."""

    env: _Variables = pydantic.Field(default_factory=dict)
    cwd: _Path | None = None
    # Only a sandbox with root can name a user.
    user: _User = None


class RunProgram(_ProgramRequest):
    """A program to run in order with the sandbox's other calls, apart from the shell."""

    argv: _Argv
    timeout: _Timeout = DEFAULT_TIMEOUT
    # Without this, the output goes only to the caller's stream, and has no limit.
    capture: bool = True
    # If true, later calls do not wait for the program. It gets no input, and never runs twice.
    beside: bool = False


class TerminalSize(ApiRequest):
    """The size of a spawned program's terminal."""

    rows: _TerminalSide
    columns: _TerminalSide


class StartProgram(_ProgramRequest):
    """A program to run beside the line of calls. With a terminal and no `argv`, it is a shell."""

    argv: _Argv | None
    terminal: TerminalSize | None = None

    @pydantic.model_validator(mode="after")
    def _check_has_program(self) -> "StartProgram":
        """Refuse a shell that would have no terminal."""
        if not self.terminal:
            _parse_argv(self.argv, "argv")
        return self


class ConnectToPort(ApiRequest):
    """A connection to a port on the sandbox's loopback."""

    port: Port


class JoinAgent(ApiRequest):
    """The terminal of someone else's agent, which runs in a run's sandbox."""

    agent_terminal: TerminalSize


AttachTarget = StartProgram | ConnectToPort | JoinAgent


class SandboxFile(ApiRequest):
    """A file in a sandbox's container, relative to the workspace."""

    path: _Path
    user: _User = None
    # A file of more bytes than this is not read.
    limit: pydantic.NonNegativeInt | None = None


class FileView(ApiRequest):
    """Which of a sandbox's stored files to read. By default, they are those of a checkpoint."""

    checkpoint: int
    # In place of the checkpoint's workspace, read a tree that was uploaded for this sandbox.
    tree: str | None = None
    # In place of the workspace, read the last copy of this input that the checkpoint was given.
    input: Source | None = None
    # In place of what went in, compare with the files of this view.
    since: "FileView | None" = None


class Upload(ApiRequest):
    """Files to store for a sandbox."""

    # Uploads of the same folder go one at a time, so that only the first sends its blocks.
    folder: str
    # If this is given and the sandbox is new, the files may go into its workspace at once.
    fill_as: Source | None = None
    # If this is given, the records are changes to the files of this view.
    onto: FileView | None = None


class AddInputs(ApiRequest):
    """Uploaded inputs to lay over the workspace."""

    inputs: list[StoredInput]


class SyncFiles(ApiRequest):
    """A later copy of an input, whose differences from the last copy are to go in."""

    input: StoredInput
    # The client has merged `paths` as they were at this checkpoint. The tree `merged` has each
    # one's new base and file, as b and v with its place in the list.
    checkpoint: int
    paths: list[str]
    merged: str
    # These files have conflict markers, which the model is asked to resolve.
    marked: list[str]
    # These paths were left out of the copy, and so are not deleted.
    spared: list[str]
    # If true, the copy has the user's new commits for the sandbox's git, in place of a new .git.
    carries_history: bool = False


class TakeFiles(ApiRequest):
    """Files to replace or delete, unless one of them has changed since a checkpoint."""

    checkpoint: int
    # The tree has each path's new version, as v and its place in the list.
    paths: list[str]
    tree: str
    # These files have conflict markers.
    marked: list[str]


class SharedBudget(ApiRequest):
    """A cap on what several runs cost together, such as those of a batch."""

    id: str
    max_cost: Annotated[float, parsed_by(parse_dollars)]
    # What was spent before any run was given this budget.
    spent_before: pydantic.NonNegativeFloat = 0


class Driving(ApiRequest):
    """How a run is driven, until it next comes to rest."""

    # An orchestrator drives the run, so it goes on when the client ends.
    detach: bool = False
    # The sandbox and its processes stay when the run comes to rest.
    warm: _Switch = False
    shared_budget: SharedBudget | None = None
    # Someone else's agent gets a terminal of this size. Without one it runs headless.
    terminal: TerminalSize | None = None


class NewRun(ApiRequest):
    """A run to start."""

    task: _Message
    agent: Agent = pydantic.Field(default_factory=Agent)
    driving: Driving = pydantic.Field(default_factory=Driving)
    id: Annotated[str | None, parsed_by(parse_run_id)] = None
    # A program made `id` up, so users may shorten it as they may one that the service made.
    is_id_generated: bool = False
    place: RunPlace | None = None
    first_content: FirstContent = pydantic.Field(default_factory=FirstContent)
    has_check_inputs: bool = False
    # The task only names the run, and someone else's agent is not given it as a prompt.
    is_task_a_title: bool = False
    keeping: Keeping = pydantic.Field(default_factory=Keeping)


class RunInputs(ApiRequest):
    """The inputs that were uploaded for a reserved run."""

    inputs: list[StoredInput] = pydantic.Field(default_factory=list)
    # These are the hidden tests.
    check_inputs: list[StoredInput] = pydantic.Field(default_factory=list)


class GradeRun(ApiRequest):
    """A check to run again. What is given here takes the place of the run's own."""

    changes: CheckSettings = pydantic.Field(default_factory=CheckSettings)
    # These hidden tests were uploaded for the run.
    check_inputs: list[StoredInput] = pydantic.Field(default_factory=list)


class _Continuation(ApiRequest):
    """The fields that resuming and forking share: a message, changed options and who drives."""

    message: _Message | None = None
    changes: AgentChanges = pydantic.Field(default_factory=AgentChanges)
    driving: Driving = pydantic.Field(default_factory=Driving)


class ResumeRun(_Continuation):
    """A run to take up again."""

    # Do nothing unless a crash, Ctrl-C or an outage cut the run short.
    only_if_cut_short: bool = False
    # Refuse if the run was started with another task than this.
    expected_task: _Message | None = None
    # The budgets do not count anew, even if the run had stopped at one.
    keeps_budgets: bool = False


class ForkRun(_Continuation):
    """A new run from the conversation and the files after a turn, by default the last."""

    turn: int | None = None
    # These go on top of the source's labels and time to live.
    keeping: Keeping = pydantic.Field(default_factory=Keeping)


class NewMessage(ApiRequest):
    """A message for a run that is going on."""

    message: _Message


class AllowHosts(ApiRequest):
    """More hosts for a run to reach."""

    hosts: Hosts


class Decide(ApiRequest):
    """An answer to the call that waits for approval."""

    approved: _Switch
    reason: Annotated[str, parsed_by(text)] = ""
    # Naming the call guards against answering another.
    call: str | None = None
    # A new run with a removed one's id has the same ids for its calls. Giving `fingerprint_of` the
    # call that was shown guards against that too.
    fingerprint: str | None = None


class RunQuery(PageRequest):
    """Which runs to list: the newest ones, or all that are below one."""

    below: str | None = None
    # A run must have all of these labels, and one of these statuses if there are any.
    labels: _Labels = ()
    statuses: Annotated[tuple[RunStatus, ...], parsed_by(_parse_statuses, "status")] = ()
    # Each of these must be part of the run's creator, of its project, and of its id or the start of
    # its task. The case of letters does not count.
    creator: str = ""
    project: str = ""
    search: str = ""

    @property
    def has_filters(self) -> bool:
        """Return whether there is anything that a run must match."""
        return any((self.labels, self.statuses, self.creator, self.project, self.search))

    def matches(self, run: RunOutline) -> bool:
        """Return whether a run passes all of the filters."""
        return (
            (not self.statuses or run["status"] in self.statuses)
            and _has_part(f"{run['id']} {run['task']}", self.search)
            and _has_part(run["creator"], self.creator)
            and _has_part(run["project"], self.project)
            and has_labels(run["labels"], self.labels)
        )


def _has_part(text: str | None, part: str) -> bool:
    """Return whether a text holds another, whatever the case of their letters."""
    return part.strip().casefold() in (text or "").casefold()
