"""Every request that a caller can send to a worker. `traits.py` says how each is handled."""

import dataclasses
import secrets
import time
from typing import Annotated, Any, Literal, NamedTuple

import pydantic

from fumehood.sandbox.config.models import Model, adapter
from fumehood.sandbox.contract.records import Source, StoredInput
from fumehood.sandbox.guest import wire
from fumehood.sandbox.telemetry import tracing
from fumehood.tools.result import Failure, Json
from fumehood.tools.spec import BUILTIN, MAX_OUTPUT, McpServer, Spec

STDOUT = wire.STDOUT
STDERR = wire.STDERR
WORKSPACE = wire.WORKSPACE

# A sandbox has three queues of calls. "workspace" calls run in order, in its container.
# "stateless" calls run side by side in a second container, and "containerless" ones in the worker.
Lane = Literal["workspace", "stateless", "containerless"]

# A request's input is a few bytes as base64, or True if the caller streams it.
Stdin = str | Literal[True]
# More bytes than this do not travel inside a request or a result.
INLINE = 64 * 1024
# A transfer that stalls is ended long before this, by its stream.
TRANSFER_SECONDS = 6 * 3600.0

# In an upload, a message starts with OFFER if it holds hashes, and with FILES if it holds records.
OFFER = b"o"
FILES = b"f"
# A path that is asked for starts with NOW for the file as the workspace has it, or with BASE for
# the file as it went in.
NOW = b"n"
BASE = b"b"
# In place of a state's name, a request may give TREE and the ref of an uploaded tree, or INPUT and
# the JSON of a state's name and a `Source`.
TREE = "tree:"
INPUT = "input:"
# It may also give PAIR and the JSON of two names, of which the first stands for the second's base.
PAIR = "pair:"

# These are git's modes.
LINK = "120000"
EXECUTABLE = "100755"
PLAIN = "100644"
FOLDER = "040000"

# A checkpoint has this label if it holds what was written between calls.
BACKGROUND_LABEL = "background jobs"


class _Request(Model):
    """The fields that every request has."""

    timeout: float = 600
    # If true, the caller watches the output as it comes.
    live: bool = False
    # This names the checkpoint that follows the request.
    label: str = ""
    # These name the run that the request belongs to, and the caller's tracing span.
    run: str = ""
    trace: str = ""


class UseTool(_Request):
    """Run one tool_use. The worker checks `input` against the tool's schema."""

    op: Literal["tool"] = "tool"
    name: str
    input: Any
    # The result may have at most this many characters.
    limit: int = MAX_OUTPUT
    # This describes a user's tool. It is None for a built-in tool.
    spec: Spec | None = None
    # If true, the call needed approval, so it never runs a second time.
    once: bool = False
    # This names the back end that web_search uses.
    search: str = ""

    @pydantic.model_validator(mode="after")
    def _check_tool_is_known(self) -> "UseTool":
        """Refuse a built-in tool that only a later release has."""
        if not self.spec and self.name not in BUILTIN:
            raise ValueError("no such built-in tool")
        return self

    @property
    def tool(self) -> Spec:
        """Return the description of the tool, whether it is built in or the user's."""
        return self.spec or BUILTIN[self.name]


class Exec(_Request):
    """Run a program apart from the shell, with exact bytes in and out.

    Output that is watched or long is streamed, and each message starts with STDOUT or STDERR.
    """

    op: Literal["exec"] = "exec"
    argv: list[str]
    env: dict[str, str]
    cwd: str | None
    stdin: Stdin = ""
    # Each of stdout and stderr may have at most this many bytes.
    limit: int | None = None
    # Only a sandbox with root can name a user.
    user: str | None = None


class StartProcess(_Request):
    """Start a kept process, and answer with a `ProcessNews`. See `processes.py`."""

    op: Literal["start_process"] = "start_process"
    # A "kernel" is the program `cell_stream`. A "watcher" has a `WatchOptions` as its argument.
    program: Literal["argv", "kernel", "watcher"] = "argv"
    argv: list[str] = pydantic.Field(default_factory=list)
    env: dict[str, str] = pydantic.Field(default_factory=dict)
    cwd: str | None = None
    user: str | None = None
    # These are the rows and columns of its terminal, if it is to have one.
    terminal: tuple[int, int] | None = None
    # Unless this is true, or it has a terminal, its input is empty.
    keeps_input: bool = False
    # Only one process with a tag runs at a time.
    tag: str = ""
    # This is kept for lists of the processes.
    description: Json = pydantic.Field(default_factory=dict)
    # It is killed after this many seconds.
    lifetime: float | None = None
    # If true, the sandbox first listens on its model port. See `AcceptModelRequest`.
    opens_model_port: bool = False


class ManageFiles(_Request):
    """Look at or change an entry of a folder, and answer with a list of `FileEntry`."""

    op: Literal["manage_files"] = "manage_files"
    action: Literal["describe", "list", "make_folder", "move", "remove"]
    path: str
    destination: str = ""
    # A list goes down this many levels.
    depth: int = 1
    user: str | None = None


class Check(_Request):
    """Run the user's own test of a run, apart from the shell, which the model controls."""

    op: Literal["check"] = "check"
    command: str
    # If true, the sandbox first forgets what the `service` tool has started and stopped.
    only_declared_services: bool = False


class DescribeTools(_Request):
    """Load a user's file of tools, and list them."""

    op: Literal["describe"] = "describe"
    source: str


class DescribeServer(_Request):
    """Start or reach an MCP server, and list its tools."""

    op: Literal["describe_server"] = "describe_server"
    server: McpServer


class Survey(_Request):
    """Say which programs the image has, and which policy was granted."""

    op: Literal["survey"] = "survey"


class DescribeImage(_Request):
    """Answer with the `id` and the `user` of the image that the sandbox's container runs on."""

    op: Literal["describe_image"] = "describe_image"


class WriteFile(_Request):
    """Write `size` bytes of input to a file."""

    op: Literal["write_bytes"] = "write_bytes"
    path: str
    size: int
    stdin: Stdin = ""
    user: str | None = None


class ReadFile(_Request):
    """Send a file's bytes, as `Exec` sends stdout. A file larger than `limit` is refused."""

    op: Literal["read_bytes"] = "read_bytes"
    path: str
    user: str | None = None
    limit: int | None = None


class ReadTree(_Request):
    """Stream a path and all below it from the container, as a `filestream`. Git's folders stay."""

    op: Literal["read_tree"] = "read_tree"
    path: str


class StoreInput(_Request):
    """Store the files that the caller streams, and answer with the ref of their tree.

    Before it sends blocks, the caller sends OFFER and their hashes. The answer has a byte for
    each, which is 1 if it is wanted. Then come FILES and a part of a `filestream`, in which a block
    is either compressed or only named.
    """

    op: Literal["store_input"] = "store_input"
    # Uploads of the same folder go one at a time, so that only the first sends its blocks.
    folder: str
    # If this names a state, the records are changes to that state's workspace.
    onto: str = ""
    timeout: float = TRANSFER_SECONDS


class FillWorkspace(_Request):
    """Store the files that the caller streams, and lay them over the workspace.

    This is `StoreInput` and `LayInput` in one. An empty workspace gets the files as they arrive.
    """

    op: Literal["fill"] = "fill"
    source: Source
    timeout: float = TRANSFER_SECONDS
    label: str = "copy_in"


class LayInput(_Request):
    """Lay stored files over the workspace. They are given as `tree`, `fresh` or `archive`."""

    op: Literal["copy_in"] = "copy_in"
    tree: str = ""
    source: Source | None = None
    # 0.2.0 gave the inputs of a run with a set-up here, to replace those that the set-up saw.
    fresh: list[StoredInput] | None = None
    # 0.1.0 left the input in Redis as a tar, in this many chunks.
    archive: int = 0


class SyncInput(_Request):
    """Bring in what differs between a stored tree and the last one from its source.

    The caller has merged `paths` as they were in `state`. The tree `merged` has each one's new base
    and file, as b and v with its place in the list. The answer is a `SyncAnswer`.
    """

    op: Literal["sync"] = "sync"
    tree: str
    source: Source
    state: str
    paths: list[str]
    merged: str
    # These paths were left out of the tree, and so are not deleted.
    spared: list[str]
    # If true, the next result of a tool is to tell the model what changed.
    tells: bool
    # If true, the tree has the user's new commits for the sandbox's git, and not a copy of .git.
    carries_history: bool = False


class SyncAnswer(Model):
    """What a sync changed, or else the paths that the caller must merge before anything changes."""

    contested: list[str] = pydantic.Field(default_factory=list)
    # Each change is a pair of "added", "changed" or "deleted", and a path.
    changes: list[tuple[str, str]] = pydantic.Field(default_factory=list)
    # This tells a model of the changes, in words.
    news: str = ""
    # This says what became of the user's new commits, if there were any.
    commits: str = ""
    # This clause names an input that the sandbox's set-up read, and that has changed since.
    stale_setup: str = ""


class PutFiles(_Request):
    """Replace or delete files, unless one of them has changed since `state`.

    `tree` has each new version, as v and the path's place in the list. The files in `marked` have
    conflict markers.
    """

    op: Literal["put_files"] = "put_files"
    state: str
    paths: list[str]
    tree: str
    marked: list[str]


class ListChanges(_Request):
    """Stream lists of `Changed` as JSON, and answer with the `Source` of each input.

    The caller streams paths of new folders, parted by NULs, to hear of all that is in them. With
    none, it hears how the workspace differs from what went in, without what is in new folders.
    """

    op: Literal["list_changes"] = "list_changes"
    state: str


class ReadFiles(_Request):
    """Stream stored files as a `filestream`, and answer with the `Source` of each input.

    The caller streams their paths, parted by NULs. Each starts with NOW or BASE. Files that are
    missing are left out.
    """

    op: Literal["read_files"] = "read_files"
    state: str
    content: bool = True
    timeout: float = TRANSFER_SECONDS


class ExportFiles(_Request):
    """Stream a path and all below it from the store, as a `filestream`.

    The caller streams the path. No file comes back if only a container can find that path. The
    answer has the `Source` of each input.
    """

    op: Literal["export"] = "export"
    state: str
    timeout: float = TRANSFER_SECONDS


class Save(_Request):
    """Take a checkpoint of what background jobs have written."""

    op: Literal["save"] = "save"
    label: str = BACKGROUND_LABEL


class Rebase(_Request):
    """Make the workspace of a parked sandbox what `diff` compares with."""

    op: Literal["rebase"] = "rebase"
    label: str = "the start"


class RunSetupStep(_Request):
    """Run a step of a set-up, record what it has read and exported, and end the container."""

    op: Literal["setup_step"] = "setup_step"
    command: str
    timeout: float = 2 * 3600.0
    label: str = "set-up"


class RefreshSetup(_Request):
    """Give a copy of a cached set-up new inputs. Answer with "", or with why it is stale."""

    op: Literal["refresh_setup"] = "refresh_setup"
    inputs: list[StoredInput]
    # If true, the steps so far were meant to see no input, so they depend on none.
    was_blind: bool = False
    label: str = "set-up"


class TakeSetup(_Request):
    """Replace what the set-up made by what it made in `state`. Answer with the paths that stay."""

    op: Literal["take_setup"] = "take_setup"
    state: str
    label: str = "a new set-up"


class FindImage(_Request):
    """Answer with the `id` of the policy's image, and the `workdir` that it has with root."""

    op: Literal["find_image"] = "find_image"
    timeout: float = 3600


class Rewind(_Request):
    """Save what background jobs have written, and then make another checkpoint the current one."""

    op: Literal["rewind"] = "rewind"
    checkpoint: int


class Park(_Request):
    """Take a last checkpoint, end the container, and give up the lease."""

    op: Literal["park"] = "park"
    # If true, a sandbox that somebody is attached to is only saved.
    spares_attachments: bool = False
    label: str = BACKGROUND_LABEL


class Warm(_Request):
    """Have `count` containers ready for sandboxes like this one. Answer with how many are."""

    op: Literal["warm"] = "warm"
    count: int
    timeout: float = 3600


class StoreHistory(_Request):
    """Move the journal of the sandbox's run, which has ended, from Redis to the store."""

    op: Literal["store_history"] = "store_history"


class FetchHistory(_Request):
    """Bring the journal of the sandbox's run back from the store, if it is there."""

    op: Literal["fetch_history"] = "fetch_history"


class CollectGarbage(_Request):
    """Delete the stored blocks that no sandbox needs."""

    op: Literal["gc"] = "gc"


class VerifyStore(_Request):
    """Read every block that a sandbox needs, and answer with `Verified`."""

    op: Literal["verify"] = "verify"
    timeout: float = TRANSFER_SECONDS


class MeasureRoom(_Request):
    """Answer with the `EngineRoom` of the worker's engine and store."""

    op: Literal["measure"] = "measure"


class Changed(NamedTuple):
    """A path of the workspace, with what it was and is: one of git's modes, FOLDER or nothing."""

    path: str
    old: str
    new: str
    # This numbers the input that the path came with or belongs in. It is -1 if several could be.
    input: int
    # This is the size of the new file, in bytes.
    size: int
    # If true, the old file came with none of the inputs, so a set-up or a command made it.
    was_generated: bool = False


_OnFiles = WriteFile | ReadFile | ReadTree | ManageFiles
_Describing = DescribeTools | DescribeImage | Survey
_InContainer = UseTool | Exec | StartProcess | Check | _Describing | _OnFiles
_Upkeep = CollectGarbage | VerifyStore | MeasureRoom | StoreHistory | FetchHistory
OnStore = StoreInput | ListChanges | ReadFiles | ExportFiles | _Upkeep
_OnSetup = RunSetupStep | RefreshSetup | TakeSetup
_OnInputs = FillWorkspace | LayInput | SyncInput | PutFiles
OnHistory = _OnInputs | _OnSetup | Save | Rebase | Rewind | Park
Request = _InContainer | OnStore | OnHistory | FindImage | DescribeServer | Warm
_RequestByOp = Annotated[Request, pydantic.Discriminator("op")]


def name_of(request: Request) -> str:
    """Return the name that logs and RQ show for a request: its tool's, or else its `op`.

    The name holds nothing of the input, and so no secret.
    """
    return request.name if isinstance(request, UseTool) else request.op


def encode(request: Request) -> Json:
    """Return a request as the argument of its RQ job, with the caller's current span."""
    return request.model_dump() | {"trace": request.trace or tracing.current_traceparent()}


def decode(fields: Json) -> Request:
    """Return the request that `encode` gave. Fields that a later release added are skipped.

    Raises `Failure` for a kind of request that this release does not know.
    """
    try:
        request: Request = adapter(_RequestByOp).validate_python(fields)
    except pydantic.ValidationError:
        raise Failure(
            "This call was sent by another release of fumehood, so it did not run. Send it again, "
            "with the same release as the worker."
        ) from None
    return request


def new_call_id() -> str:
    """Return a random id for a call."""
    return f"call-{secrets.token_hex(8)}"


@dataclasses.dataclass(eq=False, repr=False)
class Call:
    """A request, with the id under which it gets its one result."""

    request: Request
    id: str = dataclasses.field(default_factory=new_call_id)
    # If it is set, the call goes here in place of the lane that its traits name.
    lane: Lane | None = None
    # The call was made at this time of the monotonic clock.
    made: float = dataclasses.field(default_factory=time.monotonic)
    # If true, a retry has the same id, so the result stays for a while after it has been read.
    is_keyed: bool = False

    @classmethod
    def with_key(cls, request: Request, key: str) -> "Call":
        """Return a call whose id comes of `key`, or with an empty key one that has a random id."""
        return cls(request, f"call-{key}", is_keyed=True) if key else cls(request)
